use std::{fs, process::Command, sync::OnceLock, time::Duration};

use crate::{
    Process, Scratch, eventually, install,
    server::{await_port, unused_port},
    tls_front::http_client,
};

/// A MinIO on loopback, with one bucket.
pub struct MinIo {
    endpoint: String,
    _process: Process,
    _scratch: Scratch,
}

impl MinIo {
    /// The bucket's name.
    pub const BUCKET: &str = "lake";
    /// The access key, and its secret.
    pub const KEYS: (&str, &str) = ("testkey", "test/secret+1");

    /// One for every test.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceLock<MinIo> = OnceLock::new();
        let server = SHARED.get_or_init(Self::start);
        let health = format!("{}/minio/health/cluster", server.endpoint);
        eventually("MinIO is ready", async || {
            let answer = http_client().get(&health).timeout(Duration::from_secs(5)).send().await;
            answer.is_ok_and(|it| it.status().is_success())
        })
        .await;
        server
    }

    fn start() -> Self {
        let program = install::conda_packages("minio", &["minio-server"]).join("minio");
        let (scratch, port) = (Scratch::new(), unused_port());
        fs::create_dir_all(scratch.join("data").join(Self::BUCKET)).unwrap();
        let mut command = Command::new(program);
        command
            .env("HOME", scratch.path())
            .envs([("MINIO_ROOT_USER", Self::KEYS.0), ("MINIO_ROOT_PASSWORD", Self::KEYS.1)])
            .envs(["UPDATE", "CALLHOME_ENABLE", "BROWSER"].map(|it| (format!("MINIO_{it}"), "off")))
            .args(["server", "--quiet", "--address", &format!("127.0.0.1:{port}")])
            .arg(scratch.join("data"));
        let mut process =
            Process::spawn(command.stdout(scratch.log("log")).stderr(scratch.log("log")));
        await_port(port, &mut process, &scratch);
        Self { endpoint: format!("http://127.0.0.1:{port}"), _process: process, _scratch: scratch }
    }

    /// As in `http://127.0.0.1:9000`.
    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// That of a folder in the bucket, with the endpoint and the keys as parameters.
    pub fn url(&self, folder: &str) -> String {
        let (bucket, endpoint, (key, secret)) = (Self::BUCKET, &self.endpoint, Self::KEYS);
        format!(
            "s3://{bucket}/{folder}?endpoint={endpoint}&access_key_id={key}&secret_access_key={secret}"
        )
    }
}
