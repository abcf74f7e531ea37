use super::{AddressKind, InKubespray, Interception, Missed, NodePortAddresses, Origin, Plugin};
use crate::model::SCTP;

pub const CILIUM: Plugin = Plugin {
    name: "Cilium",
    agent: "cilium-agent",
    configurer: Some("config"),
    in_kubespray: Some(InKubespray {
        name: "cilium",
        added_by: Some("cilium_deploy_additionally"),
        switch: "cilium_kube_proxy_replacement",
        overridden_by: &[
            "cilium_config_extra_vars.kube-proxy-replacement",
            "cilium_extra_values.kubeProxyReplacement",
        ],
    }),
    device: "cilium_host",
    interception: Interception::AheadOfNetfilter,
    policy_chains: &["CILIUM_"],
    forward_chain: Some("CILIUM_FORWARD"),
    node_port_nat: &[],
    node_ports: Some((NodePortAddresses::OneForEachDevice, "nodePort.addresses")),
    false_pod: Some("cilium-health-responder"),
    how_to_serve_healthz: "For Cilium, set kubeProxyReplacementHealthzBindAddr only once kube-proxy \
                           has left the node: an agent that finds the port taken may not start",
    how_to_spare_dns: Some("a CiliumLocalRedirectPolicy"),
    likely_setting,
};

/// It translates in the sockets of the node and its pods, and for all others on the chosen devices.
fn likely_setting(missed: Missed) -> Option<&'static str> {
    Some(match (missed.client, missed.address) {
        (_, AddressKind::HealthCheck) => return None,
        _ if missed.protocol == SCTP => "Set sctp.enabled=true in Cilium's chart",
        (Origin::Peer, AddressKind::Cluster) => {
            "Set bpf.lbExternalClusterIP=true in Cilium's chart, and have its setting devices \
             include the one that the client comes by"
        }
        (Origin::Peer, AddressKind::NodePort) => {
            "Cilium serves node ports on one address of each device. Put this address in \
             nodePort.addresses in its chart, and its device in devices"
        }
        (Origin::Peer, _) => "Put the device that the client comes by in devices in Cilium's chart",
        (_, AddressKind::External) => {
            "Set bpf.disableExternalIPMitigation=true in Cilium's chart. That lets whoever may \
             create a Service take the cluster's traffic to any address, as kube-proxy does"
        }
        (Origin::Pod, _) => {
            "If the pod forwards packets, as a VPN or a virtual machine does, set \
             socketLB.hostNamespaceOnly=true in Cilium's chart"
        }
        (Origin::Host, _) if missed.is_ipv6 => "Set ipv6.enabled=true in Cilium's chart",
        (Origin::Host, _) => {
            "Check that cgroup.hostRoot in Cilium's chart is the root of the host's cgroups"
        }
    })
}
