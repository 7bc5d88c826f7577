//! Requests over HTTP.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use cdc_core::{Error, Result, SinkContext};
use cdc_net::within;
use reqwest::{
    Method, Request, RequestBuilder, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue},
};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::error::{ElasticsearchError, MAX_MESSAGE_CHARS};
use crate::http::{Address, unreachable};

/// It comes with the status 400.
pub(super) const CLOSED: &str = "index_closed_exception";

#[derive(Clone)]
pub(super) struct Client {
    pub(super) address: Arc<Address>,
    pub(super) api_key: Option<HeaderValue>,
    #[cfg(feature = "aws")]
    pub(super) signer: Option<cdc_net::aws::SigV4>,
    pub(super) timeout: Duration,
    /// An answer is read no further than this.
    pub(super) most_bytes: usize,
    /// Set once a sink is open. Nothing is sent after its pipeline has been taken over.
    pub(super) sink: Option<SinkContext>,
    http: Arc<OnceCell<reqwest::Client>>,
}

pub(super) struct Response {
    pub(super) status: StatusCode,
    body: Vec<u8>,
    server: Client,
}

impl Client {
    pub(super) fn new(address: Address) -> Self {
        let (address, timeout) = (address.into(), Duration::from_secs(120));
        Self {
            address,
            api_key: None,
            #[cfg(feature = "aws")]
            signer: None,
            timeout,
            most_bytes: usize::MAX,
            sink: None,
            http: Arc::default(),
        }
    }

    /// Each part of the path stays one, whatever is in it. A null body is none.
    pub(super) async fn ask(
        &self,
        method: Method,
        path: &[&str],
        query: &str,
        body: &Value,
    ) -> Result<Response> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        self.send(method, path, query, ("application/json", body.into())).await
    }

    /// Fails unless the server knows the account, which need not be allowed anything.
    pub(super) async fn log_in(&self) -> Result<()> {
        let answer = self.ask(Method::GET, &[], "", &Value::Null).await?;
        if answer.status == StatusCode::FORBIDDEN {
            Ok(())
        } else {
            answer.parse::<Value>().map(drop)
        }
    }

    pub(super) async fn bulk(&self, lines: Bytes) -> Result<Response> {
        let query = "filter_path=items.*.status,items.*._seq_no,items.*.error,error";
        self.send(Method::POST, &["_bulk"], query, ("application/x-ndjson", lines)).await
    }

    async fn send(
        &self,
        method: Method,
        path: &[&str],
        query: &str,
        (kind, body): (&str, Bytes),
    ) -> Result<Response> {
        let mut url = self.address.url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path);
        url.set_query(Some(query).filter(|it| !it.is_empty()));
        let http = self.http.get_or_try_init(|| self.address.client()).await?;
        let request = || {
            http.request(method.clone(), url.clone()).header(CONTENT_TYPE, kind).body(body.clone())
        };
        let response = self.exchange(request()).await?;
        match response.status == StatusCode::UNAUTHORIZED && self.address.forget_account() {
            true => self.exchange(request()).await,
            false => Ok(response),
        }
    }

    async fn exchange(&self, request: RequestBuilder) -> Result<Response> {
        let (user, password) = self.address.account().await?;
        let request = match &self.api_key {
            _ if user.is_empty() && self.address.provider.is_some() => {
                request.header(AUTHORIZATION, api_key_header(&password)?)
            }
            Some(key) => request.header(AUTHORIZATION, key),
            None if user.is_empty() => request,
            None => request.basic_auth(user, Some(password)),
        };
        let (http, request) = request.build_split();
        let request = self.signed(request.map_err(unreachable)?).await?;
        if let Some(cx) = &self.sink {
            cx.confirm_ownership().await?;
        }
        let exchange = async {
            let (mut response, mut body) =
                (http.execute(request).await.map_err(unreachable)?, Vec::new());
            while body.len() <= self.most_bytes
                && let Some(chunk) = response.chunk().await.map_err(unreachable)?
            {
                body.extend_from_slice(&chunk);
            }
            Ok(Response { status: response.status(), body, server: self.clone() })
        };
        within(self.timeout, exchange).await.map_err(|error| self.add_server_name(error))
    }

    async fn signed(&self, request: Request) -> Result<Request> {
        #[cfg(feature = "aws")]
        if let Some(signer) = &self.signer {
            let mut request = request;
            return signer.sign(&mut request, std::time::SystemTime::now()).await.map(|()| request);
        }
        Ok(request)
    }

    pub(super) fn add_server_name(&self, error: Error) -> Error {
        error.context(format_args!("Elasticsearch at {}", self.address.url.authority()))
    }
}

pub(super) fn api_key_header(encoded: &str) -> Result<HeaderValue> {
    let key = encoded.trim().trim_start_matches("ApiKey ");
    let is_base64 = key.chars().all(|it| it.is_ascii_alphanumeric() || "+/-_=".contains(it));
    let header = HeaderValue::try_from(format!("ApiKey {key}")).ok().filter(|_| is_base64);
    let mut header = header.ok_or_else(|| {
        Error::fatal("the API key is not in base64")
            .with_hint("give what the server calls `encoded`")
    })?;
    header.set_sensitive(true);
    Ok(header)
}

impl Response {
    fn error(&self) -> Option<Value> {
        serde_json::from_slice::<Value>(&self.body).ok()?.get_mut("error").map(Value::take)
    }

    /// Why it was refused.
    pub(super) fn reason(&self) -> Option<String> {
        Some(self.error()?["reason"].as_str()?.into())
    }

    pub(super) fn bytes(&self) -> usize {
        self.body.len()
    }

    pub(super) fn is(&self, kind: &str) -> bool {
        !self.status.is_success() && self.error().is_some_and(|error| error["type"] == kind)
    }

    /// For a request about one index, which the server may refuse.
    pub(super) fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        let is_refusal = || {
            matches!(self.status, StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN)
                && self.error().is_some_and(|error| error.is_object())
        };
        self.parse_whole().map_err(|error| if is_refusal() { error.into_refusal() } else { error })
    }

    /// A request that the server finds wrong is fatal. Whatever else it refuses is transient, since
    /// a person can mend that there: a privilege, a block, a full disk.
    pub(super) fn parse_whole<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        let foreign = || {
            let start = &self.body[..self.body.len().min(MAX_MESSAGE_CHARS)];
            let text = String::from_utf8_lossy(start);
            Error::transient(format!(
                "the answer is not one of its API: {}: {}",
                self.status,
                text.trim()
            ))
        };
        let outcome = match self.status {
            status if status.is_success() => {
                serde_json::from_slice(&self.body).map_err(|_| foreign())
            }
            status => Err(self.error().map_or_else(foreign, |error| {
                let cause = ElasticsearchError::new(status.as_u16(), &error);
                match status {
                    StatusCode::BAD_REQUEST if error.is_string() => Error::fatal(cause)
                        .with_hint("the URL's path can only be a proxy's, and not an index"),
                    StatusCode::BAD_REQUEST if cause.kind != CLOSED => Error::fatal(cause),
                    _ => Error::transient(cause).context(status),
                }
            })),
        };
        outcome.map_err(|error| self.server.add_server_name(error))
    }

    /// For a change of an index.
    pub(super) fn acknowledged(&self) -> Result<()> {
        #[derive(Deserialize)]
        struct Outcome {
            acknowledged: bool,
        }
        let late = || {
            self.server.add_server_name(Error::transient("the cluster did not confirm it in time"))
        };
        self.parse::<Outcome>()?.acknowledged.then_some(()).ok_or_else(late)
    }
}
