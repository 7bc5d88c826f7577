//! The permissions of what the file sinks create.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use cdc_core::{Pipeline, Sink};
use cdc_sinks::JsonlSink;

use crate::jsonl::OneRow;

/// Each with its folders' mode. The usual umask would take bits from the last.
const MODES: [(u32, u32); 3] = [(0o600, 0o700), (0o640, 0o750), (0o666, 0o777)];

async fn write_a_row(sink: impl Sink) {
    let pipeline = Pipeline::builder("test").source(OneRow).sink(sink);
    pipeline.until_caught_up().spawn().join().await.unwrap();
}

fn mode_of(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

/// Checks everything under `path`, and returns the number of files.
fn check_modes(path: &Path, file_mode: u32, folder_mode: u32) -> usize {
    assert_eq!(mode_of(path), if path.is_dir() { folder_mode } else { file_mode }, "{path:?}");
    let Ok(entries) = fs::read_dir(path) else { return 1 };
    entries.map(|entry| check_modes(&entry.unwrap().path(), file_mode, folder_mode)).sum()
}

#[tokio::test]
async fn a_new_jsonl_file_and_its_folders_get_the_mode() {
    for (file_mode, folder_mode) in MODES {
        let root = tempfile::tempdir().unwrap();
        let sink = JsonlSink::new(root.path().join("a/b/changes.jsonl"));
        write_a_row(sink.file_mode(file_mode).unwrap()).await;
        assert_eq!(check_modes(&root.path().join("a"), file_mode, folder_mode), 1);
    }
}

#[tokio::test]
async fn what_exists_keeps_its_mode_and_by_default_the_umask_decides() {
    let root = tempfile::tempdir().unwrap();
    let (folder, file) = (root.path().join("folder"), root.path().join("file"));
    fs::create_dir(&folder).unwrap();
    fs::write(&file, "").unwrap();
    let path = root.path().join("a/changes.jsonl");
    write_a_row(JsonlSink::new(&path)).await;
    write_a_row(JsonlSink::new(&path).file_mode(0o606).unwrap()).await;
    assert_eq!(check_modes(&root.path().join("a"), mode_of(&file), mode_of(&folder)), 1);
}

#[test]
fn a_decimal_mode_or_one_that_locks_the_owner_out_is_refused() {
    for mode in [640, 0o440] {
        let error = JsonlSink::new("changes.jsonl").file_mode(mode).err().unwrap();
        assert!(error.to_string().contains("the file mode cannot be"), "{error}");
    }
}

#[cfg(feature = "files")]
#[tokio::test]
async fn every_file_and_folder_of_the_files_sink_gets_the_mode() {
    for (file_mode, folder_mode) in MODES {
        let root = tempfile::tempdir().unwrap();
        let sink = cdc_sinks::FilesSink::new(root.path().join("a/b").to_str().unwrap()).unwrap();
        write_a_row(sink.file_mode(file_mode).unwrap()).await;
        assert_eq!(check_modes(&root.path().join("a/b/db/t"), file_mode, folder_mode), 1);
        assert!(check_modes(&root.path().join("a"), file_mode, folder_mode) > 1);
    }
}

#[cfg(feature = "s3")]
#[test]
fn s3_refuses_a_mode() {
    let sink = cdc_sinks::FilesSink::new("s3://bucket/folder").unwrap();
    let error = sink.file_mode(0o600).err().unwrap();
    assert!(error.to_string().contains("S3 have no file mode"), "{error}");
}
