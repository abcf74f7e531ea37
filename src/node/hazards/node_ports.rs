//! Node ports on addresses where they will no longer answer.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};

use super::services::Services;
use crate::ansible::sample;
use crate::kernel::conntrack;
use crate::model::{Family, Node, Portal, TCP};
use crate::network_plugins::{self, NodePortAddresses, REPLACEMENTS};
use crate::node::observe::data_planes;
use crate::node::proxy::Settings;
use crate::ownership::firewall::{Site, is_routable};
use crate::ownership::{Mode, Ranges, catalog};
use crate::rollout::check::{Check, Findings};

const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const LOCALHOST_REMEDY: &str =
    "Point those clients at the node's address or the Service's cluster IP";

pub struct NodePorts<'a> {
    node: &'a Node,
    site: &'a Site,
    primary: &'a [IpAddr],
    /// Where they answer now, without localhost. Empty where the primary addresses are not known.
    addresses: BTreeSet<IpAddr>,
    /// What connections that conntrack still knows were addressed to.
    in_use: BTreeSet<Portal>,
    /// Counted from 1.31 on, since the boot.
    localhost_connections: u64,
    /// To which addresses the node's network plugins keep node ports by default.
    limits: Vec<NodePortAddresses>,
}

impl<'a> NodePorts<'a> {
    /// `modes` are those that kube-proxy may be in now.
    pub fn observe(
        node: &'a Node,
        site: &'a Site,
        services: &Services,
        (modes, settings): (&[Mode], &Settings),
        primary: &'a [IpAddr],
    ) -> Result<Self> {
        let ports = &services.node_ports;
        let answers = |address| {
            ports.iter().any(|it| it.0 == Family::of(address))
                && modes
                    .iter()
                    .any(|mode| serves(*mode, settings, primary, address, TCP))
        };
        // These two devices hold the Services' addresses, not the node's.
        let dummies = [node.ipvs_link, node.router_link];
        let is_a_dummy = |link| dummies.iter().flatten().any(|it| it.index == link);
        let own = node.addresses.iter().filter(|it| !is_a_dummy(it.link));
        let addresses: BTreeSet<_> = own
            .map(|it| it.net.addr())
            .filter(|it| !primary.is_empty() && is_routable(*it) && answers(*it))
            .collect();
        let on_localhost = answers(LOCALHOST);

        let mut in_use = BTreeSet::new();
        let note = |portal: Portal| {
            let address = portal.address;
            let is_localhost = address.is_ipv4() && address.is_loopback() && node.routes_localnet;
            if (is_localhost && on_localhost || addresses.contains(&address))
                && ports.contains(&(Family::of(address), portal.protocol, portal.port))
            {
                in_use.insert(portal);
            }
            false
        };
        if (on_localhost && node.routes_localnet || !addresses.is_empty())
            && !conntrack::is_empty()?
        {
            conntrack::find(note).context("cannot list the conntrack flows")?;
        }
        let mut counters = node.counters.iter();
        let counter = counters.find(|it| it.name == catalog::LOCALHOST_COUNTER && on_localhost);
        Ok(Self {
            node,
            site,
            primary,
            addresses,
            in_use,
            localhost_connections: counter.map_or(0, |it| it.packets),
            limits: (data_planes()?.iter())
                .filter_map(|it| Some(network_plugins::named(it.name)?.node_ports?.0))
                .collect(),
        })
    }

    /// For a switch to that mode, with those settings.
    pub fn after_a_switch(&self, mode: Mode, settings: &Settings) -> Findings {
        const REMEDY: &str = "To keep them, set nodePortAddresses in unproxy_proxy_config to \
                              their ranges and the Nodes' own";
        let is_lost = |address, protocol| !serves(mode, settings, self.primary, address, protocol);
        let (local, others) = self.used(|it| is_lost(it.address, it.protocol));
        let mut findings = Findings::default();
        let consequence = format!("where {mode} mode will not serve them");
        if !local.is_empty() {
            let problem = format!("node ports are in use on localhost ({local}), {consequence}");
            findings.refuse(Check::NodePorts, problem, LOCALHOST_REMEDY);
        } else if is_lost(LOCALHOST, TCP)
            && let Some(problem) = self.earlier_use(&consequence)
        {
            let remedy = format!("{LOCALHOST_REMEDY}, and then skip this check");
            findings.refuse(Check::NodePorts, problem, remedy);
        }
        let rule = match settings.node_port_addresses.is_empty() {
            true => "nftables mode serves node ports only on the Node's primary addresses",
            false => "kube-proxy will serve node ports only on its nodePortAddresses",
        };
        let unused = self.addresses.iter();
        let unused = unused.filter(|it| is_lost(**it, TCP) && !self.site.pods.contains(**it));
        let unused = sample(unused, 4, ", ");
        if !others.is_empty() {
            let problem = format!("{rule}, and they are in use on others ({others})");
            findings.refuse(Check::NodePorts, problem, REMEDY);
        } else if !unused.is_empty() {
            findings.warn(format!(
                "{rule}, so no longer on {unused}. No connection uses them there now. {REMEDY}"
            ));
        }
        findings
    }

    /// Every replacement serves the Node's primary addresses, and the probes go only there.
    pub fn after_a_removal(&self) -> Findings {
        const CONSEQUENCE: &str = "where the replacement may not serve them";
        let settings = (REPLACEMENTS.iter())
            .filter_map(|it| Some(format!("{}: {}", it.name, it.node_ports?.1)));
        let remedy = format!(
            "Have it serve those addresses ({}), or point the clients at the Node's own",
            sample(settings, REPLACEMENTS.len(), "; ")
        );
        let mut findings = Findings::default();
        let mut add = |is_certain, problem: String, remedy: &str| match is_certain {
            true => findings.refuse(Check::NodePorts, problem, remedy),
            false => findings.warn(format!("{problem}. {remedy}")),
        };
        let only_primary = self.limits.contains(&NodePortAddresses::Primary);
        let one_each = self.limits.contains(&NodePortAddresses::OneForEachDevice);
        let is_unserved = |it| only_primary || one_each && self.is_secondary(it);
        let is_other = |it: &Portal| !self.primary.contains(&it.address);
        for is_certain in [true, false] {
            let (local, others) =
                self.used(|it| is_other(it) && is_unserved(it.address) == is_certain);
            if !local.is_empty() {
                let problem =
                    format!("node ports are in use on localhost ({local}), {CONSEQUENCE}");
                add(is_certain, problem, LOCALHOST_REMEDY);
            }
            if !others.is_empty() {
                let problem = format!(
                    "node ports are in use on addresses that are not the Node's ({others}), {CONSEQUENCE}"
                );
                add(is_certain, problem, &remedy);
            }
        }
        if !self.in_use.iter().any(|it| it.address.is_loopback())
            && let Some(problem) = self.earlier_use(CONSEQUENCE)
        {
            add(only_primary, problem, LOCALHOST_REMEDY);
        }
        findings
    }

    /// A sample of those in use on localhost, and of those on other addresses.
    fn used(&self, wanted: impl Fn(&Portal) -> bool) -> (String, String) {
        let found = self.in_use.iter().filter(|it| wanted(it));
        let (local, others): (Vec<&Portal>, Vec<_>) =
            found.partition(|it| it.address.is_loopback());
        (sample(local, 4, ", "), sample(others, 4, ", "))
    }

    /// Whether its device has an earlier address of that family, or the Node's own.
    fn is_secondary(&self, address: IpAddr) -> bool {
        let all = || self.node.addresses.iter();
        let link = all().find(|it| it.net.addr() == address).map(|it| it.link);
        let beside = all()
            .filter(|it| Some(it.link) == link)
            .map(|it| it.net.addr());
        let beside = beside.filter(|it| is_routable(*it) && it.is_ipv4() == address.is_ipv4());
        let served = beside.min_by_key(|it| !self.primary.contains(it));
        !address.is_loopback() && served.is_some_and(|it| it != address)
    }

    fn earlier_use(&self, consequence: &str) -> Option<String> {
        let (counter, count) = (catalog::LOCALHOST_COUNTER, self.localhost_connections);
        (count > 0).then(|| format!(
            "node ports have been used on localhost, {consequence}: the nfacct counter {counter} is at {count}"
        ))
    }
}

/// Whether kube-proxy answers on a node port at one of the node's addresses.
pub fn serves(
    mode: Mode,
    settings: &Settings,
    primary: &[IpAddr],
    address: IpAddr,
    protocol: u8,
) -> bool {
    let words = &settings.node_port_addresses;
    // A list that says nothing of a family leaves all of its addresses open.
    let verdicts = words.iter().filter_map(|word| match word.as_str() {
        "all" => Some(true),
        "primary" => Some(primary.contains(&address)),
        "localhost" => Some(address.is_loopback()),
        range => {
            let range = Ranges::parse_one(range).ok()?;
            (range.addr().is_ipv4() == address.is_ipv4()).then(|| range.contains(&address))
        }
    });
    let is_listed = verdicts.max().unwrap_or(true);
    match (mode, address.is_loopback()) {
        (Mode::Ipvs, true) => false,
        (Mode::Iptables | Mode::Userspace, true) => is_listed && !settings.lacks_iptables_localhost,
        (Mode::Nftables, true) => settings.has_nftables_localhost && protocol == TCP,
        (Mode::Nftables, false) if words.is_empty() => primary.contains(&address),
        (_, false) => is_listed,
    }
}
