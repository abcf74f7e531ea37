//! All the checks together, and then the batches.

use anyhow::Result;

use crate::cluster::checks::{replacement, scheduling};
use crate::cluster::fetch::Scope;
use crate::cluster::objects::{NAMESPACE, POD};
use crate::cluster::plans::{self, Plan};
use crate::cluster::reconcile::identify::no_node;
use crate::cluster::reconcile::{Member, Reconciler, Refusals, concerns_this_call, half_done};
use crate::cluster::snapshot::Snapshot;
use crate::cluster::{apply, preflight};
use crate::rollout::check::{Check, Findings};
use crate::rollout::lifecycle::{Event, State};
use crate::rollout::operation::Operation;
use crate::rollout::progress::Change;
use crate::rollout::protocol::{Batching, Next};
use crate::rollout::run::NodeTask;
use crate::rollout::{messages, verdict};

const MOST_RECALLED: usize = 10;

impl Reconciler<'_> {
    pub fn plan(&mut self) -> Result<Next> {
        let mut needs = preflight::needs(self.run.operation);
        // `verify` reads the replacement's settings only to compare them with Kubespray's.
        needs.replacements |=
            self.run.operation == Operation::Verify && self.members.suggest_kubespray();
        let cluster = self.read(&Scope::Cluster, needs);
        match cluster.and_then(|it| self.check_and_schedule(&it)) {
            // This way the run names the half-done nodes, and frees the Lease.
            Err(error) if !concerns_this_call(&error) => {
                let cluster = self.snapshot()?;
                self.note_refusals(Refusals::default());
                self.run.outcome.fail([format!("[api] {error:#}")]);
                self.end(&cluster)
            }
            outcome => outcome,
        }
    }

    fn check_and_schedule(&mut self, cluster: &Snapshot) -> Result<Next> {
        if !self.run.operation.only_looks() {
            self.note_felix(cluster);
        }
        self.update_specs(cluster)?;
        self.note_plugins(cluster);
        self.judge_nodes(cluster);
        self.leave_out_the_sick();
        let checked = self.procedure.check(self.view(cluster))?;
        let mut whole = checked.plan;
        self.run.gapless = checked.gapless;
        self.run.unmet.clone_from(&whole.unmet);
        self.run.outcome.replacement = Vec::from_iter(checked.replacement);
        if checked.drops_overrides {
            self.run.overrides = Default::default();
        }
        self.note_what_was_before(cluster);
        self.announce();
        if self.run.operation.only_looks() {
            return self.inspect(cluster);
        }
        self.check_scheduling(cluster, &mut whole.findings)?;
        let of_felix = self.check_felix(cluster, &mut whole.findings);
        let to_paste = self.check_inventory(cluster, &mut whole.findings);
        if self.goes_on_to_batches() {
            whole.findings.refusals.extend(self.oversized_batch());
        }
        whole.findings.skip(&self.members.skipped());
        whole.steps.splice(..0, self.preparations(cluster));
        whole
            .steps
            .extend(self.felix_steps(cluster, State::Pending));
        apply::check_permissions(self.server, &mut whole)?;
        let mut refusals = Refusals::from(std::mem::take(&mut whole.findings.refusals));
        self.run.outcome.checks.extend(whole.findings.clone());
        for Member { host, settings } in self.members.iter_mut() {
            host.spec.status.checks.skip(&settings.skipped);
            refusals.add(&host.name, host.spec.status.checks.refusals.clone());
        }
        if !refusals.is_empty() || self.misses_a_half_done_node(cluster) && !checked.goes_back {
            let next = self.refuse(cluster, refusals);
            self.run.outcome.fail(to_paste);
            return next;
        }
        let batches = self.batches();
        if self.call.batching == Batching::Planned {
            self.reply.progress.extend(messages::batches(&batches));
            self.reply.progress.extend(checked.afterwards);
            let second = |mode| format!("Second part: the same batches once more, to {mode} mode");
            self.reply.progress.extend(self.run.final_mode.map(second));
            self.reply.progress.extend(of_felix);
        }
        if self.check_mode {
            return self.predict(cluster, &whole);
        }
        self.schedule(batches)?;
        Ok(self.next_batch())
    }

    /// Once in a run, though a play of the operator's has a plan for each of its batches.
    fn announce(&mut self) {
        if self.run.hosts_done == 0 && !self.run.is_second_part {
            let hosts = Vec::from_iter(self.members.iter().map(|it| (&it.host, &it.settings)));
            let change = self.procedure.words(&self.run).change;
            self.reply.progress = messages::plan(&self.run, &change, &hosts);
        }
    }

    fn note_plugins(&mut self, cluster: &Snapshot) {
        let nodes = Vec::from_iter(self.members.iter().filter_map(|it| it.node(cluster)));
        let mut found = replacement::traits(cluster, &nodes);
        for spec in self.members.iter_mut().map(|it| &mut it.host.spec) {
            spec.plugin = found.remove(&spec.node).unwrap_or_default();
        }
    }

    fn judge_nodes(&mut self, cluster: &Snapshot) {
        let mut recalled = Vec::new();
        for member in self.members.in_state_mut(State::Unchanged) {
            let Some(result) = member.checked().filter(|it| !it.unreachable).cloned() else {
                member.take(Event::FallSilent);
                continue;
            };
            let mut findings = result.findings;
            if let Some(flush) = &result.flush {
                flush.check(&member.host.spec, &mut findings);
            }
            if member.node(cluster).is_none() {
                findings
                    .refusals
                    .push(no_node(&member.host.spec.node, cluster));
            }
            let has_looked = result.error.is_none()
                && (findings.refusals.iter()).all(|it| it.check != Check::Settings);
            if let Some(error) = result.error {
                let problem = format!("cannot look at the node: {error}");
                findings.refuse(Check::Node, problem, "Fix that first");
            }
            if member.needs_baseline() && has_looked {
                let seen = member.seen(NodeTask::Check);
                verdict::check_baseline(&member.probes(&self.run), seen, &mut findings);
            }
            if self.check_mode && member.needs_baseline() {
                member.note_what_was_not_tried(&self.run, NodeTask::Check);
            }
            let directory = (self.server, &mut self.owners);
            let of_traffic = member.check_traffic(NodeTask::Check, &self.run, directory);
            let named = of_traffic
                .warnings
                .iter()
                .map(|it| format!("{}: {it}", member.host.name));
            recalled.extend(named);
            findings.extend(of_traffic);
            let status = &mut member.host.spec.status;
            status.checks.extend(findings);
            (status.rehearsal, status.purges) = (result.rehearsal, result.purges);
            member.take(match member.host.spec.change {
                Some(_) => Event::Schedule,
                None => Event::Unschedule,
            });
        }
        // The report has them all, each with its node.
        recalled
            .into_iter()
            .take(MOST_RECALLED)
            .for_each(|it| self.warn(it));
    }

    /// A host that cannot be checked does not keep the others from going back.
    fn leave_out_the_sick(&mut self) {
        let sickness = |member: &Member| {
            let mut refusals = member.host.spec.status.checks.refusals.iter();
            let found =
                refusals.find(|it| matches!(it.check, Check::Machine | Check::Nodes | Check::Node));
            found.map(|it| it.problem.clone())
        };
        let goes_back = self.members.in_state(State::Pending).any(|it| {
            (it.changes(Change::Restore) || it.changes(Change::SwitchBack))
                && sickness(it).is_none()
        });
        for member in self.members.iter_mut().filter(|_| goes_back) {
            if let Some(problem) = sickness(member) {
                let warning = format!("{} is left out: {problem}", member.host.name);
                self.run.outcome.checks.warn(warning);
                member.host.spec.status.checks.refusals.clear();
                member.take(Event::FallSilent);
            }
        }
    }

    fn check_scheduling(&mut self, cluster: &Snapshot, findings: &mut Findings) -> Result<()> {
        let nodes = self.members.due(cluster, Member::ends_a_working_pod);
        scheduling::check(cluster, &nodes, findings);
        if let Some(daemon_set) = cluster.daemon_set().filter(|_| !nodes.is_empty())
            && self.server.is_allowed("create", &POD.in_system(""))?
        {
            let pod = scheduling::pod_of(daemon_set);
            let objection = self
                .server
                .objection_to(&POD.collection(Some(NAMESPACE)), &pod)?;
            scheduling::check_admission(objection, findings);
        }
        Ok(())
    }

    /// A half-done node goes before any other, so a run that lacks one cannot begin.
    fn misses_a_half_done_node(&self, cluster: &Snapshot) -> bool {
        let due = plans::names(&self.members.due(cluster, |_| true));
        !half_done(cluster).is_subset(&due)
    }

    fn predict(&mut self, cluster: &Snapshot, whole: &Plan) -> Result<Next> {
        self.apply_or_fail(whole)?;
        let changes = whole.changes_anything();
        let left_out = self.left_out(cluster)?;
        self.sum_up(if changes { "would be" } else { "is" }, whole, &left_out);
        if changes {
            self.look_back(cluster);
        }
        let half_done = half_done(cluster);
        let lines = &mut self.run.outcome.messages;
        lines.extend((!half_done.is_empty()).then(|| messages::interrupted(&half_done).problem));
        lines.push("Nothing was changed. Next: the same command without --check.".into());
        self.fail_for(&left_out);
        self.end(cluster)
    }
}
