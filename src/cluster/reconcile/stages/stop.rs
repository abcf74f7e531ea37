//! A batch's rollback, and the end of a run that stops.

use anyhow::{Result, bail};

use crate::cluster::api::Unavailable;
use crate::cluster::apply::Failure;
use crate::cluster::objects::Node;
use crate::cluster::plans::{self, Plan};
use crate::cluster::reconcile::{Member, Reconciler, uncordon};
use crate::cluster::snapshot::Snapshot;
use crate::ownership::Mode;
use crate::rollout::lifecycle::{Event, State};
use crate::rollout::messages::RUN_AGAIN;
use crate::rollout::operation::Operation;
use crate::rollout::progress::{self, Change, Progress};
use crate::rollout::protocol::{Next, Stage};
use crate::rollout::run::{Course, NodeTask, Purge, Run, VerifySpec};
use crate::rollout::{some_of, verdict};

impl Reconciler<'_> {
    /// An `interruption` may have come at any point of a batch, which is then settled first.
    pub fn stop(&mut self, interruption: Option<String>) -> Result<Next> {
        let mut cluster = self.snapshot()?;
        if let Some(interruption) = interruption {
            self.expect_close();
            // The verdict on a batch that is adopted has it for each host.
            let is_told = self.adopt_lost_batch(&interruption)
                || self.run.interruption.as_ref() == Some(&interruption);
            let is_changing = self.members.in_state(State::Changing).next().is_some();
            if is_changing {
                self.settle_batch(&cluster, Stage::Stop)?;
            }
            self.run.interruption = Some(interruption.clone());
            self.run.outcome.fail((!is_told).then_some(interruption));
            if is_changing {
                return Ok(Stage::Stop.into());
            }
        }
        if self.members.in_state(State::RollingBack).next().is_some() {
            self.judge_rollback(&cluster)?;
            cluster = self.snapshot()?;
        }
        self.fail_what_was_undone(&cluster)?;
        let is_untouched = |node| cluster.progress(self.rollout(), node) == Progress::Untouched;
        let mut plan = match cluster.nodes().all(is_untouched) {
            true => self.procedure.tidy(self.view(&cluster))?,
            false => Plan::default(),
        };
        plan.steps.splice(..0, uncordon(&cluster));
        self.apply_or_fail(&plan)?;
        self.release_felix()?;
        self.run.outcome.fail([RUN_AGAIN.into()]);
        self.end(&cluster)
    }

    /// The call that begins a batch may have got anywhere before it was lost. False if there is no such batch.
    fn adopt_lost_batch(&mut self, problem: &str) -> bool {
        let mut any_adopted = false;
        let pending = self.members.in_state_mut(State::Pending);
        for member in pending.filter(|it| self.call.batch.contains(&it.host.name)) {
            member.take(Event::Begin);
            member.host.spec.course = Course::Failed(problem.into());
            any_adopted = true;
        }
        any_adopted
    }

    /// Each node by itself: what fails on one does not keep the others from going back.
    pub(super) fn roll_back(&mut self, cluster: &Snapshot) -> Result<()> {
        let rollout = self.rollout();
        let (mut rollback, mut staying, mut verified) = (None, Vec::new(), Vec::new());
        for member in self.members.in_state_mut(State::Changing) {
            let (node, spec) = (member.node(cluster), &member.host.spec);
            let back = member.way_back().filter(|_| cluster.has_kube_proxy());
            let is_untouched = node.map(|it| cluster.progress(rollout, it)) == Some(spec.progress)
                && !spec.progress.is_half_done();
            let is_sound = member.is_sound();
            rollback = rollback.or(back);
            member.take(match back {
                Some(_) if is_untouched => Event::Refuse,
                Some(_) => Event::RollBack,
                None if is_sound => Event::Verify,
                None => Event::Fail,
            });
            verified.extend(node.filter(|_| member.is(State::Done)));
            staying.extend(member.is(State::Failed).then(|| member.host.name.clone()));
        }
        if !staying.is_empty() {
            let line = format!("{} cannot be rolled back.", some_of(staying));
            self.run.outcome.fail([line]);
        }
        let nodes = self.members.in_state(State::RollingBack);
        let nodes: Vec<&Node> = nodes.filter_map(|it| it.node(cluster)).collect();
        let (mut plan, mode) = match rollback {
            Some(change) => self
                .procedure
                .roll_back(self.view(cluster), &nodes, change)?,
            None => (Plan::default(), None),
        };
        plan.steps
            .extend(self.felix_steps(cluster, State::RollingBack));
        plan.ends_an_outage = true;
        plan.advance(cluster, rollout, &verified, progress::Event::Verify);
        let failures = self.apply(&plan, plans::names(&nodes))?.failures;
        for failure in failures.values().filter(|_| self.call.may_retry) {
            if let Failure::Request(why) = failure {
                bail!(Unavailable(why.clone()));
            }
        }
        let refusal = plan.findings.refusals.first().map(ToString::to_string);
        for member in self.members.in_state_mut(State::RollingBack) {
            member.host.spec.verify = member.verification_of_rollback(&self.run, mode);
            let spec = &mut member.host.spec;
            let failure = failures.get(&spec.node).map(ToString::to_string);
            spec.course = failure
                .or(refusal.clone())
                .map_or(Course::GoesOn, Course::Failed);
            if spec.course == Course::GoesOn {
                spec.tasks = Stage::Stop.node_tasks().into();
                member.order_act();
            }
        }
        Ok(())
    }

    fn judge_rollback(&mut self, cluster: &Snapshot) -> Result<()> {
        self.judge(State::RollingBack);
        let failed = self
            .members
            .hosts_in(State::RollingBack)
            .filter_map(|host| {
                let problem = host.spec.course.problem()?;
                Some(format!("THE ROLLBACK FAILED on {}: {problem}", host.name))
            });
        let failed = failed.collect();
        self.run.outcome.fail_first(failed);
        self.record_as_verified(cluster, State::RollingBack)?;
        for (was_probed, outcome) in [
            (true, "The probed Services answer there again"),
            (false, "NOT VERIFIED, since no probe ran"),
        ] {
            let back = self.members.hosts_in(State::RolledBack);
            let back = back.filter(|it| it.spec.status.verified.is_empty() != was_probed);
            let back = some_of(back.map(|it| &it.name));
            let line = (!back.is_empty()).then(|| format!("Rolled back: {back}. {outcome}."));
            self.run.outcome.fail(line);
        }
        Ok(())
    }
}

impl Member {
    fn verification_of_rollback(&self, run: &Run, mode: Option<Mode>) -> VerifySpec {
        let runs_kube_proxy = self.host.spec.runs_kube_proxy;
        let has_other_mode = run.operation == Operation::Switch && !self.changes(Change::HandOver);
        VerifySpec {
            mode: self.host.spec.mode_before(mode),
            purge: match has_other_mode && runs_kube_proxy {
                true => Purge::Due,
                false => Purge::NotDue,
            },
            // Not all that a half-done node should serve: a dead Service would fail every rollback.
            probes: verdict::expected(
                self.probes(run),
                self.seen(NodeTask::Before),
                verdict::Baseline::Own,
            ),
        }
    }
}
