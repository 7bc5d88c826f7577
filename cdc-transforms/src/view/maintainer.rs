//! Keeps the view up to date: looks up the keys that changes affect, and reads their rows again.

use std::collections::BTreeSet;

use cdc_core::{
    Change, Column, Error, Op, Result, Row, Value, source::QueryResult, view::ViewOutput,
};

use super::{
    fold::cells,
    impact::{Affected, ImpactAnalyzer},
    layout::Layout,
    query::{Field, Query},
    values::{fits, is_alike, order_all},
};

const LINKS_PER_LOOKUP: usize = 1000;
const MOST_KEYS_PER_READ: usize = 1000;
const MOST_KEYS_PER_PAGE: usize = 50_000;
const FEW_PAGES: usize = 2;
/// What an answer may take. If it would take more, half as much is asked for.
const ANSWER_BYTES: usize = 8 << 20;
const LARGEST_ROW: usize = 256 << 20;
const MOST_TYPE_MISMATCHES: u32 = 3;
/// Far less than a server's limit on a statement.
const LITERAL_BYTES: usize = 256 << 10;

pub(super) struct Maintainer {
    pub(super) query: Query,
    pub(super) impact: ImpactAnalyzer,
    layout: Layout,
    keys_per_read: usize,
    keys_per_page: usize,
    /// How often the server's rows have not had the view's types, since its definition last changed.
    pub(super) type_mismatches: u32,
}

/// How many of these go in one statement, which is at least one.
fn rows_per_statement(rows: &[Vec<String>], most: usize) -> usize {
    let mut bytes = 0;
    let has_room = |row: &&Vec<String>| {
        bytes += row.iter().map(String::len).sum::<usize>();
        bytes <= LITERAL_BYTES
    };
    rows.iter().take(most).take_while(has_room).count().max(1)
}

impl Maintainer {
    pub(super) fn new(query: Query, layout: Layout, impact: ImpactAnalyzer) -> Self {
        Self {
            query,
            impact,
            layout,
            keys_per_read: MOST_KEYS_PER_READ,
            keys_per_page: MOST_KEYS_PER_PAGE,
            type_mismatches: 0,
        }
    }

    pub(super) async fn apply(
        &mut self,
        changes: &[Change<'_>],
        out: &mut ViewOutput<'_>,
    ) -> Result<()> {
        if changes.iter().all(|change| change.op() == Op::Read) {
            let keys: Vec<_> = changes.iter().map(Change::key).collect();
            self.require_key(keys.iter().take(1).flat_map(Row::iter).map(|(column, _)| column))?;
            return self.rebuild(keys, Op::Read, out).await;
        }
        let (mut keys, mut rows) = (Vec::new(), Vec::new());
        for change in changes {
            self.impact.find_affected(*change, &self.query, |affected| match affected {
                Affected::Key(key) => keys.push(key),
                Affected::Link(join, row) => rows.push((join, row)),
            });
        }
        let mut links = vec![BTreeSet::new(); self.query.joins.len()];
        for (join, row) in rows {
            let fields =
                self.query.joins[join].linked.iter().map(|column| Field { join, column: *column });
            let literals = fields.zip(row).map(|(field, value)| {
                Ok(self.query.as_column(field, out.literal(self.query.column(field), value)?))
            });
            links[join].insert(literals.collect::<Result<Vec<_>>>()?);
        }

        // A key that several changes lead to is read once, as far as memory allows.
        let mut found = Vec::<QueryResult>::new();
        for (join, links) in links.into_iter().map(Vec::from_iter).enumerate() {
            let mut rest = &links[..];
            while !rest.is_empty() {
                let some;
                (some, rest) = rest.split_at(rows_per_statement(rest, LINKS_PER_LOOKUP));
                let lookup = self.query.lookup(join, some);
                match self.page(&format!("{} {lookup}", self.query.select(false)), out).await? {
                    (_, true) => self.rebuild_in_pages(&lookup, out).await?,
                    (all, false) => found.push(all),
                }
                if found.iter().map(QueryResult::bytes).sum::<usize>() > ANSWER_BYTES / 2 {
                    self.rebuild(
                        found.iter().flat_map(QueryResult::rows).collect(),
                        Op::Update,
                        out,
                    )
                    .await?;
                    found.clear();
                }
            }
        }
        let keys = keys.into_iter().chain(found.iter().flat_map(QueryResult::rows)).collect();
        self.rebuild(keys, Op::Update, out).await
    }

    fn require_key<'a>(&self, given: impl Iterator<Item = &'a Column>) -> Result<()> {
        let own = self.layout.key.iter().map(|index| self.layout.outputs[*index].data_type());
        let given: Vec<_> = given.map(Column::data_type).collect();
        match given.len() == own.len() && own.zip(given).all(|(own, given)| is_alike(own, given)) {
            true => Ok(()),
            false => Err(Error::transient("its first table has another key now")),
        }
    }

    /// Also returns whether there may be more.
    async fn page(
        &mut self,
        lookup: &str,
        out: &mut ViewOutput<'_>,
    ) -> Result<(QueryResult, bool)> {
        loop {
            let limit = self.keys_per_page;
            let room = if limit == 1 { LARGEST_ROW } else { ANSWER_BYTES };
            match out.query(&format!("{lookup} LIMIT {limit}"), room).await? {
                Some(answer) => {
                    self.require_key(answer.schema().columns().iter())?;
                    let is_full = answer.rows().count() == limit;
                    return Ok((answer, is_full));
                }
                None if limit == 1 => return Err(Error::fatal("a key is over 256 MiB")),
                None => self.keys_per_page /= 2,
            }
        }
    }

    /// One open query for all of them would keep DDL waiting, and the reads would wait for that.
    async fn rebuild_in_pages(&mut self, lookup: &str, out: &mut ViewOutput<'_>) -> Result<()> {
        let (mut after, mut pages) = (None, 0);
        loop {
            pages += 1;
            let sql = format!(
                "{} {lookup} {}",
                self.query.select(pages > FEW_PAGES),
                self.query.in_order(after.as_deref())
            );
            let (page, has_more) = self.page(&sql, out).await?;
            self.rebuild(page.rows().collect(), Op::Update, out).await?;
            match page.rows().next_back().filter(|_| has_more) {
                Some(last) => after = Some(self.literals(last, out)?),
                None => return Ok(()),
            }
        }
    }

    fn literals(&self, key: Row<'_>, out: &mut ViewOutput<'_>) -> Result<Vec<String>> {
        let columns = self.layout.key.iter().map(|index| &self.layout.outputs[*index]);
        columns.zip(key.values()).map(|(column, value)| out.literal(column, value)).collect()
    }

    async fn rebuild(
        &mut self,
        mut keys: Vec<Row<'_>>,
        op: Op,
        out: &mut ViewOutput<'_>,
    ) -> Result<()> {
        // The column has been altered, and all of the view will be read again for that.
        keys.retain(|key| {
            let columns =
                self.layout.key.iter().map(|index| self.layout.outputs[*index].data_type());
            key.values().zip(columns).all(|(value, data_type)| fits(value, data_type))
        });
        keys.sort_by(|left, right| order_all(left.values(), right.values()));
        keys.dedup_by(|left, right| order_all(left.values(), right.values()).is_eq());
        let mut rest = &keys[..];
        while !rest.is_empty() {
            let literals = rest.iter().take(self.keys_per_read).map(|key| self.literals(*key, out));
            let literals = literals.collect::<Result<Vec<_>>>()?;
            let count = rows_per_statement(&literals, self.keys_per_read);
            let sql = self.query.rows(&self.query.has_key_among(&literals[..count]));
            let Some(answer) =
                out.query(&sql, if count == 1 { LARGEST_ROW } else { ANSWER_BYTES }).await?
            else {
                if count == 1 {
                    return Err(Error::fatal(format!("the rows for the key {} are over 256 MiB", rest[0]))
                        .with_hint("leave that key out with WHERE, or join fewer tables with several rows for it"));
                }
                self.keys_per_read = count / 2;
                continue;
            };
            if answer.bytes() < ANSWER_BYTES / 4 && count == self.keys_per_read {
                self.keys_per_read = (2 * count).min(MOST_KEYS_PER_READ);
            }
            self.send(&rest[..count], &answer, op, out).await?;
            rest = &rest[count..];
        }
        Ok(())
    }

    async fn send(
        &mut self,
        keys: &[Row<'_>],
        answer: &QueryResult,
        op: Op,
        out: &mut ViewOutput<'_>,
    ) -> Result<()> {
        let Layout { parts, key, .. } = &self.layout;
        let key_of = |row| cells(row, key.iter().copied());
        let mut rows: Vec<_> = answer.rows().collect();
        rows.sort_by(|left, right| order_all(key_of(*left), key_of(*right)));

        // Deletes go first, since a sink may treat a deleted key as equal to one that remains.
        for asked in keys.iter().filter(|_| op != Op::Read) {
            if rows.binary_search_by(|row| order_all(key_of(*row), asked.values())).is_err() {
                let value =
                    |outputs: &[usize]| asked.at(key.iter().position(|it| outputs == [*it])?);
                out.send(Op::Delete, |row| {
                    parts
                        .iter()
                        .for_each(|part| row.push(value(&part.outputs).unwrap_or(Value::Absent)));
                    Ok(())
                })
                .await?;
            }
        }
        let mut rest = &mut rows[..];
        while let Some(first) = rest.first().copied() {
            let count = rest
                .iter()
                .take_while(|row| order_all(key_of(**row), key_of(first)).is_eq())
                .count();
            let group;
            (group, rest) = rest.split_at_mut(count);
            // A retry reopens the view with the server's new types. If that does not help, the
            // query is at fault.
            let classify = |mismatch: Error| {
                self.type_mismatches += 1;
                if self.type_mismatches < MOST_TYPE_MISMATCHES {
                    Error::transient(mismatch)
                } else {
                    mismatch
                }
            };
            out.send(op, |row| self.layout.write(group, row).map_err(classify)).await?;
        }
        Ok(())
    }
}
