use std::{fs, path::Path};

use cdc_config::Config;
use toml::Table;

/// What an example leaves out is taken from this.
const REST: &str = "name = 'a'\nsource.url = 'mysql://cdc@h'\nsinks = [{ type = 'stdout' }]";

#[test]
fn every_whole_config_in_the_manual_makes_a_pipeline() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let (mut count, mut failures) = (0, Vec::new());
    for page in pages.chain([root.join("README.md")]).filter(|page| page.is_file()) {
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
            let config = table.try_into::<Config>().map_err(|error| error.to_string());
            if let Err(error) = config.and_then(|it| it.pipeline().map_err(|it| it.to_string())) {
                failures.push(format!("{}: {error}\n{example}", page.display()));
            }
        }
    }
    assert!(count > 10 && failures.is_empty(), "{count} examples: {}", failures.join("\n"));
}

/// Other examples continue a section from the text before them, or are of a `Cargo.toml`.
fn has_whole_sections(example: &Table) -> bool {
    example.iter().all(|(key, value)| match key.as_str() {
        "source" => value.get("url").is_some(),
        "sinks" => value.is_array(),
        other => !["url", "dependencies"].contains(&other),
    })
}
