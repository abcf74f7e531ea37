//! What surrounds a batch: the drain and the restart of the replacement's agents ahead of it, and
//! the end of the operator's tasks after it.

use anyhow::Result;

use crate::cluster::checks::replacement;
use crate::cluster::plans::{Plan, Step};
use crate::cluster::reconcile::{Member, Reconciler};
use crate::cluster::server::Needs;
use crate::cluster::snapshot::Snapshot;
use crate::rollout::lifecycle::State;
use crate::rollout::progress::Change;
use crate::rollout::protocol::{Next, Stage};
use crate::rollout::run::Course;
use crate::rollout::settings::TaskFiles;

impl Reconciler<'_> {
    pub fn prepare(&mut self) -> Result<Next> {
        self.expect_close();
        let problem = |it: &Member| it.own_tasks_problem(TaskFiles::BeforeBatch);
        let is_ready = (self.members.in_state(State::Pending)).all(|it| problem(it).is_none());
        if is_ready && self.oversized_batch().is_none() {
            let replacements = self.members.iter().any(|it| it.settings.restart_agents);
            let cluster = self.batch_snapshot(Needs {
                replacements,
                hazards: false,
            })?;
            let plan: Plan = self.preparations(&cluster).into();
            let applied = self.apply(&plan, self.members.nodes_in(State::Pending))?;
            self.note(&applied.failures);
            self.note_restarts(&plan);
        }
        for member in self.members.in_state_mut(State::Pending) {
            let has_failed = member.host.spec.course != Course::GoesOn || problem(member).is_some();
            // A half-done node is rolled back, and that goes by the probes before.
            if has_failed && !member.host.spec.progress.is_half_done() {
                member.host.spec.tasks.clear();
            }
        }
        Ok(Stage::Begin.into())
    }

    fn note_restarts(&mut self, plan: &Plan) {
        for step in &plan.steps {
            let Step::Restart(pods) = step else { continue };
            for spec in self.members.iter_mut().map(|it| &mut it.host.spec) {
                spec.agent_has_restarted |= pods.iter().any(|pod| pod.node == spec.node);
            }
        }
    }

    /// Notes whether `unproxy_always_after_batch` has yet to run for a host.
    pub fn expect_close(&mut self) {
        self.run.awaits_close = self.members.iter().any(|Member { host, settings }| {
            let has_run = |which| host.notes.contains_key(&which);
            settings.has(TaskFiles::AlwaysAfterBatch)
                && has_run(TaskFiles::BeforeBatch)
                && !has_run(TaskFiles::AlwaysAfterBatch)
        });
    }

    pub fn close(&mut self) -> Next {
        self.run.awaits_close = false;
        for member in self.members.iter_mut() {
            if member.host.notes.contains_key(&TaskFiles::BeforeBatch)
                && let Some(problem) = member.own_tasks_problem(TaskFiles::AlwaysAfterBatch)
            {
                let line = format!("{}: {problem}", member.host.name);
                self.run.outcome.fail([line]);
                member.host.spec.status.problems.push(problem);
            }
        }
        match (self.run.has_ended, self.run.outcome.failed) {
            (true, _) => Stage::Report.into(),
            (false, true) => Stage::Stop.into(),
            (false, false) => self.next_batch(),
        }
    }

    /// A node that is cut off may have no Services, and waits for nothing.
    pub(super) fn preparations(&self, cluster: &Snapshot) -> Vec<Step> {
        let changing = self.members.in_state(State::Pending).filter(|it| {
            let progress = it.host.spec.progress;
            !progress.is_cut_off() && !it.changes(Change::Clean) && !it.changes(Change::HandOver)
        });
        let changing: Vec<_> = changing
            .filter_map(|member| {
                Some((member, member.node(cluster).filter(|node| node.is_ready())?))
            })
            .collect();
        // A restore may take every node at once, and a drain needs Services that work.
        let drained = changing.iter().filter(|it| !it.0.changes(Change::Restore));
        let drained = drained.filter_map(|(member, node)| Some((member.settings.drain?, *node)));
        let schedulable = drained.clone().map(|it| it.1);
        let schedulable = schedulable.filter(|it| it.spec.unschedulable != Some(true));
        let mut steps = Vec::from_iter(schedulable.map(|node| Step::Cordon {
            node: node.name().into(),
            cordoned: true,
        }));
        if let Some(timeout) = drained.clone().map(|it| it.0).max() {
            let nodes = drained.map(|it| it.1.name().to_owned()).collect();
            steps.push(Step::Evict { nodes, timeout });
        }
        let restarted = changing.iter().filter(|it| it.0.settings.restart_agents);
        let stale = replacement::stale_pods(cluster, &Vec::from_iter(restarted.map(|it| it.1)));
        steps.extend((!stale.is_empty()).then_some(Step::Restart(stale)));
        steps
    }
}
