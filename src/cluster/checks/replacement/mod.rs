//! Does something else serve Services on these nodes, and will it still start without kube-proxy?

mod agent;
mod antrea;
mod calico;
mod cilium;
mod kube_router;

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Check, Findings, some_of};
use crate::cluster::objects::{DAEMON_SET, Kind, NODE, Object, pod};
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

/// An agent's pod that only needs to be deleted, since the next one will have the settings.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct StalePod {
    pub node: String,
    pub namespace: String,
    pub pod: String,
    pub daemon_set: String,
}

pub fn check(cluster: &Snapshot, nodes: &[&Value], findings: &mut Findings) {
    check_nodes(cluster, nodes, false, findings);
}

/// For a run that restarts the `stale_pods` itself.
pub fn check_with_restarts(cluster: &Snapshot, nodes: &[&Value], findings: &mut Findings) {
    check_nodes(cluster, nodes, true, findings);
}

/// For the deletion of kube-proxy's objects: the first node to join needs one of the two.
pub fn check_for_new_nodes(cluster: &Snapshot, findings: &mut Findings) {
    if cluster.all(NODE).next().is_none() && agents(cluster).next().is_none() {
        refuse_for_lack_of_agents(findings);
    }
}

pub fn stale_pods(cluster: &Snapshot, nodes: &[&Value]) -> Vec<StalePod> {
    let agents: Vec<_> = agents(cluster).collect();
    let verdicts = nodes.iter().filter_map(|node| nearest(&agents, node));
    let mendable = verdicts.filter(|verdict| verdict.obstacles.is_empty());
    mendable.filter_map(|it| Some(it.stale?.0)).collect()
}

fn refuse_for_lack_of_agents(findings: &mut Findings) {
    findings.refuse(
        CHECK,
        "found no Cilium, Calico, kube-router or Antrea to take kube-proxy's place",
        "Install one and turn its service proxy on. For another product, skip this check",
    );
}

fn check_nodes(cluster: &Snapshot, nodes: &[&Value], restarts: bool, findings: &mut Findings) {
    let agents: Vec<_> = agents(cluster).collect();
    if agents.is_empty() && !nodes.is_empty() {
        return refuse_for_lack_of_agents(findings);
    }
    let mut nodes_by_obstacle: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for node in nodes {
        let Some(verdict) = nearest(&agents, node) else {
            continue;
        };
        let stale = verdict.stale.filter(|_| !restarts).map(|it| it.1);
        for obstacle in verdict.obstacles.into_iter().chain(stale) {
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

struct Verdict {
    is_off: bool,
    /// Each problem with its remedy.
    obstacles: Vec<(String, String)>,
    stale: Option<(StalePod, (String, String))>,
}

/// Products run side by side, such as kube-router for BGP beside Cilium.
fn nearest(agents: &[Agent], node: &Value) -> Option<Verdict> {
    let judged = agents.iter().map(|agent| judge(agent, node));
    judged.min_by_key(|it| (it.is_off, it.obstacles.len(), it.stale.is_some()))
}

fn judge(agent: &Agent, node: &Value) -> Verdict {
    let Product { name, .. } = agent.product;
    let serving = (agent.product.serves)(agent, node);
    let is_off = matches!(serving, Serving::No);
    let mut obstacles = Vec::new();
    if is_off {
        let problem = format!("{name} is not set to replace kube-proxy");
        obstacles.push((problem, agent.product.how_to_turn_on.to_owned()));
    }
    for workload in agent.workloads_that_need_the_service() {
        let problem = format!(
            "{workload} reaches the API server through the kubernetes Service, \
             so it could not start without kube-proxy"
        );
        obstacles.push((problem, agent.product.how_to_route.to_owned()));
    }
    let (namespace, daemon_set) = (agent.daemon_set.namespace(), agent.daemon_set.name());
    let rollout = |verb| format!("kubectl -n {namespace} rollout {verb} daemonset/{daemon_set}");
    let stale = |pod: &Value, problem| {
        let found = StalePod {
            node: node.name().to_owned(),
            namespace: namespace.to_owned(),
            pod: pod.name().to_owned(),
            daemon_set: daemon_set.to_owned(),
        };
        let restart = rollout("restart");
        let remedy = format!("Set unproxy_restart_agents, or restart it yourself: {restart}");
        Some((found, (problem, remedy)))
    };
    let stale = match (agent.ready_pod(node), serving) {
        (None, _) => {
            obstacles.push((
                format!("{name} has no Ready pod"),
                format!("Wait for it, or mend it: {}", rollout("status")),
            ));
            None
        }
        (Some(pod), _) if !agent.is_current(pod) => stale(pod, format!("{name} is not rolled out")),
        (Some(pod), Serving::Since(changed)) if agent.started(pod) < changed.as_str() => {
            stale(pod, format!("{name}'s pod is older than its configuration"))
        }
        _ => None,
    };
    Verdict {
        is_off,
        obstacles,
        stale,
    }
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
