//! The chains through which packets enter the iptables rules that a purge would remove.

use super::plan::Plan;
use super::{Policy, catalog};
use crate::model::{Backend, Chain, Family, NamedChains, Node};

/// The comment of the rule that turns packets back at an entrance.
pub const DETACHED: &str = "unproxy: detached";

/// A chain that the kept mode shares is none: that mode has rewritten it.
pub fn of(node: &Node, plan: &Plan, policy: &Policy) -> Vec<NamedChains> {
    // Without its guards, a load balancer's address would open the node's own ports.
    let needs_guards = plan.link.is_some() || !plan.addresses.is_empty();
    let mut found = Vec::new();
    for (table, doomed) in node.tables.iter().zip(&plan.tables) {
        let is_entrance = |chain: &&Chain| {
            catalog::proxy_chain(&table.name, &chain.name).is_some_and(|known| {
                known.is_entry
                    && !known.modes.iter().any(|mode| policy.keeps(*mode))
                    && !(needs_guards && catalog::IPVS_GUARDS.contains(&known.name))
                    && doomed.disconnects(table, known.name)
            })
        };
        let chains = table.chains.iter().filter(is_entrance);
        found.push(NamedChains {
            backend: table.backend,
            family: table.family,
            table: table.name.clone(),
            chains: chains.map(|it| it.name.clone()).collect(),
        });
    }
    found.retain(|it| !it.chains.is_empty());
    found
}

/// Every name that an entrance can have in this table.
pub fn known(backend: Backend, family: Family, table: String) -> NamedChains {
    let entries = catalog::CHAINS
        .iter()
        .filter(|it| it.is_entry && it.table == table);
    NamedChains {
        backend,
        family,
        chains: entries.map(|it| it.name.into()).collect(),
        table,
    }
}
