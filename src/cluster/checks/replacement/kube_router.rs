//! kube-router's service proxy.

use serde_json::Value;

use super::{Agent, Product, Serving, is_true};
use crate::cluster::objects::Object;

pub const PRODUCT: Product = Product {
    name: "kube-router",
    container: "kube-router",
    helper: None,
    config_map: None,
    settings: &[],
    serves,
    how_to_turn_on: "Start it with --run-service-proxy=true",
    has_own_route,
    how_to_route: "Give kube-router a --kubeconfig or --master with the API server's own address",
};

/// The flag is true unless it is given as false.
fn serves(agent: &Agent, _: &Value) -> Serving {
    let last = words(agent)
        .filter_map(|word| word.strip_prefix("--run-service-proxy"))
        .last();
    match last.and_then(|rest| rest.strip_prefix('=')) {
        Some(value) if !is_true(value) => Serving::No,
        _ => Serving::Yes,
    }
}

/// A kubeconfig in a file on the node cannot be read from here, and is trusted.
fn has_own_route(agent: &Agent) -> bool {
    if let Some(master) = flag(agent, "--master") {
        return agent.avoids_the_service(master);
    }
    let files = agent.own_config_maps().flat_map(|it| it.entries("/data"));
    let documents = files.filter_map(|(_, text)| crate::yaml::parse(text.as_str()?).ok());
    let mut clusters = documents.flat_map(|document| document.items("/clusters").to_vec());
    flag(agent, "--kubeconfig").is_some()
        && clusters.all(|it| agent.avoids_the_service(it.text("/cluster/server")))
}

fn words<'a>(agent: &Agent<'a>) -> impl Iterator<Item = &'a str> + use<'a> {
    let given = agent
        .container
        .words("/command")
        .chain(agent.container.words("/args"));
    given.flat_map(str::split_whitespace)
}

fn flag<'a>(agent: &Agent<'a>, name: &str) -> Option<&'a str> {
    let mut parts = words(agent).flat_map(|word| word.splitn(2, '='));
    parts.find(|part| *part == name)?;
    parts.next().filter(|value| !value.is_empty())
}
