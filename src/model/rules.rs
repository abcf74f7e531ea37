//! An iptables table, in one shape for both backends and for saved files.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Family, Field, Test};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Nft,
    Legacy,
}

impl Backend {
    pub const BOTH: [Self; 2] = [Self::Nft, Self::Legacy];

    pub fn name(self) -> &'static str {
        if self == Self::Nft { "nft" } else { "legacy" }
    }
}

#[derive(Debug)]
pub struct Table {
    pub backend: Backend,
    pub family: Family,
    /// Of the nftables family `inet`, as it acts on the packets of `family`.
    pub is_inet: bool,
    pub name: String,
    pub chains: Vec<Chain>,
    pub other_users: Vec<OtherUser>,
    /// It may have more chains, which none of these jumps to.
    pub is_partial: bool,
    /// How many more objects it has, which a preview takes for the chains of ended endpoints.
    pub unlisted: usize,
}

impl Table {
    pub const NAMES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];

    pub fn new(backend: Backend, family: Family, name: &str) -> Self {
        Self {
            backend,
            family,
            is_inet: false,
            name: name.to_owned(),
            chains: Vec::new(),
            other_users: Vec::new(),
            is_partial: false,
            unlisted: 0,
        }
    }

    pub fn position(&self, chain: &str) -> Option<usize> {
        self.chains
            .iter()
            .position(|candidate| candidate.name == chain)
    }

    pub fn chain(&self, name: &str) -> Option<&Chain> {
        Some(&self.chains[self.position(name)?])
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.is_inet {
            true => write!(out, "nft inet {}", self.name),
            false => write!(out, "{} {} {}", self.backend.name(), self.family, self.name),
        }
    }
}

#[derive(Debug, Default)]
pub struct Chain {
    pub name: String,
    /// The kernel sends packets here without a jump.
    pub is_base: bool,
    pub drops_by_policy: bool,
    /// For a chain on the input hook.
    pub input_priority: Option<i32>,
    /// On the prerouting hook, where it sees a packet's destination before nat changes it.
    pub precedes_nat: bool,
    /// `None` until read. Most of a large node's rules never need to be.
    pub rules: Option<Vec<Rule>>,
}

impl Chain {
    pub const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

    pub fn is_built_in(&self) -> bool {
        self.is_base && Self::BUILT_IN.contains(&self.name.as_str())
    }

    pub fn filters_arrivals(&self) -> bool {
        self.input_priority.is_some() || self.precedes_nat
    }

    pub fn rules(&self) -> &[Rule] {
        self.rules.as_deref().unwrap_or_default()
    }
}

/// Some chains of one table, by name.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedChains {
    pub backend: Backend,
    pub family: Family,
    pub table: String,
    pub chains: Vec<String>,
}

/// What holds on to chains without being a rule, such as a named verdict map.
#[derive(Debug)]
pub struct OtherUser {
    pub phrase: String,
    pub chains: Vec<String>,
}

/// What a rule refers to, and what it matches.
#[derive(Debug, Default)]
pub struct Rule {
    /// The nft handle, the legacy entry's number, or the line of a file.
    pub id: u64,
    pub target: Target,
    pub is_goto: bool,
    /// Changes the destination: DNAT or REDIRECT.
    pub translates: bool,
    /// Where to, if it names one address and port.
    pub endpoint: Option<Box<SocketAddr>>,
    /// Changes the source: SNAT or MASQUERADE.
    pub translates_source: bool,
    /// What a verdict map does in place of `target`.
    pub branches: Vec<Branch>,
    /// The chains that it reaches through verdict maps.
    pub mapped_chains: Vec<String>,
    pub sets: Vec<String>,
    pub counters: Vec<String>,
    pub comment: String,
    pub tests: Vec<Test>,
    pub matches_conntrack: bool,
    /// This and the next two say which Service it is for.
    pub destination: Destination,
    pub protocol: Option<u8>,
    pub port: Option<u16>,
}

#[derive(Debug)]
pub struct Branch {
    pub test: Test,
    pub target: Target,
    pub is_goto: bool,
}

impl Rule {
    /// Fills in the destination, protocol and port from the tests.
    pub fn summarized(mut self, family: Family) -> Self {
        self.tests.shrink_to_fit();
        for test in &self.tests {
            let Test::Within(field, values) = test else {
                continue;
            };
            match (field, values.single()) {
                (Field::Destination, None) => self.destination = Destination::Other,
                (Field::Destination, Some(bits)) => {
                    self.destination = Destination::Host(match family {
                        Family::Ip => Ipv4Addr::from_bits(bits as u32).into(),
                        Family::Ip6 => Ipv6Addr::from_bits(bits).into(),
                    });
                }
                (Field::Protocol, Some(number)) => self.protocol = Some(number as u8),
                (Field::Port, Some(number)) => self.port = Some(number as u16),
                _ => {}
            }
        }
        self
    }

    pub fn jump(&self) -> Option<&str> {
        match &self.target {
            Target::Chain(name) => Some(name),
            _ => None,
        }
    }

    pub fn reached_chains(&self) -> impl Iterator<Item = &str> {
        self.jump()
            .into_iter()
            .chain(self.mapped_chains.iter().map(String::as_str))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Target {
    /// By jump or goto.
    Chain(String),
    Accept,
    /// Drop or reject.
    Refuse,
    Return,
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Destination {
    #[default]
    Any,
    Host(IpAddr),
    /// A range, or a negation.
    Other,
}
