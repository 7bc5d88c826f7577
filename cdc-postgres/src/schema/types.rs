//! Looks types up in the catalog.

use std::collections::{BTreeSet, HashMap};

use cdc_core::Result;
use serde::Deserialize;

use crate::{
    client::{Connection, array},
    pgoutput::TypeId,
    values::Kind,
};

/// Lower oids are the same on every server.
const FIRST_UNFIXED_OID: u32 = 10_000;

/// The types that still exist, among those that were asked for.
#[derive(Default)]
pub(crate) struct Types(HashMap<TypeId, Type>);

#[derive(Clone)]
pub(crate) struct Type {
    pub(crate) name: String,
    pub(crate) kind: Kind,
    /// The name of the built-in type that it is, or is a domain over.
    pub(super) built_in: Option<String>,
    /// The oid of the type that it is, or is a domain over.
    base: u32,
}

#[derive(Deserialize)]
struct Entry {
    id: TypeId,
    name: String,
    base: Option<TypeId>,
    element: Option<u32>,
    delimiter: char,
    labels: Option<Vec<String>>,
    money_scale: u8,
}

impl Types {
    pub(crate) async fn load(
        connection: &mut Connection,
        wanted: impl Iterator<Item = TypeId>,
    ) -> Result<Self> {
        let wanted: BTreeSet<_> = wanted.collect();
        let oids = array(wanted.iter().map(|id| id.0), "oid");
        let modifiers = array(wanted.iter().map(|id| id.1), "int");
        let sql = "WITH RECURSIVE needed (oid, modifier) AS (
               SELECT * FROM unnest($1, $2)
               UNION
               SELECT CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.typelem END,
                      CASE t.typtype WHEN 'd' THEN t.typtypmod ELSE n.modifier END
               FROM needed n JOIN pg_type t USING (oid))
             SELECT json_build_array(t.oid::int8, n.modifier) AS id,
               format_type(t.oid, n.modifier) AS name,
               CASE t.typtype WHEN 'd' THEN json_build_array(t.typbasetype::int8, t.typtypmod) END AS base,
               CASE WHEN t.typoutput = 'array_out'::regproc THEN t.typelem::int8 END AS element,
               t.typdelim AS delimiter,
               CASE t.typtype WHEN 'e' THEN ARRAY(
                 SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) END AS labels,
               scale(0::money::numeric) AS money_scale
             FROM needed n JOIN pg_type t USING (oid)";
        let entries: Vec<Entry> =
            connection.select_prepared(("types", "oid[], int[]"), sql, &[oids, modifiers]).await?;
        let entries: HashMap<_, _> = entries.iter().map(|entry| (entry.id, entry)).collect();
        let resolved = wanted.into_iter().filter_map(|id| Some((id, resolve(id, &entries, 0)?)));
        Ok(Self(resolved.collect()))
    }

    pub(crate) fn add(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    pub(crate) fn get(&self, id: TypeId) -> Option<&Type> {
        self.0.get(&id)
    }

    /// Whether a value that is not rewritten has the same text in both.
    pub(super) fn write_alike(&self, old: TypeId, new: TypeId) -> bool {
        const TEXT_AND_VARCHAR: [u32; 2] = [25, 1043];
        let [Some(old), Some(new)] = [old, new].map(|id| self.get(id).map(|it| it.base)) else {
            return false;
        };
        old == new || [old, new].iter().all(|oid| TEXT_AND_VARCHAR.contains(oid))
    }
}

fn resolve(id: TypeId, entries: &HashMap<TypeId, &Entry>, depth: u8) -> Option<Type> {
    let (entry, deeper) = (entries.get(&id)?, depth.checked_add(1)?);
    let name = entry.name.clone();
    if let Some(base) = entry.base {
        return Some(Type { name, ..resolve(base, entries, deeper)? });
    }
    let kind = match (entry.element, &entry.labels) {
        (Some(element), _) => Kind::Array {
            element: Box::new(resolve((element, id.1), entries, deeper)?.kind),
            delimiter: entries.get(&(element, id.1))?.delimiter,
        },
        (None, Some(labels)) => Kind::Enum(labels.clone()),
        (None, None) => built_in(id, entry.money_scale),
    };
    Some(Type {
        built_in: (id.0 < FIRST_UNFIXED_OID).then(|| name.clone()),
        base: id.0,
        name,
        kind,
    })
}

fn built_in((oid, modifier): TypeId, money_scale: u8) -> Kind {
    let fraction = u8::try_from(modifier).unwrap_or(6);
    match oid {
        16 => Kind::Bool,
        17 => Kind::Bytes,
        20 => Kind::Int(64),
        21 => Kind::Int(16),
        23 => Kind::Int(32),
        // oid, xid and cid, then xid8.
        26 | 28 | 29 => Kind::UInt(32),
        5069 => Kind::UInt(64),
        114 | 3802 => Kind::Json,
        600 => Kind::Point,
        700 => Kind::Float32,
        701 => Kind::Float64,
        790 => Kind::Money(money_scale),
        1082 => Kind::Date,
        1083 => Kind::Time(fraction),
        1114 => Kind::DateTime(fraction),
        1184 => Kind::Timestamp(fraction),
        1186 => Kind::Interval,
        1266 => Kind::ZonedTime,
        1560 if (1..=64).contains(&modifier) => Kind::Bits(modifier as u8),
        1560 | 1562 => Kind::BitString,
        // Past a header of 4, the precision is above a signed scale of 11 bits.
        1700 => Kind::Decimal((modifier >= 4).then(|| {
            let packed = modifier - 4;
            ((packed >> 16) as u16, (packed as i16) << 5 >> 5)
        })),
        2950 => Kind::Uuid,
        _ => Kind::Text,
    }
}
