//! Where Cilium serves other clients than kube-proxy does, or drops what is not for a Service.

use super::objects::*;
use super::*;
use crate::cluster::checks::hazards;

fn release(tag: &str, settings: Value) -> Vec<Value> {
    let agent = json!({"image": format!("cilium/cilium:{tag}@sha256:0123")});
    Cilium {
        agent,
        ..Cilium::with(settings)
    }
    .objects()
}

fn limited() -> Value {
    let spec = json!({"loadBalancerSourceRanges": ["203.0.113.0/24"]});
    balanced(json!({"ip": "192.0.2.7"}), spec)
}

fn removed(product: Vec<Value>, address: &str, spec: Value) -> Said {
    let kubeadm = json!({"ClusterConfiguration": "controlPlaneEndpoint: 192.0.2.100:6443"});
    let more = [
        config_map("kubeadm-config", kubeadm),
        balanced(json!({"ip": address}), spec),
    ];
    found(|findings| hazards::check(&cluster(with(product, more)), None, findings))
}

#[test]
fn routing_by_zone_needs_service_topology() {
    let mode = |value| {
        annotated(
            service("near", json!({})),
            "service.kubernetes.io/topology-mode",
            value,
        )
    };
    let said = |settings, near: &Value| checked(with(cilium(settings), [near.clone()]));
    for near in [
        service("near", json!({"trafficDistribution": "PreferClose"})),
        mode("Auto"),
    ] {
        said(json!({}), &near)
            .passes()
            .warns("default/near")
            .warns("loadBalancer.serviceTopology");
        said(json!({"enable-service-topology": "true"}), &near).omits("default/near");
    }
    said(json!({}), &mode("Disabled")).omits("default/near");
}

#[test]
fn an_external_ip_that_no_node_has_is_warned_of() {
    let said = |settings, address| {
        checked(with(
            cilium(settings),
            [service("special", json!({"externalIPs": [address]}))],
        ))
    };
    said(json!({}), "192.0.2.7")
        .passes()
        .warns("default/special")
        .warns("disableExternalIPMitigation");
    said(json!({}), "192.168.77.12").omits("default/special");
    said(
        json!({"disable-external-ip-mitigation": "true"}),
        "192.0.2.7",
    )
    .omits("default/special");
}

#[test]
fn source_ranges_must_be_neither_ignored_nor_inverted() {
    let unchecked = |tag| {
        with(
            release(tag, json!({"enable-svc-source-range-check": "false"})),
            [limited()],
        )
    };
    checked(unchecked("v1.18.12")).refuses("open the Services default/special");
    checked(unchecked("v1.19.0"))
        .passes()
        .warns("only to clients outside the cluster");

    let policy = |service, value| {
        checked(with(
            cilium(json!({})),
            [annotated(
                service,
                "service.cilium.io/src-ranges-policy",
                value,
            )],
        ))
    };
    policy(limited(), "deny").refuses("admit all others");
    policy(limited(), "allow").passes();
    policy(service("special", json!({})), "deny").passes();
}

#[test]
fn a_balancer_ip_must_not_be_a_nodes_or_the_api_servers() {
    let (node, api) = ("192.168.77.12", "192.0.2.100");
    let early = || release("v1.19.4", json!({}));
    let class = |name| json!({"loadBalancerClass": name});
    removed(early(), node, json!({}))
        .refuses("[service_addresses]")
        .refuses("default/special (192.168.77.12 of node2)");
    removed(early(), api, json!({})).refuses("cut off the API server");
    removed(early(), api, class("io.cilium/l2-announcer")).refuses("cut off the API server");
    for tag in ["v1.19.5", "v1.20.0", "latest"] {
        removed(release(tag, json!({})), node, json!({})).omits("cut off");
        removed(release(tag, json!({})), api, json!({}))
            .passes()
            .warns("may cut off the API server");
    }
    let told = |settings| release("v1.19.4", settings);
    for harmless in [
        removed(early(), "192.0.2.101", json!({})),
        removed(early(), api, json!({"ports": [{"port": 6443}]})),
        removed(early(), api, class("kube-vip.io/kube-vip-class")),
        removed(release("v1.18.12", json!({})), node, json!({})),
        removed(
            told(json!({"default-lb-service-ipam": "none"})),
            node,
            json!({}),
        ),
        removed(
            told(json!({"bpf-lb-enable-wildcard-entries": "false"})),
            api,
            json!({}),
        ),
    ] {
        harmless.omits("cut off");
    }
}
