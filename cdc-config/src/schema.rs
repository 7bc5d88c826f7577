//! The JSON Schema of a config.
//!
//! schemars describes the types as serde sees them. This then does to that what the
//! [reader](crate::de) does to a config.

use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::{
    Registry,
    config::TopLevel,
    de::{CREDENTIALS, OTHER_KEYS},
};

impl Registry {
    /// A JSON Schema of its configs, for editors. It lets your own types have any keys.
    pub fn json_schema(&self) -> Value {
        let settings = SchemaSettings::draft07().with(|it| it.inline_subschemas = true);
        let mut schema = settings.into_generator().into_root_schema_for::<TopLevel>().to_value();
        self.rewrite("", &mut schema);
        schema
    }

    /// `key` is the one that has this value, or a list of such values.
    fn rewrite(&self, key: &str, schema: &mut Value) {
        let description = schema.get("description").cloned();
        if schema.get("properties").or(schema.get("x-tag")).is_some() {
            let mut forms = forms(schema.take());
            forms.iter_mut().for_each(|form| self.close(form));
            forms.extend(self.custom_forms(key));
            *schema = if forms.len() == 1 { forms.remove(0) } else { json!({"anyOf": forms}) };
        } else {
            for (name, inner) in schema.as_object_mut().into_iter().flatten() {
                match (&**name, inner) {
                    ("anyOf", Value::Array(all)) => {
                        all.iter_mut().for_each(|it| self.rewrite(key, it))
                    }
                    ("items" | "additionalProperties", inner) => self.rewrite(key, inner),
                    _ => {}
                }
            }
            loosen(schema);
        }
        if let Some((schema, text)) = schema.as_object_mut().zip(description) {
            schema.insert("description".into(), text);
        }
    }

    fn close(&self, section: &mut Value) {
        for (key, value) in section["properties"].as_object_mut().into_iter().flatten() {
            self.rewrite(key, value);
        }
        section["additionalProperties"] = false.into();
    }

    fn custom_forms(&self, key: &str) -> Vec<Value> {
        let form = |key: &str, value| json!({"properties": {key: value}, "required": [key]});
        let typed = |name| form("type", json!({"const": name}));
        match key {
            "source" => self
                .sources
                .keys()
                .map(|it| form("url", json!({"pattern": format!("^{it}:")})))
                .collect(),
            "sinks" => self.sinks.keys().map(typed).collect(),
            "transforms" => self.transforms.keys().map(typed).collect(),
            _ => Vec::new(),
        }
    }
}

/// The sections that a type stands for: one for each choice of its tags.
fn forms(mut schema: Value) -> Vec<Value> {
    let Some(object) = schema.as_object_mut() else { return Vec::new() };
    if let Some(Value::String(tag)) = object.remove("x-tag") {
        let variants = schema["oneOf"].as_array().into_iter().flatten();
        return variants.flat_map(|variant| forms_of_variant(&tag, variant)).collect();
    }
    let own = object.entry("properties").or_insert(json!({}));
    let nested =
        [CREDENTIALS, OTHER_KEYS].map(|key| own.as_object_mut().and_then(|it| it.remove(key)));
    if let Some(Value::Array(required)) = object.get_mut("required") {
        required.retain(|key| key != CREDENTIALS && key != OTHER_KEYS);
    }
    nested.into_iter().flatten().map(forms).fold(vec![schema], |outer, inner| {
        outer
            .iter()
            .flat_map(|outer| inner.iter().map(|inner| merged(outer.clone(), inner)))
            .collect()
    })
}

fn forms_of_variant(tag: &str, variant: &Value) -> Vec<Value> {
    let (key, default) = tag.split_once('=').unwrap_or((tag, ""));
    let (name, content) = match variant["properties"].as_object().and_then(|it| it.iter().next()) {
        Some((name, content)) => (name.as_str().into(), content.clone()),
        None => (variant["const"].clone(), json!({})),
    };
    let required = Vec::from_iter((name != default).then_some(key));
    let tag = json!({"const": name, "description": variant["description"]});
    let tagged = json!({"type": "object", "properties": {key: tag}, "required": required});
    forms(content).iter().map(|form| merged(tagged.clone(), form)).collect()
}

fn merged(mut outer: Value, inner: &Value) -> Value {
    let properties = [&outer, inner].map(|it| it["properties"].as_object());
    let properties: Map<_, _> = properties.into_iter().flatten().flat_map(Map::clone).collect();
    let required = [&outer, inner].map(|it| it["required"].as_array());
    let required: Value = required.into_iter().flatten().flatten().cloned().collect();
    (outer["properties"], outer["required"]) = (properties.into(), required);
    outer
}

/// A single value is a list of one, and a variable can stand for a boolean or a word.
fn loosen(schema: &mut Value) {
    let is_boolean = schema["type"] == "boolean" || schema["type"][0] == "boolean";
    let other = match schema.get("items") {
        Some(item) => item.clone(),
        None if is_boolean => json!({"type": "string", "pattern": r"\$\{|^(true|false)$"}),
        None if schema.get("oneOf").is_some() => json!({"type": "string", "pattern": r"\$\{"}),
        None => return,
    };
    *schema = json!({"anyOf": [schema.take(), other]});
}
