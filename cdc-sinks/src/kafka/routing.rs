//! Which topic and partition a message goes to.

use cdc_core::{Change, DataType, Error, Result, Row, TableSchema, Value, Warnings};
use cdc_formats::Canal;
use cdc_net::kafka::{check_topic, is_topic_letter};

use super::rules::{Hash, HashRules, TopicRules};

const PLACEHOLDERS: [&str; 3] = ["{pipeline}", "{database}", "{table}"];

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Partitioning {
    #[default]
    Key,
    Table,
    Fixed(i32),
}

#[derive(Clone)]
pub(super) struct Routing {
    template: String,
    /// Each label with its template.
    pub(super) labels: Vec<(String, String)>,
    pub(super) topic_rules: TopicRules,
    pub(super) hash_rules: HashRules,
    pub(super) partitioning: Partitioning,
}

impl Default for Routing {
    fn default() -> Self {
        let (labels, topic_rules, hash_rules, partitioning) = Default::default();
        Self {
            template: "{database}.{table}".into(),
            labels,
            topic_rules,
            hash_rules,
            partitioning,
        }
    }
}

impl Routing {
    /// Describes the settings that decide which topic, or which fixed partition, a message goes to.
    pub(super) fn naming(&self) -> String {
        let mut parts = vec![self.template.clone()];
        parts.extend(self.labels.iter().map(|(label, topic)| format!("label {label} to {topic}")));
        parts.extend(self.topic_rules.naming());
        if let Partitioning::Fixed(partition) = self.partitioning {
            parts.push(format!("partition {partition}"));
        }
        parts.join(", ")
    }

    pub(super) fn set_template(&mut self, template: &str) -> Result<()> {
        checked(template).map(|template| self.template = template)
    }

    pub(super) fn add_label(&mut self, label: String, template: &str) -> Result<()> {
        checked(template).map(|template| self.labels.push((label, template)))
    }

    /// The index of the change's label, if that has a topic.
    #[inline]
    pub(super) fn label_of(&self, change: Change<'_>) -> Option<usize> {
        self.labels.iter().position(|(label, _)| change.label() == Some(label))
    }

    /// A statement about no one table has none, if the template needs a name that it lacks.
    pub(super) fn topic(
        &self,
        pipeline: &str,
        table: &TableSchema,
        label: Option<usize>,
    ) -> Result<Option<String>> {
        let mut topic =
            self.topic_rules.topic(table).filter(|_| label.is_none()).map(|topic| legal(&topic));
        if topic.is_none() {
            let mut filled = label.map_or(&self.template, |index| &self.labels[index].1).clone();
            for (placeholder, name) in
                PLACEHOLDERS.iter().zip([pipeline, table.namespace(), table.name()])
            {
                if name.is_empty() && filled.contains(placeholder) {
                    return Ok(None);
                }
                filled = filled.replace(placeholder, &legal(name));
            }
            topic = Some(filled);
        }
        topic.as_deref().map_or(Ok(()), check_topic).map_err(|it| it.context(table.full_name()))?;
        Ok(topic)
    }

    pub(super) fn spread(&self, table: &TableSchema, warnings: &Warnings) -> Result<Spread> {
        let missing = |column: &str| {
            let table = table.full_name();
            let note = format_args!("partition_hash names {column}, which {table} lacks");
            warnings.announce("kafka_hash_column_missing", note);
        };
        let hash_of = |name| Canal::hash_code(Value::Text(name), &DataType::Text);
        let rule = (!table.columns().is_empty()).then(|| self.hash_rules.hash(table, missing));
        Ok(match (rule.flatten(), self.partitioning) {
            (Some(Hash::Columns(columns)), _) => {
                Spread::Columns(hash_of(table.namespace())?, columns)
            }
            (Some(Hash::Table), _) | (None, Partitioning::Table) => {
                Spread::Table(hash_of(table.name())?)
            }
            (None, Partitioning::Fixed(partition)) => Spread::Fixed(partition),
            (None, Partitioning::Key) => Spread::Key,
        })
    }

    /// Where an event about a whole table goes first.
    pub(super) fn lead(&self) -> i32 {
        if let Partitioning::Fixed(partition) = self.partitioning { partition } else { 0 }
    }
}

fn checked(template: &str) -> Result<String> {
    let sample =
        PLACEHOLDERS.iter().fold(template.trim().to_string(), |it, name| it.replace(name, "x"));
    check_topic(&sample).map(|()| template.trim().into()).map_err(|_| {
        Error::fatal(format!("{template:.300?} cannot name topics")).with_hint(format!(
            "it can have ASCII letters, digits, dots, - and _, and {}",
            PLACEHOLDERS.join(", ")
        ))
    })
}

/// As Debezium makes it.
pub(super) fn legal(name: &str) -> String {
    name.replace(|letter| !is_topic_letter(letter), "_")
}

/// How one table's rows are spread over partitions. The hashes are Canal's.
pub(super) enum Spread {
    Key,
    Fixed(i32),
    Table(i32),
    Columns(i32, Vec<usize>),
}

impl Spread {
    /// Whether more partitions would move a message's row to another.
    pub(super) fn depends_on_count(&self, has_key: bool) -> bool {
        match self {
            Self::Key => has_key,
            Self::Fixed(_) => false,
            Self::Table(_) | Self::Columns(..) => true,
        }
    }

    /// With none, it goes by the message's key.
    #[inline]
    pub(super) fn partition(
        &self,
        change: Change<'_>,
        is_of_old_row: bool,
        has_key: bool,
        partitions: i32,
    ) -> Result<Option<i32>> {
        let hash = match self {
            Self::Key => return Ok((!has_key).then_some(0)),
            Self::Fixed(partition) => return Ok(Some(*partition)),
            Self::Table(hash) => *hash,
            Self::Columns(database, columns) => {
                let hash = |images: [Option<Row<'_>>; 2]| {
                    let mut hashes = columns.iter().map(|index| hash_of(change, &images, *index));
                    hashes.try_fold(*database, |all, hash| Result::<_>::Ok(all ^ hash?))
                };
                let (old, new) = (change.before(), change.after());
                let own = hash(if is_of_old_row { [old, new] } else { [new, old] })?;
                // A change of key that lacks values is made whole by reading its row again.
                let is_partial = new
                    .is_some_and(|row| row.values().any(|it| matches!(it, Value::Absent)))
                    && change.old_key().is_none();
                if is_partial && within(hash([old, new])?, partitions) != within(own, partitions) {
                    return Err(Error::fatal(format!(
                        "an update of {} lacks some values and moves to another partition, where \
                         it could overtake its row",
                        change.table()
                    ))
                    .with_hint("partition by the key, or have the source log whole rows"));
                }
                own
            }
        };
        Ok(Some(within(hash, partitions)))
    }
}

pub(super) fn within(hash: i32, partitions: i32) -> i32 {
    (hash % partitions).abs()
}

/// Where the Java client puts a key: by its MurmurHash2.
pub(super) fn partition_of_key(key: &[u8], partitions: i32) -> i32 {
    const SEED: u32 = 0x9747_b28c;
    const FACTOR: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = words.iter().fold(SEED ^ key.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(FACTOR);
        hash.wrapping_mul(FACTOR) ^ (word ^ (word >> 24)).wrapping_mul(FACTOR)
    });
    if !tail.is_empty() {
        let word = tail.iter().rfold(0, |word, byte| (word << 8) | u32::from(*byte));
        hash = (hash ^ word).wrapping_mul(FACTOR);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(FACTOR);
    ((hash ^ (hash >> 15)) & 0x7fff_ffff) as i32 % partitions
}

fn hash_of(change: Change<'_>, images: &[Option<Row<'_>>], index: usize) -> Result<i32> {
    let column = &change.meta().schema().columns()[index];
    let mut values = images.iter().flatten().filter_map(|row| row.values().nth(index));
    let value = values.find(|value| !matches!(value, Value::Absent)).ok_or_else(|| {
        let (op, table, column) = (change.op(), change.table(), column.name());
        Error::fatal(format!("a {op} of {table} lacks {column}, by which it is partitioned"))
            .with_hint("partition by the key, or have the source log whole rows")
    })?;
    Canal::hash_code(value, column.data_type())
}
