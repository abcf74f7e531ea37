//! Does something else serve every Service on these nodes, and will it still start without
//! kube-proxy? Each product's file reads its settings into a `Setup`, and `assessment` judges that.

mod agent;
mod antrea;
mod assessment;
pub mod calico;
pub mod cilium;
mod kube_router;
mod omission;
mod route;
#[cfg(test)]
pub mod tests;
mod traits;
pub mod workloads;

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::program::{Program, Unreadable};
use super::{Check, Findings, some_of, warn_if_forbidden};
use crate::cluster::objects::scheduling::runs_on;
use crate::cluster::objects::{
    ApiKind, CONFIG_MAP, DAEMON_SET, Node, ObjectRef, PodSpec, SERVICE, Service,
};
use crate::cluster::snapshot::Snapshot;
use crate::network_plugins::Plugin;
use crate::ownership::Mode;
use crate::rollout::plugin::Takeover;
use agent::Agent;
use assessment::{Judge, Replacing};
use omission::Omission;
use route::Route;
pub use traits::{agent_pods, traits};

const CHECK: Check = Check::Replacement;
const PRODUCTS: [&Product; 4] = [
    &cilium::PRODUCT,
    &calico::PRODUCT,
    &kube_router::PRODUCT,
    &antrea::PRODUCT,
];

/// How the settings of a replacement are read.
pub struct Product {
    pub plugin: &'static Plugin,
    /// The container of a Deployment that its agents cannot start without.
    helper: Option<&'static str>,
    /// The kinds that hold its settings.
    pub settings: &'static [ApiKind],
    /// What else `setup` reads. Where the user may not list one, a warning says so.
    pub optional_kinds: fn(&Agent) -> Vec<ApiKind>,
    /// Those that its pods read through the API instead of mounting them.
    config_maps: fn(&Agent) -> Vec<ObjectRef>,
    setup: fn(&Agent, node: &Node) -> Result<Setup, Unreadable>,
    varies_by_node: bool,
    /// What it means to the plugin that kube-proxy goes from one mode to another, or to none.
    check_change: fn(&Agent, from: Option<Mode>, to: Option<Mode>, &mut Findings),
    /// And that kube-proxy comes back on these nodes.
    check_restore: fn(&Agent, &[&Node], Option<Mode>, &mut Findings),
    how_to_turn_on: &'static str,
    how_to_route: &'static str,
}

/// What an agent would do on one node, if it started now.
#[derive(Default)]
pub struct Setup {
    is_on: bool,
    /// When the last of the settings changed that it reads only at its start.
    since: Option<Timestamp>,
    omissions: Vec<Omission>,
    obstacles: Vec<Obstacle>,
    warnings: Vec<String>,
    /// Why kube-proxy could not work beside it. That counts only where kube-proxy may come back.
    against_kube_proxy: Vec<Obstacle>,
    restart_breaks_connections: bool,
    healthz: Takeover,
    /// It tries a health check node port again within seconds, if that was taken.
    retries_health_ports: bool,
}

impl Setup {
    fn omit_if(&mut self, condition: bool, omission: Omission) {
        self.omissions.extend(condition.then_some(omission));
    }

    fn need_route(&mut self, agent: &Agent, program: Program, route: Route) {
        if let Route::ThroughService(service) = route {
            self.obstacles.push(Obstacle {
                problem: format!(
                    "{} reaches the API server through the Service {service}, \
                     so it could not start without kube-proxy",
                    program.describe()
                ),
                remedy: agent.product.how_to_route.into(),
            });
        }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Obstacle {
    problem: String,
    remedy: String,
}

/// An agent's pod that only needs to be deleted, since the next one will have the settings.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct StalePod {
    pub node: String,
    pub namespace: String,
    pub pod: String,
    pub daemon_set: String,
}

pub fn agents(cluster: &Snapshot) -> impl Iterator<Item = Agent<'_>> {
    cluster.all(DAEMON_SET).flat_map(move |daemon_set| {
        let programs = Program::all_of(cluster, PodSpec::of_daemon_set(daemon_set));
        programs.filter_map(move |program| {
            let is_its = |product: &&Product| product.plugin.agent == program.name();
            let product = PRODUCTS.into_iter().find(is_its)?;
            Some(Agent::new(cluster, product, daemon_set, program))
        })
    })
}

#[derive(PartialEq)]
enum StaleAgents {
    Refused,
    Restarted,
}

pub fn check(cluster: &Snapshot, nodes: &[&Node], findings: &mut Findings) {
    check_nodes(cluster, nodes, StaleAgents::Refused, findings);
}

/// For a run that restarts the `stale_pods` itself.
pub fn check_with_restarts(cluster: &Snapshot, nodes: &[&Node], findings: &mut Findings) {
    check_nodes(cluster, nodes, StaleAgents::Restarted, findings);
}

/// For the deletion of kube-proxy's objects: the first node to join needs one of the two. Where
/// there are Nodes, the next may well get the label that gives them the replacement.
pub fn check_for_new_nodes(cluster: &Snapshot, findings: &mut Findings) {
    let mut newcomer = Node::default();
    newcomer.metadata.name = "the first node to join".into();
    newcomer.metadata.labels = [("kubernetes.io/os".into(), "linux".into())].into();
    let mut judge = Judge::new(cluster);
    if cluster.nodes().next().is_none() {
        return check_nodes(cluster, &[&newcomer], StaleAgents::Refused, findings);
    }
    let mut is_on = |node| {
        judge
            .assess(node)
            .is_some_and(|found| found.replacing == Replacing::Yes)
    };
    if !is_on(&newcomer) && cluster.nodes().any(is_on) {
        findings.refuse(
            CHECK,
            "the replacement is turned on node by node, so a node that joins would have no \
             Services until it gets the same setting",
            "Turn it on for the whole cluster before the last node loses kube-proxy",
        );
    }
}

pub fn stale_pods(cluster: &Snapshot, nodes: &[&Node]) -> Vec<StalePod> {
    let mut judge = Judge::new(cluster);
    let assessments = nodes.iter().filter_map(|node| judge.assess(node));
    let fixable = assessments.filter(|assessment| assessment.obstacles.is_empty());
    fixable.filter_map(|it| it.stale.and(it.pod)).collect()
}

/// Whether an agent is told to leave the Service's address to whatever else holds it.
pub fn singles_out(cluster: &Snapshot, service: &Service) -> bool {
    agents(cluster).any(|agent| {
        let mut setups = cluster.nodes().filter_map(|node| agent.setup(node).ok());
        setups.any(|setup| {
            let mut omitted = setup.omissions.iter().map(|omission| &omission.services);
            omitted.any(|services| services.are_singled_out() && services.include(service, cluster))
        })
    })
}

pub fn serves_through_ipvs(cluster: &Snapshot) -> bool {
    agents(cluster).any(|it| kube_router::serves(&it))
}

/// What a change would do to the network plugin. `to` is the new mode, or `None` for a removal.
pub fn hazards(cluster: &Snapshot, from: Option<Mode>, to: Option<Mode>, findings: &mut Findings) {
    for agent in agents(cluster).filter(|_| cluster.has_kube_proxy()) {
        (agent.product.check_change)(&agent, from, to, findings);
    }
}

/// Can kube-proxy come back on these nodes, beside the replacement? By default it has its saved mode.
pub fn check_restore(
    cluster: &Snapshot,
    nodes: &[&Node],
    mode: Option<Mode>,
    findings: &mut Findings,
) {
    refuse_all(against_kube_proxy(cluster, nodes), findings);
    if nodes.is_empty() {
        return;
    }
    let mode = mode.or(proxy_mode(cluster));
    for agent in agents(cluster) {
        (agent.product.check_restore)(&agent, nodes, mode, findings);
    }
}

/// Could kube-proxy take back those of the nodes that it still has?
pub fn check_rollback(cluster: &Snapshot, nodes: &[&Node], findings: &mut Findings) {
    let has_it = |node: &&Node| {
        cluster
            .daemon_set()
            .map_or(cluster.has_kube_proxy(), |own| runs_on(own, node))
    };
    let nodes: Vec<_> = nodes.iter().copied().filter(has_it).collect();
    refuse_all(against_kube_proxy(cluster, &nodes), findings);
}

/// For a removal that never rolls back, to which those obstacles do no harm.
pub fn warn_of_no_rollback(cluster: &Snapshot, nodes: &[&Node], findings: &mut Findings) {
    let mut found = Findings::default();
    check_rollback(cluster, nodes, &mut found);
    for refusal in found.refusals {
        findings.warn(format!("{}. {}.", refusal.problem, refusal.remedy));
    }
}

fn against_kube_proxy<'a>(
    cluster: &Snapshot,
    nodes: &[&'a Node],
) -> BTreeMap<Obstacle, Vec<&'a str>> {
    let mut nodes_by_obstacle: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for agent in agents(cluster) {
        for node in nodes.iter().filter(|it| runs_on(agent.daemon_set, it)) {
            let setup = agent.setup(node).unwrap_or_default();
            for obstacle in setup.against_kube_proxy.iter().cloned() {
                nodes_by_obstacle
                    .entry(obstacle)
                    .or_default()
                    .push(node.name());
            }
        }
    }
    nodes_by_obstacle
}

/// Another check reports a configuration that cannot be read.
fn proxy_mode(cluster: &Snapshot) -> Option<Mode> {
    let config = cluster.proxy_config().ok().flatten();
    config.map(|it| cluster.mode_of(&it))
}

fn refuse_all(nodes_by_obstacle: BTreeMap<Obstacle, Vec<&str>>, findings: &mut Findings) {
    for (Obstacle { problem, remedy }, nodes) in nodes_by_obstacle {
        findings.refuse(CHECK, format!("{problem} (on {})", some_of(nodes)), remedy);
    }
}

fn check_nodes(cluster: &Snapshot, nodes: &[&Node], stale: StaleAgents, findings: &mut Findings) {
    if nodes.is_empty() {
        return;
    }
    let mut judge = Judge::new(cluster);
    let mut nodes_by_obstacle: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut nodes_by_warning: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for node in nodes {
        let Some(assessment) = judge.assess(node) else {
            let [others @ .., last] = PRODUCTS.map(|it| it.plugin.name);
            return findings.refuse(
                CHECK,
                format!(
                    "found no {} or {last} to take kube-proxy's place",
                    others.join(", ")
                ),
                "Install one and turn its service proxy on. For another product, skip this check",
            );
        };
        let stays = stale == StaleAgents::Refused;
        let stale = assessment.stale.filter(|_| stays);
        for obstacle in assessment.obstacles.into_iter().chain(stale) {
            nodes_by_obstacle
                .entry(obstacle)
                .or_default()
                .push(node.name());
        }
        let until_restart = assessment.until_restart.filter(|_| stays);
        for warning in assessment.warnings.into_iter().chain(until_restart) {
            nodes_by_warning
                .entry(warning)
                .or_default()
                .push(node.name());
        }
    }
    for (warning, nodes) in nodes_by_warning {
        findings.warn(format!("{}: {warning}", some_of(nodes)));
    }
    refuse_all(nodes_by_obstacle, findings);
    for (kind, unchecked) in [
        (SERVICE, "that the replacement serves every Service"),
        (CONFIG_MAP, "what those set for the replacement"),
        (calico::FELIX_V3, "what those set for Calico"),
        (workloads::RUNTIME_CLASS, "whether pods run in sandboxes"),
        (workloads::WEBHOOKS, "whether a service mesh runs"),
    ] {
        warn_if_forbidden(cluster, kind, unchecked, findings);
    }
}
