//! What works only because IPVS mode makes each Service's address one of the node's own.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};

use super::services::Services;
use crate::ansible::sample;
use crate::kernel::{route, sysctl};
use crate::model::{Family, Node, Portal};
use crate::rollout::check::{Check, Findings};

/// In the other modes the kernel looks for a route before any rule translates the node's own
/// connections. A replacement translates them earlier, or brings a route.
pub fn routes(node: &Node, services: &Services) -> Result<Findings> {
    let held = held(node, &services.cluster_ips);
    let local: BTreeSet<_> = node.addresses.iter().map(|it| it.net.addr()).collect();
    let (mut routed, mut stranded) = (BTreeSet::new(), BTreeSet::new());
    for family in Family::BOTH {
        let mut of_family = held.iter().copied().filter(|it| Family::of(*it) == family);
        for address in [of_family.next(), of_family.next_back()]
            .into_iter()
            .flatten()
        {
            // The address itself has a local route for as long as the device holds it.
            let Some(free) = neighbours(address).find(|it| !local.contains(it)) else {
                continue;
            };
            match route::source_towards(free).context("cannot look up a route")? {
                Some(_) => routed.insert(address),
                None => stranded.insert(address),
            };
        }
    }
    let mut findings = Findings::default();
    let problem = format!(
        "the node has no route to cluster IPs such as {}. It reaches them only because IPVS mode \
         makes them local, and in another mode its own connections to them fail",
        sample(&stranded, 4, ", ")
    );
    let remedy = "Add a route for the Service range, now and at boot, such as \
                  `ip route add RANGE dev DEVICE` with the device that has the Node's address";
    match (stranded.is_empty(), routed.is_empty()) {
        (true, _) => {}
        (false, true) => findings.refuse(Check::ServiceRoute, problem, remedy),
        // The node's programs may well use only the other family.
        (false, false) => findings.warn(format!("{problem}. {remedy}")),
    }
    Ok(findings)
}

/// Without `strictARP` every node answers ARP for them, which may be all that draws their traffic.
pub fn announcements(node: &Node, services: &Services) -> Result<Findings> {
    let is_ipvs_link = |link| node.ipvs_link.is_some_and(|it| it.index == link);
    let is_on_a_network = |address: &IpAddr| {
        let mut networks = node.addresses.iter().filter(|it| !is_ipvs_link(it.link));
        let is_own = networks.clone().any(|it| it.net.addr() == *address);
        address.is_ipv4() && !is_own && networks.any(|it| it.net.contains(address))
    };
    let answered = held(node, &services.external)
        .into_iter()
        .filter(is_on_a_network);
    let answered = sample(answered, 4, ", ");
    let mut findings = Findings::default();
    if !answered.is_empty() && sysctl::read("net.ipv4.conf.all.arp_ignore")?.as_deref() == Some("0")
    {
        let problem = format!(
            "the node answers ARP for {answered} only because IPVS mode makes those addresses \
             local, so their clients would lose them"
        );
        let remedy = "Have MetalLB or keepalived announce them. If something does, skip this check";
        findings.refuse(Check::ServiceAddresses, problem, remedy);
    }
    Ok(findings)
}

/// Those of the addresses that are on `kube-ipvs0`.
fn held(node: &Node, portals: &BTreeSet<Portal>) -> BTreeSet<IpAddr> {
    let wanted: BTreeSet<_> = portals.iter().map(|it| it.address).collect();
    let on_the_link = node.addresses_on(node.ipvs_link).map(|it| it.net.addr());
    on_the_link.filter(|it| wanted.contains(it)).collect()
}

/// From the smallest range that holds it outward.
fn neighbours(address: IpAddr) -> impl Iterator<Item = IpAddr> {
    (1..=u16::MAX).map(move |bits| match address {
        IpAddr::V4(it) => Ipv4Addr::from_bits(it.to_bits() ^ u32::from(bits)).into(),
        IpAddr::V6(it) => Ipv6Addr::from_bits(it.to_bits() ^ u128::from(bits)).into(),
    })
}
