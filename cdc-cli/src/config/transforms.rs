//! The `[[transforms]]` sections.

use cdc_core::{Error, Op, Result, Transform};
use cdc_transforms::{Columns, Mask, RenameTables, Rows, Rule};

use super::{
    document::{Entry, Section},
    source::some_patterns,
};

/// Each type, with the keys that it adds.
const TYPES: [(&str, &[&str]); 10] = [
    ("keep_columns", &["columns", "drop_key"]),
    ("drop_columns", &["columns", "drop_key"]),
    ("mask_columns", &["columns", "drop_key", "mask", "text", "secret"]),
    ("rename_columns", &["names"]),
    ("camel_case", &[]),
    ("rename_tables", &["to"]),
    ("filter_rows", &["where"]),
    ("skip_operations", &["operations"]),
    ("skip_unchanged", &[]),
    ("rule", &["label", "when"]),
];

pub(super) fn read(root: &Section<'_>) -> Result<Vec<Box<dyn Transform>>> {
    let mut transforms = Vec::new();
    for section in root.list("transforms")? {
        add(&section, &mut transforms)?;
    }
    Ok(transforms)
}

fn add(section: &Section<'_>, transforms: &mut Vec<Box<dyn Transform>>) -> Result<()> {
    let kind = section.required("type")?.choice(&TYPES.map(|(name, _)| name))?;
    let keys = TYPES.iter().filter(|(name, _)| *name == kind).flat_map(|(_, keys)| *keys);
    section.allow(&["type", "tables"].iter().chain(keys).copied().collect::<Vec<_>>())?;
    let tables =
        section.get("tables").map_or(Ok(vec!["*".into()]), |entry| some_patterns(&entry))?;
    transforms.push(match kind {
        "rename_tables" => {
            Box::new(section.required("to")?.parsed(RenameTables::to)?.tables(tables))
        }
        "filter_rows" => {
            Box::new(section.required("where")?.parsed(Rows::matching)?.tables(tables))
        }
        "skip_operations" => Box::new(skipping(&section.required("operations")?)?.tables(tables)),
        "skip_unchanged" => Box::new(Rows::skip_unchanged().tables(tables)),
        "rule" => {
            let label = section.required("label")?.text()?;
            Box::new(
                section.required("when")?.parsed(|when| Rule::when(label, when))?.tables(tables),
            )
        }
        _ => Box::new(columns(kind, section)?.tables(tables)),
    });
    Ok(())
}

fn skipping(entry: &Entry<'_>) -> Result<Rows> {
    let (mut operations, mut has_truncates) = (Vec::new(), false);
    for item in entry.items() {
        match item.choice(&["read", "insert", "update", "delete", "truncate"])? {
            "read" => operations.push(Op::Read),
            "insert" => operations.push(Op::Insert),
            "update" => operations.push(Op::Update),
            "delete" => operations.push(Op::Delete),
            _ => has_truncates = true,
        }
    }
    let rows = Rows::skip(operations);
    Ok(if has_truncates { rows.and_truncates() } else { rows })
}

fn columns(kind: &str, section: &Section<'_>) -> Result<Columns> {
    let names = || {
        let entry = section.required("columns")?;
        let names = entry.items().iter().map(Entry::text).collect::<Result<Vec<_>>>()?;
        Some(names)
            .filter(|it| !it.is_empty())
            .ok_or_else(|| entry.blame(Error::fatal("the list is empty")))
    };
    let columns = match kind {
        "keep_columns" => Columns::keep(names()?),
        "drop_columns" => Columns::drop(names()?),
        "mask_columns" => Columns::mask(names()?, mask(section)?),
        "rename_columns" => {
            let pairs = section
                .required("names")?
                .section()?
                .entries()
                .map(|(old, new)| Ok((old, new.text()?)));
            Columns::rename(pairs.collect::<Result<Vec<_>>>()?)
        }
        _ => Columns::camel_case(),
    };
    Ok(columns.drop_key(section.get("drop_key").map_or(Ok(false), |entry| entry.boolean())?))
}

fn mask(section: &Section<'_>) -> Result<Mask> {
    let kind = section.get("mask").map_or(Ok("text"), |it| it.choice(&["text", "hash", "null"]))?;
    for (key, owner) in [("text", "text"), ("secret", "hash")] {
        if let Some(stray) = section.get(key).filter(|_| kind != owner) {
            return Err(stray.blame(Error::fatal(format!("this is for mask = \"{owner}\""))));
        }
    }
    Ok(match kind {
        "text" => Mask::text(section.get("text").map_or(Ok("***".into()), |entry| entry.text())?),
        "hash" => Mask::hash(section.required("secret")?.text()?),
        _ => Mask::null(),
    })
}
