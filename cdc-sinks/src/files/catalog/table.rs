//! One table's fields, and which of them make up each column.

use cdc_core::{Column, DataType, Error, Result, SchemaStep, TableSchema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use super::Layout;
use crate::files::{fields, format::Literal, names};

/// A commit time and a version, which order rows that come from several partitions of a topic.
pub(in crate::files) type Moment = (i64, u64);

#[derive(Default, Serialize, Deserialize)]
pub(in crate::files) struct Table {
    pub(in crate::files) namespace: String,
    pub(in crate::files) name: String,
    pub(in crate::files) folder: String,
    /// Its database and its table, with a slash between them.
    pub(in crate::files) hive_name: String,
    pub(in crate::files) is_dropped: bool,
    pub(in crate::files) fields: Vec<Field>,
    lineages: Vec<Lineage>,
    /// The first field of each of the key's columns.
    key: Vec<usize>,
    pub(in crate::files) shaped_at: Moment,
    /// The lowest of its records.
    pub(in crate::files) first_version: Option<u64>,
    /// Since this version, the log adds up to the table only once it has been read again.
    pub(in crate::files) outdated_at: Option<u64>,
    /// The topic whose offsets its versions are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::files) origin: Option<String>,
    /// It grows when the current columns change.
    #[serde(skip)]
    pub(in crate::files) generation: u64,
}

#[derive(Serialize, Deserialize)]
pub(in crate::files) struct Field {
    pub(in crate::files) name: String,
    /// The source's name for it.
    pub(in crate::files) column: String,
    #[serde(rename = "type", serialize_with = "write_type", deserialize_with = "read_type")]
    pub(in crate::files) data_type: DataType,
    /// What the rows hold whose records are older than the column.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::files) initial: Option<Literal>,
}

fn write_type<S: Serializer>(data_type: &DataType, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(data_type)
}

fn read_type<'de, D: Deserializer<'de>>(input: D) -> Result<DataType, D::Error> {
    String::deserialize(input)?.parse().map_err(D::Error::custom)
}

/// A column through its renames and changes of type.
#[derive(Serialize, Deserialize)]
pub(in crate::files) struct Lineage {
    pub(in crate::files) name: String,
    /// From the oldest. A record has a value in at most one of them.
    pub(in crate::files) fields: Vec<usize>,
    /// Its place among the table's columns, and its field, if the table has it now.
    current: Option<(usize, usize)>,
}

/// The field of each column, and the first field of each column of the key.
#[derive(Clone, PartialEq)]
pub(in crate::files) struct FieldIndexes {
    pub(in crate::files) fields: Vec<usize>,
    pub(in crate::files) key: Vec<usize>,
}

impl Table {
    pub(super) fn new(folder: String) -> Self {
        Self { folder, ..Self::default() }
    }

    pub(super) fn check(&self) -> Result<()> {
        let is_whole = |it: &Lineage| {
            it.fields.iter().all(|field| *field < self.fields.len())
                && it.current.is_none_or(|(_, field)| it.fields.contains(&field))
                && !it.fields.is_empty()
        };
        let is_stored = |it: &Field| fields::type_of(&it.data_type) == it.data_type;
        let is_sound = self.lineages.iter().all(is_whole) && self.fields.iter().all(is_stored);
        let damaged = || Error::fatal(format!("the stored layout of {} is damaged", self.folder));
        is_sound.then_some(()).ok_or_else(damaged)
    }

    /// The columns that it has now, in order, each with its field.
    pub(in crate::files) fn columns(&self) -> Vec<(&Lineage, &Field)> {
        let mut columns: Vec<_> =
            self.lineages.iter().filter_map(|it| Some((it.current?, it))).collect();
        columns.sort_by_key(|(current, _)| *current);
        columns.into_iter().map(|((_, field), it)| (it, &self.fields[field])).collect()
    }

    pub(in crate::files) fn is_in_key(&self, column: &Lineage) -> bool {
        self.key.contains(&column.fields[0])
    }

    pub(in crate::files) fn has_rows(&self) -> bool {
        self.first_version.is_some() && self.lineages.iter().any(|it| it.current.is_some())
    }

    /// Finds or adds the field of each column. Unless rows come in order, older ones may follow.
    pub(in crate::files) fn place(
        &mut self,
        schema: &TableSchema,
        is_in_order: bool,
        layout: &Layout,
    ) -> Vec<usize> {
        let has_older_records = self.has_rows() || !is_in_order;
        schema.columns().iter().map(|it| self.field_of(it, has_older_records, layout)).collect()
    }

    fn field_of(&mut self, column: &Column, has_older_records: bool, layout: &Layout) -> usize {
        let (name, data_type) = (column.name(), fields::type_of(column.data_type()));
        let found = self.lineages.iter().position(|it| it.name == name);
        let index = found.unwrap_or_else(|| {
            self.lineages.push(Lineage { name: name.into(), fields: Vec::new(), current: None });
            self.lineages.len() - 1
        });
        let (lineage, fields) = (&mut self.lineages[index].fields, &mut self.fields);
        let suits =
            |it: &&usize| fields[**it].column == name && fields[**it].data_type == data_type;
        if let Some(field) = lineage.iter().find(suits) {
            return *field;
        }
        let initial = column.default_value().filter(|default| {
            found.is_none() && has_older_records && fields::holds(&data_type, *default)
        });
        let is_taken = |wanted: &str| {
            let mut all = fields.iter().map(|it| &it.name).chain(&layout.partition_columns);
            all.any(|it| it.to_lowercase() == wanted)
        };
        let field = Field {
            name: names::unique(names::of_column(name), is_taken),
            column: name.into(),
            data_type,
            initial: initial.and_then(|value| Literal::of(value, layout.encoding)),
        };
        lineage.push(fields.len());
        fields.push(field);
        fields.len() - 1
    }

    /// A column's first field stands for it.
    fn origin(&self, field: usize) -> usize {
        self.lineages.iter().find(|it| it.fields.contains(&field)).map_or(field, |it| it.fields[0])
    }

    pub(in crate::files) fn shape(&self) -> FieldIndexes {
        let mut current: Vec<_> = self.lineages.iter().filter_map(|it| it.current).collect();
        current.sort_unstable();
        FieldIndexes {
            fields: current.iter().map(|(_, field)| *field).collect(),
            key: self.key.clone(),
        }
    }

    /// `slots` are from [`place`](Self::place).
    pub(in crate::files) fn shape_of(&self, schema: &TableSchema, slots: &[usize]) -> FieldIndexes {
        let mut key: Vec<_> = schema.key().iter().map(|index| self.origin(slots[*index])).collect();
        key.sort_unstable();
        FieldIndexes { fields: slots.into(), key }
    }

    /// The fields of `one` whose columns `other` lacks.
    pub(in crate::files) fn lacking(&self, one: &FieldIndexes, other: &FieldIndexes) -> Vec<usize> {
        let origins: Vec<_> = other.fields.iter().map(|field| self.origin(*field)).collect();
        one.fields.iter().copied().filter(|it| !origins.contains(&self.origin(*it))).collect()
    }

    /// Whether `wide` has the key of `narrow`, and a type for each of its columns that holds it.
    pub(in crate::files) fn holds(&self, wide: &FieldIndexes, narrow: &FieldIndexes) -> bool {
        let holds = |wide: usize, narrow: usize| {
            self.origin(wide) == self.origin(narrow)
                && fields::casts_exactly(
                    &self.fields[narrow].data_type,
                    &self.fields[wide].data_type,
                )
        };
        wide.key == narrow.key
            && narrow.fields.iter().all(|narrow| wide.fields.iter().any(|it| holds(*it, *narrow)))
    }

    /// Makes these the current columns. Returns why the older records no longer add up to the
    /// table, if they do not.
    pub(in crate::files) fn reshape(&mut self, shape: FieldIndexes) -> Option<String> {
        let mut reason = (self.key != shape.key).then(|| "it has another key".into());
        for lineage in &mut self.lineages {
            let mut slots = shape.fields.iter().copied().enumerate();
            let now = slots.find(|(_, field)| lineage.fields.contains(field));
            if let Some(((_, old), (_, new))) = lineage.current.zip(now)
                && !fields::casts_exactly(&self.fields[old].data_type, &self.fields[new].data_type)
            {
                reason = Some(format!("the column {} has a type that is not wider", lineage.name));
            }
            lineage.current = now;
        }
        (self.key, self.generation) = (shape.key, self.generation + 1);
        reason
    }

    pub(in crate::files) fn apply(&mut self, steps: &[SchemaStep]) {
        for step in steps {
            match step {
                SchemaStep::DropColumn(name) => self.lineages.retain(|it| it.name != *name),
                SchemaStep::AddColumn(name) => {
                    self.lineages.retain(|it| it.name != *name || it.current.is_some());
                }
                SchemaStep::RenameColumn(from, to)
                    if self.lineages.iter().any(|it| it.name == *from) =>
                {
                    self.lineages.retain(|it| it.name != *to);
                    let renamed = self.lineages.iter_mut().filter(|it| it.name == *from);
                    renamed.for_each(|it| it.name.clone_from(to));
                }
                _ => {}
            }
        }
        self.generation += 1;
    }

    /// A table of the same name may use the fields again, since no older record counts.
    pub(super) fn drop_all(&mut self) {
        self.lineages.iter_mut().for_each(|it| it.current = None);
        self.fields.iter_mut().for_each(|it| it.initial = None);
        (self.is_dropped, self.outdated_at) = (true, None);
        self.generation += 1;
    }
}
