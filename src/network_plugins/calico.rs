use super::{AddressKind, InKubespray, Interception, Missed, Origin, Plugin};
use crate::model::SCTP;

pub const CALICO: Plugin = Plugin {
    name: "Calico",
    agent: "calico-node",
    configurer: None,
    in_kubespray: Some(InKubespray {
        name: "calico",
        added_by: None,
        switch: "calico_bpf_enabled",
        overridden_by: &["calico_node_extra_envs.FELIX_BPFENABLED"],
    }),
    device: "bpfin.cali",
    interception: Interception::RouteForTheHost,
    policy_chains: &["cali-"],
    forward_chain: None,
    node_port_nat: &[],
    node_ports: None,
    false_pod: None,
    how_to_serve_healthz: "Calico serves it from 3.31, where bpfKubeProxyHealthzPort is 10256",
    how_to_spare_dns: Some("the annotation projectcalico.org/natExcludeService on that Service"),
    likely_setting,
};

fn likely_setting(missed: Missed) -> Option<&'static str> {
    Some(match missed.client {
        _ if missed.address == AddressKind::HealthCheck => return None,
        _ if missed.protocol == SCTP => {
            "Calico's eBPF data plane has no SCTP, so keep kube-proxy while that Service is needed"
        }
        Origin::Peer => {
            "Have bpfDataIfacePattern in Calico's FelixConfiguration, or bpfL3IfacePattern for a \
             tunnel, match the device that the client comes by. Neither bpfExcludeCIDRsFromNAT nor \
             the annotation projectcalico.org/natExcludeService may leave the Service out"
        }
        Origin::Host | Origin::Pod => {
            "Take the annotation projectcalico.org/natExcludeService off the Service, or its \
             address out of bpfExcludeCIDRsFromNAT in Calico's FelixConfiguration"
        }
    })
}
