//! What follows the last batch.

use anyhow::Result;

use crate::cluster::objects::Node;
use crate::cluster::plans::Plan;
use crate::cluster::reconcile::left_out::LeftOut;
use crate::cluster::reconcile::{Reconciler, half_done, uncordon};
use crate::cluster::snapshot::Snapshot;
use crate::rollout::lifecycle::{Event, State};
use crate::rollout::messages::{self, MOVED, REVERTED, RUN_AGAIN};
use crate::rollout::progress::{Change, Progress};
use crate::rollout::protocol::{Next, Stage};
use crate::rollout::{batches, some_of};

impl Reconciler<'_> {
    pub fn finish(&mut self) -> Result<Next> {
        let mut cluster = self.snapshot()?;
        self.fail_what_was_undone(&cluster)?;
        if self.run.outcome.failed {
            return Ok(Stage::Stop.into());
        }
        // The last steps take away the labels that show who is finished.
        let left_out = self.left_out(&cluster)?;
        let mut plan = self.procedure.last_steps(self.view(&cluster))?;
        plan.findings.skip(&self.members.skipped());
        if !plan.findings.refusals.is_empty() {
            return self.refuse(&cluster, plan.findings.refusals.into());
        }
        plan.steps.splice(..0, uncordon(&cluster));
        let changes = plan.changes_anything();
        self.apply_or_fail(&plan)?;
        if changes {
            cluster = self.snapshot()?;
        }
        if self.run.outcome.failed {
            self.run.outcome.fail([RUN_AGAIN.into()]);
            return self.end(&cluster);
        }
        if let Some(standing) = self.procedure.standing(self.view(&cluster))? {
            if standing.hands_over && self.plan_hand_over(&cluster)? {
                return Ok(self.next_batch());
            }
            (plan.pending, plan.outcome) = (standing.pending, standing.outcome);
        }
        if self.run.final_mode.is_some() && plan.pending.is_empty() {
            return Ok(self.begin_second_part(&plan.outcome));
        }
        let waits =
            |mode| format!("{mode} mode follows once every Node has finished the first part");
        self.run.unmet.extend(self.run.final_mode.map(waits));
        let of_felix = self.release_felix()?;
        if self.run.outcome.failed {
            self.run.outcome.fail([RUN_AGAIN.into()]);
            return self.end(&cluster);
        } else if plan.pending.is_empty() && !of_felix.is_empty() {
            plan.outcome += &format!(", but Felix has yet to follow on {}", some_of(&of_felix));
            plan.pending.extend(of_felix);
        }
        self.sum_up(if changes { "is now" } else { "is" }, &plan, &left_out);
        if changes || self.run.hosts_done > 0 {
            self.look_back(&cluster);
        }
        self.fail_for(&left_out);
        self.end(&cluster)
    }

    /// It is a run of its own under the same Lease, from the survey on.
    fn begin_second_part(&mut self, outcome: &str) -> Next {
        let line = format!("The first part is done: kube-proxy is {outcome}.");
        self.reply.progress.push(line);
        (
            self.run.is_second_part,
            self.run.hosts_done,
            self.run.had_affinity,
        ) = (true, 0, false);
        for spec in self.members.iter_mut().map(|it| &mut it.host.spec) {
            spec.proxy = None;
            spec.earlier_purges.clone_from(&spec.status.purges);
        }
        Stage::Survey.into()
    }

    /// False if no host can be handed to kubeadm's DaemonSet now.
    fn plan_hand_over(&mut self, cluster: &Snapshot) -> Result<bool> {
        if self.call.actors == 0 || !half_done(cluster).is_empty() {
            return Ok(false);
        }
        self.update_specs(cluster)?;
        self.sample()?;
        for member in self.members.iter_mut() {
            let is_up = member.node(cluster).is_some_and(Node::is_ready);
            if is_up && member.host.spec.progress == Progress::Finished {
                member.take(Event::Schedule);
                (member.host.spec.change, member.host.spec.felix) = (Some(Change::HandOver), None);
            } else {
                member.take(Event::Unschedule);
            }
        }
        let at_most = [batches::Size::Hosts(self.call.actors)];
        let rounds = self.batches().into_iter();
        let rounds = Vec::from_iter(rounds.flat_map(|it| batches::cut(it, &at_most)));
        let goes_on = !rounds.is_empty() || self.run.to_go == 0;
        if goes_on {
            self.schedule(rounds)?;
        }
        Ok(goes_on)
    }

    /// A host is `done` only while the live objects say so.
    pub(super) fn fail_what_was_undone(&mut self, cluster: &Snapshot) -> Result<()> {
        let undone =
            &self.procedure.undone(self.view(cluster))? & &self.members.nodes_in(State::Done);
        let problem = if self.is_reverted(cluster) {
            REVERTED
        } else {
            MOVED
        };
        let mut hosts = Vec::new();
        for member in self.members.in_state_mut(State::Done) {
            if undone.contains(&member.host.spec.node) {
                member.take(Event::Fail);
                member.host.spec.status.problems.push(problem.into());
                hosts.push(member.host.name.clone());
            }
        }
        if !hosts.is_empty() {
            let line = format!("No longer done: {}: {problem}.", some_of(hosts));
            self.run.outcome.fail([line]);
        }
        Ok(())
    }

    pub(super) fn sum_up(&mut self, verb: &str, plan: &Plan, left_out: &LeftOut) {
        let mut lines = vec![format!("kube-proxy {verb} {}.", plan.outcome)];
        let kept = plan.kept.iter();
        lines.extend(kept.map(|it| format!("Kept {}: {}", it.object, it.reason)));
        let hosts = self.members.iter().map(|it| &it.host);
        lines.extend(messages::reservations(hosts));
        if !plan.pending.is_subset(&left_out.nodes()) && !self.check_mode {
            let command = self.procedure.words(&self.run).command;
            lines.push(format!("Next, for the nodes that are not in this run: ansible-playbook unproxy.kube.{command}"));
        }
        self.run.outcome.messages = lines;
    }
}
