//! What is probed from where, and what came of it.

pub mod choice;
pub mod sample;

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::model::{Portal, TCP, UDP};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Host,
    /// A pod on the node.
    Pod,
    /// Another host.
    Peer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    /// A handshake, and no payload.
    Tcp,
    /// A query over UDP. Any reply counts.
    Dns,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AddressKind {
    Cluster,
    /// Sampled with the unspecified address of its family, which stands for each node's own.
    NodePort,
    External,
    LoadBalancer,
    /// A port on which kube-proxy itself answers load balancers. Sampled as a node port is.
    HealthCheck,
}

impl AddressKind {
    pub fn is_on_each_node(self) -> bool {
        matches!(self, Self::NodePort | Self::HealthCheck)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub kind: AddressKind,
    /// `namespace/name`. `None` for an address that the operator gave.
    pub service: Option<String>,
    /// Its traffic policy for this kind of address is `Local`.
    pub local: bool,
    /// The operator asked for it, so it must answer before the change too.
    pub required: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Probe {
    pub origin: Origin,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub probe: Probe,
    /// Why its last attempt failed. `None` if it answered.
    pub error: Option<String>,
}

/// Tells a pod from any other that runs on its node, now or later.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    /// The inode of its network namespace.
    pub namespace: u64,
    pub addresses: Vec<IpAddr>,
}

/// What one host found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Probed {
    pub outcomes: Vec<Outcome>,
    /// What could not be tried, each with its reason: "from a pod: none runs on this node".
    pub not_verified: Vec<String>,
    /// The pod that was probed from. Later probes use it too, as a network policy may block others.
    #[serde(default)]
    pub pod: Option<Pod>,
    /// Those that answered, but not every time. Their silence later would prove nothing.
    #[serde(default)]
    pub unsteady: BTreeSet<Probe>,
}

impl Probed {
    /// What must answer again.
    pub fn answered(&self) -> impl Iterator<Item = &Probe> {
        let answered = self.outcomes.iter().filter(|it| it.error.is_none());
        answered
            .map(|it| &it.probe)
            .filter(|it| !self.unsteady.contains(it))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rehearsal {
    Passed,
    /// The probes that would break without kube-proxy.
    Failed(Vec<Outcome>),
    /// Why it cannot tell.
    NotRehearsed(String),
}

/// Only numbers: a name could resolve through the very Service that is in doubt.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let target = text
        .parse()
        .ok()
        .filter(|target: &SocketAddr| target.port() != 0);
    target
        .ok_or_else(|| "is not an address and port, such as 10.96.0.1:443 or [fd00::1]:443".into())
}

impl Protocol {
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => TCP,
            Self::Dns => UDP,
        }
    }
}

impl Probe {
    /// Whether its node can tell by it that Services work without kube-proxy's rules.
    pub fn tries_the_rules(&self) -> bool {
        self.origin != Origin::Peer && self.target.kind != AddressKind::HealthCheck
    }

    /// `externalTrafficPolicy` is for clients outside the node. Its own reach every endpoint.
    pub fn needs_a_local_endpoint(&self) -> bool {
        self.target.local
            && (self.target.kind == AddressKind::Cluster || self.origin == Origin::Peer)
    }
}

impl Target {
    /// Whether every node serves it alike.
    pub fn is_everywhere(&self) -> bool {
        self.kind == AddressKind::Cluster && !self.local
    }

    pub fn is_of(&self, service: &str) -> bool {
        self.service.as_deref() == Some(service)
    }

    pub fn portal(&self) -> Portal {
        Portal {
            address: self.address.ip(),
            protocol: self.protocol.number(),
            port: self.address.port(),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(["the host", "a pod", "another host"][*self as usize])
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.address)?;
        if self.protocol == Protocol::Dns {
            out.write_str("/UDP")?;
        }
        match &self.service {
            None => Ok(()),
            Some(service) if self.kind == AddressKind::HealthCheck => {
                write!(out, " (the health check node port of {service})")
            }
            Some(service) => write!(out, " ({service})"),
        }
    }
}
