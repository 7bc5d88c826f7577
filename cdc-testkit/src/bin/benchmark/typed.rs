//! What an application pays for its own types.

use std::{hint::black_box, time::Instant};

use cdc_core::{Change, PipelineBuilder};

use crate::{
    Setup,
    backlog::{self, CHANGES},
    measure::{self, Usage},
    ours::Ours,
    subject::Subject,
};

/// Every column, in owned types.
#[derive(serde::Deserialize)]
#[expect(dead_code, reason = "it is only built")]
struct Order {
    id: i32,
    k: i32,
    c: String,
    pad: String,
    amount: f64,
    ts: chrono::NaiveDateTime,
}

fn convert<'a>(changes: impl Iterator<Item = Change<'a>>) -> usize {
    changes
        .map(|change| black_box(change.typed::<i32, Order>().unwrap()))
        .fold(0, |count, _| count + 1)
}

async fn by_batch(pipeline: PipelineBuilder) -> f64 {
    let (started, mut stream, mut count) = (Instant::now(), pipeline.spawn_stream(), 0);
    while let Some(batch) = stream.try_next().await.unwrap() {
        count += convert(batch.changes());
        stream.commit(&batch);
    }
    stream.close().await.unwrap();
    assert_eq!(count, CHANGES);
    started.elapsed().as_secs_f64()
}

async fn by_transaction(pipeline: PipelineBuilder) -> f64 {
    let (started, mut stream, mut count) = (Instant::now(), pipeline.transactions(1 << 20), 0);
    while let Some(transaction) = stream.try_next().await.unwrap() {
        count += convert(transaction.changes());
        stream.commit(&transaction);
    }
    stream.close().await.unwrap();
    assert_eq!(count, CHANGES);
    started.elapsed().as_secs_f64()
}

pub(crate) async fn compare<S: Subject>(setup: &Setup<S>, rounds: usize) {
    for shape in S::SHAPES {
        setup.session().await.execute("TRUNCATE orders").await;
        let ours = Ours::at_head(setup);
        backlog::write(setup, *shape).await;
        let mut runs = [const { Vec::new() }; 4];
        for _ in 0..rounds {
            let seconds = [
                ours.null_sink_seconds(CHANGES).await,
                by_batch(ours.library()).await,
                by_batch(ours.library().whole_rows()).await,
                by_transaction(ours.library()).await,
            ];
            runs.iter_mut()
                .zip(seconds)
                .for_each(|(own, seconds)| own.push(Usage { seconds, ..Usage::default() }));
        }
        runs.iter_mut()
            .for_each(|own| own.sort_by(|one, other| one.seconds.total_cmp(&other.seconds)));
        println!("\nTyped reading of {CHANGES} changes, {shape}\n");
        println!("| Reader | Rows/s (slowest to fastest) | × a null sink |\n|---|---|---|");
        let names = ["A null sink", "Typed changes", "With whole rows", "A transaction at a time"];
        for (name, own) in names.iter().zip(&runs) {
            let share = runs[0][rounds / 2].seconds / own[rounds / 2].seconds;
            println!("| {name} | {} | {share:.2} |", measure::columns(CHANGES, own).0);
        }
    }
}
