//! What the plugin and kube-proxy do to each other in a removal, a switch and a restore.

use super::objects::*;
use super::*;
use crate::cluster::checks::hazards;
use crate::cluster::checks::replacement::{agent_pods, check_restore, check_rollback, traits};
use crate::ownership::Mode::{self, Iptables, Ipvs, Nftables};
use crate::rollout::plugin::Takeover;

fn changed(objects: Vec<Value>, from: Mode, to: Option<Mode>) -> Said {
    let cluster = cluster(with(objects, [proxy_config(from.name())]));
    let wanted = to.map(|it| cluster.proxy_config().unwrap().unwrap().with_mode(it));
    found(|it| hazards::check(&cluster, wanted.as_ref(), it))
}

fn restored(objects: Vec<Value>, mode: Mode) -> Said {
    let cluster = cluster(with(objects, [proxy_config(mode.name()), parked_proxy()]));
    found(|it| check_restore(&cluster, &nodes(&cluster), None, it))
}

fn rolled_back(objects: Vec<Value>) -> Said {
    let cluster = cluster(objects);
    found(|it| check_rollback(&cluster, &nodes(&cluster), it))
}

fn without_ebpf(spec: Value) -> Vec<Value> {
    calico(merged(json!({"bpfEnabled": false}), spec))
}

#[test]
fn calicos_ebpf_never_meets_ipvs_mode() {
    for product in [calico(json!({})), without_ebpf(json!({}))] {
        changed(product.clone(), Ipvs, None).refuses("With eBPF off, run switch_mode");
        changed(product.clone(), Ipvs, Some(Iptables)).passes();
        changed(product, Iptables, None).passes();
    }
    changed(with(without_ebpf(json!({})), cilium(json!({}))), Ipvs, None).passes();
    changed(calico(json!({})), Iptables, Some(Ipvs)).refuses("Felix restarts endlessly");
    restored(calico(json!({})), Ipvs).refuses("Felix restarts endlessly");
    restored(without_ebpf(json!({})), Ipvs).passes();
    let saved_in_ipvs = cluster(with(
        calico(json!({})),
        [proxy_config("ipvs"), parked_proxy()],
    ));
    found(|it| check_restore(&saved_in_ipvs, &nodes(&saved_in_ipvs), Some(Iptables), it)).passes();
    changed(without_ebpf(json!({})), Iptables, Some(Ipvs)).passes();
}

#[test]
fn felix_must_leave_kube_proxys_rules_alone_where_it_may_return() {
    let setting = "bpfKubeProxyIptablesCleanupEnabled";
    for value in [json!(true), Value::Null] {
        let product = calico(json!({setting: value}));
        checked(product.clone()).passes();
        rolled_back(product.clone()).refuses(setting);
        rolled_back(with(product.clone(), [parked_proxy()])).passes();
        restored(product, Iptables).refuses(setting);
        restored(without_ebpf(json!({setting: value})), Iptables).passes();
    }
    rolled_back(calico(json!({}))).passes();
    restored(calico(json!({})), Iptables).passes();
}

#[test]
fn tigeras_operator_must_not_manage_kube_proxy() {
    let managed = |value| {
        with(
            calico(json!({})),
            [installation(json!({"kubeProxyManagement": value}))],
        )
    };
    changed(managed("Enabled"), Iptables, None).refuses("kubeProxyManagement");
    changed(managed("Disabled"), Iptables, None).passes();
}

#[test]
fn ebpf_on_only_some_nodes_is_warned_of() {
    let off = felix("node.node3", json!({"bpfEnabled": false}));
    changed(with(calico(json!({})), [off]), Iptables, None).warns("It is off on node3.");
    changed(calico(json!({})), Iptables, None).omits("only some nodes");
}

fn advised(objects: Vec<Value>, to: Option<Mode>) -> Said {
    let cluster = cluster(objects);
    found(|it| calico::backend::advise(&cluster, to, |_, _| false, it))
}

#[test]
fn felixs_backend_is_told_of_where_no_run_moves_it() {
    for (setting, to, phrase) in [
        ("Auto", Some(Nftables), Some("from iptables to nftables")),
        ("Auto", None, Some("from nftables to iptables")),
        ("Disabled", Some(Nftables), Some("stays on iptables")),
        ("Enabled", Some(Ipvs), Some("stays on nftables")),
        ("Enabled", Some(Nftables), None),
        ("Enabled", None, None),
    ] {
        let said = advised(without_ebpf(json!({"nftablesMode": setting})), to);
        match phrase {
            None => said.passes().omits("nftablesMode"),
            Some(phrase) => said.passes().warns(phrase),
        };
    }
    for (tag, phrase) in [
        ("v3.30.7", "Upgrade Calico"),
        ("v3.31.5", "is Disabled"),
        ("v3.32.0", "is Auto"),
    ] {
        let product = calico_with(json!({"image": format!("calico/node:{tag}")}), json!({}));
        advised(product, Some(Nftables)).warns(phrase);
    }
    advised(calico(json!({"nftablesMode": "Disabled"})), Some(Nftables)).omits("nftablesMode");
}

#[test]
fn another_owners_change_is_spelt_out() {
    let fixed = || without_ebpf(json!({"nftablesMode": "Disabled"}));
    advised(with(fixed(), [installation(json!({}))]), Some(Nftables))
        .warns(r#"kubectl patch installation default --type=merge -p '{"spec":{"calicoNetwork":{"linuxDataplane":"Nftables"}}}'"#);
    let own = felix("default", json!({"nftablesMode": "Disabled"}));
    let helms = annotated(own, "meta.helm.sh/release-name", "calico");
    advised(with(fixed(), [helms]), Some(Nftables)).warns("belongs to Helm");
    let flannel = workload(
        DAEMON_SET,
        "kube-flannel",
        json!({"name": "kube-flannel"}),
        mounting("cfg"),
    );
    changed(vec![flannel.clone()], Ipvs, Some(Nftables))
        .warns("\"EnableNFTables\": true in net-conf.json of ConfigMap kube-system/cfg");
    changed(vec![flannel], Ipvs, Some(Iptables)).omits("Flannel");
}

#[test]
fn kube_router_must_let_a_pod_reach_itself() {
    let of_pods = || service("special", json!({"selector": {"app": "web"}}));
    let router = |flags, service| with(kube_router("latest", flags), [service]);
    changed(router(&[], of_pods()), Iptables, None).refuses("a pod of default/special would");
    changed(router(&[], of_pods()), Iptables, Some(Nftables)).passes();
    changed(router(&["--hairpin-mode"], of_pods()), Iptables, None).passes();
    changed(
        router(&["--run-service-proxy=false"], of_pods()),
        Iptables,
        None,
    )
    .passes();
    let own = annotated(of_pods(), "kube-router.io/service.hairpin", "");
    changed(router(&[], own), Iptables, None).passes();
}

#[test]
fn each_product_takes_port_10256_in_its_own_way() {
    let bound = json!({"kube-proxy-replacement-healthz-bind-address": "0.0.0.0:10256"});
    let moved = json!({"antreaProxy": {"serviceHealthCheckServerBindAddress": "0.0.0.0:10257"}});
    for (objects, takeover) in [
        (cilium(json!({})), Takeover::Never),
        (cilium(bound), Takeover::AfterRestart),
        (calico(json!({})), Takeover::ByItself),
        (
            calico(json!({"bpfKubeProxyHealthzPort": 0})),
            Takeover::Never,
        ),
        (antrea(json!({})), Takeover::ByItself),
        (antrea(moved), Takeover::Never),
        (kube_router("latest", &[]), Takeover::Never),
    ] {
        let cluster = cluster(objects);
        let found = &traits(&cluster, &nodes(&cluster))["node2"];
        assert_eq!(found.healthz, takeover);
        assert_eq!(agent_pods(&cluster, &nodes(&cluster))[1].node, "node2");
    }
}
