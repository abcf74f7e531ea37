//! Kubespray's inventory beside the cluster: what a change needs of it, and where the two disagree.

use std::collections::BTreeSet;

use super::{Reconciler, felix};
use crate::cluster::checks::{Check, Findings, some_of};
use crate::cluster::snapshot::Snapshot;
use crate::network_plugins::felix::{Edit, Move, Place};
use crate::rollout::kubespray::{Inventory, Lacking};
use crate::rollout::operation::Operation;
use crate::rollout::plugin::Traits;
use crate::rollout::run::Run;

impl Reconciler<'_> {
    /// Returns what to print after the refusals: the lines that answer them all.
    pub(super) fn check_inventory(
        &mut self,
        cluster: &Snapshot,
        findings: &mut Findings,
    ) -> Vec<String> {
        let shows = self.members.show_kubespray(cluster);
        let moves = felix::moves(self.view(cluster), self.run.goal());
        let mut lines = BTreeSet::new();
        for (member, felix) in self.members.iter_mut().zip(moves) {
            if member.is_kubesprays(shows) {
                let spec = &mut member.host.spec;
                let mut found = check(&member.settings.inventory, &self.run, &spec.plugin, felix);
                spec.status
                    .checks
                    .refusals
                    .append(&mut found.findings.refusals);
                findings.extend(found.findings);
                if member.settings.checks(Check::Inventory) {
                    lines.append(&mut found.lines);
                }
            }
        }
        let heading =
            "Put these lines in group_vars/k8s_cluster, in place of any that set the same:";
        let heading = (!lines.is_empty()).then(|| heading.to_owned());
        heading.into_iter().chain(lines).collect()
    }

    pub(super) fn disagreements_of_inventory(&self, cluster: &Snapshot) -> BTreeSet<String> {
        let shows = self.members.show_kubespray(cluster);
        let members = self.members.iter().filter(|it| it.is_kubesprays(shows));
        let hosts = members.map(|it| (&it.settings.inventory, &it.host.spec.plugin));
        disagreements(cluster, hosts)
    }
}

/// From each host's inventory, and the network plugin on its node.
pub fn disagreements<'a>(
    cluster: &Snapshot,
    hosts: impl Iterator<Item = (&'a Inventory, &'a Traits)>,
) -> BTreeSet<String> {
    let mode = match (cluster.daemon_set(), cluster.proxy_config()) {
        (None, _) => None,
        (Some(_), Ok(Some(config))) => Some(cluster.mode_of(&config)),
        // Kubespray's kube-proxy has kubeadm's ConfigMap.
        _ => return BTreeSet::new(),
    };
    let lines = hosts.flat_map(|(inventory, plugin)| inventory.disagreements(mode, plugin));
    lines.collect()
}

fn check(inventory: &Inventory, run: &Run, plugin: &Traits, felix: Option<Move>) -> Lacking {
    let mut found = Lacking::default();
    inventory.check_overrides(&run.overrides, &mut found);
    match (run.operation, run.goal()) {
        (Operation::Remove, _) => inventory.check_removal(plugin, &mut found),
        (Operation::Switch, Some(to)) => {
            inventory.check_switch(to, &mut found);
            inventory.check_side_effects(
                run.configured_mode.unwrap_or(to),
                to,
                &mut found.findings,
            );
            if let Some(Move {
                to,
                edit:
                    Some(Edit {
                        place: Place::Variable { .. },
                        ..
                    }),
                ..
            }) = felix
            {
                inventory.check_felix(to, &mut found);
            }
        }
        // It may be ending an outage, so no inventory holds it up.
        (Operation::Restore, Some(_)) => {
            let refused = std::mem::take(&mut found);
            let remedy = format!("In group_vars/k8s_cluster, set {}", some_of(refused.lines));
            let problems = refused.findings.refusals.into_iter();
            let lines = problems.map(|it| format!("{}. {remedy}.", it.problem));
            let lines = lines.chain(refused.findings.warnings);
            for line in lines.chain(inventory.disagreements(run.mode, plugin)) {
                found.findings.warn(line);
            }
        }
        _ => {}
    }
    found
}
