//! Services with an outside address that is also a Node's or the API server's. Whatever takes such
//! an address for all ports cuts its real holder off.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::hazards::balancers;
use super::some_of;
use crate::cluster::objects::{Service, kubeadm};
use crate::cluster::snapshot::Snapshot;

/// The addresses that would be taken, each with its Service. Each method names some of those
/// Services as `namespace/name (address)`, if there are any.
pub struct Taken<'a> {
    cluster: &'a Snapshot,
    addresses: Vec<(&'a Service, IpAddr)>,
}

impl<'a> Taken<'a> {
    pub fn new<I: Iterator<Item = IpAddr>>(
        cluster: &'a Snapshot,
        taken_of: impl Fn(&'a Service) -> I,
    ) -> Self {
        let pairs = |service| taken_of(service).map(move |address| (service, address));
        let addresses = cluster.proxied().flat_map(pairs).collect();
        Self { cluster, addresses }
    }

    /// `types` are those of the Nodes' addresses that count.
    pub fn of_nodes(&self, types: &[&str]) -> Option<String> {
        let mut nodes = BTreeMap::new();
        for node in self.cluster.nodes() {
            nodes.extend(node.addresses(types).map(|address| (address, node.name())));
        }
        self.named(|_, address| Some(format!("{address} of {}", nodes.get(&address)?)))
    }

    /// A Service on the API server's own port carries that traffic today, and goes on doing so.
    pub fn of_the_api_server(&self) -> Option<String> {
        let endpoints = self.api_endpoints();
        self.such_that(|service, address| {
            let carries = |port| service.spec.ports.iter().any(|own| own.port == port);
            let mut there = endpoints.iter().filter(|endpoint| endpoint.ip() == address);
            there.any(|endpoint| !carries(endpoint.port()))
        })
    }

    /// Where the endpoint is a name, only the certificate hints at its address.
    pub fn perhaps_of_the_api_server(&self) -> Option<String> {
        let certified = kubeadm::certified_addresses(self.cluster.get(&kubeadm::settings())?);
        let suspects = self.such_that(|_, address| certified.contains(&address));
        suspects.filter(|_| self.api_endpoints().is_empty())
    }

    pub fn such_that(&self, holds: impl Fn(&Service, IpAddr) -> bool) -> Option<String> {
        self.named(|service, address| holds(service, address).then(|| address.to_string()))
    }

    fn named(&self, describe: impl Fn(&Service, IpAddr) -> Option<String>) -> Option<String> {
        let found = self.addresses.iter().filter_map(|(service, address)| {
            let described = describe(service, *address)?;
            Some(format!("{} ({described})", service.full_name()))
        });
        let found = Vec::from_iter(found);
        (!found.is_empty()).then(|| some_of(found))
    }

    fn api_endpoints(&self) -> Vec<SocketAddr> {
        let [settings, config_map] =
            [kubeadm::settings(), kubeadm::config_map()].map(|it| self.cluster.get(&it));
        let mut endpoints = kubeadm::api_endpoints(settings, config_map);
        endpoints.extend(balancers::kube_vip_endpoints(self.cluster));
        endpoints
    }
}
