use super::{AddressKind, InKubespray, Interception, Missed, NodePortAddresses, Plugin};

pub const KUBE_ROUTER: Plugin = Plugin {
    name: "kube-router",
    agent: "kube-router",
    configurer: None,
    in_kubespray: Some(InKubespray {
        name: "kube-router",
        added_by: None,
        switch: "kube_router_run_service_proxy",
        overridden_by: &["kube_router_extra_args.--run-service-proxy"],
    }),
    device: "kube-dummy-if",
    interception: Interception::Ipvs,
    policy_chains: &["KUBE-ROUTER-", "KUBE-NWPLCY-", "KUBE-POD-FW-"],
    forward_chain: None,
    node_port_nat: &[],
    node_ports: Some((NodePortAddresses::Primary, "--nodeport-bindon-all-ip")),
    false_pod: None,
    how_to_serve_healthz: "kube-router never serves it",
    how_to_spare_dns: None,
    likely_setting,
};

fn likely_setting(missed: Missed) -> Option<&'static str> {
    Some(match missed.address {
        AddressKind::NodePort => "Start kube-router with --nodeport-bindon-all-ip",
        AddressKind::External => "Put that address in kube-router's --service-external-ip-range",
        AddressKind::LoadBalancer => "Put that address in kube-router's --loadbalancer-ip-range",
        AddressKind::Cluster if missed.is_ipv6 => "Start kube-router with --enable-ipv6",
        AddressKind::Cluster | AddressKind::HealthCheck => return None,
    })
}
