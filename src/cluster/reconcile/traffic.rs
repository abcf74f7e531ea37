//! What the nodes' real connections add to each stage's verdict.

use anyhow::Result;

use super::{Member, Reconciler, Refusals};
use crate::cluster::owners::{During, Owners};
use crate::cluster::server::Server;
use crate::rollout::check::{Check, Findings};
use crate::rollout::operation::Operation;
use crate::rollout::probe::Rehearsal;
use crate::rollout::progress::Change;
use crate::rollout::protocol::{Next, Stage};
use crate::rollout::run::{NodeTask, Run};
use crate::rollout::settings::Pause;
use crate::rollout::traffic::verdict::{self, Agent, Observed};
use crate::rollout::verdict::Verdict;

const NOT_COUNTED: &str = "its real connections were not counted";

impl Member {
    fn observed(&self, task: NodeTask) -> Observed {
        let result = self.host.results.get(&task);
        result.map(|it| it.traffic.clone()).unwrap_or_default()
    }

    /// By what a task has found before the node's change.
    pub(super) fn check_traffic(
        &mut self,
        task: NodeTask,
        run: &Run,
        (server, owners): (&dyn Server, &mut Owners),
    ) -> Findings {
        let (observed, mut findings) = (self.observed(task), Findings::default());
        let (spec, settings) = (&self.host.spec, &self.settings);
        let is_rehearsal = run.operation == Operation::Rehearse;
        let mut owner_of = |portal| server.owner(owners, portal, None);
        let product = spec.plugin.name();
        verdict::warn_of_recalled(&observed.recalled, product, &mut owner_of, &mut findings);
        let clients = verdict::check_clients(&observed.clients, product, owner_of, &mut findings);
        if !settings.rehearse && !is_rehearsal {
            findings.refusals.clear();
        }
        if is_rehearsal || self.changes(Change::Remove) && !spec.progress.is_half_done() {
            // A rehearsal restarts nothing, and the removal that follows it may.
            let agent = match settings.restart_agents || is_rehearsal {
                true => Agent::Restarts,
                false => Agent::Stays,
            };
            let (pollers, probes) = (&observed.pollers, self.probes(run));
            verdict::check_health_checks(pollers, &probes, &spec.plugin, agent, &mut findings);
        }
        findings.skip(&settings.skipped);
        let spec = &mut self.host.spec;
        spec.is_polled |= !observed.pollers.is_empty() && settings.checks(Check::HealthChecks);
        let status = &mut spec.status.traffic;
        (status.before, status.clients) = (observed.counts.or(status.before), clients);
        if task != NodeTask::Check || is_rehearsal {
            spec.status.not_verified.extend(observed.not_tried());
        }
        findings
    }

    /// Adds to the verdict of the probes after its change.
    pub(super) fn judge_traffic(
        &mut self,
        (server, owners): (&dyn Server, &mut Owners),
        verdict: &mut Verdict,
    ) {
        let (observed, spec) = (self.observed(NodeTask::After), &self.host.spec);
        let owner_of = |portal, origin| {
            let during = During {
                node: &spec.node,
                origin,
                since: spec.status.started.unwrap_or_default(),
            };
            server.owner(owners, portal, Some(during))
        };
        let elsewhere = self.observed(NodeTask::PeerAfter).served_elsewhere;
        let mut own = Verdict::default();
        verdict::judge(&observed.silent, &elsewhere, owner_of, &mut own);
        verdict
            .not_verified
            .extend(observed.not_tried().chain(own.not_verified));
        match self.settings.checks(Check::Clients) {
            true => verdict.problems.extend(own.problems),
            false => verdict.not_verified.extend(own.problems),
        }
        let after = &mut self.host.spec.status.traffic.after;
        *after = observed.counts.or(*after);
    }
}

impl Reconciler<'_> {
    /// Whether any node of a rehearsal is listening, and if so, has the run wait for them.
    pub(super) fn await_listeners(&mut self) -> bool {
        let mut longest = None;
        for member in self.members.iter_mut() {
            let observed = member.observed(NodeTask::Check);
            let spec = &mut member.host.spec;
            if observed.is_listening {
                spec.tasks = Stage::Listen.node_tasks().into();
                longest = longest.max(Some(member.settings.listen.as_secs()));
            } else if observed.obstacle.is_some() {
                spec.status.rehearsal = Some(Rehearsal::NotRehearsed(NOT_COUNTED.into()));
            }
        }
        self.reply.pause = longest.map(Pause::Seconds);
        longest.is_some()
    }

    /// The end of a rehearsal whose nodes have listened.
    pub(super) fn listen(&mut self) -> Result<Next> {
        let (cluster, mut refusals) = (self.snapshot()?, Refusals::default());
        for member in self
            .members
            .iter_mut()
            .filter(|it| !it.host.spec.tasks.is_empty())
        {
            let directory = (self.server, &mut self.owners);
            let findings = member.check_traffic(NodeTask::Listen, &self.run, directory);
            let (host, result) = (&mut member.host, NodeTask::Listen);
            let status = &mut host.spec.status;
            if !findings.refusals.is_empty() {
                status.rehearsal = Some(Rehearsal::Failed(Vec::new()));
            } else if status.traffic.before.is_none() {
                let error = host.results.get(&result).and_then(|it| it.error.clone());
                let reason = error.unwrap_or(NOT_COUNTED.into());
                status.rehearsal = Some(Rehearsal::NotRehearsed(reason));
            }
            refusals.add(&host.name, findings.refusals.clone());
            status.checks.extend(findings);
            host.spec.tasks.clear();
        }
        match refusals.is_empty() {
            true => self.sum_up_rehearsal(&cluster),
            false => self.refuse(&cluster, refusals),
        }
    }
}
