//! A cluster's address and properties, and the errors of its clients. None repeats a password.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use cdc_core::{CredentialProvider, Credentials, Error, Result, credentials::Login};
use percent_encoding::percent_decode_str;
use rdkafka::{
    ClientConfig, ClientContext,
    client::Client,
    config::{FromClientConfigAndContext, RDKafkaLogLevel},
    consumer::ConsumerContext,
    error::{KafkaError, RDKafkaErrorCode},
};

use crate::Provider;

/// How long a request may take.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const QUIET_PERIOD: Duration = Duration::from_secs(10);
/// The broker's words. librdkafka has one code for this and for a login that was cut off.
const WRONG_ACCOUNT: &str = "Authentication failed";
const LONGEST_TOPIC: usize = 249;

/// Where a cluster is, and the user's properties for librdkafka.
#[derive(Clone)]
pub struct Cluster {
    servers: Arc<str>,
    properties: BTreeMap<String, String>,
    provider: Option<Provider>,
}

/// It leaves out the values of the properties, which may be passwords.
impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster")
            .field("servers", &self.servers)
            .field("properties", &self.properties.keys())
            .finish_non_exhaustive()
    }
}

impl Cluster {
    /// Takes `kafka://host:9092,other:9092?property=value`.
    pub fn parse(url: &str) -> Result<Self> {
        // Otherwise OpenSSL frees its state at exit, while a client's last thread may be doing so too.
        openssl_sys::init();
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        if !scheme.eq_ignore_ascii_case("kafka") {
            return Err(Error::fatal("a Kafka URL starts with kafka://").with_hint(
                "as in kafka://127.0.0.1:9092; the property security.protocol turns on TLS",
            ));
        }
        let (servers, query) = rest.split_once('?').unwrap_or((rest, ""));
        let servers = servers.trim_end_matches('/').replace(' ', "");
        let is_address = |server: &str| {
            let (host, port) = server
                .rsplit_once(':')
                .filter(|_| !server.ends_with(']'))
                .unwrap_or((server, "9092"));
            let is_plain = |it: char| it.is_ascii_alphanumeric() || "._-:[]".contains(it);
            !host.is_empty() && host.chars().all(is_plain) && port.parse::<u16>().is_ok()
        };
        if !servers.split(',').all(is_address) {
            return Err(Error::fatal(
                "a Kafka URL has only hosts and ports, with commas between them",
            )
            .with_hint("an account goes in the properties sasl.username and sasl.password"));
        }
        let mut cluster =
            Self { servers: servers.into(), properties: BTreeMap::new(), provider: None };
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let no_value = || Error::fatal("the URL has a parameter with no =");
            let (name, value) = pair.split_once('=').ok_or_else(no_value)?;
            cluster.set(name, &percent_decode_str(value).decode_utf8().map_err(Error::fatal)?)?;
        }
        Ok(cluster)
    }

    /// Fails if librdkafka has no such property, or it cannot have this value.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        ClientConfig::new().set(name, value).create_native_config().map_err(refusal)?;
        self.properties.insert(name.into(), value.into());
        Ok(())
    }

    /// Its answers take the place of the SASL account's properties.
    pub fn set_provider(&mut self, provider: impl CredentialProvider) {
        self.provider = Some(Provider::new(provider));
    }

    /// Call it before making a client, which keeps the credentials that it is made with.
    pub async fn refresh_credentials(&self) -> Result<()> {
        let Some(provider) = &self.provider else { return Ok(()) };
        let first = self.servers.split(',').next().unwrap_or_default();
        let address =
            first.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = address.unwrap_or((first, 9092));
        let user = self.get(self.account_properties()[0]).unwrap_or_default();
        provider.ask(Login { host, port, user }).await.map(drop)
    }

    fn account_properties(&self) -> [&'static str; 2] {
        match self.get("sasl.oauthbearer.method") {
            Some(_) => ["sasl.oauthbearer.client.id", "sasl.oauthbearer.client.secret"],
            None => ["sasl.username", "sasl.password"],
        }
    }

    /// The hosts and ports in the URL.
    pub fn servers(&self) -> &str {
        &self.servers
    }

    /// What the user has set a property to.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.properties.get(name).map(String::as_str)
    }

    /// A context for one of its clients.
    pub fn reporter(&self) -> Reporter {
        Reporter {
            servers: self.servers.clone(),
            has_provider: self.provider.is_some(),
            latest: Mutex::default(),
        }
    }

    /// Makes a client. The user's properties overrule `defaults`, and `fixed` overrules those.
    pub fn client<C: ClientContext, T: FromClientConfigAndContext<C>>(
        &self,
        defaults: &[(&str, &str)],
        fixed: &[(&str, Option<&str>)],
        context: C,
    ) -> Result<T> {
        let mut config = ClientConfig::new();
        let common = [
            ("bootstrap.servers", &*self.servers),
            ("client.id", "cdc"),
            ("allow.auto.create.topics", "false"),
            ("socket.keepalive.enable", "true"),
            ("reconnect.backoff.max.ms", "1000"),
        ];
        for (name, value) in common.iter().chain(defaults) {
            // Given both of a property's names, librdkafka would take either.
            if ALIASES.iter().all(|(usual, alias)| usual != name || self.get(alias).is_none()) {
                config.set(*name, *value);
            }
        }
        config.extend(self.properties.clone());
        if let Some(Credentials { user, password, .. }) =
            self.provider.as_ref().and_then(Provider::latest)
        {
            let account = self.account_properties().into_iter().zip([user, Some(password)]);
            config.extend(account.filter_map(|(name, value)| Some((name.into(), value?))));
        }
        for (name, value) in fixed {
            match value {
                Some(value) => config.set(*name, *value),
                None => config.remove(name),
            };
        }
        config.set_log_level(RDKafkaLogLevel::Debug).create_with_context(context).map_err(refusal)
    }
}

const ALIASES: [(&str, &str); 5] = [
    ("bootstrap.servers", "metadata.broker.list"),
    ("acks", "request.required.acks"),
    ("compression.type", "compression.codec"),
    ("linger.ms", "queue.buffering.max.ms"),
    ("message.timeout.ms", "delivery.timeout.ms"),
];

fn refusal(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, reason, name, _)
            if name.contains("oauthbearer") && reason.contains("not supported") =>
        {
            Error::fatal(reason)
                .with_hint("install the headers of libcurl, and build with the feature kafka-oauth")
        }
        KafkaError::ClientConfig(_, reason, ..) => Error::fatal(reason)
            .with_hint("the properties are librdkafka's, some of which differ from Java's"),
        other => Error::fatal(other),
    }
}

/// Logs a client's background errors. A request that fails says only that it timed out, and these say why.
pub struct Reporter {
    servers: Arc<str>,
    has_provider: bool,
    latest: Mutex<Option<ClientError>>,
}

struct ClientError {
    code: Option<RDKafkaErrorCode>,
    reason: String,
    at: Instant,
}

impl fmt::Debug for Reporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reporter").field("servers", &self.servers).finish_non_exhaustive()
    }
}

impl Reporter {
    /// A transient error, unless the cluster has refused the account.
    pub fn explain(&self, error: impl fmt::Display) -> Error {
        self.explain_code(None, error)
    }

    /// The same, unless the code is of a refusal too.
    pub fn explain_code(&self, code: Option<RDKafkaErrorCode>, error: impl fmt::Display) -> Error {
        let latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let latest = latest.as_ref().filter(|it| it.at.elapsed() < 10 * REQUEST_TIMEOUT);
        let reason = latest.map(|it| format!(", after: {}", it.reason)).unwrap_or_default();
        // A request for a group that may not be used only times out.
        let is_group_denied =
            latest.is_some_and(|it| it.code == Some(RDKafkaErrorCode::GroupAuthorizationFailed));
        let problem = format!("Kafka at {}: {error}{reason}", self.servers);
        if reason.contains(WRONG_ACCOUNT) && self.has_provider {
            Error::transient(problem).with_hint(Provider::REFUSED)
        } else if reason.contains(WRONG_ACCOUNT) {
            Error::fatal(problem).with_hint("check the properties sasl.username and sasl.password")
        } else if is_group_denied || code.is_some_and(is_denied) {
            Error::fatal(problem).with_hint("grant the account that right in Kafka's ACLs")
        } else {
            Error::transient(problem)
        }
    }
}

/// Whether the account lacks a right.
pub(super) fn is_denied(code: RDKafkaErrorCode) -> bool {
    use RDKafkaErrorCode::*;
    matches!(
        code,
        TopicAuthorizationFailed
            | GroupAuthorizationFailed
            | ClusterAuthorizationFailed
            | TransactionalIdAuthorizationFailed
    )
}

impl ClientContext for Reporter {
    fn log(&self, _level: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let code = error.rdkafka_error_code();
        let is_summary = code == Some(RDKafkaErrorCode::AllBrokersDown);
        if !is_summary && latest.as_ref().is_none_or(|it| it.at.elapsed() > QUIET_PERIOD) {
            tracing::warn!("Kafka at {}: {reason}", self.servers);
            *latest = Some(ClientError { code, reason: reason.into(), at: Instant::now() });
        }
    }
}

impl ConsumerContext for Reporter {}

/// Runs one of librdkafka's blocking calls.
pub async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(call).await.map_err(Error::fatal)?
}

/// Whether a topic's name can have it.
pub fn is_topic_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "._-".contains(letter)
}

/// Fails unless a topic can have this name.
pub fn check_topic(name: &str) -> Result<()> {
    if name.len() <= LONGEST_TOPIC
        && name.chars().all(is_topic_letter)
        && !["", ".", ".."].contains(&name)
    {
        return Ok(());
    }
    Err(Error::fatal(format!("no topic can be named {name:.300?}")).with_hint(format!(
        "a name has up to {LONGEST_TOPIC} ASCII letters, digits, dots, - and _"
    )))
}

/// How many a topic has, if it exists. It blocks.
pub fn partitions_of<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
) -> Result<Option<i32>, KafkaError> {
    let metadata = client.fetch_metadata(Some(topic), REQUEST_TIMEOUT)?;
    let Some(found) = metadata.topics().first() else { return Ok(None) };
    match found.error().map(RDKafkaErrorCode::from) {
        None => Ok(Some(found.partitions().len() as i32).filter(|count| *count > 0)),
        Some(RDKafkaErrorCode::UnknownTopicOrPartition | RDKafkaErrorCode::LeaderNotAvailable) => {
            Ok(None)
        }
        Some(code) => Err(KafkaError::MetadataFetch(code)),
    }
}
