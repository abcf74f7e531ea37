//! In IPVS mode each node takes every Service's addresses as its own, for all ports. It can then
//! no longer talk to whoever really has such an address.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::balancers;
use crate::cluster::checks::{Check, Findings, some_of};
use crate::cluster::objects::{Service, kubeadm};
use crate::cluster::snapshot::Snapshot;

const USES_PRIVATE_NETWORK: &str = "load-balancer.hetzner.cloud/use-private-ip";

pub fn check(cluster: &Snapshot, findings: &mut Findings) {
    check_nodes(cluster, findings);
    check_control_plane(cluster, findings);
    check_cloud_balancers(cluster, findings);
}

/// "namespace/name (what `describe` says)" for each Service with an outside address that it knows.
fn holders(cluster: &Snapshot, describe: impl Fn(&Service, IpAddr) -> Option<String>) -> String {
    some_of(cluster.proxied().filter_map(|service| {
        let found = (service.outside_addresses()).find_map(|address| describe(service, address))?;
        Some(format!("{} ({found})", service.full_name()))
    }))
}

fn check_nodes(cluster: &Snapshot, findings: &mut Findings) {
    let mut nodes: BTreeMap<IpAddr, &str> = BTreeMap::new();
    for node in cluster.nodes() {
        nodes.extend(
            node.addresses(&["InternalIP"])
                .map(|address| (address, node.name())),
        );
    }
    let clashes = holders(cluster, |_, address| {
        Some(format!("{address} of {}", nodes.get(&address)?))
    });
    if !clashes.is_empty() && cluster.nodes().nth(1).is_some() {
        findings.refuse(
            Check::ServiceAddresses,
            format!(
                "in IPVS mode the other nodes could no longer reach a Node whose address a \
                 Service has: {clashes}"
            ),
            "Give those Services addresses of their own, or node ports",
        );
    }
}

fn check_control_plane(cluster: &Snapshot, findings: &mut Findings) {
    const REMEDY: &str = "Give those Services addresses of their own";
    let settings = cluster.get(&kubeadm::settings());
    let mut endpoints = kubeadm::api_endpoints(settings, cluster.get(&kubeadm::config_map()));
    endpoints.extend(balancers::kube_vip_endpoints(cluster));
    // A Service on the API server's own port carries that traffic today, and goes on doing so.
    let carries = |service: &Service, port| service.spec.ports.iter().any(|own| own.port == port);
    let clashes = holders(cluster, |service, address| {
        let mut there = endpoints.iter().filter(|endpoint| endpoint.ip() == address);
        let is_lost = there.any(|endpoint| !carries(service, endpoint.port()));
        is_lost.then(|| address.to_string())
    });
    if !clashes.is_empty() {
        let problem = format!(
            "in IPVS mode the nodes could no longer reach the API server, since a Service has its \
             address: {clashes}"
        );
        return findings.refuse(Check::ServiceAddresses, problem, REMEDY);
    }
    // Where the endpoint is a name, only the certificate hints at its address.
    let certified = settings
        .map(kubeadm::certified_addresses)
        .unwrap_or_default();
    let suspects = holders(cluster, |_, address| {
        certified.contains(&address).then(|| address.to_string())
    });
    if endpoints.is_empty() && !suspects.is_empty() {
        let problem = format!(
            "a Service has an address that the API server's certificate names: {suspects}. If the \
             nodes reach the API server there, IPVS mode cuts them off"
        );
        findings.refuse(
            Check::ServiceAddresses,
            problem,
            format!("{REMEDY}. If they do not, skip this check"),
        );
    }
}

/// A balancer that proxies, or checks the nodes' health, may connect from the address in the
/// Service's status. A node drops a packet that comes from one of its own addresses.
fn check_cloud_balancers(cluster: &Snapshot, findings: &mut Findings) {
    const REMEDY: &str = "Have the cloud's controller publish a host name or ipMode: Proxy in \
        their status (Hetzner: the annotation load-balancer.hetzner.cloud/hostname), or use \
        nftables mode";
    let is_balancers =
        |service: &Service, address| service.balancer_addresses().any(|own| own == address);
    let certain = holders(cluster, |service, address| {
        let is_private = matches!(address, IpAddr::V4(address) if address.is_private());
        let connects_from_it = service.annotation(USES_PRIVATE_NETWORK) == Some("true");
        (connects_from_it && is_private && is_balancers(service, address))
            .then(|| address.to_string())
    });
    if !certain.is_empty() {
        let problem = format!(
            "in IPVS mode the nodes would drop what their load balancer sends, since it connects \
             from an address that they take as their own: {certain}"
        );
        return findings.refuse(Check::ServiceAddresses, problem, REMEDY);
    }
    let is_in_a_cloud = cluster.nodes().any(|it| it.spec.provider_id.is_some());
    let suspects = holders(cluster, |service, address| {
        is_balancers(service, address).then(|| address.to_string())
    });
    if is_in_a_cloud && !suspects.is_empty() && !balancers::has_own(cluster) {
        let problem = format!(
            "in IPVS mode the nodes take their load balancers' addresses as their own, and drop \
             what a balancer sends from there, such as its health checks: {suspects}"
        );
        let remedy =
            format!("{REMEDY}. If your balancers send nothing from there, skip this check");
        findings.refuse(Check::ServiceAddresses, problem, remedy);
    }
}
