use std::{error::Error as _, io};

use cdc_core::Error;

#[derive(Debug, thiserror::Error)]
enum Driver {
    #[error("db error")]
    Terse(#[source] io::Error),
    #[error("db error: {0}")]
    Wordy(#[source] io::Error),
}

#[test]
fn an_error_prints_each_cause_once_and_can_be_downcast() {
    for wrap in [Driver::Terse, Driver::Wordy] {
        let error = Error::fatal(wrap(io::Error::other("no such table"))).context("sink orders");
        assert_eq!(error.to_string(), "sink orders: db error: no such table");
        // A reporter such as anyhow would print a source again.
        assert!(error.source().is_none());
        assert!(error.downcast_ref::<Driver>().is_some());
        assert_eq!(error.downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::Other);
    }
}
