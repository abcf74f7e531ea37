//! Refusing while kube-proxy or kubelet runs, against stand-ins for them.

use std::time::Duration;

use serde_json::json;

use crate::support::stand_in::{Answers, StandIn};
use crate::support::*;

fn at_once(args: serde_json::Value) -> serde_json::Value {
    with(&args, json!({"wait_timeout": 0}))
}

#[test]
fn the_refusal_and_the_info_both_say_what_starts_it() {
    for (cgroup, started_by, words) in [
        (
            "/kubepods/besteffort/pod0b1e7c52-3a4d-4f6e-9a10-5c2d8e7f6a31/c",
            "daemonset",
            ["a DaemonSet's pod", "kube_proxy_remove"],
        ),
        (
            "/kubepods/burstable/pod5d41402abc4b2a76b9719d911017c592/c",
            "static_pod",
            ["a static pod", "manifest"],
        ),
        (
            "/system.slice/kube-proxy.service",
            "unit",
            ["unit kube-proxy.service", "disable"],
        ),
        ("/", "process", ["a plain process", "Stop it"]),
    ] {
        on_new_node("nft", |node| {
            node.sh(IPTABLES_MODE);
            let (before, proxy) = (node.snapshot(), StandIn::named(node, "kube-proxy"));
            proxy.pretend_cgroup(node, cgroup);
            node.fails(NETFILTER, at_once(json!({})), &words);
            // Neither waits.
            let patient = json!({"wait_timeout": 120});
            let preview = node.run(NETFILTER, in_check_mode(&patient));
            assert_says(
                &preview["msg"],
                &["Would remove", "A real run would be refused"],
            );
            assert_says(
                &preview["warnings"],
                &[words[0], "force", "fail on this node"],
            );
            assert_eq!(node.run(IPVS, patient)["msg"], "Nothing to remove.");
            let found = &node.run(INFO, json!({}))["processes"][0];
            assert_eq!(
                (&found["started_by"], &found["pid"]),
                (&json!(started_by), &json!(proxy.child.id()))
            );
            assert_eq!(node.snapshot(), before);
            assert_eq!(node.run(NETFILTER, json!({"force": true}))["changed"], true);
        });
    }
}

#[test]
fn k3s_counts_only_while_its_kube_proxy_is_on() {
    on_new_node("nft", |node| {
        let _without = StandIn::named(node, "k3s-agent");
        node.run(NETFILTER, at_once(json!({})));
        let _with = StandIn::serving(node, "k3s-server", "iptables");
        node.fails(
            NETFILTER,
            at_once(json!({})),
            &["embedded in k3s-server", "disable-kube-proxy"],
        );
        assert_eq!(
            node.run(INFO, json!({}))["processes"][0]["started_by"],
            "embedded"
        );
    });
}

#[test]
fn a_container_without_the_hosts_processes_still_notices_it() {
    on_new_node("nft", |node| {
        let _proxy = StandIn::serving(node, "kube-proxy", "iptables");
        let mut container = node.command("unshare");
        container
            .args(["--pid", "--fork", "--mount-proc"])
            .arg(binary(NETFILTER))
            .arg("wait_timeout=0");
        assert_says(
            &result_of(&container.output().unwrap())["msg"],
            &["cannot be seen from here"],
        );
    });
}

#[test]
fn one_in_another_namespace_does_not_count() {
    on_new_node("nft", |other| {
        let _proxy = StandIn::named(other, "kube-proxy");
        on_new_node("nft", |node| {
            assert_eq!(node.run(INFO, json!({}))["running"], false)
        });
    });
}

#[test]
fn the_purge_waits_for_it_to_exit_though_nobody_reaps_it() {
    on_new_node("nft", |node| {
        node.sh(IPTABLES_MODE);
        let (before, mut proxy) = (node.snapshot(), StandIn::named(node, "kube-proxy"));
        std::thread::scope(|scope| {
            let purge = scope.spawn(|| node.run(NETFILTER, json!({"wait_timeout": 120})));
            std::thread::sleep(Duration::from_millis(300));
            assert_eq!(node.snapshot(), before);
            proxy.child.kill().unwrap();
            assert_eq!(purge.join().unwrap()["changed"], true);
        });
    });
}

#[test]
fn no_force_is_needed_once_it_has_synced_in_the_kept_mode() {
    let keep = || at_once(json!({"keep_mode": "nftables"}));
    for (mode, synced, refusal) in [
        ("nftables", true, ""),
        ("nftables", false, "has not synced"),
        ("iptables", true, "in iptables mode, not nftables"),
    ] {
        on_new_node("nft", |node| {
            node.sh(IPTABLES_MODE);
            let answers = Answers {
                synced,
                ..Answers::in_mode(mode)
            };
            let _proxy = StandIn::answering(node, "kube-proxy", answers, &[]);
            let result = if refusal.is_empty() {
                node.run(NETFILTER, keep())
            } else {
                node.fails(NETFILTER, keep(), &[refusal])
            };
            assert_eq!(result["changed"], refusal.is_empty());
        });
    }
    on_new_node("nft", |node| {
        let _impostor = StandIn::serving(node, "felix", "nftables");
        let _proxy = StandIn::named(node, "kube-proxy");
        node.fails(NETFILTER, keep(), &["does not tell its mode"]);
    });
}

#[test]
fn one_familys_sync_does_not_count_for_both_in_a_release_that_reports_them_as_one() {
    for (kept, half_of_it) in [
        ("nftables", "nft delete table ip6 kube-proxy"),
        ("iptables", "ip6t -t nat -F; ip6t -F"),
    ] {
        on_new_node("nft", |node| {
            let both_modes = format!("{IPTABLES_MODE}; load 1.34-nftables-nft");
            node.sh(&format!("{both_modes}; {half_of_it}"));
            let answers = Answers {
                minor: 32,
                ..Answers::in_mode(kept)
            };
            let _proxy = StandIn::answering(node, "kube-proxy", answers, &[]);
            let args = at_once(json!({"keep_mode": kept}));
            let refusal = node.fails(NETFILTER, args.clone(), &["no rules", "family ip6"]);
            assert_eq!(refusal["changed"], false);
            node.sh(&both_modes);
            assert_eq!(node.run(NETFILTER, args)["changed"], true);
        });
    }
}

#[test]
fn no_force_is_needed_for_the_backend_that_it_does_not_write() {
    on_new_node("nft", |node| {
        node.sh("load 1.34-iptables-nft; load 1.23-iptables-legacy");
        let _proxy = StandIn::named(node, "kube-proxy");
        node.fails(
            NETFILTER,
            at_once(json!({"backends": "legacy"})),
            &["kube-proxy runs"],
        );
        node.sh("ln -s $(command -v iptables-nft) /run/bin/iptables");
        node.fails(
            NETFILTER,
            at_once(json!({"backends": "nft"})),
            &["kube-proxy runs"],
        );
        assert_eq!(
            node.run(NETFILTER, at_once(json!({"backends": "legacy"})))["changed"],
            true
        );
    });
}

#[test]
fn kubelets_chains_stay_while_it_runs_even_with_force() {
    on_new_node("nft", |node| {
        node.sh(KUBELET);
        let (before, _kubelet) = (node.snapshot(), StandIn::named(node, "kubelet"));
        node.fails(
            NETFILTER,
            at_once(json!({"kubelet": true, "force": true})),
            &["kubelet runs", "kubeadm reset"],
        );
        node.run(NETFILTER, json!({}));
        assert_eq!(node.snapshot(), before);

        node.sh("ipset create KUBE-CLUSTER-IP hash:ip,port");
        let refusal = node.fails(IPVS, at_once(json!({"kubelet": true})), &["kubelet runs"]);
        assert_eq!(refusal["changed"], false);
        assert_eq!(node.run(IPVS, json!({}))["changed"], true);
    });
}

#[test]
fn a_node_that_is_marked_for_deletion_has_a_healthy_kube_proxy() {
    let cases: [(&[_], _); 4] = [
        (&[("/healthz", 503)], true),
        (&[("/livez", 404)], true),
        (&[("/livez", 503), ("/healthz", 503)], false),
        (&[("/livez", 404), ("/healthz", 503)], false),
    ];
    for (failing, synced) in cases {
        on_new_node("nft", |node| {
            let answers = Answers {
                failing,
                ..Answers::in_mode("iptables")
            };
            let _proxy = StandIn::answering(node, "kube-proxy", answers, &[]);
            assert_eq!(
                node.run(INFO, json!({}))["processes"][0]["synced"],
                synced,
                "{failing:?}"
            );
        });
    }
}

#[test]
fn the_info_lists_the_programs_that_it_can_run() {
    on_new_node("nft", |node| {
        let _proxy = StandIn::named(node, "kube-proxy");
        node.sh("cd /run/bin; ln -s $(command -v sleep) nft; ln -s missing ipset; touch conntrack");
        let process = &node.run(INFO, json!({}))["processes"][0];
        assert_eq!(process["programs"], json!({"nft": "/run/bin/nft"}));
        assert_eq!(process["path"], "/run/bin");
    });
}
