//! Node ports on addresses where the new mode will not answer.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};

use super::services::Services;
use crate::ansible::sample;
use crate::kernel::conntrack;
use crate::model::{Family, Node, Portal, TCP};
use crate::node::proxy::Settings;
use crate::ownership::firewall::{Site, is_routable};
use crate::ownership::{Mode, catalog};
use crate::rollout::check::{Check, Findings};

pub struct NodePorts<'a> {
    settings: &'a Settings,
    /// Where they answer now, and would not in nftables mode. Without loopback.
    other_addresses: BTreeSet<IpAddr>,
    /// Those of them that no pod's gateway has.
    outer_addresses: Vec<IpAddr>,
    /// What connections that conntrack still knows were addressed to.
    in_use: BTreeSet<Portal>,
    /// Counted from 1.31 on, since the boot.
    localhost_connections: u64,
}

impl<'a> NodePorts<'a> {
    pub fn observe(
        node: &Node,
        site: &Site,
        services: &Services,
        settings: &'a Settings,
        primary: &[IpAddr],
    ) -> Result<Self> {
        let ports = &services.node_ports;
        let has_ports = |address| ports.iter().any(|it| it.0 == Family::of(address));
        let is_ipvs_link = |link| node.ipvs_link.is_some_and(|it| it.index == link);
        // With a list, every mode answers on the same addresses.
        let changes = settings.node_port_addresses.is_empty() && !primary.is_empty();
        let own = node
            .addresses
            .iter()
            .filter(|it| changes && !is_ipvs_link(it.link));
        let other_addresses: BTreeSet<_> = own
            .map(|it| it.net.addr())
            .filter(|it| is_routable(*it) && !primary.contains(it) && has_ports(*it))
            .collect();

        let mut in_use = BTreeSet::new();
        let note = |portal: Portal| {
            let Portal {
                address,
                protocol,
                port,
            } = portal;
            let is_localhost = address.is_ipv4() && address.is_loopback() && node.routes_localnet;
            if (is_localhost || other_addresses.contains(&address))
                && ports.contains(&(Family::of(address), protocol, port))
            {
                in_use.insert(portal);
            }
            false
        };
        let may_be_used =
            !ports.is_empty() && (node.routes_localnet || !other_addresses.is_empty());
        if may_be_used && !conntrack::is_empty()? {
            conntrack::find(note).context("cannot list the conntrack flows")?;
        }
        let counter = node
            .counters
            .iter()
            .find(|it| it.name == catalog::LOCALHOST_COUNTER);
        Ok(Self {
            settings,
            outer_addresses: other_addresses
                .iter()
                .copied()
                .filter(|it| !site.pods.contains(*it))
                .collect(),
            other_addresses,
            in_use,
            localhost_connections: counter.map_or(0, |it| it.packets),
        })
    }

    /// For a switch from iptables mode, the only one that serves them there.
    pub fn on_localhost(&self, target: Mode) -> Findings {
        const REMEDY: &str =
            "Point those clients at the node's address or the Service's cluster IP";
        let keeps_tcp = target == Mode::Nftables && self.settings.has_nftables_localhost;
        let is_lost = |it: &&Portal| it.address.is_loopback() && !(keeps_tcp && it.protocol == TCP);
        let lost: Vec<_> = self.in_use.iter().filter(is_lost).collect();
        let mut findings = Findings::default();
        if !lost.is_empty() {
            let problem = format!(
                "node ports are in use on localhost ({}), where {target} mode does not serve them",
                sample(lost, 4, ", ")
            );
            findings.refuse(Check::NodePorts, problem, REMEDY);
        } else if self.localhost_connections > 0 && !keeps_tcp {
            findings.warn(format!(
                "node ports have been used on localhost, where {target} mode does not serve them: \
                 the nfacct counter {} is at {}. {REMEDY}",
                catalog::LOCALHOST_COUNTER,
                self.localhost_connections
            ));
        }
        findings
    }

    /// For a switch to nftables mode.
    pub fn on_other_addresses(&self) -> Findings {
        const RULE: &str = "nftables mode serves node ports only on the Node's primary addresses";
        const REMEDY: &str =
            "To keep them, list their ranges and the Nodes' own in kube-proxy's nodePortAddresses";
        let is_lost = |it: &&Portal| self.other_addresses.contains(&it.address);
        let lost: Vec<_> = self.in_use.iter().filter(is_lost).collect();
        let mut findings = Findings::default();
        if !lost.is_empty() {
            let problem = format!(
                "{RULE}, and they are in use on others ({})",
                sample(lost, 4, ", ")
            );
            findings.refuse(Check::NodePorts, problem, REMEDY);
        } else if !self.outer_addresses.is_empty() {
            findings.warn(format!(
                "{RULE}, so no longer on {}. No connection uses them there now. {REMEDY}",
                sample(&self.outer_addresses, 4, ", ")
            ));
        }
        findings
    }
}
