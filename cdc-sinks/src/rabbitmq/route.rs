//! Which queue or exchange a message goes to.

use cdc_core::{Error, Result, TableFilter, TableSchema};

use super::{errors::short_string, publisher::Target};
use crate::shared::fill;

const PLACEHOLDERS: [&str; 3] = ["{pipeline}", "{database}", "{table}"];

/// Where some messages of a [`RabbitMqSink`](crate::RabbitMqSink) go.
///
/// In its names, `{pipeline}`, `{database}` and `{table}` stand for those.
#[derive(Clone, Debug)]
#[must_use]
pub struct RabbitMqRoute {
    /// Empty for a queue.
    exchange: String,
    key: String,
    label: Option<String>,
    tables: Option<TableFilter>,
}

impl RabbitMqRoute {
    /// Straight to a queue. One that is missing is created, durable and of the broker's default type.
    pub fn queue(name: &str) -> Result<Self> {
        if name.trim().starts_with("amq.") {
            return Err(Error::fatal("RabbitMQ keeps names that start with amq. for itself"));
        }
        Ok(Self::new(String::new(), template(name)?))
    }

    /// To an exchange, with a routing key. One that is missing is created, durable and of the type
    /// `topic`. A message that reaches no queue is an error.
    pub fn exchange(name: &str, routing_key: &str) -> Result<Self> {
        let key = if routing_key.is_empty() { String::new() } else { template(routing_key)? };
        Ok(Self::new(template(name)?, key))
    }

    /// Limits it to the changes with this [label](cdc_core::Change::label).
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Limits it to the tables that match one of these [patterns](cdc_core::TablePattern).
    pub fn tables(self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let patterns: Vec<String> = patterns.into_iter().map(|it| it.as_ref().into()).collect();
        if patterns.is_empty() {
            return Err(Error::fatal("the list of tables is empty"));
        }
        Ok(Self { tables: Some(TableFilter::new(&patterns, &[])?), ..self })
    }

    fn new(exchange: String, key: String) -> Self {
        Self { exchange, key, label: None, tables: None }
    }

    pub(super) fn by_table() -> Self {
        Self::new(String::new(), "{database}.{table}".into())
    }

    /// Describes which messages it takes, and where they go.
    pub(super) fn naming(&self) -> String {
        let mut parts = Vec::from_iter(self.label.iter().map(|label| format!("label {label}")));
        parts.extend(self.tables.iter().flat_map(TableFilter::included).map(ToString::to_string));
        parts.push(format!("to {}/{}", self.exchange, self.key));
        parts.join(" ")
    }

    pub(super) fn takes(&self, table: &TableSchema, label: Option<&str>) -> bool {
        self.label.as_deref().is_none_or(|wanted| label == Some(wanted))
            && self.tables.as_ref().is_none_or(|it| it.matches(table.namespace(), table.name()))
    }

    /// Whether its names are the same for every table.
    pub(super) fn is_fixed(&self) -> bool {
        PLACEHOLDERS[1..].iter().all(|it| !self.exchange.contains(it) && !self.key.contains(it))
    }

    /// For an application's message. Its topic is the routing key, or else the queue unless that is fixed.
    pub(super) fn target_of_topic(
        &self,
        pipeline: &str,
        origin: &TableSchema,
        topic: &str,
    ) -> Result<Target> {
        let target = self.target([pipeline, origin.namespace(), origin.name()])?;
        // It comes from a row, which must not stop the pipeline for good.
        let is_legal =
            !topic.is_empty() && !topic.starts_with("amq.") && short_string(topic).is_ok();
        let spare = format!("_{}", &topic[..topic.floor_char_boundary(200)]);
        let topic = if is_legal { topic } else { &spare };
        match self.exchange.is_empty() && self.is_fixed() {
            true => Ok(target),
            false => Ok(Target { routing_key: short_string(topic)?, ..target }),
        }
    }

    /// The exchange and the routing key, from the values of the placeholders.
    pub(super) fn target(&self, names: [&str; 3]) -> Result<Target> {
        let names = Vec::from_iter(PLACEHOLDERS.into_iter().zip(names));
        Ok(Target {
            exchange: short_string(&fill(&self.exchange, &names))?,
            routing_key: short_string(&fill(&self.key, &names))?,
        })
    }
}

fn template(text: &str) -> Result<String> {
    let text = crate::shared::template(text.trim(), &PLACEHOLDERS)?;
    short_string(&fill(&text, &PLACEHOLDERS.map(|it| (it, "x")))).map(|_| text.clone())
}
