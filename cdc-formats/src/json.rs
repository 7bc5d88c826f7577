//! Appends pieces of JSON to a buffer.

use std::{fmt, io::Write};

use base64::{Engine, engine::general_purpose::STANDARD};
use cdc_core::{Error, Result};

pub(crate) trait Json {
    fn raw(&mut self, json: impl AsRef<[u8]>) -> &mut Self;
    fn string(&mut self, text: &str) -> &mut Self;
    fn integer(&mut self, number: impl itoa::Integer) -> &mut Self;
    /// JSON has no NaN or infinity, so those are strings.
    fn float(&mut self, number: impl zmij::Float + Into<f64>) -> &mut Self;
    fn base64(&mut self, bytes: &[u8]) -> &mut Self;
    /// For text that needs no escaping.
    fn display(&mut self, text: impl fmt::Display) -> &mut Self;
    /// Ends an object or an array whose every member was followed by a comma.
    fn close(&mut self, bracket: u8) -> &mut Self;
}

impl Json for Vec<u8> {
    #[inline]
    fn raw(&mut self, json: impl AsRef<[u8]>) -> &mut Self {
        self.extend_from_slice(json.as_ref());
        self
    }

    #[inline]
    fn string(&mut self, text: &str) -> &mut Self {
        // The escaper reserves six times its input, which a large value must not be charged.
        const PIECE: usize = 16 << 10;
        if text.len() <= PIECE {
            json_escape_simd::escape_into(text, self);
            return self;
        }
        let (mut rest, mut escaped) = (text, Vec::new());
        self.push(b'"');
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE));
            escaped.clear();
            json_escape_simd::escape_into(piece, &mut escaped);
            self.raw(&escaped[1..escaped.len() - 1]);
        }
        self.raw("\"")
    }

    #[inline]
    fn integer(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.raw(itoa::Buffer::new().format(number))
    }

    fn float(&mut self, number: impl zmij::Float + Into<f64>) -> &mut Self {
        match number.into() {
            f64::INFINITY => self.raw("\"Infinity\""),
            f64::NEG_INFINITY => self.raw("\"-Infinity\""),
            wide if wide.is_nan() => self.raw("\"NaN\""),
            _ => self.raw(zmij::Buffer::new().format_finite(number)),
        }
    }

    fn base64(&mut self, bytes: &[u8]) -> &mut Self {
        let start = self.raw("\"").len();
        self.resize(start + bytes.len().div_ceil(3) * 4, 0);
        STANDARD.encode_slice(bytes, &mut self[start..]).expect("there is room for every group");
        self.raw("\"")
    }

    #[inline]
    fn display(&mut self, text: impl fmt::Display) -> &mut Self {
        write!(self, "{text}").expect("a Vec takes every write");
        self
    }

    #[inline]
    fn close(&mut self, bracket: u8) -> &mut Self {
        self.pop_if(|last| *last == b',');
        self.push(bracket);
        self
    }
}

/// Returns the JSON that `write` appends.
pub(crate) fn fragment(write: impl FnOnce(&mut Vec<u8>) -> &mut Vec<u8>) -> Vec<u8> {
    let mut json = Vec::new();
    write(&mut json);
    json.shrink_to_fit();
    json
}

/// For a value or an event that a later release of the model has added.
pub(crate) fn unknown<T>(what: impl fmt::Debug) -> Result<T> {
    Err(Error::fatal(format!("this format cannot write {what:?}")).with_hint("upgrade cdc-formats"))
}
