//! Does something else serve Services on these nodes, and will it still start without kube-proxy?

mod agent;
mod antrea;
mod calico;
mod cilium;
mod kube_router;

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Check, Findings, some_of};
use crate::cluster::objects::{DAEMON_SET, Kind, Object, pod};
use crate::cluster::snapshot::Snapshot;
use agent::Agent;

const CHECK: Check = Check::Replacement;
const PRODUCTS: [&Product; 4] = [
    &cilium::PRODUCT,
    &calico::PRODUCT,
    &kube_router::PRODUCT,
    &antrea::PRODUCT,
];

/// A network plugin that can take kube-proxy's place.
pub struct Product {
    name: &'static str,
    /// The container by which its DaemonSet is known.
    container: &'static str,
    /// The container of a Deployment that its agents cannot start without.
    helper: Option<&'static str>,
    /// Its ConfigMap, where the pods read it through the API instead of mounting it.
    config_map: Option<&'static str>,
    /// The custom resources that hold its settings.
    pub settings: &'static [Kind],
    serves: fn(&Agent, node: &Value) -> Serving,
    how_to_turn_on: &'static str,
    /// Whether a setting other than `KUBERNETES_SERVICE_HOST` leads it to the API server.
    has_own_route: fn(&Agent) -> bool,
    how_to_route: &'static str,
}

enum Serving {
    No,
    Yes,
    /// In agents that started after this time, since they read the setting only once.
    Since(String),
}

pub fn agents(cluster: &Snapshot) -> impl Iterator<Item = Agent<'_>> {
    cluster.all(DAEMON_SET).filter_map(move |daemon_set| {
        PRODUCTS.iter().find_map(|product| {
            let container = pod::container(daemon_set, product.container)?;
            Some(Agent::new(cluster, product, daemon_set, container))
        })
    })
}

pub fn check(cluster: &Snapshot, nodes: &[&Value], findings: &mut Findings) {
    let agents: Vec<_> = agents(cluster).collect();
    if agents.is_empty() && !nodes.is_empty() {
        return findings.refuse(
            CHECK,
            "found no Cilium, Calico, kube-router or Antrea to take kube-proxy's place",
            "Install one and turn its service proxy on. For another product, skip this check",
        );
    }
    let mut nodes_by_obstacle: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for node in nodes {
        // Products run side by side, such as kube-router for BGP beside Cilium: judge the nearest.
        let judged = agents.iter().map(|agent| obstacles(agent, node));
        let nearest = judged.min_by_key(|(is_off, obstacles)| (*is_off, obstacles.len()));
        for obstacle in nearest.into_iter().flat_map(|(_, obstacles)| obstacles) {
            nodes_by_obstacle
                .entry(obstacle)
                .or_default()
                .push(node.name());
        }
    }
    for ((problem, remedy), nodes) in nodes_by_obstacle {
        findings.refuse(CHECK, format!("{problem} (on {})", some_of(nodes)), remedy);
    }
}

/// Whether the agent's service proxy is off, and each problem with its remedy.
fn obstacles(agent: &Agent, node: &Value) -> (bool, Vec<(String, String)>) {
    let Product { name, .. } = agent.product;
    let serving = (agent.product.serves)(agent, node);
    let is_off = matches!(serving, Serving::No);
    let mut found = Vec::new();
    if is_off {
        let problem = format!("{name} is not set to replace kube-proxy");
        found.push((problem, agent.product.how_to_turn_on.to_owned()));
    }
    for workload in agent.workloads_that_need_the_service() {
        let problem = format!(
            "{workload} reaches the API server through the kubernetes Service, \
             so it could not start without kube-proxy"
        );
        found.push((problem, agent.product.how_to_route.to_owned()));
    }
    let (namespace, daemon_set) = (agent.daemon_set.namespace(), agent.daemon_set.name());
    let rollout = |verb| format!("kubectl -n {namespace} rollout {verb} daemonset/{daemon_set}");
    match (agent.ready_pod(node), serving) {
        (None, _) => found.push((
            format!("{name} has no Ready pod"),
            format!("Wait for it, or mend it: {}", rollout("status")),
        )),
        (Some(pod), _) if !agent.is_current(pod) => found.push((
            format!("{name} is not rolled out"),
            format!("Wait for it: {}", rollout("status")),
        )),
        (Some(pod), Serving::Since(changed)) if agent.started(pod) < changed.as_str() => {
            found.push((
                format!("{name}'s pod is older than its configuration"),
                format!("Restart it: {}", rollout("restart")),
            ));
        }
        _ => {}
    }
    (is_off, found)
}

/// When the writer of a field last changed the object. Times are RFC 3339 in UTC, so they sort as text.
fn last_written(object: &Value, field: &[&str]) -> String {
    let owns = |entry: &&Value| {
        let mut keys = field.iter().map(|key| format!("f:{key}"));
        keys.try_fold(&entry["fieldsV1"], |fields, key| fields.get(key))
            .is_some()
    };
    let writers = object.items("/metadata/managedFields").iter().filter(owns);
    let latest = writers.map(|entry| entry.text("/time")).max();
    latest
        .unwrap_or(object.text("/metadata/creationTimestamp"))
        .to_owned()
}

/// As Go's flag and configuration parsers read it.
fn is_true(word: &str) -> bool {
    ["true", "t", "1", "yes", "y"].contains(&word.trim().to_ascii_lowercase().as_str())
}
