//! What gives a count its meaning: which addresses are Services', whose a source address is, and
//! where a replacement acts.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::kernel::ipvs;
use crate::model::{Family, Node, Portal, TCP, VirtualService};
use crate::network_plugins::{DataPlane, Interception};
use crate::node::hazards::Services;
use crate::node::observe::{addresses, data_planes};
use crate::node::other_nat::OtherNat;
use crate::node::probe::pod_addresses;
use crate::ownership::Ranges;
use crate::ownership::firewall::{Site, is_routable};
use crate::rollout::plugin::HEALTHZ_PORT;
use crate::rollout::probe::{AddressKind, Origin};
use crate::rollout::traffic::{Client, Source, Tally};

/// Each takes a place in the kernel's set for each node port.
const MOST_OWN_ADDRESSES: usize = 32;

/// All that kube-proxy answers on.
#[derive(Serialize, Deserialize)]
pub struct Portals(BTreeMap<AddressKind, BTreeSet<Portal>>);

impl Portals {
    pub fn of(node: &Node) -> Self {
        let (services, own) = (Services::of(node), own_addresses(node));
        let on = |address, protocol, port| Portal {
            address,
            protocol,
            port,
        };
        let mut node_ports = BTreeSet::new();
        for &address in own.iter().chain([&Ipv4Addr::LOCALHOST.into()]) {
            let ports = services.node_ports.iter();
            let ports = ports.filter(|(family, ..)| *family == Family::of(address));
            node_ports.extend(ports.map(|&(_, protocol, port)| on(address, protocol, port)));
        }
        let health = own.iter().map(|it| on(*it, TCP, HEALTHZ_PORT));
        Self(BTreeMap::from([
            (AddressKind::Cluster, services.cluster_ips),
            (AddressKind::NodePort, node_ports),
            (AddressKind::External, services.external),
            (AddressKind::HealthCheck, health.collect()),
        ]))
    }

    pub fn all(&self) -> impl Iterator<Item = Portal> {
        self.0.values().flatten().copied()
    }

    pub fn has(&self, portal: Portal) -> bool {
        self.0.values().any(|it| it.contains(&portal))
    }

    pub fn has_services(&self) -> bool {
        self.all()
            .any(|it| self.kind(it) != AddressKind::HealthCheck)
    }

    pub fn families(&self) -> BTreeSet<Family> {
        self.all().map(|it| Family::of(it.address)).collect()
    }

    pub fn kind(&self, portal: Portal) -> AddressKind {
        let found = self.0.iter().find(|(_, all)| all.contains(&portal));
        found.map_or(AddressKind::Cluster, |(kind, _)| *kind)
    }

    /// Those of Services.
    pub fn clients(&self, tally: &Tally) -> Vec<Client> {
        let client = |(&(portal, source), &connections)| Client {
            source,
            portal,
            kind: self.kind(portal),
            connections,
        };
        let all = tally.listed.iter().map(client);
        all.filter(|it| it.kind != AddressKind::HealthCheck)
            .collect()
    }
}

/// Those on the uplinks come first. The two dummy devices hold the Services' addresses.
fn own_addresses(node: &Node) -> Vec<IpAddr> {
    let dummies = [node.ipvs_link, node.router_link];
    let is_a_dummy = |link| dummies.iter().flatten().any(|it| it.index == link);
    let own = node.addresses.iter().filter(|it| !is_a_dummy(it.link));
    let mut own = Vec::from_iter(own.map(|it| it.net.addr()).filter(|it| is_routable(*it)));
    let outer = Site::of(node).addresses;
    own.sort_by_key(|it| !outer.contains(it));
    own.truncate(MOST_OWN_ADDRESSES);
    own
}

pub struct Sources {
    own: BTreeSet<IpAddr>,
    pod_ranges: Ranges,
    /// Many network plugins take their addresses from other ranges than the cluster's.
    pods: BTreeSet<IpAddr>,
}

impl Sources {
    pub fn find(pod_ranges: &Ranges) -> Result<Self> {
        Ok(Self {
            own: addresses()?.iter().map(|it| it.net.addr()).collect(),
            pod_ranges: pod_ranges.clone(),
            pods: pod_addresses()?,
        })
    }

    pub fn of(&self, address: IpAddr) -> Source {
        if address.is_loopback() || self.own.contains(&address) {
            Source::Host
        } else if self.pods.contains(&address) || self.pod_ranges.contains(address) {
            Source::Pod(address)
        } else {
            Source::Outside(address)
        }
    }
}

/// The ways in which one can act that a count at kube-proxy's rules does not show.
pub struct Replacement {
    pub nat: OtherNat,
    plugins: Vec<DataPlane>,
}

impl Replacement {
    pub fn find() -> Result<Self> {
        Ok(Self {
            nat: OtherNat::find()?,
            plugins: data_planes()?,
        })
    }

    /// The product that takes such a client's connections once netfilter has let them pass.
    pub fn behind_netfilter(&self, origin: Origin) -> Option<&'static str> {
        let routed_to = self.plugins.iter().find(|it| it.is_routed_to_by(origin));
        routed_to.map(|it| it.name)
    }

    /// Why the client may be served without kube-proxy, though kube-proxy serves it now.
    pub fn may_serve_later(&self, client: &Client) -> Option<String> {
        let origin = client.source.origin();
        let in_ipvs = self
            .plugins
            .iter()
            .find(|it| it.interception == Interception::Ipvs);
        if let Some(product) = in_ipvs.map(|it| it.name).or(self.behind_netfilter(origin)) {
            return Some(format!("{product} acts after kube-proxy's rules"));
        }
        if let Some(chain) = self.nat.not_ahead_of_kube_proxy(client.portal, client.kind) {
            return Some(format!("{chain} acts after kube-proxy's rules"));
        }
        (client.kind == AddressKind::External && origin != Origin::Peer).then(|| {
            "the node and its pods may reach an external address through the host that has it"
                .into()
        })
    }
}

pub fn listed_in_ipvs() -> Result<BTreeSet<Portal>> {
    let listed = ipvs::list().context("cannot list the IPVS services")?;
    Ok(listed.iter().filter_map(VirtualService::portal).collect())
}

/// Those that have a virtual service with a server to send connections to.
pub fn served_by_ipvs(portals: impl IntoIterator<Item = Portal>) -> Result<BTreeSet<Portal>> {
    let listed = listed_in_ipvs()?;
    let mut served = BTreeSet::new();
    for portal in portals.into_iter().filter(|it| listed.contains(it)) {
        let servers = ipvs::real_servers(portal)?;
        served.extend((servers.iter().any(|it| it.takes_new_connections)).then_some(portal));
    }
    Ok(served)
}
