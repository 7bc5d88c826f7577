//! Reads a sink's folder as another program would.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use cdc_testkit::{Hdfs, MinIo, http_client};
use futures::TryStreamExt;
use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt,
    aws::{AmazonS3, AmazonS3Builder},
    client::{HttpClient, HttpConnector},
};
use parquet::{
    file::reader::{FileReader, SerializedFileReader},
    record::Field,
};

/// Each value as text, with no NULLs.
pub(super) type Record = BTreeMap<String, String>;

pub(super) enum Store {
    Local(PathBuf),
    S3 { url: String, prefix: String, client: AmazonS3 },
    Hdfs { url: String, path: String, client: hdfs_native::Client },
}

#[derive(Debug)]
struct Plain;

impl HttpConnector for Plain {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(http_client()))
    }
}

fn walk(path: &Path) -> Vec<String> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| walk(&entry.unwrap().path())).collect(),
        Err(_) => path.is_file().then(|| path.display().to_string()).into_iter().collect(),
    }
}

impl Store {
    pub(super) async fn s3(name: &str) -> Self {
        let (server, prefix) = (MinIo::shared().await, format!("a b/{name}"));
        let client = AmazonS3Builder::new()
            .with_endpoint(server.endpoint())
            .with_bucket_name(MinIo::BUCKET)
            .with_access_key_id(MinIo::KEYS.0)
            .with_secret_access_key(MinIo::KEYS.1)
            .with_http_connector(Plain);
        Self::S3 { url: server.url(&prefix), prefix, client: client.build().unwrap() }
    }

    pub(super) fn hdfs(name: &str) -> Self {
        let (server, path) =
            (Hdfs::shared().url(), format!("/cdc-{}/a b/{name}", fastrand::u32(..)));
        let client = hdfs_native::ClientBuilder::new().with_url(server).build().unwrap();
        Self::Hdfs { url: format!("{server}{path}"), path, client }
    }

    pub(super) fn url(&self) -> String {
        match self {
            Self::Local(path) => format!("file://{}", path.display()),
            Self::S3 { url, .. } | Self::Hdfs { url, .. } => url.clone(),
        }
    }

    /// Those of the files whose paths start so, in order.
    pub(super) async fn paths(&self, start: &str) -> Vec<String> {
        let (root, full) = match self {
            Self::Local(path) => (path.display().to_string(), walk(path)),
            Self::S3 { prefix, client, .. } => {
                let objects = client.list(Some(&(**prefix).into())).map_ok(|it| it.location.into());
                (prefix.clone(), objects.try_collect().await.unwrap())
            }
            Self::Hdfs { path, client, .. } => {
                let all = client.list_status(path, true).await.unwrap().into_iter();
                (path.clone(), all.filter(|it| !it.isdir).map(|it| it.path).collect())
            }
        };
        let mut paths: Vec<String> = full.iter().map(|it| it[root.len() + 1..].into()).collect();
        paths.retain(|path| path.starts_with(start));
        paths.sort();
        paths
    }

    pub(super) async fn read(&self, file: &str) -> Bytes {
        match self {
            Self::Local(path) => fs::read(path.join(file)).unwrap().into(),
            Self::S3 { prefix, client, .. } => {
                let object = client.get(&format!("{prefix}/{file}").into()).await;
                object.unwrap().bytes().await.unwrap()
            }
            Self::Hdfs { path, client, .. } => {
                let file = client.read(&format!("{path}/{file}")).await.unwrap();
                file.read_range(0, file.file_length()).await.unwrap()
            }
        }
    }

    /// It fails unless the file is whole Parquet.
    pub(super) async fn records_of(&self, file: &str) -> Vec<Record> {
        let reader = SerializedFileReader::new(self.read(file).await).unwrap();
        let cell = |(name, value)| match value {
            Field::Null => None,
            Field::Str(text) => Some((name, text)),
            Field::TimestampMicros(micros) => Some((name, micros.to_string())),
            other => Some((name, other.to_string())),
        };
        let rows = reader.get_row_iter(None).unwrap();
        rows.map(|row| row.unwrap().into_columns().into_iter().filter_map(cell).collect()).collect()
    }

    /// Those of the files whose paths start so, by version.
    pub(super) async fn records(&self, start: &str) -> Vec<Record> {
        let mut records = Vec::new();
        for path in self.paths(start).await {
            records.extend(self.records_of(&path).await);
        }
        records.sort_by_key(|record| record["_cdc_version"].parse::<u64>().unwrap());
        records
    }

    /// Some columns of each record, with spaces between them and `-` for NULL.
    pub(super) async fn lines(&self, start: &str, columns: &str) -> Vec<String> {
        let line = |record: &Record| {
            let values = columns.split(' ').map(|name| record.get(name).map_or("-", |it| &**it));
            values.collect::<Vec<_>>().join(" ")
        };
        self.records(start).await.iter().map(line).collect()
    }
}
