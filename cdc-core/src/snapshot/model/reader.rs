use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::database::{ModelDatabase, schemas};
use crate::{
    checkpoint::Position,
    error::{Error, Result},
    model::{Row, TableSchema, Transaction, Value},
    source::{Chunk, ReadOutcome, Scope, TableReader, TableSession, Watermarks},
};

#[derive(Clone)]
pub(super) struct ModelReader {
    pub(super) database: Arc<Mutex<ModelDatabase>>,
    /// It does not wait for what has been delivered to show.
    pub(super) is_careless: bool,
}

/// For each commit so far, whether the read saw it, if the server can say.
struct Seen(Vec<Option<bool>>);

pub(super) fn commits_before(position: &Position) -> usize {
    position.cursor().parse().unwrap()
}

impl Watermarks for Seen {
    fn is_passed(&self, position: &Position) -> Result<bool> {
        Ok(commits_before(position) >= self.0.len())
    }

    fn saw(&self, transaction: Transaction<'_>) -> Option<bool> {
        *self.0.get(transaction.id().parse::<usize>().unwrap()).unwrap_or(&Some(false))
    }
}

impl TableReader for ModelReader {
    fn tables(&self, at: &Position) -> Result<Vec<Arc<TableSchema>>> {
        let (renames, width) = at.schemas().split_once(' ').unwrap();
        Ok(schemas(renames.parse().unwrap(), width.parse().unwrap()).into())
    }

    fn key(&self, key: Row<'_>) -> Option<String> {
        super::mirror::numbers(key)[0].map(|key| key.to_string())
    }

    fn inserts_omit_defaults(&self) -> bool {
        true
    }

    fn session(self: Arc<Self>) -> Box<dyn TableSession> {
        Box::new((*self).clone())
    }
}

impl ModelReader {
    /// `None` if it must wait.
    fn select(&self, chunk: &mut Chunk) -> Result<Option<Vec<Vec<i64>>>> {
        let mut database = self.database.lock().unwrap();
        let delivered = commits_before(chunk.position());
        if !self.is_careless && database.log[..delivered].iter().any(|commit| !commit.shows) {
            return Ok(None);
        }
        let (view, is_sure) = (database.view(), database.random.bool());
        let seen =
            database.log.iter().map(|commit| (is_sure || commit.shows).then_some(commit.shows));
        chunk.set_watermarks(Seen(seen.collect()));
        chunk.begin(view.collation.to_string(), [], 0)?;

        let rank = |key: i64| if view.is_reversed { -key } else { key };
        let bound = |text: &Option<String>| text.as_ref().map(|it| rank(it.parse().unwrap()));
        let mut rows: Vec<_> = view.rows.values().cloned().collect();
        rows.sort_by_key(|row| rank(row[0]));
        match chunk.scope() {
            Scope::Whole => return Ok(Some(view.keyless.iter().map(|it| vec![*it]).collect())),
            _ if view.schemas()[0].name() != chunk.table().name() => {
                return Err(Error::fatal("there is no such table"));
            }
            Scope::Keys(keys) => rows.retain(|row| keys.contains(&row[0].to_string())),
            Scope::Range { after, through, limit } => {
                let (after, through) = (bound(after), bound(through).unwrap_or(i64::MAX));
                rows.retain(|row| after < Some(rank(row[0])) && rank(row[0]) <= through);
                rows.truncate(*limit);
            }
        }
        Ok(Some(rows))
    }
}

#[async_trait]
impl TableSession for ModelReader {
    async fn read(&mut self, chunk: &mut Chunk) -> Result<ReadOutcome> {
        let Some(rows) = self.select(chunk)? else {
            return Ok(ReadOutcome::Later("hidden".into()));
        };
        let width = chunk.table().columns().len();
        for (count, values) in (1..).zip(rows) {
            let has_room = chunk.push(|row| {
                values[..width].iter().for_each(|value| row.push(Value::Int(*value)));
                Ok(())
            });
            if !has_room.await?
                || matches!(chunk.scope(), Scope::Range { limit, .. } if *limit == count)
            {
                return Ok(ReadOutcome::More(values[0].to_string()));
            }
        }
        Ok(ReadOutcome::Done)
    }

    async fn split(&mut self, chunk: &Chunk) -> Result<Option<String>> {
        let Scope::Range { after: Some(after), through, .. } = chunk.scope() else {
            return Ok(None);
        };
        let mut database = self.database.lock().unwrap();
        let end = if database.latest().is_reversed { 0 } else { super::database::KEYS };
        let (after, through): (i64, i64) =
            (after.parse().unwrap(), through.as_ref().map_or(end, |it| it.parse().unwrap()));
        Ok(Some(database.random.i64(after.min(through)..=after.max(through)).to_string()))
    }
}
