//! A module's arguments, checked against its spec.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::coerce::{coerce, default_value, quote};
use super::report::sample;
use super::spec::{Kind, Module};

const MOST_PROBLEMS: usize = 100;

/// The getters panic on a name or type that the module's spec does not have.
pub struct Args {
    pub check_mode: bool,
    pub diff: bool,
    values: BTreeMap<&'static str, Value>,
    given: Map<String, Value>,
}

impl Args {
    /// Fails with every problem at once.
    pub fn parse(module: &Module, given: Map<String, Value>) -> Result<Self> {
        let (args, problems) = Self::read(module, given);
        ensure!(
            problems.is_empty(),
            "bad arguments, nothing was changed: {}",
            sample(&problems, MOST_PROBLEMS, "; ")
        );
        Ok(args)
    }

    /// With all that is wrong. A bad value reads as the default.
    pub fn read(module: &Module, given: Map<String, Value>) -> (Self, Vec<String>) {
        let is_known = |key: &str| {
            key.starts_with("_ansible_") || module.options.iter().any(|option| option.name == key)
        };
        let unknown = given
            .keys()
            .filter(|key| !is_known(key))
            .take(MOST_PROBLEMS);
        let mut problems: Vec<_> = unknown.map(|key| unknown_option(module, key)).collect();
        let mut read = |name: &str, kind: Kind| {
            let required = (module.options.iter()).any(|it| it.name == name && it.required);
            match coerce(kind, given.get(name).unwrap_or(&Value::Null)) {
                Ok(Value::Null) if required => problems.push(format!("{name} is required")),
                Ok(value) => return value,
                Err(found) => problems.extend(found.iter().map(|text| format!("{name}: {text}"))),
            }
            Value::Null
        };
        let check_mode = read("_ansible_check_mode", Kind::Bool) == true;
        let diff = read("_ansible_diff", Kind::Bool) == true;
        let mut values = BTreeMap::new();
        for option in module.options {
            let value = read(option.name, option.kind);
            let given = Some(value).filter(|it| !it.is_null());
            values.insert(option.name, given.unwrap_or_else(|| default_value(option)));
        }
        let args = Self {
            check_mode,
            diff,
            values,
            given,
        };
        (args, problems)
    }

    /// An empty string counts as not set. This tells the two apart.
    pub fn is_blank(&self, name: &str) -> bool {
        self.given
            .get(name)
            .and_then(Value::as_str)
            .is_some_and(|text| text.trim().is_empty())
    }

    /// Whether the caller gave a value, even if that is the default.
    pub fn is_set(&self, name: &str) -> bool {
        self.given.get(name).is_some_and(|it| !it.is_null()) && !self.is_blank(name)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.values[name]
            .as_bool()
            .expect("a boolean option with a default")
    }

    /// `None` also for a module without that option.
    pub fn flag_if_set(&self, name: &str) -> Option<bool> {
        self.values.get(name)?.as_bool()
    }

    pub fn data<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        Ok(self.given.get(name).map(T::deserialize).transpose()?)
    }

    pub fn number(&self, name: &str) -> u64 {
        self.values[name]
            .as_u64()
            .expect("an integer option with a default")
    }

    pub fn seconds(&self, name: &str) -> Duration {
        Duration::from_secs(self.number(name))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.values[name].as_str()
    }

    /// With a leading `~/` expanded, as Ansible does for paths.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        let text = self.text(name)?;
        Some(match (text.strip_prefix("~/"), std::env::var_os("HOME")) {
            (Some(rest), Some(home)) => PathBuf::from(home).join(rest),
            _ => text.into(),
        })
    }

    /// `None` where the option is not set and has no default, which differs from an empty list.
    pub fn list(&self, name: &str) -> Option<Vec<&str>> {
        let items = self.values[name].as_array()?.iter();
        Some(items.filter_map(Value::as_str).collect())
    }
}

fn unknown_option(module: &Module, key: &str) -> String {
    let start: String = key.chars().take(64).collect();
    let likeness = |name: &str| strsim::jaro_winkler(&start.to_lowercase(), name);
    let names = module.options.iter().map(|option| option.name);
    let nearest = names
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .unwrap_or_default();
    format!(
        "unknown option {} (the nearest is {nearest})",
        quote(&key.into())
    )
}
