//! Proving that each host is its Node, and that each API server is that of the hosts' cluster.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{Member, Reconciler, Refusals};
use crate::cluster::objects::{ApiKind, NAMESPACE, Node, Object};
use crate::cluster::server::Server;
use crate::cluster::services::unless_forbidden;
use crate::cluster::snapshot::{self, Snapshot};
use crate::rollout::check::{Check, Refusal};
use crate::rollout::machine::{self, Machine};
use crate::rollout::operation::Operation;
use crate::rollout::protocol::{Next, Stage};
use crate::rollout::run::ClusterInfo;
use crate::rollout::some_of;

pub const NOT_THEIR_CLUSTER: &str =
    "its kubeconfig is for another cluster than that of these hosts";

pub enum Identity<'a> {
    Proved(&'a Node),
    Mismatch(Refusal),
    NoNode,
}

pub struct Nodes<'a> {
    cluster: &'a Snapshot,
    machines: Vec<(&'a str, Machine)>,
}

impl<'a> Nodes<'a> {
    pub fn of(cluster: &'a Snapshot) -> Self {
        let machines = cluster.nodes().map(|it| (it.name(), it.machine()));
        Self {
            cluster,
            machines: machines.collect(),
        }
    }

    /// A name that no Node has is only a guess where it is the host's own, so there the machine decides.
    pub fn identify(&self, host: &str, name: &str, machine: &Machine) -> Identity<'a> {
        let proved = machine::nodes_of(machine, &self.machines);
        match self.cluster.node(name) {
            Some(node) if proved.contains(&name) => Identity::Proved(node),
            Some(node) => Identity::Mismatch(mismatch(node, machine, &proved)),
            None => {
                let nodes = proved.iter().filter_map(|it| self.cluster.node(it));
                let nodes = nodes.filter(|it| proved.len() == 1 || it.is_ready());
                match Vec::from_iter(nodes)[..] {
                    [node] if host.eq_ignore_ascii_case(name) => Identity::Proved(node),
                    _ => Identity::NoNode,
                }
            }
        }
    }
}

fn mismatch(node: &Node, machine: &Machine, proved: &[&str]) -> Refusal {
    let difference = node.machine().difference(machine);
    let (problem, remedy) = match proved {
        [] => (
            format!("this host is not the machine of the Node of its name: {difference}"),
            "Check that the inventory and the kubeconfig are of the same cluster. If they are, and \
             the machine's ids have changed, restart kubelet there",
        ),
        _ => (
            format!(
                "this host is the machine of Node {}, and not that of Node {}",
                some_of(proved),
                node.name()
            ),
            "Correct its address in the inventory",
        ),
    };
    Refusal {
        check: Check::Machine,
        problem,
        remedy: remedy.into(),
    }
}

/// Only what tells one cluster from another.
pub fn cluster_info(server: &dyn Server) -> Result<ClusterInfo> {
    let namespace = ApiKind::new("Namespace", "v1", "namespaces").named(NAMESPACE);
    let uid = |object: Value| object.text("/metadata/uid").to_owned();
    Ok(ClusterInfo {
        server: server.address(),
        service_uid: server.get(&snapshot::api_service())?.map(uid),
        uid: unless_forbidden(server.get(&namespace))?.flatten().map(uid),
        ..ClusterInfo::default()
    })
}

impl Member {
    fn machine(&self) -> Option<&Machine> {
        self.checked()?.machine.as_ref()
    }
}

impl Reconciler<'_> {
    /// Each call may go through another control-plane host, with another kubeconfig.
    pub(super) fn require_own_cluster(&mut self) -> Result<()> {
        let found = cluster_info(self.server)?;
        let is_foreign = self.run.foreign_clusters.iter().any(|it| it.is(&found));
        let own = self.run.outcome.cluster.get_or_insert(found.clone());
        ensure!(own.is(&found) && !is_foreign, NOT_THEIR_CLUSTER);
        Ok(())
    }

    /// Ahead of the Lease, since this may be the wrong cluster. `None` if the plan is to follow.
    pub(super) fn identify(&mut self) -> Result<Option<Next>> {
        let is_plain = |member: &Member| {
            let reported = member.host.spec.machine.as_ref();
            member
                .machine()
                .is_none_or(|host| reported.is_some_and(|node| node.is(host)))
        };
        let checked = || self.members.iter().filter_map(Member::checked);
        // The end of such a run would change every Node, with only their names to go by.
        let is_blind = self.call.whole_fleet
            && self.run.operation == Operation::Restore
            && self.run.hosts_done == 0
            && checked().next().is_some()
            && checked().all(|it| it.machine.is_none());
        if is_blind {
            let refusal = Refusal {
                check: Check::Machine,
                problem: "no host could be reached, so nothing shows that this is their cluster"
                    .into(),
                remedy: "Make one of them reachable".into(),
            };
            let cluster = self.snapshot()?;
            return self.refuse(&cluster, vec![refusal].into()).map(Some);
        }
        if self.members.iter().all(is_plain) {
            return Ok(None);
        }
        let cluster = self.snapshot()?;
        let nodes = Nodes::of(&cluster);
        let (mut any_proved, mut any_found, mut refusals) = (false, false, Refusals::default());
        for member in self.members.iter_mut() {
            let Some(machine) = member.machine() else {
                continue;
            };
            let (name, spec) = (&member.host.name, &member.host.spec);
            let refusal = match nodes.identify(name, &spec.node, machine) {
                Identity::Proved(node) => {
                    (any_proved, any_found) = (true, any_found || node.name() != spec.node);
                    member.host.spec.node = node.name().into();
                    continue;
                }
                Identity::Mismatch(refusal) => refusal,
                Identity::NoNode => no_node(&spec.node, &cluster),
            };
            refusals.add(name, [refusal.clone()]);
            member.host.spec.status.checks.refusals.push(refusal);
        }
        if any_proved {
            // What a node is to check depends on its Node.
            return Ok(any_found.then(|| Stage::Survey.into()));
        }
        let has_other_api_hosts = self.call.api_hosts > self.run.foreign_clusters.len() + 1;
        if !has_other_api_hosts || self.run.holds_lock {
            return self.refuse(&cluster, refusals).map(Some);
        }
        // This stands if no other API host is of the hosts' cluster.
        self.note_refusals(refusals);
        let foreign = self.run.outcome.cluster.take();
        self.run.foreign_clusters.extend(foreign);
        Ok(Some(Stage::Survey.into()))
    }
}

pub fn no_node(name: &str, cluster: &Snapshot) -> Refusal {
    Refusal {
        check: Check::Nodes,
        problem: format!("the cluster has no Node named {name}"),
        remedy: format!(
            "Check that the inventory and the kubeconfig are of the same cluster, and that \
             unproxy_node_name is right. Its Nodes are {}",
            some_of(cluster.nodes().map(Node::name))
        ),
    }
}
