//! What is read of a Node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{NodeAddress, NodeSpec, NodeSystemInfo, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Labels, Readiness};
use crate::rollout::machine::{self, Machine};

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    pub spec: NodeSpec,
    status: Status,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub labels: Labels,
    pub annotations: Labels,
    creation_timestamp: Option<Time>,
    managed_fields: Vec<Writer>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    addresses: Vec<NodeAddress>,
    conditions: Readiness,
    node_info: NodeSystemInfo,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Writer {
    time: Option<Time>,
    fields_v1: Written,
}

#[derive(Clone, Default, Deserialize)]
struct Written {
    /// The keys that it wrote in `f:labels` and `f:annotations`.
    #[serde(default, rename = "f:metadata")]
    metadata: BTreeMap<String, BTreeMap<String, IgnoredAny>>,
}

impl Node {
    /// The types of its addresses that are no names.
    pub const OWN_ADDRESSES: [&str; 2] = ["InternalIP", "ExternalIP"];

    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.get(key).map(String::as_str)
    }

    pub fn is_ready(&self) -> bool {
        self.status.conditions.0
    }

    pub fn info(&self) -> &NodeSystemInfo {
        &self.status.node_info
    }

    pub fn taints(&self) -> &[Taint] {
        self.spec.taints.as_deref().unwrap_or_default()
    }

    /// When the writer of a label or an annotation of that name last changed the Node.
    pub fn last_written(&self, key: &str) -> Option<Timestamp> {
        let key = format!("f:{key}");
        let writers = self.metadata.managed_fields.iter().filter(|writer| {
            let mut parts = writer.fields_v1.metadata.values();
            parts.any(|keys| keys.contains_key(&key))
        });
        let latest = writers.filter_map(|it| it.time.as_ref()).max();
        Some(latest.or(self.metadata.creation_timestamp.as_ref())?.0)
    }

    /// Those of these types, such as `InternalIP`.
    pub fn addresses(&self, types: &[&str]) -> impl Iterator<Item = IpAddr> {
        let all = self.status.addresses.iter();
        let wanted = all.filter(|it| types.contains(&&*it.type_));
        wanted.filter_map(|it| it.address.parse().ok())
    }

    /// Its InternalIP of each family, the primary one first.
    pub fn primary_addresses(&self) -> Vec<IpAddr> {
        let all = Vec::from_iter(self.addresses(&["InternalIP"]));
        let other = all.iter().find(|it| it.is_ipv4() != all[0].is_ipv4());
        all.first().into_iter().chain(other).copied().collect()
    }

    /// What kubelet reports of it.
    pub fn machine(&self) -> Machine {
        Machine {
            boot_id: machine::id(&self.info().boot_id),
            system_uuid: machine::id(&self.info().system_uuid),
            machine_id: machine::id(&self.info().machine_id),
            addresses: self.addresses(&Self::OWN_ADDRESSES).collect(),
        }
    }
}
