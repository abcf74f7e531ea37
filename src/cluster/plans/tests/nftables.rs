//! What only nftables mode would drop, each beside its harmless twin.

use super::*;
use crate::cluster::checks::hazards::nftables::SERVICE_CIDR;
use crate::cluster::checks::replacement::tests::objects::{balanced, service};
use crate::cluster::objects::SERVICE;

fn with_range(cluster: Snapshot, range: &str) -> Snapshot {
    let whole =
        json!({"metadata": {"name": "kubernetes"}, "spec": {"cidrs": ["fd00::/112", range]}});
    cluster.with(SERVICE_CIDR, whole)
}

#[test]
fn hosts_inside_the_service_range_are_refused() {
    let pods = |range| stock().with_kubeadm(&format!("networking: {{podSubnet: '{range}'}}"));
    let floating = |endpoint| stock().with_kubeadm(&format!("controlPlaneEndpoint: '{endpoint}'"));
    for (phrase, cluster, range) in [
        (
            "Nodes (node2 at 192.168.77.12, node3",
            stock(),
            "192.168.77.12/30",
        ),
        ("the API server (192.168.77.1)", stock(), "192.168.77.0/29"),
        (
            "the API server (10.100.0.5)",
            floating("10.100.0.5:6443"),
            "10.96.0.0/12",
        ),
        (
            "pods' range (10.100.0.0/16)",
            pods("fd01::/56,10.100.0.0/16"),
            "10.96.0.0/12",
        ),
    ] {
        let harmful = with_range(cluster.clone(), range);
        said(&switch(&harmful, Mode::Nftables)).refuses(phrase);
        said(&switch(&harmful, Mode::Ipvs)).passes();
        said(&switch(
            &with_range(cluster, "10.96.0.0/16"),
            Mode::Nftables,
        ))
        .passes();
    }
}

#[test]
fn the_policy_local_is_refused_by_release() {
    let local = json!({"externalTrafficPolicy": "Local"});
    let external = json!({"externalTrafficPolicy": "Local", "externalIPs": ["198.51.100.40"]});
    let ingress = json!({"ip": "198.51.100.40"});
    let proxying = json!({"ip": "198.51.100.40", "ipMode": "Proxy"});
    for (release, service, is_refused) in [
        ("v1.33.5", balanced(ingress.clone(), local.clone()), true),
        ("v1.32.10-eks.1", service("special", external), true),
        ("v1.33.6", balanced(ingress.clone(), local.clone()), false),
        ("v1.34.0", balanced(ingress.clone(), local.clone()), false),
        ("v1.33.5", balanced(ingress, json!({})), false),
        ("v1.33.5", balanced(proxying, local), false),
    ] {
        let image = json!({"image": format!("mirror:5000/kube-proxy:{release}")});
        let cluster = stock().with_container(image).with(SERVICE, service);
        let found = said(&switch(&cluster, Mode::Nftables));
        match is_refused {
            true => drop(found.refuses("default/special (198.51.100.40)")),
            false => drop(found.passes()),
        }
    }
}
