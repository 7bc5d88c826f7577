//! Names of fields that the server takes.

use cdc_core::TableSchema;

/// Its own fields, in any version, which it refuses in a document or in a mapping.
pub(super) const RESERVED: [&str; 19] = [
    "_data_stream_timestamp",
    "_doc_count",
    "_feature",
    "_field_names",
    "_id",
    "_ignored",
    "_ignored_source",
    "_index",
    "_index_mode",
    "_inference_fields",
    "_nested_path",
    "_primary_term",
    "_routing",
    "_seq_no",
    "_source",
    "_tier",
    "_tsid",
    "_type",
    "_version",
];

/// One for each column. A name that the server takes stays as it is.
pub(super) fn field_names(table: &TableSchema) -> Vec<String> {
    let columns: Vec<_> = table.columns().iter().map(|it| it.name()).collect();
    let mut names: Vec<String> = Vec::new();
    for column in &columns {
        // A dot makes an object of what is before it, which another column or the server may need.
        let mut objects = column.match_indices('.').map(|(at, _)| &column[..at]);
        let is_torn = objects.any(|it| columns.contains(&it) || RESERVED.contains(&it))
            || column.split('.').any(|part| part.trim().is_empty());
        let mut name = if is_torn { column.replace(['.', ' '], "_") } else { column.to_string() };
        while RESERVED.contains(&&*name)
            || name != *column && (columns.contains(&&*name) || names.contains(&name))
        {
            name.insert(0, '_');
        }
        names.push(name);
    }
    names
}
