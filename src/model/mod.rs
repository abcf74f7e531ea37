//! Plain data: what `kernel` reads from a node, and `ownership` judges.

mod matches;
pub mod releases;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use matches::{Field, Test, Values, Word, state};
pub use rules::{Backend, Branch, Chain, Destination, NamedChains, OtherUser, Rule, Table, Target};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const SCTP: u8 = 132;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Ip,
    Ip6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::Ip, Self::Ip6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::Ip
        } else {
            Self::Ip6
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if *self == Self::Ip { "ip" } else { "ip6" })
    }
}

/// Where a connection is addressed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Portal {
    pub address: IpAddr,
    pub protocol: u8,
    pub port: u16,
}

impl fmt::Display for Portal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let socket = SocketAddr::new(self.address, self.port);
        match self.protocol {
            TCP => write!(out, "tcp {socket}"),
            UDP => write!(out, "udp {socket}"),
            SCTP => write!(out, "sctp {socket}"),
            other => write!(out, "protocol {other} {socket}"),
        }
    }
}

/// A way in to a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Frontend {
    Portal(Portal),
    /// The port on every local address.
    NodePort {
        family: Family,
        protocol: u8,
        port: u16,
    },
}

impl Frontend {
    pub fn family(&self) -> Family {
        match self {
            Self::Portal(portal) => Family::of(portal.address),
            Self::NodePort { family, .. } => *family,
        }
    }

    pub fn protocol(&self) -> u8 {
        match self {
            Self::Portal(Portal { protocol, .. }) | Self::NodePort { protocol, .. } => *protocol,
        }
    }
}

/// An nftables table that is judged whole.
#[derive(Debug)]
pub struct NativeTable {
    pub family: Family,
    pub name: String,
    /// Bound to the socket of a running program, so that nobody else may delete it.
    pub locked: bool,
    pub frontends: Vec<Frontend>,
    /// Empty unless they were asked for.
    pub cluster_ips: Vec<IpAddr>,
}

#[derive(Debug, Default)]
pub struct IpSet {
    pub name: String,
    pub family: Option<Family>,
    pub is_list: bool,
    /// How many rules, list sets and others hold it.
    pub references: usize,
    /// Empty unless they were asked for.
    pub members: Vec<Member>,
}

#[derive(Debug, PartialEq)]
pub enum Member {
    Portal(Portal),
    Port(u16),
    Set(String),
}

/// An nfacct counter.
#[derive(Debug)]
pub struct Counter {
    pub name: String,
    pub references: usize,
    pub packets: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VirtualService {
    Portal(Portal),
    Mark(u32),
}

impl VirtualService {
    pub fn portal(&self) -> Option<Portal> {
        match self {
            Self::Portal(portal) => Some(*portal),
            Self::Mark(_) => None,
        }
    }
}

impl fmt::Display for VirtualService {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Portal(portal) => portal.fmt(out),
            Self::Mark(mark) => write!(out, "fwmark {mark}"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub index: u32,
    pub is_dummy: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub link: u32,
    pub net: IpNet,
}

/// One look at a node.
#[derive(Debug, Default)]
pub struct Node {
    pub tables: Vec<Table>,
    pub native_tables: Vec<NativeTable>,
    /// Other owners' nftables tables that filter what arrives. Empty unless they were asked for.
    pub other_firewalls: Vec<Table>,
    pub sets: Vec<IpSet>,
    pub counters: Vec<Counter>,
    pub services: Vec<VirtualService>,
    pub ipvs_link: Option<Link>,
    pub router_link: Option<Link>,
    pub addresses: Vec<Address>,
    /// The name of each device that has an address, by its index.
    pub devices: BTreeMap<u32, Values>,
    /// The names of the devices with a default route.
    pub uplinks: Values,
    /// The CNI configs that name the masquerade mark's chain.
    pub mark_users: Vec<String>,
    /// Container runtimes' configs that cannot be read, and may name another CNI folder.
    pub unread_runtime_configs: BTreeSet<String>,
    pub routes_localnet: bool,
}

impl Node {
    pub fn devices_holding(&self, wanted: impl Fn(IpAddr) -> bool) -> Values {
        let addresses = self.addresses.iter().filter(|it| wanted(it.net.addr()));
        addresses
            .filter_map(|it| self.devices.get(&it.link).cloned())
            .collect()
    }

    pub fn addresses_on(&self, link: Option<Link>) -> impl Iterator<Item = &Address> {
        self.addresses
            .iter()
            .filter(move |address| link.is_some_and(|it| it.index == address.link))
    }
}

/// The first two numbers of `v1.34.3-eks` or `5.15.0-generic`.
pub fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version
        .trim_start_matches('v')
        .split(|letter: char| !letter.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
