//! What is read of a Service and its EndpointSlices, as kube-proxy sees them.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::ServiceStatus;
use k8s_openapi::api::discovery::v1::{EndpointConditions, EndpointPort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;

use super::{Labels, ObjectRef, SERVICE};

/// kube-proxy leaves alone a Service that has one of these labels.
const NOT_KUBE_PROXYS: [&str; 2] = [
    "service.kubernetes.io/service-proxy-name",
    "service.kubernetes.io/headless",
];
const TOPOLOGY_MODE: [&str; 2] = [
    "service.kubernetes.io/topology-mode",
    "service.kubernetes.io/topology-aware-hints",
];
/// On an EndpointSlice.
pub const SERVICE_LABEL: &str = "kubernetes.io/service-name";

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Service {
    pub metadata: Metadata,
    pub spec: Spec,
    status: ServiceStatus,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    labels: Labels,
    annotations: Labels,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    #[serde(rename = "clusterIP")]
    pub cluster_ip: String,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs")]
    external_ips: Vec<String>,
    pub ports: Box<[Port]>,
    pub selector: Labels,
    pub health_check_node_port: Option<u16>,
    pub load_balancer_class: Option<String>,
    pub load_balancer_source_ranges: Vec<String>,
    pub internal_traffic_policy: Option<String>,
    pub external_traffic_policy: Option<String>,
    traffic_distribution: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: String,
    pub protocol: Transport,
    pub port: u16,
    pub node_port: Option<u16>,
    target_port: Option<IntOrString>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Transport {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointSlice {
    pub metadata: Metadata,
    address_type: String,
    ports: Option<Vec<EndpointPort>>,
    endpoints: Option<Box<[Endpoint]>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Endpoint {
    conditions: EndpointConditions,
    node_name: Option<String>,
}

impl Metadata {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }
}

impl Service {
    pub fn target(&self) -> ObjectRef {
        SERVICE.at(&self.metadata.namespace, &self.metadata.name)
    }

    /// `namespace/name`.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.get(key).map(String::as_str)
    }

    pub fn is_proxied(&self) -> bool {
        let is_anothers = |key: &&str| self.metadata.label(key).is_some();
        !NOT_KUBE_PROXYS.iter().any(is_anothers) && self.cluster_addresses().next().is_some()
    }

    /// Before 1.20 there is only `clusterIP`, so the first may come twice.
    pub fn cluster_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let all = [&self.spec.cluster_ip].into_iter();
        all.chain(&self.spec.cluster_ips).flat_map(|it| it.parse())
    }

    pub fn external_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.spec.external_ips.iter().flat_map(|it| it.parse())
    }

    /// In `Proxy` mode the packets never carry the balancer's address, so kube-proxy has no rule for it.
    pub fn balancer_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let all = self.status.load_balancer.iter().flat_map(|it| &it.ingress);
        let own = (all.flatten()).filter(|it| it.ip_mode.as_deref() != Some("Proxy"));
        own.filter_map(|it| it.ip.as_ref()?.parse().ok())
    }

    pub fn outside_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.external_addresses().chain(self.balancer_addresses())
    }

    pub fn node_ports(&self) -> impl Iterator<Item = u16> {
        self.spec.ports.iter().filter_map(|it| it.node_port)
    }

    /// Whether it asks for the endpoints in the client's zone, or on its node.
    pub fn prefers_near_endpoints(&self) -> bool {
        let mut modes = TOPOLOGY_MODE.iter().filter_map(|key| self.annotation(key));
        self.spec.traffic_distribution.is_some() || modes.any(|it| it.eq_ignore_ascii_case("auto"))
    }
}

impl Port {
    /// `None` where it is given by name.
    pub fn target_number(&self) -> Option<u16> {
        match self.target_port {
            Some(IntOrString::Int(number)) => number.try_into().ok(),
            _ => None,
        }
    }
}

impl EndpointSlice {
    /// Its entry for a port of its Service, if it has one and is of the family of `address`.
    pub fn port(&self, name: &str, address: IpAddr) -> Option<&EndpointPort> {
        let family = if address.is_ipv4() { "IPv4" } else { "IPv6" };
        let mut ports = self.ports.iter().flatten();
        ports.find(|it| self.address_type == family && it.name.as_deref().unwrap_or("") == name)
    }

    /// When one of its pods last changed, in seconds since 1970, if its controller says.
    pub fn last_change(&self) -> Option<i64> {
        const ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";
        let time: jiff::Timestamp = self.metadata.annotations.get(ANNOTATION)?.parse().ok()?;
        Some(time.as_second())
    }

    /// Each ready endpoint counts once for each port.
    pub fn ready_on_all_ports(&self) -> usize {
        self.ready(None) * self.ports.iter().flatten().count()
    }

    /// How many endpoints are ready, on that node or on any.
    pub fn ready(&self, node: Option<&str>) -> usize {
        let all = self.endpoints.iter().flatten();
        let ready = all.filter(|it| it.conditions.ready != Some(false));
        (ready.filter(|it| node.is_none() || it.node_name.as_deref() == node)).count()
    }
}
