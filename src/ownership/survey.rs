//! What a node's state says about the kube-proxy that wrote it.

use std::collections::BTreeSet;

use super::frontends::{self, Frontends};
use super::ipvs::Verdict;
use super::plan::Plan;
use super::{Mode, Policy, catalog};
use crate::model::{Backend, Chain, Family, Frontend, Node, Portal, Table, VirtualService};

/// The modes that left something, and the backends that hold it. A chain that two modes share,
/// or that a kubelet may own, shows neither mode.
pub fn modes_and_backends(node: &Node, plan: &Plan) -> (BTreeSet<Mode>, BTreeSet<Backend>) {
    let (mut modes, mut backends) = (BTreeSet::new(), BTreeSet::new());
    for (table, doomed) in node.tables.iter().zip(&plan.tables) {
        let known = table
            .chains
            .iter()
            .filter_map(|chain| catalog::proxy_chain(&table.name, &chain.name));
        let shown: BTreeSet<_> = known
            .filter(|it| it.modes.len() == 1)
            .map(|it| it.modes[0])
            .collect();
        if !shown.is_empty() || !doomed.is_empty() {
            backends.insert(table.backend);
        }
        modes.extend(shown);
    }
    if !node.native_tables.is_empty() {
        modes.insert(Mode::Nftables);
        backends.insert(Backend::Nft);
    }
    let has_sets = node
        .sets
        .iter()
        .any(|set| catalog::proxy_set(&set.name).is_some());
    if has_sets || node.ipvs_link.is_some_and(|link| link.is_dummy) || !plan.services.is_empty() {
        modes.insert(Mode::Ipvs);
    }
    (modes, backends)
}

/// A family in which the plan removes Services, and the kept mode has none yet.
pub fn family_left_unserved(node: &Node, plan: &Plan, policy: &Policy) -> Option<Family> {
    let families = |all: &Frontends| all.iter().map(Frontend::family).collect::<BTreeSet<_>>();
    let served = families(&frontends::of_kept_mode(node, policy));
    (&families(&plan.removed_frontends) - &served).pop_first()
}

/// The families in which the tables that were read have another owner's nat rule.
pub fn families_with_other_nat(node: &Node) -> BTreeSet<Family> {
    let has_one = |table: &&Table| {
        let chains = table.chains.iter();
        let others = chains.filter(|chain| {
            chain.rules.is_some() && catalog::proxy_chain(&table.name, &chain.name).is_none()
        });
        others
            .flat_map(Chain::rules)
            .any(|it| it.translates || it.translates_source)
    };
    node.tables
        .iter()
        .filter(has_one)
        .map(|it| it.family)
        .collect()
}

/// The IPVS services that are another balancer's, and whether the operator's ranges cover each.
/// Those that they do not cover come first.
pub fn foreign_services(node: &Node, plan: &Plan, policy: &Policy) -> Vec<(VirtualService, bool)> {
    let is_foreign = |service: &&VirtualService| {
        !matches!(
            plan.evidence.judge(**service, policy),
            Verdict::Goes(_) | Verdict::Excluded { proven: true, .. }
        )
    };
    let is_covered = |service: &VirtualService| matches!(service, VirtualService::Portal(it) if policy.exclude.contains(it.address) || policy.shared.contains(it.address));
    let mut found: Vec<_> = node
        .services
        .iter()
        .filter(is_foreign)
        .map(|it| (*it, is_covered(it)))
        .collect();
    found.sort_by_key(|(_, covered)| *covered);
    found
}

/// Tells whether state of a mode that is not kept could answer a connection to a target.
pub fn served_by_proxy(node: &Node, plan: &Plan, policy: &Policy) -> impl Fn(Portal) -> bool {
    let mut served = Frontends::new();
    if !policy.keeps(Mode::Iptables) {
        served.extend(
            node.tables
                .iter()
                .flat_map(frontends::in_table)
                .map(|(_, _, frontend)| frontend),
        );
    }
    if !policy.keeps(Mode::Nftables) {
        served.extend(node.native_tables.iter().flat_map(|table| &table.frontends));
    }
    // A service that nothing shows to be kube-proxy's counts too: a probe must not pass by mistake.
    let in_ipvs: BTreeSet<_> = node
        .services
        .iter()
        .filter_map(VirtualService::portal)
        .collect();
    move |target| {
        let by_ipvs = in_ipvs.contains(&target) || plan.evidence.bound.contains(&target.address);
        plan.still_served.local.reaches(target, &served)
            || by_ipvs && !policy.keeps(Mode::Ipvs) && !plan.evidence.is_routers(target)
    }
}
