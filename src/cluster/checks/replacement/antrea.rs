//! Antrea's proxy, with `proxyAll`. All is in one file, which the agent reads when it starts.

use jiff::Timestamp;
use serde_json::Value;

use super::omission::{Affected, Omission};
use super::{Agent, Product, Setup};
use crate::cluster::checks::program::{Setting, Unreadable};
use crate::cluster::objects::{Node, Object};
use crate::network_plugins::ANTREA;
use crate::proxy_config::port_of;
use crate::rollout::plugin::{HEALTHZ_PORT, Takeover};

const KEY: &str = "antrea-agent.conf";

pub const PRODUCT: Product = Product {
    plugin: &ANTREA,
    helper: None,
    settings: &[],
    optional_kinds: |_| Vec::new(),
    config_maps: |_| Vec::new(),
    setup,
    varies_by_node: false,
    check_change: |_, _, _, _| {},
    check_restore: |_, _, _, _| {},
    how_to_turn_on: "Set antreaProxy.proxyAll in antrea-agent.conf, and restart its pods. That \
                     breaks open connections to external and load balancer IPs",
    how_to_route: "Set kubeAPIServerOverride in antrea-agent.conf to the API server's own address",
};

fn setup(agent: &Agent, _: &Node) -> Result<Setup, Unreadable> {
    let (settings, since) = configuration(agent)?;
    let proxy = &settings["antreaProxy"];
    let mut setup = Setup {
        is_on: proxy["proxyAll"] == true
            && proxy["enable"] != false
            && settings["featureGates"]["AntreaProxy"] != false,
        since,
        // It stops tracking the packets to external and load balancer IPs.
        restart_breaks_connections: true,
        healthz: healthz(agent, proxy),
        ..Setup::default()
    };
    setup.omit_if(
        !proxy.text("/serviceProxyName").is_empty(),
        Affected::All.since(
            "antreaProxy.serviceProxyName is set",
            "Empty it in antrea-agent.conf",
        ),
    );
    let skipped = proxy.words("/skipServices").map(str::to_owned).collect();
    setup.omissions.push(Affected::Named(skipped).since(
        "antreaProxy.skipServices lists them",
        "Take them off that list in antrea-agent.conf",
    ));
    setup.omit_if(
        proxy["proxyLoadBalancerIPs"] == false,
        Affected::BalancerAddressOutside(Vec::new()).since(
            "antreaProxy.proxyLoadBalancerIPs is false, which leaves out their balancers' addresses",
            "Set it to true in antrea-agent.conf",
        ),
    );
    setup.omit_if(
        proxy["disableServiceHealthCheckServer"] == true,
        Affected::HealthCheckNodePort.since(
            "antreaProxy.disableServiceHealthCheckServer leaves their health checks to kube-proxy",
            "Set it to false in antrea-agent.conf",
        ),
    );
    setup.omissions.push(Omission::ignored_source_ranges());
    let routes = agent.routes();
    let route = match settings.text("/kubeAPIServerOverride") {
        "" if settings.text("/clientConnection/kubeconfig").is_empty() => {
            routes.by_variable(agent.program)
        }
        "" => routes.by_kubeconfig(),
        server => routes.by_url(server),
    };
    setup.need_route(agent, agent.program, route);
    Ok(setup)
}

/// It tries a taken port again every five seconds.
fn healthz(agent: &Agent, proxy: &Value) -> Takeover {
    let address = proxy.text("/serviceHealthCheckServerBindAddress");
    let serves = !agent.is_before((2, 5))
        && proxy["disableServiceHealthCheckServer"] != true
        && (address.is_empty() || port_of(address) == Some(HEALTHZ_PORT));
    if serves {
        Takeover::ByItself
    } else {
        Takeover::Never
    }
}

/// Found by its key, since older manifests put a hash in the ConfigMap's name.
fn configuration(agent: &Agent) -> Result<(Value, Option<Timestamp>), Unreadable> {
    let file = |it| Some((it, Setting::in_field(it, &["data", KEY])?));
    let Some((config_map, file)) = agent.own_config_maps().find_map(file) else {
        let problem = format!("found no ConfigMap with {KEY} among those that its pods mount");
        return Err(Unreadable(problem));
    };
    let place = format!("{KEY} in ConfigMap {}", config_map.name());
    let documents = crate::yaml::documents(&file.value);
    let documents = documents.map_err(|error| Unreadable(format!("{place}: {error}")))?;
    match documents.into_iter().next().unwrap_or_default() {
        settings @ (Value::Object(_) | Value::Null) => Ok((settings, file.since)),
        _ => Err(Unreadable(format!("{place} is not a YAML mapping"))),
    }
}
