use std::{fmt, sync::Arc};

type Cause = dyn std::error::Error + Send + Sync + 'static;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the pipeline does about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// It backs off, reopens every part and resumes from the checkpoint.
    Transient,
    /// It stops, because trying again cannot help.
    Fatal,
}

/// The error of every part of a pipeline: a kind, a cause and perhaps a hint at the fix.
///
/// ```
/// let error = cdc_core::Error::fatal("no such index").context("search").with_hint("create it");
/// assert_eq!(error.to_string(), "search: no such index\nhint: create it");
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    is_lost_log: bool,
    is_refusal: bool,
    context: String,
    cause: Arc<Cause>,
    hint: Option<String>,
}

impl Error {
    /// A failure that may pass, such as a lost connection.
    pub fn transient(cause: impl Into<Box<Cause>>) -> Self {
        Self::new(ErrorKind::Transient, cause.into())
    }

    /// A failure that needs a person. Name the table, setting or row, and never a password.
    pub fn fatal(cause: impl Into<Box<Cause>>) -> Self {
        Self::new(ErrorKind::Fatal, cause.into())
    }

    /// A source's fatal error for a log that no longer reaches back to the checkpoint. With
    /// [`WhenNeeded`](crate::SnapshotMode::WhenNeeded), the pipeline recovers from it.
    pub fn lost_log(cause: impl Into<Box<Cause>>) -> Self {
        let mut error = Self::fatal(cause);
        error.0.is_lost_log = true;
        error
    }

    pub(crate) fn is_lost_log(&self) -> bool {
        self.0.is_lost_log
    }

    #[cold]
    fn new(kind: ErrorKind, cause: Box<Cause>) -> Self {
        Self(Box::new(Details {
            kind,
            is_lost_log: false,
            is_refusal: false,
            context: String::new(),
            cause: cause.into(),
            hint: None,
        }))
    }

    /// Says where it happened, in front of the message.
    #[must_use]
    pub fn context(mut self, place: impl fmt::Display) -> Self {
        self.0.context.insert_str(0, &format!("{place}: "));
        self
    }

    /// Says how to fix it, after the message.
    #[must_use]
    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }

    /// The same error, to be retried.
    #[must_use]
    pub fn into_transient(mut self) -> Self {
        self.0.kind = ErrorKind::Transient;
        self
    }

    /// Marks a sink's error as one that concerns a single table, and that will not pass by itself. A
    /// mirror [pauses](crate::SinkContext::pause) that table. Where it cannot, the kind decides.
    #[must_use]
    pub fn into_refusal(mut self) -> Self {
        self.0.is_refusal = true;
        self
    }

    /// Whether it is [marked so](Self::into_refusal).
    pub fn is_refusal(&self) -> bool {
        self.0.is_refusal
    }

    /// Whether the pipeline retries.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// How to fix it, where that is known.
    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    /// The first of its causes that has this type, also inside another `Error`.
    ///
    /// ```
    /// # use cdc_core::Error;
    /// let error = Error::transient(Error::fatal(std::fmt::Error));
    /// assert!(error.downcast_ref::<std::fmt::Error>().is_some());
    /// ```
    pub fn downcast_ref<T: std::error::Error + 'static>(&self) -> Option<&T> {
        self.causes().find_map(|cause| cause.downcast_ref())
    }

    fn causes(&self) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
        let first: &(dyn std::error::Error + 'static) = &*self.0.cause;
        std::iter::successors(Some(first), |cause| match cause.downcast_ref::<Self>() {
            Some(wrapped) => Some(&*wrapped.0.cause),
            None => (*cause).source(),
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut message = self.0.cause.to_string();
        for cause in self.causes().skip(1).map(ToString::to_string) {
            // Some errors print their source themselves.
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        write!(f, "{}{message}", self.0.context)?;
        self.hint().map_or(Ok(()), |hint| write!(f, "\nhint: {hint}"))
    }
}

/// The same as `Display`, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// It has no `source`, since it prints the whole chain. See [`Error::downcast_ref`].
impl std::error::Error for Error {}
