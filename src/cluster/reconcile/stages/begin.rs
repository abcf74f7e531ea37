//! A batch up to the exchange of its pods.

use anyhow::Result;

use crate::cluster::apply::{Applied, Failure};
use crate::cluster::checks::scheduling;
use crate::cluster::plans::names;
use crate::cluster::reconcile::{Member, Reconciler, Refusals};
use crate::cluster::snapshot::Snapshot;
use crate::rollout::lifecycle::{Event, State};
use crate::rollout::messages::{MOVED, REVERTED};
use crate::rollout::operation::Operation;
use crate::rollout::probe::Origin;
use crate::rollout::progress::{self, Change, Progress};
use crate::rollout::protocol::{Next, Stage};
use crate::rollout::run::{Course, NodeTask, Purge, Run, VerifySpec};
use crate::rollout::settings::TaskFiles;
use crate::rollout::{some_of, verdict};

const WENT_DOWN: &str = "it went down after the checks, perhaps by unproxy_before_batch, the drain \
                         or its agent's restart";

impl Reconciler<'_> {
    pub fn begin(&mut self) -> Result<Next> {
        let cluster = self.batch_snapshot(self.procedure.batch_needs(&self.members))?;
        self.leave_out_the_absent(&cluster);
        let moving = self.members.due(&cluster, |it| !it.changes(Change::Clean));
        let mut plan = self.procedure.begin(self.view(&cluster), &moving)?;
        let purged = self.members.due(&cluster, |it| it.changes(Change::Clean));
        plan.to_verify.extend(names(&purged));
        plan.advance(&cluster, self.rollout(), &purged, progress::Event::Purge);
        plan.steps
            .extend(self.felix_steps(&cluster, State::Pending));
        let ending = self.members.due(&cluster, Member::ends_a_working_pod);
        scheduling::check(&cluster, &ending, &mut plan.findings);
        plan.findings.skip(&self.members.skipped());
        let mut problems = Refusals::from(plan.findings.refusals.clone()).lines();
        let is_reverted = self.is_reverted(&cluster);
        problems.extend(is_reverted.then(|| format!("{REVERTED}.")));
        problems.extend(self.excess_of_probes());
        problems.extend(self.oversized_batch().map(|it| it.to_string()));
        let (own, any_moved) = self.obstacles(&cluster);
        problems.extend(own);
        if !problems.is_empty() && (any_moved || is_reverted || !self.is_urgent(&cluster)) {
            let heading = format!(
                "Stopped before {}. kube-proxy is as it was on that batch and the later ones.",
                some_of(self.members.hosts_in(State::Pending).map(|it| &it.name))
            );
            self.run.outcome.fail([vec![heading], problems].concat());
            self.members
                .in_state_mut(State::Pending)
                .for_each(|it| it.take(Event::Refuse));
            return Ok(Stage::Stop.into());
        }
        // A half-done node cannot stay as it is: if it cannot go on, it is rolled back.
        let batch = self.members.nodes_in(State::Pending);
        let applied = match problems.is_empty() {
            true => self.apply(&plan, batch)?,
            false => {
                let failure = |node| (node, Failure::Pods(problems.join(" ")));
                Applied {
                    failures: batch.into_iter().map(failure).collect(),
                    is_cut_short: true,
                }
            }
        };
        self.note(&applied.failures);
        let is_watched = self
            .members
            .in_state(State::Pending)
            .any(Member::is_watched);
        let now = self.server.now();
        for member in self.members.in_state_mut(State::Pending) {
            member.begin(&self.run, now, &applied);
        }
        Ok(Next::from(match is_watched {
            true => Stage::Verify,
            false => Stage::Conclude,
        }))
    }

    /// Only a play of the operator's makes such a batch. A restore is never held up.
    fn excess_of_probes(&self) -> Option<String> {
        let (hosts, most) = (
            self.members.in_state(State::Pending).count(),
            self.most_hosts(),
        );
        (hosts > most && self.run.operation != Operation::Restore).then(|| {
            format!(
                "The batch has more probes than can be judged at once. Set the play's serial to \
                 {most} or less, or lower unproxy_probe_services."
            )
        })
    }

    /// Whether something has put back a DaemonSet that lacks our node affinity.
    pub(super) fn is_reverted(&self, cluster: &Snapshot) -> bool {
        let lacks_it = |it| !self.rollout().has_affinity(it);
        self.run.had_affinity
            && self.run.operation != Operation::Restore
            && cluster.daemon_set().is_some_and(lacks_it)
    }

    /// Whether a node of the batch is half done, by an earlier run or an earlier try of this call.
    fn is_urgent(&self, cluster: &Snapshot) -> bool {
        self.members.in_state(State::Pending).any(|member| {
            let now = member
                .node(cluster)
                .map(|node| cluster.progress(self.rollout(), node));
            member.host.spec.progress.is_half_done()
                || self.call.repeated && now.is_some_and(Progress::is_half_done)
        })
    }

    /// They keep what they have, and a later run sees to them.
    fn leave_out_the_absent(&mut self, cluster: &Snapshot) {
        let rollout = self.rollout();
        for member in self.members.in_state_mut(State::Pending) {
            let before = member.seen(NodeTask::Before).own;
            let is_silent = before.is_none_or(|it| it.unreachable);
            match member.node(cluster) {
                // That stops the run, and the batch was not prepared.
                _ if member.own_tasks_problem(TaskFiles::BeforeBatch).is_some() => {}
                None => member.take(Event::DeleteNode),
                Some(_) if member.changes(Change::Restore) => {}
                Some(node) if cluster.progress(rollout, node).is_half_done() => {}
                // The same may well happen to the next batch.
                Some(node) if (!node.is_ready() || is_silent) && member.is_prepared() => {
                    let course = &mut member.host.spec.course;
                    *course = Course::Failed(course.problem().unwrap_or(WENT_DOWN.into()));
                }
                Some(node) if !node.is_ready() => member.take(Event::GoDown),
                Some(_) if is_silent => member.take(Event::FallSilent),
                Some(_) => {}
            }
        }
    }

    /// What speaks against the batch, and whether someone else has moved one of its nodes.
    fn obstacles(&mut self, cluster: &Snapshot) -> (Vec<String>, bool) {
        let (rollout, mut any_moved) = (self.rollout(), false);
        let (mut lines, mut refusals) = (Vec::new(), Refusals::default());
        for member in self.members.in_state_mut(State::Pending) {
            let directory = (self.server, &mut self.owners);
            let mut findings = member.check_traffic(NodeTask::Before, &self.run, directory);
            let (name, spec) = (&member.host.name, &member.host.spec);
            let restores = member.changes(Change::Restore);
            let now = member.node(cluster).map(|it| cluster.progress(rollout, it));
            let is_our_doing = self.call.repeated && now.is_some_and(Progress::is_half_done);
            let is_moved = now.is_some_and(|it| it != spec.progress) && !is_our_doing && !restores;
            any_moved |= is_moved;
            let before = member.seen(NodeTask::Before);
            let error = before.own.and_then(|it| it.error.clone());
            if member.needs_baseline() && before.own.is_some() && error.is_none() {
                verdict::check_baseline(&member.probes(&self.run), before, &mut findings);
            }
            if member.settings.restart_agents {
                let is_gone =
                    |probe: &_| self.server.is_gone(&mut self.endpoints, probe, &spec.node);
                let at_first = member.seen(NodeTask::Check);
                verdict::check_restart(at_first, before, is_gone, &mut findings);
            }
            let rehearsal = before.own.and_then(|it| it.rehearsal.clone());
            verdict::check_rehearsal(rehearsal.as_ref(), &mut findings);
            findings.skip(&member.settings.skipped);
            let problems = [
                is_moved.then(|| MOVED.into()),
                member.own_tasks_problem(TaskFiles::BeforeBatch),
                spec.course.problem(),
                error.filter(|_| !restores),
            ];
            let problems: Vec<_> = problems.into_iter().flatten().collect();
            lines.extend(problems.iter().map(|it| format!("{name}: {it}")));
            refusals.add(name, findings.refusals.clone());
            member.note_what_was_not_tried(&self.run, NodeTask::Before);
            let status = &mut member.host.spec.status;
            status.problems.extend(problems);
            status.checks.extend(findings);
            status.rehearsal = rehearsal.or(status.rehearsal.take());
        }
        ([lines, refusals.lines()].concat(), any_moved)
    }
}

impl Member {
    /// Whether the operator's tasks or a pause follow its first verdict.
    fn is_watched(&self) -> bool {
        self.settings.is_watched() && !self.changes(Change::HandOver)
    }

    fn begin(&mut self, run: &Run, now: i64, applied: &Applied) {
        self.take(Event::Begin);
        self.host.spec.verify = self.verification(run);
        // Where no rollback can follow, one node's failure is no reason to leave the others unverified.
        let stays = self.way_back().is_none();
        let spec = &mut self.host.spec;
        spec.status.started.get_or_insert(now);
        if spec.change != Some(Change::HandOver) {
            spec.status.purges = std::mem::take(&mut spec.earlier_purges);
        }
        match spec.course {
            Course::Failed(_) => {}
            _ if applied.failures.is_empty() || stays && !applied.is_cut_short => {
                spec.tasks = Stage::Conclude.node_tasks().into();
                self.order_act();
            }
            _ => spec.course = Course::CutShort,
        }
    }

    fn verification(&self, run: &Run) -> VerifySpec {
        let (spec, before) = (&self.host.spec, self.seen(NodeTask::Before));
        let was_left_away =
            matches!(spec.change, Some(Change::Remove | Change::Switch)) && spec.progress.is_away();
        let has_baseline = !was_left_away && before.answered().any(|it| it.origin != Origin::Peer);
        let baseline = match has_baseline {
            true => verdict::Baseline::Own,
            false => verdict::Baseline::Peer(&run.samples[spec.sample]),
        };
        VerifySpec {
            mode: match spec.change {
                Some(Change::Restore) => spec.mode_before(run.mode),
                _ => run.mode.filter(|_| spec.runs_kube_proxy),
            },
            purge: match spec.change {
                Some(Change::Restore | Change::HandOver) => Purge::NotDue,
                _ if run.operation == Operation::Remove || spec.runs_kube_proxy => Purge::Due,
                _ => Purge::NotDue,
            },
            probes: verdict::expected(self.probes(run), before, baseline),
        }
    }
}
