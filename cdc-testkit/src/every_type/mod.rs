//! A column of each type, with boundary and seeded random values.

mod mysql;
mod postgres;

pub use self::{
    mysql::of_mysql,
    postgres::{POSTGRES_TYPES, of_postgres},
};
