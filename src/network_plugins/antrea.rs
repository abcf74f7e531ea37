use super::{AddressKind, Interception, Missed, Plugin};

pub const ANTREA: Plugin = Plugin {
    name: "Antrea",
    agent: "antrea-agent",
    configurer: None,
    in_kubespray: None,
    device: "antrea-gw0",
    interception: Interception::Route,
    policy_chains: &[],
    forward_chain: None,
    node_port_nat: &["antrea", "ANTREA-"],
    node_ports: None,
    false_pod: None,
    how_to_serve_healthz: "Antrea serves it from 2.5, unless disableServiceHealthCheckServer or \
                           serviceHealthCheckServerBindAddress says otherwise",
    how_to_spare_dns: Some("the Service in antreaProxy.skipServices"),
    likely_setting,
};

fn likely_setting(missed: Missed) -> Option<&'static str> {
    Some(match missed.address {
        AddressKind::HealthCheck => return None,
        AddressKind::NodePort => {
            "Have antreaProxy.nodePortAddresses in antrea-agent.conf include that address"
        }
        AddressKind::LoadBalancer => {
            "Set antreaProxy.proxyLoadBalancerIPs to true in antrea-agent.conf"
        }
        AddressKind::Cluster | AddressKind::External => {
            "Take the Service off antreaProxy.skipServices in antrea-agent.conf"
        }
    })
}
