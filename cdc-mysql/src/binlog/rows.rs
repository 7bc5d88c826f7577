use cdc_core::{Op, Result};

use super::{Event, kind};
use crate::wire::Reader;

/// Changed rows of one table.
pub(crate) struct Rows<'a> {
    pub(crate) table_id: u64,
    pub(crate) op: Op,
    pub(crate) width: usize,
    /// Which columns are in each row's first image, and in an update's second.
    pub(crate) present: (&'a [u8], Option<&'a [u8]>),
    pub(crate) images: Reader<'a>,
}

impl<'a> Rows<'a> {
    #[inline]
    pub(crate) fn parse(event: &Event<'a>) -> Result<Self> {
        let op = match event.kind {
            kind::WRITE_ROWS | kind::WRITE_ROWS_V1 => Op::Insert,
            kind::DELETE_ROWS | kind::DELETE_ROWS_V1 => Op::Delete,
            _ => Op::Update,
        };
        let mut body = Reader::new(event.body);
        let (table_id, _flags) = (body.little(6)?, body.u16()?);
        if event.kind >= kind::WRITE_ROWS {
            let length_with_itself = usize::from(body.u16()?);
            let _partition_and_ndb_details = body.take(length_with_itself.saturating_sub(2))?;
        }
        let width = body.packed()?;
        let mut bitmap = || body.take(width.div_ceil(8));
        let present = (bitmap()?, (op == Op::Update).then(bitmap).transpose()?);
        Ok(Self { table_id, op, width, present, images: body })
    }
}
