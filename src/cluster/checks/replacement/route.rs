//! Does a program reach the API server without a Service?

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use http::Uri;
use serde_json::Value;

use crate::cluster::checks::program::Program;
use crate::cluster::objects::service::Transport;
use crate::cluster::objects::{Node, Object, Service};
use crate::cluster::snapshot::Snapshot;

pub const HOST_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";
const PORT_VARIABLE: &str = "KUBERNETES_SERVICE_PORT";
const HTTPS_PORT: u16 = 443;

#[derive(Clone, Debug, PartialEq)]
pub enum Route {
    Direct,
    /// By `namespace/name`.
    ThroughService(String),
}

impl Route {
    /// Where a program goes that is told nothing else.
    fn usual() -> Self {
        Self::ThroughService("default/kubernetes".into())
    }
}

pub struct Routes<'a> {
    cluster: &'a Snapshot,
    /// The servers of the kubeconfigs that the agent's ConfigMaps hold.
    kubeconfig_servers: Vec<String>,
    /// Each node asks the same, and an answer goes through all Services.
    known: RefCell<BTreeMap<(String, Option<u16>), Route>>,
}

impl<'a> Routes<'a> {
    pub fn new(cluster: &'a Snapshot, config_maps: impl Iterator<Item = &'a Value>) -> Self {
        let files = config_maps.flat_map(|it| it.entries("/data"));
        let texts = files.map(|(_, text)| text.text(""));
        let documents = texts
            .filter(|text| text.contains("clusters"))
            .filter_map(|text| crate::yaml::parse(text).ok());
        Self {
            cluster,
            kubeconfig_servers: documents.filter_map(|it| server_of(&it)).collect(),
            known: RefCell::default(),
        }
    }

    /// For a URL, or a `host:port`.
    pub fn by_url(&self, url: &str) -> Route {
        let Ok(url) = url.trim().parse::<Uri>() else {
            return Route::usual();
        };
        let port = url.port_u16().unwrap_or(HTTPS_PORT);
        self.to(url.host().unwrap_or_default(), Some(port))
    }

    /// A client that has several servers goes on to the next.
    pub fn by_any<'u>(&self, urls: impl Iterator<Item = &'u str>) -> Route {
        let routes = urls.map(|it| self.by_url(it));
        let best = routes.min_by_key(|it| *it != Route::Direct);
        best.unwrap_or_else(Route::usual)
    }

    /// One in a file on the node, or in a Secret, cannot be read from here, and is trusted.
    pub fn by_kubeconfig(&self) -> Route {
        let mut routes = self.kubeconfig_servers.iter().map(|it| self.by_url(it));
        routes
            .find(|it| *it != Route::Direct)
            .unwrap_or(Route::Direct)
    }

    /// One that comes from a Secret or from the pod's status was set to some purpose, and is trusted.
    pub fn by_variable(&self, program: Program) -> Route {
        let mut own = program.container.items("/env").iter();
        let own = own.rfind(|it| it["name"] == HOST_VARIABLE);
        match program.variable(HOST_VARIABLE) {
            Ok(Some(host)) => self.to(&host.value, program.text_of(PORT_VARIABLE).parse().ok()),
            Err(_) if own.is_some_and(|it| it.at("/valueFrom/configMapKeyRef").is_null()) => {
                Route::Direct
            }
            _ => Route::usual(),
        }
    }

    /// A port that is not known may be any.
    fn to(&self, host: &str, port: Option<u16>) -> Route {
        let host = host.trim_matches(['[', ']', ' ']).to_ascii_lowercase();
        let mut known = self.known.borrow_mut();
        let route = known.entry((host, port)).or_insert_with_key(|(host, _)| {
            let service = match (host.as_str(), host.parse()) {
                (_, Ok(address)) => self.service_at(address, port),
                ("localhost", _) => self.service_at(Ipv4Addr::LOCALHOST.into(), port),
                (name, _) => service_named(name),
            };
            service.map_or(Route::Direct, Route::ThroughService)
        });
        route.clone()
    }

    /// Only a cluster IP is a Service's alone. kube-vip, for one, shares the control plane's
    /// address with Services on other ports.
    fn service_at(&self, address: IpAddr, port: Option<u16>) -> Option<String> {
        let mut nodes = self.cluster.nodes().flat_map(Node::primary_addresses);
        let is_a_nodes = address.is_loopback() || nodes.any(|it| it == address);
        let serves_it = |service: &&Service| {
            let is_its = service.outside_addresses().any(|own| own == address);
            let mut ports = service.spec.ports.iter();
            match port {
                None => is_its && !is_a_nodes,
                Some(port) => ports.any(|own| {
                    own.protocol == Transport::Tcp
                        && (is_its && own.port == port || is_a_nodes && own.node_port == Some(port))
                }),
            }
        };
        let mut all = self.cluster.services();
        all.find(|service| service.cluster_addresses().any(|own| own == address))
            .or_else(|| self.cluster.proxied().find(serves_it))
            .map(Service::full_name)
    }
}

/// The cluster's DNS is itself behind a Service.
fn service_named(host: &str) -> Option<String> {
    match host.split('.').collect::<Vec<_>>()[..] {
        [""] | ["kubernetes"] | ["kubernetes", "default"] => Some("default/kubernetes".into()),
        [name, namespace, "svc"] | [name, namespace, "svc", "cluster", ..] => {
            Some(format!("{namespace}/{name}"))
        }
        ["kubernetes", "default", "svc", ..] => Some("default/kubernetes".into()),
        _ => None,
    }
}

/// That of the current context, or else the first.
fn server_of(kubeconfig: &Value) -> Option<String> {
    let named = |list, name: &Value| {
        kubeconfig
            .items(list)
            .iter()
            .find(|entry| entry["name"] == *name)
    };
    let cluster = named("/contexts", &kubeconfig["current-context"])
        .and_then(|context| named("/clusters", context.at("/context/cluster")))
        .unwrap_or(kubeconfig.at("/clusters/0"));
    cluster.at("/cluster/server").as_str().map(str::to_owned)
}
