//! Reads rows back: for partial updates, for cascades, and for verification.

use std::{pin::pin, sync::Arc};

use cdc_core::{Error, MirrorTable, Result, Row, Scan, Value, async_trait};
use cdc_postgres::sql::{Session, classify};
use futures::TryStreamExt;

use super::{
    link::Link,
    merge::run,
    shape::{Field, Shape, cells, is_storable, list, matching, value_of},
    types::Scalar as Stored,
};
use crate::mirror::{FoundRow, Scalar, StoredRows};

/// SQL for the `number` of a row `t`, and then its cells in these columns.
fn select(shape: &Shape, number: &str, columns: &[usize]) -> String {
    let cells: String =
        columns.iter().map(|it| format!(", {}", shape.fields[*it].select())).collect();
    format!("SELECT {number}{cells} FROM {} t", shape.name)
}

fn parse(
    shape: &Shape,
    columns: &[usize],
    row: &tokio_postgres::Row,
) -> Result<(u64, Vec<String>)> {
    let cell =
        |(place, index): (usize, &usize)| Ok(shape.fields[*index].read(row.try_get(place + 1)?));
    let cells = columns.iter().enumerate().map(cell).collect::<Result<_, _>>();
    Ok((row.try_get::<_, i64>(0).map_err(classify)? as u64, cells.map_err(classify)?))
}

/// Those that a stored row can have, each with its index.
fn storable<'a>(ids: impl IntoIterator<Item = (u64, &'a [u8])>) -> Vec<(u64, &'a str)> {
    let texts = ids.into_iter().filter_map(|(number, id)| Some((number, str::from_utf8(id).ok()?)));
    texts.filter(|(_, id)| is_storable(id)).collect()
}

pub(super) async fn look_up(
    session: Session,
    shape: &Shape,
    ids: &[&[u8]],
    columns: &[usize],
    most_bytes: usize,
) -> Result<Option<StoredRows>> {
    let (slots, mut found, mut bytes) = (shape.id_slots(), StoredRows::new(), 0);
    let sql = |rows: &str| {
        format!("{}, {rows} WHERE {}", select(shape, "s.number", columns), matching(&slots))
    };
    let wanted = storable((0..).zip(ids.iter().copied()));
    let mut rows = pin!(Shape::given(&session, sql, &slots, wanted).await?);
    // The answer is read to its end, since an error there would spoil the transaction.
    while let Some(row) = rows.try_next().await.map_err(classify)? {
        let (number, cells) = parse(shape, columns, &row)?;
        bytes += cells.iter().map(String::len).sum::<usize>();
        if let Some(id) = ids.get(number as usize).filter(|_| bytes <= most_bytes) {
            found.insert(id.to_vec(), cells.into_iter().map(String::into_bytes).collect());
        }
    }
    Ok((bytes <= most_bytes).then_some(found))
}

pub(super) fn can_find(field: &Field) -> bool {
    use Stored::*;
    field.side.is_none()
        && matches!(field.data_type.scalar, Int(_) | Numeric(Some((_, 0))) | Text(_) | Uuid | Bytes)
}

fn value_for<'a>(field: &Field, scalar: &'a Scalar) -> Option<Value<'a>> {
    match scalar {
        Scalar::Null => None,
        Scalar::Int(it) => {
            (*it).try_into().map(Value::Int).or((*it).try_into().map(Value::UInt)).ok()
        }
        Scalar::Bytes(it) if field.data_type.scalar == Stored::Bytes => Some(Value::Bytes(it)),
        Scalar::Bytes(it) => str::from_utf8(it).ok().map(Value::Text),
    }
}

fn scalar_of(field: &Field, cell: &str) -> Result<Scalar> {
    let Some(text) = cells(cell).next().and_then(value_of) else { return Ok(Scalar::Null) };
    Ok(match field.data_type.scalar {
        Stored::Int(_) | Stored::Numeric(_) => Scalar::Int(text.parse().map_err(Error::fatal)?),
        Stored::Bytes => {
            Scalar::Bytes(hex::decode(text.trim_start_matches("\\x")).map_err(Error::fatal)?.into())
        }
        _ => Scalar::Bytes(text.as_bytes().into()),
    })
}

pub(super) async fn find_rows(
    session: Session,
    shape: &Shape,
    (by, values): (&[usize], &[Vec<Scalar>]),
    columns: &[usize],
    most_rows: usize,
) -> Result<Option<Vec<FoundRow>>> {
    let mut texts = vec![String::new(); values.len()];
    for (text, values) in texts.iter_mut().zip(values) {
        for (field, scalar) in by.iter().map(|it| &shape.fields[*it]).zip(values) {
            field.write(value_for(field, scalar).unwrap_or(Value::Null), text)?;
        }
    }
    let (slots, select) = (shape.slots(by.iter().copied()), select(shape, "0::int8", columns));
    let sql =
        |rows: &str| format!("{select}, {rows} WHERE {} LIMIT {}", matching(&slots), most_rows + 1);
    let wanted = storable(texts.iter().map(|it| (0, it.as_bytes())));
    let (mut rows, mut found) =
        (pin!(Shape::given(&session, sql, &slots, wanted).await?), Vec::new());
    while let Some(row) = rows.try_next().await.map_err(classify)? {
        let cells = parse(shape, columns, &row)?.1;
        let values =
            columns.iter().zip(&cells).map(|(at, cell)| scalar_of(&shape.fields[*at], cell));
        found.push(FoundRow { values: values.collect::<Result<_>>()?, version: 0 });
    }
    Ok((found.len() <= most_rows).then_some(found))
}

/// A row's version is the transaction that wrote it.
const VERSION: &str = "t.xmin::text::int8";

pub(super) struct Verifier {
    pub(super) link: Arc<Link>,
    pub(super) shape: Shape,
    /// The columns in which the server respells the source's values.
    pub(super) respelt: Vec<bool>,
}

#[async_trait]
impl MirrorTable for Verifier {
    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        let mut id = String::new();
        self.shape.write_id(key, &mut id).map(|()| out.extend(id.bytes()))
    }

    fn write_value(&self, column: usize, value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
        let mut cell = String::new();
        self.shape.fields[column].write(value, &mut cell).map(|_| out.extend(cell.bytes()))
    }

    async fn scan(&self, out: &mut Scan) -> Result<()> {
        let (session, shape) = (self.link.connect().await?, &self.shape);
        let columns = Vec::from_iter(0..shape.fields.len());
        let sql = select(shape, VERSION, &columns);
        let rows = session.query_typed_raw(&sql, Vec::<(i32, _)>::new()).await;
        let mut rows = pin!(rows.map_err(classify)?);
        while let Some(row) = rows.try_next().await.map_err(classify)? {
            let (version, all) = parse(shape, &columns, &row)?;
            let id: String = shape.key.iter().map(|index| &*all[*index]).collect();
            let name = list(cells(&id).filter_map(value_of), String::from);
            let values = all
                .iter()
                .zip(&self.respelt)
                .map(|(it, is_respelt)| (!is_respelt).then_some(it.as_bytes()));
            out.push(id.as_bytes(), version, &name, values.collect::<Vec<_>>()).await?;
        }
        Ok(())
    }

    async fn remove(&self, rows: &[(Vec<u8>, u64)], _next_version: u64) -> Result<()> {
        let (name, slots) = (&self.shape.name, self.shape.id_slots());
        let sql = |rows: &str| {
            format!(
                "DELETE FROM {name} t USING {rows} WHERE {} AND {VERSION} = s.number",
                matching(&slots)
            )
        };
        let rows = storable(rows.iter().map(|(id, version)| (*version, &id[..])));
        run(&self.link.connect().await?, sql, &slots, rows).await.map(drop)
    }
}
