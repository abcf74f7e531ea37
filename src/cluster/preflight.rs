//! Each operation's one list of checks, for its module and its playbook alike. What keeps a plan
//! from being made at all, such as another owner, is refused in `plans`.

use super::checks::{Check, Findings, hazards, replacement};
use super::objects::Node;
use super::plans::Plan;
use super::plans::ipvs_guard::Guard;
use super::plans::switch::{Phase, Switch};
use super::server::Needs;
use super::snapshot::Snapshot;
use crate::ownership::Mode;
use crate::rollout::gapless::Occasion;
use crate::rollout::operation::Operation;

/// What the operation's checks read.
pub fn needs(operation: Operation) -> Needs {
    Needs {
        replacements: operation == Operation::Remove,
        hazards: !operation.only_looks(),
    }
}

/// The nodes that are about to depend on the replacement, and have not skipped its check.
#[derive(Default)]
pub struct Dependants<'a> {
    pub on_present_agents: Vec<&'a Node>,
    /// A stale agent there is yet to be restarted.
    pub on_restarted_agents: Vec<&'a Node>,
    /// Whether the caller puts kube-proxy back on a node that fails.
    pub may_roll_back: bool,
}

impl Dependants<'_> {
    /// A rollout repeats this for each batch.
    pub fn check(&self, cluster: &Snapshot, findings: &mut Findings) {
        replacement::check(cluster, &self.on_present_agents, findings);
        replacement::check_with_restarts(cluster, &self.on_restarted_agents, findings);
        let all = [&self.on_present_agents[..], &self.on_restarted_agents].concat();
        match self.may_roll_back {
            true => replacement::check_rollback(cluster, &all, findings),
            false => replacement::warn_of_no_rollback(cluster, &all, findings),
        }
    }
}

pub fn removal(cluster: &Snapshot, dependants: &Dependants, skipped: &[&str], plan: &mut Plan) {
    dependants.check(cluster, &mut plan.findings);
    if !cluster.has_kube_proxy() || plan.steps.is_empty() {
        return;
    }
    hazards::check(cluster, None, &mut plan.findings);
    if dependants.may_roll_back {
        Guard::of_a_rollback(cluster).check(Occasion::Rollback, &mut plan.findings);
    }
    if plan.pending.is_empty() && !Check::Replacement.is_among(skipped) {
        replacement::check_for_new_nodes(cluster, &mut plan.findings);
    }
}

pub fn switch(cluster: &Snapshot, switch: &Switch, plan: &mut Plan) {
    if switch.phase == Phase::Forward && !plan.steps.is_empty() {
        hazards::check(cluster, Some(switch.wanted_config()), &mut plan.findings);
    }
}

/// For a module, which changes only kube-proxy. `to` is the new mode, or `None` for a removal.
pub fn advise_on_felix(cluster: &Snapshot, to: Option<Mode>, plan: &mut Plan) {
    let config = cluster.proxy_config().ok().flatten();
    let from = config
        .filter(|_| cluster.daemon_set().is_some())
        .map(|it| cluster.mode_of(&it));
    if from != to && [from, to].contains(&Some(Mode::Nftables)) {
        replacement::calico::backend::advise(cluster, to, |_, _| false, &mut plan.findings);
    }
}

pub fn restore(cluster: &Snapshot, nodes: &[&Node], mode: Option<Mode>, plan: &mut Plan) {
    if !plan.steps.is_empty() {
        replacement::check_restore(cluster, nodes, mode, &mut plan.findings);
        let saved = cluster.proxy_config().ok().flatten();
        if mode == Some(Mode::Nftables) && saved.map(|it| cluster.mode_of(&it)) != mode {
            hazards::nftables::check(cluster, &mut plan.findings);
        }
    }
}
