//! From envelopes to events.

use std::sync::Arc;

use cdc_core::{BatchBuilder, DateTime, Error, Op, Result, TableSchema, Value};
use serde::Deserialize;

use super::{
    Connector, Debezium, NEW_KEY, OLD_KEY,
    read_schema::Layout,
    read_values::{is_filler, is_unavailable},
};
use crate::{
    Decoder, Received,
    decoding::{Members, Raw, Text, check_rows, push_row, read},
};

const WHAT: &str = "a Debezium message";

/// A payload, or one with its schema.
#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    schema: Option<Raw<'a>>,
    #[serde(borrow)]
    payload: Option<Box<Envelope<'a>>>,
    #[serde(borrow)]
    before: Option<Members<'a>>,
    #[serde(borrow)]
    after: Option<Members<'a>>,
    #[serde(borrow)]
    source: Option<Source<'a>>,
    #[serde(borrow)]
    op: Option<Text<'a>>,
    ts_ms: Option<i64>,
    ddl: Option<String>,
    status: Option<String>,
}

#[derive(Deserialize)]
struct Source<'a> {
    #[serde(borrow, default)]
    connector: Text<'a>,
    #[serde(borrow)]
    db: Option<Text<'a>>,
    #[serde(borrow)]
    schema: Option<Text<'a>>,
    #[serde(borrow)]
    table: Option<Text<'a>>,
    ts_ms: i64,
    ts_us: Option<i64>,
}

impl Decoder for Debezium {
    fn omits_ddl(&self) -> bool {
        true
    }

    fn decode(&mut self, message: &Received<'_>, out: &mut BatchBuilder) -> Result<()> {
        let Some(json) = message.value() else { return Ok(()) };
        let Some(mut envelope) = read::<Option<Envelope<'_>>>(json, WHAT)? else { return Ok(()) };
        let schema = envelope.schema;
        envelope = envelope.payload.take().map_or(envelope, |payload| *payload);
        let Some(source) = &envelope.source else {
            // A heartbeat has nothing but its time.
            let is_heartbeat = envelope.ts_ms.is_some() && envelope.op.is_none() && {
                let members: Members<'_> = read(json, WHAT)?;
                members.names().all(|name| ["ts_ms", "schema", "payload"].contains(&name))
            };
            let is_boundary = matches!(envelope.status.as_deref(), Some("BEGIN" | "END"));
            return match is_heartbeat || is_boundary {
                true => Ok(()),
                false => Err(Error::fatal(format!("it is not {WHAT}: it has no source"))),
            };
        };
        let text = |text: Option<_>| text.map_or("", |text: &Text<'_>| &text.0);
        let namespace = text(source.schema.as_ref().or(source.db.as_ref()));
        let name = text(source.table.as_ref());
        let subject = || TableSchema::new(namespace, name, Vec::new(), Vec::new());
        let at =
            DateTime::from_unix_micros(source.ts_us.unwrap_or(source.ts_ms.saturating_mul(1000)));
        let details = [
            ("connector", Value::Text(&source.connector.0)),
            ("database", Value::Text(text(source.db.as_ref()))),
        ];
        let place = message.place(0)?;
        message.begin(out, at, details)?;
        let op = match (text(envelope.op.as_ref()), &envelope.ddl) {
            (_, Some(ddl)) => return out.statement(&subject()?, ddl, place),
            ("m", _) => return Ok(()),
            _ if name.is_empty() => return Err(Error::fatal("its source has no table")),
            ("t", _) => return out.truncate(&subject()?, place),
            // The other half stands for both, and can then be filled in from the old row.
            ("d", _) if message.is_in_only_partition() && message.header(NEW_KEY).is_some() => {
                return Ok(());
            }
            ("r", _) => Op::Read,
            ("c", _) => Op::Insert,
            ("u", _) => Op::Update,
            ("d", _) => Op::Delete,
            (other, _) => return Err(Error::fatal(format!("there is no op {other:.100?}"))),
        };

        let is_postgres = source.connector.0 == Connector::Postgres.name();
        let layout = match schema {
            Some(schema) => {
                let key = message.key().map(key_members).transpose()?.unwrap_or_default();
                let texts = [namespace, name, schema.get()].into_iter().chain(key.names());
                let make = || Layout::described(namespace, name, schema, key.names()).map(Arc::new);
                self.layouts.get(texts.map(str::as_bytes), make)?
            }
            None => {
                let table = message.schema_of(&format!("{namespace}.{name}"))?;
                let texts = [&source.connector.0, table.full_name()];
                let make = || Ok(Arc::new(Layout::given(table.clone(), is_postgres, self.modes)));
                self.layouts.get(texts.map(str::as_bytes), make)?
            }
        };
        change(op, &envelope, &layout, is_postgres, message, out)
    }
}

fn key_members(json: &[u8]) -> Result<Members<'_>> {
    let members = read::<Option<Members<'_>>>(json, "a Debezium key")?.unwrap_or_default();
    let is_wrapped =
        members.0.len() == 2 && members.names().all(|it| it == "schema" || it == "payload");
    let payload =
        members.0.iter().find(|(name, it)| name.0 == "payload" && it.get().starts_with('{'));
    match payload.filter(|_| is_wrapped) {
        Some((_, payload)) => read(payload.get().as_bytes(), "a Debezium key"),
        None => Ok(members),
    }
}

fn change(
    mut op: Op,
    envelope: &Envelope<'_>,
    layout: &Layout,
    is_postgres: bool,
    message: &Received<'_>,
    out: &mut BatchBuilder,
) -> Result<()> {
    let table = &layout.table;
    let mut before = envelope.before.as_ref().filter(|_| matches!(op, Op::Update | Op::Delete));
    let old_key = message.header(OLD_KEY).filter(|_| op == Op::Insert && message.is_ordered());
    let old_key = old_key.map(key_members).transpose()?;
    if old_key.is_some() {
        (op, before) = (Op::Update, old_key.as_ref());
    }
    let after = envelope.after.as_ref().filter(|_| op != Op::Delete);
    let [before, after] = [before, after].map(|row| row.map(|row| row.cells(table)).transpose());
    let (mut before, mut after) = (before?, after?);

    if table.key().is_empty() && before.is_some() && !message.is_ordered() {
        return Err(Error::fatal(format!(
            "{} has no key, so the row that it changes may be in any partition",
            table.full_name()
        ))
        .with_hint("give the table a key, or the topic one partition"));
    }
    if is_postgres {
        let is_other = |index: &usize| !table.key().is_empty() && !table.key().contains(index);
        let others = || (0..table.columns().len()).filter(is_other);
        // Without REPLICA IDENTITY FULL, Debezium makes up all of an old row but its key.
        if let Some(old) = &mut before
            && others()
                .all(|at| old[at].is_none_or(|it| is_filler(it, layout.defaults[at].as_deref())))
        {
            others().for_each(|index| old[index] = None);
        }
        for cell in before.iter_mut().chain(&mut after).flatten() {
            if cell.take_if(|json| is_unavailable(json)).is_some() && op == Op::Insert {
                return Err(Error::fatal(format!(
                    "a row of {} has moved to this key, without a large value that it had",
                    table.full_name()
                ))
                .with_hint("give the table REPLICA IDENTITY FULL, or the topic one partition"));
            }
        }
    }
    check_rows(table, op, before.as_deref(), after.as_deref())?;
    let is_half = message.header(NEW_KEY).is_some();
    let place = if is_half { message.place_of_old_key()? } else { message.place(0)? };
    out.change(table, op, place, |row| {
        before.iter().chain(&after).try_for_each(|cells| {
            push_row(table, cells, row, |index, data_type, json, row| {
                layout.readers[index].push(json, data_type, 0, row)
            })
        })
    })
}
