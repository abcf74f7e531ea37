//! node-local-dns on the DNS Service's address, which works only beside iptables and nftables rules.

use serde_json::Value;

use crate::cluster::checks::dns_cache::{self, DnsCache};
use crate::cluster::checks::{Check, Findings, replacement, warn_if_forbidden};
use crate::cluster::objects::{ApiKind, Object};
use crate::cluster::snapshot::Snapshot;
use crate::network_plugins::REPLACEMENTS;

pub const REDIRECT: ApiKind = ApiKind::new(
    "CiliumLocalRedirectPolicy",
    "cilium.io/v2",
    "ciliumlocalredirectpolicies",
);

pub fn has_cache(cluster: &Snapshot) -> bool {
    !dns_cache::find(cluster).is_empty()
}

pub fn check_ipvs(cluster: &Snapshot, findings: &mut Findings) {
    for cache in dns_cache::find(cluster) {
        findings.refuse(
            Check::NodeLocalDns,
            format!("{}, which IPVS mode takes too", describe(&cache)),
            "Leave only the link-local address in its -localip and its Corefile, and point \
             kubelet's clusterDNS at that",
        );
    }
}

/// Queries then go to the Service's own pods, so none fails.
pub fn check_removal(cluster: &Snapshot, findings: &mut Findings) {
    for cache in dns_cache::find(cluster) {
        let is_redirected = cluster.all(REDIRECT).any(|it| redirects(it, &cache));
        if !is_redirected && !replacement::singles_out(cluster, cache.service) {
            let ways = (REPLACEMENTS.iter())
                .filter_map(|it| Some(format!("{} {}", it.name, it.how_to_spare_dns?)));
            findings.warn(format!(
                "{}, so the replacement will send queries past it. Give {}; or point kubelet's \
                 clusterDNS at the link-local address.",
                describe(&cache),
                Vec::from_iter(ways).join(", ")
            ));
            warn_if_forbidden(cluster, REDIRECT, "whether one does that already", findings);
        }
    }
}

fn redirects(policy: &Value, cache: &DnsCache) -> bool {
    let from = policy.at("/spec/redirectFrontend");
    let by_name = from.text("/serviceMatcher/serviceName") == cache.service.metadata.name
        && from.text("/serviceMatcher/namespace") == cache.service.metadata.namespace;
    by_name || from.text("/addressMatcher/ip").parse() == Ok(cache.address)
}

fn describe(cache: &DnsCache) -> String {
    let daemon_set = cache.pod.holder();
    format!(
        "node-local-dns ({daemon_set}) listens on {}, the address of the Service {}",
        cache.address,
        cache.service.full_name()
    )
}
