//! Antrea's proxy, with `proxyAll`.

use serde_json::Value;

use super::{Agent, Product, Serving, last_written};
use crate::cluster::objects::Object;

const KEY: &str = "antrea-agent.conf";

pub const PRODUCT: Product = Product {
    name: "Antrea",
    container: "antrea-agent",
    helper: None,
    config_map: None,
    settings: &[],
    serves,
    how_to_turn_on: "Set antreaProxy.proxyAll in antrea-agent.conf, and restart its pods",
    has_own_route,
    how_to_route: "Set kubeAPIServerOverride in antrea-agent.conf to the API server's own address",
};

fn serves(agent: &Agent, _: &Value) -> Serving {
    match configuration(agent) {
        Some((config_map, settings))
            if settings["antreaProxy"]["proxyAll"] == true
                && settings["antreaProxy"]["enable"] != false
                && settings["featureGates"]["AntreaProxy"] != false =>
        {
            Serving::Since(last_written(config_map, &["data", KEY]))
        }
        _ => Serving::No,
    }
}

fn has_own_route(agent: &Agent) -> bool {
    configuration(agent).is_some_and(|(_, settings)| {
        agent.avoids_the_service(settings.text("/kubeAPIServerOverride"))
    })
}

/// Found by its key, since older manifests put a hash in the ConfigMap's name.
fn configuration<'a>(agent: &Agent<'a>) -> Option<(&'a Value, Value)> {
    let read = |it: &'a Value| Some((it, crate::yaml::parse(it["data"][KEY].as_str()?).ok()?));
    agent.own_config_maps().find_map(read)
}
