//! nftables mode drops new connections to each address of the Service range that no Service has.
//! The other modes leave those alone, so real hosts may be there.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};

use super::services::Services;
use crate::ansible::sample;
use crate::kernel::conntrack;
use crate::model::Node;
use crate::ownership::Ranges;
use crate::rollout::check::Findings;
use crate::rollout::service_range;

pub fn judge(node: &Node, services: &Services, ranges: &Ranges) -> Result<Findings> {
    let mut findings = Findings::default();
    if ranges.0.is_empty() {
        return Ok(findings);
    }
    // Service addresses are put on devices one by one, with no network around them.
    let networks = node.addresses.iter().map(|address| address.net);
    let networks = networks.filter(|net| net.prefix_len() < net.max_prefix_len());
    let inside = networks.filter(|net| ranges.contains(net.addr()));
    let inside = BTreeSet::from_iter(inside.map(|net| net.trunc()));
    let hosts = answering_hosts(node, services, ranges)?;
    let hosts = hosts
        .iter()
        .filter(|host| !inside.iter().any(|net| net.contains(*host)));
    for (what, which) in [
        ("the node's own network", sample(&inside, 4, ", ")),
        (
            "hosts that the node or its pods connect to",
            sample(hosts, 4, ", "),
        ),
    ] {
        if !which.is_empty() {
            service_range::refuse(ranges, &format!("{what} ({which})"), &mut findings);
        }
    }
    Ok(findings)
}

/// By where the answers come from, which for a Service is its endpoint.
fn answering_hosts(node: &Node, services: &Services, ranges: &Ranges) -> Result<BTreeSet<IpAddr>> {
    if conntrack::is_empty()? {
        return Ok(BTreeSet::new());
    }
    let cluster_ips = services.cluster_ips.iter().map(|portal| portal.address);
    let local = node.addresses.iter().map(|address| address.net.addr());
    let known = BTreeSet::from_iter(cluster_ips.chain(local));
    let mut hosts = BTreeSet::new();
    conntrack::visit(
        |_| true,
        |flow| {
            let host = flow.entry.reply.source.ip();
            if flow.is_answered() && ranges.contains(host) && !known.contains(&host) {
                hosts.insert(host);
            }
        },
    )
    .context("cannot list the conntrack flows")?;
    Ok(hosts)
}
