use std::collections::BTreeMap;

use bytes::Bytes;
use cdc_core::{Error, Result, async_trait};
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};

use super::{Storage, trace};
use crate::file_mode::FileMode;

const DEFAULT_FILE_MODE: u32 = 0o644;
const DEFAULT_FOLDER_MODE: u32 = 0o755;

#[derive(Clone)]
pub(super) struct Settings {
    /// A NameNode with its port, a name service, or nothing for `fs.defaultFS`.
    server: String,
    user: Option<String>,
    /// Empty, or with a slash before each part.
    path: String,
    properties: BTreeMap<String, String>,
}

impl Settings {
    pub(super) fn new(authority: &str, path: &[&str]) -> Result<Self> {
        let (user, server) = match authority.rsplit_once('@') {
            Some((user, server)) => (Some(user.to_string()), server),
            None => (None, authority),
        };
        if user.iter().any(|user| user.contains(':')) {
            return Err(Error::fatal("an HDFS URL has a user, and no password"));
        }
        let path = path.iter().map(|part| format!("/{part}")).collect();
        Ok(Self { server: server.into(), user, path, properties: BTreeMap::new() })
    }

    pub(super) fn set(&mut self, name: &str, value: &str) -> Result<()> {
        match name {
            "user" => self.user = Some(value.into()),
            _ if name.contains('.') => drop(self.properties.insert(name.into(), value.into())),
            _ => {
                return Err(Error::fatal(format!("HDFS has no property {name:.100}"))
                    .with_hint("they are user, and Hadoop's own, such as dfs.nameservices"));
            }
        }
        Ok(())
    }

    pub(super) fn location(&self) -> String {
        format!("hdfs://{}{}/", self.server, self.path)
    }

    pub(super) fn connect(&self, mode: FileMode) -> Result<Hdfs> {
        let builder = ClientBuilder::new()
            .with_url(format!("hdfs://{}", self.server))
            .with_config(&self.properties);
        let client = self.user.iter().fold(builder, ClientBuilder::with_user).build();
        let client = client.map_err(|cause| {
            Error::fatal(cause).context(self.location()).with_hint(
                "give the NameNode's port, as in hdfs://host:8020/folder, or set HADOOP_CONF_DIR",
            )
        })?;
        Ok(Hdfs { client, root: self.path.clone(), mode })
    }
}

pub(super) struct Hdfs {
    client: Client,
    root: String,
    mode: FileMode,
}

fn explain(error: HdfsError) -> Error {
    let (HdfsError::RPCError(class, trace) | HdfsError::FatalRPCError(class, trace)) = &error
    else {
        return Error::transient(error);
    };
    let class = class.rsplit('.').next().unwrap_or_default();
    let message = format!("{class}: {}", trace.lines().next().unwrap_or_default());
    match class {
        "AccessControlException" => {
            Error::fatal(message).with_hint("name the user, as in hdfs://user@host:8020/folder")
        }
        "ParentNotDirectoryException" | "InvalidPathException" => Error::fatal(message),
        _ => Error::transient(message),
    }
}

fn if_found<T>(outcome: hdfs_native::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(HdfsError::FileNotFound(_)) => Ok(None),
        Err(HdfsError::RPCError(class, _)) if class.ends_with("FileNotFoundException") => Ok(None),
        other => other.map(Some).map_err(explain),
    }
}

impl Hdfs {
    fn full(&self, path: &str) -> String {
        format!("{}/{path}", self.root)
    }

    async fn create_folder_for(&self, full_path: &str) -> hdfs_native::Result<()> {
        let (folder, _) = full_path.rsplit_once('/').unwrap_or_default();
        let mode = self.mode.for_folders().unwrap_or(DEFAULT_FOLDER_MODE);
        // One call for each level, since a parent that is created on the way does not get the mode.
        if self.mode.for_folders().is_some() {
            for (end, _) in folder.match_indices('/').skip(1) {
                self.client.mkdirs(&folder[..end], mode, true).await?;
            }
        }
        self.client.mkdirs(folder, mode, true).await
    }

    async fn rename(&self, from: &str, to: &str, replaces: bool) -> hdfs_native::Result<()> {
        let to = self.full(to);
        self.create_folder_for(&to).await?;
        self.client.rename(&self.full(from), &to, replaces).await
    }
}

#[async_trait]
impl Storage for Hdfs {
    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        if self.mode.for_folders().is_some() {
            self.create_folder_for(&self.full(path)).await.map_err(explain)?;
        }
        let mode = self.mode.for_files().unwrap_or(DEFAULT_FILE_MODE);
        let options = WriteOptions::default().overwrite(true).permission(mode);
        let mut file = self.client.create(&self.full(path), options).await.map_err(explain)?;
        file.write_bytes(content).await.map_err(explain)?;
        match file.hsync().await {
            // Such a file cannot be synced, and counts on its parity alone.
            Err(HdfsError::OperationFailed(reason)) if reason.contains("erasure-coded") => {}
            other => other.map_err(explain)?,
        }
        trace("unclosed", path);
        file.close().await.map_err(explain)
    }

    async fn create(&self, path: &str, draft: &str, content: Bytes) -> Result<bool> {
        self.put(draft, content).await?;
        trace("draft", draft);
        match self.rename(draft, path, false).await {
            Err(HdfsError::AlreadyExists(_)) => self.delete(draft).await.map(|()| false),
            other => other.map(|()| true).map_err(explain),
        }
    }

    async fn publish(&self, from: &str, to: &str) -> Result<()> {
        let Err(error) = self.rename(from, to, true).await else { return Ok(()) };
        let staged = if_found(self.client.get_file_info(&self.full(from)).await)?;
        staged.map_or(Ok(()), |_| Err(explain(error)))
    }

    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let content = async {
            let file = self.client.read(&self.full(path)).await?;
            file.read_range(0, file.file_length()).await
        };
        if_found(content.await)
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        // A recursive listing would not say which of its folders has vanished.
        let (top, mut found) = (self.full(folder), Vec::new());
        let mut folders = vec![top.clone()];
        while let Some(folder) = folders.pop() {
            for entry in
                if_found(self.client.list_status(&folder, false).await)?.unwrap_or_default()
            {
                match entry.isdir {
                    true => folders.push(entry.path),
                    false => found.extend(entry.path.get(top.len() + 1..).map(String::from)),
                }
            }
        }
        Ok(found)
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.client.delete(&self.full(path), false).await.map(drop).map_err(explain)
    }
}
