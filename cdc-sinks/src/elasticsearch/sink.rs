use std::{fmt, sync::Arc, time::Duration};

use cdc_core::{CredentialProvider, Error, Result};

use super::{
    ElasticsearchTable,
    client::{Client, api_key_header},
    destination::Elasticsearch,
};
use crate::{
    http::Address,
    mirror::{MirrorSink, delegate_sink},
};

const MAX_CONCURRENCY: usize = 64;

/// Keeps an index for each table or view, in Elasticsearch 7 to 9 or in OpenSearch.
///
/// ```no_run
/// # use cdc_core::{FileOffsetStore, Pipeline, Result, Source};
/// # async fn search(source: impl Source) -> Result<()> {
/// let sink = cdc_sinks::ElasticsearchSink::new("http://127.0.0.1:9200")?;
/// let offsets = FileOffsetStore::new("state");
/// Pipeline::builder("search").source(source).sink(sink).offsets(offsets).spawn().join().await
/// # }
/// ```
///
/// A row's key is its document's `_id`, and the mappings follow from the columns. An index that is
/// there already keeps its own mappings. If it has documents, it must be [adopted](Self::adopt).
#[must_use]
pub struct ElasticsearchSink(MirrorSink<Elasticsearch>);

delegate_sink!(ElasticsearchSink);

impl fmt::Debug for ElasticsearchSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let store = &self.0.store;
        f.debug_struct("ElasticsearchSink")
            .field("server", &store.client.address.location())
            .field("tables", &store.tables)
            .field("concurrency", &store.concurrency)
            .field("flush_interval", &store.flush_interval)
            .finish_non_exhaustive()
    }
}

impl ElasticsearchSink {
    /// Takes `http://user:password@host:port`, or `https://`. It does not connect yet.
    ///
    /// | Parameter | Meaning |
    /// |---|---|
    /// | `ssl-ca` | A PEM file of authorities to trust in place of the system's |
    /// | `ssl-cert`, `ssl-key` | PEM files of a client certificate and its key |
    pub fn new(url: &str) -> Result<Self> {
        let address = Address::parse(url, "an Elasticsearch", 9200)?;
        if address.url.query().is_some() {
            return Err(Error::fatal(
                "the URL can have no parameters but ssl-ca, ssl-cert and ssl-key",
            ));
        }
        Ok(Self(MirrorSink::new(Elasticsearch {
            client: Client::new(address),
            tables: Arc::default(),
            concurrency: 4,
            flush_interval: Duration::from_millis(200),
        })))
    }

    /// Asks this for the password each minute, and when that is refused.
    /// With no user, it is an [API key](Self::api_key).
    pub fn credentials(mut self, provider: impl CredentialProvider) -> Self {
        Arc::make_mut(&mut self.0.store.client.address).provider =
            Some(cdc_net::Provider::new(provider));
        self
    }

    /// Signs each request, for Amazon's OpenSearch. `service` is `es`, or `aoss` for Serverless. `keys`
    /// are as a rule [`AwsKeys`](crate::AwsKeys).
    #[cfg(feature = "aws")]
    pub fn sigv4(mut self, region: &str, service: &str, keys: impl CredentialProvider) -> Self {
        self.0.store.client.signer = Some(cdc_net::aws::SigV4::new(region, service, keys));
        self
    }

    /// Logs in with an API key, in the form that the server gives as `encoded`.
    pub fn api_key(mut self, encoded: &str) -> Result<Self> {
        if !self.0.store.client.address.user.is_empty() {
            return Err(Error::fatal("there is both an API key and an account in the URL"));
        }
        self.0.store.client.api_key = Some(api_key_header(encoded)?);
        Ok(self)
    }

    /// Adds overrides for some tables. Where several match, the later ones win.
    pub fn table(mut self, overrides: ElasticsearchTable) -> Self {
        Arc::make_mut(&mut self.0.store.tables).push(overrides);
        self
    }

    /// Takes over the indexes that another pipeline or another tool has filled, and deletes the
    /// documents that their tables lack. By default such an index is refused. Stop its other
    /// writer first.
    pub fn adopt(self, adopts: bool) -> Self {
        Self(self.0.adopt(adopts))
    }

    /// Limits how many bulk requests are under way at once, from 1 to 64. The default is 4.
    pub fn concurrency(mut self, requests: usize) -> Result<Self> {
        if !(1..=MAX_CONCURRENCY).contains(&requests) {
            return Err(Error::fatal("the concurrency must be from 1 to 64"));
        }
        self.0.store.concurrency = requests;
        Ok(self)
    }

    /// Limits how long a change waits to be sent. The default is 200 milliseconds.
    pub fn flush_interval(mut self, interval: Duration) -> Self {
        self.0.store.flush_interval = interval;
        self
    }

    /// Limits how long a request may take. The default is two minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.store.client.timeout = timeout;
        self
    }
}
