//! Traffic that a strict firewall lets through only because of kube-proxy's accept rules.

use std::fmt;

use super::catalog;
use super::firewall::{Decision, Site, Traffic, Walk, is_routable};
use crate::model::{
    Chain, Family, Field, Member, Node, Rule, TCP, Table, Target, Test, Values, Word, state,
};
use crate::network_plugins::{REPLACEMENTS, is_policy_chain};

const HEALTH_CHAINS: [&str; 2] = ["KUBE-NODEPORTS", "KUBE-NODE-PORT"];
const DEFAULT_MASQUERADE_MARK: u32 = 0x4000;
const MOST_PORTS_IN_A_RULE: usize = 15;

#[derive(Clone, Debug)]
pub struct Reliance {
    pub family: Family,
    pub problem: String,
    pub remedy: String,
    /// The same for a saved file, in which the rules have no numbers.
    pub remedy_in_a_file: String,
    /// False where the traffic that is left may well be meant to be dropped, or may not be.
    pub is_certain: bool,
}

impl Reliance {
    pub fn in_a_file(self) -> Self {
        Self {
            // A file belongs to no one backend.
            problem: self.problem.trim_start_matches("nft ").to_owned(),
            remedy: self.remedy_in_a_file.clone(),
            ..self
        }
    }
}

impl fmt::Display for Reliance {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}. {}", self.problem, self.remedy)
    }
}

/// A sentence for each kind of traffic that would be dropped without the chains that go.
pub fn relied_on(node: &Node, table: &Table, goes: impl Fn(&str) -> bool) -> Vec<String> {
    let found = find(node, &Site::of(node), table, &goes).into_iter();
    found.map(|it| it.to_string()).collect()
}

/// The chain in which a replacement accepts its pods' forwarded traffic, if FORWARD jumps to one.
pub fn replacements_chain(node: &Node) -> Option<&'static str> {
    let filters = node.tables.iter().filter(|it| it.name == "filter");
    let mut rules = filters
        .filter_map(|it| it.chain("FORWARD"))
        .flat_map(Chain::rules);
    rules.find_map(|rule| {
        let mut known = REPLACEMENTS
            .iter()
            .filter_map(|plugin| plugin.forward_chain);
        known.find(|chain| rule.jump() == Some(chain))
    })
}

pub fn find(node: &Node, site: &Site, table: &Table, goes: &dyn Fn(&str) -> bool) -> Vec<Reliance> {
    // kube-proxy writes its IPv6 chains on every node.
    let mut addresses = node.addresses.iter().map(|it| it.net.addr());
    let has_ipv6 = addresses.any(|it| it.is_ipv6() && is_routable(it));
    if table.name != "filter" || table.family == Family::Ip6 && !has_ipv6 {
        return Vec::new();
    }
    let hook = |base, acceptor| Hook::find(table, site, goes, base, acceptor);
    let forwarded = hook("FORWARD", catalog::FORWARD).and_then(|it| it.or_unjudged(it.forwarded()));
    let health = HEALTH_CHAINS
        .into_iter()
        .filter_map(|acceptor| hook("INPUT", acceptor))
        .filter_map(|it| it.or_unjudged(it.health_checks(node)));
    forwarded.into_iter().chain(health).collect()
}

/// What a NetworkPolicy drops is meant to be dropped, and gets no accept rule.
fn is_by_a_policy(dropped: &Decision) -> bool {
    dropped.chain.is_some_and(is_policy_chain)
}

/// The jump to one of kube-proxy's chains that accept.
struct Hook<'a> {
    table: &'a Table,
    site: &'a Site,
    goes: &'a dyn Fn(&str) -> bool,
    base: &'a Chain,
    position: usize,
    acceptor: &'a str,
    accepts: Vec<&'a Rule>,
}

/// `None` where the rules are too many to follow.
type Judged = Option<Option<Reliance>>;

impl<'a> Hook<'a> {
    fn find(
        table: &'a Table,
        site: &'a Site,
        goes: &'a dyn Fn(&str) -> bool,
        base: &str,
        acceptor: &'a str,
    ) -> Option<Self> {
        let base = table.chain(base).filter(|_| goes(acceptor))?;
        let rules = table.chain(acceptor)?.rules().iter();
        let accepts: Vec<_> = rules.filter(|it| it.target == Target::Accept).collect();
        accepts.first()?;
        Some(Self {
            position: base
                .rules()
                .iter()
                .position(|it| it.jump() == Some(acceptor))?,
            table,
            site,
            goes,
            base,
            acceptor,
            accepts,
        })
    }

    /// kube-proxy accepts the first packet of what it masquerades, and every later packet of any
    /// connection.
    fn forwarded(&self) -> Judged {
        let mark_of = |test: &Test| match test {
            Test::Bits(Word::Mark, mask, _) if mask.is_power_of_two() => Some(*mask),
            _ => None,
        };
        let mut tests = self.accepts.iter().flat_map(|rule| &rule.tests);
        let bit = tests.find_map(mark_of).unwrap_or(DEFAULT_MASQUERADE_MARK);
        let mut plain = Traffic::forwarded(self.table.family);
        plain.mark = (bit, false);
        let mut service = plain.clone();
        (service.state, service.mark) = (state::NEW | state::DNAT, (bit, true));

        let needs_kube_proxys_accept = self.site.replacements_chain.is_none();
        let first_packets = self.walk(Vec::from_iter(
            needs_kube_proxys_accept.then(|| service.clone()),
        ))?;
        let rules = [
            format!("-m mark --mark {bit:#x}/{bit:#x}"),
            "-m conntrack --ctstate RELATED,ESTABLISHED".into(),
        ];
        let new = self.reliance(
            &first_packets,
            &service,
            "forwarded Service traffic",
            &rules,
        );
        if new.as_ref().is_some_and(|it| it.is_certain) {
            return Some(new);
        }
        let other_first_packets = self.walk(vec![plain.clone()])?;
        let opened = first_packets
            .accepted
            .iter()
            .chain(&other_first_packets.accepted)
            .filter(|it| it.chain.is_none() || it.chain != self.site.replacements_chain);
        let later = self.walk(opened.flat_map(|it| it.traffic.established()).collect())?;
        // The replies' ports are the clients' own, and say nothing.
        let [_, whole] = plain.established();
        let what = "replies on forwarded connections";
        let established = self.reliance(&later, &whole, what, &rules[1..]);
        Some(match established {
            Some(it) if it.is_certain => Some(it),
            other => new.or(other),
        })
    }

    fn health_checks(&self, node: &Node) -> Judged {
        let mut ports: Vec<_> = self.accepts.iter().filter_map(|rule| rule.port).collect();
        let is_used = |name| self.accepts.iter().any(|rule| rule.sets.contains(name));
        let sets = node.sets.iter().filter(|set| is_used(&set.name));
        let members = sets.flat_map(|set| &set.members);
        ports.extend(members.filter_map(|member| match member {
            Member::Port(port) => Some(*port),
            _ => None,
        }));
        if ports.is_empty() {
            return Some(None);
        }
        ports.sort_unstable();
        ports.dedup();
        let rules = ports.chunks(MOST_PORTS_IN_A_RULE).map(|ports| {
            let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
            format!("-p tcp -m multiport --dports {}", ports.join(","))
        });
        let rules: Vec<_> = rules.collect();
        let addresses = self.site.addresses_in(self.table.family);
        let addresses = addresses.map(|it| Values::one(Values::number_of(it)));
        let checks = Traffic::for_node(self.table.family)
            .with(Field::Protocol, Values::one(TCP))
            .with(
                Field::Port,
                ports.iter().copied().map(Values::one).collect(),
            )
            .narrowed(Field::Destination, &addresses.collect())
            .narrowed(Field::InDevice, &self.site.devices);
        let walk = self.walk(vec![checks.clone()])?;
        let mut found = self.reliance(&walk, &checks, "load balancers' health checks", &rules);
        // Whoever opened these very ports to some hosts knows where the balancers are.
        let opened = walk.accepted.iter().filter(|it| it.path.names(Field::Port));
        let opened: Values = opened
            .map(|it| it.traffic.get(Field::Port).clone())
            .collect();
        if let Some(found) = &mut found {
            found.is_certain &= ports.iter().any(|port| !opened.contains(*port));
        }
        Some(found)
    }

    fn walk(&self, traffic: Vec<Traffic>) -> Option<Walk<'a>> {
        Walk::run(self.table, self.base, self.site, self.goes, traffic)
    }

    fn reliance(
        &self,
        walk: &Walk,
        whole: &Traffic,
        what: &str,
        rules: &[String],
    ) -> Option<Reliance> {
        // What is dropped before the hook is dropped today too.
        let relying = walk
            .dropped
            .iter()
            .filter(|it| it.path.position > self.position && !is_by_a_policy(it));
        let (certain, others): (Vec<_>, Vec<_>) = relying.partition(|it| self.is_certain(it));
        let is_certain = !certain.is_empty();
        let dropped = if is_certain { certain } else { others };
        let first_drop = dropped.iter().map(|it| it.path.position).min()?;
        let part = whole.describe(dropped.iter().map(|it| &it.traffic), &Field::ALL);
        let left = part.map(|it| format!(". The part that nothing else accepts is {it}"));
        let [remedy, remedy_in_a_file] = self.remedies(rules, first_drop);
        Some(Reliance {
            family: self.table.family,
            problem: format!(
                "{}, and {} accepts {what} there{}{}",
                walk.cause(&dropped),
                self.acceptor,
                left.unwrap_or_default(),
                walk.caveat()
            ),
            remedy,
            remedy_in_a_file,
            is_certain,
        })
    }

    /// kube-proxy's own matches, as far down as they can go. Every rule that came before
    /// kube-proxy's, such as a network plugin's jump to its policies, then still comes first.
    fn remedies(&self, rules: &[String], first_drop: usize) -> [String; 2] {
        let (chain, number) = (&self.base.name, first_drop + 1);
        let remedy = |command: &str, place: &str| {
            let rules = rules
                .iter()
                .map(|rule| format!("`{command} {rule} -j ACCEPT`"));
            let rules = Vec::from_iter(rules).join(" and ");
            format!(
                "Without it that traffic needs an accept rule of your own, now and at boot. Put it \
                 {place}, since further up it may override NetworkPolicies: {rules}"
            )
        };
        let (append, insert) = (format!("-A {chain}"), format!("-I {chain} {number}"));
        if first_drop == self.base.rules().len() {
            return [(); 2].map(|()| remedy(&append, &format!("at the end of {chain}")));
        }
        let live = format!(
            "just above the rule that drops it (number {number}, counting kube-proxy's rules)"
        );
        let in_a_file = remedy(&append, "just above the line that drops it");
        [remedy(&insert, &live), in_a_file]
    }

    /// A rule against particular hosts or ports is probably meant for Service traffic too.
    fn is_certain(&self, dropped: &Decision) -> bool {
        let pods = self.site.pods_in(self.table.family);
        let hits_pods =
            |field| !pods.is_empty() && pods.without(dropped.traffic.get(field)).is_empty();
        let singles_out = |field| dropped.path.names(field) && !hits_pods(field);
        !dropped.path.is_doubtful
            && !singles_out(Field::Source)
            && (dropped.traffic.is_for_node
                || !singles_out(Field::Destination) && !dropped.path.names(Field::Port))
    }

    fn or_unjudged(&self, judged: Judged) -> Option<Reliance> {
        judged.unwrap_or_else(|| {
            let remedy = format!("Check that it does not drop what {} accepts", self.acceptor);
            Some(Reliance {
                family: self.table.family,
                problem: format!(
                    "{} {} has too many rules to follow",
                    self.table, self.base.name
                ),
                remedy_in_a_file: remedy.clone(),
                remedy,
                is_certain: false,
            })
        })
    }
}
