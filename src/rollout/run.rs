//! What a run knows between its stages.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::check::Findings;
use super::closing::Before;
use super::first_sync::ClusterSize;
use super::lifecycle::State;
use super::machine::Machine;
use super::node_checks::Flush;
use super::node_proxy::NodeProxy;
use super::operation::Operation;
use super::plugin::Traits;
use super::probe::sample::Sample;
use super::probe::{Origin, Probe, Probed, Rehearsal};
use super::progress::{Change, Progress};
use super::protocol::Stage;
use super::settings::{Given, TaskFiles};
use super::traffic::verdict::{Observed, Status};
use crate::network_plugins::felix::{Move, Signs};
use crate::ownership::Mode;
use crate::ownership::summary::PurgeSummary;
use crate::proxy_config::{Overrides, ProxyConfig};

/// What holds for all hosts. It stays small however many there are.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Run {
    pub operation: Operation,
    /// The mode in kube-proxy's ConfigMap when the run began, or in its backup.
    pub configured_mode: Option<Mode>,
    /// The mode that the batches leave running.
    pub mode: Option<Mode>,
    /// Where that is only the first part of a switch: the mode of the second.
    pub final_mode: Option<Mode>,
    pub is_second_part: bool,
    /// The playbook makes the batches, and can make a second set.
    pub is_planned: bool,
    /// The setting of Felix's backend has our edits, or is to get them.
    pub edits_felix: bool,
    pub has_daemon_set: bool,
    /// The nodes start kube-proxy.
    pub is_on_nodes: bool,
    /// One such node's config and minor release, for the checks of the whole cluster.
    pub node_config: Option<(ProxyConfig, Option<u32>)>,
    /// What follows `Stage::Act`.
    pub after_acting: Stage,
    /// What a switch merges into kube-proxy's config, and that config as the switch leaves it.
    pub overrides: Overrides,
    pub wanted_config: Option<ProxyConfig>,
    pub shared_cidrs: Vec<String>,
    /// As kubeadm has them.
    pub pod_cidrs: String,
    /// kube-proxy's config does not give it the pods' range.
    pub lacks_cluster_cidr: bool,
    /// The ranges that nftables mode would guard, in a switch to it.
    pub service_cidrs: Vec<String>,
    /// Where the nodes reach the API server, as far as the cluster's settings give addresses.
    pub api_servers: Vec<IpAddr>,
    pub size: ClusterSize,
    pub api_service: Option<SocketAddr>,
    /// One for each value of `unproxy_probe_services`.
    pub samples: Vec<Sample>,
    /// A starting kube-proxy is kept from deleting the other mode's rules.
    pub gapless: bool,
    /// What was asked for and cannot be done. The run does the rest, and then fails.
    pub unmet: Vec<String>,
    /// The caller goes on to the batches, and so to the end that stops the nodes' listening.
    pub batches_follow: bool,
    pub holds_lock: bool,
    /// The clusters whose API servers the run has tried, and whose Nodes are not its hosts.
    pub foreign_clusters: Vec<ClusterInfo>,
    /// Hosts outside the run that may try node ports, the likeliest first.
    pub peers: Vec<String>,
    pub hosts_done: usize,
    /// At the end of a switch: those that kubeadm's DaemonSet has again.
    pub hosts_handed_over: usize,
    /// How many Nodes are pending. A batch does not read the others, and counts down.
    pub to_go: usize,
    pub largest_batch: usize,
    /// Some host has a task file, a drain or an agent's restart ahead of its batch.
    pub prepares: bool,
    /// A batch was prepared, and `unproxy_always_after_batch` has yet to run for it.
    pub awaits_close: bool,
    /// kubeadm's DaemonSet had our node affinity when the last batch ended.
    pub had_affinity: bool,
    /// The last one that the outcome has.
    pub interruption: Option<String>,
    /// The Lease is free again, and nothing more changes in the cluster.
    pub has_ended: bool,
    pub outcome: Outcome,
}

impl Run {
    /// The mode that was asked for.
    pub fn goal(&self) -> Option<Mode> {
        self.final_mode.or(self.mode)
    }

    /// For the config that kube-proxy runs with from now on, if it has one.
    pub fn note_ranges(&mut self, config: Option<&ProxyConfig>) {
        let range = config.and_then(|it| it.setting("/clusterCIDR").as_str());
        self.lacks_cluster_cidr = range.is_none_or(str::is_empty);
        let shared = config.iter().flat_map(|it| &it.excluded.0);
        self.shared_cidrs = shared.map(ToString::to_string).collect();
    }
}

/// The run's part of the report.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Outcome {
    /// No further batch begins.
    pub failed: bool,
    /// What happened, and what to do next.
    pub messages: Vec<String>,
    pub checks: Findings,
    /// Seconds since 1970.
    pub started: i64,
    pub cluster: Option<ClusterInfo>,
    pub before: Option<Before>,
    /// The network plugins that can take kube-proxy's place, in a removal.
    pub replacement: Vec<String>,
    pub version: String,
}

impl Outcome {
    pub fn fail(&mut self, lines: impl IntoIterator<Item = String>) {
        if !std::mem::replace(&mut self.failed, true) {
            self.messages.clear();
        }
        self.messages.extend(lines);
    }

    /// For what the operator must read before all else.
    pub fn fail_first(&mut self, lines: Vec<String>) {
        self.fail([]);
        self.messages.splice(..0, lines);
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterInfo {
    /// The API server's host and port.
    pub server: String,
    /// That of the namespace kube-system, if the kubeconfig's user may read it.
    pub uid: Option<String>,
    /// That of the Service `kubernetes`.
    pub service_uid: Option<String>,
    pub release: String,
    pub nodes: usize,
}

impl ClusterInfo {
    /// Either will do: the Service can be made anew, and not every user may read the namespace.
    pub fn is(&self, other: &Self) -> bool {
        self.uid.is_some() && self.uid == other.uid || self.service_uid == other.service_uid
    }
}

/// A task on a node, or on its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeTask {
    Check,
    PeerCheck,
    Before,
    PeerBefore,
    /// Stops or starts kube-proxy's systemd unit.
    Act,
    After,
    PeerAfter,
    /// Collects what a node has heard during `rehearse`.
    Listen,
}

impl NodeTask {
    pub fn is_on_peer(self) -> bool {
        matches!(self, Self::PeerCheck | Self::PeerBefore | Self::PeerAfter)
    }
}

/// The cluster's word to one host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeSpec {
    /// The name of its Node.
    pub node: String,
    /// What kubelet reports of that Node. `None` if there is no such Node.
    pub machine: Option<Machine>,
    /// The Node's address of each family.
    pub addresses: Vec<IpAddr>,
    pub kubelet_version: String,
    /// Its place in `Run::samples`.
    pub sample: usize,
    /// Where the run found it.
    pub progress: Progress,
    /// `None` where the cluster has nothing to change there.
    pub change: Option<Change>,
    /// kubeadm's DaemonSet wants a pod there, a rollout aside. Or the node has its own.
    pub runs_kube_proxy: bool,
    /// Its pod already has the other mode's programs hidden.
    pub pod_hides: bool,
    /// The first of these hosts that answers tries its node ports.
    pub peers: Vec<String>,
    /// The tasks that are to contact it. All others skip it.
    pub tasks: Vec<NodeTask>,
    /// While this is set, the operator's task files run for it, and its results are kept.
    pub is_active: bool,
    pub plugin: Traits,
    pub felix: Option<Move>,
    /// Also where Felix does not move.
    pub felix_signs: Option<Signs>,
    pub proxy: Option<NodeProxy>,
    /// What `Stage::Act` is to do there, by these task files or by the unit.
    pub acts: Option<TaskFiles>,
    /// Those of the first part of a switch, until its batch in the second.
    pub earlier_purges: Vec<PurgeSummary>,
    /// The run has restarted that plugin's agent ahead of the change.
    pub agent_has_restarted: bool,
    /// Another host polls port 10256, which must therefore answer after the change.
    pub is_polled: bool,
    pub verify: VerifySpec,
    pub course: Course,
    pub status: NodeStatus,
}

impl NodeSpec {
    /// The mode that a rollback or a restore brings back. `of_cluster` is the DaemonSet's.
    pub fn mode_before(&self, of_cluster: Option<Mode>) -> Option<Mode> {
        let own = self.proxy.as_ref().map(|it| it.mode);
        own.or(of_cluster).filter(|_| self.runs_kube_proxy)
    }
}

/// How the steps in the cluster have gone for a host of the batch under way. Its verdict takes a
/// failure over into `NodeStatus::problems`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Course {
    #[default]
    GoesOn,
    Failed(String),
    /// Another node of the batch failed first, so this one is neither purged nor probed.
    CutShort,
}

impl Course {
    pub fn problem(&self) -> Option<String> {
        match self {
            Self::Failed(problem) => Some(problem.clone()),
            _ => None,
        }
    }
}

/// What `NodeTask::After` does.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VerifySpec {
    /// It waits until kube-proxy has synced in this mode, and a purge keeps that mode.
    pub mode: Option<Mode>,
    pub purge: Purge,
    /// What must answer.
    pub probes: Vec<Probe>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purge {
    #[default]
    NotDue,
    Due,
    /// An earlier task of the batch has purged. What that left still proves nothing by answering.
    Done,
}

/// A host's row in the report.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeStatus {
    pub state: State,
    pub checks: Findings,
    pub rehearsal: Option<Rehearsal>,
    pub traffic: Status,
    /// From where a probe has verified it.
    pub verified: BTreeSet<Origin>,
    pub not_verified: BTreeSet<String>,
    pub problems: Vec<String>,
    /// The purges' results, or in check mode what they would do.
    pub purges: Vec<PurgeSummary>,
    pub started: Option<i64>,
    pub ended: Option<i64>,
}

/// What a task found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeResult {
    pub unreachable: bool,
    /// Why the task could not do its work.
    pub error: Option<String>,
    /// From a check.
    pub machine: Option<Machine>,
    pub findings: Findings,
    /// They count only if Felix moves to nftables.
    pub if_felix_moves: Findings,
    pub flush: Option<Flush>,
    pub proxy: Option<NodeProxy>,
    /// Felix was to be waited for, and had rules there before the change.
    pub has_felix: bool,
    /// It has the table that delays connections while Felix restarts.
    pub is_holding: bool,
    /// A purge has work there.
    pub dirty: bool,
    /// It has files that Kubespray writes.
    pub kubespray: bool,
    pub probed: Probed,
    /// The probes that kube-proxy's own state would answer, where it should be gone.
    pub served_by_kube_proxy: Vec<Probe>,
    /// kubelet's way to the API server, if it answered before the change.
    pub api_route: Option<Probe>,
    pub traffic: Observed,
    pub rehearsal: Option<Rehearsal>,
    pub purges: Vec<PurgeSummary>,
}

/// All that the controller has of one host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Host {
    pub name: String,
    pub control_plane: bool,
    pub settings: Given,
    pub spec: NodeSpec,
    pub results: BTreeMap<NodeTask, NodeResult>,
    /// How the operator's task files and the pause ended.
    pub notes: BTreeMap<TaskFiles, Ended>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ended {
    Passed,
    Failed(String),
}
