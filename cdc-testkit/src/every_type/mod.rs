//! A column of each type, with boundary and seeded random values.

mod mysql;
mod postgres;

pub use self::{
    mysql::{canonical_json, of_mysql},
    postgres::{POSTGRES_TYPES, of_postgres},
};
