//! What a firewall does with a kind of traffic: it is sent through the rules, as the kernel would
//! send each packet. A rule that cannot be judged, such as one on an ipset, matches nothing.

mod traffic;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use crate::ansible::sample;
use crate::model::{Address, Chain, Family, Field, Node, Rule, Table, Target, Test, Values};
use traffic::Match;
pub use traffic::Traffic;

const MOST_WORK: usize = 2_000_000;
/// Deeper than the kernel allows. A saved file may hold a loop.
const DEEPEST: usize = 32;

/// What is known of the node's place in the network. Each part may be empty.
#[derive(Default)]
pub struct Site {
    /// The devices that Service traffic comes by. A rule for only some other, such as Docker's
    /// bridge or one pod's device, is not about Services.
    pub devices: Values,
    /// Where other hosts reach the node.
    pub addresses: Vec<IpAddr>,
    pub pods: super::Ranges,
    /// Where a replacement is to serve the Services and accepts its pods' traffic: that chain.
    pub replacements_chain: Option<&'static str>,
}

impl Site {
    /// As far as the node alone shows it.
    pub fn of(node: &Node) -> Self {
        let is_own = |link| node.ipvs_link.is_none_or(|it| it.index != link);
        let own = node.addresses.iter().filter(|it| is_own(it.link));
        let on_uplink = |link| {
            node.devices
                .get(&link)
                .is_some_and(|it| !it.and(&node.uplinks).is_empty())
        };
        let (outer, inner): (Vec<&Address>, Vec<_>) = own
            .filter(|it| is_routable(it.net.addr()))
            .partition(|it| on_uplink(it.link));
        let addresses = if outer.is_empty() { inner } else { outer };
        Self {
            devices: node.uplinks.clone(),
            addresses: addresses.iter().map(|it| it.net.addr()).collect(),
            ..Self::default()
        }
    }

    pub fn addresses_in(&self, family: Family) -> impl Iterator<Item = IpAddr> {
        let addresses = self.addresses.iter().copied();
        addresses.filter(move |it| Family::of(*it) == family)
    }

    pub fn pods_in(&self, family: Family) -> Values {
        let ranges = self
            .pods
            .0
            .iter()
            .filter(|it| Family::of(it.addr()) == family);
        ranges.copied().map(Values::of_net).collect()
    }
}

pub fn is_routable(address: IpAddr) -> bool {
    !address.is_loopback()
        && match address {
            IpAddr::V4(address) => !address.is_link_local(),
            IpAddr::V6(address) => !address.is_unicast_link_local(),
        }
}

/// A part of the traffic, and the rule that decides on it.
pub struct Decision<'a> {
    pub traffic: Traffic,
    pub path: Path,
    /// The chain that holds the rule. `None` for the policy.
    pub chain: Option<&'a str>,
}

/// The rules by which traffic came where it is.
#[derive(Clone, Copy, Default)]
pub struct Path {
    /// That of the rule in the base chain, or for its policy the number of its rules.
    pub position: usize,
    /// The fields in which they pick out particular values.
    named: [bool; Field::ALL.len()],
    /// It may have left the chain before, by a rule that cannot be judged.
    pub is_doubtful: bool,
    depth: usize,
}

impl Path {
    pub fn names(&self, field: Field) -> bool {
        self.named[field as usize]
    }

    fn through(mut self, tests: &[Test]) -> Self {
        for test in tests {
            if let Test::Within(field, values) = test {
                // Zero is in every negation, and in no address, port or name that is picked out.
                self.named[*field as usize] |= !values.contains(0u8);
            }
        }
        self.depth += 1;
        self
    }
}

pub struct Walk<'a> {
    pub accepted: Vec<Decision<'a>>,
    pub dropped: Vec<Decision<'a>>,
    /// The chains with a rule that cannot be judged, and might drop some of it.
    pub unjudged_drops: BTreeSet<&'a str>,
    table: &'a Table,
    base: &'a Chain,
    site: &'a Site,
    chains: HashMap<&'a str, &'a Chain>,
    /// The chains with a rule that cannot be judged, and might accept some of it.
    unjudged: BTreeSet<&'a str>,
    work: usize,
}

impl<'a> Walk<'a> {
    /// As if the base chain had no jump to a chain that `goes`. `None` if it is too much work.
    pub fn run(
        table: &'a Table,
        base: &'a Chain,
        site: &'a Site,
        goes: &dyn Fn(&str) -> bool,
        mut traffic: Vec<Traffic>,
    ) -> Option<Self> {
        let mut walk = Self {
            accepted: Vec::new(),
            dropped: Vec::new(),
            unjudged_drops: BTreeSet::new(),
            table,
            base,
            site,
            chains: table
                .chains
                .iter()
                .map(|it| (it.name.as_str(), it))
                .collect(),
            unjudged: BTreeSet::new(),
            work: 0,
        };
        let mut path = Path::default();
        for rule in base.rules() {
            if !rule.jump().is_some_and(goes) {
                let returned = walk.rule(base, rule, &mut traffic, &mut { path })?;
                walk.apply_policy(returned, path);
            }
            path.position += 1;
        }
        walk.apply_policy(traffic, path);
        Some(walk)
    }

    /// "nft ip filter FORWARD has the policy DROP", for the last of these.
    pub fn cause(&self, dropped: &[&Decision]) -> String {
        let how = match dropped.last().map(|it| (it.chain, it.path.named)) {
            Some((Some(chain), _)) if chain != self.base.name => {
                format!("drops by way of the chain {chain}")
            }
            Some((Some(_), named)) if named.contains(&true) => "has a rule that drops".into(),
            Some((Some(_), _)) => "ends in a rule that refuses the rest".into(),
            _ => "has the policy DROP".into(),
        };
        format!("{} {} {how}", self.table, self.base.name)
    }

    /// A sentence to append, if any rule could not be judged.
    pub fn caveat(&self) -> String {
        match self.unjudged.is_empty() {
            true => String::new(),
            false => format!(
                ". Rules in {} may let some of it through: their matches cannot be judged",
                sample(&self.unjudged, 3, ", ")
            ),
        }
    }

    fn apply_policy(&mut self, traffic: Vec<Traffic>, path: Path) {
        let decided = match self.base.drops_by_policy {
            true => &mut self.dropped,
            false => &mut self.accepted,
        };
        decided.extend(traffic.into_iter().map(|traffic| Decision {
            traffic,
            path,
            chain: None,
        }));
    }

    /// Returns what comes back.
    fn chain(&mut self, name: &str, traffic: Traffic, mut path: Path) -> Option<Vec<Traffic>> {
        let (mut going_on, mut returned) = (vec![traffic], Vec::new());
        if let Some(&chain) = self.chains.get(name).filter(|_| path.depth < DEEPEST) {
            for rule in chain.rules() {
                returned.extend(self.rule(chain, rule, &mut going_on, &mut path)?);
            }
        }
        returned.append(&mut going_on);
        Some(returned)
    }

    /// Leaves in `traffic` what goes on to the next rule, and returns what leaves the chain.
    fn rule(
        &mut self,
        chain: &'a Chain,
        rule: &'a Rule,
        traffic: &mut Vec<Traffic>,
        path: &mut Path,
    ) -> Option<Vec<Traffic>> {
        let own = (None, &rule.target, rule.is_goto);
        let branches = rule
            .branches
            .iter()
            .map(|it| (Some(&it.test), &it.target, it.is_goto));
        let mut returned = Vec::new();
        for (test, target, is_goto) in branches.chain([own]).filter(|it| *it.1 != Target::Other) {
            let tests: Vec<_> = rule.tests.iter().chain(test).cloned().collect();
            let inner = path.through(&tests);
            for whole in std::mem::take(traffic) {
                self.work += 1;
                match whole.split(&tests, &mut self.work) {
                    _ if self.work > MOST_WORK => return None,
                    Match::None => traffic.push(whole),
                    Match::Perhaps => {
                        path.is_doubtful |= is_goto || *target == Target::Return;
                        if *target == Target::Refuse {
                            self.unjudged_drops.insert(&chain.name);
                        } else if *target == Target::Accept
                            || rule.jump().is_some_and(|it| self.chains.contains_key(it))
                        {
                            self.unjudged.insert(&chain.name);
                        }
                        traffic.push(whole);
                    }
                    Match::Some(part, rest) => {
                        let decided = self.accepted.len() + self.dropped.len();
                        let (back, is_void) = self.act(chain, target, part, inner)?;
                        if is_goto || *target == Target::Return {
                            returned.extend(back);
                            traffic.extend(rest);
                        } else if is_void
                            || rule.jump().is_some()
                                && decided == self.accepted.len() + self.dropped.len()
                        {
                            traffic.push(whole);
                        } else {
                            traffic.extend(rest.into_iter().chain(back));
                        }
                    }
                }
            }
        }
        Some(returned)
    }

    /// What comes back, and whether the rest may go on undivided.
    fn act(
        &mut self,
        chain: &'a Chain,
        target: &Target,
        traffic: Traffic,
        path: Path,
    ) -> Option<(Vec<Traffic>, bool)> {
        let is_elsewhere = [Field::InDevice, Field::OutDevice]
            .into_iter()
            .any(|it| path.names(it) && traffic.get(it).and(&self.site.devices).is_empty());
        let decision = |traffic| Decision {
            traffic,
            path,
            chain: Some(&chain.name),
        };
        match target {
            Target::Chain(name) => return Some((self.chain(name, traffic, path)?, false)),
            Target::Return | Target::Other => return Some((vec![traffic], false)),
            Target::Accept => self.accepted.push(decision(traffic)),
            Target::Refuse if is_elsewhere => {}
            Target::Refuse => self.dropped.push(decision(traffic)),
        }
        // A list of banned hosts would cut the traffic into as many parts.
        let is_a_ban = *target == Target::Refuse && path.names(Field::Source) && !path.is_doubtful;
        Some((Vec::new(), is_a_ban))
    }
}
