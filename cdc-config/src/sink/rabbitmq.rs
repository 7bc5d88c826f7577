use cdc_core::Error;
use cdc_sinks::{RabbitMqRoute, RabbitMqSink};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    error::{AtKey, KeyError, KeyResult, build_each},
    format::EncoderConfig,
    registry::Context,
    value::{Pattern, Secret, non_empty_texts},
};

const DEFAULT_ROUTING_KEY: &str = "{database}.{table}";

/// The keys of a sink of the type `rabbitmq`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct RabbitMqConfig {
    /// The broker and the account.
    pub url: Secret,
    /// A template of the queue for every change.
    pub queue: Option<String>,
    /// A template of the exchange for every change.
    pub exchange: Option<String>,
    /// A template of the routing key, for the exchange.
    pub routing_key: Option<String>,
    /// Where some changes go, by their label or their table.
    #[serde(default)]
    pub routes: Vec<RabbitMqRouteConfig>,
    /// The `format`, and its keys.
    #[serde(rename = "..")]
    pub format: EncoderConfig,
}

/// A RabbitMQ sink's `[[sinks.routes]]` section.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct RabbitMqRouteConfig {
    /// It takes only the changes with this label.
    pub label: Option<String>,
    /// It takes only these tables.
    pub tables: Option<Vec<Pattern>>,
    /// Where they go.
    #[serde(rename = "..")]
    pub target: RabbitMqTarget,
}

/// A queue, or an exchange with a routing key. Each is a template.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct RabbitMqTarget {
    /// The queue.
    pub queue: Option<String>,
    /// The exchange.
    pub exchange: Option<String>,
    /// The routing key.
    pub routing_key: Option<String>,
}

impl RabbitMqConfig {
    pub(super) fn build(&self, cx: &Context<'_>) -> KeyResult<RabbitMqSink> {
        let sink = cx.log_in(
            RabbitMqSink::new(&cx.folder.url(&self.url)).at("url")?,
            RabbitMqSink::credentials,
        );
        let routes = build_each("routes", &self.routes, RabbitMqRouteConfig::build)?;
        let for_all = RabbitMqTarget {
            queue: self.queue.clone(),
            exchange: self.exchange.clone(),
            routing_key: self.routing_key.clone(),
        };
        let routes = routes.into_iter().chain(for_all.build()?);
        Ok(routes.fold(sink.format(self.format.build()?), RabbitMqSink::route))
    }
}

impl RabbitMqRouteConfig {
    fn build(&self) -> KeyResult<RabbitMqRoute> {
        let no_target = || Error::fatal("a route needs a queue or an exchange");
        let mut route = self.target.build()?.ok_or_else(no_target)?;
        if let Some(label) = &self.label {
            route = route.label(label);
        }
        if let Some(patterns) = &self.tables {
            route = route.tables(non_empty_texts("tables", patterns)?).at("tables")?;
        }
        Ok(route)
    }
}

impl RabbitMqTarget {
    fn build(&self) -> KeyResult<Option<RabbitMqRoute>> {
        match (&self.queue, &self.exchange, &self.routing_key) {
            (None, None, None) => Ok(None),
            (Some(queue), None, None) => RabbitMqRoute::queue(queue).at("queue").map(Some),
            (Some(_), ..) => {
                let problem =
                    "a message goes either to a queue, or to an exchange with a routing key";
                Err(KeyError::new("queue", problem)
                    .with_hint("keep one of them; queues are bound to an exchange on the broker"))
            }
            (None, None, Some(_)) => {
                Err(KeyError::new("routing_key", "a routing key needs an exchange"))
            }
            (None, Some(exchange), key) => {
                // The exchange is tried alone first, so that an error names the key at fault.
                let route =
                    RabbitMqRoute::exchange(exchange, DEFAULT_ROUTING_KEY).at("exchange")?;
                match key {
                    Some(key) => RabbitMqRoute::exchange(exchange, key).at("routing_key").map(Some),
                    None => Ok(Some(route)),
                }
            }
        }
    }
}
