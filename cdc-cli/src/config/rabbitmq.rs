//! The sink of the type `rabbitmq`.

use cdc_core::{Error, Result};
use cdc_sinks::{RabbitMqRoute, RabbitMqSink};

use super::{document::Section, formats, source::some_patterns};

const TARGET_KEYS: [&str; 3] = ["queue", "exchange", "routing_key"];

pub(super) fn sink(section: &Section<'_>) -> Result<RabbitMqSink> {
    let format =
        formats::encoder(section, &[&["type", "url", "routes"], &TARGET_KEYS[..]].concat())?;
    let mut sink = section.required("url")?.parsed(RabbitMqSink::new)?.format(format);
    for section in section.list("routes")? {
        section.allow(&[&["label", "tables"], &TARGET_KEYS[..]].concat())?;
        let nowhere = || section.blame(Error::fatal("a route needs a queue or an exchange"));
        let mut route = target(&section)?.ok_or_else(nowhere)?;
        if let Some(entry) = section.get("label") {
            route = route.label(entry.text()?);
        }
        if let Some(entry) = section.get("tables") {
            route = route.tables(some_patterns(&entry)?)?;
        }
        sink = sink.route(route);
    }
    Ok(target(section)?.into_iter().fold(sink, RabbitMqSink::route))
}

fn target(section: &Section<'_>) -> Result<Option<RabbitMqRoute>> {
    match TARGET_KEYS.map(|key| section.get(key)) {
        [None, None, None] => Ok(None),
        [Some(queue), None, None] => queue.parsed(RabbitMqRoute::queue).map(Some),
        [Some(queue), ..] => Err(queue.blame(
            Error::fatal("a message goes either to a queue, or to an exchange with a routing key")
                .with_hint("keep one of them; queues are bound to an exchange on the broker"),
        )),
        [None, None, Some(key)] => Err(key.blame(Error::fatal("a routing key needs an exchange"))),
        [None, Some(exchange), key] => {
            let route =
                exchange.parsed(|name| RabbitMqRoute::exchange(name, "{database}.{table}"))?;
            let name = exchange.text()?;
            let keyed = key.map(|key| key.parsed(|key| RabbitMqRoute::exchange(&name, key)));
            Ok(Some(keyed.transpose()?.unwrap_or(route)))
        }
    }
}
