//! Has the server turn the constants of a statement into labels and defaults.
//!
//! `'69-1-1'`, `1.005` or `x'e9'` mean what the server's rounding, zone and character sets make of
//! them. A SELECT gets that exactly, and needs no privilege.

use cdc_core::Result;

use super::{
    ColumnType, Kind,
    definition::{Column, ColumnDefault, Definition},
};
use crate::{
    client::{QueryClient, identifier, literal},
    sql::Literal,
    values::Encodings,
};

/// Well inside the server's limit on a SELECT's columns.
pub(super) const EXPRESSIONS_AT_ONCE: usize = 500;

/// The session in which constants were written.
pub(super) struct LiteralContext<'a> {
    pub(super) client_charset: &'a str,
    pub(super) connection_charset: &'a str,
    pub(super) time_zone: &'a str,
}

impl LiteralContext<'_> {
    /// The settings of this library's own connections.
    pub(super) const OWN: Self =
        Self { client_charset: "utf8mb4", connection_charset: "utf8mb4", time_zone: "+00:00" };

    /// Returns false if a label cannot be known. Such a default just stops being a constant.
    pub(super) async fn evaluate(
        &self,
        definition: &mut Definition,
        client: &mut QueryClient,
        encodings: &mut Encodings,
    ) -> Result<bool> {
        for column in &mut definition.columns {
            if !self.labels(column, client, encodings).await? {
                return Ok(false);
            }
        }
        let written = definition.columns.iter().filter_map(|column| match &column.fill {
            ColumnDefault::Written(literal) => Some((literal, &column.column_type)),
            _ => None,
        });
        let mut values = self.values(written.collect(), client).await?.into_iter();
        for column in
            definition.columns.iter_mut().filter(|it| matches!(it.fill, ColumnDefault::Written(_)))
        {
            let value = values.next().flatten().and_then(|text| stored(text, &column.column_type));
            column.fill = value.map_or(ColumnDefault::Expression, ColumnDefault::Constant);
        }
        definition.evaluate_partitions(client, self.time_zone).await.map(|()| true)
    }

    async fn labels(
        &self,
        column: &mut Column,
        client: &mut QueryClient,
        encodings: &mut Encodings,
    ) -> Result<bool> {
        let written = std::mem::take(&mut column.written_labels);
        let wanted = written.iter().map(|literal| (literal, &column.column_type));
        for (literal, label) in written.iter().zip(self.values(wanted.collect(), client).await?) {
            let of = &mut column.column_type;
            if let Some(replaced) = self.invalid_label(literal, of, client, encodings).await? {
                of.unsure_labels.push(of.labels.len());
                of.labels.push(replaced);
                continue;
            }
            let Some(label) = label else { return Ok(false) };
            let is_text = column.column_type.charset.is_some();
            let label = if is_text { label.trim_end_matches(' ').into() } else { label };
            column.column_type.labels.push(label);
        }
        Ok(true)
    }

    /// A label that is given as bytes is stored as it is, although a conversion would cut it short.
    /// If they are not text, returns it with U+FFFD in their place.
    async fn invalid_label(
        &self,
        literal: &Literal,
        of: &ColumnType,
        client: &mut QueryClient,
        encodings: &mut Encodings,
    ) -> Result<Option<String>> {
        let Some(charset) = &of.charset else { return Ok(None) };
        match literal {
            Literal::Bare { introducer: None, .. } => {}
            Literal::Bare { introducer: Some(given), .. }
            | Literal::Text { introducer: Some(given), .. }
                if given == "binary" || given == charset => {}
            _ => return Ok(None),
        }
        let binary = ColumnType::of(Kind::VarChar);
        let Some(Some(bytes)) = self.values(vec![(literal, &binary)], client).await?.pop() else {
            return Ok(None);
        };
        let mut bytes: Vec<_> = bytes.chars().map(|byte| byte as u8).collect();
        let (charset, mut replaced) = (encodings.load(charset, client).await?, String::new());
        // The server pads them to whole characters.
        while !bytes.len().is_multiple_of(charset.shortest()) {
            bytes.insert(0, 0);
        }
        Ok(charset.decode(&bytes, &mut replaced).is_none().then_some(replaced))
    }

    async fn values(
        &self,
        wanted: Vec<(&Literal, &ColumnType)>,
        client: &mut QueryClient,
    ) -> Result<Vec<Option<String>>> {
        let mut values: Vec<_> = wanted.iter().map(|(literal, of)| obvious(literal, of)).collect();
        let asked = wanted.iter().zip(&mut values).filter(|(_, value)| value.is_none());
        let mut asked: Vec<_> = asked
            .filter_map(|((literal, of), value)| Some((self.expression(literal, of)?, of, value)))
            .collect();
        for chunk in asked.chunks_mut(EXPRESSIONS_AT_ONCE) {
            let expressions: Vec<_> = chunk.iter().map(|(sql, ..)| &**sql).collect();
            let rows = client
                .connection()
                .await?
                .query(&format!("SELECT {}", expressions.join(",")))
                .await?;
            for (index, (_, of, value)) in chunk.iter_mut().enumerate() {
                let bytes = rows.first().and_then(|row| row.bytes(index));
                **value = bytes.and_then(|bytes| match of.charset {
                    Some(_) => String::from_utf8(bytes.into()).ok(),
                    None => Some(bytes.iter().copied().map(char::from).collect()),
                });
            }
        }
        Ok(values)
    }

    fn expression(&self, written: &Literal, of: &ColumnType) -> Option<String> {
        let converted =
            |sql: &str, charset: &str| format!("CONVERT({sql} USING {})", identifier(charset));
        let labelled =
            |bytes: &str, charset: &str| converted(&format!("CAST({bytes} AS BINARY)"), charset);
        let value = match written {
            Literal::Bare { sql, introducer: None } => sql.clone(),
            Literal::Bare { sql, introducer: Some(charset) } => labelled(sql, charset),
            // It stands for bytes of the statement that were no text.
            Literal::Text { text, .. } if text.contains(char::REPLACEMENT_CHARACTER) => {
                return None;
            }
            Literal::Text { text, introducer: None } => {
                converted(&literal(text), self.connection_charset)
            }
            Literal::Text { text, introducer: Some(charset) } => {
                labelled(&converted(&literal(text), self.client_charset), charset)
            }
            Literal::Known(text) => literal(text),
        };
        let ColumnType { length, scale, .. } = of;
        Some(match of.kind {
            Kind::Integer(_) => format!("CAST({value} AS DECIMAL(30))"),
            // As text, 0 is the year 2000.
            Kind::Year if matches!(written, Literal::Text { text, .. } if text.len() != 4) => {
                format!("IF({value} = 0, 2000, CAST({value} AS DECIMAL(30)))")
            }
            Kind::Year => format!("CAST({value} AS DECIMAL(30))"),
            Kind::Decimal => format!("CAST({value} AS DECIMAL({length}, {scale}))"),
            Kind::Float | Kind::Double if *length > 0 => format!("ROUND({value} + 0e0, {scale})"),
            Kind::Float | Kind::Double => format!("{value} + 0e0"),
            Kind::Bit => format!("CONV(CONCAT('0', HEX({value})), 16, 10)"),
            Kind::Date => format!("CAST({value} AS DATE)"),
            Kind::Time => format!("CAST({value} AS TIME({length}))"),
            Kind::DateTime => format!("CAST({value} AS DATETIME({length}))"),
            Kind::Timestamp => {
                let (local, zone) =
                    (format!("CAST({value} AS DATETIME({length}))"), literal(self.time_zone));
                format!("IF(YEAR({local}) = 0, {local}, CONVERT_TZ({local}, {zone}, '+00:00'))")
            }
            Kind::Uuid | Kind::Inet4 | Kind::Inet6 => format!("CAST({value} AS {of})"),
            Kind::Json | Kind::Geometry(_) | Kind::Vector => return None,
            _ => match &of.charset {
                Some(charset) => converted(&converted(&value, charset), "utf8mb4"),
                None => format!("CAST({value} AS BINARY)"),
            },
        })
    }
}

/// Most constants need no round trip.
fn obvious(literal: &Literal, of: &ColumnType) -> Option<String> {
    match (literal, of.kind) {
        (
            Literal::Bare { sql: text, .. } | Literal::Text { text, introducer: None },
            Kind::Integer(_),
        ) => text.parse::<i128>().ok().map(|number| number.to_string()),
        (Literal::Text { text, introducer: None }, _)
            if of.charset.as_ref().is_some_and(|it| it != "swe7") =>
        {
            text.is_ascii().then(|| text.clone())
        }
        _ => None,
    }
}

/// What the column makes of a value of its kind.
fn stored(text: String, of: &ColumnType) -> Option<String> {
    let member = |text: &str| {
        let find = |same: fn(&str, &str) -> bool| {
            of.labels.iter().position(|label| same(label, text.trim_end_matches(' ')))
        };
        find(|label, text| label == text).or_else(|| find(super::definition::is_same_name))
    };
    Some(match of.kind {
        Kind::Year => match text.parse::<u16>().ok()? {
            year @ 1..70 => 2000 + year,
            year @ 70..100 => 1900 + year,
            year => year,
        }
        .to_string(),
        Kind::Char if of.charset.is_some() => text.trim_end_matches(' ').into(),
        Kind::Char => format!("{text:\0<0$}", of.length.min(255) as usize),
        Kind::VarChar => text.chars().take(of.length as usize).collect(),
        Kind::Enum => of.labels[member(&text)?].clone(),
        Kind::Set if !text.is_empty() => {
            let members =
                text.split(',').map(member).collect::<Option<std::collections::BTreeSet<_>>>()?;
            members.iter().map(|index| &*of.labels[*index]).collect::<Vec<_>>().join(",")
        }
        _ => text,
    })
}
