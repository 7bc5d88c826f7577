//! From the bytes of a row image to values.

mod charset;
mod decimal;
mod encodings;
mod json;
mod json_diff;
mod mariadb;
mod row_decoder;
mod selected;
mod temporal;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    charset::Charset,
    encodings::Encodings,
    row_decoder::{RowDecoder, Scratch},
};
