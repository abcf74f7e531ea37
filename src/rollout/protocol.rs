//! What the controller sends to a host, and what it gets back.
//!
//! The controller runs the stage that `Reply::next` names. It keeps `Run` and each `NodeSpec`
//! between the calls, and reads only `tasks`, `acts`, `peers`, `is_active` and `status` of the latter.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::operation::Operation;
use super::probe::Probe;
use super::run::{Host, NodeSpec, NodeTask, Outcome, Run};
use super::settings::Pause;

/// Each is a file in `roles/rollout/tasks`: work on the hosts, and then one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Reads the settings, and tells the nodes what to look at.
    #[default]
    Survey,
    /// The nodes are checked. Then the cluster is, and the batches are planned.
    Plan,
    /// In `rehearse`, the controller waits while the nodes count their connections.
    Listen,
    /// `unproxy_before_batch` runs. Then the drain, and the restart of the replacement's agents.
    Prepare,
    /// The batch is probed. Then its pods are exchanged.
    Begin,
    /// Where the nodes start kube-proxy, they stop or start it: after `Begin`, and in a rollback.
    Act,
    /// The batch is purged and probed. Then it is recorded as finished, or rolled back.
    Conclude,
    /// As `Conclude`, but a batch that passes goes on to `Watch`.
    Verify,
    /// `unproxy_after_batch` and the pause run, and then all is as in `Conclude`.
    Watch,
    /// A batch that was rolled back is probed. Then the run ends.
    Stop,
    /// `unproxy_always_after_batch` runs.
    Close,
    /// What follows the last batch.
    Finish,
    /// The run has ended, and no call follows.
    Report,
}

impl Stage {
    /// The tasks on the nodes that come before its call.
    pub fn node_tasks(self) -> &'static [NodeTask] {
        use NodeTask::*;
        match self {
            Self::Plan => &[Check, PeerCheck],
            Self::Listen => &[Listen],
            Self::Act => &[Act],
            Self::Begin => &[Before, PeerBefore],
            Self::Conclude | Self::Verify | Self::Watch | Self::Stop => &[After, PeerAfter],
            _ => &[],
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Next {
    pub stage: Stage,
    /// The stage belongs to the play's next batch. With no batch left, `Finish` takes its place.
    pub is_new_batch: bool,
}

impl From<Stage> for Next {
    fn from(stage: Stage) -> Self {
        Self {
            stage,
            is_new_batch: false,
        }
    }
}

/// Who makes the batches that follow the plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Batching {
    /// The caller may want only the checks, so the plan takes no Lease.
    #[default]
    Unknown,
    Planned,
    /// The `serial` of the operator's play.
    Play,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Call {
    pub stage: Stage,
    pub operation: Operation,
    pub batching: Batching,
    /// From the last reply.
    pub run: Option<Run>,
    pub hosts: Vec<Host>,
    /// Those of `hosts` that are in the batch under way.
    pub batch: Vec<String>,
    /// Hosts outside the run that may try node ports, the likeliest first.
    pub peers: Vec<String>,
    /// Who runs this, for the Lease.
    pub id: String,
    pub dead_holder: Option<String>,
    /// How many hosts may talk to the API server.
    pub api_hosts: usize,
    /// An earlier try of this call may have done part of its work.
    pub repeated: bool,
    /// If this call fails, another follows.
    pub may_retry: bool,
    /// Why no host answered the call before this one.
    pub lost: Option<String>,
    /// The play has no `serial`, so all of its hosts are one batch.
    pub lacks_serial: bool,
    /// No host of the inventory's cluster is outside the play.
    pub whole_fleet: bool,
    /// In a plan that completes the fleet: the Nodes of the play's earlier batches.
    pub passed_nodes: Vec<String>,
    /// How many hosts can act at once in the hand-over. None, once that is over.
    pub actors: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reply {
    pub next: Next,
    /// What follows if no host answers the call of `next`.
    pub if_lost: Stage,
    /// As it stands now.
    pub outcome: Outcome,
    pub run: Run,
    pub specs: BTreeMap<String, NodeSpec>,
    /// By host, for the report. No later call needs them, and there may be thousands.
    pub verified: BTreeMap<String, Vec<Probe>>,
    /// The hosts of the batches to come, where this call has planned them.
    pub batches: Option<Vec<Vec<String>>>,
    /// The hosts that the run has changed and not verified.
    pub in_doubt: Vec<String>,
    /// What this call changed in the cluster, as `--diff` has it.
    pub changes: Vec<String>,
    /// Lines to print now.
    pub progress: Vec<String>,
    /// For `Watch` and `Listen`.
    pub pause: Option<Pause>,
    pub prompt: String,
    /// Who has the Lease, where that stopped the run.
    pub holder: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeCall {
    pub task: NodeTask,
    pub run: Run,
    /// The node itself, or all those whose node ports a peer is to try.
    pub hosts: Vec<Host>,
}
