//! The Nodes that a run was asked to see to, and could not. It does what it can, and then fails.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Reconciler;
use super::procedure::View;
use crate::cluster::objects::Node;
use crate::cluster::objects::rollout::{REMOVAL, SWITCH};
use crate::cluster::objects::scheduling::runs_on;
use crate::cluster::plans::Names;
use crate::cluster::snapshot::Snapshot;
use crate::rollout::lifecycle::State;
use crate::rollout::operation::Operation;
use crate::rollout::progress::Progress;
use crate::rollout::some_of;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Unreachable,
    NotReady,
    NotInInventory,
}

#[derive(Default)]
pub struct LeftOut(BTreeMap<Cause, Names>);

impl LeftOut {
    /// `passed` has the Nodes of the play's earlier batches, where the call lacks their hosts.
    fn find(view: View, pending: &Names, passed: &[String]) -> Self {
        let View { cluster, .. } = view;
        let daemon_set = cluster.own_daemon_set();
        let is_ours = |node: &Node| {
            node.label("kubernetes.io/os")
                .is_none_or(|os| os == "linux")
                && daemon_set.as_ref().is_none_or(|own| runs_on(own, node))
        };
        let is_finished = |node: &Node| match view.run.operation {
            Operation::Remove => cluster.progress(REMOVAL, node) == Progress::Finished,
            Operation::Switch => cluster.progress(SWITCH, node) == Progress::Finished,
            _ => false,
        };
        let specs = view.members.iter().map(|it| &it.host.spec);
        let states = BTreeMap::from_iter(specs.map(|it| (&*it.node, it.status.state)));
        let mut found = Self::default();
        for node in cluster.nodes() {
            let name = node.name().to_owned();
            let cause = match states.get(node.name()) {
                Some(State::Unreachable) => Cause::Unreachable,
                Some(State::NotReady) => Cause::NotReady,
                None if view.whole_fleet && !passed.contains(&name) => Cause::NotInInventory,
                _ => continue,
            };
            if pending.contains(&name) || is_ours(node) && !is_finished(node) {
                found.0.entry(cause).or_default().insert(name);
            }
        }
        found
    }

    pub fn nodes(&self) -> Names {
        self.0.values().flatten().cloned().collect()
    }
}

impl Reconciler<'_> {
    pub(super) fn left_out(&self, cluster: &Snapshot) -> Result<LeftOut> {
        let view = self.view(cluster);
        let pending = self.procedure.pending(view)?;
        Ok(LeftOut::find(view, &pending, &self.call.passed_nodes))
    }

    /// Ahead of what the run says it has done.
    pub(super) fn fail_for(&mut self, left_out: &LeftOut) {
        let line = |(cause, nodes): (&Cause, &Names)| {
            let (what, remedy) = match cause {
                Cause::Unreachable => ("could not be reached", "Make those hosts reachable"),
                Cause::NotReady => ("is not Ready", "Wait until those Nodes are Ready"),
                Cause::NotInInventory => (
                    "is not in the inventory",
                    "Add those hosts to the group kube_node or kube_control_plane",
                ),
            };
            format!(
                "NOT DONE on each Node that {what}: {}. {remedy}, and run the same command again. \
                 If a machine is gone for good, delete its Node.",
                some_of(nodes)
            )
        };
        let outcome = &mut self.run.outcome;
        let unmet = self.run.unmet.iter().map(|it| format!("NOT DONE: {it}."));
        let lines = Vec::from_iter(left_out.0.iter().map(line).chain(unmet));
        outcome.failed |= !lines.is_empty();
        outcome.messages.splice(..0, lines);
    }
}
