//! The addresses and ports of Services, as rules and maps show them, and the flows to them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::ipvs::Evidence;
use super::{Mode, Policy, catalog};
use crate::model::{Destination, Family, Frontend, Node, Portal, Rule, Table, UDP};

pub type Frontends = BTreeSet<Frontend>;

/// The addresses on which node ports answer.
#[derive(Debug, Default)]
pub struct LocalAddresses(BTreeSet<IpAddr>);

impl LocalAddresses {
    pub fn of(node: &Node) -> Self {
        let ipvs_link = node.ipvs_link.map(|link| link.index);
        let own = node
            .addresses
            .iter()
            .filter(|address| Some(address.link) != ipvs_link);
        Self(own.map(|address| address.net.addr()).collect())
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }

    /// Whether a connection to `portal` arrives at one of the frontends.
    pub fn reaches(&self, portal: Portal, frontends: &Frontends) -> bool {
        let Portal {
            address,
            protocol,
            port,
        } = portal;
        let node_port = Frontend::NodePort {
            family: Family::of(address),
            protocol,
            port,
        };
        frontends.contains(&Frontend::Portal(portal))
            || frontends.contains(&node_port)
                && (address.is_loopback() || self.0.contains(&address))
    }
}

/// What the kept mode's own rules, maps or IPVS services list.
pub fn of_kept_mode(node: &Node, policy: &Policy) -> Frontends {
    match policy.keep {
        Some(Mode::Iptables) => {
            let listed = node.tables.iter().flat_map(in_table);
            listed.map(|(_, _, frontend)| frontend).collect()
        }
        Some(Mode::Nftables) => {
            let listed = node.native_tables.iter().flat_map(|it| &it.frontends);
            listed.copied().collect()
        }
        Some(Mode::Ipvs) => {
            let listed = Evidence::of(node).going(&node.services, policy);
            listed.into_iter().map(Frontend::Portal).collect()
        }
        Some(Mode::Userspace) | None => Frontends::new(),
    }
}

/// Each frontend in a table's rules, with the positions of its chain and its rule.
pub fn in_table(table: &Table) -> impl Iterator<Item = (usize, usize, Frontend)> {
    let read = table
        .chains
        .iter()
        .enumerate()
        .filter(|(_, chain)| chain.rules.is_some());
    let listing = read.filter(|(_, chain)| {
        catalog::proxy_chain(&table.name, &chain.name).is_some_and(|known| known.lists_frontends)
    });
    listing.flat_map(move |(position, chain)| {
        // Old releases mark for masquerading here, in a rule of its own that serves nothing.
        let rules = chain
            .rules()
            .iter()
            .enumerate()
            .filter(|(_, rule)| rule.jump() != Some(catalog::MARK_MASQ));
        rules.filter_map(move |(index, rule)| Some((position, index, of_rule(table.family, rule)?)))
    })
}

fn of_rule(family: Family, rule: &Rule) -> Option<Frontend> {
    let (protocol, port) = (rule.protocol?, rule.port?);
    match rule.destination {
        Destination::Host(address) => Some(Frontend::Portal(Portal {
            address,
            protocol,
            port,
        })),
        Destination::Any => Some(Frontend::NodePort {
            family,
            protocol,
            port,
        }),
        Destination::Other => None,
    }
}

/// From a key of nftables mode's maps, where each field is padded to four bytes.
pub fn of_map_key(family: Family, key: &[u8]) -> Option<Frontend> {
    let (address, &[protocol, _, _, _, high, low, _, _]) = key.split_last_chunk::<8>()?;
    let port = u16::from_be_bytes([high, low]);
    let address = match address.len() {
        0 => {
            return Some(Frontend::NodePort {
                family,
                protocol,
                port,
            });
        }
        4 => IpAddr::from(<[u8; 4]>::try_from(address).ok()?),
        _ => IpAddr::from(<[u8; 16]>::try_from(address).ok()?),
    };
    Some(Frontend::Portal(Portal {
        address,
        protocol,
        port,
    }))
}

/// Which protocols' flows go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FlowChoice {
    #[default]
    Udp,
    All,
    None,
}

impl FlowChoice {
    pub fn includes(self, frontend: &Frontend) -> bool {
        self == Self::All || self == Self::Udp && frontend.protocol() == UDP
    }
}

/// What still answers once a purge is done. Flows to it are not stale.
#[derive(Debug, Default)]
pub struct StillServed {
    pub frontends: Frontends,
    /// kube-router's, on any port.
    pub addresses: BTreeSet<IpAddr>,
    pub local: LocalAddresses,
}

impl StillServed {
    pub fn is_stale(&self, destination: Portal, removed: &Frontends, policy: &Policy) -> bool {
        self.local.reaches(destination, removed)
            && !self.local.reaches(destination, &self.frontends)
            && !self.addresses.contains(&destination.address)
            && !policy.exclude.contains(destination.address)
    }
}
