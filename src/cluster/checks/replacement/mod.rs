//! Does something else serve every Service on these nodes, and will it still start without
//! kube-proxy? Each product's file reads its settings into a `Setup`, and `verdict` judges that.

mod agent;
mod antrea;
pub mod calico;
pub mod cilium;
mod kube_router;
mod omission;
mod route;
mod verdict;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::program::{Program, Unreadable};
use super::{Check, Findings, some_of, warn_if_forbidden};
use crate::cluster::objects::{CONFIG_MAP, DAEMON_SET, NODE, Object, SERVICE, Target};
use crate::cluster::snapshot::Snapshot;
use agent::Agent;
use omission::Omission;
use verdict::{Judge, Proxy};

const CHECK: Check = Check::Replacement;
const PRODUCTS: [&Product; 4] = [
    &cilium::PRODUCT,
    &calico::PRODUCT,
    &kube_router::PRODUCT,
    &antrea::PRODUCT,
];

/// A network plugin that can take kube-proxy's place.
pub struct Product {
    pub name: &'static str,
    /// The container by which its DaemonSet is known.
    container: &'static str,
    /// The container of a Deployment that its agents cannot start without.
    helper: Option<&'static str>,
    /// Those that its pods read through the API instead of mounting them.
    config_maps: fn(&Agent) -> Vec<Target>,
    setup: fn(&Agent, node: &Value) -> Result<Setup, Unreadable>,
    varies_by_node: bool,
    how_to_turn_on: &'static str,
    how_to_route: &'static str,
}

/// What an agent would do on one node, if it started now.
#[derive(Default)]
pub struct Setup {
    is_on: bool,
    /// When the last of the settings changed that it reads only at its start.
    since: String,
    omissions: Vec<Omission>,
    /// Omissions that may do no harm.
    doubts: Vec<Omission>,
    obstacles: Vec<Obstacle>,
}

impl Setup {
    fn omit_if(&mut self, condition: bool, omission: Omission) {
        self.omissions.extend(condition.then_some(omission));
    }

    fn need_route(&mut self, agent: &Agent, program: Program, has_one: bool) {
        self.obstacles.extend((!has_one).then(|| Obstacle {
            problem: format!(
                "{} reaches the API server through the kubernetes Service, \
                 so it could not start without kube-proxy",
                agent.describe(program)
            ),
            remedy: agent.product.how_to_route.into(),
        }));
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Obstacle {
    problem: String,
    remedy: String,
}

/// An agent's pod that only needs to be deleted, since the next one will have the settings.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct StalePod {
    pub node: String,
    pub namespace: String,
    pub pod: String,
    pub daemon_set: String,
}

pub fn agents(cluster: &Snapshot) -> impl Iterator<Item = Agent<'_>> {
    let programs = cluster.all(DAEMON_SET);
    let programs = programs.flat_map(|it| Program::all_of(cluster, it));
    programs.filter_map(|program| {
        let product = PRODUCTS.iter().find(|it| it.container == program.name())?;
        Some(Agent::new(cluster, product, program))
    })
}

/// For a container, or its status.
pub fn is_agent(container: &Value) -> bool {
    PRODUCTS.iter().any(|it| container["name"] == it.container)
}

pub fn check(cluster: &Snapshot, nodes: &[&Value], findings: &mut Findings) {
    check_nodes(cluster, nodes, false, findings);
}

/// For a run that restarts the `stale_pods` itself.
pub fn check_with_restarts(cluster: &Snapshot, nodes: &[&Value], findings: &mut Findings) {
    check_nodes(cluster, nodes, true, findings);
}

/// For the deletion of kube-proxy's objects: the first node to join needs one of the two. Where
/// there are Nodes, the next may well get the label that gives them the replacement.
pub fn check_for_new_nodes(cluster: &Snapshot, findings: &mut Findings) {
    let newcomer = json!({"metadata": {"labels": {"kubernetes.io/os": "linux"}}});
    let mut judge = Judge::new(cluster);
    if cluster.all(NODE).next().is_none() {
        return check_nodes(cluster, &[&newcomer], false, findings);
    }
    let mut is_on = |node| judge.verdict(node).is_some_and(|it| it.proxy == Proxy::On);
    if !is_on(&newcomer) && cluster.all(NODE).any(is_on) {
        findings.warn(
            "the replacement is turned on node by node, so a node that joins has no Services \
             until it gets the same setting. Turn it on for the whole cluster.",
        );
    }
}

pub fn stale_pods(cluster: &Snapshot, nodes: &[&Value]) -> Vec<StalePod> {
    let mut judge = Judge::new(cluster);
    let verdicts = nodes.iter().filter_map(|node| judge.verdict(node));
    let fixable = verdicts.filter(|verdict| verdict.obstacles.is_empty());
    fixable.filter_map(|it| Some(it.stale?.0)).collect()
}

/// Whether an agent is told to leave the Service's address to whatever else holds it.
pub fn singles_out(cluster: &Snapshot, service: &Value) -> bool {
    agents(cluster).any(|agent| {
        let mut setups = cluster.all(NODE).filter_map(|it| agent.setup(it).ok());
        setups.any(|setup| {
            let mut omitted = setup.omissions.iter().map(|it| &it.services);
            omitted.any(|it| it.are_singled_out() && it.include(service))
        })
    })
}

fn check_nodes(cluster: &Snapshot, nodes: &[&Value], restarts: bool, findings: &mut Findings) {
    if nodes.is_empty() {
        return;
    }
    let mut judge = Judge::new(cluster);
    let mut nodes_by_obstacle: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for node in nodes {
        let Some(verdict) = judge.verdict(node) else {
            return findings.refuse(
                CHECK,
                "found no Cilium, Calico, kube-router or Antrea to take kube-proxy's place",
                "Install one and turn its service proxy on. For another product, skip this check",
            );
        };
        let name = match node.name() {
            "" => "the first node to join",
            name => name,
        };
        let stale = verdict.stale.filter(|_| !restarts).map(|it| it.1);
        for obstacle in verdict.obstacles.into_iter().chain(stale) {
            nodes_by_obstacle.entry(obstacle).or_default().push(name);
        }
        verdict
            .warnings
            .into_iter()
            .for_each(|it| findings.warn(it));
    }
    for (Obstacle { problem, remedy }, nodes) in nodes_by_obstacle {
        findings.refuse(CHECK, format!("{problem} (on {})", some_of(nodes)), remedy);
    }
    for (kind, unchecked) in [
        (SERVICE, "that the replacement serves every Service"),
        (CONFIG_MAP, "what those set for the replacement"),
        (calico::FELIX_V3, "what those set for Calico"),
    ] {
        warn_if_forbidden(cluster, kind, unchecked, findings);
    }
}
