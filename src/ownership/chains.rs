//! Which chains and rules of one iptables table go. Whatever a foreign rule reaches stays.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap, VecDeque};

use super::catalog::{self, ChainName, HOST_PORTS, Holds, MARK_DROP, MARK_MASQ, POSTROUTING};
use super::{Mode, Notes, Policy};
use crate::model::{Chain, Node, Rule, Table};

/// Chains and rules are given by their positions in the table.
#[derive(Debug, Default)]
pub struct TablePlan {
    /// Rules that go from chains that stay: hooks, and an old mode's rules in shared chains.
    pub rules: Vec<(usize, usize)>,
    /// The chains with fixed names. They jump to each other, and to the per-Service ones.
    pub fixed_chains: Vec<usize>,
    /// Callers first.
    pub service_chains: Vec<usize>,
    /// Chains that stay and have not been read. The plan holds only once there are none.
    pub unread: Vec<usize>,
}

impl TablePlan {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.chains().next().is_none()
    }

    pub fn chains(&self) -> impl Iterator<Item = usize> {
        self.service_chains
            .iter()
            .chain(&self.fixed_chains)
            .copied()
    }

    /// For a rule outside the per-Service chains.
    pub fn removes_rule(&self, chain: usize, rule: usize) -> bool {
        self.fixed_chains.contains(&chain) || self.rules.binary_search(&(chain, rule)).is_ok()
    }

    /// Whether a chain with a fixed name goes, or at least is unhooked.
    pub fn disconnects(&self, table: &Table, name: &str) -> bool {
        let jumps_there = |&(chain, rule): &(usize, usize)| {
            table.chains[chain].rules()[rule].jump() == Some(name)
        };
        self.fixed_chains
            .iter()
            .any(|chain| table.chains[*chain].name == name)
            || self.rules.iter().any(jumps_there)
    }
}

#[derive(Clone, Copy)]
enum Claim {
    Foreign,
    /// The mode to keep uses it.
    KeptMode(&'static ChainName),
    /// It goes, unless something pins it.
    Unwanted(&'static ChainName),
}

/// Whether a table has anything to judge. If not, none of its rules needs reading.
pub fn is_concerned(table: &Table, policy: &Policy) -> bool {
    table
        .chains
        .iter()
        .any(|chain| !matches!(claim(table, chain, policy), Claim::Foreign))
}

/// A per-Service chain's rules matter only if the chain turns out to be pinned.
pub fn is_always_read(table: &Table, chain: &Chain) -> bool {
    !catalog::proxy_chain(&table.name, &chain.name).is_some_and(|known| known.per_service)
}

/// `mark_users` are the CNI configs that name the masquerade mark's chain.
pub fn judge(
    table: &Table,
    policy: &Policy,
    mark_users: &[String],
    notes: &mut Notes,
) -> TablePlan {
    let mut graph = Graph::new(table, policy);
    graph.pin_what_others_need(mark_users);
    if !table.is_partial {
        graph.explain(notes);
        graph.warn_of_the_kept_mark(mark_users, notes);
    }

    let mut plan = TablePlan::default();
    let mut by_rank = vec![Vec::new(); catalog::PER_SERVICE_CHAINS.len()];
    for (position, chain) in table.chains.iter().enumerate() {
        let pinned = graph.pinned[position];
        match graph.claims[position] {
            Claim::Unwanted(_) if !pinned => match catalog::per_service_rank(&chain.name) {
                Some(rank) => by_rank[rank].push(position),
                None => plan.fixed_chains.push(position),
            },
            _ if pinned && chain.rules.is_none() => plan.unread.push(position),
            _ => {
                let rules = chain.rules().iter().enumerate();
                let going = rules.filter(|(_, rule)| graph.rule_goes(position, rule));
                plan.rules.extend(going.map(|(rule, _)| (position, rule)));
            }
        }
    }
    plan.service_chains = by_rank.concat();
    plan
}

/// A warning for each runtime's config that may lead to more `mark_users`.
pub fn unread_configs(node: &Node) -> impl Iterator<Item = String> {
    node.unread_runtime_configs.iter().map(|path| {
        format!(
            "{path} cannot be read as TOML, so a CNI folder that it names was not searched. Check \
             that no config there names {MARK_MASQ}"
        )
    })
}

fn claim(table: &Table, chain: &Chain, policy: &Policy) -> Claim {
    let kubelets = || catalog::kubelet_chain(&table.name, &chain.name).filter(|_| policy.kubelet);
    match catalog::proxy_chain(&table.name, &chain.name).or_else(kubelets) {
        Some(_) if chain.is_base => Claim::Foreign,
        Some(known) if known.modes.iter().any(|mode| policy.keeps(*mode)) => Claim::KeptMode(known),
        Some(known) => Claim::Unwanted(known),
        None => Claim::Foreign,
    }
}

struct Graph<'a> {
    table: &'a Table,
    policy: &'a Policy,
    claims: Vec<Claim>,
    fixed_names: BTreeMap<&'a str, usize>,
    /// Large, and needed only where something that stays jumps to one of them.
    service_names: OnceCell<HashMap<&'a str, usize>>,
    pinned: Vec<bool>,
    /// Why, for all but the per-Service chains that are pinned only through other chains.
    reasons: Vec<(usize, String)>,
    to_follow: VecDeque<usize>,
}

impl<'a> Graph<'a> {
    fn new(table: &'a Table, policy: &'a Policy) -> Self {
        let claims: Vec<_> = table
            .chains
            .iter()
            .map(|chain| claim(table, chain, policy))
            .collect();
        let mut graph = Self {
            table,
            policy,
            pinned: vec![false; claims.len()],
            claims,
            fixed_names: BTreeMap::new(),
            service_names: OnceCell::new(),
            reasons: Vec::new(),
            to_follow: VecDeque::new(),
        };
        graph.fixed_names = graph.claimed(|it| !it.per_service).collect();
        graph
    }

    fn known(&self, chain: usize) -> Option<&'static ChainName> {
        match self.claims[chain] {
            Claim::Foreign => None,
            Claim::KeptMode(known) | Claim::Unwanted(known) => Some(known),
        }
    }

    fn claimed(&self, is_wanted: fn(&ChainName) -> bool) -> impl Iterator<Item = (&'a str, usize)> {
        (0..self.claims.len())
            .filter(move |chain| self.known(*chain).is_some_and(is_wanted))
            .map(|chain| (self.table.chains[chain].name.as_str(), chain))
    }

    /// Finds only the chains that are not foreign.
    fn find(&self, name: &str) -> Option<usize> {
        if catalog::per_service_rank(name).is_none() {
            return self.fixed_names.get(name).copied();
        }
        self.service_names
            .get_or_init(|| self.claimed(|name| name.per_service).collect())
            .get(name)
            .copied()
    }

    /// The entry chain that a rule hooks in, if the rule is a hook.
    fn hooked(&self, holder: &Chain, rule: &Rule) -> Option<usize> {
        let target = *self
            .fixed_names
            .get(rule.jump().filter(|_| holder.is_built_in())?)?;
        self.known(target)?.is_entry.then_some(target)
    }

    fn pin_what_others_need(&mut self, mark_users: &[String]) {
        let table = self.table;
        for (position, holder) in table.chains.iter().enumerate() {
            for rule in if self.known(position).is_none() {
                holder.rules()
            } else {
                &[]
            } {
                if self.hooked(holder, rule).is_none() {
                    for name in rule.reached_chains() {
                        self.pin(name, || {
                            Some(format!("another owner's rule in {} uses it", holder.name))
                        });
                    }
                }
            }
        }
        for user in &table.other_users {
            for name in &user.chains {
                self.pin(name, || Some(format!("{} uses it", user.phrase)));
            }
        }
        if !mark_users.is_empty() {
            self.pin(MARK_MASQ, || {
                Some(format!(
                    "the CNI config {} names it",
                    mark_users.join(" and ")
                ))
            });
        }
        if table.name == "nat" && table.chain(HOST_PORTS).is_some() {
            self.pin(MARK_MASQ, || {
                Some(format!(
                    "the runtime that made {HOST_PORTS} may use it for its next pod"
                ))
            });
        }
        // An ended endpoint's chain jumps to a mark's, so these wait for a look that finds it.
        if table.is_partial {
            for name in [MARK_DROP, MARK_MASQ] {
                self.pin(name, || None);
            }
        }
        if self.has_old_kubelet() {
            for name in [MARK_DROP, MARK_MASQ, POSTROUTING] {
                self.pin(name, || {
                    Some(format!(
                        "the rule in {MARK_DROP} shows a kubelet up to 1.26, which owns it"
                    ))
                });
            }
        }
        while let Some(holder) = self.to_follow.pop_front().map(|chain| &table.chains[chain]) {
            for name in holder.rules().iter().flat_map(Rule::reached_chains) {
                let is_fixed = catalog::per_service_rank(name).is_none();
                self.pin(name, || {
                    is_fixed.then(|| format!("{}, which stays, uses it", holder.name))
                });
            }
            // One sets the mark and the other acts on it, so neither works alone.
            for (one, other) in [(MARK_MASQ, POSTROUTING), (POSTROUTING, MARK_MASQ)] {
                if holder.name == one {
                    self.pin(other, || {
                        Some(format!("it works as a pair with {one}, which stays"))
                    });
                }
            }
        }
    }

    fn has_old_kubelet(&self) -> bool {
        let drop_mark = self.find(MARK_DROP).map(|it| self.table.chains[it].rules());
        !self.policy.kubelet && drop_mark.is_some_and(|rules| !rules.is_empty())
    }

    fn pin(&mut self, name: &str, reason: impl FnOnce() -> Option<String>) {
        if let Some(chain) = self.find(name).filter(|chain| !self.pinned[*chain]) {
            self.pinned[chain] = true;
            self.reasons.extend(reason().map(|reason| (chain, reason)));
            self.to_follow.push_back(chain);
        }
    }

    /// For a rule in a chain that stays.
    fn rule_goes(&self, position: usize, rule: &Rule) -> bool {
        let holder = &self.table.chains[position];
        if let Some(target) = self.hooked(holder, rule) {
            return match self.claims[target] {
                Claim::Unwanted(known) => !(known.name == POSTROUTING && self.pinned[target]),
                _ => self.is_other_modes_hook(holder, rule),
            };
        }
        let unwanted_sets = || {
            let sets = if self.policy.keeps(Mode::Ipvs) {
                &[]
            } else {
                rule.sets.as_slice()
            };
            sets.iter().filter_map(|name| catalog::proxy_set(name))
        };
        match self.claims[position] {
            Claim::KeptMode(_) if !self.pinned[position] => {
                let is_unwanted = |chain| matches!(self.claims[chain], Claim::Unwanted(_));
                let is_counter = |name: &String| catalog::COUNTERS.contains(&name.as_str());
                rule.reached_chains()
                    .filter_map(|name| self.find(name))
                    .any(is_unwanted)
                    || unwanted_sets().next().is_some()
                    || !self.policy.keeps(Mode::Iptables) && rule.counters.iter().any(is_counter)
            }
            Claim::Foreign => false,
            _ => {
                holder.name == POSTROUTING
                    && unwanted_sets().any(|set| set.holds == Holds::Hairpins)
            }
        }
    }

    fn is_other_modes_hook(&self, holder: &Chain, rule: &Rule) -> bool {
        catalog::HOOKS_OF_MODES.iter().any(|hook| {
            !self.policy.keeps(hook.mode)
                && hook.from.contains(&holder.name.as_str())
                && rule.jump() == Some(hook.target)
                && rule.matches_conntrack == hook.matches_conntrack
                && rule.comment == hook.comment
        })
    }

    fn warn_of_the_kept_mark(&self, mark_users: &[String], notes: &mut Notes) {
        let table = self.table;
        let is_orphan =
            |it: &usize| self.pinned[*it] && matches!(self.claims[*it], Claim::Unwanted(_));
        if self.find(MARK_MASQ).filter(is_orphan).is_none() || self.has_old_kubelet() {
            return;
        }
        let remedy = match mark_users {
            [] => "What uses it needs a masquerade rule of its own by then".into(),
            _ => format!(
                "Pods with a hostPort then do not start. {}: {}",
                catalog::PORTMAP_REMEDY,
                mark_users.join(" and ")
            ),
        };
        notes.warnings.push(format!(
            "{MARK_MASQ} stays for now, but without kube-proxy it is not made again after the next \
             boot. {remedy}"
        ));
        let mut rules = table.chains.iter().flat_map(Chain::rules);
        if !rules.any(|rule| rule.jump() == Some(POSTROUTING)) {
            notes.warnings.push(format!(
                "{table} {MARK_MASQ} stays, but no rule jumps to {POSTROUTING}, so what it marks \
                 is not masqueraded"
            ));
        }
    }

    fn explain(&self, notes: &mut Notes) {
        let table = self.table;
        let is_unwanted = |chain: usize| matches!(self.claims[chain], Claim::Unwanted(_));
        let mut unexplained = (0..self.pinned.len())
            .filter(|it| self.pinned[*it] && is_unwanted(*it))
            .count();
        for (chain, reason) in self.reasons.iter().filter(|(chain, _)| is_unwanted(*chain)) {
            notes.keep(
                format!("{table} chain {}", table.chains[*chain].name),
                reason,
            );
            unexplained -= 1;
        }
        if unexplained > 0 {
            notes.keep(
                format!("{table}: {unexplained} per-Service chains"),
                "chains that stay use them",
            );
        }
        for (position, chain) in table.chains.iter().enumerate() {
            if self.known(position).is_none()
                && catalog::looks_like_ours(&chain.name)
                && catalog::kubelet_chain(&table.name, &chain.name).is_none()
            {
                let reason = "no known release of kube-proxy makes this chain in this table";
                notes.keep(format!("{table} chain {}", chain.name), reason);
            }
        }
    }
}
