use cdc_core::SchemaStep;

/// Takes each column's name with the one that it should have. A swap goes through a spare name.
pub fn rename_steps<'a>(names: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<SchemaStep> {
    let mut names: Vec<_> = names.map(|(name, wanted)| (name.to_string(), wanted)).collect();
    let mut steps = Vec::new();
    while let Some(first) = names.iter().position(|(name, wanted)| name != wanted) {
        let is_free = |wanted: &str| names.iter().all(|(name, _)| name != wanted);
        let (index, next) = match names.iter().position(|(_, wanted)| is_free(wanted)) {
            Some(index) => (index, names[index].1.to_string()),
            None => {
                let mut spare = names[first].0.clone();
                while names.iter().any(|(name, wanted)| *name == spare || *wanted == spare) {
                    spare.push('~');
                }
                (first, spare)
            }
        };
        steps.push(SchemaStep::RenameColumn(
            std::mem::replace(&mut names[index].0, next.clone()),
            next,
        ));
    }
    steps
}
