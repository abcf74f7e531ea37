//! Nodes with so many nft chains that a purge follows their jumps in place of listing them.

use serde_json::{Value, json};
use unproxy::kernel::nftables::Ruleset;
use unproxy::kernel::{Busy, nat, own_table};
use unproxy::model::Family;

use crate::detach::{PATHS, assert_no_path_answers, attached, attempt, purged};
use crate::support::network::{Network, broken};
use crate::support::traced::{Call, Traced};
use crate::support::*;

const GET_CHAIN: u16 = 10 << 8 | 4;
const GET_RULE: u16 = 10 << 8 | 7;
/// The chain of the Service `default/kubernetes`.
const SERVICE: &str = "KUBE-SVC-NPX46M4PTMTKRN6Y";

/// Makes the family large, in a table that the purges pass over.
fn add_ballast(node: &Node) {
    let chains = (0..30_000).map(|it| format!("add chain ip ballast c{it}\n"));
    let script = format!("add table ip ballast\n{}", chains.collect::<String>());
    node.write("/run/ballast", script);
    node.sh("nft -f /run/ballast");
}

/// Whether it asks for one chain by name, which a listing never does.
fn walks(node: &Node) -> bool {
    let mut run = Traced::start(node, NETFILTER, &in_check_mode(&json!({})));
    let mut asked = 0;
    let walks = run.run_until(|call| {
        asked += usize::from(call.message == Some(GET_CHAIN));
        asked > 20
    });
    if walks {
        run.kill();
    }
    walks
}

/// What check mode and the run say, and what is left.
fn outcome(others: &str, is_large: bool) -> ([Value; 3], String) {
    on_new_node("nft", |node| {
        node.sh(&format!("{IPTABLES_MODE}\n{KUBELET}\n{FIREWALL}\n{others}"));
        if is_large {
            add_ballast(node);
        }
        assert_eq!(walks(node), is_large);
        let args = json!({"_ansible_diff": true});
        let info = node.run(INFO, json!({}));
        let results = [
            json!([info["found"], info["kept"], info["hazards"]]),
            node.run(NETFILTER, in_check_mode(&args)),
            node.run(NETFILTER, args),
        ];
        node.sh("nft add table ip ballast; nft delete table ip ballast");
        (results, node.sh("nft --handle list ruleset"))
    })
}

#[test]
fn a_walk_gives_what_a_listing_gives() {
    let stale = "KUBE-SEP-AAAAAAAAAAAAAAAA";
    for (others, kept) in [
        (format!("ipt -t nat -A DOCKER -j {SERVICE}"), "DOCKER"),
        // Nothing jumps to these, so only the table's count gives them away.
        (
            format!(
                "ipt -t nat -N SITE; ipt -t nat -A SITE -j {SERVICE}; ipt -N KUBE-LATER
                ipt -t nat -N {stale}; ipt -t nat -A {stale} -j KUBE-MARK-MASQ
                ipt -t nat -N $'B\\xfcro'; ipt -t nat -A DOCKER -j $'B\\xfcro'
                ipt -t nat -A $'B\\xfcro' -j KUBE-NODEPORTS"
            ),
            "SITE",
        ),
        // A map counts as an object too, and hides a jump.
        (
            format!(
                "nft 'add chain ip nat site; add rule ip nat site jump {SERVICE}
                add rule ip nat DOCKER udp dport vmap {{ 9 : jump site }}'"
            ),
            "site",
        ),
    ] {
        let [large, small] = [true, false].map(|is_large| outcome(&others, is_large));
        assert_says(&large.0[2]["kept"], &[kept, SERVICE]);
        assert!(!large.1.contains(stale) && !large.1.contains("KUBE-SERVICES"));
        assert_eq!(large, small, "{others}");
    }
}

#[test]
fn stale_chains_go_in_a_second_transaction_with_the_same_result() {
    const STALE: &str =
        "s=KUBE-SEP-AAAAAAAAAAAAAAAA; ipt -t nat -N $s; ipt -t nat -A $s -j KUBE-MARK-MASQ";
    for others in [
        "",
        "ipt -t nat -N SITE; ipt -t nat -A SITE -j KUBE-MARK-MASQ; ipt -N KUBE-LATER",
    ] {
        let [mut large, mut small] =
            [true, false].map(|it| outcome(&format!("{STALE}; {others}"), it));
        assert_says(
            &large.0[2]["diff"].take(),
            &["chains KUBE-SEP-* (1 of them)"],
        );
        small.0[2]["diff"].take();
        for (results, _) in [&mut large, &mut small] {
            let warnings = results[2]["warnings"].as_array_mut().unwrap();
            warnings.sort_by_key(Value::to_string);
        }
        assert_eq!(large, small, "{others}");
    }
}

#[test]
fn a_kill_between_the_two_transactions_leaves_what_the_next_run_finds() {
    on_new_node("nft", |node| {
        node.sh(&format!(
            "{IPTABLES_MODE}; ipt -t nat -N KUBE-SEP-AAAAAAAAAAAAAAAA"
        ));
        add_ballast(node);
        let mut run = Traced::start(node, NETFILTER, &json!({}));
        assert!(run.run_until(|call| call.is_rename()));
        for _before_and_after in 0..2 {
            assert!(run.run_until(|call| call.message == Some(Call::NFT_BATCH)));
        }
        run.kill();
        let result = node.run(NETFILTER, json!({}));
        assert_eq!(
            result["removed"],
            json!({"chains": 3, "counters": 2, "hooks": 1})
        );
    });
}

#[test]
fn a_chain_that_is_made_during_the_walk_keeps_what_it_jumps_to() {
    for args in [in_check_mode(&json!({})), json!({})] {
        on_new_node("nft", |node| {
            node.sh(IPTABLES_MODE);
            add_ballast(node);
            let mut run = Traced::start(node, NETFILTER, &args);
            assert!(run.run_until(|call: Call| call.message == Some(GET_RULE)));
            node.sh(&format!(
                "nft 'add chain ip nat late; add rule ip nat late jump {SERVICE}'"
            ));
            assert_says(&run.finish()["kept"], &[SERVICE, "late"]);
            node.sh(&format!("ipt -t nat -S {SERVICE} | grep KUBE-SEP-"));
        });
    }
}

#[test]
fn a_large_node_is_detached_as_a_small_one_is() {
    let detached = |is_large| {
        on_new_node("nft", |node| {
            let network = Network::around(node);
            node.sh(IPTABLES_MODE);
            node.sh("ipt -t nat -N KUBE-SEP-AAAAAAAAAAAAAAAA");
            if is_large {
                add_ballast(node);
            }
            let mut returns = String::new();
            let outcome = attempt(json!({}), || {
                assert_no_path_answers();
                returns = node.sh("iptables-nft-save | grep 'unproxy: detached'");
                Ok(false)
            });
            assert!(attached(outcome));
            assert_eq!(broken(&network.open(&PATHS)), [""; 0]);
            returns
        })
    };
    let [large, small] = [true, false].map(detached);
    assert_eq!(large, small);
}

#[test]
fn what_was_read_before_the_detach_serves_the_purge_unless_another_program_commits() {
    let late = format!("ipt -t nat -N LATE; ipt -t nat -A LATE -j {SERVICE}");
    for meanwhile in ["true", &late] {
        let [large, small] = [true, false].map(|is_large| {
            on_new_node("nft", |node| {
                node.sh(IPTABLES_MODE);
                node.sh("ipt -t nat -N KUBE-SEP-AAAAAAAAAAAAAAAA");
                if is_large {
                    add_ballast(node);
                }
                let outcome = purged(attempt(json!({}), || {
                    node.sh(meanwhile);
                    Ok(true)
                }));
                let left = node.sh("iptables-nft-save | grep -v '^#'");
                (outcome.removed, left)
            })
        });
        assert_eq!(large.1.contains(SERVICE), meanwhile == late);
        assert!(!large.1.contains("KUBE-SERVICES") && !large.1.contains("KUBE-SEP-AAAA"));
        assert_eq!(large, small, "{meanwhile}");
    }
}

#[test]
fn a_ruleset_overlooks_our_own_writes_and_no_others() {
    on_new_node("nft", |node| {
        let table = own_table::Table {
            family: Family::Ip,
            name: "ours".into(),
            sets: Vec::new(),
            chains: Vec::new(),
        };
        own_table::write(&table).unwrap();
        let mut ruleset = Ruleset::open().unwrap().unwrap();
        let mut write_and_look = || {
            own_table::write(&table).unwrap();
            own_table::insert_returns(&[], "commits nothing").unwrap();
            ruleset.overlook_own_writes();
            ruleset.ensure_unchanged()
        };
        write_and_look().unwrap();
        node.sh("nft add table ip theirs");
        assert!(write_and_look().unwrap_err().is::<Busy>());
    });
}

#[test]
fn other_programs_nat_rules_are_found_without_a_listing() {
    on_new_node("nft", |node| {
        node.sh("ipt -t nat -N SITE; ipt -t nat -N INNER; ipt -t nat -A SITE -j INNER
            ipt -t nat -A OUTPUT -j SITE; ipt -t nat -A INNER -j DNAT --to 192.0.2.1
            for table in 'ip late' 'inet both' 'ip asleep'; do nft -f - <<< \"table $table {
                chain endpoint { ip daddr 10.96.0.1 dnat ip to 192.0.2.2; }
                chain in { type nat hook prerouting priority -90; udp dport vmap { 9 : goto endpoint }; }
            }\"; done
            nft 'add table ip asleep { flags dormant; }'");
        let found = || {
            let all = nat::translations(nat::EVERYWHERE).unwrap().into_iter();
            let own = all.filter(|it| it.family == Family::Ip);
            Vec::from_iter(own.map(|it| format!("{} {} {}", it.table, it.chain, it.priority)))
        };
        let expected = ["both endpoint -90", "late endpoint -90", "nat INNER -100"];
        assert_eq!(found(), expected);
        add_ballast(node);
        assert_eq!(found(), expected);
    });
}

#[test]
fn a_preview_counts_the_stale_chains_of_a_very_large_table_and_lists_a_small_one() {
    let endpoints = (0..30_000).map(|number| {
        let name = format!("KUBE-SEP-{number:016o}")
            .replace('0', "A")
            .replace('1', "B");
        format!("add chain ip nat {name}; add rule ip nat {SERVICE} jump {name}\n")
    });
    let endpoints: String = endpoints.collect();
    on_new_node("nft", |node| {
        node.sh(IPTABLES_MODE);
        node.write("/run/endpoints", &endpoints);
        node.sh("nft -f /run/endpoints
            nft 'add chain ip nat KUBE-SEP-ZZZZZZZZZZZZZZZZ; add chain ip filter KUBE-LATER'");
        let foreseen = node.run(NETFILTER, in_check_mode(&json!({"_ansible_diff": true})));
        assert_says(&foreseen["diff"], &["nothing jumps to (1, not read)"]);
        assert_says(&foreseen["kept"], &["KUBE-LATER"]);
        let chains = |counts: &Value| counts["chains"].as_u64().unwrap();
        let found = chains(&node.run(INFO, json!({}))["found"]);
        assert_eq!(found, chains(&foreseen["removed"]));
        assert_eq!(
            chains(&node.run(NETFILTER, json!({}))["removed"]),
            found + 1
        );
    });
}
