//! What the input hook keeps closed in IPVS mode. The other modes, and the replacements, translate
//! a packet before it gets there, so those ports would open.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;

use super::input::{base_chains, precedes_ipvs, walk};
use super::services::Services;
use crate::ansible::sample;
use crate::model::{Family, Field, Node, Portal, Values};
use crate::network_plugins::{DataPlane, is_policy_chain};
use crate::node::observe::data_planes;
use crate::ownership::catalog;
use crate::ownership::firewall::{Site, Traffic, is_routable};
use crate::rollout::check::{Check, Findings};

const LONGEST_COMMAND: usize = 1500;
const EBPF_REMEDY: &str = "An eBPF data plane takes packets before any netfilter rule. Close those \
    ports with its own host policy or in a firewall in front of the node, and then skip this check";

/// What takes the packets once IPVS has gone.
#[derive(Clone, Copy, PartialEq)]
pub enum Successor {
    Netfilter,
    Ebpf,
}

impl Successor {
    /// `None` beside kube-router, which uses IPVS too.
    pub fn of_a_removal(node: &Node) -> Result<Option<Self>> {
        let has_ebpf = data_planes()?.iter().any(DataPlane::acts_on_devices);
        let successor = if has_ebpf {
            Self::Ebpf
        } else {
            Self::Netfilter
        };
        Ok(node.router_link.is_none().then_some(successor))
    }
}

/// `serves` says on which of the node's addresses the successor answers on node ports.
pub fn judge(
    node: &Node,
    site: &Site,
    services: &Services,
    successor: Successor,
    serves: impl Fn(IpAddr) -> bool,
) -> Findings {
    let mut findings = Findings::default();
    for family in Family::BOTH {
        let mut opened = Opened::default();
        for entrance in entrances(node, site, services, family, &serves) {
            entrance.judge(node, site, successor, &mut opened, &mut findings);
        }
        opened.refuse(family, successor, &mut findings);
    }
    findings
}

/// Other hosts' connections that come by one device.
struct Entrance {
    portals: Vec<Portal>,
    /// As it is once the Services' addresses are no longer the node's own.
    traffic: Traffic,
    /// Node ports on the only address that this device serves them on. Their rule need not name
    /// it, and so fits every node.
    is_any_local_address: bool,
}

fn entrances(
    node: &Node,
    site: &Site,
    services: &Services,
    family: Family,
    serves: &impl Fn(IpAddr) -> bool,
) -> Vec<Entrance> {
    let mut found = Vec::new();
    for device in site.devices.ranges() {
        let device = Values::from_iter([*device]);
        let holder = |address| node.devices_holding(|held| held == address);
        // The Node's address may be on lo, and is then reached by every device.
        let comes_by_it = |address: &IpAddr| {
            holder(*address) == device
                || site.addresses.contains(address)
                    && holder(*address).and(&node.uplinks).is_empty()
        };
        let own = node.addresses.iter().map(|address| address.net.addr());
        let own = own.filter(|it| Family::of(*it) == family && is_routable(*it) && serves(*it));
        let own = BTreeSet::from_iter(own.filter(comes_by_it));
        let node_ports = services.node_ports.iter().filter(|it| it.0 == family);
        let node_ports = node_ports.flat_map(|&(_, protocol, port)| {
            own.iter().map(move |&address| Portal {
                address,
                protocol,
                port,
            })
        });
        let external = services.external.iter().copied();
        let external = external.filter(|it| Family::of(it.address) == family);
        for (portals, is_for_node) in [
            (node_ports.collect(), true),
            (Vec::from_iter(external), false),
        ] {
            let mut traffic = Traffic::to_portals(family, &portals);
            traffic.is_for_node = is_for_node;
            if !portals.is_empty() && !traffic.get(Field::InDevice).and(&device).is_empty() {
                found.push(Entrance {
                    portals,
                    traffic: traffic.with(Field::InDevice, device.clone()),
                    is_any_local_address: is_for_node && own.len() == 1,
                });
            }
        }
    }
    found
}

impl Entrance {
    fn judge(
        &self,
        node: &Node,
        site: &Site,
        successor: Successor,
        opened: &mut Opened,
        findings: &mut Findings,
    ) {
        let mut today = self.traffic.clone();
        today.is_for_node = true;
        let still_dropped = match successor {
            Successor::Netfilter => self.dropped_before_nat(node, site),
            Successor::Ebpf => Vec::new(),
        };
        for (table, chain) in base_chains(node, today.family, precedes_ipvs) {
            let doubt = || {
                format!(
                    "{table} {} may keep some clients from node ports or external addresses, by rules \
                     that cannot be judged. Only IPVS mode sends that traffic there. Repeat such rules \
                     in a prerouting chain",
                    chain.name
                )
            };
            let Some(walk) = walk(table, chain, site, &today) else {
                findings.warn(doubt());
                continue;
            };
            let is_sites = |chain: &str| !is_policy_chain(chain) && chain != catalog::FIREWALL;
            let by_site = walk
                .dropped
                .iter()
                .filter(|it| it.chain.is_none_or(is_sites));
            let (doubtful, certain): (Vec<_>, Vec<_>) = by_site.partition(|it| it.path.is_doubtful);
            let mut is_opened = false;
            for portal in &self.portals {
                let closed = sources(certain.iter().map(|it| &it.traffic), portal);
                let closed = closed.without(&sources(&still_dropped, portal));
                if !closed.is_empty() {
                    is_opened = true;
                    let all = opened.sources.entry((self.matcher(), *portal));
                    let (_, all) = all.or_insert_with(|| (self.traffic.clone(), Values::default()));
                    *all = Values::from_iter([std::mem::take(all), closed]);
                }
            }
            if is_opened {
                opened.causes.insert(walk.cause(&certain));
                opened.caveats.insert(walk.caveat());
            } else if !doubtful.is_empty() || walk.unjudged_drops.iter().copied().any(is_sites) {
                findings.warn(doubt());
            }
        }
    }

    fn dropped_before_nat(&self, node: &Node, site: &Site) -> Vec<Traffic> {
        let chains = base_chains(node, self.traffic.family, |chain| chain.precedes_nat);
        let walks = chains.filter_map(|(table, chain)| walk(table, chain, site, &self.traffic));
        let dropped = walks.flat_map(|walk| walk.dropped);
        let certain = dropped.filter(|it| !it.path.is_doubtful);
        certain.map(|it| it.traffic).collect()
    }

    fn matcher(&self) -> Matcher {
        let device = self.traffic.get(Field::InDevice);
        Matcher {
            device: self.traffic.names(Field::InDevice, device).concat(),
            is_any_local_address: self.is_any_local_address,
        }
    }
}

fn sources<'a>(parts: impl IntoIterator<Item = &'a Traffic>, portal: &Portal) -> Values {
    let reaching = parts.into_iter().filter(|part| part.reaches(portal));
    let ranges = reaching.flat_map(|part| part.get(Field::Source).ranges());
    ranges.copied().collect()
}

/// What a rule needs of an entrance.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Matcher {
    device: String,
    is_any_local_address: bool,
}

#[derive(Default)]
struct Opened {
    /// All traffic of the entrance, and those of its sources that are shut out today.
    sources: BTreeMap<(Matcher, Portal), (Traffic, Values)>,
    causes: BTreeSet<String>,
    caveats: BTreeSet<String>,
}

impl Opened {
    fn refuse(self, family: Family, successor: Successor, findings: &mut Findings) {
        if self.sources.is_empty() {
            return;
        }
        let ports = self
            .sources
            .iter()
            .map(
                |((matcher, portal), (traffic, _))| match matcher.is_any_local_address {
                    true => format!("node port {}/{}", portal.port, protocol(traffic, portal)),
                    false => portal.to_string(),
                },
            );
        let problem = format!(
            "{}, and so keeps clients from {}. Only IPVS mode sends that traffic through the input \
             hook (INPUT), so this change would let them in{}",
            sample(&self.causes, 2, ", and "),
            sample(BTreeSet::from_iter(ports), 6, ", "),
            String::from_iter(self.caveats.iter().cloned()),
        );
        let remedy = match (successor, self.command(family)) {
            (Successor::Ebpf, _) => EBPF_REMEDY.into(),
            (Successor::Netfilter, Some(command)) => format!(
                "To keep them out in every mode, run this now and at boot: `{command}`. If they may \
                 come in, skip this check"
            ),
            (Successor::Netfilter, None) => "To keep them out in every mode, repeat those rules for \
                these ports in a prerouting chain with the priority mangle, now and at boot. If they \
                may come in, skip this check"
                .into(),
        };
        findings.refuse(Check::InputRules, problem, remedy);
    }

    /// `None` where it would be too long to print, or a device's name would need quoting.
    fn command(&self, family: Family) -> Option<String> {
        let mut ports = BTreeMap::<_, Vec<String>>::new();
        for ((matcher, portal), (traffic, closed)) in &self.sources {
            let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
            if !matcher.device.chars().all(is_plain) {
                return None;
            }
            let start = format!(
                "iifname \"{}\"{}",
                matcher.device,
                source_match(traffic, closed)
            );
            let address = (!matcher.is_any_local_address).then_some(portal.address);
            let alike = ports.entry((start, protocol(traffic, portal), address));
            alike.or_default().push(portal.port.to_string());
        }
        let mut addresses = BTreeMap::<_, Vec<String>>::new();
        for ((start, protocol, address), ports) in ports {
            let end = format!("{protocol} dport {{ {} }}", ports.join(", "));
            let alike = addresses
                .entry((start, end, address.is_some()))
                .or_default();
            alike.extend(address.map(|it| it.to_string()));
        }
        let rules = addresses
            .into_iter()
            .map(|((start, end, is_named), addresses)| {
                let destination = match is_named {
                    true => format!("{family} daddr {{ {} }}", addresses.join(", ")),
                    false => "fib daddr type local".into(),
                };
                format!("ct state new {start} {destination} {end} drop; ")
            });
        let command = format!(
            "nft 'table {family} closed-ports {{ chain prerouting {{ type filter hook prerouting \
             priority mangle; {}}}; }}'",
            String::from_iter(rules)
        );
        (command.len() <= LONGEST_COMMAND).then_some(command)
    }
}

fn protocol(traffic: &Traffic, portal: &Portal) -> String {
    let names = traffic.names(Field::Protocol, &Values::one(portal.protocol));
    names.concat().to_lowercase()
}

/// By those that are shut out or by those that are not, whichever is shorter. Empty for all.
fn source_match(traffic: &Traffic, closed: &Values) -> String {
    let open = traffic.get(Field::Source).without(closed);
    let (not, listed) = match open.ranges().len() < closed.ranges().len() {
        _ if open.is_empty() => return String::new(),
        true => ("!= ", &open),
        false => ("", closed),
    };
    let names = traffic.names(Field::Source, listed).join(", ");
    format!(" {} saddr {not}{{ {names} }}", traffic.family)
}
