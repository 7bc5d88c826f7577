//! What a schema change or a sweep does to the stored documents.

use std::collections::BTreeMap;

use cdc_core::{DataType, Error, Result, Value};

use super::{
    bulk::{Action, BULK_BYTES, Bulk, Target},
    destination::Elasticsearch,
    document::{DocumentEncoder, FieldType, members, write_members},
    mapping,
    metadata::ExistingIndex,
    scan::Scan,
    stored,
};
use crate::mirror::{Alteration, Method};

/// Each can be made twice.
pub(super) enum Edit<'a> {
    Set(&'a str, String),
    Remove(&'a str),
    Move(&'a str, &'a str),
}

impl<'a> Edit<'a> {
    pub(super) fn all(
        encoder: &DocumentEncoder,
        alterations: &'a [Alteration],
    ) -> Result<Vec<Self>> {
        let mut edits = Vec::new();
        for alteration in alterations {
            match alteration {
                Alteration::Drop(name) => edits.push(Self::Remove(name)),
                Alteration::Rename(old, new) => edits.push(Self::Move(old, new)),
                Alteration::Add { column, .. } => {
                    let Some(field) = encoder.field(&column.name) else { continue };
                    let default = encoder.schema.columns()[field.column].default_value();
                    if let Some(value) = default.filter(|value| *value != Value::Null) {
                        let mut json = Vec::new();
                        encoder.write_value(field, value, &mut json)?;
                        edits.push(Self::Set(
                            &column.name,
                            String::from_utf8(json).map_err(Error::fatal)?,
                        ));
                    }
                }
                Alteration::Retype(..) => {}
            }
        }
        Ok(edits)
    }
}

/// Messages may come in several shapes, and with no way to read their table, so they change little.
pub(super) fn method(
    encoder: &DocumentEncoder,
    existing: &ExistingIndex,
    alterations: &[Alteration],
    is_unannounced: bool,
    is_shared: bool,
) -> Result<Method> {
    let (mut is_remapped, mut is_respelt) = (false, false);
    for alteration in alterations {
        if let Alteration::Retype(old, new) = alteration {
            let (old, new) =
                (FieldType::from_json(&old.type_name)?, FieldType::from_json(&new.type_name)?);
            is_remapped |= old.mapping != new.mapping && !is_shared;
            is_respelt |= old.is_quoted() != new.is_quoted()
                || !looks_the_same(&old.data_type, &new.data_type);
        }
    }
    let mut fields = encoder.fields.iter();
    let conflicts = fields.any(|it| mapping::conflicts(&existing.mappings, &it.name, &it.mapping));
    let has_other_origin = encoder
        .origin
        .iter()
        .any(|it| mapping::conflicts(&existing.mappings, &it.column, &mapping::of_origin()));
    // In the user's index, the mappings are the user's choice.
    if has_other_origin || existing.metadata.is_created && (conflicts || is_remapped) {
        return Ok(Method::Rebuild);
    }
    let edits = Edit::all(encoder, alterations)?;
    // The key `_id` is in no field, under the name that another column of that name would have.
    let is_reused = |name: &str| encoder.field(name).is_some() || name == "__id";
    let has_reuse = edits.iter().any(|edit| match edit {
        Edit::Remove(old) => is_reused(old),
        Edit::Move(old, new) => is_reused(old) || encoder.field(new).is_none(),
        Edit::Set(..) => false,
    });
    // A second pass would move another column's values. A swap's spare name is such a case too.
    let is_tangled = has_reuse && edits.iter().any(|edit| matches!(edit, Edit::Move(..)));
    let would_lose_fields = !edits.is_empty() && encoder.fields.iter().any(|it| it.may_be_hidden);
    Ok(match !is_unannounced && (is_respelt || is_tangled || would_lose_fields) {
        true => Method::InPlaceThenRead,
        false => Method::InPlace,
    })
}

impl Elasticsearch {
    /// Edits the documents from before this version.
    pub(super) async fn rewrite(
        &self,
        index: &str,
        edits: &[Edit<'_>],
        version: u64,
    ) -> Result<()> {
        let (mut scan, mut size) = (Scan::new(&self.client, index), 16);
        while let Some(mut hits) = scan.next().await? {
            hits.retain(|hit| hit.version < version);
            while !hits.is_empty() {
                let start = hits.len().saturating_sub(size);
                let ids: Vec<_> = hits[start..].iter().map(|hit| &*hit.id).collect();
                let most_bytes = if size > 1 { self.concurrency * BULK_BYTES } else { usize::MAX };
                let Some(documents) = stored::fetch(&self.client, index, &ids, most_bytes).await?
                else {
                    size = (ids.len() / 4).max(1);
                    continue;
                };
                let mut bulk = Bulk::default();
                for (hit, document) in hits.drain(start..).zip(documents) {
                    let Some(document) = document else { continue };
                    let target = Target { index, id: &hit.id, version: hit.version, routing: None };
                    bulk.push(Action::Rewrite, target, |out| {
                        write_edited(document.get(), edits, out)
                    })?;
                }
                if bulk.bytes() < most_bytes / 4 {
                    size = (size * 2).min(stored::MOST_FETCHED);
                }
                self.deliver(vec![bulk]).await.into_iter().collect::<Result<()>>()?;
            }
        }
        Ok(())
    }

    /// Takes a document's version, and gives that of its deletion unless it is to stay.
    pub(super) async fn delete_documents(
        &self,
        mut scan: Scan<'_>,
        deletion_of: impl Fn(u64) -> Option<u64>,
    ) -> Result<()> {
        let index = scan.index;
        while let Some(hits) = scan.next().await? {
            let mut bulk = Bulk::default();
            for (hit, version) in
                hits.iter().filter_map(|hit| Some((hit, deletion_of(hit.version)?)))
            {
                let target =
                    Target { index, id: &hit.id, version, routing: hit.routing.as_deref() };
                bulk.push(Action::Sweep, target, |_| Ok(()))?;
            }
            self.deliver(vec![bulk]).await.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }
}

fn write_edited(document: &str, edits: &[Edit<'_>], out: &mut Vec<u8>) -> Result<()> {
    let stored = members(document.as_bytes())?;
    let mut fields: BTreeMap<_, _> = stored.iter().map(|(name, it)| (&**name, it.get())).collect();
    for edit in edits {
        let (name, value) = match edit {
            Edit::Set(name, value) => (*name, Some(&**value)),
            Edit::Move(old, new) => (*new, fields.remove(old)),
            Edit::Remove(name) => (*name, fields.remove(name).and(None)),
        };
        fields.extend(value.map(|value| (name, value)));
    }
    write_members(fields.into_iter().map(|(name, value)| (name, value.as_bytes())), out)
}

/// Whether a value of the first type is written the same once it is of the second.
fn looks_the_same(old: &DataType, new: &DataType) -> bool {
    use DataType::*;
    match (old, new) {
        (Int(_) | UInt(_), Int(_) | UInt(_))
        | (Text | Enum(_), Text | Enum(_))
        | (Set(_), Set(_)) => true,
        (Decimal(Some((_, old))), Decimal(Some((_, new)))) => old == new,
        (Time(old), Time(new))
        | (DateTime(old), DateTime(new))
        | (Timestamp(old), Timestamp(new)) => old <= new,
        (Array(old), Array(new)) => looks_the_same(old, new),
        _ => old == new,
    }
}
