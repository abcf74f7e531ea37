//! What else in the cluster a change would break, each beside its harmless twin.

use super::*;
use crate::cluster::checks::hazards::{balancers, dns, monitoring};
use crate::cluster::checks::replacement::tests::objects::{
    annotated, antrea, balanced, service, variables, workload,
};
use crate::cluster::objects::{CONFIG_MAP, DAEMON_SET, NAMESPACE, POD, SERVICE};
use Mode::{Iptables, Ipvs, Nftables};

fn metallb(advertisements: &[ApiKind]) -> Snapshot {
    let speaker = json!({"name": "speaker", "image": "example/metallb/speaker"});
    let cluster = stock().with(
        DAEMON_SET,
        workload(DAEMON_SET, "speaker", speaker, json!({})),
    );
    let add = |cluster: Snapshot, kind: &ApiKind| {
        cluster.with(*kind, object(*kind, "default", "all", json!({})))
    };
    advertisements.iter().fold(cluster, add)
}

fn kube_vip(settings: &[(&str, &str)]) -> Snapshot {
    let spec = json!({"spec": {"containers": [{"name": "kube-vip", "env": variables(settings)}]}});
    stock().with(POD, object(POD, NAMESPACE, "kube-vip-node1", spec))
}

fn node_local_dns(addresses: &str) -> Snapshot {
    let cache = json!({"name": "node-cache", "args": ["-localip", addresses]});
    stock()
        .with(SERVICE, service("dns", json!({"clusterIP": "10.96.0.10"})))
        .with(
            DAEMON_SET,
            workload(DAEMON_SET, "node-local-dns", cache, json!({})),
        )
}

fn exposing(cluster: Snapshot, address: &str, port: u16) -> Snapshot {
    let spec = json!({"externalIPs": [address], "ports": [{"port": port}]});
    cluster.with(SERVICE, service("special", spec))
}

fn hetzner(ingress: Value) -> Snapshot {
    let key = "load-balancer.hetzner.cloud/use-private-ip";
    stock().with(
        SERVICE,
        annotated(balanced(ingress, json!({})), key, "true"),
    )
}

#[test]
fn what_ipvs_would_break_is_refused() {
    let floating = |endpoint| stock().with_kubeadm(&format!("controlPlaneEndpoint: '{endpoint}'"));
    let announcing =
        |control_plane| kube_vip(&[("address", "192.0.2.100"), ("cp_enable", control_plane)]);
    let api = "reach the API server, since a Service has its address: default/special";
    for (phrase, harmful, harmless) in [
        (
            "[strict_arp] MetalLB",
            metallb(&[balancers::LAYER_2, balancers::BGP]),
            metallb(&[balancers::BGP]),
        ),
        (
            "[strict_arp] MetalLB",
            metallb(&[]),
            stock().with(
                DAEMON_SET,
                workload(DAEMON_SET, "bgp", json!({"name": "ovn-speaker"}), json!({})),
            ),
        ),
        (
            "kube-vip (Pod kube-system/kube-vip-node1)",
            kube_vip(&[("vip_arp", "True"), ("svc_enable", "true")]),
            kube_vip(&[("vip_arp", "False"), ("svc_enable", "true")]),
        ),
        (
            "listens on 10.96.0.10",
            node_local_dns("169.254.20.10,10.96.0.10"),
            node_local_dns("169.254.25.10"),
        ),
        (
            "(192.168.77.12 of node2)",
            exposing(stock(), "192.168.77.12", 80),
            exposing(stock(), "192.168.77.200", 80),
        ),
        (
            api,
            exposing(floating("192.0.2.100:6443"), "192.0.2.100", 443),
            exposing(floating("192.0.2.100:6443"), "192.0.2.101", 443),
        ),
        (
            api,
            exposing(floating("fd00::1"), "fd00::1", 443),
            exposing(floating("[fd00::1]:443"), "fd00::1", 443),
        ),
        // kube-proxy's own kubeconfig names this one.
        (
            api,
            exposing(stock(), "192.168.77.1", 443),
            exposing(stock(), "192.168.77.1", 6443),
        ),
        (
            api,
            exposing(announcing("true"), "192.0.2.100", 443),
            exposing(announcing("false"), "192.0.2.100", 443),
        ),
        (
            "would drop what their load balancer sends",
            hetzner(json!({"ip": "10.0.0.2"})),
            hetzner(json!({"ip": "10.0.0.2", "ipMode": "Proxy"})),
        ),
    ] {
        said(&switch(&harmful, Ipvs)).refuses(phrase);
        said(&switch(&harmful, Nftables)).passes();
        said(&switch(&harmless, Ipvs)).passes();
    }
}

#[test]
fn an_address_that_the_nodes_may_need_is_refused_too() {
    let in_a_cloud = |cluster: Snapshot| {
        cluster.with(
            NODE,
            node("node1", json!({"spec": {"providerID": "cloud://1"}})),
        )
    };
    let balancing = |cluster: Snapshot| {
        cluster.with(SERVICE, balanced(json!({"ip": "203.0.113.80"}), json!({})))
    };
    let by_name = || {
        stock()
            .with_kubeadm("controlPlaneEndpoint: api.example\napiServer: {certSANs: [192.0.2.100]}")
            .patched(
                kubeadm::config_map(),
                json!({"data": {"kubeconfig.conf": "kind: Config"}}),
            )
    };
    for (harmful, harmless) in [
        (in_a_cloud(balancing(stock())), balancing(stock())),
        (
            in_a_cloud(balancing(stock())),
            in_a_cloud(balancing(metallb(&[balancers::BGP]))),
        ),
        (
            exposing(by_name(), "192.0.2.100", 443),
            exposing(by_name(), "192.0.2.101", 443),
        ),
    ] {
        said(&switch(&harmful, Ipvs)).refuses("default/special");
        said(&switch(&harmless, Ipvs)).passes();
    }
}

#[test]
fn the_checks_judge_the_config_with_the_overrides() {
    let [strict, lax] = [true, false].map(|it| goal(Ipvs, json!({"ipvs": {"strictARP": it}})));
    let cluster = switched(metallb(&[balancers::LAYER_2]), None, strict);
    said(&switch(&cluster, lax))
        .refuses("[strict_arp]")
        .refuses("unproxy_proxy_config");
    said(&switch(&switched(cluster, None, Iptables), Ipvs)).passes();
}

#[test]
fn what_a_removal_would_disturb_is_warned_of() {
    let scraping = |app| {
        let spec = json!({"spec": {"selector": {"k8s-app": app}}});
        stock().with(SERVICE, object(SERVICE, NAMESPACE, "scrape", spec))
    };
    let monitoring = |namespace| {
        let spec = json!({"selector": {"matchLabels": {"k8s-app": "kube-proxy"}},
            "namespaceSelector": {"matchNames": [namespace]}});
        let kind = monitoring::POD_MONITOR;
        stock().with(
            kind,
            object(kind, "default", "proxy", json!({"spec": spec})),
        )
    };
    let cached = || node_local_dns("10.96.0.10");
    let redirecting = |name| {
        let from = json!({"serviceMatcher": {"serviceName": name, "namespace": "default"}});
        let spec = json!({"spec": {"redirectFrontend": from}});
        cached().with(dns::REDIRECT, object(dns::REDIRECT, NAMESPACE, "dns", spec))
    };
    let skipping = |services: &[&str]| {
        let kind = |it: &Value| {
            if it["kind"] == "ConfigMap" {
                CONFIG_MAP
            } else {
                DAEMON_SET
            }
        };
        let objects = antrea(json!({"antreaProxy": {"skipServices": services}})).into_iter();
        objects.fold(cached(), |cluster, it| cluster.with(kind(&it), it))
    };
    for (phrase, harmful, harmless) in [
        (
            "kube-system/scrape",
            scraping("kube-proxy"),
            scraping("kube-dns"),
        ),
        (
            "PodMonitor default/",
            monitoring("kube-system"),
            monitoring("default"),
        ),
        (
            "send queries past it",
            redirecting("web"),
            redirecting("dns"),
        ),
        (
            "send queries past it",
            skipping(&[]),
            skipping(&["default/dns"]),
        ),
    ] {
        said(&removal(&harmful)).passes().warns(phrase);
        said(&removal(&harmless)).omits(phrase);
    }
}
