//! The crate's imports run one way.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use regex::Regex;

/// A module may import only from those before it.
const LAYERS: [&str; 21] = [
    "opaque",
    "error",
    "credentials",
    "blocking",
    "queue",
    "retry",
    "warnings",
    "model",
    "checkpoint",
    "check",
    "offsets",
    "source",
    "repair",
    "requests",
    "holds",
    "sink",
    "view",
    "transform",
    "snapshot",
    "runtime",
    "verify",
];

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// By each file's module path: the files that define what it imports.
fn imports() -> BTreeMap<String, BTreeSet<String>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let item = Regex::new(r"(?m)^(?:pub\S* )?(?:async )?(?:struct|enum|trait|type|const|fn) (\w+)")
        .unwrap();
    let (import, word) = (
        Regex::new(r"(?m)^use (?:crate|super|self)::[^;]*").unwrap(),
        Regex::new(r"(\w+)(?:[,}]|$)").unwrap(),
    );
    let module = |path: &Path| {
        let path = path.strip_prefix(&root).unwrap().to_str().unwrap();
        path.trim_end_matches(".rs").trim_end_matches("/mod").to_string()
    };
    let texts: BTreeMap<_, _> =
        files(&root).iter().map(|path| (module(path), fs::read_to_string(path).unwrap())).collect();
    let mut definitions = BTreeMap::<_, Vec<_>>::new();
    for (module, text) in &texts {
        // A file's private items can be imported only by the files below it.
        for found in item.captures_iter(text) {
            definitions
                .entry(found[1].to_string())
                .or_default()
                .push((module, found[0].starts_with("pub")));
        }
    }
    let imports_of = |(module, text): (&String, &String)| {
        let names = import.find_iter(text).flat_map(|it| word.captures_iter(it.as_str()));
        let origins = names.filter_map(|name| definitions.get(&name[1])).flatten();
        let origins = origins.filter(|(origin, is_public)| {
            *origin != module && (*is_public || module.starts_with(&format!("{origin}/")))
        });
        (module.clone(), origins.map(|(origin, _)| origin.to_string()).collect())
    };
    texts.iter().filter(|(module, _)| *module != "lib").map(imports_of).collect()
}

#[test]
fn no_module_imports_from_a_later_layer() {
    let layer = |module: &str| {
        LAYERS.iter().position(|it| module.split('/').next() == Some(it)).expect(module)
    };
    let imports = imports();
    assert!(imports["runtime/worker"].contains("sink/driver"));
    for (module, origins) in &imports {
        let later: Vec<_> = origins.iter().filter(|origin| layer(origin) > layer(module)).collect();
        assert!(later.is_empty(), "{module} imports from {later:?}");
    }
}

#[test]
fn no_files_import_from_each_other() {
    let mut left = imports();
    while let Some(leaf) =
        left.keys().find(|it| left[*it].iter().all(|origin| !left.contains_key(origin)))
    {
        left.remove(&leaf.clone());
    }
    while let Some(root) =
        left.keys().find(|it| left.values().all(|origins| !origins.contains(*it)))
    {
        left.remove(&root.clone());
    }
    assert!(left.is_empty(), "these import in a cycle: {:?}", left.keys());
}
