//! The transforms that give tables other columns or names. Each says how it maps one table, and
//! [`Reshaper`](reshaper::Reshaper) does the rest.

mod columns;
mod mask;
mod names;
mod reshaper;
mod tables;

pub use self::{columns::Columns, mask::Mask, tables::RenameTables};
