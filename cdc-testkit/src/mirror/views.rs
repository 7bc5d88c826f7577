//! What a view should hold, with the server's own answers as the oracle.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::{Mirror, Postgres, Session, every_type, round_trip::Column};

/// Rows by their keys, in which every number is text.
pub type Documents = BTreeMap<String, Value>;

/// How to ask the server what a view should hold. Each query gives the key first.
pub struct Oracle<'a> {
    /// The names of the columns that follow, and their query.
    pub scalars: (&'a [&'a str], &'a str),
    /// For each array, a query for its elements in order.
    pub arrays: &'a [(&'a str, &'a str)],
}

impl Oracle<'_> {
    pub async fn ask(&self, session: &mut Session) -> Documents {
        let text = |field: &Option<Vec<u8>>| field.clone().map(|it| String::from_utf8(it).unwrap());
        let mut documents = Documents::new();
        for row in session.rows(self.scalars.1).await {
            let scalars =
                self.scalars.0.iter().zip(&row[1..]).map(|(name, it)| (*name, json!(text(it))));
            let arrays = self.arrays.iter().map(|(name, _)| (*name, json!([])));
            documents.insert(text(&row[0]).unwrap(), scalars.chain(arrays).collect());
        }
        for (name, sql) in self.arrays {
            for row in session.rows(sql).await {
                if let Some(document) = documents.get_mut(&text(&row[0]).unwrap()) {
                    document[name].as_array_mut().unwrap().push(json!(text(&row[1])));
                }
            }
        }
        documents
    }
}

pub fn as_text(value: &Value) -> Value {
    match value {
        Value::Number(number) => number.to_string().into(),
        Value::Array(elements) => elements.iter().map(as_text).collect(),
        Value::Object(fields) => fields.iter().map(|(name, it)| (name, as_text(it))).collect(),
        other => other.clone(),
    }
}

pub fn difference(actual: &Documents, expected: &Documents) -> Option<String> {
    let key =
        actual.keys().chain(expected.keys()).find(|key| actual.get(*key) != expected.get(*key))?;
    let show = |all: &Documents| all.get(key).map_or("nothing".into(), Value::to_string);
    Some(format!("{key} is {:.2000}, and should be {:.2000}", show(actual), show(expected)))
}

/// The section of the view `$db.v`.
pub fn view(key: &str, sql: &str) -> String {
    format!("[[views]]\nname = '$db.v'\nkey = {key}\nsql = {}\n", json!(sql))
}

/// `rest` continues the source's section, and `$db` in it is the database.
pub fn configure(source: &Mirror, rest: &str) {
    let config = format!("name = '$db'\n[source]\nurl = '{}'\n{rest}", source.source_url);
    source.project.folder.write("cdc.toml", config.replace("$db", &source.name));
}

/// Every type, without the JSON that has a name twice and a number that the tests' parser cannot hold.
pub fn of_postgres(random: &mut Rng) -> Vec<Column> {
    let mut columns = every_type::of_postgres(Postgres::usual(), random);
    for value in columns.iter_mut().flat_map(|(_, values)| values) {
        *value = value.replace(r#""a": 1e400"#, r#""c": 1e40"#);
    }
    columns
}
