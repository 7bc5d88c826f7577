use std::{fs::File, io::Read, path::PathBuf};

use async_trait::async_trait;

use super::{CredentialProvider, Credentials, LONGEST_PASSWORD, Login};
use crate::error::{Error, Result};

/// The contents of a file, less its last newline.
#[derive(Clone, Debug)]
pub struct PasswordFile(PathBuf);

impl PasswordFile {
    /// It is read at each login.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }
}

#[async_trait]
impl CredentialProvider for PasswordFile {
    async fn credentials(&self, _: Login<'_>) -> Result<Credentials> {
        let path = self.0.clone();
        let read = move || {
            let mut bytes = Vec::new();
            let read = File::open(path)
                .and_then(|it| it.take(LONGEST_PASSWORD as u64 + 1).read_to_end(&mut bytes));
            // It may be missing for a moment, while it is replaced.
            read.map_err(Error::transient).and_then(|_| Credentials::of_text(bytes))
        };
        let outcome = tokio::task::spawn_blocking(read).await.map_err(Error::transient)?;
        outcome
            .map_err(|error| error.context(format_args!("the password file {}", self.0.display())))
    }
}
