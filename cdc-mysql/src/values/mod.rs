//! From the bytes of a row image to values.

mod charset;
mod decimal;
mod json;
mod plan;
mod temporal;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    charset::{Charset, Charsets},
    plan::{Plan, Scratch},
};
