use std::{fmt, ops::Range};

use super::{
    cells::{Cell, Heap},
    schema::{Column, TableSchema},
    value::Value,
};

/// The values of one row, or of its key.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub(super) schema: &'a TableSchema,
    heap: &'a Heap,
    cells: &'a [Cell],
    /// Set for a key: the row's other image, which has the key columns that this one left out.
    key_fallback: Option<&'a [Cell]>,
}

impl<'a> Row<'a> {
    #[inline]
    pub(super) fn new(schema: &'a TableSchema, heap: &'a Heap, cells: &'a [Cell]) -> Self {
        Self { schema, heap, cells, key_fallback: None }
    }

    #[inline]
    pub(super) fn key(self, other_image: Self) -> Self {
        Self { key_fallback: Some(other_image.cells), ..self }
    }

    /// The value of the column with this name, if there is such a column.
    pub fn get(&self, name: &str) -> Option<Value<'a>> {
        self.iter().find(|(column, _)| column.name() == name).map(|(_, value)| value)
    }

    /// The value at this index of its columns, if it has so many.
    #[inline(always)]
    pub fn at(&self, index: usize) -> Option<Value<'a>> {
        let mut field = Fields { row: *self, left: index..self.width() };
        field.next().map(|(_, value)| value)
    }

    #[inline(always)]
    fn width(&self) -> usize {
        if self.key_fallback.is_some() { self.schema.key().len() } else { self.cells.len() }
    }

    pub(crate) fn is_absent(&self, column: usize) -> bool {
        matches!(self.cells[column], Cell::Absent)
    }

    /// Each column with its value.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&'a Column, Value<'a>)> + use<'a> {
        Fields { row: *self, left: 0..self.width() }
    }

    /// The values alone.
    #[inline]
    pub fn values(&self) -> impl ExactSizeIterator<Item = Value<'a>> + use<'a> {
        self.iter().map(|(_, value)| value)
    }
}

/// Values that outlive their batch.
pub(crate) struct OwnedRow(Heap, Vec<Cell>);

impl OwnedRow {
    pub(crate) fn new<'a>(values: impl Iterator<Item = Value<'a>>) -> Self {
        let mut heap = Heap::default();
        let cells = values.map(|value| heap.write(value)).collect();
        Self(heap, cells)
    }

    pub(crate) fn bytes(&self) -> usize {
        let Self(Heap { text, bytes, elements }, cells) = self;
        text.len() + bytes.len() + size_of::<Cell>() * (elements.len() + cells.len())
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = Value<'_>> {
        self.1.iter().map(|cell| self.0.read(cell))
    }
}

/// A struct rather than a closure, so that a sink's match on the value fuses with the cell's.
struct Fields<'a> {
    row: Row<'a>,
    left: Range<usize>,
}

impl<'a> Iterator for Fields<'a> {
    type Item = (&'a Column, Value<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let Row { schema, heap, mut cells, key_fallback } = self.row;
        let mut index = self.left.next()?;
        if let Some(fallback) = key_fallback {
            index = schema.key()[index];
            if matches!(cells[index], Cell::Absent) {
                cells = fallback;
            }
        }
        Some((&schema.columns()[index], heap.read(&cells[index])))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.left.size_hint()
    }
}

impl ExactSizeIterator for Fields<'_> {}

impl fmt::Debug for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().map(|(column, value)| (column.name(), value))).finish()
    }
}
