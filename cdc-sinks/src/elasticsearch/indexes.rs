//! Makes indexes, keeps their mappings in step, and swaps them.
//!
//! An index cannot be renamed. So one that is rebuilt has a name of its own, and goes by an alias:
//! first the shadow's, and then the table's.

use cdc_core::{Error, ErrorKind, Result};
use reqwest::Method;
use serde_json::{Map, Value, json};

use super::{
    client::Response,
    destination::Elasticsearch,
    document::DocumentEncoder,
    edits::Edit,
    mapping,
    metadata::{ExistingIndex, IndexMetadata, default_lacking, defaulted},
    options::Overrides,
    scan::{self, Scan},
};
use crate::mirror::{Alteration, Location, Prepared};

/// The server's own are 1,000 fields, of which a text takes two, 20 levels, where MySQL's JSON has
/// 100, and 10,000 nested objects.
const LIMITS: [(&str, u32); 3] =
    [("total_fields", 10_000), ("depth", 128), ("nested_objects", 1_000_000)];
/// The settings that describe one index, and not how it is to behave.
const UNCOPIED: [&str; 10] = [
    "uuid",
    "provided_name",
    "creation_date",
    "version",
    "blocks",
    "resize",
    "history",
    "verified_before_close",
    "routing.allocation.initial_recovery",
    "lifecycle.indexing_complete",
];

impl Elasticsearch {
    /// Whether no event has announced the schema of these rows.
    pub(super) fn is_unannounced(&self, mirror: &Prepared) -> bool {
        self.is_shared() && mirror.change_version.is_none()
    }

    pub(super) async fn create_index(
        &self,
        mirror: &Prepared,
        replaces: Option<&Location>,
    ) -> Result<()> {
        let (table, index) = (&mirror.table, &mirror.location.name);
        let defaulted = if self.is_unannounced(mirror) { defaulted(table) } else { Vec::new() };
        let mut body = json!({"mappings": {
            "date_detection": false,
            "properties": properties(&self.encoder(mirror)?, |_| true),
        }});
        let (mut name, mut settings, mut joins_sets) = (index.clone(), Map::new(), false);
        if let Some(old) = replaces {
            let old = self.existing(&old.name).await?;
            flatten("", &old.settings, &mut settings);
            let is_of = |key: &str, it| format!("{key}.").starts_with(&format!("index.{it}."));
            settings.retain(|key, _| !UNCOPIED.iter().any(|it| is_of(key, it)));
            body["mappings"]["_meta"] = old.mappings["_meta"].clone();
            joins_sets = old.metadata.joins_sets;
            body["aliases"][index] = json!({});
            // The two take turns.
            name = [1, 2]
                .map(|it| format!("{index}_{it}"))
                .into_iter()
                .find(|it| *it != old.name)
                .unwrap_or(name);
        }
        flatten("", &Overrides::of(table, &self.tables).settings.into(), &mut settings);
        for (name, limit) in LIMITS {
            settings.entry(format!("index.mapping.{name}.limit")).or_insert(limit.into());
        }
        body["mappings"]["_meta"]["cdc"] =
            IndexMetadata::created(defaulted, joins_sets).with(Some(&mirror.record));
        let answer = self.put_index(&name, body, settings).await?;
        // Another of Kafka's consumers, or another shard's pipeline, has been quicker.
        if (self.is_shared() || mirror.origin.is_some())
            && answer.is("resource_already_exists_exception")
        {
            return Ok(());
        }
        answer.acknowledged().map_err(|error| refused(error, index))?;
        // Now its UUID is known.
        let meta = self.existing(index).await?.meta_with(Some(&mirror.record));
        self.put_mappings(index, meta, json!({})).await
    }

    /// Elastic Serverless keeps some settings to itself, and names those in its refusal.
    async fn put_index(
        &self,
        name: &str,
        mut body: Value,
        mut settings: Map<String, Value>,
    ) -> Result<Response> {
        loop {
            body["settings"] = settings.clone().into();
            let answer = self.client.ask(Method::PUT, &[name], "", &body).await?;
            let reason = answer.reason().filter(|it| it.contains("serverless")).unwrap_or_default();
            let count = settings.len();
            settings.retain(|name, _| !reason.split(['[', ',', ' ', ']']).any(|word| word == name));
            if settings.len() == count {
                return Ok(answer);
            }
        }
    }

    /// Any step may have been taken already, by a run that then crashed. The record comes last.
    pub(super) async fn alter_index(
        &self,
        mirror: &Prepared,
        alterations: &[Alteration],
    ) -> Result<()> {
        let Prepared { location: Location { name: index, .. }, table, record, .. } = mirror;
        let (encoder, mut existing) = self.ready_encoder(mirror).await?;
        let is_mapped = |name: &str| mapping::find(&existing.mappings, name).is_some();
        if self.is_unannounced(mirror) && existing.record.is_some() {
            let added = defaulted(table).into_iter().find(|name| !is_mapped(name));
            added.map_or(Ok(()), |name| Err(default_lacking(index, &name)))?;
        }
        // An index that is being replaced keeps the mappings of its old columns.
        let is_wanted = |name: &str| {
            let conflicts = |field| mapping::conflicts(&existing.mappings, name, field);
            !record.is_serving()
                && (existing.metadata.is_created || !is_mapped(name))
                && encoder.field(name).is_some_and(|field| !conflicts(&field.mapping))
        };
        let properties = properties(&encoder, is_wanted);
        if let Some(version) = mirror.change_version {
            existing.metadata.defaulted.clear();
            let edits = Edit::all(&encoder, alterations)?;
            if !edits.is_empty() && !record.owes_snapshot {
                self.put_mappings(
                    index,
                    existing.meta_with(existing.record.as_ref()),
                    properties.clone(),
                )
                .await?;
                self.rewrite(index, &edits, version).await?;
            }
        }
        // Every document is about to be written again.
        existing.metadata.joins_sets &= !(record.owes_snapshot && self.reads_whole_tables());
        self.put_mappings(index, existing.meta_with(Some(record)), properties).await
    }

    async fn put_mappings(&self, index: &str, meta: Value, properties: Value) -> Result<()> {
        let body = json!({"_meta": meta, "properties": properties});
        let answer = self.client.ask(Method::PUT, &[index, "_mapping"], "", &body).await?;
        answer.acknowledged().map_err(|error| refused(error, index))
    }

    pub(super) async fn swap_indexes(&self, live: &str, shadow: &str) -> Result<()> {
        let (old, new) = (self.existing(live).await?, self.existing(shadow).await?);
        scan::refresh(&self.client, shadow).await?;
        let mut aliases = old.aliases;
        aliases.entry(live).or_insert(json!({}));
        let mut actions = vec![
            json!({"remove": {"index": new.name, "alias": shadow}}),
            json!({"remove_index": {"index": old.name}}),
        ];
        for (alias, mut options) in aliases {
            (options["index"], options["alias"]) = (new.name.clone().into(), alias.into());
            actions.push(json!({"add": options}));
        }
        let body = json!({"actions": actions});
        self.client.ask(Method::POST, &["_aliases"], "", &body).await?.acknowledged()
    }

    /// One that is the user's is only emptied, and loses our record.
    pub(super) async fn drop_index(&self, index: &str) -> Result<()> {
        let Some(existing) = ExistingIndex::at(&self.client, index).await? else { return Ok(()) };
        if !existing.metadata.is_created {
            self.delete_documents(Scan::new(&self.client, index), |own| own.checked_add(1)).await?;
            return self.put_mappings(index, existing.meta_with(None), json!({})).await;
        }
        let answer = self.client.ask(Method::DELETE, &[&existing.name], "", &Value::Null).await?;
        if answer.is("index_not_found_exception") { Ok(()) } else { answer.acknowledged() }
    }
}

fn refused(error: Error, index: &str) -> Error {
    let error = error.context(format_args!("the index {index}"));
    match error.to_string() {
        message if message.contains("Cannot update parameter") => error
            .with_hint("a field cannot change: delete the index, and it is made and loaded again"),
        _ if error.kind() == ErrorKind::Fatal => error.with_hint(
            "see to the table's mappings and settings, or rename the column by a transform",
        ),
        _ => error,
    }
}

fn properties(encoder: &DocumentEncoder, is_wanted: impl Fn(&str) -> bool) -> Value {
    let wanted = encoder.fields.iter().filter(|field| is_wanted(&field.name));
    let origin = encoder.origin.iter().map(|it| (&it.column, mapping::of_origin()));
    wanted.map(|field| (&field.name, field.mapping.clone())).chain(origin).collect()
}

/// Settings can be nested or dotted, and with or without `index`. In one spelling, the later prevail.
fn flatten(path: &str, settings: &Value, flat: &mut Map<String, Value>) {
    match settings {
        Value::Object(members) => {
            members.iter().for_each(|(name, it)| flatten(&format!("{path}.{name}"), it, flat))
        }
        value => {
            let path = path.strip_prefix(".index.").unwrap_or(path.trim_start_matches('.'));
            flat.insert(format!("index.{path}"), value.clone());
        }
    }
}
