//! Each table's changes as files, on local disk, S3 or HDFS.
//!
//! ```text
//! shop/orders/pt_hour=2026013109/0000000042-….parquet   the log
//! _cdc/                                                  manifests, and what they commit
//! _merged/                                               what incremental merges keep
//! ```
//!
//! A batch goes through `recorder`, which lays each event out by the `catalog` and gives it to the
//! open file of its table and partition. A file is built in memory, so the sink holds no descriptor
//! and no unfinished upload. `commit` makes files and checkpoint appear together, and `hive` writes
//! the SQL that reads them.

mod catalog;
mod commit;
mod fields;
mod format;
mod hive;
mod names;
mod open_files;
mod partition;
mod placement;
mod record;
mod recorder;
mod sink;
mod storage;

pub use self::{
    format::{Compression, FileFormat, RecordWriter},
    hive::{HiveEngine, HiveScript},
    sink::FilesSink,
};
