//! The key `format`, and the keys that each format adds to its section.

use cdc_core::Result;
use cdc_formats::{BinaryMode, Canal, Debezium, DecimalMode, Decoder, Encoder, Native};

use super::document::Section;

const DEBEZIUM_KEYS: [&str; 4] = [
    "decimal_handling_mode",
    "binary_handling_mode",
    "bigint_unsigned_handling_mode",
    "interval_handling_mode",
];
const DEBEZIUM_WRITING_KEYS: [&str; 3] = ["include_schemas", "transaction_metadata", "truncates"];

enum Format {
    Native,
    Debezium(Box<Debezium>),
    Canal(Box<Canal>),
}

/// Also refuses any key that is neither the format's nor one of `keys`.
pub(super) fn encoder(section: &Section<'_>, keys: &[&str]) -> Result<Box<dyn Encoder>> {
    Ok(match read(section, keys, &DEBEZIUM_WRITING_KEYS)? {
        Format::Native => Box::new(Native::new()),
        Format::Debezium(format) => format,
        Format::Canal(format) => format,
    })
}

/// The same.
pub(super) fn decoder(section: &Section<'_>, keys: &[&str]) -> Result<Box<dyn Decoder>> {
    Ok(match read(section, keys, &[])? {
        Format::Native => Box::new(Native::new()),
        Format::Debezium(format) => format,
        Format::Canal(format) => format,
    })
}

fn read(section: &Section<'_>, keys: &[&str], debezium_keys: &[&str]) -> Result<Format> {
    let format = section.get("format").map(|it| it.choice(&["native", "debezium", "canal"]));
    match format.transpose()? {
        Some("debezium") => {
            section.allow(&[keys, &["format"], &DEBEZIUM_KEYS, debezium_keys].concat())?;
            Ok(Format::Debezium(debezium(section)?.into()))
        }
        Some("canal") => {
            section.allow(&[keys, &["format", "time_zone"]].concat())?;
            let zoned =
                section.get("time_zone").map(|it| it.parsed(|name| Canal::new().time_zone(name)));
            Ok(Format::Canal(zoned.transpose()?.unwrap_or_default().into()))
        }
        _ => section.allow(&[keys, &["format"]].concat()).map(|()| Format::Native),
    }
}

fn debezium(section: &Section<'_>) -> Result<Debezium> {
    let is_on = |key| section.get(key).map_or(Ok(false), |entry| entry.boolean());
    let mode =
        |key, modes: &[&'static str]| section.get(key).map_or(Ok(modes[0]), |it| it.choice(modes));
    let [decimals, binary, unsigned, intervals] = DEBEZIUM_KEYS;
    Ok(Debezium::new()
        .schemas(is_on("include_schemas")?)
        .transaction_metadata(is_on("transaction_metadata")?)
        .truncates(section.get("truncates").map_or(Ok(true), |entry| entry.boolean())?)
        .decimal_mode(match mode(decimals, &["precise", "string", "double"])? {
            "precise" => DecimalMode::Precise,
            "string" => DecimalMode::String,
            _ => DecimalMode::Double,
        })
        .binary_mode(match mode(binary, &["bytes", "base64", "base64-url-safe", "hex"])? {
            "bytes" => BinaryMode::Bytes,
            "base64" => BinaryMode::Base64,
            "base64-url-safe" => BinaryMode::Base64UrlSafe,
            _ => BinaryMode::Hex,
        })
        .precise_unsigned(mode(unsigned, &["long", "precise"])? == "precise")
        .string_intervals(mode(intervals, &["numeric", "string"])? == "string"))
}
