//! In IPVS mode a Service's address is the node's own, so its traffic must pass the input hook.
//! The other modes translate the address first, and the traffic is forwarded.

use std::collections::BTreeSet;

use super::services::Services;
use crate::ansible::sample;
use crate::model::{Chain, Family, Field, Node, Portal, Table};
use crate::ownership::catalog;
use crate::ownership::firewall::{Decision, Site, Traffic, Walk, is_routable};
use crate::rollout::check::{Check, Findings};

/// IPVS takes its packets before the chains from here on see them.
const IPVS_PRIORITY: i32 = 99;

enum Clients {
    Pods,
    Outside,
}

/// One kind of Service traffic.
struct Kind {
    name: &'static str,
    /// What a rule for it would match.
    accept: &'static str,
    clients: Clients,
    portals: Vec<Portal>,
    traffic: Traffic,
    /// A rule for only another device is not about it.
    site: Site,
}

pub fn judge(node: &Node, site: &Site, services: &Services) -> Findings {
    let mut findings = Findings::default();
    for family in Family::BOTH {
        let kinds = kinds(node, site, services, family);
        for (table, chain) in base_chains(node, family, precedes_ipvs) {
            for kind in &kinds {
                kind.judge(table, chain, &mut findings);
            }
        }
    }
    findings
}

pub fn precedes_ipvs(chain: &Chain) -> bool {
    chain.input_priority.is_some_and(|it| it < IPVS_PRIORITY)
}

pub fn base_chains(
    node: &Node,
    family: Family,
    is_wanted: fn(&Chain) -> bool,
) -> impl Iterator<Item = (&Table, &Chain)> {
    let tables = node.tables.iter().chain(&node.other_firewalls);
    let tables = tables.filter(move |table| table.family == family);
    let chains = tables.flat_map(|table| table.chains.iter().map(move |chain| (table, chain)));
    chains.filter(move |(_, chain)| chain.rules.is_some() && is_wanted(chain))
}

/// Without kube-proxy's own chains, whose work the new mode does too.
pub fn walk<'a>(
    table: &'a Table,
    chain: &'a Chain,
    site: &'a Site,
    traffic: &Traffic,
) -> Option<Walk<'a>> {
    let is_proxys = |name: &str| catalog::proxy_chain(&table.name, name).is_some();
    Walk::run(table, chain, site, &is_proxys, vec![traffic.clone()])
}

fn kinds(node: &Node, site: &Site, services: &Services, family: Family) -> Vec<Kind> {
    let of_family = |portals: &BTreeSet<Portal>| {
        let portals = portals.iter().copied();
        portals
            .filter(|it| Family::of(it.address) == family)
            .collect()
    };
    let node_ports = services.node_ports.iter().filter(|it| it.0 == family);
    let node_ports = node_ports.flat_map(|&(_, protocol, port)| {
        site.addresses_in(family).map(move |address| Portal {
            address,
            protocol,
            port,
        })
    });
    let pod_devices = node.devices_holding(|it| site.pods.contains(it));
    let other_devices = match site.pods.0.is_empty() {
        true => site.devices.clone(),
        false => node.devices_holding(is_routable).without(&pod_devices),
    };
    let kind = |name, accept, clients, portals: Vec<Portal>| {
        let traffic = Traffic::to_portals(family, &portals);
        let (traffic, devices) = match clients {
            Clients::Pods => {
                let traffic = traffic.narrowed(Field::Source, &site.pods_in(family));
                (
                    traffic.narrowed(Field::InDevice, &other_devices.complement()),
                    &pod_devices,
                )
            }
            Clients::Outside => (
                traffic.narrowed(Field::InDevice, &site.devices),
                &site.devices,
            ),
        };
        let site = Site {
            devices: devices.clone(),
            pods: site.pods.clone(),
            ..Site::default()
        };
        Kind {
            name,
            accept,
            clients,
            portals,
            traffic,
            site,
        }
    };
    let kinds = [
        kind(
            "pods' connections to cluster IPs",
            "the Service range",
            Clients::Pods,
            of_family(&services.cluster_ips),
        ),
        kind(
            "connections to node ports",
            "the range of node ports",
            Clients::Outside,
            node_ports.collect(),
        ),
        kind(
            "connections to external and load-balancer addresses",
            "those addresses",
            Clients::Outside,
            of_family(&services.external),
        ),
    ];
    kinds
        .into_iter()
        .filter(|it| !it.portals.is_empty())
        .collect()
}

impl Kind {
    fn judge(&self, table: &Table, chain: &Chain, findings: &mut Findings) {
        let Some(walk) = walk(table, chain, &self.site, &self.traffic) else {
            return findings.warn(format!(
                "{table} {} has too many rules to follow. Check that it accepts Service traffic, \
                 which passes there in IPVS mode",
                chain.name
            ));
        };
        let dropped: Vec<_> = walk
            .dropped
            .iter()
            .filter(|it| !self.is_a_ban(it))
            .collect();
        let is_hit = |portal: &&Portal| dropped.iter().any(|it| it.traffic.reaches(portal));
        let (lost, at_risk): (Vec<&Portal>, Vec<_>) =
            self.portals.iter().filter(is_hit).partition(|portal| {
                dropped
                    .iter()
                    .any(|it| !it.path.is_doubtful && it.traffic.reaches(portal))
                    && !walk
                        .accepted
                        .iter()
                        .any(|it| it.traffic.reaches(portal) && self.may_be_enough(it))
            });
        let is_certain = !lost.is_empty();
        let portals = if is_certain { lost } else { at_risk };
        let Some(first) = portals.first() else { return };
        let dropped: Vec<_> = dropped
            .into_iter()
            .filter(|it| it.traffic.reaches(first))
            .collect();
        let part = self.traffic.describe(
            dropped.iter().map(|it| &it.traffic),
            &[Field::Source, Field::InDevice],
        );
        let problem = format!(
            "{}. In IPVS mode Service traffic passes that input hook (INPUT), and it {} drop {}: {}{}{}",
            walk.cause(&dropped),
            if is_certain { "would" } else { "may" },
            self.name,
            sample(&portals, 3, ", "),
            part.map(|it| format!(". The part that nothing accepts is {it}"))
                .unwrap_or_default(),
            walk.caveat(),
        );
        let remedy = format!(
            "Accept traffic to {} in {}, just above what drops it. Further up, the rule may \
             override NetworkPolicies",
            self.accept, chain.name
        );
        match is_certain {
            true => findings.refuse(Check::InputRules, problem, remedy),
            false => findings.warn(format!("{problem}. {remedy}")),
        }
    }

    /// A rule against particular hosts.
    fn is_a_ban(&self, dropped: &Decision) -> bool {
        let sources = dropped.traffic.get(Field::Source);
        dropped.path.names(Field::Source) && sources != self.traffic.get(Field::Source)
    }

    /// Which devices and addresses this node's pods have is not known exactly. And whoever opened
    /// a Service's very port or address to some hosts knows its clients.
    fn may_be_enough(&self, accepted: &Decision) -> bool {
        let path = accepted.path;
        match self.clients {
            Clients::Pods => path.names(Field::Source) || path.names(Field::InDevice),
            Clients::Outside => {
                path.names(Field::Source)
                    && (path.names(Field::Port) || path.names(Field::Destination))
            }
        }
    }
}
