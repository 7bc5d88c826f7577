use std::{ffi::OsString, path::PathBuf, process::Stdio};

use async_trait::async_trait;
use tokio::{io::AsyncReadExt, process::Command};

use super::{CredentialProvider, Credentials, LONGEST_PASSWORD, Login};
use crate::error::{Error, Result};

/// What a program prints, less its last newline. It has the login in the environment variables
/// `CDC_HOST`, `CDC_PORT` and `CDC_USER`, and this process's standard error.
#[derive(Clone)]
#[must_use]
pub struct PasswordCommand {
    program: OsString,
    arguments: Vec<OsString>,
    folder: PathBuf,
}

impl PasswordCommand {
    /// It is run at each login, with no shell.
    pub fn new(
        program: impl Into<OsString>,
        arguments: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Self {
        let arguments = arguments.into_iter().map(Into::into).collect();
        Self { program: program.into(), arguments, folder: ".".into() }
    }

    /// Runs it in this folder.
    pub fn current_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), ..self }
    }

    async fn run(&self, Login { host, port, user }: Login<'_>) -> Result<Credentials> {
        let mut child = Command::new(&self.program)
            .args(&self.arguments)
            .current_dir(&self.folder)
            .envs([("CDC_HOST", host), ("CDC_PORT", &port.to_string()), ("CDC_USER", user)])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(Error::transient)?;
        let mut bytes = Vec::new();
        if let Some(output) = child.stdout.take() {
            let mut output = output.take(LONGEST_PASSWORD as u64 + 1);
            output.read_to_end(&mut bytes).await.map_err(Error::transient)?;
        }
        let credentials = Credentials::of_text(bytes)?;
        match child.wait().await.map_err(Error::transient)? {
            status if status.success() => Ok(credentials),
            status => Err(Error::transient(format!("it ended with {status}"))),
        }
    }
}

#[async_trait]
impl CredentialProvider for PasswordCommand {
    async fn credentials(&self, login: Login<'_>) -> Result<Credentials> {
        self.run(login).await.map_err(|error| error.context("the password command"))
    }
}

// An argument may be a secret.
opaque_debug!(PasswordCommand);
