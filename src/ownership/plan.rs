//! All that one purge removes, as data. Check mode, `--diff` and the real run share it.

use std::collections::BTreeSet;

use super::chains::{self, TablePlan};
use super::frontends::{self, Frontends, LocalAddresses, StillServed};
use super::ipvs::{self, Evidence};
use super::sets::{self, Users};
use super::{Mode, Notes, Policy, accepts, catalog};
use crate::model::{Address, Family, Frontend, IpSet, Link, Node, Portal, VirtualService};

/// Whose work is planned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Netfilter,
    Ipvs,
    /// That of the two purges together.
    Both,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// In step with the node's tables, or empty.
    pub tables: Vec<TablePlan>,
    pub native_tables: Vec<Family>,
    /// Done before kubelet's guard against the hole that this sysctl opens goes.
    pub close_localnet: bool,
    pub services: Vec<Portal>,
    pub link: Option<Link>,
    pub addresses: Vec<Address>,
    pub sets: Vec<String>,
    pub counters: Vec<String>,

    pub removed_frontends: Frontends,
    pub still_served: StillServed,
    pub evidence: Evidence,
    /// kube-proxy's sets that stay because something uses them.
    pub sets_in_use: BTreeSet<String>,
    /// The other purge has work left that this one depends on.
    pub awaits_other_purge: bool,
    /// A set or counter stays only for a reference that may be on its way out.
    pub has_unseen_users: bool,
    /// Some chains were not seen, so another plan must follow.
    pub is_partial: bool,
    pub notes: Notes,
}

impl Plan {
    pub fn new(node: &Node, policy: &Policy, scope: Scope) -> Self {
        let mut plan = Self {
            evidence: Evidence::of(node),
            is_partial: node.tables.iter().any(|it| it.is_partial),
            ..Self::default()
        };
        let mut rule_notes = Notes::default();
        let judge = |table| chains::judge(table, policy, &node.mark_users, &mut rule_notes);
        let tables: Vec<_> = node.tables.iter().map(judge).collect();
        if scope != Scope::Ipvs {
            plan.notes = rule_notes;
            plan.add_side_effects_of(&tables, node, policy);
        }
        plan.notes.warnings.extend(policy.warning.clone());
        let whole_node = policy.only_backend.is_none();
        if whole_node && scope != Scope::Ipvs {
            plan.add_native_tables(node, policy);
            plan.add_counters(node, policy, &tables);
        }
        if whole_node && !policy.keeps(Mode::Ipvs) {
            plan.add_ipvs(node, policy, scope);
            plan.add_sets(node, &tables, scope);
        }
        if scope != Scope::Ipvs {
            plan.tables = tables;
        }
        plan.sort_frontends(node);
        plan
    }

    pub fn is_empty(&self) -> bool {
        self.tables.iter().all(TablePlan::is_empty)
            && self.native_tables.is_empty()
            && self.services.is_empty()
            && self.link.is_none()
            && self.addresses.is_empty()
            && self.sets.is_empty()
            && self.counters.is_empty()
    }

    fn add_side_effects_of(&mut self, tables: &[TablePlan], node: &Node, policy: &Policy) {
        for (table, plan) in node.tables.iter().zip(tables) {
            let goes = |chain: &str| plan.disconnects(table, chain);
            self.notes
                .warnings
                .extend(accepts::relied_on(node, table, goes));
        }
        let mut planned = node.tables.iter().zip(tables);
        if planned.any(|(table, plan)| plan.disconnects(table, catalog::MARK_MASQ)) {
            self.notes.warnings.extend(chains::unread_configs(node));
        }
        if policy.kubelet && node.routes_localnet {
            self.close_localnet = !tables.iter().all(TablePlan::is_empty);
            if !self.close_localnet {
                self.notes.warnings.push(format!(
                    "{} is on, so neighbours can reach 127.0.0.1 unless a rule stops them. It stays on, \
                     since no chain shows that kube-proxy or kubelet set it",
                    catalog::ROUTE_LOCALNET
                ));
            }
        }
    }

    fn add_native_tables(&mut self, node: &Node, policy: &Policy) {
        for table in node
            .native_tables
            .iter()
            .filter(|_| !policy.keeps(Mode::Nftables))
        {
            if table.locked {
                let object = format!("table {} {}", table.family, table.name);
                self.notes
                    .keep(object, "a running program has made itself its owner");
            } else {
                self.native_tables.push(table.family);
            }
        }
    }

    fn add_counters(&mut self, node: &Node, policy: &Policy, tables: &[TablePlan]) {
        let ours = node
            .counters
            .iter()
            .filter(|it| catalog::COUNTERS.contains(&it.name.as_str()));
        for counter in ours.filter(|_| !policy.keeps(Mode::Iptables)) {
            let users =
                Users::among_rules(&counter.name, counter.references, node, tables, |rule| {
                    &rule.counters
                });
            self.has_unseen_users |= users.unseen > 0;
            if users.release(&format!("nfacct counter {}", counter.name), &mut self.notes) {
                self.counters.push(counter.name.clone());
            }
        }
    }

    fn add_ipvs(&mut self, node: &Node, policy: &Policy, scope: Scope) {
        let going = self.evidence.going(&node.services, policy);
        if scope == Scope::Netfilter {
            self.awaits_other_purge = !going.is_empty();
        } else {
            self.services = going;
            (self.link, self.addresses) = ipvs::judge_link(node, policy, &mut self.notes);
            self.evidence
                .explain(&node.services, policy, &mut self.notes);
        }
    }

    fn add_sets(&mut self, node: &Node, tables: &[TablePlan], scope: Scope) {
        let mut abandoned = Vec::new();
        for set in &node.sets {
            let object = format!("ipset {}", set.name);
            if catalog::proxy_set(&set.name).is_none() {
                if catalog::looks_like_ours(&set.name) {
                    self.notes
                        .keep(object, "no known release of kube-proxy makes this set");
                }
                continue;
            }
            let users = Users::of_set(set, node, tables);
            self.has_unseen_users |= users.unseen > 0;
            let released = users.release(&object, &mut self.notes);
            self.sets_in_use
                .extend((!released).then(|| set.name.clone()));
            if scope == Scope::Ipvs && users.going > 0 {
                self.awaits_other_purge = true;
            } else if released {
                self.sets.push(set.name.clone());
            }
            if scope != Scope::Ipvs && users.going > 0 {
                abandoned.push(&set.name);
            }
        }
        if scope == Scope::Netfilter && self.awaits_other_purge && !self.sets.is_empty() {
            let reason = "they show which IPVS services are kube-proxy's; ipvs_purge removes both";
            self.notes.keep(
                format!("{} ipsets of kube-proxy's", self.sets.len()),
                reason,
            );
            self.sets.clear();
        }
        let ends_here =
            |set: &IpSet| self.sets.contains(&set.name) || abandoned.contains(&&set.name);
        self.removed_frontends
            .extend(sets::frontends(&node.sets, ends_here));
    }

    /// Every frontend on the node is either removed by this plan or still served after it.
    fn sort_frontends(&mut self, node: &Node) {
        let (mut removed, mut served) = (Vec::new(), Vec::new());
        let mut sort = |frontend, goes| {
            if goes {
                removed.push(frontend)
            } else {
                served.push(frontend)
            }
        };
        for (position, table) in node.tables.iter().enumerate() {
            for (chain, rule, frontend) in frontends::in_table(table) {
                sort(
                    frontend,
                    self.tables
                        .get(position)
                        .is_some_and(|it| it.removes_rule(chain, rule)),
                );
            }
        }
        for table in &node.native_tables {
            let goes = self.native_tables.contains(&table.family);
            table
                .frontends
                .iter()
                .for_each(|frontend| sort(*frontend, goes));
        }
        // The services that go are listed in the node's order.
        let mut going = self.services.iter().peekable();
        for service in &node.services {
            if let VirtualService::Portal(portal) = service {
                sort(
                    Frontend::Portal(*portal),
                    going.next_if_eq(&portal).is_some(),
                );
            }
        }
        served.extend(&self.evidence.router_frontends);
        self.removed_frontends
            .append(&mut removed.into_iter().collect());
        self.still_served = StillServed {
            frontends: served.into_iter().collect(),
            addresses: self.evidence.router_addresses.clone(),
            local: LocalAddresses::of(node),
        };
    }
}
