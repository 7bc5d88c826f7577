//! One table's writes that have not been sent yet.

use std::sync::Arc;

use cdc_core::{Error, Meta, Result, Row, async_trait};

use super::{
    bulk::{Action, Bulk, Target},
    destination::Elasticsearch,
    document::{DocumentEncoder, members},
    search, stored,
};
use crate::mirror::{Delete, FoundRow, Scalar, StoredRows, Upsert, Writer};

#[derive(Clone)]
pub(super) struct Buffer {
    store: Elasticsearch,
    encoder: Arc<DocumentEncoder>,
    bulk: Bulk,
    /// Scratch space.
    id: Vec<u8>,
}

impl Buffer {
    pub(super) fn new(store: Elasticsearch, encoder: DocumentEncoder) -> Self {
        let bulk = Bulk::with_opaque_fields(encoder.opaque_fields());
        Self { store, encoder: encoder.into(), bulk, id: Vec::new() }
    }

    #[inline]
    fn push(&mut self, meta: Meta<'_>, key: Row<'_>, row: Option<&Upsert<'_>>) -> Result<()> {
        let Self { encoder, bulk, id, .. } = self;
        id.clear();
        match encoder.schema.key() {
            [] => encoder.write_change_id(meta.id(), id),
            _ => encoder.write_id(key, id)?,
        }
        let id = str::from_utf8(id).map_err(Error::fatal)?;
        let target = Target { index: &encoder.index, id, version: meta.version(), routing: None };
        match row {
            Some(row) => bulk.push(Action::Index, target, |out| encoder.write(row.cells, out)),
            None => bulk.push(Action::Delete, target, |_| Ok(())),
        }
    }

    fn cells(&self, document: &str, columns: &[usize]) -> Result<Vec<Vec<u8>>> {
        let members = members(document.as_bytes())?;
        let cell = |index: &usize| {
            let name = self.encoder.schema.columns()[*index].name();
            let field = self.encoder.field_of(name);
            match field.and_then(|field| members.get(&field.name)) {
                Some(value) => Ok(value.get().into()),
                None if field.is_some_and(|it| it.may_be_hidden) => {
                    Err(Error::fatal(format!("an update leaves out {name}, and so does the index's _source"))
                        .with_hint("keep it in _source, or have the source log whole rows and load the index again")
                        .into_refusal())
                }
                None => Ok(b"null".into()),
            }
        };
        columns.iter().map(cell).collect()
    }
}

#[async_trait]
impl Writer for Buffer {
    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        self.encoder.write_id(key, out)
    }

    #[inline]
    fn upsert(&mut self, row: &Upsert<'_>) -> Result<bool> {
        self.push(row.meta, row.key, Some(row)).map(|()| true)
    }

    #[inline]
    fn delete(&mut self, row: &Delete<'_>) -> Result<()> {
        self.push(row.meta, row.key, None)
    }

    async fn look_up(
        &self,
        ids: &[&[u8]],
        columns: &[usize],
        mut most_bytes: usize,
    ) -> Result<Option<StoredRows>> {
        let mut rows = StoredRows::new();
        for ids in ids.chunks(stored::MOST_FETCHED) {
            let texts = ids.iter().map(|id| str::from_utf8(id).map_err(Error::fatal));
            let texts = texts.collect::<Result<Vec<_>>>()?;
            let fetched =
                stored::fetch(&self.store.client, &self.encoder.index, &texts, most_bytes);
            let Some(documents) = fetched.await? else { return Ok(None) };
            for (id, document) in ids.iter().zip(documents) {
                let Some(document) = document else { continue };
                let cells = self.cells(document.get(), columns)?;
                most_bytes = most_bytes.saturating_sub(cells.iter().map(Vec::len).sum());
                rows.insert(id.to_vec(), cells);
            }
        }
        Ok(Some(rows))
    }

    fn can_find(&self, column: usize, searches_by_it: bool) -> bool {
        search::can_find(&self.encoder, column, searches_by_it)
    }

    async fn find_rows(
        &self,
        by: &[usize],
        values: &[Vec<Scalar>],
        columns: &[usize],
        most_rows: usize,
    ) -> Result<Option<Vec<FoundRow>>> {
        search::find_rows(&self.store.client, &self.encoder, (by, values), columns, most_rows).await
    }

    #[inline]
    fn bytes(&self) -> usize {
        self.bulk.bytes()
    }

    async fn send(self) -> Result<()> {
        Self::send_all(vec![self]).await.into_iter().collect()
    }

    /// One request can serve many indexes.
    async fn send_all(buffers: Vec<Self>) -> Vec<Result<()>> {
        let Some(store) = buffers.first().map(|buffer| buffer.store.clone()) else {
            return Vec::new();
        };
        store.deliver(buffers.into_iter().map(|buffer| buffer.bulk).collect()).await
    }
}
