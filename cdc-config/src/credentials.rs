//! The keys that say where a part's password comes from.

use std::{path::Path, sync::Arc};

use cdc_core::{
    CredentialProvider,
    credentials::{PasswordCommand, PasswordFile},
};
use cdc_sinks::ElasticsearchSink;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    error::{KeyError, KeyResult},
    folder::Folder,
    value::{LocalPath, Secret},
    variables,
};

pub(crate) type Provider = Arc<dyn CredentialProvider>;

/// Where the password comes from, in place of the URL.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct CredentialsConfig {
    /// A file that has the password. It is read at each login.
    pub password_file: Option<LocalPath>,
    /// A command that prints the password: a line for the shell, or a program and its arguments.
    pub password_command: Option<CommandLine>,
    /// For RDS and Aurora: log in with IAM tokens.
    pub rds_iam: Option<AwsConfig>,
}

/// A line for the shell, or a program and its arguments.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "toml::Value")]
#[schemars(with = "Vec<String>")]
pub struct CommandLine(Vec<Secret>);

/// A region of AWS. The keys come from the environment.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct AwsConfig {
    /// As in `eu-west-1`.
    pub region: String,
    /// Whether to ask EC2's metadata service if the environment has no keys.
    #[serde(default)]
    pub instance_role: bool,
}

impl TryFrom<toml::Value> for CommandLine {
    type Error = cdc_core::Error;

    /// The shell fills in a line's variables itself, so that it never runs what one holds.
    fn try_from(value: toml::Value) -> cdc_core::Result<Self> {
        let wrong =
            || cdc_core::Error::fatal("expected a command in quotes, or a list of its words");
        let words = match value {
            toml::Value::String(line) if !line.trim().is_empty() => {
                vec!["sh".into(), "-c".into(), line]
            }
            toml::Value::Array(words) if !words.is_empty() => {
                let word = |it: &toml::Value| variables::expand(it.as_str().ok_or_else(wrong)?);
                words.iter().map(word).collect::<Result<_, _>>()?
            }
            _ => return Err(wrong()),
        };
        Ok(Self(words.into_iter().map(Secret).collect()))
    }
}

impl CredentialsConfig {
    /// With the key that has chosen it.
    pub(crate) fn build(&self, folder: &Folder) -> KeyResult<Option<(&'static str, Provider)>> {
        let mut given = Vec::<(_, Provider)>::new();
        if let Some(path) = &self.password_file {
            given.push(("password_file", Arc::new(PasswordFile::new(folder.path(&path.0)))));
        }
        if let Some(line) = &self.password_command {
            given.push(("password_command", Arc::new(line.build(folder.as_path()))));
        }
        if let Some(aws) = &self.rds_iam {
            given.push(("rds_iam", aws.rds_iam().map_err(|it| it.under("rds_iam"))?));
        }
        match given.get(1) {
            Some((key, _)) => Err(KeyError::new(key, format!("`{}` is set too", given[0].0))
                .with_hint("keep one of them")),
            None => Ok(given.pop()),
        }
    }
}

impl CommandLine {
    fn build(&self, folder: &Path) -> PasswordCommand {
        let mut words = self.0.iter().map(|word| &word.0);
        let program = Path::new(words.next().map_or("", |it| it));
        // A bare name is looked up in the PATH.
        let program =
            if program.components().count() > 1 { folder.join(program) } else { program.into() };
        PasswordCommand::new(program, words).current_dir(folder)
    }
}

#[cfg(feature = "aws")]
impl AwsConfig {
    fn keys(&self) -> cdc_sinks::AwsKeys {
        cdc_sinks::AwsKeys::from_env().instance_role(self.instance_role)
    }

    fn rds_iam(&self) -> KeyResult<Provider> {
        Ok(Arc::new(cdc_mysql::RdsIam::new(&self.region, self.keys())))
    }

    pub(crate) fn sign(
        &self,
        sink: ElasticsearchSink,
        service: &str,
    ) -> KeyResult<ElasticsearchSink> {
        Ok(sink.sigv4(&self.region, service, self.keys()))
    }
}

#[cfg(not(feature = "aws"))]
impl AwsConfig {
    fn unbuilt<T>() -> KeyResult<T> {
        Err(cdc_core::Error::fatal("this build lacks the feature aws").into())
    }

    fn rds_iam(&self) -> KeyResult<Provider> {
        Self::unbuilt()
    }

    pub(crate) fn sign(&self, _: ElasticsearchSink, _: &str) -> KeyResult<ElasticsearchSink> {
        Self::unbuilt()
    }
}
