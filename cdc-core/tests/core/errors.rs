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

#[tokio::test]
async fn a_password_that_cannot_be_had_is_an_error_that_does_not_show_it() {
    use cdc_core::credentials::{CredentialProvider, Login, PasswordCommand, PasswordFile};
    let shell =
        |line| Box::new(PasswordCommand::new("sh", ["-c", line])) as Box<dyn CredentialProvider>;
    for (provider, expected) in [
        (shell("echo hunter2; exit 3"), "exit status: 3"),
        (shell("yes hunter2"), "at most 64 KiB"),
        (shell(r"printf 'hunter2\377'"), "not UTF-8"),
        (Box::new(PasswordFile::new("/dev/zero")), "at most 64 KiB"),
        (Box::new(PasswordFile::new("missing")), "the password file missing: No such file"),
    ] {
        let error = provider.credentials(Login::default()).await.unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}
