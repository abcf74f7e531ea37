//! A restore that ends an outage has no answers from before to go by. So it tries every probe, and
//! judges the silent ones as `verify` does.

use super::{Member, Reconciler};
use crate::cluster::snapshot::Snapshot;
use crate::rollout::comparison::Served;
use crate::rollout::lifecycle::State;
use crate::rollout::probe::{Origin, Outcome, Probe, Protocol};
use crate::rollout::progress::Change;
use crate::rollout::run::NodeTask;

impl Reconciler<'_> {
    /// Leaves to the batch's verdict the probes that have answered, and those that had to.
    pub(super) fn judge_recovery(&mut self, cluster: &Snapshot) {
        let config = cluster.config_in_force();
        let batch = self.members.in_state(State::Changing);
        let served = Served::by(batch.map(|it| it.seen(NodeTask::After)));
        for member in self.members.in_state_mut(State::Changing) {
            if !member.changes(Change::Restore) {
                continue;
            }
            // A firewall may always have kept the nodes from each other's ports.
            member.drop_what_need_not_answer(NodeTask::PeerAfter);
            let (after, expected) = (
                member.seen(NodeTask::After),
                &member.host.spec.verify.probes,
            );
            // Otherwise they were silent before too, and are no doing of the run.
            if member.was_cut_off() && after.outcomes().any(|it| is_silent_extra(it, expected)) {
                let verdict = member.compare(NodeTask::After, &served, &self.run, config.as_ref());
                let tried = after.outcomes().map(|it| &it.probe);
                let dead = served.dead_everywhere(tried).into_iter();
                let dead = Vec::from_iter(dead.map(|it| format!("{it} answers on no node")));
                let status = &mut member.host.spec.status;
                status
                    .problems
                    .extend(verdict.problems.into_iter().chain(dead));
                status.not_verified.extend(verdict.not_verified);
            }
            member.drop_what_need_not_answer(NodeTask::After);
        }
    }
}

impl Member {
    /// What every node serves did not answer from its host before its change.
    fn was_cut_off(&self) -> bool {
        let is_vital = |Probe { origin, target }: &Probe| {
            *origin == Origin::Host && (target.required || target.protocol == Protocol::Dns)
        };
        let mut outcomes = self.seen(NodeTask::Before).outcomes();
        outcomes.any(|it| it.error.is_some() && is_vital(&it.probe))
    }

    fn drop_what_need_not_answer(&mut self, task: NodeTask) {
        if let Some(result) = self.host.results.get_mut(&task) {
            let outcomes = &mut result.probed.outcomes;
            outcomes.retain(|it| !is_silent_extra(it, &self.host.spec.verify.probes));
        }
    }
}

fn is_silent_extra(outcome: &Outcome, expected: &[Probe]) -> bool {
    outcome.error.is_some() && !expected.contains(&outcome.probe)
}
