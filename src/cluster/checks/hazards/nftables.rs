//! What nftables mode would drop, and the other modes let through.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::balancers;
use crate::cluster::checks::{Check, Findings, some_of, warn_if_forbidden};
use crate::cluster::objects::{ApiKind, Object, SERVICE, Service, kubeadm, pod_spec};
use crate::cluster::snapshot::Snapshot;
use crate::model::releases::{NFTABLES_SERVES_LOCAL_POLICY, minor_and_patch};
use crate::ownership::Ranges;
use crate::rollout::{listed, service_range};

/// kube-proxy learns the Service range from these alone, so without them it drops nothing.
pub const SERVICE_CIDR: ApiKind =
    ApiKind::new("ServiceCIDR", "networking.k8s.io/v1", "servicecidrs");

pub fn check(cluster: &Snapshot, findings: &mut Findings) {
    check_service_range(cluster, findings);
    check_local_policy(cluster, findings);
}

pub fn service_cidrs(cluster: &Snapshot) -> Vec<String> {
    let all = cluster.all(SERVICE_CIDR);
    let ranges = all.flat_map(|object| object.words("/spec/cidrs"));
    ranges.map(str::to_owned).collect()
}

/// Where kubelets and kube-proxy reach the API server, as far as that is given by address.
pub fn api_servers(cluster: &Snapshot) -> BTreeSet<IpAddr> {
    let settings = cluster.get(&kubeadm::settings());
    let mut endpoints = kubeadm::api_endpoints(settings, cluster.get(&kubeadm::config_map()));
    endpoints.extend(balancers::kube_vip_endpoints(cluster));
    endpoints.iter().map(|endpoint| endpoint.ip()).collect()
}

fn check_service_range(cluster: &Snapshot, findings: &mut Findings) {
    let unchecked = "whether any host lies inside the Service range";
    warn_if_forbidden(cluster, SERVICE_CIDR, unchecked, findings);
    let ranges = Ranges::of_valid(&service_cidrs(cluster));
    let is_inside = |address: &IpAddr| ranges.contains(*address);
    let nodes = cluster.nodes().filter_map(|node| {
        let address = node
            .addresses(&["InternalIP", "ExternalIP"])
            .find(is_inside)?;
        Some(format!("{} at {address}", node.name()))
    });
    // kube-proxy may be told to reach it by its own Service.
    let own_service = cluster.api_address().ok().map(|address| address.ip());
    let servers = api_servers(cluster).into_iter().filter(is_inside);
    let servers = servers.filter(|address| Some(*address) != own_service);
    let pods = cluster.get(&kubeadm::settings()).map(kubeadm::pod_cidrs);
    let pods = Vec::from_iter(pods.iter().flat_map(|text| text.split(',')).map(str::trim));
    let overlaps = |pods: &IpNet| {
        let mut own = ranges.0.iter();
        own.any(|range| range.contains(pods) || pods.contains(range))
    };
    let pods = Ranges::of_valid(&pods).0.into_iter().filter(overlaps);
    let found = [
        ("Nodes", listed(nodes)),
        ("the API server", listed(servers)),
        ("addresses of the pods' range", listed(pods)),
    ];
    let found = found.map(|(what, which)| Some(format!("{what} ({})", which?)));
    if let Some(inside) = listed(found.into_iter().flatten()) {
        service_range::refuse(&ranges, &inside, findings);
    }
}

fn check_local_policy(cluster: &Snapshot, findings: &mut Findings) {
    let image = cluster
        .daemon_set()
        .map(|it| it.text(&pod_spec::image_pointer(it)));
    let own = image
        .and_then(pod_spec::image_tag)
        .and_then(minor_and_patch);
    let release = own.or(minor_and_patch(&cluster.version));
    let Some((minor, patch)) = release.filter(|it| *it < NFTABLES_SERVES_LOCAL_POLICY) else {
        return;
    };
    let unchecked = "whether a Service has externalTrafficPolicy: Local";
    warn_if_forbidden(cluster, SERVICE, unchecked, findings);
    let describe = |service: &Service| {
        let is_local = service.spec.external_traffic_policy.as_deref() == Some("Local");
        let address = service.outside_addresses().next().filter(|_| is_local)?;
        Some(format!("{} ({address})", service.full_name()))
    };
    let mut lost = cluster.proxied().filter_map(describe).peekable();
    if lost.peek().is_some() {
        let (fixed_minor, fixed_patch) = NFTABLES_SERVES_LOCAL_POLICY;
        findings.refuse(
            Check::Version,
            format!(
                "in nftables mode, kube-proxy 1.{minor}.{patch} drops pods' connections to the load \
                 balancer and external IPs of a Service with externalTrafficPolicy: Local, on each \
                 node that has no endpoint of it: {}",
                some_of(lost)
            ),
            format!("Upgrade to 1.{fixed_minor}.{fixed_patch} or later first, or use iptables mode"),
        );
    }
}
