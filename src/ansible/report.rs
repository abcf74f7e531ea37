//! A module's result. It stays small however large the node or cluster is.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

const KEPT_BYTES: usize = 16 << 10;
const WARNING_BYTES: usize = 8 << 10;
const DIFF_BYTES: usize = 20 << 10;

/// Something that looked like kube-proxy's, and stayed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kept {
    pub object: String,
    pub reason: String,
}

impl Kept {
    /// As many as fit in a result.
    pub fn abridged(all: Vec<Self>) -> Vec<Self> {
        bounded(all, KEPT_BYTES, |rest| Self {
            object: format!("{rest} more"),
            reason: "not listed, to keep the result small".into(),
        })
    }
}

#[derive(Default)]
pub struct Report {
    pub changed: bool,
    pub msg: String,
    /// Counts by kind. `None` for a module that removes nothing.
    pub removed: Option<BTreeMap<&'static str, usize>>,
    pub kept: Vec<Kept>,
    pub warnings: Vec<String>,
    /// Lines for `--diff`, starting with `-`, `+` or `@@`.
    pub diff: Vec<String>,
    pub(super) show_diff: bool,
    /// The action plugin is to name the node with each, so Ansible must not take them first.
    pub(super) warnings_apart: bool,
    extra: Map<String, Value>,
}

impl Report {
    /// For a module that this one calls.
    pub fn part(&self) -> Self {
        Self {
            show_diff: self.show_diff,
            ..Self::default()
        }
    }

    /// Adds a key of the module's own to the result.
    pub fn set(&mut self, key: &str, value: impl Serialize) {
        self.extra.insert(key.to_owned(), json!(value));
    }

    /// Records objects that are gone, or in check mode would be.
    pub fn count_removed(&mut self, kind: &'static str, count: usize) {
        if count > 0 {
            self.changed = true;
            *self
                .removed
                .get_or_insert_default()
                .entry(kind)
                .or_default() += count;
        }
    }

    pub fn keep(&mut self, object: impl Into<String>, reason: impl Into<String>) {
        self.kept.push(Kept {
            object: object.into(),
            reason: reason.into(),
        });
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        let warning = warning.into();
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn into_json(self, error: Option<anyhow::Error>) -> Value {
        let mut result = Value::Object(self.extra);
        result["changed"] = self.changed.into();
        result["msg"] = self.msg.into();
        if let Some(error) = error {
            result["failed"] = true.into();
            result["msg"] = format!("{error:#}").into();
        }
        if let Some(removed) = self.removed {
            result["removed"] = json!(removed);
        }
        result["kept"] = json!(Kept::abridged(self.kept));
        let more = |rest| format!("... and {rest} more");
        let key = match self.warnings_apart {
            true => "node_warnings",
            false => "warnings",
        };
        result[key] = json!(bounded(self.warnings, WARNING_BYTES, more));
        if self.show_diff && !self.diff.is_empty() {
            let lines = bounded(self.diff, DIFF_BYTES, more);
            result["diff"] = json!([{"prepared": lines.join("\n") + "\n"}]);
        }
        result
    }
}

/// The items that fit in `budget` bytes of JSON, then one that counts the rest.
fn bounded<T: Serialize>(mut items: Vec<T>, budget: usize, more: impl Fn(usize) -> T) -> Vec<T> {
    let mut spent = 0;
    let overflow = items.iter().position(|item| {
        spent += json!(item).to_string().len();
        spent > budget
    });
    if let Some(first_cut) = overflow {
        let rest = items.len() - first_cut;
        items.truncate(first_cut);
        items.push(more(rest));
    }
    items
}

/// "a, b and 7 more", for messages about lists of any length.
pub fn sample(items: impl IntoIterator<Item: Display>, most: usize, separator: &str) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items
        .by_ref()
        .take(most)
        .map(|item| item.to_string())
        .collect();
    match items.count() {
        0 => shown.join(separator),
        rest => format!("{} and {rest} more", shown.join(separator)),
    }
}
