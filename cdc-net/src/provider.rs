use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use cdc_core::{CredentialProvider, Credentials, Error, Result, credentials::Login};

use crate::within;

const TIMEOUT: Duration = Duration::from_secs(30);
/// How long an answer serves where each request is a login. Tokens last several times as long.
const FRESH_FOR: Duration = Duration::from_secs(60);

/// A part's credential provider, and its latest answer. Clones share that.
#[derive(Clone)]
pub struct Provider {
    inner: Arc<dyn CredentialProvider>,
    latest: Arc<Mutex<Option<(Instant, Credentials)>>>,
}

impl Provider {
    /// The hint for a login that is refused.
    pub const REFUSED: &str = "check the user, and the password's file, command or provider";

    /// It has not been asked yet.
    pub fn new(inner: impl CredentialProvider) -> Self {
        Self { inner: Arc::new(inner), latest: Arc::default() }
    }

    /// Asks it now.
    pub async fn ask(&self, login: Login<'_>) -> Result<Credentials> {
        let answer = within(TIMEOUT, self.inner.credentials(login)).await;
        let answer = answer.map_err(|error| error.context("asking for credentials"))?;
        // In most protocols it would end the field, and the rest would be taken for the next.
        if answer.user.iter().chain([&answer.password]).any(|it| it.contains('\0')) {
            return Err(Error::fatal("the credentials have a NUL character"));
        }
        *self.lock() = Some((Instant::now(), answer.clone()));
        Ok(answer)
    }

    /// Its latest answer if that is fresh, or else a new one.
    pub async fn recent(&self, login: Login<'_>) -> Result<Credentials> {
        let fresh = self.lock().clone().filter(|(at, _)| at.elapsed() < FRESH_FOR);
        match fresh {
            Some((_, answer)) => Ok(answer),
            None => self.ask(login).await,
        }
    }

    /// Its latest answer, however old.
    pub fn latest(&self) -> Option<Credentials> {
        self.lock().clone().map(|(_, answer)| answer)
    }

    /// Call it when the server has refused that.
    pub fn forget(&self) {
        *self.lock() = None;
    }

    fn lock(&self) -> MutexGuard<'_, Option<(Instant, Credentials)>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider").finish_non_exhaustive()
    }
}
