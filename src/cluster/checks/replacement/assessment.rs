//! What stands between a node and a replacement that serves all of its Services.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::omission::{Affected, Effect, Omission};
use super::{Agent, Obstacle, Setup, StalePod, agents};
use crate::cluster::checks::dns_cache::{self, DnsCache};
use crate::cluster::checks::program::Unreadable;
use crate::cluster::checks::some_of;
use crate::cluster::objects::scheduling::{fits, runs_on};
use crate::cluster::objects::{Node, Object, Service};
use crate::cluster::snapshot::Snapshot;

/// The playbook refuses this, unless it restarts the agents. The module can only warn.
const HEALTH_CHECK_PORTS: Omission = Omission {
    services: Affected::HealthCheckNodePort,
    effect: Effect::Doubtful,
    cause: "kube-proxy holds their health check node ports, and the agent may not open those \
            until it restarts",
    remedy: "Set unproxy_restart_agents, or their load balancers may drop each finished node",
};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Replacing {
    #[default]
    Yes,
    Unknown,
    No,
}

#[derive(Default)]
pub struct Assessment {
    pub product: &'static str,
    pub setup: Rc<Setup>,
    /// The agent's Ready pod.
    pub pod: Option<StalePod>,
    pub replacing: Replacing,
    pub obstacles: Vec<Obstacle>,
    /// The obstacle that a restart of the agent would end.
    pub stale: Option<Obstacle>,
    pub warnings: Vec<String>,
    /// The warning that such a restart would end.
    pub until_restart: Option<String>,
}

pub struct Judge<'a> {
    cluster: &'a Snapshot,
    agents: Vec<Agent<'a>>,
    dns_caches: Vec<DnsCache<'a>>,
    /// Most nodes have the same settings, so the Services are gone through once for each.
    omitted: BTreeMap<(Omission, Vec<String>), Option<String>>,
}

impl<'a> Judge<'a> {
    pub fn new(cluster: &'a Snapshot) -> Self {
        Self {
            cluster,
            agents: agents(cluster).collect(),
            dns_caches: dns_cache::find(cluster),
            omitted: BTreeMap::new(),
        }
    }

    /// Products run side by side, such as kube-router for BGP beside Cilium: the nearest to
    /// serving the node is judged. A Node that the cluster lacks has yet to join.
    pub fn assess(&mut self, node: &Node) -> Option<Assessment> {
        let agents = std::mem::take(&mut self.agents);
        let judged = agents.iter().map(|agent| {
            let is_elsewhere = agent.ready_pod(node).is_none() && !runs_on(agent.daemon_set, node);
            (is_elsewhere, self.of_agent(agent, node))
        });
        let nearest = judged.min_by_key(|(is_elsewhere, found)| {
            (
                *is_elsewhere,
                found.replacing,
                found.obstacles.len(),
                found.stale.is_some(),
            )
        });
        self.agents = agents;
        nearest.map(|(_, assessment)| assessment)
    }

    fn of_agent(&mut self, agent: &Agent, node: &Node) -> Assessment {
        let name = agent.product.plugin.name;
        let mut assessment = Assessment::default();
        let setup = agent.setup(node).unwrap_or_else(|Unreadable(why)| {
            assessment.replacing = Replacing::Unknown;
            assessment.obstacles.push(Obstacle {
                problem: format!("cannot read {name}'s configuration: {why}"),
                remedy: "Fix that. If you know that it replaces kube-proxy, skip this check".into(),
            });
            Default::default()
        });
        if !setup.is_on && assessment.replacing == Replacing::Yes {
            assessment.replacing = Replacing::No;
            assessment.obstacles.push(Obstacle {
                problem: format!("{name} is not set to replace kube-proxy"),
                remedy: match &agent.product.plugin.in_kubespray {
                    Some(known) => format!(
                        "{}. With Kubespray, set {}: true too, or its next run undoes that",
                        agent.product.how_to_turn_on, known.switch
                    ),
                    None => agent.product.how_to_turn_on.into(),
                },
            });
        }
        assessment.obstacles.extend_from_slice(&setup.obstacles);
        assessment.warnings.extend_from_slice(&setup.warnings);
        for omission in &setup.omissions {
            self.judge_omission(name, omission, node, &mut assessment);
        }
        if self
            .cluster
            .daemon_set()
            .is_some_and(|it| runs_on(it, node))
            && !setup.retries_health_ports
        {
            let names = self.omitted(&HEALTH_CHECK_PORTS, node);
            assessment.until_restart = names.map(|it| doubt(name, it, &HEALTH_CHECK_PORTS));
        }
        if self.cluster.node(node.name()).is_some() {
            judge_pod(agent, node, &setup, &mut assessment);
        }
        Assessment {
            product: name,
            setup,
            pod: agent.to_restart(node),
            ..assessment
        }
    }

    fn judge_omission(
        &mut self,
        name: &str,
        omission: &Omission,
        node: &Node,
        assessment: &mut Assessment,
    ) {
        let (cause, remedy) = (omission.cause, omission.remedy.into());
        let Some(names) = self.omitted(omission, node) else {
            return;
        };
        let problem = match omission.effect {
            Effect::Dropped => {
                format!("{name} would not serve the Services {names}, since {cause}")
            }
            Effect::Opened => {
                format!("{name} would open the Services {names} to every client, since {cause}")
            }
            Effect::Doubtful => return assessment.warnings.push(doubt(name, names, omission)),
        };
        assessment.obstacles.push(Obstacle { problem, remedy });
    }

    /// A Service whose address a DNS cache holds on the node needs no proxy there.
    fn omitted(&mut self, omission: &Omission, node: &Node) -> Option<&str> {
        let caches = self.dns_caches.iter();
        let cached = caches
            .filter(|it| omission.services.are_singled_out() && fits(it.pod.fields, node))
            .map(|it| it.service.full_name());
        let entry = self.omitted.entry((omission.clone(), cached.collect()));
        let names = entry.or_insert_with_key(|(_, cached)| {
            let all = self.cluster.proxied();
            let omitted = all.filter(|service| omission.services.include(service, self.cluster));
            let mut names = Vec::from_iter(omitted.map(Service::full_name));
            names.retain(|name| !cached.contains(name));
            (!names.is_empty()).then(|| some_of(names))
        });
        names.as_deref()
    }
}

fn doubt(product: &str, services: &str, omission: &Omission) -> String {
    let Omission { cause, remedy, .. } = omission;
    format!("{product} may not serve {services} as kube-proxy does, since {cause}. {remedy}.")
}

fn judge_pod(agent: &Agent, node: &Node, setup: &Setup, assessment: &mut Assessment) {
    let name = agent.product.plugin.name;
    let (namespace, daemon_set) = (agent.daemon_set.namespace(), agent.daemon_set.name());
    let rollout = |verb| format!("kubectl -n {namespace} rollout {verb} daemonset/{daemon_set}");
    let Some(pod) = agent.ready_pod(node) else {
        return assessment.obstacles.push(Obstacle {
            problem: format!("{name} has no Ready pod"),
            remedy: format!("Wait for it, or fix it: {}", rollout("status")),
        });
    };
    let (problem, by_hand) = if !agent.is_current(pod) {
        let by_hand = format!("delete its old pods, or wait: {}", rollout("status"));
        (format!("{name} is not rolled out"), by_hand)
    } else if setup.is_on && agent.started(pod) < setup.since {
        let by_hand = format!("restart it: {}", rollout("restart"));
        (
            format!("{name}'s pod is older than its configuration"),
            by_hand,
        )
    } else {
        return;
    };
    let remedy = format!("Set unproxy_restart_agents, or {by_hand}");
    assessment.stale = Some(Obstacle { problem, remedy });
}
