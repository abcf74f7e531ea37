//! Other programs in the way, and missing privileges.

use std::fs::File;
use std::io::Read;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::Duration;

use serde_json::{Value, json};

use crate::flows::{FLOW, STALE};
use crate::support::scenario::Scenario;
use crate::support::snapshot::assert_same;
use crate::support::stand_in::StandIn;
use crate::support::traced::{Call, Traced};
use crate::support::*;

fn ordinary<'a>(backend: &'static str) -> Scenario<'a> {
    Scenario {
        backend,
        ours: IPTABLES_MODE,
        others: &[FIREWALL],
        ..Scenario::default()
    }
}

fn stopped_before(node: &Node, message: u16) -> Traced {
    let mut run = Traced::start(node, NETFILTER, &json!({"wait_timeout": 1}));
    assert!(run.run_until(|call| call.message == Some(message)));
    run
}

/// Purges while another agent adds numbered rules to the same table. None of them may be lost.
fn check_beside_an_agent(node: &Node, pause: Duration) {
    let (done, add) = (AtomicBool::new(false), |n| {
        drop(node.sh(&format!("ipt -t nat -A AGENT -m comment --comment {n}")))
    });
    node.sh("ipt -t nat -N AGENT");
    let added = scope(|scope| {
        let agent = scope.spawn(|| {
            let rounds = (0..3000).take_while(|_| !done.load(Ordering::Relaxed));
            rounds.map(add).inspect(|()| sleep(pause)).count()
        });
        sleep(pause.max(Duration::from_millis(100)));
        let purge = node
            .module(NETFILTER, &json!({"wait_timeout": 120}))
            .output()
            .unwrap();
        done.store(true, Ordering::Relaxed);
        assert!(purge.status.success(), "{purge:?}");
        agent.join().unwrap()
    });
    let left = node.sh("ipt -t nat -S");
    assert!(added > 0 && !left.contains("KUBE-"));
    assert_eq!(left.matches("-A AGENT").count(), added);
}

#[test]
fn an_agent_that_never_pauses_loses_nothing() {
    for backend in BACKENDS {
        on_new_node(backend, |node| {
            node.sh(IPTABLES_MODE);
            check_beside_an_agent(node, Duration::ZERO);
        });
    }
}

#[test]
fn ten_thousand_services_go_beside_a_commit_every_second() {
    on_new_node("nft", |node| {
        node.load_services(10_000);
        check_beside_an_agent(node, Duration::from_secs(1));
    });
}

#[test]
fn a_jump_added_just_before_the_commit_keeps_its_chain() {
    on_new_node("nft", |node| {
        node.sh(IPTABLES_MODE);
        let run = stopped_before(node, Call::NFT_BATCH);
        node.sh("ipt -t nat -A PREROUTING -j KUBE-MARK-MASQ");
        let result = run.finish();
        assert_says(&result["kept"], &["KUBE-MARK-MASQ"]);
        assert_says(
            &node.sh("ipt -t nat -S").into(),
            &["-A KUBE-MARK-MASQ", "-j KUBE-POSTROUTING"],
        );
    });
}

#[test]
fn a_ruleset_that_never_holds_still_is_a_clear_failure() {
    on_new_node("nft", |node| {
        node.sh(IPTABLES_MODE);
        let mut run = stopped_before(node, Call::NFT_BATCH);
        let mut is_result = false;
        while !is_result {
            node.sh("ipt -A INPUT");
            assert!(run.run_until(|call| {
                is_result = call.is_output;
                is_result || call.message == Some(Call::NFT_BATCH)
            }));
        }
        let result = run.finish();
        assert_says(
            &result["msg"],
            &[
                "kept changing the nftables ruleset",
                "wait_timeout",
                "Nothing was changed",
            ],
        );
        assert_eq!(node.run(NETFILTER, json!({}))["changed"], true);
    });
}

#[test]
fn two_purges_at_once_remove_each_object_once() {
    for backend in BACKENDS {
        on_new_node(backend, |node| {
            let (_, expected) = ordinary(backend).set_up(node);
            let chains = node.run(INFO, json!({}))["found"]["chains"]
                .as_u64()
                .unwrap();
            let results = scope(|scope| {
                [(); 2]
                    .map(|()| scope.spawn(|| node.run(NETFILTER, json!({}))))
                    .map(|it| it.join().unwrap())
            });
            let removed = |kind| {
                results
                    .iter()
                    .filter_map(|it: &Value| it["removed"][kind].as_u64())
                    .sum::<u64>()
            };
            assert_eq!((removed("chains"), removed("counters")), (chains, 2));
            assert_same(&node.snapshot(), &expected);
        });
    }
}

#[test]
fn objects_that_vanish_meanwhile_are_not_counted() {
    for (message, vanish, kind) in [
        (Call::NFT_BATCH, "nft flush ruleset", "chains"),
        (Call::FLOW_DELETE, "conntrack -F 2>/dev/null", "flows"),
        (
            Call::IPSET_DESTROY,
            "for i in {1..50}; do ipset destroy && break; sleep 0.1; done",
            "ipsets",
        ),
    ] {
        on_new_node("nft", |node| {
            node.sh(&format!("{IPVS_MODE_RULES}{FLOW}{STALE}"));
            let run = stopped_before(node, message);
            node.sh(vanish);
            let result = run.finish();
            assert_eq!(
                (&result["failed"], &result["removed"][kind]),
                (&Value::Null, &Value::Null),
                "{result}"
            );
            assert_eq!(node.run(INFO, json!({}))["clean"], true);
        });
    }
}

#[test]
fn a_newer_flow_with_the_same_tuple_stays() {
    on_new_node("nft", |node| {
        node.sh(&format!("{IPTABLES_MODE}\n{FLOW} flow udp 10.233.0.3 53"));
        let run = stopped_before(node, Call::FLOW_DELETE);
        // The id derives from the flow's address in memory, so others must take the old one's place.
        node.sh(&format!("{FLOW} conntrack -F 2>/dev/null; for i in {{1..20}}; do sport=100; flow udp 203.0.113.$i 9; done; sport=0; flow udp 10.233.0.3 53"));
        assert_eq!(run.finish()["removed"]["flows"], Value::Null);
        assert!(
            node.sh("conntrack -L 2>/dev/null")
                .contains("dst=10.233.0.3 ")
        );
    });
}

#[test]
fn a_kube_proxy_that_comes_back_is_a_failure_that_tells_what_changed() {
    on_new_node("nft", |node| {
        let (_, expected) = ordinary("nft").set_up(node);
        let run = stopped_before(node, Call::NFT_BATCH);
        let proxy = StandIn::named(node, "kube-proxy");
        let result = run.finish();
        assert_says(&result["msg"], &["came back", "Removed before that: "]);
        assert_eq!([&result["failed"], &result["changed"]], [true; 2]);
        drop(proxy);
        node.run(NETFILTER, json!({}));
        assert_same(&node.snapshot(), &expected);
    });
}

#[test]
fn the_xtables_lock_is_waited_for_within_a_bound() {
    on_new_node("legacy", |node| {
        let (before, expected) = ordinary("legacy").set_up(node);
        let lock = File::open("/run/xtables.lock").unwrap();
        lock.lock().unwrap();
        node.fails(
            NETFILTER,
            json!({"wait_timeout": 1}),
            &["holds the xtables lock", "Nothing was changed"],
        );
        assert_eq!(
            node.run(NETFILTER, in_check_mode(&json!({"wait_timeout": 0})))["changed"],
            true
        );
        scope(|scope| {
            let purge = scope.spawn(|| node.run(NETFILTER, json!({"wait_timeout": 120})));
            sleep(Duration::from_millis(300));
            assert_same(&node.snapshot(), &before);
            lock.unlock().unwrap();
            assert_eq!(purge.join().unwrap()["changed"], true);
        });
        assert_same(&node.snapshot(), &expected);
        lock.lock().unwrap();
        assert_eq!(
            node.run(NETFILTER, json!({"wait_timeout": 0}))["changed"],
            false,
            "no work needs no lock"
        );
    });
}

#[test]
fn a_set_that_is_released_late_is_waited_for_within_a_bound() {
    on_new_node("nft", |node| {
        node.sh(&format!("{IPVS_MODE_RULES} ipset create KUBE-IPVS-IPS hash:ip; ipset add KUBE-IPVS-IPS 10.1.0.0/17"));
        // A listing that nobody reads holds its set.
        let mut listing = node
            .command("ipset")
            .args(["save", "KUBE-IPVS-IPS"])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        listing
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut [0])
            .unwrap();
        node.fails(
            NETFILTER,
            json!({"wait_timeout": 1}),
            &["ipset KUBE-IPVS-IPS", "still in use", "Removed before that"],
        );
        assert_eq!(node.sh("ipset -n list"), "KUBE-IPVS-IPS\n");
        scope(|scope| {
            let purge = scope.spawn(|| node.run(NETFILTER, json!({"wait_timeout": 120})));
            sleep(Duration::from_millis(300));
            listing.kill().unwrap();
            listing.wait().unwrap();
            assert_eq!(purge.join().unwrap()["removed"], json!({"ipsets": 1}));
        });
    });
}

/// kube-router saves and restores the whole filter table at each of its syncs.
#[test]
fn rules_that_come_back_before_their_sets_have_gone_are_removed_again() {
    on_new_node("nft", |node| {
        node.sh(&format!("{IPVS_MODE_RULES}\niptables-nft-save >/run/saved"));
        let run = stopped_before(node, Call::IPSET_DESTROY);
        node.sh("grep -q match-set /run/saved; iptables-nft-restore </run/saved");
        let result = run.finish();
        assert_eq!(result["failed"], Value::Null, "{result}");
        assert_eq!(
            node.sh("ipset -n list; iptables-nft-save | grep KUBE || true"),
            ""
        );
    });
}

#[test]
fn a_table_that_a_running_program_owns_stays() {
    on_new_node("nft", |node| {
        let mut owner = node
            .command("nft")
            .arg("-i")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        std::io::Write::write_all(
            owner.stdin.as_mut().unwrap(),
            b"add table ip kube-proxy { flags owner; }\n",
        )
        .unwrap();
        node.sh("for i in {1..300}; do nft list table ip kube-proxy 2>/dev/null && break; sleep 0.1; done");
        assert_says(
            &node.run(NETFILTER, json!({}))["kept"],
            &["table ip kube-proxy", "owner"],
        );
        drop(owner.stdin.take());
        owner.wait().unwrap();
    });
}

#[test]
fn without_privileges_each_module_fails_and_says_to_use_become() {
    on_new_node("legacy", |node| {
        let (before, _) = ordinary("legacy").set_up(node);
        for module in [NETFILTER, IPVS, INFO] {
            std::fs::copy(binary(module), format!("/run/{module}")).unwrap();
            for dropped in [
                &["--reuid=65534", "--regid=65534", "--clear-groups"][..],
                &["--bounding-set=-net_admin"],
            ] {
                let done = node
                    .command("setpriv")
                    .args(dropped)
                    .args([&format!("/run/{module}"), "keep_mode=none"])
                    .output()
                    .unwrap();
                assert_says(&result_of(&done)["msg"], &["become"]);
            }
        }
        assert_same(&node.snapshot(), &before);
    });
}
