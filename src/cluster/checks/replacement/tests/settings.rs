//! Is the replacement on, by the product's own order of precedence, and has its pod the settings?

use super::objects::*;
use super::*;
use crate::cluster::checks::replacement::{
    check, check_for_new_nodes, check_with_restarts, stale_pods, traits,
};

const CILIUM_IS_OFF: &str = "Cilium is not set to replace kube-proxy";
const LATER: &str = "2026-01-01T12:00:01Z";

fn everywhere() -> [Value; 1] {
    [cilium_node_config("all", "true", json!({}))]
}

fn cilium_that_mounts(name: &str, replacement: &str) -> Vec<Value> {
    let agent = json!({
        "name": "cilium-agent",
        "args": ["--config-dir=/tmp/cilium/config-map"],
        "volumeMounts": [{"name": "config", "mountPath": "/tmp/cilium/config-map"}],
    });
    vec![
        config_map(name, json!({"kube-proxy-replacement": replacement})),
        workload(
            DAEMON_SET,
            "cilium",
            merged(agent, api_at(HOST)),
            mounting(name),
        ),
    ]
}

#[test]
fn a_cluster_without_a_known_product_is_refused() {
    checked([]).refuses("found no Cilium");
}

#[test]
fn of_two_products_the_one_that_serves_is_judged() {
    let router = kube_router("latest", &["--run-service-proxy=false"]);
    checked(router.clone()).refuses("kube-router is not set");
    checked(with(cilium(json!({})), router)).passes();
}

#[test]
fn cilium_is_turned_on_by_its_strongest_source() {
    let replacement = |value| cilium(json!({"kube-proxy-replacement": value}));
    checked(replacement("true")).passes();
    checked(replacement("strict")).passes();
    checked(replacement("false"))
        .refuses(CILIUM_IS_OFF)
        .refuses("breaks open connections");
    checked(replacement("partial")).refuses(CILIUM_IS_OFF);

    let agent = json!({"args": ["--kube-proxy-replacement=true"]});
    checked(
        Cilium {
            agent,
            ..Cilium::off()
        }
        .objects(),
    )
    .passes();
    let env = variables(&[("CILIUM_KUBE_PROXY_REPLACEMENT", "false")]);
    let agent = json!({"env": env});
    checked(
        Cilium {
            agent,
            ..Cilium::with(json!({}))
        }
        .objects(),
    )
    .refuses(CILIUM_IS_OFF);

    let later = Cilium::off().built_with(&["--source=config-map,config-map:more"]);
    let more = config_map("more", json!({"kube-proxy-replacement": "true"}));
    checked(with(later.objects(), [more])).passes();
    checked(cilium_that_mounts("own", "true")).passes();

    let by_label =
        Cilium::with(json!({})).built_with(&["--source", "config-map:cilium-config,node"]);
    let off = node(
        "node2",
        json!({"config.cilium.io/kube-proxy-replacement": "false"}),
    );
    checked(with(by_label.objects(), [off])).refuses("kube-proxy (on node2)");
}

#[test]
fn a_cilium_node_config_counts_where_it_picks_and_is_allowed() {
    let built_with = |flag| with(Cilium::off().built_with(&[flag]).objects(), everywhere());
    checked(with(Cilium::off().objects(), everywhere())).passes();
    checked(built_with(
        "--allow-config-keys=debug,kube-proxy-replacement",
    ))
    .passes();
    checked(built_with("--deny-config-keys=kube-proxy-replacement")).refuses(CILIUM_IS_OFF);
    checked(with(
        cilium_that_mounts("cilium-config", "false"),
        everywhere(),
    ))
    .refuses(CILIUM_IS_OFF);

    let picks_none = cilium_node_config("none", "true", Value::Null);
    checked(with(Cilium::off().objects(), [picks_none])).refuses("(on node1, node2, node3)");
    let node2 = json!({"matchLabels": {"kubernetes.io/hostname": "node2"}});
    let both = with(
        everywhere().into(),
        [cilium_node_config("b", "false", node2)],
    );
    checked(with(cilium(json!({})), both)).refuses("kube-proxy (on node2)");
}

#[test]
fn calico_is_turned_on_by_its_strongest_source() {
    let (on, off) = (json!({"bpfEnabled": true}), json!({"bpfEnabled": false}));
    let bare = || calico_with(json!({}), json!({}));
    let picking = |name, spec: &Value, selector| {
        felix(
            name,
            merged(spec.clone(), json!({"nodeSelector": selector})),
        )
    };
    let on_node2 = "kubernetes.io/hostname == 'node2'";
    checked(calico(json!({}))).passes();
    checked(bare()).refuses("bpfEnabled");
    checked(with(calico(json!({})), [felix("node.node3", off.clone())])).refuses("(on node3)");
    checked(with(calico(json!({})), [picking("old", &off, on_node2)])).refuses("(on node2)");
    let oldest_wins = [
        picking("a", &on, "has(kubernetes.io/os)"),
        picking("b", &off, on_node2),
    ];
    checked(with(bare(), oldest_wins)).passes();

    let env = json!({"env": variables(&[("FELIX_BPFENABLED", "true")])});
    checked(with(
        calico_with(env, json!({})),
        [felix("default", off.clone())],
    ))
    .passes();
    let by_operator = installation(json!({"linuxDataplane": "BPF"}));
    checked(with(bare(), [by_operator, felix("default", json!({}))])).passes();

    let v3 = [merged(
        felix("default", on),
        json!({"apiVersion": "projectcalico.org/v3"}),
    )];
    checked(with(bare(), v3.clone())).passes();
    checked(with(calico(off), v3)).refuses("Calico is not set");
}

#[test]
fn antrea_needs_proxy_all() {
    checked(antrea(json!({}))).passes();
    checked(antrea(json!({"antreaProxy": {"proxyAll": false}}))).refuses("proxyAll");
}

#[test]
fn what_cannot_be_read_is_not_taken_for_off() {
    let secret =
        json!({"name": "CILIUM_KUBE_PROXY_REPLACEMENT", "valueFrom": {"secretKeyRef": {}}});
    let agent = json!({"env": [secret]});
    let on_etcd = json!({"env": variables(&[("ETCD_ENDPOINTS", "https://etcd")])});
    for (objects, why) in [
        (
            Cilium {
                agent,
                ..Cilium::with(json!({}))
            }
            .objects(),
            "is not in a ConfigMap",
        ),
        (
            cilium(json!({})).split_off(1),
            "kube-system/cilium-config does not exist",
        ),
        (
            cilium(json!({"node-port-range": "30000-32767"})),
            "is not two ports",
        ),
        (calico_with(on_etcd, json!({})), "is in etcd"),
        (antrea_with_file("antreaProxy: ["), "not valid YAML"),
    ] {
        checked(objects)
            .refuses("cannot read")
            .refuses(why)
            .omits("is not set to");
    }
}

#[test]
fn cilium_must_not_wait_for_kube_proxy() {
    let mut objects = cilium(json!({}));
    objects[1]["spec"]["template"]["spec"]["initContainers"][1]["name"] =
        "wait-for-kube-proxy".into();
    checked(objects).refuses("waitForKubeProxy");
}

#[test]
fn an_agent_older_than_its_settings_is_refused_or_restarted() {
    for (mut objects, product) in [
        (cilium(json!({})), "Cilium"),
        (antrea(json!({})), "Antrea"),
        (calico(json!({})), "Calico"),
    ] {
        objects[0]["metadata"]["creationTimestamp"] = LATER.into();
        let cluster = cluster(objects);
        let first = &nodes(&cluster)[..1];
        found(|it| check(&cluster, first, it)).refuses("older than its configuration (on node1)");
        assert_eq!(stale_pods(&cluster, first)[0].node, "node1");
        found(|it| check_with_restarts(&cluster, first, it)).passes();
        // Felix leaves the TCP connections that it does not know to conntrack.
        let breaks = traits(&cluster, first)["node1"].restart_breaks_connections;
        assert_eq!(breaks, product != "Calico");
    }
}

#[test]
fn a_replacement_that_a_new_node_would_lack_is_refused() {
    let known =
        json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]});
    let said = |selector| {
        let picked = cilium_node_config("picked", "true", selector);
        found(|it| check_for_new_nodes(&cluster(with(Cilium::off().objects(), [picked])), it))
    };
    said(known).refuses("turned on node by node");
    said(json!({})).omits("node by node");
}
