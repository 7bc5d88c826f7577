//! The single-byte encodings that leave some bytes unassigned, such as WIN1252.
//!
//! A database stores those bytes, and then cannot convert them to UTF-8. That would end the stream
//! for good, with no table named. So such a database sends its own bytes, which are converted here.

use cdc_core::{Error, Result};
use encoding_rs::Encoding;

use crate::{
    pgoutput::tag,
    wire::{Reader, backend},
};

/// It stands for an unassigned byte, which thereby becomes invalid text.
const NOT_UTF_8: &[u8] = b"\xff";
/// A replication message's kind, two positions and a time.
const REPLICATION_HEADER: usize = 25;

#[derive(Clone, Copy)]
pub(super) struct CodePage(&'static Encoding);

impl CodePage {
    pub(super) fn of(server_encoding: &str) -> Option<Self> {
        let label = match server_encoding {
            "LATIN3" => server_encoding.into(),
            "ISO_8859_6" | "ISO_8859_7" | "ISO_8859_8" => server_encoding.replace('_', "-"),
            _ => format!("windows-{}", server_encoding.strip_prefix("WIN")?),
        };
        Encoding::for_label(label.as_bytes()).map(Self)
    }

    pub(super) fn encode(self, sql: &str) -> Result<Vec<u8>> {
        match self.0.encode(sql) {
            (bytes, _, false) => Ok(bytes.into()),
            (_, encoding, true) => Err(Error::fatal(format!(
                "a name or a value has a character that the database's {} lacks",
                encoding.name()
            ))),
        }
    }

    /// Writes the body of a server's message again, with its text in UTF-8.
    pub(super) fn decode(self, tag: u8, body: &[u8], out: &mut Vec<u8>) -> Result<()> {
        out.clear();
        let mut message = Converter { encoding: self.0, input: Reader::new(body), out };
        match tag {
            backend::ERROR_RESPONSE | backend::NOTICE_RESPONSE => message.text(body.len())?,
            backend::DATA_ROW => (0..message.count()?).try_for_each(|_| message.value())?,
            backend::COPY_DATA if body.starts_with(&[tag::XLOG_DATA]) => message.pgoutput()?,
            _ => {}
        }
        message.copy(message.input.rest().len()).map(drop)
    }
}

struct Converter<'a> {
    encoding: &'static Encoding,
    input: Reader<'a>,
    out: &'a mut Vec<u8>,
}

impl<'a> Converter<'a> {
    fn copy(&mut self, length: usize) -> Result<&'a [u8]> {
        self.input.take(length).inspect(|bytes| self.out.extend_from_slice(bytes))
    }

    fn count(&mut self) -> Result<u16> {
        Reader::new(self.copy(2)?).u16()
    }

    fn text(&mut self, length: usize) -> Result<()> {
        let (text, _) = self.encoding.decode_without_bom_handling(self.input.take(length)?);
        for (index, part) in text.split(char::REPLACEMENT_CHARACTER).enumerate() {
            self.out.extend_from_slice(if index > 0 { NOT_UTF_8 } else { b"" });
            self.out.extend_from_slice(part.as_bytes());
        }
        Ok(())
    }

    /// Text that ends with a zero byte.
    fn name(&mut self) -> Result<()> {
        self.text(self.input.rest().iter().take_while(|byte| **byte != 0).count() + 1)
    }

    /// Text after its length, or a NULL.
    fn value(&mut self) -> Result<()> {
        let length = Reader::new(self.copy(4)?).u32()?;
        let start = self.out.len();
        if length != u32::MAX {
            self.text(length as usize)?;
            let length = u32::try_from(self.out.len() - start).map_err(Error::fatal)?;
            self.out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        }
        Ok(())
    }

    fn pgoutput(&mut self) -> Result<()> {
        self.copy(REPLICATION_HEADER)?;
        match self.copy(1)? {
            [tag::INSERT | tag::UPDATE | tag::DELETE] => {
                self.copy(4)?;
                while !self.input.rest().is_empty() {
                    self.copy(1)?;
                    for _ in 0..self.count()? {
                        if self.copy(1)? == [tag::TEXT] {
                            self.value()?;
                        }
                    }
                }
            }
            [tag::RELATION] => {
                self.copy(4)?;
                (0..2).try_for_each(|_| self.name())?;
                self.copy(1)?;
                for _ in 0..self.count()? {
                    self.copy(1)?;
                    self.name()?;
                    self.copy(8)?;
                }
            }
            [tag::ORIGIN] => self.copy(8).and_then(|_| self.name())?,
            _ => {}
        }
        Ok(())
    }
}
