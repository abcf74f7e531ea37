//! What the stages ask of an operation, in the order of a run. It only reads, and returns its answer.

use anyhow::Result;

use super::member::Member;
use super::members::Members;
use crate::cluster::objects::Node;
use crate::cluster::objects::rollout::{REMOVAL, Rollout};
use crate::cluster::plans::{Names, Plan, Request};
use crate::cluster::server::Needs;
use crate::cluster::snapshot::Snapshot;
use crate::ownership::Mode;
use crate::proxy_config::{Overrides, ProxyConfig};
use crate::rollout::progress::Change;
use crate::rollout::run::Run;

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub cluster: &'a Snapshot,
    pub run: &'a Run,
    pub members: &'a Members,
    /// No host of the inventory's cluster is outside the play.
    pub whole_fleet: bool,
}

impl<'a> View<'a> {
    pub fn due(self, wanted: impl Fn(&Member) -> bool) -> Vec<&'a Node> {
        self.members.due(self.cluster, wanted)
    }

    /// For all that is to happen to these nodes, up to the record that they are finished.
    pub fn request(self, nodes: &[&'a Node]) -> Request<'a> {
        let present = self.members.iter().filter(|it| it.is_up());
        Request {
            nodes: Some(nodes.iter().map(|it| it.name()).collect()),
            finished: true,
            skip_checks: self.members.skipped(),
            wait: true,
            within: Some(present.map(|it| it.host.spec.node.clone()).collect()),
            backup: self.members.settings().backup,
        }
    }

    /// Only for the exchange of their pods.
    pub fn batch_request(self, nodes: &[&'a Node]) -> Request<'a> {
        Request {
            finished: false,
            ..self.request(nodes)
        }
    }
}

pub trait Procedure {
    /// Whose labels record its progress.
    fn rollout(&self) -> Rollout {
        REMOVAL
    }

    /// Whether a batch goes by the other nodes too.
    fn reads_every_node(&self) -> bool {
        false
    }

    fn aim(&self, _view: View) -> Result<Aim> {
        Ok(Aim::default())
    }

    /// The Nodes that it has yet to change.
    fn pending(&self, _view: View) -> Result<Names> {
        Ok(Names::new())
    }

    /// Each member's, in their order.
    fn changes(&self, view: View, _pending: &Names) -> Result<Vec<Option<Change>>> {
        Ok(vec![None; view.members.len()])
    }

    fn check(&self, _view: View) -> Result<Checked> {
        Ok(Checked::default())
    }

    /// For `begin`.
    fn batch_needs(&self, _members: &Members) -> Needs {
        Needs::default()
    }

    /// The exchange of a batch's pods. `nodes` may be empty where the batch needs only a purge.
    fn begin(&self, _view: View, _nodes: &[&Node]) -> Result<Plan> {
        Ok(Plan::default())
    }

    /// The steps that undo it by `change`, and the mode that then runs.
    fn roll_back(
        &self,
        _view: View,
        _nodes: &[&Node],
        _change: Change,
    ) -> Result<(Plan, Option<Mode>)> {
        Ok((Plan::default(), None))
    }

    /// For a run that stops with no node changed: takes our edits out of the cluster.
    fn tidy(&self, view: View) -> Result<Plan> {
        let mut plan = Plan::default();
        if (view.cluster.daemon_set()).is_some_and(|it| REMOVAL.has_edited(it)) {
            plan.remove_affinity(REMOVAL);
        }
        Ok(plan)
    }

    /// The Nodes that are no longer as a finished batch leaves them.
    fn undone(&self, view: View) -> Result<Names> {
        self.pending(view)
    }

    /// What follows the last batch.
    fn last_steps(&self, _view: View) -> Result<Plan> {
        Ok(Plan::default())
    }

    /// With those steps done, where their plan does not tell.
    fn standing(&self, _view: View) -> Result<Option<Standing>> {
        Ok(None)
    }

    fn words(&self, run: &Run) -> Words;
}

/// What kube-proxy is to be at the end of the run. `Run` has the same fields.
#[derive(Default)]
pub struct Aim {
    pub mode: Option<Mode>,
    pub final_mode: Option<Mode>,
    pub overrides: Overrides,
    pub wanted_config: Option<ProxyConfig>,
}

#[derive(Default)]
pub struct Checked {
    /// All that it would do in the cluster, as if in one batch, with what its checks find.
    pub plan: Plan,
    /// Going back is never held up by a half-done node that is not in the run.
    pub goes_back: bool,
    /// The run's overrides would begin a new switch, once the one under way is undone.
    pub drops_overrides: bool,
    pub gapless: bool,
    /// For the plan: the pods that start or end after the batches.
    pub afterwards: Option<String>,
    /// The network plugins that can take kube-proxy's place.
    pub replacement: Names,
}

pub struct Standing {
    pub pending: Names,
    /// To follow "kube-proxy is".
    pub outcome: String,
    /// The pending nodes are to go to kubeadm's DaemonSet, in a second round of batches.
    pub hands_over: bool,
}

pub struct Words {
    /// What the run is to do.
    pub change: String,
    /// What it has done to a batch.
    pub done: String,
    /// Its playbook, with the variables that it needs.
    pub command: String,
}
