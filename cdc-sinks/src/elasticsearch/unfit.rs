//! JSON that the server refuses even in a field that it does not index.
//!
//! Its parser has limits on depth and on the length of a number, and takes no name twice. Those differ
//! from version to version, so only its answer tells. Such a value is then sent as text, in an object
//! with one member.

use std::borrow::Cow;

use cdc_core::{Result, Value};
use cdc_formats::Native;
use serde::Deserialize;

use super::document::{members, write_members};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wrapped {
    _cdc_unfit: String,
}

/// Appends the document with these of its fields as text.
pub(super) fn write_wrapped(document: &[u8], fields: &[String], out: &mut Vec<u8>) -> Result<()> {
    let mut all = Vec::new();
    for (name, value) in members(document)? {
        let mut json = value.get().as_bytes().to_vec();
        if fields.contains(&name) && json != b"null" {
            json = br#"{"_cdc_unfit":"#.into();
            Native::write_value(Value::Text(&unwrapped(value.get())), &mut json)?;
            json.push(b'}');
        }
        all.push((name, json));
    }
    write_members(all.iter().map(|(name, json)| (&**name, &**json)), out)
}

/// The JSON that a stored value stands for.
pub(super) fn unwrapped(json: &str) -> Cow<'_, str> {
    let wrapped = json.starts_with('{').then(|| serde_json::from_str::<Wrapped>(json).ok());
    wrapped.flatten().map_or(json.into(), |it| it._cdc_unfit.into())
}
