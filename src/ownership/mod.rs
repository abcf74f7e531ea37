//! Policy: whose is this, and why. Pure functions over `model`.
//! `docs/development/ownership.md` has the rules.

pub mod accepts;
pub mod catalog;
pub mod chains;
pub mod entrances;
pub mod firewall;
pub mod frontends;
pub mod ipvs;
pub mod plan;
pub mod saved;
pub mod sets;
pub mod summary;
pub mod survey;

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::model::Backend;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Iptables,
    Ipvs,
    Nftables,
    Userspace,
}

impl Mode {
    pub const ALL: [Self; 4] = [Self::Iptables, Self::Ipvs, Self::Nftables, Self::Userspace];

    pub fn name(self) -> &'static str {
        ["iptables", "ipvs", "nftables", "userspace"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|mode| mode.name().eq_ignore_ascii_case(name))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name())
    }
}

/// What the operator asked for.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub keep: Option<Mode>,
    /// What to tell the operator, where the mode to keep is not the one that they may expect.
    pub warning: Option<String>,
    pub exclude: Ranges,
    pub shared: Ranges,
    pub service_ranges: Ranges,
    /// kubelet's chains go too.
    pub kubelet: bool,
    /// This backend's chains go, and nothing else does.
    pub only_backend: Option<Backend>,
}

impl Policy {
    pub fn keeps(&self, mode: Mode) -> bool {
        self.keep == Some(mode)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranges(pub Vec<IpNet>);

impl Ranges {
    pub fn of_valid(texts: &[impl AsRef<str>]) -> Self {
        let parsed = texts.iter().flat_map(|it| Self::parse_one(it.as_ref()));
        Self(parsed.collect())
    }

    /// A range, or a bare address as a range of one.
    pub fn parse_one(text: &str) -> Result<IpNet, String> {
        // ipnet would take the leading zeros that other programs read as octal.
        let address = text
            .split('/')
            .next()
            .and_then(|address| address.parse::<IpAddr>().ok());
        let range = if text.contains('/') {
            address.and(text.parse().ok())
        } else {
            address.map(IpNet::from)
        };
        range.ok_or_else(|| "is not an IP address or a CIDR range".into())
    }

    pub fn containing(&self, address: IpAddr) -> Option<&IpNet> {
        self.0.iter().find(|range| range.contains(&address))
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.containing(address).is_some()
    }
}

/// What the operator is told beside what goes.
#[derive(Debug, Default)]
pub struct Notes {
    /// What looked like kube-proxy's and stays, and why.
    pub kept: Vec<(String, String)>,
    pub warnings: Vec<String>,
}

impl Notes {
    fn keep(&mut self, object: impl Into<String>, reason: impl Into<String>) {
        self.kept.push((object.into(), reason.into()));
    }
}
