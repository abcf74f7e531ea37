//! Listing pods. Most of those in kube-system are DaemonSets', one to a node.

use std::collections::BTreeSet;

use anyhow::Result;

use super::SMALL_BATCH;
use crate::cluster::api::{Api, Query};
use crate::cluster::objects::{POD, Pod};

/// What is `None` leaves out no pod.
#[derive(Clone, Copy, Default)]
pub struct Filter<'a> {
    pub namespace: Option<&'a str>,
    pub labels: Option<&'a str>,
    pub nodes: Option<&'a BTreeSet<String>>,
}

pub fn list(api: &Api, filter: Filter) -> Result<Vec<Pod>> {
    let (path, nodes) = (POD.collection(filter.namespace), filter.nodes);
    let is_there =
        |pod: &Pod| nodes.is_none_or(|all| pod.node().is_some_and(|own| all.contains(own)));
    let list = |node: Option<&String>| {
        let query = Query {
            labels: filter.labels,
            field: node.map(|name| ("spec.nodeName", &**name)),
            ..Query::default()
        };
        api.select(&path, &query, |pod| is_there(&pod).then(|| pod.slimmed()))
    };
    let Some(batch) = nodes.filter(|it| it.len() <= SMALL_BATCH) else {
        return list(None);
    };
    let mut found = Vec::new();
    for node in batch {
        found.extend(list(Some(node))?);
    }
    Ok(found)
}
