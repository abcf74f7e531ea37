//! What a rollout must know of the replacement on each node.

use std::collections::BTreeMap;

use super::StalePod;
use super::assessment::{Judge, Replacing};
use crate::cluster::objects::Node;
use crate::cluster::snapshot::Snapshot;
use crate::rollout::plugin::{Takeover, Traits};

/// By the Node's name. Empty in a cluster with none of the products.
pub fn traits(cluster: &Snapshot, nodes: &[&Node]) -> BTreeMap<String, Traits> {
    let mut judge = Judge::new(cluster);
    let of_node = |node: &&Node| {
        let assessment = judge.assess(node)?;
        let setup = &assessment.setup;
        let traits = Traits {
            product: Some(assessment.product.into()),
            is_on: (assessment.replacing != Replacing::Unknown).then_some(setup.is_on),
            restart_breaks_connections: setup.restart_breaks_connections,
            healthz: setup.healthz,
            health_check_node_ports: match setup.retries_health_ports {
                true => Takeover::ByItself,
                false => Takeover::AfterRestart,
            },
        };
        Some((node.name().to_owned(), traits))
    };
    nodes.iter().filter_map(of_node).collect()
}

/// The Ready pods of the replacement on these nodes.
pub fn agent_pods(cluster: &Snapshot, nodes: &[&Node]) -> Vec<StalePod> {
    let mut judge = Judge::new(cluster);
    nodes
        .iter()
        .filter_map(|it| judge.assess(it)?.pod)
        .collect()
}
