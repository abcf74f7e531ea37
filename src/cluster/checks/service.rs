//! Services, as kube-proxy sees them.

use std::net::IpAddr;

use serde_json::Value;

use crate::cluster::objects::{Object, SERVICE};
use crate::cluster::snapshot::Snapshot;

/// kube-proxy leaves alone a Service that has one of these labels.
const NOT_KUBE_PROXYS: [&str; 2] = [
    "service.kubernetes.io/service-proxy-name",
    "service.kubernetes.io/headless",
];

/// Those that kube-proxy serves.
pub fn proxied(cluster: &Snapshot) -> impl Iterator<Item = &Value> {
    cluster.all(SERVICE).filter(|service| {
        let is_anothers = NOT_KUBE_PROXYS.iter().any(|it| service.label(it).is_some());
        !is_anothers && cluster_addresses(service).next().is_some()
    })
}

pub fn full_name(service: &Value) -> String {
    format!("{}/{}", service.namespace(), service.name())
}

/// Before 1.20 there is only `clusterIP`, so the first may come twice.
pub fn cluster_addresses(service: &Value) -> impl Iterator<Item = IpAddr> {
    let first = [service.text("/spec/clusterIP")].into_iter();
    parsed(first.chain(service.words("/spec/clusterIPs")))
}

pub fn external_addresses(service: &Value) -> impl Iterator<Item = IpAddr> {
    parsed(service.words("/spec/externalIPs"))
}

/// In `Proxy` mode the packets never carry the balancer's address, so kube-proxy has no rule for it.
pub fn balancer_addresses(service: &Value) -> impl Iterator<Item = IpAddr> {
    let all = service.items("/status/loadBalancer/ingress").iter();
    let own = all.filter(|it| it["ipMode"] != "Proxy");
    parsed(own.map(|it| it.text("/ip")))
}

fn parsed<'a>(texts: impl Iterator<Item = &'a str>) -> impl Iterator<Item = IpAddr> {
    texts.filter_map(|text| text.parse().ok())
}
