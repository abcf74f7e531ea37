//! Which Service an address belongs to. Only a finding asks, so a run without one reads nothing.

use std::net::IpAddr;

use super::api::{Api, Query};
use super::objects::service::{EndpointSlice, Port, Transport};
use super::objects::{SERVICE, Service};
use super::services::slices_of;
use crate::model::{Portal, SCTP, TCP, UDP};
use crate::rollout::probe::{AddressKind, Origin};
use crate::rollout::traffic::verdict::Owner;

/// A Service with so many has hardly been without one a moment ago.
const MANY_ENDPOINTS: usize = 3;

/// The Services are listed once, and are `None` where that is not allowed.
#[derive(Default)]
pub struct Owners(Option<Option<Vec<Service>>>);

/// A node's change, of which the question is whether a Service was up throughout.
#[derive(Clone, Copy)]
pub struct During<'a> {
    pub node: &'a str,
    pub origin: Origin,
    /// Seconds since 1970.
    pub since: i64,
}

impl Owners {
    pub fn of(&mut self, api: &Api, portal: Portal, during: Option<During>) -> Owner {
        let list = || api.list(&SERVICE.collection(None), &Query::default()).ok();
        let Some(services) = self.0.get_or_insert_with(list) else {
            return Owner::Unknown;
        };
        let proxied = services.iter().filter(|it| it.is_proxied());
        let ports =
            proxied.flat_map(|service| service.spec.ports.iter().map(move |port| (service, port)));
        let found = ports
            .filter_map(|(service, port)| Some((kind_of(portal, service, port)?, service, port)));
        // The same number on a Service's own address is not the node port.
        let Some((kind, service, port)) = found.min_by_key(|it| it.0 == AddressKind::NodePort)
        else {
            return Owner::Nobody;
        };
        let name = (&*service.metadata.namespace, &*service.metadata.name);
        let was_up = during.is_none_or(|during| {
            let policy = match (kind, during.origin) {
                (AddressKind::Cluster, _) => service.spec.internal_traffic_policy.as_deref(),
                (_, Origin::Peer) => service.spec.external_traffic_policy.as_deref(),
                _ => None,
            };
            let node = (policy == Some("Local")).then_some(during.node);
            let slices = slices_of(api, name).ok().flatten();
            slices.is_none_or(|all| was_up(&all, (&port.name, portal.address), node, during.since))
        });
        Owner::Service {
            name: service.full_name(),
            kind,
            was_up,
        }
    }
}

fn kind_of(portal: Portal, service: &Service, port: &Port) -> Option<AddressKind> {
    let protocol = match port.protocol {
        Transport::Tcp => TCP,
        Transport::Udp => UDP,
        Transport::Sctp => SCTP,
    };
    let is_dialled = |address| address == portal.address && port.port == portal.port;
    let kinds = [
        (
            AddressKind::Cluster,
            service.cluster_addresses().any(is_dialled),
        ),
        (
            AddressKind::LoadBalancer,
            service.balancer_addresses().any(is_dialled),
        ),
        (
            AddressKind::External,
            service.external_addresses().any(is_dialled),
        ),
        (AddressKind::NodePort, port.node_port == Some(portal.port)),
    ];
    let found = kinds.into_iter().find(|(_, is_that)| *is_that);
    found
        .filter(|_| protocol == portal.protocol)
        .map(|(kind, _)| kind)
}

fn was_up(
    slices: &[EndpointSlice],
    (port, address): (&str, IpAddr),
    node: Option<&str>,
    since: i64,
) -> bool {
    let own = || slices.iter().filter(|it| it.port(port, address).is_some());
    let ready: usize = own().map(|it| it.ready(node)).sum();
    let has_changed = own().any(|it| it.last_change() >= Some(since));
    ready >= MANY_ENDPOINTS || ready > 0 && !has_changed
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_service_whose_only_pod_was_replaced_meanwhile_was_not_up_throughout() {
        let (early, late) = ("1970-01-01T00:00:09Z", "1970-01-01T00:00:11Z");
        for (ready, changed, node, expected) in [
            (1, early, None, true),
            (1, late, None, false),
            (3, late, None, true),
            (0, early, None, false),
            (3, early, Some("node2"), false),
        ] {
            let slice = json!({
                "metadata": {"annotations": {"endpoints.kubernetes.io/last-change-trigger-time": changed}},
                "addressType": "IPv4",
                "ports": [{"name": "web"}],
                "endpoints": vec![json!({"nodeName": "node1"}); ready],
            });
            let slices = [serde_json::from_value(slice).unwrap()];
            let found = was_up(&slices, ("web", [10, 96, 0, 80].into()), node, 10);
            assert_eq!(found, expected, "{ready} {changed} {node:?}");
        }
    }
}
