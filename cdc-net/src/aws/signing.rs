use std::time::{Duration, SystemTime};

use aws_sigv4::{
    http_request::{
        PayloadChecksumKind, SignableBody, SignableRequest, SignatureLocation, SigningInstructions,
        SigningSettings, sign,
    },
    sign::v4::SigningParams,
};
use cdc_core::{CredentialProvider, Credentials, Error, Result, async_trait, credentials::Login};
use reqwest::{Request, Url, header::HeaderValue};

use crate::Provider;

/// The longest that RDS allows.
const TOKEN_LIFETIME: Duration = Duration::from_secs(900);

/// Signs requests to one of AWS's services.
#[derive(Clone, Debug)]
pub struct SigV4 {
    region: String,
    service: String,
    keys: Provider,
}

impl SigV4 {
    /// `keys` gives the access key's id as its user, and the secret key as its password.
    pub fn new(region: &str, service: &str, keys: impl CredentialProvider) -> Self {
        Self { region: region.into(), service: service.into(), keys: Provider::new(keys) }
    }

    /// Adds the headers. The body must be in memory.
    pub async fn sign(&self, request: &mut Request, at: SystemTime) -> Result<()> {
        let mut settings = SigningSettings::default();
        if self.service == "aoss" {
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        }
        let body = request.body().and_then(|body| body.as_bytes()).unwrap_or_default();
        let signed = (request.method().as_str(), request.url(), body);
        for header in self.signature(signed, settings, at).await?.into_parts().0 {
            let mut value = HeaderValue::try_from(header.value()).map_err(|_| {
                Error::fatal("an AWS key or region has a character that no header can")
            })?;
            value.set_sensitive(true);
            request.headers_mut().insert(header.name(), value);
        }
        Ok(())
    }

    async fn signature(
        &self,
        (method, url, body): (&str, &Url, &[u8]),
        settings: SigningSettings,
        at: SystemTime,
    ) -> Result<SigningInstructions> {
        let Credentials { user, password, session_token, .. } =
            self.keys.recent(Login::default()).await?;
        let id = user.ok_or_else(|| Error::fatal("the AWS keys have no id"))?;
        let keys =
            aws_credential_types::Credentials::new(id, password, session_token, None, "cdc").into();
        let params =
            SigningParams::builder().identity(&keys).region(&self.region).name(&self.service);
        let params = params.time(at).settings(settings).build().map_err(Error::fatal)?;
        let request = SignableRequest::new(
            method,
            url.as_str(),
            std::iter::empty(),
            SignableBody::Bytes(body),
        );
        Ok(sign(request.map_err(Error::fatal)?, &params.into())
            .map_err(Error::fatal)?
            .into_parts()
            .0)
    }
}

/// Makes a token for each login to RDS or Aurora with IAM authentication, which needs TLS.
#[derive(Clone, Debug)]
pub struct RdsIam(SigV4);

impl RdsIam {
    /// `keys` are as a rule [`AwsKeys`](super::AwsKeys).
    pub fn new(region: &str, keys: impl CredentialProvider) -> Self {
        Self(SigV4::new(region, "rds-db", keys))
    }

    async fn token(&self, Login { host, port, user }: Login<'_>, at: SystemTime) -> Result<String> {
        let mut url = Url::parse(&format!("https://{host}:{port}/")).map_err(Error::fatal)?;
        url.query_pairs_mut().extend_pairs([("Action", "connect"), ("DBUser", user)]);
        let mut settings = SigningSettings::default();
        settings.signature_location = SignatureLocation::QueryParams;
        settings.expires_in = Some(TOKEN_LIFETIME);
        let signature = self.0.signature(("GET", &url, &[]), settings, at).await?;
        url.query_pairs_mut().extend_pairs(signature.params());
        Ok(url.as_str().trim_start_matches("https://").into())
    }
}

#[async_trait]
impl CredentialProvider for RdsIam {
    async fn credentials(&self, login: Login<'_>) -> Result<Credentials> {
        self.token(login, SystemTime::now()).await.map(Credentials::password)
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use reqwest::Method;

    use super::*;

    fn keys(id: &'static str, secret: &'static str) -> impl CredentialProvider {
        move || async move { Ok(Credentials::new(id, secret)) }
    }

    /// The cases `get-vanilla`, `post-vanilla` and `get-vanilla-query-order-key-case` of AWS's test suite.
    #[tokio::test]
    async fn requests_get_the_published_signatures() {
        let keys = keys("AKIDEXAMPLE", "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY");
        let signer = SigV4::new("us-east-1", "service", keys);
        for (method, query, signature) in [
            (Method::GET, "", "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"),
            (Method::POST, "", "5da7c1a2acd57cee7505fc6676e4e544621c30862966e37dddb68e92efbe5d6b"),
            (
                Method::GET,
                "?Param2=value2&Param1=value1",
                "b97d918cfa904a5beff61c982a1b6f458b799221646efd99d3219ec94cdf2500",
            ),
        ] {
            let url = format!("https://example.amazonaws.com/{query}").parse().unwrap();
            let mut request = Request::new(method, url);
            signer
                .sign(&mut request, UNIX_EPOCH + Duration::from_secs(1_440_938_160))
                .await
                .unwrap();
            let expected = format!(
                "AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/20150830/us-east-1/service/aws4_request, \
                 SignedHeaders=host;x-amz-date, Signature={signature}"
            );
            assert_eq!(request.headers()["authorization"], expected);
        }
    }

    /// The case in the tests of botocore, AWS's own client.
    #[tokio::test]
    async fn a_token_gets_the_published_signature() {
        let login = Login {
            host: "prod-instance.us-east-1.rds.amazonaws.com",
            port: 3306,
            user: "someusername",
        };
        let at = UNIX_EPOCH + Duration::from_secs(1_478_540_373);
        let token = RdsIam::new("us-east-1", keys("akid", "skid")).token(login, at).await.unwrap();
        assert!(
            token.starts_with("prod-instance.us-east-1.rds.amazonaws.com:3306/?Action=connect&")
        );
        let signature = "d1138cdbc0ca63eec012ec0fc6c2267e03642168f5884a7795320d4c18374c61";
        assert!(token.contains(&format!("X-Amz-Signature={signature}")), "{token}");
    }
}
