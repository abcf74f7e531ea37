//! Felix's part in a run. It changes its backend in the same batch as kube-proxy, and goes back
//! with it.

use std::collections::BTreeMap;

use anyhow::Result;

use super::procedure::View;
use super::{Member, Reconciler};
use crate::cluster::checks::replacement::calico::backend::{self, Choice, Felix};
use crate::cluster::fetch::Scope;
use crate::cluster::plans::felix::{self, Setting};
use crate::cluster::plans::switch::under_way;
use crate::cluster::plans::{Plan, Step};
use crate::cluster::preflight;
use crate::cluster::snapshot::Snapshot;
use crate::network_plugins::felix::{Backend, Edit, Move};
use crate::ownership::Mode;
use crate::rollout::check::Findings;
use crate::rollout::lifecycle::State;
use crate::rollout::listed;
use crate::rollout::operation::Operation;
use crate::rollout::progress::Change;

/// Each member's, in their order, if kube-proxy goes to that mode. `None` is for a removal.
pub fn moves(view: View, mode: Option<Mode>) -> Vec<Option<Move>> {
    moves_of(backend::read(view.cluster), view, mode)
}

fn moves_of(
    mut found: BTreeMap<String, Felix>,
    view: View,
    mode: Option<Mode>,
) -> Vec<Option<Move>> {
    let run = view.run;
    let interim = under_way(view.cluster)
        .unwrap_or_default()
        .map(|it| it.mode);
    let modes = [run.configured_mode, interim, mode];
    let has_a_table = modes.contains(&Some(Mode::Nftables));
    // A run that only changes settings, or undoes a switch, begins no move.
    let is_asked = match run.configured_mode == mode {
        true => interim.is_none() && view.members.settings().overrides.is_empty(),
        false => true,
    };
    let to = Backend::of(mode);
    let of_member = |member: &Member| {
        let edit = match found.remove(&member.host.spec.node)?.choice {
            Choice::KubeProxys if has_a_table => None,
            Choice::Fixed {
                backend,
                before,
                place,
            } if run.operation == Operation::Switch
                && member.settings.moves_felix
                && (has_a_table && is_asked || before.is_some()) =>
            {
                Some(Edit {
                    place: place.ok()?,
                    from: [Some(backend), before]
                        .into_iter()
                        .flatten()
                        .find(|it| *it != to)?,
                    is_made: backend == to,
                })
            }
            _ => return None,
        };
        Some(Move { to, edit })
    };
    view.members.iter().map(of_member).collect()
}

fn unfinished(cluster: &Snapshot, mode: Option<Mode>) -> impl Iterator<Item = String> {
    let all = backend::read(cluster);
    let has_begun = |felix: &Felix| {
        matches!(
            felix.choice,
            Choice::Fixed {
                before: Some(_),
                ..
            }
        )
    };
    let any_begun = all.values().any(has_begun);
    all.into_iter()
        .filter_map(move |(node, felix)| match felix.choice {
            Choice::Fixed { backend, .. } if any_begun && backend != Backend::of(mode) => {
                Some(node)
            }
            _ => None,
        })
}

impl Member {
    pub(super) fn felix_edit(&self) -> Option<&Edit> {
        self.host.spec.felix.as_ref()?.edit.as_ref()
    }

    /// The change that undoes its own, if there is anything better to go back to.
    pub(super) fn way_back(&self) -> Option<Change> {
        let spec = &self.host.spec;
        let own = spec.change?.rollback(spec.progress);
        own.or(self.felix_edit().map(|_| Change::SwitchBack))
    }
}

impl Reconciler<'_> {
    /// For a snapshot that has the network plugin's settings.
    pub(super) fn note_felix(&mut self, cluster: &Snapshot) {
        let all = backend::read(cluster);
        for member in self.members.iter_mut() {
            let spec = &mut member.host.spec;
            spec.felix_signs = all.get(&spec.node).and_then(|it| it.signs.clone());
        }
        let moves = moves_of(all, self.view(cluster), self.run.mode);
        let interim = under_way(cluster).unwrap_or_default().map(|it| it.mode);
        let hands_over = interim.is_some() && interim == self.run.configured_mode;
        for (member, found) in self.members.iter_mut().zip(moves) {
            // In the last round of a switch Felix has moved, and no rollback takes it back.
            let is_due = |it: &Move| !hands_over || it.edit.as_ref().is_some_and(|it| !it.is_made);
            member.host.spec.felix = found.filter(is_due);
        }
        self.run.edits_felix = self.members.iter().any(|it| it.felix_edit().is_some())
            || !felix::release(cluster).is_empty();
    }

    /// By the last mode, so that the first part of a switch does not begin in vain. Returns the
    /// plan's line.
    pub(super) fn check_felix(
        &mut self,
        cluster: &Snapshot,
        findings: &mut Findings,
    ) -> Option<String> {
        let (goal, from) = (self.run.goal(), self.run.configured_mode);
        let moves = moves(self.view(cluster), goal);
        let mut moving = Vec::new();
        for (member, found) in self.members.iter_mut().zip(&moves) {
            let is_due = member.is(State::Pending) && !member.changes(Change::HandOver);
            let Some(found) = found.as_ref().filter(|_| is_due) else {
                continue;
            };
            moving.push(member.host.name.clone());
            let mut own = member.checked().map(|it| it.if_felix_moves.clone());
            let mut own = own
                .take_if(|_| found.to == Backend::Nftables)
                .unwrap_or_default();
            if member.host.spec.felix_signs.is_none() {
                backend::refuse_appended_rules(&mut own);
            }
            // Nothing may stand in the way of going back.
            if member.changes(Change::SwitchBack) || member.changes(Change::Restore) {
                own.refusals
                    .into_iter()
                    .for_each(|it| findings.warn(it.problem));
            } else {
                member.host.spec.status.checks.extend(own);
            }
        }
        if [from, goal].contains(&Some(Mode::Nftables)) {
            let is_left_alone = |node: &str| {
                let mut members = self.members.iter();
                members.any(|it| it.host.spec.node == node && !it.settings.moves_felix)
            };
            let sees_to = |node: &str, felix: &Felix| match &felix.choice {
                Choice::KubeProxys => true,
                Choice::Fixed { place, .. } => place.is_ok() || is_left_alone(node),
            };
            backend::advise(cluster, goal, sees_to, findings);
        }
        let backend = Backend::of(goal).name();
        Some(format!(
            "Calico: Felix moves to {backend} too, on {}",
            listed(moving)?
        ))
    }

    /// For the hosts whose batch begins, or for those that are rolled back.
    pub(super) fn felix_steps(&self, cluster: &Snapshot, state: State) -> Vec<Step> {
        let settings = self.members.in_state(state).filter_map(|member| {
            let (spec, edit) = (&member.host.spec, member.felix_edit()?);
            let to = match state {
                State::RollingBack => edit.from,
                _ => spec.felix.as_ref()?.to,
            };
            Some(Setting {
                node: &spec.node,
                place: &edit.place,
                from: edit.from,
                to,
            })
        });
        felix::set(cluster, &Vec::from_iter(settings))
    }

    /// At the end of a run. Returns the Nodes on which a move that has begun is still to come.
    pub(super) fn release_felix(&mut self) -> Result<Vec<String>> {
        if !self.run.edits_felix {
            return Ok(Vec::new());
        }
        let needs = preflight::needs(Operation::Switch);
        let cluster = self.server.snapshot(&Scope::Cluster, needs)?;
        // The rollback of a node that is half done needs to know what Felix had before.
        if super::half_done(&cluster).is_empty() {
            self.apply_or_fail(&Plan::from(felix::release(&cluster)))?;
        }
        Ok(unfinished(&cluster, self.run.mode).collect())
    }
}
