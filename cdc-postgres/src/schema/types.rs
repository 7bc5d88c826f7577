//! Looks types up in the catalog.

use std::collections::{BTreeSet, HashMap};

use cdc_core::Result;
use serde::Deserialize;

use crate::{
    client::{Connection, array},
    pgoutput::TypeId,
    values::ColumnKind,
};

/// Lower oids are the same on every server.
const FIRST_UNFIXED_OID: u32 = 10_000;

/// The oids of built-in types.
mod oid {
    pub(super) const BOOL: u32 = 16;
    pub(super) const BYTEA: u32 = 17;
    pub(super) const INT8: u32 = 20;
    pub(super) const INT2: u32 = 21;
    pub(super) const INT4: u32 = 23;
    pub(super) const TEXT: u32 = 25;
    pub(super) const OID: u32 = 26;
    pub(super) const XID: u32 = 28;
    pub(super) const CID: u32 = 29;
    pub(super) const JSON: u32 = 114;
    pub(super) const POINT: u32 = 600;
    pub(super) const FLOAT4: u32 = 700;
    pub(super) const FLOAT8: u32 = 701;
    pub(super) const MONEY: u32 = 790;
    pub(super) const VARCHAR: u32 = 1043;
    pub(super) const DATE: u32 = 1082;
    pub(super) const TIME: u32 = 1083;
    pub(super) const TIMESTAMP: u32 = 1114;
    pub(super) const TIMESTAMPTZ: u32 = 1184;
    pub(super) const INTERVAL: u32 = 1186;
    pub(super) const TIMETZ: u32 = 1266;
    pub(super) const BIT: u32 = 1560;
    pub(super) const VARBIT: u32 = 1562;
    pub(super) const NUMERIC: u32 = 1700;
    pub(super) const UUID: u32 = 2950;
    pub(super) const JSONB: u32 = 3802;
    pub(super) const XID8: u32 = 5069;
}

/// The types that still exist, among those that were asked for.
#[derive(Default)]
pub(crate) struct Types(HashMap<TypeId, Type>);

#[derive(Clone)]
pub(crate) struct Type {
    pub(crate) name: String,
    pub(crate) kind: ColumnKind,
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

    /// Asks the server only if one is not among the built-in ones that are known, and adds to those.
    pub(super) async fn load_beyond(
        known: &mut Self,
        connection: &mut Connection,
        wanted: &[TypeId],
    ) -> Result<Self> {
        let found = wanted.iter().map(|id| Some((*id, known.get(*id)?.clone())));
        if let Some(all) = found.collect() {
            return Ok(Self(all));
        }
        let types = Self::load(connection, wanted.iter().copied()).await?;
        let built_in = types.0.iter().filter(|(id, _)| id.0 < FIRST_UNFIXED_OID);
        known.0.extend(built_in.map(|(id, it)| (*id, it.clone())));
        Ok(types)
    }

    pub(crate) fn add(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    pub(crate) fn get(&self, id: TypeId) -> Option<&Type> {
        self.0.get(&id)
    }

    /// Whether a value that is not rewritten has the same text in both.
    pub(super) fn have_same_text(&self, old: TypeId, new: TypeId) -> bool {
        const TEXT_AND_VARCHAR: [u32; 2] = [oid::TEXT, oid::VARCHAR];
        let [Some(old), Some(new)] = [old, new].map(|id| self.get(id).map(|it| it.base)) else {
            return false;
        };
        old == new || [old, new].iter().all(|oid| TEXT_AND_VARCHAR.contains(oid))
    }
}

fn resolve(id: TypeId, entries: &HashMap<TypeId, &Entry>, depth: u8) -> Option<Type> {
    let entry = entries.get(&id)?;
    let deeper = depth.checked_add(1)?;
    let name = entry.name.clone();
    if let Some(base) = entry.base {
        return Some(Type { name, ..resolve(base, entries, deeper)? });
    }
    let kind = match (entry.element, &entry.labels) {
        (Some(element), _) => ColumnKind::Array {
            element: Box::new(resolve((element, id.1), entries, deeper)?.kind),
            delimiter: entries.get(&(element, id.1))?.delimiter,
        },
        (None, Some(labels)) => ColumnKind::Enum(labels.clone()),
        (None, None) => built_in(id, entry.money_scale),
    };
    Some(Type {
        built_in: (id.0 < FIRST_UNFIXED_OID).then(|| name.clone()),
        base: id.0,
        name,
        kind,
    })
}

fn built_in((oid, modifier): TypeId, money_scale: u8) -> ColumnKind {
    let fraction = u8::try_from(modifier).unwrap_or(6);
    match oid {
        oid::BOOL => ColumnKind::Bool,
        oid::BYTEA => ColumnKind::Bytes,
        oid::INT8 => ColumnKind::Int(64),
        oid::INT2 => ColumnKind::Int(16),
        oid::INT4 => ColumnKind::Int(32),
        oid::OID | oid::XID | oid::CID => ColumnKind::UInt(32),
        oid::XID8 => ColumnKind::UInt(64),
        oid::JSON | oid::JSONB => ColumnKind::Json,
        oid::POINT => ColumnKind::Point,
        oid::FLOAT4 => ColumnKind::Float32,
        oid::FLOAT8 => ColumnKind::Float64,
        oid::MONEY => ColumnKind::Money(money_scale),
        oid::DATE => ColumnKind::Date,
        oid::TIME => ColumnKind::Time(fraction),
        oid::TIMESTAMP => ColumnKind::DateTime(fraction),
        oid::TIMESTAMPTZ => ColumnKind::Timestamp(fraction),
        oid::INTERVAL => ColumnKind::Interval,
        oid::TIMETZ => ColumnKind::ZonedTime,
        oid::BIT if (1..=64).contains(&modifier) => ColumnKind::Bits(modifier as u8),
        oid::BIT | oid::VARBIT => ColumnKind::BitString,
        // Past a header of 4, the precision is above a signed scale of 11 bits.
        oid::NUMERIC => ColumnKind::Decimal((modifier >= 4).then(|| {
            let packed = modifier - 4;
            ((packed >> 16) as u16, (packed as i16) << 5 >> 5)
        })),
        oid::UUID => ColumnKind::Uuid,
        _ => ColumnKind::Text,
    }
}
