//! The one reader of a KubeProxyConfiguration, be it a file on a node or a ConfigMap.

pub mod conntrack_limit;
pub mod flags;
mod keys;
mod overrides;
#[cfg(feature = "cluster")]
pub mod validation;

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::releases::NFTABLES_DEFAULT;
use crate::ownership::{Mode, Ranges};
use crate::yaml;
pub use overrides::Overrides;

const KIND: &str = "KubeProxyConfiguration";
/// The key in kube-proxy's ConfigMap.
pub const KEY: &str = "config.conf";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub struct ProxyConfig {
    /// `None` where it is empty, and so depends on the release.
    pub named_mode: Option<Mode>,
    pub excluded: Ranges,
    document: Value,
}

impl TryFrom<Value> for ProxyConfig {
    type Error = anyhow::Error;

    fn try_from(document: Value) -> Result<Self> {
        Ok(Self {
            named_mode: named_mode(&document["mode"])?,
            excluded: excluded(&document["ipvs"])?,
            document,
        })
    }
}

impl From<ProxyConfig> for Value {
    fn from(config: ProxyConfig) -> Self {
        config.document
    }
}

impl ProxyConfig {
    /// From YAML or JSON. It may be one of several documents, or sit in kube-proxy's ConfigMap.
    pub fn parse(text: &str) -> Result<Self> {
        let mut found = Vec::new();
        for document in yaml::documents(text)? {
            match document["data"][KEY].as_str() {
                Some(inner) => found.extend(yaml::documents(inner)?),
                None => found.push(document),
            }
        }
        found.retain(|document| document["kind"] == KIND);
        if found.len() != 1 {
            bail!(
                "it holds {} documents of kind {KIND}, and must hold one",
                found.len()
            );
        }
        found.remove(0).try_into()
    }

    pub fn with(mut self, overrides: &Overrides) -> Result<Self> {
        overrides.merge_into(&mut self.document);
        self.document.try_into()
    }

    pub fn with_mode(mut self, mode: Mode) -> Self {
        self.document["mode"] = mode.name().into();
        self.named_mode = Some(mode);
        self
    }

    pub fn in_config_map(config_map: &Value) -> Result<Self> {
        let name = config_map["metadata"]["name"].as_str().unwrap_or_default();
        Self::parse(config_map["data"][KEY].as_str().unwrap_or_default())
            .with_context(|| format!("cannot read {KEY} in ConfigMap {name}"))
    }

    /// The mode that kube-proxy 1.`minor` runs with it.
    pub fn mode_in(&self, minor: u32) -> Mode {
        self.named_mode.unwrap_or(match minor {
            ..NFTABLES_DEFAULT => Mode::Iptables,
            _ => Mode::Nftables,
        })
    }

    /// By JSON pointer. Null where it is not set.
    pub fn setting(&self, pointer: &str) -> &Value {
        self.document.pointer(pointer).unwrap_or(&Value::Null)
    }

    pub fn feature_gate(&self, name: &str) -> Option<bool> {
        self.document["featureGates"][name].as_bool()
    }

    pub fn node_port_addresses(&self) -> Vec<&str> {
        let listed = self.document["nodePortAddresses"].as_array();
        listed
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect()
    }

    /// For a Node's primary address. A list that says nothing of a family leaves all of it open.
    pub fn has_node_ports_on(&self, address: IpAddr) -> bool {
        let verdict = |word: &str| match word.parse::<IpNet>() {
            Ok(range) => {
                (range.addr().is_ipv4() == address.is_ipv4()).then(|| range.contains(&address))
            }
            Err(_) => Some(word != "localhost"),
        };
        let verdicts = self.node_port_addresses().into_iter().filter_map(verdict);
        verdicts.max() != Some(false)
    }

    /// The ports of its metrics and health servers, where they are not the default ones.
    pub fn status_ports(&self) -> impl Iterator<Item = u16> {
        let keys = ["metricsBindAddress", "healthzBindAddress"].into_iter();
        keys.filter_map(|key| port_of(self.document[key].as_str()?))
    }
}

/// The port of `address:port`.
pub fn port_of(address: &str) -> Option<u16> {
    address.rsplit_once(':')?.1.parse().ok()
}

fn named_mode(value: &Value) -> Result<Option<Mode>> {
    let name = value.as_str().map(str::trim);
    if value.is_null() || name == Some("") {
        return Ok(None);
    }
    let mode = name.and_then(Mode::named);
    mode.map(Some)
        .with_context(|| format!("mode {value} is not iptables, ipvs or nftables"))
}

fn excluded(ipvs: &Value) -> Result<Ranges> {
    let entries = match (ipvs, &ipvs["excludeCIDRs"]) {
        (Value::Null | Value::Object(_), Value::Null) => &[],
        (_, Value::Array(entries)) => entries.as_slice(),
        _ => bail!("ipvs.excludeCIDRs is not a list"),
    };
    let (mut ranges, mut problems) = (Vec::new(), Vec::new());
    for entry in entries {
        let text = entry.as_str().map_or(entry.to_string(), str::to_owned);
        match Ranges::parse_one(text.trim()) {
            Ok(range) => ranges.push(range),
            Err(problem) => problems.push(format!("{text:?} {problem}")),
        }
    }
    if !problems.is_empty() {
        bail!("ipvs.excludeCIDRs: {}", problems.join("; "));
    }
    Ok(Ranges(ranges))
}
