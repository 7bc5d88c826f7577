//! Says which rows have left a table with its partitions, so that it need not be read again.
//!
//! A partition that is gone has left no bounds in the catalog, and it may have had several since the
//! baseline. So the question is turned round. A partition that has not changed since then has had its
//! range to itself all along, and a copy is right there. Everything outside those ranges is removed,
//! and the other partitions that may have rows are read again.

use std::collections::{BTreeSet, HashMap};

use cdc_core::{Result, Value, model::RemovedRows};
use serde::Deserialize;

use super::Table;
use crate::{
    client::Connection,
    values::{ColumnKind, temporal},
};

/// From a value to just before another, as [`RemovedRows`] counts them.
type Range = (i128, i128);

const EVERYTHING: Range = (i128::MIN, i128::MAX);
/// NULL is counted below every other value, and so below these.
const VALUES: Range = (i128::MIN + 1, i128::MAX);

/// The root, or a partition at any depth.
#[derive(Deserialize)]
struct Node {
    oid: u32,
    parent: u32,
    /// As in `FOR VALUES FROM (1) TO (5)`.
    bound: Option<String>,
    is_partitioned: bool,
    /// The name of the one column by which it is partitioned, in that column's own order.
    column: Option<String>,
}

struct Tree<'a> {
    children: HashMap<u32, Vec<&'a Node>>,
    unchanged: &'a BTreeSet<u32>,
    column: &'a str,
    kind: &'a ColumnKind,
}

/// What has stayed as it was under one node.
#[derive(Default)]
struct Kept {
    ranges: Vec<Range>,
    leaves: Vec<u32>,
}

/// Returns the rows to remove, and the leaves that have none of them. There are none if no
/// partition has stayed, or if its bounds are not integers, dates or times.
pub(super) async fn load(
    connection: &mut Connection,
    (oid, table): (u32, &Table),
    unchanged: &BTreeSet<u32>,
) -> Result<Option<(RemovedRows, BTreeSet<u32>)>> {
    // Given no table, `pg_get_expr` takes no lock.
    let sql = format!(
        "WITH RECURSIVE node (oid, parent) AS (
           SELECT {oid}::oid, 0::oid
           UNION ALL SELECT inhrelid, inhparent FROM node JOIN pg_inherits ON inhparent = node.oid)
         SELECT oid::int8, parent::int8, pg_get_expr(relpartbound, 0) AS bound, relkind = 'p' AS is_partitioned,
           (SELECT attname FROM pg_partitioned_table
            JOIN pg_attribute ON attrelid = partrelid AND attnum = partattrs[0]
            JOIN pg_opclass class ON class.oid = partclass[0] AND opcdefault
            WHERE partrelid = node.oid AND partnatts = 1) AS column
         FROM node JOIN pg_class USING (oid)"
    );
    let nodes: Vec<Node> = connection.select(&sql).await?;
    let Some(root) = nodes.iter().find(|it| it.oid == oid) else { return Ok(None) };
    let field = table.fields.iter().find(|it| Some(&it.name) == root.column.as_ref());
    let Some(field) = field else { return Ok(None) };
    let mut tree =
        Tree { children: HashMap::new(), unchanged, column: &field.name, kind: &field.kind };
    nodes.iter().for_each(|node| tree.children.entry(node.parent).or_default().push(node));
    let Kept { ranges, leaves } = tree.kept(root);
    Ok(outside(ranges, &field.name)
        .filter(|_| !leaves.is_empty())
        .map(|rows| (rows, BTreeSet::from_iter(leaves))))
}

impl Tree<'_> {
    fn children(&self, node: &Node) -> &[&Node] {
        self.children.get(&node.oid).map_or(&[], Vec::as_slice)
    }

    /// Its ranges are not yet cut down to the node's own bounds.
    fn kept(&self, node: &Node) -> Kept {
        let mut kept = Kept::default();
        if let Some(leaves) = self.whole(node) {
            return Kept { ranges: vec![EVERYTHING], leaves };
        }
        let is_by_column = node.column.as_deref() == Some(self.column);
        for child in self.children(node).iter().filter(|_| is_by_column) {
            let Some(bounds) = child.bound.as_deref().and_then(|it| self.ranges(it)) else {
                continue;
            };
            let Kept { ranges, leaves } = self.kept(child);
            let overlaps = ranges.iter().flat_map(|inner| {
                bounds.iter().map(|outer| (inner.0.max(outer.0), inner.1.min(outer.1)))
            });
            kept.ranges.extend(overlaps.filter(|(from, to)| from < to));
            kept.leaves.extend(leaves);
        }
        kept
    }

    /// Its leaves, if they are unchanged and leave no room in which another can have been. A default
    /// partition proves nothing, since it takes over the room of one that goes.
    fn whole(&self, node: &Node) -> Option<Vec<u32>> {
        if !node.is_partitioned {
            return self.unchanged.contains(&node.oid).then(|| vec![node.oid]);
        }
        let bounds = || self.children(node).iter().filter_map(|it| it.bound.as_deref());
        let modulus = |bound: &str| {
            bound.strip_prefix("FOR VALUES WITH (modulus ")?.split(',').next()?.parse::<u64>().ok()
        };
        // Each modulus divides the largest.
        let largest = bounds().filter_map(modulus).max();
        let shares = bounds().filter_map(|it| largest?.checked_div(modulus(it)?));
        largest.filter(|largest| shares.sum::<u64>() == *largest)?;
        let leaves = self.children(node).iter().map(|it| self.whole(it));
        Some(leaves.collect::<Option<Vec<_>>>()?.concat())
    }

    fn ranges(&self, bound: &str) -> Option<Vec<Range>> {
        let bound = bound.strip_suffix(')')?;
        if let Some(range) = bound.strip_prefix("FOR VALUES FROM (") {
            let (from, to) = range.split_once(") TO (")?;
            return Some(vec![(self.count(from)?, self.count(to)?)]);
        }
        let values = bound.strip_prefix("FOR VALUES IN (")?.split(", ");
        values.map(|it| self.count(it).map(|count| (count, count.saturating_add(1)))).collect()
    }

    fn count(&self, literal: &str) -> Option<i128> {
        RemovedRows::count(match (literal.trim_matches('\''), self.kind) {
            ("NULL", _) => return Some(EVERYTHING.0),
            ("MINVALUE", _) => return Some(VALUES.0),
            ("MAXVALUE", _) => return Some(VALUES.1),
            (text, ColumnKind::Int(_)) => Value::Int(text.parse().ok()?),
            (text, ColumnKind::Date) => Value::Date(temporal::date(text)?),
            (text, ColumnKind::DateTime(_)) => Value::DateTime(temporal::date_time(text, false)?),
            (text, ColumnKind::Timestamp(_)) => Value::Timestamp(temporal::date_time(text, true)?),
            _ => return None,
        })
    }
}

fn outside(mut kept: Vec<Range>, column: &str) -> Option<RemovedRows> {
    kept.sort_unstable();
    let nulls = kept.first()?.0 > EVERYTHING.0;
    let limit = |count: i128| match count == VALUES.0 || count == VALUES.1 {
        true => Some(None),
        false => count.try_into().ok().map(Some),
    };
    let (mut ranges, mut from) = (Vec::new(), VALUES.0);
    for (start, end) in kept.into_iter().chain([(VALUES.1, VALUES.1)]) {
        if from < start {
            ranges.push((limit(from)?, limit(start)?));
        }
        from = from.max(end);
    }
    Some(RemovedRows { column: column.into(), ranges, nulls })
}
