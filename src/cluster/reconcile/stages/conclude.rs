//! A batch's verdict.

use anyhow::Result;

use crate::cluster::objects::rollout::CORDONED;
use crate::cluster::plans::{self, Plan, Step};
use crate::cluster::reconcile::{Member, Reconciler};
use crate::cluster::server::Needs;
use crate::cluster::snapshot::Snapshot;
use crate::rollout::check::Check;
use crate::rollout::lifecycle::{Event, State};
use crate::rollout::messages::{self, MOVED, REVERTED};
use crate::rollout::progress::{self, Change, Progress};
use crate::rollout::protocol::{Next, Stage};
use crate::rollout::run::{Course, NodeTask, Purge};
use crate::rollout::settings::TaskFiles;
use crate::rollout::{some_of, verdict};

impl Reconciler<'_> {
    pub fn conclude(&mut self) -> Result<Next> {
        let cluster = self.batch_snapshot(Needs::default())?;
        if self.settle_batch(&cluster, self.call.stage)? {
            return Ok(match (self.run.outcome.failed, self.run.awaits_close) {
                (true, _) => Stage::Stop.into(),
                (false, true) => Stage::Close.into(),
                (false, false) => self.next_batch(),
            });
        }
        let pauses = self.members.in_state(State::Changing);
        self.reply.pause = pauses.filter_map(|it| it.settings.pause).max();
        self.reply.prompt = format!(
            "{}.\nPress Enter to go on, or type no to roll this batch back",
            self.describe_batch()
        );
        for member in self.members.in_state_mut(State::Changing) {
            let purge = &mut member.host.spec.verify.purge;
            if *purge == Purge::Due {
                *purge = Purge::Done;
            }
        }
        Ok(Stage::Watch.into())
    }

    /// Records the batch as finished, or rolls it back. False if it passes `Stage::Verify`, and is to be watched first.
    pub(super) fn settle_batch(&mut self, cluster: &Snapshot, stage: Stage) -> Result<bool> {
        let batch = some_of(self.members.hosts_in(State::Changing).map(|it| &it.name));
        let moved = self.drop_what_is_not_ours(cluster);
        self.judge_recovery(cluster);
        self.judge(State::Changing);
        let is_last = stage != Stage::Verify;
        for member in self.members.in_state_mut(State::Changing) {
            if is_last && member.is_sound() {
                let problem = member.own_tasks_problem(TaskFiles::AfterBatch);
                member.host.spec.status.problems.extend(problem);
            }
        }
        if !self.members.in_state(State::Changing).all(Member::is_sound) {
            self.stop_at(&batch, moved);
            return self.roll_back(cluster).map(|()| true);
        }
        if !is_last && moved.is_empty() {
            return Ok(false);
        }
        let (done, line) = (
            self.members.nodes_in(State::Changing),
            self.describe_batch(),
        );
        let pending = self.procedure.pending(self.view(cluster))?;
        self.run.to_go = match cluster.batch {
            Some(_) => self.run.to_go.saturating_sub((&pending & &done).len()),
            None => (&pending - &done).len(),
        };
        let count = match self.hands_over() {
            true => &mut self.run.hosts_handed_over,
            false => &mut self.run.hosts_done,
        };
        *count += done.len();
        let count = *count;
        if !self.record_as_verified(cluster, State::Changing)? || !moved.is_empty() {
            self.stop_at(&batch, moved);
        } else if !done.is_empty() {
            let rollout = self.rollout();
            self.run.had_affinity =
                (cluster.daemon_set()).is_some_and(|it| rollout.has_affinity(it));
            let seconds = self.server.now() - self.run.outcome.started;
            self.reply.progress.push(format!(
                "{line}. Nodes done: {count}, to go: {}. Time so far: {}:{:02}",
                self.run.to_go,
                seconds / 60,
                seconds % 60
            ));
        }
        Ok(true)
    }

    /// Returns a line for each node that someone else has moved.
    fn drop_what_is_not_ours(&mut self, cluster: &Snapshot) -> Vec<String> {
        let (rollout, mut moved) = (self.rollout(), Vec::new());
        let is_cut_short =
            (self.members.hosts_in(State::Changing)).any(|it| it.spec.course != Course::GoesOn);
        let lacks_affinity = (cluster.daemon_set()).is_some_and(|it| !rollout.has_affinity(it));
        for member in self.members.in_state_mut(State::Changing) {
            let node = member.node(cluster);
            let spec = &mut member.host.spec;
            let Some(node) = node else {
                let warning = format!("Node {} was deleted during its batch", spec.node);
                self.run.outcome.checks.warn(warning);
                spec.status.problems.extend(spec.course.problem());
                member.take(Event::DeleteNode);
                continue;
            };
            let now = cluster.progress(rollout, node);
            let reached = spec.change.map_or(now, |it| it.leads_to(spec.progress));
            let is_new = spec.change == Some(Change::Restore) && now == Progress::Unverified;
            let is_recorded = self.call.repeated && now == reached.after(progress::Event::Verify);
            if now == reached || is_new || is_cut_short || is_recorded {
                continue;
            }
            let is_reverted = lacks_affinity && reached.is_away();
            if self.call.repeated && !is_reverted {
                spec.course = Course::Failed("its rollback was cut short".into());
                continue;
            }
            let problem = if is_reverted { REVERTED } else { MOVED };
            spec.status.problems.push(problem.into());
            moved.push(format!("{}: {problem}", member.host.name));
            member.take(Event::Refuse);
        }
        moved
    }

    /// Leaves each verdict in the host's status.
    pub(super) fn judge(&mut self, state: State) {
        for member in self.members.in_state_mut(state) {
            let (spec, after) = (&member.host.spec, member.seen(NodeTask::After));
            let is_gone = |probe: &_| self.server.is_gone(&mut self.endpoints, probe, &spec.node);
            let needs_an_answer = member.settings.checks(Check::Probe)
                && (state == State::Changing && !member.changes(Change::Restore)
                    || !spec.verify.probes.is_empty());
            let answer = match needs_an_answer {
                true => verdict::Answer::Needed,
                false => verdict::Answer::Optional,
            };
            let mut verdict = match &spec.course {
                Course::Failed(problem) => verdict::Verdict {
                    problems: vec![problem.clone()],
                    ..Default::default()
                },
                Course::CutShort => continue,
                Course::GoesOn => verdict::judge(&spec.verify.probes, after, answer, is_gone),
            };
            let purges = after.own.map(|it| it.purges.clone()).unwrap_or_default();
            if state == State::Changing {
                member.judge_traffic((self.server, &mut self.owners), &mut verdict);
            }
            let spec = &mut member.host.spec;
            spec.status.purges.extend(purges);
            spec.status.verified = verdict.verified.iter().map(|it| it.origin).collect();
            spec.status.not_verified.extend(verdict.not_verified);
            let name = member.host.name.clone();
            self.reply.verified.insert(name, verdict.verified);
            if state == State::RollingBack && !verdict.problems.is_empty() {
                spec.course = Course::Failed(verdict.problems.join("; "));
            } else {
                spec.status.problems.extend(verdict.problems);
            }
        }
    }

    /// False if a Node could not be marked.
    pub(super) fn record_as_verified(&mut self, cluster: &Snapshot, state: State) -> Result<bool> {
        let sound =
            (self.members.in_state(state)).filter(|it| it.host.spec.course == Course::GoesOn);
        let nodes: Vec<_> = sound.filter_map(|it| it.node(cluster)).collect();
        let mut plan = Plan::default();
        plan.advance(cluster, self.rollout(), &nodes, progress::Event::Verify);
        let cordoned = nodes.iter().filter(|it| it.label(CORDONED).is_some());
        plan.steps.extend(cordoned.map(|it| Step::Cordon {
            node: it.name().into(),
            cordoned: false,
        }));
        let failures = self.apply(&plan, plans::names(&nodes))?.failures;
        let (now, all_marked) = (self.server.now(), failures.is_empty());
        self.note(&failures);
        for member in self.members.in_state_mut(state) {
            let spec = &mut member.host.spec;
            spec.status.ended = Some(now);
            let problem = std::mem::take(&mut spec.course).problem();
            let event = problem.as_ref().map_or(Event::Verify, |_| Event::Fail);
            spec.status.problems.extend(problem);
            member.take(event);
        }
        Ok(all_marked)
    }

    fn hands_over(&self) -> bool {
        (self.members.in_state(State::Changing)).any(|it| it.changes(Change::HandOver))
    }

    fn describe_batch(&self) -> String {
        let done = match self.run.mode.filter(|_| self.hands_over()) {
            Some(mode) => format!("in {mode} mode on kubeadm's DaemonSet"),
            None => self.procedure.words(&self.run).done,
        };
        let batch = self.members.hosts_in(State::Changing);
        let names = some_of(batch.clone().map(|it| &it.name));
        format!("{names}: {done}, {}", messages::verdict(batch))
    }

    fn stop_at(&mut self, batch: &str, moved: Vec<String>) {
        let mut lines = vec![format!("Stopped at {batch}. No later node was touched.")];
        lines.extend(moved);
        for state in [State::Changing, State::Failed, State::Deleted] {
            for host in self.members.hosts_in(state) {
                let problems = host.spec.status.problems.iter();
                lines.extend(problems.map(|it| format!("{}: {it}", host.name)));
            }
        }
        self.run.outcome.fail(lines);
    }
}
