use std::{fs, path::Path, process::Command, time::Duration};

use cdc_core::{offsets::LeaseDeadline, *};

use crate::fakes::{World, position_of};

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), wait).await.expect("gave up waiting");
}

fn with_files(world: &World, root: &Path) -> PipelineBuilder {
    world.pipeline().offsets(FileOffsetStore::new(root))
}

async fn peek(root: &Path) -> Result<Option<Checkpoint>> {
    FileOffsetStore::new(root).peek(&StoreContext::new("test")).await
}

fn schema_files(root: &Path) -> Vec<fs::DirEntry> {
    let entries = fs::read_dir(root.join("test")).unwrap().map(Result::unwrap);
    entries.filter(|entry| entry.file_name().to_str().unwrap().starts_with("schemas")).collect()
}

#[tokio::test]
async fn a_kill_during_a_save_leaves_a_checkpoint_with_its_own_schemas() {
    const CHILD_FOLDER: &str = "CDC_TEST_SAVE_INTO";
    if let Some(root) = std::env::var_os(CHILD_FOLDER) {
        // Every one of these is a barrier with new schemas, so the child does little but save.
        let world = World::default();
        (0..50_000).for_each(|_| world.alter());
        return with_files(&world, root.as_ref())
            .sink(world.sink("a"))
            .until_caught_up()
            .spawn()
            .join()
            .await
            .unwrap();
    }

    let (root, mut random, mut reached) =
        (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..40 {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child
            .arg("a_kill_during_a_save")
            .env(CHILD_FOLDER, root.path())
            .stdout(std::process::Stdio::null());
        let mut child = child.spawn().unwrap();
        until(async || {
            peek(root.path()).await.unwrap().is_some_and(|saved| position_of(&saved) > reached)
        })
        .await;
        std::thread::sleep(Duration::from_micros(random.u64(..3000)));
        child.kill().unwrap();
        assert!(!child.wait().unwrap().success());

        let saved = peek(root.path()).await.unwrap().unwrap();
        assert_eq!(saved.schemas(), saved.summary());
        reached = position_of(&saved);
    }
}

#[tokio::test]
async fn schemas_are_written_only_when_they_change() {
    use std::os::unix::fs::MetadataExt;
    let (world, root) = (World::default(), tempfile::tempdir().unwrap());
    let mut files = Vec::new();
    for alters in [false, false, true] {
        if alters {
            world.alter()
        } else {
            world.commit(1)
        }
        with_files(&world, root.path())
            .sink(world.sink("a"))
            .until_caught_up()
            .spawn()
            .join()
            .await
            .unwrap();
        let [file] = &schema_files(root.path())[..] else { panic!("old schemas were left behind") };
        let metadata = file.metadata().unwrap();
        files.push((file.file_name(), metadata.ino(), metadata.modified().unwrap()));
    }
    assert_eq!(files[0], files[1]);
    assert_ne!(files[1].0, files[2].0);
}

#[tokio::test]
async fn of_two_overlapping_instances_one_waits_and_then_outranks_the_other() {
    let root = tempfile::tempdir().unwrap();
    for use_files in [true, false] {
        let world = World::default();
        let builder = || if use_files { with_files(&world, root.path()) } else { world.pipeline() };
        let (old_sink, new_sink) = (
            world.sink("old").with_policy(Opened::default().flush_after_rows(1)),
            world.sink("new"),
        );
        let old = builder().sink(old_sink.clone()).spawn();
        old.ready().await.unwrap();
        let new = builder().sink(new_sink.clone()).until_caught_up().spawn();
        world.commit(2);
        until(async || old.status().checkpoint().map(position_of) == Some(1)).await;
        assert_eq!((new.status().state(), world.journal(&["new"]).len()), (State::Standby, 0));

        world.stall("source connect");
        old.shutdown().await.unwrap();
        world.commit(1);
        world.release();
        new.join().await.unwrap();
        assert_eq!((old_sink.rows(), new_sink.rows()), (vec![0, 1], vec![2]));
        assert!(new_sink.received()[0].version > old_sink.received()[1].version);
    }
}

#[tokio::test]
async fn an_instance_that_was_taken_over_cannot_save_and_stands_by() {
    let (world, root) = (World::default(), tempfile::tempdir().unwrap());
    let old = with_files(&world, root.path())
        .sink(world.sink("a").with_policy(Opened::default().flush_after_rows(1)))
        .spawn();
    old.ready().await.unwrap();
    fs::remove_file(root.path().join("test/lock")).unwrap();
    let _new_owner =
        FileOffsetStore::new(root.path()).acquire(&StoreContext::new("test")).await.unwrap();

    world.commit(1);
    until(async || old.status().state() == State::Standby).await;
    assert!(old.status().last_error().unwrap().to_string().contains("taken over"));
    assert_eq!(position_of(&peek(root.path()).await.unwrap().unwrap()), 0);
}

/// Format 1, as it is on disk. Its versions are far ahead of the clock.
const STATE: &str = r#"{"format":1,"summary":"1","cursor":"1","schemas_id":"5feceb66ffc86f38d952786c6d696c79","versions_end":9000000000000000000}"#;

fn stored(state: &str, schemas: Option<&str>) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("test")).unwrap();
    fs::write(root.path().join("test/checkpoint.json"), state).unwrap();
    schemas.inspect(|text| {
        fs::write(root.path().join("test/schemas-5feceb66ffc86f38d952786c6d696c79.json"), text)
            .unwrap()
    });
    root
}

#[tokio::test]
async fn a_stored_checkpoint_opens_and_its_versions_outrank_the_clock() {
    let (world, root) = (World::default(), stored(STATE, Some("0")));
    (0..2).for_each(|_| world.commit(1));
    let sink = world.sink("a");
    with_files(&world, root.path())
        .sink(sink.clone())
        .until_caught_up()
        .spawn()
        .join()
        .await
        .unwrap();
    assert_eq!(sink.rows(), [1]);
    assert!(sink.received()[0].version >= 9_000_000_000_000_000_000);
}

#[tokio::test]
async fn a_damaged_or_newer_checkpoint_is_an_error_and_is_left_alone() {
    let newer = STATE.replace("\"format\":1", "\"format\":3");
    let cases = [
        ("", Some("0"), "damaged"),
        (&STATE[..40], Some("0"), "damaged"),
        (STATE, Some("1"), "damaged"),
        (STATE, None, "missing"),
        (&newer, Some("0"), "format 3"),
    ];
    for (state, schemas, expected) in cases {
        let (world, root) = (World::default(), stored(state, schemas));
        let error =
            with_files(&world, root.path()).sink(world.sink("a")).spawn().join().await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(fs::read_to_string(root.path().join("test/checkpoint.json")).unwrap(), state);
    }
}

#[tokio::test]
async fn a_pipeline_name_is_never_a_path() {
    let root = tempfile::tempdir().unwrap();
    let store = FileOffsetStore::new(root.path().join("state"));
    for name in ["..", "../escape", "/a/b", "%2E%2E"] {
        store.acquire(&StoreContext::new(name)).await.unwrap();
    }
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
    assert_eq!(fs::read_dir(root.path().join("state")).unwrap().count(), 4);
}

#[tokio::test]
async fn a_checkpoint_that_vanishes_during_a_run_is_not_taken_for_a_first_run() {
    let (world, root) = (World::default(), tempfile::tempdir().unwrap());
    let pipeline = with_files(&world, root.path()).sink(world.sink("a")).spawn();
    pipeline.ready().await.unwrap();
    fs::remove_dir_all(root.path().join("test")).unwrap();
    world.commit(0);
    until(async || pipeline.status().state() == State::Failed).await;
    assert!(pipeline.join().await.unwrap_err().to_string().contains("has vanished"));
}

#[tokio::test(start_paused = true)]
async fn a_position_that_moves_with_no_event_is_saved_less_often() {
    let world = World::default();
    let sink = world.sink("a").with_policy(Opened::default().flush_after(Duration::ZERO));
    let pipeline = world.pipeline().sink(sink).spawn();
    pipeline.ready().await.unwrap();
    for (rows, saves) in [(1, 35..=41), (0, 4..=6)] {
        let mut saved = std::collections::BTreeSet::new();
        for _ in 0..100 {
            world.commit(rows);
            tokio::time::sleep(Duration::from_millis(100)).await;
            saved.insert(pipeline.status().checkpoint().map(position_of));
        }
        assert!(saves.contains(&saved.len()), "{saved:?}");
    }
}

/// The world's store, whose first lease has a deadline.
struct Leasing(World, std::sync::Mutex<Option<LeaseDeadline>>);
struct Leased(Box<dyn Lease>, Option<LeaseDeadline>);

#[async_trait]
impl OffsetStore for Leasing {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        let deadline = self.1.lock().unwrap().take();
        Ok(Box::new(Leased(self.0.acquire(cx).await?, deadline)))
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        self.0.peek(cx).await
    }
}

#[async_trait]
impl Lease for Leased {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        self.0.load().await
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.0.save(checkpoint).await
    }

    async fn clear(&mut self) -> Result<()> {
        self.0.clear().await
    }

    fn deadline(&self) -> Option<LeaseDeadline> {
        self.1.clone()
    }
}

#[tokio::test(start_paused = true)]
async fn a_sink_gets_nothing_while_the_lease_is_in_doubt_and_an_idle_owner_learns_of_its_end() {
    let soon = || tokio::time::Instant::now().into_std() + Duration::from_secs(1);
    let pause = || tokio::time::sleep(Duration::from_secs(5));
    let (world, deadline) = (World::default(), LeaseDeadline::until(soon()));
    let sink = world.sink("a").with_policy(Opened::default().flush_after(Duration::ZERO));
    let store = Leasing(world.clone(), Some(deadline.clone()).into());
    let pipeline = world.pipeline().offsets(store).sink(sink.clone()).spawn();
    pause().await;
    world.commit(1);
    pause().await;
    assert_eq!(sink.rows(), [0; 0]);
    deadline.extend(soon());
    pause().await;
    assert_eq!((sink.rows(), pipeline.status().retries()), (vec![0], 0));

    deadline.end();
    pause().await;
    let status = pipeline.status();
    assert!(status.retries() == 1 && status.last_error().unwrap().to_string().contains("lease"));
}

#[tokio::test]
async fn only_their_owner_can_read_the_files() {
    use std::os::unix::fs::PermissionsExt;
    let (world, root) = (World::default(), tempfile::tempdir().unwrap());
    let state = root.path().join("state");
    with_files(&world, &state)
        .sink(world.sink("a"))
        .until_caught_up()
        .spawn()
        .join()
        .await
        .unwrap();
    FileOffsetStore::new(&state).add_request(&StoreContext::new("test"), "a key").await.unwrap();
    let mut paths: Vec<_> =
        state.join("test").read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    assert_eq!(paths.len(), 5);
    paths.extend([state.join("test"), state]);
    for path in paths {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}
