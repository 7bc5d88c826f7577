//! Passwords that change while a pipeline runs.
//!
//! Each built-in source, sink and store that logs in has a method `credentials`, which takes a
//! [`CredentialProvider`]. Its answer overrules the URL. A refused login is then retried, since the
//! provider may be a moment behind the server.

mod command;
mod file;

use std::{fmt, sync::Arc};

use async_trait::async_trait;

pub use self::{command::PasswordCommand, file::PasswordFile};
use crate::error::{Error, Result};

const LONGEST_PASSWORD: usize = 64 << 10;

/// Gives the credentials for a login. A closure that returns a future is one.
///
/// ```
/// use cdc_core::{CredentialProvider, Credentials, Error};
///
/// fn from_the_environment() -> impl CredentialProvider {
///     || async { std::env::var("PASSWORD").map(Credentials::password).map_err(Error::fatal) }
/// }
/// ```
#[async_trait]
pub trait CredentialProvider: Send + Sync + 'static {
    /// It is asked at each login. Over HTTP, where each request is one, an answer is used for a minute or
    /// until it is refused. A transient error is retried.
    async fn credentials(&self, login: Login<'_>) -> Result<Credentials>;
}

/// Where a part is about to log in, as its URL says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Login<'a> {
    /// The server's name or address.
    pub host: &'a str,
    /// Its port.
    pub port: u16,
    /// It may be empty.
    pub user: &'a str,
}

/// A password or a token. `Debug` shows only the user.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// It takes the place of the URL's. For AWS it is the access key's id.
    pub user: Option<String>,
    /// For AWS it is the secret key.
    pub password: String,
    /// For AWS's temporary keys.
    pub session_token: Option<String>,
}

impl Credentials {
    /// For the URL's user.
    pub fn password(password: impl Into<String>) -> Self {
        Self { user: None, password: password.into(), session_token: None }
    }

    /// For a user of their own.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..Self::password(password) }
    }

    /// What a file or a command gives, less its last newline.
    fn of_text(bytes: Vec<u8>) -> Result<Self> {
        if bytes.len() > LONGEST_PASSWORD {
            return Err(Error::fatal("a password is at most 64 KiB"));
        }
        let text =
            String::from_utf8(bytes).map_err(|_| Error::fatal("the password is not UTF-8"))?;
        let line = text.strip_suffix("\r\n").or(text.strip_suffix('\n'));
        Ok(Self::password(line.unwrap_or(&text)))
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("user", &self.user).finish_non_exhaustive()
    }
}

#[async_trait]
impl<F, Answer> CredentialProvider for F
where
    F: Fn() -> Answer + Send + Sync + 'static,
    Answer: Future<Output = Result<Credentials>> + Send,
{
    async fn credentials(&self, _: Login<'_>) -> Result<Credentials> {
        self().await
    }
}

#[async_trait]
impl<P: CredentialProvider + ?Sized> CredentialProvider for Arc<P> {
    async fn credentials(&self, login: Login<'_>) -> Result<Credentials> {
        (**self).credentials(login).await
    }
}
