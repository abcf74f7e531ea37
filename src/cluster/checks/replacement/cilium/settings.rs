//! The settings of one of Cilium's programs on one node, in Cilium's order of precedence.

use serde_json::Value;

use super::NODE_CONFIGS;
use crate::cluster::checks::program::{Program, Setting, Unreadable, last_written};
use crate::cluster::objects::scheduling::{label_keys, selects};
use crate::cluster::objects::{CONFIG_MAP, Node, Object, ObjectRef};
use crate::cluster::snapshot::Snapshot;

const CONFIG: &str = "cilium-config";
/// How the labels and annotations of a Node begin that may be a source.
const NODE_SETTING: &str = "config.cilium.io/";

/// An item of `--source`. Without a name it is all of a namespace that pick the node, or the node itself.
#[derive(Debug, PartialEq)]
enum Source {
    ConfigMap(ObjectRef),
    NodeConfigs(String, Option<String>),
    Node(Option<String>),
}

pub struct Sources<'a> {
    cluster: &'a Snapshot,
    program: Program<'a>,
    /// The weakest first.
    sources: Vec<Source>,
    /// These filter all sources but the first.
    allowed: Vec<String>,
    denied: Vec<String>,
}

impl<'a> Sources<'a> {
    /// Flags and variables alone, as the init container has them before it has read anything.
    pub fn at_start(cluster: &'a Snapshot, program: Program<'a>) -> Self {
        Self {
            cluster,
            program,
            sources: Vec::new(),
            allowed: Vec::new(),
            denied: Vec::new(),
        }
    }

    /// Of a program that mounts its ConfigMap. No CiliumNodeConfig reaches it.
    pub fn mounted(cluster: &'a Snapshot, program: Program<'a>) -> Self {
        let folder = program.flag("config-dir");
        let mounted = folder.and_then(|folder| program.mounted_at(&folder));
        let usual = || CONFIG_MAP.at(program.pod.namespace, CONFIG);
        Self {
            sources: vec![Source::ConfigMap(mounted.unwrap_or_else(usual))],
            ..Self::at_start(cluster, program)
        }
    }

    /// Of an agent for which the init container `builder` merges the sources.
    pub fn merged(cluster: &'a Snapshot, program: Program<'a>, builder: Program<'a>) -> Self {
        let mut listed = builder.list("source");
        if listed.is_empty() {
            listed = vec!["config-map".into(), "cilium-node-config".into()];
        }
        let namespace = program.pod.namespace;
        Self {
            cluster,
            program,
            sources: listed
                .iter()
                .filter_map(|it| source(it, namespace))
                .collect(),
            allowed: builder.list("allow-config-keys"),
            denied: builder.list("deny-config-keys"),
        }
    }

    pub fn config_maps(&self) -> impl Iterator<Item = &ObjectRef> {
        self.sources.iter().filter_map(|source| match source {
            Source::ConfigMap(target) => Some(target),
            _ => None,
        })
    }

    pub fn get(&self, key: &str, node: &Node) -> Result<Option<Setting>, Unreadable> {
        if let Some(value) = self.program.flag(key) {
            return Ok(Some(Setting::fixed(value)));
        }
        let name = format!("CILIUM_{}", key.to_ascii_uppercase().replace('-', "_"));
        let variable = self.program.variable(&name)?;
        if let Some(found) = variable.filter(|it| !it.value.is_empty()) {
            return Ok(Some(found));
        }
        let may_override = match self.allowed.is_empty() {
            true => !self.denied.iter().any(|it| it == key),
            false => self.allowed.iter().any(|it| it == key),
        };
        let mut sources = self.sources.iter();
        let first = sources.next();
        if let Some(Source::ConfigMap(target)) = first
            && self.cluster.get(target).is_none()
        {
            return Err(Unreadable::missing(self.cluster, target));
        }
        let mut strongest_first = sources.rev().filter(|_| may_override).chain(first);
        Ok(strongest_first.find_map(|source| self.read(source, key, node)))
    }

    fn read(&self, source: &Source, key: &str, node: &Node) -> Option<Setting> {
        match source {
            Source::ConfigMap(target) => {
                Setting::in_field(self.cluster.get(target)?, &["data", key])
            }
            Source::Node(name) => {
                let named = name.as_ref().and_then(|it| self.cluster.node(it));
                let node = named.unwrap_or(node);
                let key = format!("{NODE_SETTING}{key}");
                let value = node
                    .metadata
                    .annotations
                    .get(&key)
                    .or(node.metadata.labels.get(&key));
                Some(Setting {
                    value: value?.clone(),
                    since: node.last_written(&key),
                })
            }
            Source::NodeConfigs(namespace, name) => {
                let applies = |config: &&Value| match name {
                    None => selects(config.at("/spec/nodeSelector"), &node.metadata.labels),
                    Some(name) => config.name() == name,
                };
                let winner = (NODE_CONFIGS.iter())
                    .flat_map(|kind| self.cluster.all_in(*kind, namespace))
                    .filter(|it| it["spec"]["defaults"][key].is_string())
                    .filter(applies)
                    .max_by_key(|it| it.name())?;
                let mut found = Setting::in_field(winner, &["spec", "defaults", key])?;
                // A node is often moved by giving it the label that an existing one picks.
                let keys = label_keys(winner.at("/spec/nodeSelector"));
                let labelled = keys.map(|key| node.last_written(key));
                let picked = last_written(winner, &["spec", "nodeSelector"]);
                found.since = labelled.chain([picked]).fold(found.since, Option::max);
                Some(found)
            }
        }
    }
}

/// `KIND`, `KIND:ONE` or `KIND:NAMESPACE/NAME`. What `ONE` is depends on the kind.
fn source(text: &str, own_namespace: &str) -> Option<Source> {
    let (kind, rest) = text.split_once(':').unwrap_or((text, ""));
    let or = |text: &'_ str, usual: &str| if text.is_empty() { usual } else { text }.to_owned();
    let given = |name: &str| (!name.is_empty()).then(|| name.to_owned());
    let both = rest.split_once('/');
    match kind {
        "config-map" => {
            let (namespace, name) = both.unwrap_or((own_namespace, rest));
            let target = CONFIG_MAP.at(&or(namespace, own_namespace), &or(name, CONFIG));
            Some(Source::ConfigMap(target))
        }
        "cilium-node-config" => {
            let (namespace, name) = both.unwrap_or((rest, ""));
            Some(Source::NodeConfigs(
                or(namespace, own_namespace),
                given(name),
            ))
        }
        "node" => Some(Source::Node(given(both.map_or(rest, |it| it.1)))),
        _ => None,
    }
}
