//! The batches of a run, and who probes whose node ports.

use anyhow::Result;

use super::{Member, Reconciler};
use crate::cluster::locking;
use crate::cluster::plans::Names;
use crate::rollout::check::{Check, Refusal};
use crate::rollout::lifecycle::State;
use crate::rollout::operation::Operation;
use crate::rollout::progress::{Change, Progress};
use crate::rollout::protocol::{Batching, Stage};
use crate::rollout::{batches, some_of};

impl Reconciler<'_> {
    pub(super) fn batches(&self) -> Vec<Vec<String>> {
        let restores = self.run.operation == Operation::Restore;
        let members = self.members.in_state(State::Pending).map(|member| {
            let given = member.settings.serial.as_deref();
            // Whoever restores may be in an outage, and waits for no batch unless asked to.
            let at_once = restores && given.is_none();
            batches::Member {
                item: member.host.name.clone(),
                progress: if at_once {
                    Progress::Untouched
                } else {
                    member.host.spec.progress
                },
                alone: member.host.control_plane && !at_once,
                sizes: match given {
                    Some(sizes) => sizes,
                    None if at_once => &[batches::ALL],
                    None => &batches::DEFAULT,
                },
            }
        });
        let (planned, most) = (batches::plan(members.collect()), self.most_hosts());
        let parts = planned.iter().flat_map(|it| it.chunks(most));
        parts.map(Vec::from).collect()
    }

    /// A play of the operator's makes one batch of all the pending hosts of this call. Its `serial`
    /// is the operator's word, unless `unproxy_serial` says otherwise.
    pub(super) fn oversized_batch(&self) -> Option<Refusal> {
        let pending = self.members.in_state(State::Pending);
        if self.call.batching == Batching::Planned
            || pending.clone().any(|it| it.changes(Change::HandOver))
        {
            return None;
        }
        let nodes = self.run.outcome.cluster.as_ref()?.nodes;
        let given = pending.clone().flat_map(|it| &it.settings.serial);
        let allowed = given.map(|sizes| batches::largest(sizes, nodes)).min();
        let problem = if self.call.lacks_serial && self.batches().len() > 1 {
            "this play has no serial".into()
        } else {
            let most = allowed.filter(|most| pending.clone().count() > *most)?;
            format!("this play's serial is above the {most} of unproxy_serial")
        };
        let hosts = some_of(pending.map(|it| &it.host.name));
        Some(Refusal {
            check: Check::Settings,
            problem: format!("{problem}, so it would change {hosts} at once"),
            remedy: "Give the play a smaller serial, such as [1, \"25%\"], or import the playbook in place of the role".into(),
        })
    }

    pub(super) fn most_hosts(&self) -> usize {
        let pending = self.members.in_state(State::Pending);
        let probes = pending.map(|it| it.probes(&self.run).len()).max();
        batches::most_hosts(probes.unwrap_or_default())
    }

    pub(super) fn schedule(&mut self, batches: Vec<Vec<String>>) -> Result<()> {
        self.run.largest_batch = batches.iter().map(Vec::len).max().unwrap_or_default();
        self.choose_peers(&batches);
        self.reply.batches = Some(batches);
        let prepares = self
            .members
            .in_state(State::Pending)
            .any(Member::is_prepared);
        self.run.prepares = prepares;
        for member in self.members.in_state_mut(State::Pending) {
            member.host.spec.tasks = Stage::Begin.node_tasks().into();
        }
        // The Lease must now outlast such a batch.
        if self.run.holds_lock {
            locking::take(self.server, &self.claim())?;
        }
        Ok(())
    }

    /// Best is a host of another batch, since the node's own batch may fail with it.
    pub(super) fn choose_peers(&mut self, batches: &[Vec<String>]) {
        const MOST_PEERS: usize = 3;

        let up: Vec<_> = self
            .members
            .iter()
            .filter(|it| it.is_up())
            .map(|it| it.host.name.clone())
            .collect();
        for batch in batches {
            let batch: Names = batch.iter().cloned().collect();
            let all = || up.iter().chain(&self.run.peers);
            let outside = Vec::from_iter(all().filter(|it| !batch.contains(*it)).take(MOST_PEERS));
            for Member { host, settings } in self
                .members
                .iter_mut()
                .filter(|it| batch.contains(&it.host.name))
            {
                let inside = batch.iter().find(|it| **it != host.name);
                host.spec.peers = match &settings.probe_from {
                    Some(given) => vec![given.clone()],
                    None => outside.iter().copied().chain(inside).cloned().collect(),
                };
            }
        }
    }
}
