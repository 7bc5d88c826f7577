//! One table's buffer.

use std::{ops::Range, sync::Arc};

use cdc_core::{Error, Op, Result, Row, Value, async_trait};

use super::{
    definition::{Attribute, refusal},
    merge, read,
    shape::{Shape, side_text},
    store::Store,
};
use crate::mirror::{Cell, Delete, FoundRow, Scalar, StoredRows, Upsert, Writer};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    /// As far as the source says, the table lacks its key.
    Insert,
    Upsert,
    Delete,
}

#[derive(Clone)]
struct Entry {
    action: Action,
    version: u64,
    id: Range<usize>,
    row: Range<usize>,
}

/// An entry with its texts. A deletion has only an id.
#[derive(Clone, Copy)]
pub(super) struct Write<'a> {
    pub(super) action: Action,
    pub(super) version: u64,
    pub(super) id: &'a str,
    pub(super) row: &'a str,
}

#[derive(Clone)]
pub(super) struct Rows {
    store: Store,
    shape: Arc<Shape>,
    text: String,
    entries: Vec<Entry>,
}

impl Rows {
    pub(super) fn new(store: Store, shape: Shape) -> Self {
        Self { store, shape: shape.into(), text: String::new(), entries: Vec::new() }
    }

    /// Appends nothing, and gives none, if a value has no place. Otherwise counts those that do not fit.
    fn write_row<'a>(&mut self, cells: impl Iterator<Item = Cell<'a>>) -> Result<Option<usize>> {
        let (start, mut unfit) = (self.text.len(), 0);
        for (field, cell) in self.shape.fields.iter().zip(cells) {
            match cell {
                Cell::Stored(cell) => self.text += str::from_utf8(cell).map_err(Error::fatal)?,
                Cell::Value(value) if field.write(value, &mut self.text)? => {}
                Cell::Value(_) if field.side.is_some() => unfit += 1,
                Cell::Value(_) => {
                    self.text.truncate(start);
                    return Ok(None);
                }
            }
        }
        Ok(Some(unfit))
    }

    /// Call it after the row, which begins at `start`.
    fn push(&mut self, action: Action, version: u64, start: usize, key: Row<'_>) -> Result<()> {
        let row = start..self.text.len();
        self.shape.write_id(key, &mut self.text)?;
        let id = if self.shape.key.is_empty() { row.clone() } else { row.end..self.text.len() };
        self.entries.push(Entry { action, version, id, row });
        Ok(())
    }
}

#[async_trait]
impl Writer for Rows {
    fn upsert(&mut self, row: &Upsert<'_>) -> Result<bool> {
        let start = self.text.len();
        let Some(unfit) = self.write_row(row.cells.iter().copied())? else {
            let mut key = self.shape.key.iter().zip(row.key.values());
            return match key.find(|(index, value)| !self.shape.fields[**index].fits(*value)) {
                None => Ok(false),
                Some((index, value)) => {
                    let Attribute { name, type_name, .. } = &self.shape.fields[*index].own;
                    let problem = format!(
                        "its key {name} is {type_name}, which cannot hold {:.200}",
                        side_text(value)?
                    );
                    Err(refusal(problem, "change that value at the source"))
                }
            };
        };
        for cx in (0..unfit).filter_map(|_| self.store.link.cx.as_ref()) {
            let table = row.meta.table();
            let problem =
                format_args!("a value of {table} does not fit, and is kept in a column beside it");
            cx.warnings().raise("postgres_unfit_value", problem);
        }
        let action = if row.op == Op::Update { Action::Upsert } else { Action::Insert };
        self.push(action, row.meta.version(), start, row.key).map(|()| true)
    }

    fn delete(&mut self, row: &Delete<'_>) -> Result<()> {
        let (start, is_keyless) = (self.text.len(), self.shape.key.is_empty());
        // A row that has no place was never written.
        if let Some(before) = row.before.filter(|_| is_keyless)
            && self.write_row(before.values().map(Cell::Value))?.is_none()
        {
            return Ok(());
        }
        self.push(Action::Delete, row.meta.version(), start, row.key)
    }

    fn bytes(&self) -> usize {
        self.text.len() + self.entries.len() * size_of::<Entry>()
    }

    async fn send(self) -> Result<()> {
        let write = |Entry { action, version, id, row }: &Entry| Write {
            action: *action,
            version: *version,
            id: &self.text[id.clone()],
            row: &self.text[row.clone()],
        };
        let writes = merge::net(self.entries.iter().map(write), self.shape.key.is_empty());
        merge::apply(&self.store, &self.shape, &writes).await
    }

    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        let mut id = String::new();
        self.shape.write_id(key, &mut id).map(|()| out.extend(id.bytes()))
    }

    async fn look_up(
        &self,
        ids: &[&[u8]],
        columns: &[usize],
        most_bytes: usize,
    ) -> Result<Option<StoredRows>> {
        self.store.link.read(|it| read::look_up(it, &self.shape, ids, columns, most_bytes)).await
    }

    fn can_find(&self, column: usize, _searches_by_it: bool) -> bool {
        read::can_find(&self.shape.fields[column])
    }

    async fn find_rows(
        &self,
        by: &[usize],
        values: &[Vec<Scalar>],
        columns: &[usize],
        most_rows: usize,
    ) -> Result<Option<Vec<FoundRow>>> {
        self.store
            .link
            .read(|it| read::find_rows(it, &self.shape, (by, values), columns, most_rows))
            .await
    }

    fn fits(&self, column: usize, value: Value<'_>) -> bool {
        let field = &self.shape.fields[column];
        // A key can have no side column, and is refused when it is written.
        field.side.is_some() || field.fits(value) || self.shape.key.contains(&column)
    }
}
