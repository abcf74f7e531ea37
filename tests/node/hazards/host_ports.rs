//! Host ports that borrow kube-proxy's masquerade mark.

use super::Verdict::{Passes, Refuses, Warns};
use super::*;
use crate::support::scenario::Scenario;

const BORROWS: &str =
    r#"{"plugins": [{"type": "portmap", "externalSetMarkChain": "KUBE-MARK-MASQ"}]}"#;
const PAIR: &[&str] = &["ip nat KUBE-MARK-MASQ", "ip nat KUBE-POSTROUTING"];

#[track_caller]
fn check(node: &Node, verdict: Verdict, case: &str) {
    let found = &node.run(INFO, json!({}))["hazards"];
    verdict.check(&found["remove"], "host_ports", case);
    assert_eq!(found["ipvs"], nothing());
}

#[test]
fn a_portmap_config_stops_a_change_that_ends_the_chain() {
    on_new_node("legacy", |node| {
        node.sh(IPTABLES_MODE);
        node.write(
            "/etc/cni/net.d/10-pods.conflist",
            r#"{"plugins": [{"type": "portmap"}]}"#,
        );
        node.write("/etc/cni/net.d/10-pods.conflist.bak", BORROWS);
        check(node, Passes, "");
        node.write("/etc/cni/net.d/10-pods.conflist", BORROWS);
        check(
            node,
            Refuses(&["10-pods.conflist", "boot", "externalSetMarkChain"]),
            "",
        );
        assert_says(&hazards(node, "nftables")["refusals"], &["host_ports"]);

        let purge = node.run(NETFILTER, json!({}));
        assert_says(&purge["warnings"], &["10-pods.conflist", "next boot"]);
        assert!(!purge["warnings"].to_string().contains("not masqueraded"));
        check(node, Warns(&["10-pods.conflist"]), "after the purge");
        node.sh("ipt -t nat -F POSTROUTING");
        assert_says(
            &node.run(NETFILTER, json!({}))["warnings"],
            &["not masqueraded"],
        );
        node.sh("load 1.18-iptables-legacy");
        check(node, Warns(&["up to 1.26"]), "an old kubelet");
        for (version, verdict) in [
            ("v1.26.15", Warns(&["up to 1.26"])),
            ("v1.27.0+k3s1", Refuses(&["10-pods.conflist"])),
        ] {
            let found = node.run(INFO, json!({"kubelet_version": version}));
            verdict.check(&found["hazards"]["remove"], "host_ports", version);
        }
    });
}

#[test]
fn a_plugins_own_file_counts_only_in_its_networks_folder() {
    on_new_node("nft", |node| {
        node.sh(IPTABLES_MODE);
        let plugin = r#"{"type": "portmap", "externalSetMarkChain": "KUBE-MARK-MASQ"}"#;
        node.write("/etc/cni/net.d/10-pods.conflist", r#"{"name": "pods"}"#);
        node.write("/etc/cni/net.d/old/ports.conf", plugin);
        check(node, Passes, "");
        node.write("/etc/cni/net.d/pods/ports.conf", plugin);
        check(node, Refuses(&["pods/ports.conf"]), "");
    });
}

#[test]
fn the_folder_is_the_one_that_the_runtime_reads() {
    type Files<'a> = &'a [(&'a str, &'a str)];
    const FOLDER: &str = "/etc/pods[1]";
    let containerd = |plugin| format!("[plugins.{plugin}.cni]\n  conf_dir = '{FOLDER}' # moved\n");
    let (two, three) = (
        containerd("\"io.containerd.grpc.v1.cri\""),
        containerd("'io.containerd.cri.v1.runtime'"),
    );
    let crio = format!("[crio.network]\nnetwork_dir = \"{FOLDER}/\"\n");
    let main = "/etc/containerd/config.toml";
    #[rustfmt::skip]
    let cases: [(&str, &[&str], Files); 8] = [
        ("containerd", &[], &[(main, &two)]),
        ("containerd", &[], &[(main, "imports = ['conf.d/*.toml']"), ("/etc/containerd/conf.d/cni.toml", &three)]),
        ("containerd", &["--config", "/etc/other.toml"], &[("/etc/other.toml", &three)]),
        ("containerd", &["-c", "/etc/other.toml"], &[("/etc/other.toml", &two)]),
        ("crio", &[], &[("/etc/crio/crio.conf", "[crio.network]\nnetwork_dir = '/etc/cni/net.d'"), ("/etc/crio/crio.conf.d/10-cni", &crio)]),
        ("crio", &["--cni-config-dir", FOLDER], &[]),
        ("cri-dockerd", &["--cni-conf-dir=/etc/pods[1]"], &[]),
        ("", &[], &[(main, &two)]),
    ];
    for (runtime, flags, configs) in cases {
        on_new_node("nft", |node| {
            node.sh(IPTABLES_MODE);
            configs
                .iter()
                .for_each(|(path, text)| node.write(path, text));
            let running = (!runtime.is_empty()).then(|| StandIn::with_flags(node, runtime, flags));
            let case = format!("{runtime} {flags:?} {configs:?}");
            if running.is_some() {
                node.write("/etc/cni/net.d/10-unused.conflist", BORROWS);
            }
            check(node, Passes, &case);
            node.write(&format!("{FOLDER}/10-pods.conflist"), BORROWS);
            check(node, Refuses(&["10-pods.conflist"]), &case);
        });
    }
}

#[test]
fn a_runtimes_config_that_cannot_be_read_gets_a_warning() {
    on_new_node("nft", |node| {
        node.sh(IPTABLES_MODE);
        let path = "/etc/containerd/config.toml";
        node.write(path, "version = 2\n");
        check(node, Passes, "");
        node.write(path, "[plugins.cri.cni]\nconf_dir = /etc/pods\n");
        check(node, Warns(&[path, "cannot be read as TOML"]), "");
        assert_says(&node.run(NETFILTER, json!({}))["warnings"], &[path]);
        assert_eq!(node.run(NETFILTER, json!({}))["warnings"], json!([]));
    });
}

#[test]
fn a_runtimes_chains_count_unless_it_masquerades_by_itself() {
    on_new_node("nft", |node| {
        node.sh(IPTABLES_MODE);
        let jump_from =
            |chain| format!("ipt -t nat -N {chain}; ipt -t nat -A {chain} -j KUBE-MARK-MASQ");
        for (script, verdict) in [
            (jump_from("CNI-DN-1"), Passes),
            (
                "ipt -t nat -N KUBE-HOSTPORTS".into(),
                Refuses(&["KUBE-HOSTPORTS"]),
            ),
            ("ipt -t nat -N CRIO-HOSTPORTS-MASQ".into(), Passes),
            (jump_from("SITE"), Refuses(&["nat SITE"])),
            (
                jump_from("KUBE-HP-4ZQ7T2LMXW6KRB3D"),
                Refuses(&["KUBE-HOSTPORTS"]),
            ),
        ] {
            node.sh(&script);
            check(node, verdict, &script);
        }
    });
}

#[test]
fn a_purge_keeps_the_mark_for_a_runtime_with_no_such_pod_now() {
    Scenario {
        ours: IPTABLES_MODE,
        others: &["ipt -t nat -N KUBE-HOSTPORTS"],
        chains_stay: PAIR,
        mentions: &["KUBE-HOSTPORTS", "next boot"],
        ..Scenario::default()
    }
    .check_on_both_backends();
}
