use std::{path::PathBuf, sync::Arc};

use bytes::Bytes;
use cdc_core::{Error, Result, async_trait, credentials::Login};
use cdc_net::{Provider, Tls, Verify, aws};
use futures::TryStreamExt;
use object_store::{
    ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential},
    path::Path,
};

use super::{Storage, trace};

/// After these, the pipeline's own recovery takes over, and says why.
const RETRIES: usize = 3;
const PROPERTIES: &str = "the usual ones are endpoint, region, access_key_id, secret_access_key, \
                          session_token, instance_role and ssl_ca";

#[derive(Clone, Default)]
pub(super) struct Settings {
    bucket: String,
    prefix: String,
    properties: Vec<(Key, String)>,
    authorities: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    uses_instance_role: bool,
    pub(super) provider: Option<Provider>,
}

impl Settings {
    pub(super) fn new(bucket: &str, prefix: String) -> Result<Self> {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        if bucket.is_empty() || !bucket.chars().all(is_allowed) {
            return Err(Error::fatal("s3:// is followed by the name of a bucket")
                .with_hint("give the server and the keys as properties, such as endpoint"));
        }
        Ok(Self { bucket: bucket.into(), prefix, ..Self::default() })
    }

    pub(super) fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let name = name.to_ascii_lowercase().replace('-', "_");
        match (&*name, name.parse()) {
            ("ssl_ca", _) => self.authorities = Some(value.into()),
            ("ssl_cert", _) => self.certificate = Some(value.into()),
            ("ssl_key", _) => self.key = Some(value.into()),
            ("instance_role", _) => {
                let neither = |_| Error::fatal("instance_role is true or false");
                self.uses_instance_role = value.parse().map_err(neither)?;
            }
            (_, Err(_) | Ok(Key::Client(_) | Key::Bucket | Key::ConditionalPut)) => {
                let problem = format!("S3 has no property {name:.100}");
                return Err(Error::fatal(problem).with_hint(PROPERTIES));
            }
            // This is the one that outranks both of the environment's.
            (_, Ok(Key::Endpoint)) => self.properties.push((Key::S3Endpoint, endpoint(value)?)),
            (_, Ok(key)) => self.properties.push((key, value.trim().into())),
        }
        Ok(())
    }

    pub(super) fn location(&self) -> String {
        format!("s3a://{}/{}", self.bucket, self.prefix)
    }

    /// Two servers can each have a bucket of one name.
    pub(super) fn destination(&self) -> String {
        match self.properties.iter().rfind(|(key, _)| *key == Key::S3Endpoint) {
            Some((_, endpoint)) => format!("{} at {endpoint}", self.location()),
            None => self.location(),
        }
    }

    pub(super) async fn connect(&self) -> Result<S3> {
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(&self.bucket);
        for (key, value) in &self.properties {
            builder = builder.with_config(*key, value);
        }
        let value = |key| builder.get_config_value(&key);
        if !self.uses_instance_role && self.provider.is_none() && !aws::has_keys(&builder) {
            return Err(Error::fatal("there are no credentials for S3").with_hint(
                "set the properties access_key_id and secret_access_key, or AWS_ACCESS_KEY_ID and \
                 AWS_SECRET_ACCESS_KEY, or on EC2 the property instance_role = true",
            ));
        }
        let in_headers = [Key::AccessKeyId, Key::Token, Key::Region, Key::DefaultRegion];
        if let Some(key) =
            in_headers.into_iter().find(|key| !value(*key).as_deref().is_none_or(is_plain))
        {
            return Err(Error::fatal(format!("{} has a blank, or is not ASCII", key.as_ref())));
        }
        let server = value(Key::S3Endpoint).or(value(Key::Endpoint));
        let is_encrypted = server.map(|it| endpoint(&it)).transpose()?.is_none_or(is_https);
        let verify = if is_encrypted { Verify::Host } else { Verify::Nothing };
        if self.certificate.is_some() != self.key.is_some() {
            return Err(Error::fatal("S3 needs both ssl_cert and ssl_key, or neither"));
        }
        let identity = self.certificate.clone().zip(self.key.clone());
        let tls = Tls { verify, authorities: self.authorities.clone(), identity };
        if let Some(provider) = self.provider.clone() {
            // An earlier answer may be why it connects again.
            provider.forget();
            let key_id = value(Key::AccessKeyId).unwrap_or_default();
            builder = builder.with_credentials(Arc::new(Keys { provider, key_id }));
        }
        let store = aws::with_client(builder, &tls)
            .await?
            .with_retry(RetryConfig { max_retries: RETRIES, ..RetryConfig::default() })
            .with_disable_bulk_delete(true)
            .build();
        Ok(S3 {
            store: store.map_err(Error::fatal)?,
            provider: self.provider.clone(),
            prefix: self.prefix.clone(),
        })
    }
}

fn is_https(endpoint: String) -> bool {
    endpoint.starts_with("https:")
}

fn endpoint(text: &str) -> Result<String> {
    let url = reqwest::Url::parse(text.trim()).ok().filter(|url| {
        matches!(url.scheme(), "http" | "https") && !url.as_str().contains(['@', '?', '#'])
    });
    let wrong = || Error::fatal("an endpoint is as in http://host:9000 or https://host");
    url.map(|url| url.as_str().trim_end_matches('/').into()).ok_or_else(wrong)
}

#[derive(Debug)]
struct Keys {
    provider: Provider,
    key_id: String,
}

#[async_trait]
impl object_store::CredentialProvider for Keys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let failed = |error: Error| object_store::Error::Generic {
            store: "S3",
            source: error.to_string().into(),
        };
        let answer = self
            .provider
            .recent(Login { user: &self.key_id, ..Login::default() })
            .await
            .map_err(failed)?;
        let key_id = answer.user.unwrap_or_else(|| self.key_id.clone());
        if !is_plain(&key_id) || !answer.session_token.as_deref().is_none_or(is_plain) {
            return Err(failed(Error::fatal("the key's id or token has a blank, or is not ASCII")));
        }
        Ok(Arc::new(AwsCredential {
            key_id,
            secret_key: answer.password,
            token: answer.session_token,
        }))
    }
}

/// The client panics at a header or a host that it cannot send.
fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_graphic())
}

pub(super) struct S3 {
    store: AmazonS3,
    provider: Option<Provider>,
    prefix: String,
}

/// A listing's errors have no kinds, so all are told by S3's own code.
fn explain(error: object_store::Error, provider: Option<&Provider>) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let text = causes.last().map(ToString::to_string).unwrap_or_default();
    let element = |name: &str| {
        let (_, rest) = text.split_once(&format!("<{name}>"))?;
        Some(rest.split_once('<')?.0)
    };
    let Some(code) = element("Code") else { return Error::transient(text) };
    let message = format!("{code}: {}", element("Message").unwrap_or_default());
    match code {
        "NoSuchBucket" | "InvalidBucketName" => {
            Error::fatal(message).with_hint("create the bucket")
        }
        "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken" | "InvalidTokenId" => {
            match provider.map(Provider::forget) {
                Some(()) => Error::transient(message).with_hint(Provider::REFUSED),
                None => Error::fatal(message).with_hint("check the keys"),
            }
        }
        "AccessDenied" => Error::fatal(message)
            .with_hint("allow s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject"),
        "PermanentRedirect" | "AuthorizationHeaderMalformed" => {
            Error::fatal(message).with_hint("set the property region to the bucket's")
        }
        _ => Error::transient(message),
    }
}

impl S3 {
    fn if_found<T>(&self, outcome: object_store::Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error @ object_store::Error::NotFound { .. })
                if !error.to_string().contains("NoSuchBucket") =>
            {
                Ok(None)
            }
            other => other.map(Some).map_err(|it| explain(it, self.provider.as_ref())),
        }
    }

    fn key(&self, path: &str) -> Result<Path> {
        Path::parse(format!("{}/{path}", self.prefix)).map_err(Error::fatal)
    }
}

#[async_trait]
impl Storage for S3 {
    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.store
            .put(&self.key(path)?, content.into())
            .await
            .map(drop)
            .map_err(|it| explain(it, self.provider.as_ref()))
    }

    async fn create(&self, path: &str, _draft: &str, content: Bytes) -> Result<bool> {
        match self.store.put_opts(&self.key(path)?, content.into(), PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            other => other.map(|_| true).map_err(|it| explain(it, self.provider.as_ref())),
        }
    }

    async fn publish(&self, from: &str, to: &str) -> Result<()> {
        if self.if_found(self.store.copy(&self.key(from)?, &self.key(to)?).await)?.is_some() {
            trace("copy", to);
        }
        self.delete(from).await
    }

    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let key = self.key(path)?;
        self.if_found(async { self.store.get(&key).await?.bytes().await }.await)
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let folder = self.key(folder)?;
        let names = self.store.list(Some(&folder)).try_filter_map(|object| {
            let name = object.location.as_ref().get(folder.as_ref().len() + 1..);
            std::future::ready(Ok(name.map(String::from)))
        });
        names.try_collect().await.map_err(|it| explain(it, self.provider.as_ref()))
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.if_found(self.store.delete(&self.key(path)?).await).map(drop)
    }
}
