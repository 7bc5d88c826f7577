use std::time::Duration;

use cdc_core::{CredentialProvider, Credentials, Error, Result, async_trait, credentials::Login};
use object_store::{
    ClientOptions,
    aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredentialProvider},
    client::{HttpClient, HttpConnector},
};
use tokio::sync::OnceCell;

use crate::{Tls, Verify};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// This process's AWS keys: those in `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, or those of its web
/// identity or its container's role, which are renewed as they expire.
#[derive(Debug, Default)]
#[must_use]
pub struct AwsKeys {
    uses_instance_role: bool,
    chain: OnceCell<AwsCredentialProvider>,
}

impl AwsKeys {
    /// The environment is read when they are first needed.
    pub fn from_env() -> Self {
        Self::default()
    }

    /// Sets whether to ask EC2's metadata service if there are no others. By default it is not.
    pub fn instance_role(self, uses_instance_role: bool) -> Self {
        Self { uses_instance_role, ..self }
    }

    async fn find(&self) -> Result<AwsCredentialProvider> {
        // Only S3's client has the chain.
        let builder = AmazonS3Builder::from_env().with_bucket_name("none");
        if !self.uses_instance_role && !has_keys(&builder) {
            return Err(Error::fatal("there are no AWS keys").with_hint(
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or on EC2 instance_role = true",
            ));
        }
        let tls = Tls { verify: Verify::Host, authorities: None, identity: None };
        let store = with_client(builder, &tls).await?.build().map_err(Error::fatal)?;
        Ok(store.credentials().clone())
    }
}

#[async_trait]
impl CredentialProvider for AwsKeys {
    async fn credentials(&self, _: Login<'_>) -> Result<Credentials> {
        let chain = self.chain.get_or_try_init(|| self.find()).await?;
        let found = chain.get_credential().await.map_err(Error::transient)?;
        let mut keys = Credentials::new(&found.key_id, &found.secret_key);
        keys.session_token.clone_from(&found.token);
        Ok(keys)
    }
}

/// Whether it has keys without asking EC2's metadata service.
pub fn has_keys(builder: &AmazonS3Builder) -> bool {
    let sources = [
        Key::AccessKeyId,
        Key::ContainerCredentialsRelativeUri,
        Key::ContainerAuthorizationTokenFile,
        Key::WebIdentityTokenFile,
    ];
    sources.iter().any(|key| builder.get_config_value(key).is_some())
}

/// Its own client would need a process-wide TLS provider.
pub async fn with_client(builder: AmazonS3Builder, tls: &Tls) -> Result<AmazonS3Builder> {
    let client = reqwest::Client::builder()
        .tls_backend_preconfigured(tls.config().await?)
        .no_proxy()
        .connect_timeout(CONNECT_TIMEOUT)
        .build();
    Ok(builder.with_http_connector(Connector(client.map_err(Error::fatal)?)))
}

#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}
