//! Setting Felix's backend for some nodes, and for all once they agree.
//!
//! An edited object has the annotation `KEY` until then. Its `v1` is the format version.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ApiKind, Object, pod_spec, rollout, take};
use crate::network_plugins::CALICO;
use crate::network_plugins::felix::Backend;

pub const KEY: &str = "v1.unproxy.kube/felix";
pub const VARIABLE: &str = "FELIX_NFTABLESMODE";
pub const FIELD: &str = "nftablesMode";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Before {
    pub backend: Backend,
    #[serde(flatten)]
    pub object: Was,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "was", rename_all = "camelCase")]
pub enum Was {
    DaemonSet { strategy: Value },
    Missing,
    WithoutTheField,
    WithTheField,
}

pub fn before(object: &Value) -> Option<Before> {
    serde_json::from_str(object.annotation(KEY)?).ok()
}

/// The value that a pod's spec, or a template's, gives the variable.
pub fn variable_in(spec: &Value) -> Option<&str> {
    let mut containers = spec.items("/containers").iter();
    let agent = containers.find(|container| container["name"] == CALICO.agent)?;
    agent.items("/env").iter().rfind(|it| is_the_variable(it))?["value"].as_str()
}

/// `OnDelete` comes in the same write, so that only the pods of a batch restart.
pub fn set_in_daemon_set(daemon_set: &mut Value, from: Backend, to: Backend) {
    let strategy = rollout::update_on_delete(daemon_set);
    note(daemon_set, from, Was::DaemonSet { strategy });
    set_variable(daemon_set, to);
}

/// With the value that all of its pods have, so that none restarts.
pub fn release_daemon_set(daemon_set: &mut Value, backend: Backend) {
    if let Some(Was::DaemonSet { strategy }) = before(daemon_set).map(|it| it.object) {
        daemon_set["spec"]["updateStrategy"] = strategy;
    }
    set_variable(daemon_set, backend);
    forget(daemon_set);
}

pub fn name_for(node: &str) -> String {
    format!("node.{node}")
}

pub fn configuration(kind: ApiKind, name: &str) -> Value {
    json!({"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": name}})
}

/// `blank` stands in for a node's FelixConfiguration that does not exist.
pub fn set_for_node(found: Option<Value>, blank: &Value, from: Backend, to: Backend) -> Value {
    let was = match &found {
        None => Was::Missing,
        Some(own) if own["spec"][FIELD].is_null() => Was::WithoutTheField,
        Some(_) => Was::WithTheField,
    };
    let mut own = found.unwrap_or_else(|| blank.clone());
    note(&mut own, from, was);
    own["spec"][FIELD] = to.value().into();
    own
}

/// Whether nothing but our field is in it.
pub fn is_only_ours(own: &Value) -> bool {
    before(own).is_some_and(|it| it.object == Was::Missing) && own.entries("/spec").count() <= 1
}

pub fn release_node(own: &mut Value) {
    if before(own).is_some_and(|it| it.object != Was::WithTheField) {
        take(own, "/spec", FIELD);
    }
    forget(own);
}

fn note(object: &mut Value, backend: Backend, was: Was) {
    if object.annotation(KEY).is_none() {
        let before = Before {
            backend,
            object: was,
        };
        object["metadata"]["annotations"][KEY] = json!(before).to_string().into();
    }
}

fn forget(object: &mut Value) {
    take(object, "/metadata/annotations", KEY);
}

fn set_variable(daemon_set: &mut Value, to: Backend) {
    // Written in other letters, the same value would make a new revision of the template.
    if variable_in(pod_spec::template(daemon_set)).and_then(Backend::set_by) == Some(to) {
        return;
    }
    let containers = daemon_set["spec"]["template"]["spec"]["containers"].as_array_mut();
    let variables = containers.into_iter().flatten();
    let variables = variables.filter_map(|container| container.get_mut("env")?.as_array_mut());
    for variable in variables.flatten().filter(|it| is_the_variable(it)) {
        variable["value"] = to.value().into();
    }
}

fn is_the_variable(variable: &Value) -> bool {
    variable.text("/name").eq_ignore_ascii_case(VARIABLE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_annotations_of_format_1_are_read() {
        let stored = include_str!("../../../tests/fixtures/cluster/felix-1.json");
        let objects: Vec<Value> = serde_json::from_str(stored).unwrap();
        let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "20%"}});
        let found = objects.iter().map(|object| before(object).unwrap());
        assert_eq!(
            Vec::from_iter(found.map(|it| (it.backend, it.object))),
            [
                (Backend::Iptables, Was::DaemonSet { strategy }),
                (Backend::Iptables, Was::Missing),
                (Backend::Nftables, Was::WithoutTheField),
                (Backend::Iptables, Was::WithTheField),
            ]
        );
    }
}
