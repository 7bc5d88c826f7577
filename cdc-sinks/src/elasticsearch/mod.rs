//! An index for each table, in Elasticsearch or OpenSearch.
//!
//! Every write has its change's version, so the server itself keeps the newest, whatever is repeated.
//! That is not enough alone: the server forgets a delete after a minute, and an older write would
//! then bring the document back. So the writes of one id also go in order, through one lane of [bulk] requests.
//!
//! A version cannot be searched for, and a field for it would show in every document. So a truncate
//! or a sweep [scans](scan) the index.

mod buffer;
mod bulk;
mod client;
mod destination;
mod document;
mod edits;
mod error;
mod indexes;
mod mapping;
mod metadata;
mod names;
mod options;
mod scan;
mod search;
mod sink;
mod stored;
mod unfit;
mod verify;

pub use self::{error::ElasticsearchError, options::ElasticsearchTable, sink::ElasticsearchSink};
