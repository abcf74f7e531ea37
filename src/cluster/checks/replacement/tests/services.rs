//! Would the replacement do for every Service, and every client, what kube-proxy does?

use super::objects::*;
use super::*;
use crate::cluster::checks::replacement;

fn special(spec: Value) -> Value {
    service("special", spec)
}

fn with_port(port: Value) -> Value {
    special(json!({"ports": [merged(json!({"port": 80}), port)]}))
}

fn at(address: &str) -> Value {
    balanced(json!({"ip": address}), json!({}))
}

fn external(address: &str) -> Value {
    special(json!({"externalIPs": [address]}))
}

fn sctp() -> Value {
    with_port(json!({"protocol": "SCTP"}))
}

fn with_health_check() -> Value {
    special(json!({"healthCheckNodePort": 31999}))
}

#[track_caller]
fn tells_apart(product: &[Value], setting: &str, refused: Value, served: Value) {
    let name = format!("Services default/{}", refused.name());
    let said = checked(with(product.to_vec(), [refused]));
    assert_eq!(said.refuses(&name).refuses(setting).refusals.len(), 1);
    checked(with(product.to_vec(), [served])).passes();
}

#[test]
fn what_cilium_would_drop_is_named() {
    let usual = cilium(json!({}));
    let anothers =
        json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "other"}}});
    tells_apart(&usual, "enable-sctp", sctp(), merged(sctp(), anothers));
    tells_apart(
        &usual,
        "enable-sctp",
        sctp(),
        merged(sctp(), json!({"spec": {"clusterIP": "None"}})),
    );
    let elsewhere = with_port(json!({"protocol": "SCTP", "targetPort": 81}));
    tells_apart(
        &cilium(json!({"enable-sctp": "true"})),
        "targetPort",
        elsewhere,
        sctp(),
    );
    let unchecked = cilium(json!({"enable-health-check-nodeport": "false"}));
    tells_apart(
        &unchecked,
        "health-check",
        with_health_check(),
        at("192.0.2.7"),
    );
    checked(cilium(json!({"k8s-service-proxy-name": "cilium"})))
        .refuses("default/dns, default/kubernetes, since k8s-service-proxy-name");

    let only = |service, kind| annotated(service, "service.cilium.io/type", kind);
    let plain = || special(json!({}));
    tells_apart(
        &usual,
        "io/type",
        only(plain(), "NodePort"),
        only(plain(), "ClusterIP"),
    );
    tells_apart(
        &usual,
        "io/type",
        only(at("192.0.2.7"), "ClusterIP"),
        only(at("192.0.2.7"), "other"),
    );
}

#[test]
fn cilium_serves_only_the_node_ports_in_its_own_range() {
    let port = |number: u16| with_port(json!({"nodePort": number}));
    tells_apart(
        &cilium(json!({})),
        "nodePort.range",
        port(29999),
        port(30000),
    );
    tells_apart(
        &cilium(json!({})),
        "nodePort.range",
        port(32768),
        port(32767),
    );
    let own = cilium(json!({"node-port-range": "20000,22000"}));
    tells_apart(&own, "nodePort.range", port(30080), port(20080));
}

#[test]
fn cilium_serves_a_service_on_the_nodes_that_it_names() {
    let key = "service.cilium.io/node";
    let more = [
        node("node2", json!({key: "edge"})),
        annotated(special(json!({})), key, "edge"),
        annotated(
            service("selected", json!({})),
            "service.cilium.io/node-selector",
            "a=b",
        ),
    ];
    checked(with(cilium(json!({})), more))
        .refuses("(on node1, node3)")
        .warns("may not serve default/selected");
}

#[test]
fn what_calico_would_drop_is_named() {
    let product = calico(json!({"bpfExcludeCIDRsFromNAT": ["10.96.0.96/28", "192.0.2.7"]}));
    let own = |address| special(json!({"clusterIP": address}));
    let excluded = |value| {
        annotated(
            special(json!({})),
            "projectcalico.org/natExcludeService",
            value,
        )
    };
    tells_apart(&product, "balancer", at("192.0.2.7"), at("192.0.2.8"));
    tells_apart(
        &product,
        "external",
        external("192.0.2.7"),
        external("192.0.2.8"),
    );
    tells_apart(
        &product,
        "ExcludeCIDRs",
        own("10.96.0.99"),
        own("10.96.0.95"),
    );
    tells_apart(
        &product,
        "SCTP",
        sctp(),
        with_port(json!({"protocol": "UDP"})),
    );
    tells_apart(
        &product,
        "natExcludeService",
        excluded("true"),
        excluded("false"),
    );
}

#[test]
fn what_antrea_would_drop_is_named() {
    let proxy =
        json!({"skipServices": ["10.96.0.99", "default/skipped"], "proxyLoadBalancerIPs": false});
    let product = antrea(json!({"antreaProxy": proxy}));
    let own = |address| special(json!({"clusterIP": address}));
    tells_apart(
        &product,
        "skipServices",
        own("10.96.0.99"),
        own("10.96.0.95"),
    );
    tells_apart(
        &product,
        "skipServices",
        service("skipped", json!({})),
        special(json!({})),
    );
    let proxied = balanced(json!({"ip": "192.0.2.7", "ipMode": "Proxy"}), json!({}));
    tells_apart(&product, "proxyLoadBalancerIPs", at("192.0.2.7"), proxied);
}

#[test]
fn what_kube_router_would_drop_is_named() {
    let ranges = [
        "--service-external-ip-range=198.51.100.0/24",
        "--loadbalancer-ip-range",
        "192.0.2.0/24",
    ];
    let product = kube_router("latest", &ranges);
    tells_apart(
        &product,
        "external",
        external("192.0.2.7"),
        external("198.51.100.7"),
    );
    tells_apart(
        &product,
        "--loadbalancer-ip-range",
        at("198.51.100.7"),
        at("192.0.2.7"),
    );
    let skipped = annotated(at("192.0.2.7"), "kube-router.io/service.skiplbips", "");
    tells_apart(&product, "skiplbips", skipped, sctp());
    tells_apart(
        &kube_router("v2.7.1", &[]),
        "SCTP",
        sctp(),
        external("192.0.2.7"),
    );
}

#[test]
fn the_dns_service_may_be_left_to_node_local_dns() {
    let product = antrea(json!({"antreaProxy": {"skipServices": ["10.96.0.10"]}}));
    checked(product.clone()).refuses("default/dns, since");
    let cache = json!({"name": "node-cache", "args": ["-localip", "169.254.20.10,10.96.0.10"]});
    let on_node2 = json!({"nodeSelector": {"kubernetes.io/hostname": "node2"}});
    let cache = workload(DAEMON_SET, "node-local-dns", cache, on_node2);
    checked(with(product, [cache])).refuses("(on node1, node3)");
}

#[test]
fn source_ranges_that_kube_proxy_enforces_must_stay_enforced() {
    let limited = |mode: &str, ranges: &[&str]| {
        balanced(
            json!({"ip": "192.0.2.7", "ipMode": mode}),
            json!({"loadBalancerSourceRanges": ranges}),
        )
    };
    let office = || limited("VIP", &[" 203.0.113.0/24", "::/0"]);
    for product in [antrea(json!({})), kube_router("v2.7.1", &[])] {
        for open_already in [
            limited("VIP", &["203.0.113.0/24", "0.0.0.0/0"]),
            limited("VIP", &["2001:db8::/32"]),
            limited("Proxy", &["203.0.113.0/24"]),
        ] {
            tells_apart(&product, "to every client", office(), open_already);
        }
    }
    for product in [cilium(json!({})), calico(json!({}))] {
        checked(with(product, [office()])).passes();
    }
}

#[test]
fn health_check_node_ports_are_warned_of_while_kube_proxy_holds_them() {
    let objects = with(calico(json!({})), [with_health_check()]);
    checked(objects.clone())
        .passes()
        .warns("default/special")
        .warns("unproxy_restart_agents")
        .warns("node1, node2, node3: ");
    let whole = cluster(objects.clone());
    found(|it| replacement::check_with_restarts(&whole, &nodes(&whole), it))
        .omits("unproxy_restart_agents");
    checked(with(objects, [parked_proxy()])).omits("default/special");
}

#[test]
fn a_vpns_proxy_needs_cilium_to_translate_packets() {
    let said = |settings| {
        let exposed = special(json!({"loadBalancerClass": "tailscale"}));
        checked(with(cilium(settings), [exposed]))
    };
    said(json!({}))
        .refuses("default/special")
        .refuses("hostNamespaceOnly");
    said(json!({"bpf-lb-sock-hostns-only": "true"})).passes();
}

#[test]
fn guests_need_cilium_to_translate_packets() {
    let on_node2 = json!({"nodeSelector": {"kubernetes.io/hostname": "node2"}});
    let class = |name, fields| object(workloads::RUNTIME_CLASS, "", name, fields);
    let kube_virt = workload(
        DAEMON_SET,
        "virt-handler",
        json!({"name": "virt-handler"}),
        on_node2.clone(),
    );
    for (guests, named, nodes) in [
        (
            kube_virt,
            "DaemonSet kube-system/virt-handler",
            "(on node2)",
        ),
        (
            class(
                "vm",
                json!({"handler": "kata-qemu", "scheduling": on_node2}),
            ),
            "RuntimeClass vm",
            "(on node2)",
        ),
        (
            class("box", json!({"handler": "runsc"})),
            "RuntimeClass box",
            "(on node1, node2, node3)",
        ),
    ] {
        let said = |product| checked(with(product, [guests.clone()]));
        said(cilium(json!({"bpf-lb-sock": "false"})))
            .refuses(named)
            .refuses(nodes)
            .refuses("hostNamespaceOnly");
        for setting in [
            "bpf-lb-sock-hostns-only",
            "enable-sctp",
            "enable-envoy-config",
        ] {
            said(cilium(json!({setting: "true"}))).passes();
        }
        said(calico(json!({}))).passes();
    }
    checked(with(
        cilium(json!({})),
        [class("gpu", json!({"handler": "nvidia"}))],
    ))
    .passes();
}

#[test]
fn a_mesh_behind_a_socket_balancer_is_warned_of() {
    let said = |product, hook: &str| {
        let fields = json!({"webhooks": [{"name": hook}]});
        checked(with(
            product,
            [object(workloads::WEBHOOKS, "", "injector", fields)],
        ))
    };
    let (istio, linkerd) = (
        "rev.object.sidecar-injector.istio.io",
        "linkerd-proxy-injector.linkerd.io",
    );
    said(cilium(json!({})), istio)
        .passes()
        .warns("Istio")
        .warns("hostNamespaceOnly");
    said(calico(json!({})), linkerd)
        .passes()
        .warns("Linkerd")
        .warns("bpfConnectTimeLoadBalancing");
    said(cilium(json!({"bpf-lb-sock-hostns-only": "true"})), istio).omits("mesh");
    said(
        calico(json!({"bpfConnectTimeLoadBalancing": "Disabled"})),
        istio,
    )
    .omits("mesh");
    said(cilium(json!({})), "webhook.cert-manager.io").omits("mesh");
}
