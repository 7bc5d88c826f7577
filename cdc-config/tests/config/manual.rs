use std::{fs, path::Path};

use cdc_config::{Config, Registry};
use toml::Table;

/// What an example leaves out is taken from this.
const REST: &str = "name = 'a'\nsource.url = 'mysql://cdc@h'\nsinks = [{ type = 'stdout' }]";

#[test]
fn every_whole_config_in_this_manual_and_the_released_one_makes_a_pipeline_and_fits_the_schema() {
    let fits = schema_of(&Registry::new());
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let (mut count, mut failures) = (0, Vec::new());
    for page in pages
        .chain(["README.md", "cdc-config/tests/config/released.md"].map(|it| root.join(it)))
        .filter(|page| page.is_file())
    {
        for block in fs::read_to_string(&page).unwrap().split("```toml\n").skip(1) {
            // The variables are not set here, so their names stand for their values.
            let example = block.split("```").next().unwrap().replace("${", "$${");
            let example = example.replace("$${API_KEY}", "a2V5");
            let mut table: Table = example.parse().unwrap();
            if !has_whole_sections(&table) {
                continue;
            }
            for (key, value) in REST.parse::<Table>().unwrap() {
                table.entry(key).or_insert(value);
            }
            count += 1;
            if !fits(&table) {
                failures.push(format!("{}: the schema refuses\n{example}", page.display()));
            }
            let config = table.try_into::<Config>().map_err(|error| error.to_string());
            if let Err(error) = config.and_then(|it| it.pipeline().map_err(|it| it.to_string())) {
                failures.push(format!("{}: {error}\n{example}", page.display()));
            }
        }
    }
    assert!(count > 30 && failures.is_empty(), "{count} examples: {}", failures.join("\n"));
}

#[test]
fn the_schema_refuses_what_the_reader_does() {
    let fits = schema_of(&Registry::new());
    for (key, wrong) in [
        ("nmae", "'a'"),
        ("source", "{ url = 'mysql://h', slot = 'a', ddl = true }"),
        ("source", "{ tables = '*' }"),
        ("source", "{ url = 'mysql://h', snapshot = 'often' }"),
        ("sinks", "[{ type = 'jsonl' }]"),
        ("sinks", "[{ type = 'stdout', include_schemas = true }]"),
        ("sinks", "[{ type = 'webhook' }]"),
        ("transforms", "[{ type = 'rule', label = 'a' }]"),
        ("offsets", "{ url = 'mysql://h' }"),
    ] {
        let mut table: Table = REST.parse().unwrap();
        assert!(fits(&table));
        table.extend(format!("{key} = {wrong}").parse::<Table>().unwrap());
        assert!(!fits(&table), "{wrong}");
        assert!(!table.try_into::<Config>().is_ok_and(|it| it.pipeline().is_ok()), "{wrong}");
    }
}

pub(crate) fn schema_of(registry: &Registry) -> impl Fn(&Table) -> bool + use<> {
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.add_resource("urn:cdc", registry.json_schema()).unwrap();
    let index = compiler.compile("urn:cdc", &mut schemas).unwrap();
    move |table| schemas.validate(&serde_json::to_value(table).unwrap(), index).is_ok()
}

/// Other examples continue a section from the text before them, or are of a `Cargo.toml`.
fn has_whole_sections(example: &Table) -> bool {
    example.iter().all(|(key, value)| match key.as_str() {
        "source" => value.get("url").is_some(),
        "sinks" => value.is_array(),
        other => !["url", "dependencies"].contains(&other),
    })
}
