//! The mirror engine against a model store, and the conformance suite against flawed ones.

mod checkpoints;
mod store;

use cdc_conformance::{mirror, mirror_history};
use cdc_sinks::mirror::MirrorSink;

use self::store::{Flaw, Store};

#[tokio::test(flavor = "multi_thread")]
async fn the_engine_conforms_on_tables_on_documents_and_exactly_once() {
    for store in
        [Store::new(false, None), Store::new(true, None), Store::new(false, None).exactly_once()]
    {
        mirror("model", || Ok(MirrorSink::new(store.clone()))).await.unwrap();
    }
}

/// Any call may fail, before or after it has taken effect. The engine then loses all that it knew.
#[tokio::test(flavor = "multi_thread")]
async fn copies_end_equal_whichever_calls_fail() {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (first, mut faults) = (number("CDC_TEST_SEED", 0), 0);
    for seed in first..first + number("CDC_TEST_MIRROR_HISTORIES", 12) {
        let store = Store::new(seed % 3 == 0, None).failing(seed);
        let store = if seed % 6 >= 4 { store.exactly_once() } else { store };
        let sink = || Ok(MirrorSink::new(store.anew()).keep_dropped(seed % 3 == 1));
        mirror_history("model", seed, sink).await.unwrap();
        assert_eq!(store.leftovers(), [""; 0], "seed {seed}");
        faults += store.faults();
    }
    assert!(faults > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_suite_finds_each_flaw_of_a_mirror() {
    for (flaw, step) in [
        (Flaw::KeepsOldKeys, "key moves"),
        (Flaw::WritesNullForAbsent, "absent columns"),
        (Flaw::DeletesAllEqualRows, "a table with no key"),
        (Flaw::RoundsDecimals, "values that differ"),
        (Flaw::ForgetsDefaults, "an added column"),
        (Flaw::RenamesNoValues, "renamed columns"),
        (Flaw::DropsNoValues, "a dropped column"),
        (Flaw::SwapsNothing, "a wider type"),
        (Flaw::KeepsItsFirstKey, "a new key"),
        (Flaw::SweepsNothing, "a table with no key, replayed"),
        (Flaw::FindsNoRows, "cascades"),
        (Flaw::RemovesItsLimit, "a lost partition"),
        (Flaw::AdmitsAnyone, "a second owner"),
    ] {
        let store = Store::new(false, Some(flaw));
        let sink = || Ok(MirrorSink::new(store.clone()).adopt(flaw == Flaw::AdmitsAnyone));
        let error = mirror("model", sink).await.expect_err(step).to_string();
        assert!(error.starts_with(&format!("{step}: it breaks this rule")), "{flaw:?}: {error}");
    }
}
