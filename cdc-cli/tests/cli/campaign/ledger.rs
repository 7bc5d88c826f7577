//! A table whose every change is known, for the sinks that append.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use cdc_testkit::{Mirror, json_lines};
use fastrand::Rng;
use lapin::options::BasicGetOptions;
use serde_json::{Value, json};

use super::faults::Servers;

#[derive(Default)]
pub(super) struct Ledger {
    /// Each change's key and new value, which a delete lacks.
    history: Vec<(i64, Option<i64>)>,
    rows: BTreeMap<i64, i64>,
    /// What has been taken out of the queue.
    queued: Vec<Value>,
    /// Of all tables, at the last comparison.
    pub(super) changes: usize,
    pub(super) repeats: usize,
}

fn logged(mut messages: Vec<Value>) -> Vec<Value> {
    messages.retain(|it| ["insert", "update", "delete"].iter().any(|op| it["op"] == *op));
    messages
}

impl Ledger {
    pub(super) async fn create(source: &mut Mirror) -> Self {
        source.each(&["CREATE TABLE ledger (id int PRIMARY KEY, n int)"]).await;
        Self::default()
    }

    /// One transaction, which now and then spans many batches.
    pub(super) async fn write(&mut self, source: &mut Mirror, random: &mut Rng) {
        let mut sql = "BEGIN;".to_string();
        for _ in 0..if random.u8(..50) == 0 { 2000 } else { random.usize(1..6) } {
            let (id, n) = (random.i64(0..50), self.history.len() as i64);
            let is_new = self.rows.remove(&id).is_none();
            let value = (is_new || random.bool()).then_some(n);
            sql += &match value {
                Some(_) if is_new => format!("INSERT INTO ledger VALUES ({id}, {n});"),
                Some(_) => format!("UPDATE ledger SET n = {n} WHERE id = {id};"),
                None => format!("DELETE FROM ledger WHERE id = {id};"),
            };
            self.rows.extend(value.map(|n| (id, n)));
            self.history.push((id, value));
        }
        source.each(&[&(sql + "COMMIT")]).await;
    }

    pub(super) async fn difference(
        &mut self,
        source: &mut Mirror,
        servers: &Servers,
    ) -> Option<String> {
        let rows = source.session.texts("SELECT concat(id, ' ', n) FROM ledger ORDER BY id").await;
        assert!(
            rows.into_iter().eq(self.rows.iter().map(|(id, n)| format!("{id} {n}"))),
            "the source has lost a commit"
        );
        let (channel, options) = (servers.rabbitmq.channel().await, BasicGetOptions::default());
        while let Some(taken) =
            channel.basic_get(source.name.as_str().into(), options).await.unwrap()
        {
            self.queued.push(serde_json::from_slice(&taken.data).unwrap());
            taken.ack(Default::default()).await.unwrap();
        }
        let topic = servers.kafka.read(&source.name).into_iter().filter(|it| it.value.is_some());
        let plain = source.project.folder.read("changes.jsonl");
        let plain = logged(plain.lines().filter_map(|line| line.parse().ok()).collect());
        let ids: BTreeSet<_> = plain.iter().map(|it| it["id"].to_string()).collect();
        (self.changes, self.repeats) = (ids.len(), plain.len() - ids.len());

        let table = format!("{}.ledger", source.name);
        for (sink, mut messages, may_repeat) in [
            ("the plain file", plain, true),
            ("Kafka", logged(topic.map(|it| it.json()).collect()), true),
            ("RabbitMQ", logged(self.queued.clone()), true),
            ("the folder of files", logged(records(source)), false),
        ] {
            let (count, mut seen) = (messages.len(), HashSet::new());
            messages.retain(|it| seen.insert(it["id"].to_string()));
            assert!(may_repeat || messages.len() == count, "{sink} has a change twice");
            let own = messages.iter().filter(|it| it["table"] == table);
            let own: Vec<_> = own
                .map(|it| (it["key"]["id"].as_i64().unwrap(), it["after"]["n"].as_i64()))
                .collect();
            assert!(self.history.starts_with(&own), "{sink} has a gap, or the wrong order");
            if own.len() < self.history.len() || BTreeSet::from_iter(seen) != ids {
                return Some(format!("{sink} has {} of {} changes", messages.len(), ids.len()));
            }
        }
        None
    }
}

/// As native messages, in their order.
fn records(source: &Mirror) -> Vec<Value> {
    let (folder, mut all) = (source.project.folder.join("lake").join(&source.name), Vec::new());
    for table in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = format!("{}.{}", source.name, table.file_name().display());
        all.extend(json_lines(&table.path()).into_iter().map(|record| {
            let after = Some(&record).filter(|it| it["_cdc_op"] != "delete");
            json!({"op": record["_cdc_op"], "id": record["_cdc_id"], "version": record["_cdc_version"], "table": name, "key": record, "after": after})
        }));
    }
    all.sort_by_cached_key(|it| it["version"].to_string());
    all
}
