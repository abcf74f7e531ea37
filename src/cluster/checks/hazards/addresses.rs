//! In IPVS mode each node takes every Service's addresses as its own, for all ports. It can then
//! no longer talk to whoever really has such an address.

use std::net::IpAddr;

use super::balancers;
use crate::cluster::checks::shared_addresses::Taken;
use crate::cluster::checks::{Check, Findings};
use crate::cluster::objects::Service;
use crate::cluster::snapshot::Snapshot;

const USES_PRIVATE_NETWORK: &str = "load-balancer.hetzner.cloud/use-private-ip";

pub fn check(cluster: &Snapshot, findings: &mut Findings) {
    let taken = Taken::new(cluster, Service::outside_addresses);
    check_nodes(cluster, &taken, findings);
    check_control_plane(&taken, findings);
    check_cloud_balancers(cluster, findings);
}

fn check_nodes(cluster: &Snapshot, taken: &Taken, findings: &mut Findings) {
    if let Some(clashes) = taken.of_nodes(&["InternalIP"])
        && cluster.nodes().nth(1).is_some()
    {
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

fn check_control_plane(taken: &Taken, findings: &mut Findings) {
    const REMEDY: &str = "Give those Services addresses of their own";
    if let Some(clashes) = taken.of_the_api_server() {
        let problem = format!(
            "in IPVS mode the nodes could no longer reach the API server, since a Service has its \
             address: {clashes}"
        );
        return findings.refuse(Check::ServiceAddresses, problem, REMEDY);
    }
    if let Some(suspects) = taken.perhaps_of_the_api_server() {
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
    let taken = Taken::new(cluster, Service::balancer_addresses);
    let certain = taken.such_that(|service, address| {
        let is_private = matches!(address, IpAddr::V4(address) if address.is_private());
        is_private && service.annotation(USES_PRIVATE_NETWORK) == Some("true")
    });
    if let Some(certain) = certain {
        let problem = format!(
            "in IPVS mode the nodes would drop what their load balancer sends, since it connects \
             from an address that they take as their own: {certain}"
        );
        return findings.refuse(Check::ServiceAddresses, problem, REMEDY);
    }
    let is_in_a_cloud = cluster.nodes().any(|it| it.spec.provider_id.is_some());
    if let Some(suspects) = taken.such_that(|_, _| is_in_a_cloud)
        && !balancers::has_own(cluster)
    {
        let problem = format!(
            "in IPVS mode the nodes take their load balancers' addresses as their own, and drop \
             what a balancer sends from there, such as its health checks: {suspects}"
        );
        let remedy =
            format!("{REMEDY}. If your balancers send nothing from there, skip this check");
        findings.refuse(Check::ServiceAddresses, problem, remedy);
    }
}
