//! Balancers that announce an address by ARP. In IPVS mode every node has that address on
//! `kube-ipvs0`, and answers for it unless `strictARP` is set.

use std::net::SocketAddr;

use crate::cluster::checks::program::{Program, is_true};
use crate::cluster::checks::{Check, Findings};
use crate::cluster::objects::{ApiKind, DAEMON_SET, Object, Pod, kubeadm};
use crate::cluster::snapshot::Snapshot;

const METALLB: &str = "metallb.io/v1beta1";
pub const LAYER_2: ApiKind = ApiKind::new("L2Advertisement", METALLB, "l2advertisements");
pub const BGP: ApiKind = ApiKind::new("BGPAdvertisement", METALLB, "bgpadvertisements");

const REMEDY: &str = "Set ipvs.strictARP: true in unproxy_proxy_config \
                      (in Kubespray's inventory also kube_proxy_strict_arp)";

/// Whether the cluster serves its load balancers' addresses by itself.
pub fn has_own(cluster: &Snapshot) -> bool {
    let serves = |program: Program| {
        program.name() == "kube-vip" && is_set(program, "services", "svc_enable")
    };
    programs(cluster).any(|program| is_speaker(program) || serves(program))
}

/// The control plane's floating addresses.
pub fn kube_vip_endpoints(cluster: &Snapshot) -> impl Iterator<Item = SocketAddr> {
    let found = programs(cluster).filter(|it| it.name() == "kube-vip");
    found.filter_map(|program| {
        let mut given = ["address", "vip_address"].into_iter();
        let address = given.find_map(|name| program.text_of(name).parse().ok())?;
        let port = program.text_of("port").parse().unwrap_or(kubeadm::API_PORT);
        is_set(program, "controlplane", "cp_enable").then_some(SocketAddr::new(address, port))
    })
}

fn is_set(program: Program, flag: &str, variable: &str) -> bool {
    program.switch(flag) == Some(true) || is_true(&program.text_of(variable))
}

pub fn has_metallb(cluster: &Snapshot) -> bool {
    programs(cluster).any(is_speaker)
}

pub fn check(cluster: &Snapshot, findings: &mut Findings) {
    // Up to 0.12 MetalLB had neither kind, so only BGP alone rules layer 2 out.
    let is_bgp_alone = cluster.all(LAYER_2).next().is_none()
        && !cluster.forbidden.contains(&LAYER_2)
        && cluster.all(BGP).next().is_some();
    let mut refused = Vec::new();
    for program in programs(cluster) {
        let is_kube_vip = program.name() == "kube-vip" && is_set(program, "arp", "vip_arp");
        let product = if is_speaker(program) && !is_bgp_alone {
            "MetalLB"
        } else if is_kube_vip && is_set(program, "services", "svc_enable") {
            "kube-vip"
        } else {
            if is_kube_vip {
                findings.warn(format!(
                    "kube-vip announces the control plane's address by ARP, for which Kubespray \
                     demands strictARP in IPVS mode. {REMEDY}."
                ));
            }
            continue;
        };
        // Static pods are one to a node.
        if !refused.contains(&product) {
            refused.push(product);
            let workload = program.pod.holder();
            let problem = format!(
                "{product} ({workload}) announces Service addresses by ARP, and without \
                 strictARP every node would answer for them"
            );
            findings.refuse(Check::StrictArp, problem, REMEDY);
        }
    }
}

/// Of the DaemonSets, and of the pods that no DaemonSet makes.
fn programs(cluster: &Snapshot) -> impl Iterator<Item = Program<'_>> {
    let loose = cluster.pods().filter_map(Pod::own_spec);
    let specs = cluster.templates(DAEMON_SET).chain(loose);
    specs.flat_map(|it| Program::all_of(cluster, it))
}

/// Other products have a BGP `speaker` too, and a mirror may rename the image.
fn is_speaker(program: Program) -> bool {
    let mut variables = program.container.items("/env").iter();
    program.name().ends_with("speaker")
        && (program.container.text("/image").contains("metallb")
            || variables.any(|it| it.text("/name").starts_with("METALLB_")))
}
