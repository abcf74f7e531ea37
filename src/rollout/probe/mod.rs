//! What is probed from where, and what came of it.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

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
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub kind: AddressKind,
    /// `namespace/name`. Empty for an address that the operator gave.
    pub service: String,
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

/// What one host found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Probed {
    pub outcomes: Vec<Outcome>,
    /// What could not be tried, each with its reason: "from a pod: none runs on this node".
    pub not_verified: Vec<String>,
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
        match self.service.as_str() {
            "" => Ok(()),
            service => write!(out, " ({service})"),
        }
    }
}
