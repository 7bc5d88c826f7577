//! An index's documents as they are stored, for verification.

use cdc_core::{Error, MirrorTable, Result, Row, Scan, Value, async_trait};

use super::{
    bulk::{Action, Bulk, Target},
    destination::Elasticsearch,
    document::{DocumentEncoder, members},
    scan, stored, unfit,
};

/// No id or routing has this byte, since they are UTF-8.
const BEFORE_ROUTING: u8 = 0xff;

pub(super) struct Documents {
    pub(super) store: Elasticsearch,
    pub(super) encoder: DocumentEncoder,
}

/// The server writes a document anew when it filters or updates it. So the end of `out`, from `start`,
/// is put in one spelling.
fn respell(start: usize, out: &mut Vec<u8>) {
    let json = &out[start..];
    let is_plain = match json {
        [b'"', ..] => !json.contains(&b'\\'),
        _ => json.iter().all(u8::is_ascii_digit) || matches!(json, b"null" | b"true" | b"false"),
    };
    if !is_plain && let Ok(mut value) = serde_json::from_slice::<serde_json::Value>(json) {
        value.sort_all_objects();
        out.truncate(start);
        out.extend(value.to_string().bytes());
    }
}

#[async_trait]
impl MirrorTable for Documents {
    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        self.encoder.write_id(key, out)
    }

    fn write_value(&self, column: usize, value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
        let (fields, start) = (&self.encoder.fields, out.len());
        match fields.binary_search_by_key(&column, |field| field.column) {
            Ok(index) => {
                self.encoder.write_value(&fields[index], value, out).map(|()| respell(start, out))
            }
            Err(_is_the_id) => Ok(()),
        }
    }

    async fn scan(&self, out: &mut Scan) -> Result<()> {
        let DocumentEncoder { schema, index, fields, origin, .. } = &self.encoder;
        let mut pages = scan::Scan::new(&self.store.client, index).within(origin).with_documents();
        let mut values = vec![(Vec::new(), false); schema.columns().len()];
        while let Some(hits) = pages.next().await? {
            for hit in hits {
                let members = members(
                    hit.source.as_ref().ok_or_else(|| stored::no_source(index))?.get().as_bytes(),
                )?;
                for field in fields {
                    let (member, (value, is_known)) =
                        (members.get(&field.name), &mut values[field.column]);
                    *is_known = member.is_some() || !field.may_be_hidden;
                    value.clear();
                    value.extend(unfit::unwrapped(member.map_or("null", |it| it.get())).bytes());
                    respell(0, value);
                }
                let (name, mut id) = (format!("_id={}", hit.id), hit.id.into_bytes());
                id.extend(
                    hit.routing
                        .iter()
                        .flat_map(|it| [BEFORE_ROUTING].into_iter().chain(it.bytes())),
                );
                let values = values.iter().map(|(value, is_known)| is_known.then_some(&value[..]));
                out.push(&id, hit.version, &name, values).await?;
            }
        }
        Ok(())
    }

    async fn remove(&self, rows: &[(Vec<u8>, u64)], _next_version: u64) -> Result<()> {
        let mut bulk = Bulk::default();
        for (id, version) in rows {
            let mut parts = id.splitn(2, |byte| *byte == BEFORE_ROUTING).map(str::from_utf8);
            let mut next = || parts.next().transpose().map_err(Error::fatal);
            let (id, routing) = (next()?.unwrap_or_default(), next()?);
            let target = Target {
                index: &self.encoder.index,
                id,
                version: version.saturating_add(1),
                routing,
            };
            bulk.push(Action::Sweep, target, |_| Ok(()))?;
        }
        self.store.deliver(vec![bulk]).await.into_iter().collect()
    }
}
