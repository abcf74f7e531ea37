//! `rehearse` and `verify`, which end with their plan and change nothing in the cluster.

use anyhow::Result;

use super::procedure::{Procedure, Words};
use super::{Member, Reconciler, Refusals, audit};
use crate::cluster::snapshot::Snapshot;
use crate::proxy_config::ProxyConfig;
use crate::rollout::comparison::{Candidate, Served};
use crate::rollout::lifecycle::{Event, State};
use crate::rollout::operation::Operation;
use crate::rollout::probe::{Origin, Rehearsal};
use crate::rollout::protocol::{Next, Stage};
use crate::rollout::run::{NodeTask, Run};
use crate::rollout::{messages, some_of, verdict};

pub struct Inspection;

impl Procedure for Inspection {
    fn words(&self, run: &Run) -> Words {
        let command = match run.operation {
            Operation::Verify => "verify",
            _ => "rehearse",
        };
        Words {
            change: format!("none, since {command} only probes"),
            done: String::new(),
            command: command.into(),
        }
    }
}

impl Member {
    /// Its probes in that task, beside those of the other nodes.
    pub fn compare(
        &self,
        task: NodeTask,
        served: &Served,
        run: &Run,
        config: Option<&ProxyConfig>,
    ) -> verdict::Verdict {
        let spec = &self.host.spec;
        let mut left_out = spec.addresses.clone();
        left_out.retain(|own| config.is_some_and(|known| !known.has_node_ports_on(*own)));
        served.judge(Candidate {
            seen: self.seen(task),
            sample: &run.samples[spec.sample],
            addresses: &spec.addresses,
            without_node_ports: &left_out,
        })
    }
}

impl Reconciler<'_> {
    pub(super) fn inspect(&mut self, cluster: &Snapshot) -> Result<Next> {
        let mut refusals = Refusals::default();
        for member in self.members.iter_mut() {
            member.note_what_was_not_tried(&self.run, NodeTask::Check);
            let (name, status) = (&member.host.name, &mut member.host.spec.status);
            verdict::check_rehearsal(status.rehearsal.as_ref(), &mut status.checks);
            refusals.add(name, status.checks.refusals.clone());
        }
        if !refusals.is_empty() && self.run.operation != Operation::Verify {
            return self.refuse(cluster, refusals);
        }
        if self.run.operation == Operation::Verify {
            self.compare_nodes(cluster)?;
            return self.end_inspection(cluster);
        }
        for member in self.members.iter_mut() {
            let answered = member.seen(NodeTask::Check).answered();
            member.host.spec.status.verified = answered.map(|it| it.origin).collect();
        }
        match self.await_listeners() {
            true => Ok(Stage::Listen.into()),
            false => self.sum_up_rehearsal(cluster),
        }
    }

    fn end_inspection(&mut self, cluster: &Snapshot) -> Result<Next> {
        let left_out = self.left_out(cluster)?;
        self.fail_for(&left_out);
        self.end(cluster)
    }

    pub(super) fn sum_up_rehearsal(&mut self, cluster: &Snapshot) -> Result<Next> {
        let has_passed = |it: &Member| it.host.spec.status.rehearsal == Some(Rehearsal::Passed);
        let answers_from =
            |member: &Member, origin| member.host.spec.status.verified.contains(&origin);
        let those = |wanted: &dyn Fn(&Member) -> bool| {
            let found = self.members.iter().filter(|it| wanted(it));
            Some(some_of(found.map(|it| &it.host.name))).filter(|it| !it.is_empty())
        };
        let served = format!(
            "The replacement serves {} of {} nodes by itself. Nothing was removed.",
            self.members.iter().filter(|it| has_passed(it)).count(),
            self.members.len()
        );
        let not_rehearsed = those(&|it| !has_passed(it)).map(|it| {
            format!(
                "NOT REHEARSED: {it}. A broken replacement there would show only in the removal."
            )
        });
        self.run.outcome.failed |= not_rehearsed.is_some() && !self.check_mode;
        let without_pod = those(&|it| has_passed(it) && !answers_from(it, Origin::Pod))
            .map(|it| format!("Not rehearsed from a pod: {it}."));
        let was_probed = |it: &Member| it.host.spec.status.rehearsal.is_some();
        let next = match those(&|it| was_probed(it) && !answers_from(it, Origin::Host)) {
            Some(silent) => format!(
                "No probe answers on {silent}, so do not go on. Fix that, or set unproxy_probe."
            ),
            None if those(&was_probed).is_none() => "No node was probed, so do not go on.".into(),
            None => "Next: ansible-playbook unproxy.kube.remove --check".into(),
        };
        let lines = [Some(served), not_rehearsed, without_pod, Some(next)];
        self.run.outcome.messages = lines.into_iter().flatten().collect();
        self.end_inspection(cluster)
    }

    fn compare_nodes(&mut self, cluster: &Snapshot) -> Result<()> {
        let all = || self.members.iter().map(|it| it.seen(NodeTask::Check));
        let served = Served::by(all());
        let tried = all().flat_map(|it| it.outcomes()).map(|it| &it.probe);
        let dead = served.dead_everywhere(tried).into_iter();
        let mut problems = Vec::from_iter(dead.map(|it| format!("{it} answers on no node.")));
        let config = cluster.config_in_force();
        for member in self.members.in_state_mut(State::Unchanged) {
            let mut verdict = member.compare(NodeTask::Check, &served, &self.run, config.as_ref());
            if let refusals @ [_, ..] = &member.host.spec.status.checks.refusals[..] {
                verdict = verdict::Verdict {
                    problems: refusals.iter().map(ToString::to_string).collect(),
                    ..Default::default()
                };
            }
            member.take(match verdict.problems.is_empty() {
                true => Event::Verify,
                false => Event::Fail,
            });
            let (name, status) = (&member.host.name, &mut member.host.spec.status);
            problems.extend(verdict.problems.iter().map(|it| format!("{name}: {it}")));
            status.problems = verdict.problems;
            status.verified = verdict.verified.iter().map(|it| it.origin).collect();
            status.not_verified.extend(verdict.not_verified);
            self.reply.verified.insert(name.clone(), verdict.verified);
        }
        let (sound, all) = (
            self.members.in_state(State::Done).count(),
            self.members.len(),
        );
        let mut lines = vec![format!("Services answer on {sound} of {all} nodes.")];
        let has_failed = sound < all || !problems.is_empty();
        lines.extend(problems);
        lines.extend(messages::reservations(
            self.members.iter().map(|it| &it.host),
        ));
        lines.extend(self.disagreements_of_inventory(cluster));
        lines.extend(audit::unfinished_rollout(self.server, cluster)?);
        (self.run.outcome.messages, self.run.outcome.failed) = (lines, has_failed);
        let is_half_done = !super::half_done(cluster).is_empty();
        self.run.outcome.failed |= is_half_done;
        Ok(())
    }
}
