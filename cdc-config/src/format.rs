//! The key `format`, and the keys that each format adds to its section.

use cdc_formats::{BinaryMode, Canal, Debezium, DecimalMode, Decoder, Encoder, Native};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::{AtKey, KeyResult};

/// The format in which a sink writes messages.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename = "tag:format=native", rename_all = "lowercase")]
#[schemars(extend("x-tag" = "format=native"))]
#[non_exhaustive]
pub enum EncoderConfig {
    /// This library's own JSON.
    Native,
    /// Debezium's JSON.
    Debezium(DebeziumEncoderConfig),
    /// Canal's flat messages.
    Canal(CanalConfig),
}

/// The format in which a source reads messages.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename = "tag:format=native", rename_all = "lowercase")]
#[schemars(extend("x-tag" = "format=native"))]
#[non_exhaustive]
pub enum DecoderConfig {
    /// This library's own JSON.
    Native,
    /// Debezium's JSON.
    Debezium(DebeziumConfig),
    /// Canal's flat messages.
    Canal(CanalConfig),
}

/// The keys for writing Debezium's format.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct DebeziumEncoderConfig {
    /// Whether each message has its schema.
    #[serde(default)]
    pub include_schemas: bool,
    /// Whether each message names its transaction.
    #[serde(default)]
    pub transaction_metadata: bool,
    /// Whether truncates are written. By default they are.
    pub truncates: Option<bool>,
    /// How values are written.
    #[serde(rename = "..")]
    pub modes: DebeziumConfig,
}

/// How Debezium's format holds values. Each key is Debezium's setting of that name.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct DebeziumConfig {
    /// For decimals.
    pub decimal_handling_mode: DecimalHandling,
    /// For binary strings.
    pub binary_handling_mode: BinaryHandling,
    /// For `BIGINT UNSIGNED`.
    pub bigint_unsigned_handling_mode: UnsignedHandling,
    /// For intervals.
    pub interval_handling_mode: IntervalHandling,
}

/// How Debezium's format holds a decimal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DecimalHandling {
    /// As the bytes of its unscaled value.
    #[default]
    Precise,
    /// As text.
    String,
    /// As a floating-point number.
    Double,
}

/// How Debezium's format holds a binary string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum BinaryHandling {
    /// As bytes.
    #[default]
    Bytes,
    /// As Base64 text.
    Base64,
    /// As Base64 text with the alphabet for URLs.
    Base64UrlSafe,
    /// As hexadecimal text.
    Hex,
}

/// How Debezium's format holds a `BIGINT UNSIGNED`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum UnsignedHandling {
    /// As a 64-bit number.
    #[default]
    Long,
    /// As a decimal.
    Precise,
}

/// How Debezium's format holds an interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum IntervalHandling {
    /// As microseconds.
    #[default]
    Numeric,
    /// As ISO 8601 text.
    String,
}

/// The keys of Canal's format.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct CanalConfig {
    /// The zone of its timestamps.
    pub time_zone: Option<String>,
}

impl EncoderConfig {
    pub(crate) fn build(&self) -> KeyResult<Box<dyn Encoder>> {
        Ok(match self {
            Self::Native => Box::new(Native::new()),
            Self::Debezium(config) => Box::new(
                (config.modes.build())
                    .schemas(config.include_schemas)
                    .transaction_metadata(config.transaction_metadata)
                    .truncates(config.truncates.unwrap_or(true)),
            ),
            Self::Canal(config) => Box::new(config.build()?),
        })
    }
}

impl DecoderConfig {
    pub(crate) fn build(&self) -> KeyResult<Box<dyn Decoder>> {
        Ok(match self {
            Self::Native => Box::new(Native::new()),
            Self::Debezium(config) => Box::new(config.build()),
            Self::Canal(config) => Box::new(config.build()?),
        })
    }
}

impl DebeziumConfig {
    fn build(&self) -> Debezium {
        Debezium::new()
            .decimal_mode(match self.decimal_handling_mode {
                DecimalHandling::Precise => DecimalMode::Precise,
                DecimalHandling::String => DecimalMode::String,
                DecimalHandling::Double => DecimalMode::Double,
            })
            .binary_mode(match self.binary_handling_mode {
                BinaryHandling::Bytes => BinaryMode::Bytes,
                BinaryHandling::Base64 => BinaryMode::Base64,
                BinaryHandling::Base64UrlSafe => BinaryMode::Base64UrlSafe,
                BinaryHandling::Hex => BinaryMode::Hex,
            })
            .precise_unsigned(self.bigint_unsigned_handling_mode == UnsignedHandling::Precise)
            .string_intervals(self.interval_handling_mode == IntervalHandling::String)
    }
}

impl CanalConfig {
    fn build(&self) -> KeyResult<Canal> {
        match &self.time_zone {
            Some(name) => Canal::new().time_zone(name).at("time_zone"),
            None => Ok(Canal::new()),
        }
    }
}
