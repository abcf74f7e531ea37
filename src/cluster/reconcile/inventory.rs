//! Kubespray's inventory beside the cluster: what a change needs of it, and where the two disagree.

use std::collections::BTreeSet;

use super::Reconciler;
use crate::cluster::checks::Findings;
use crate::cluster::snapshot::Snapshot;
use crate::rollout::kubespray::Inventory;
use crate::rollout::operation::Operation;
use crate::rollout::plugin::Traits;
use crate::rollout::run::Run;

impl Reconciler<'_> {
    pub(super) fn check_inventory(&mut self, cluster: &Snapshot, findings: &mut Findings) {
        let shows = self.members.show_kubespray(cluster);
        for member in self.members.iter_mut().filter(|it| it.is_kubesprays(shows)) {
            let spec = &mut member.host.spec;
            let mut found = check(&member.settings.inventory, &self.run, &spec.plugin);
            spec.status.checks.refusals.append(&mut found.refusals);
            findings.extend(found);
        }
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

fn check(inventory: &Inventory, run: &Run, plugin: &Traits) -> Findings {
    let mut found = Findings::default();
    inventory.check_overrides(&run.overrides, &mut found);
    match (run.operation, run.mode) {
        (Operation::Remove, _) => inventory.check_removal(plugin, &mut found),
        (Operation::Switch, Some(to)) => {
            inventory.check_switch(to, &mut found);
            inventory.check_side_effects(run.configured_mode.unwrap_or(to), to, &mut found);
        }
        // It may be ending an outage, so no inventory holds it up.
        (Operation::Restore, Some(_)) => {
            let refusals = std::mem::take(&mut found.refusals).into_iter();
            let lines = refusals.map(|it| format!("{}. {}.", it.problem, it.remedy));
            for line in lines.chain(inventory.disagreements(run.mode, plugin)) {
                found.warn(line);
            }
        }
        _ => {}
    }
    found
}
