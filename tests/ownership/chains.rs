//! Chains, hooks and counters.

use unproxy::model::{Family, Node, Table};
use unproxy::ownership::{Mode, Policy};

use crate::capture::*;

/// Captures in which all is kube-proxy's.
const ONLY_KUBE_PROXY: [&str; 3] = ["1.23-iptables-legacy", "1.23-ipvs-legacy", "1.34-ipvs-nft"];
const LOCALNET_GUARD: [&str; 3] = [
    "filter INPUT -j KUBE-FIREWALL",
    "filter KUBE-FIREWALL",
    "filter OUTPUT -j KUBE-FIREWALL",
];
const MARK_CHAINS: [&str; 3] = [
    "nat KUBE-MARK-MASQ",
    "nat KUBE-POSTROUTING",
    "nat POSTROUTING -j KUBE-POSTROUTING",
];

fn left_by_default(node: &Node) -> Vec<String> {
    left(node, &purge(node, &Policy::default()), Family::Ip)
}

fn with_rules(capture: &str, text: &str) -> Node {
    let mut node = node(capture);
    add_rules(&mut node, text);
    node
}

#[test]
fn all_that_kube_proxy_wrote_goes() {
    for capture in ONLY_KUBE_PROXY {
        let node = node(capture);
        let plan = purge(&node, &Policy::default());
        for family in Family::BOTH {
            assert!(node.tables.iter().any(|it| it.family == family));
            assert_eq!(left(&node, &plan, family), [""; 0], "{capture}");
        }
        assert_eq!(plan.sets.len(), node.sets.len(), "{capture}");
        assert_eq!(plan.notes.kept, [], "{capture}");
    }
}

#[test]
fn the_guard_of_localnet_goes_only_with_kubelets_chains() {
    let after_a_reset = Policy {
        kubelet: true,
        ..Policy::default()
    };
    for capture in ["1.34-iptables-legacy", "1.34-iptables-nft"] {
        let mut node = node(capture);
        node.routes_localnet = true;
        let plan = purge(&node, &Policy::default());
        assert_eq!(left(&node, &plan, Family::Ip), LOCALNET_GUARD);
        assert_eq!((plan.counters.len(), plan.close_localnet), (2, false));

        let plan = purge(&node, &after_a_reset);
        assert_eq!(left(&node, &plan, Family::Ip), [""; 0]);
        assert!(plan.close_localnet);
    }
}

#[test]
fn an_old_kubelet_keeps_its_three_chains() {
    let mut expected = vec!["nat KUBE-MARK-DROP"];
    expected.extend(MARK_CHAINS);
    assert_eq!(left_by_default(&node("1.18-iptables-legacy")), expected);
}

#[test]
fn a_foreign_jump_to_the_mark_keeps_its_pair_in_that_family_alone() {
    let rules = "*nat\n:MINE - [0:0]\n-A MINE -g KUBE-MARK-MASQ";
    for capture in ONLY_KUBE_PROXY {
        let node = with_rules(capture, rules);
        let plan = purge(&node, &Policy::default());
        let mut expected = MARK_CHAINS.to_vec();
        expected.insert(2, "nat MINE");
        assert_eq!(left(&node, &plan, Family::Ip), expected, "{capture}");
        assert_eq!(left(&node, &plan, Family::Ip6), [""; 0], "{capture}");
        assert!(reason(&plan, "KUBE-MARK-MASQ").contains("rule in MINE"));
        // IPVS mode's hairpin rule is taken out of the chain that stays, so its set goes.
        assert_eq!(plan.sets.len(), node.sets.len(), "{capture}");
    }
}

#[test]
fn a_cni_config_that_names_the_mark_keeps_it_with_a_warning() {
    let mut node = node("1.23-iptables-legacy");
    node.mark_users.push("10-portmap.conflist".into());
    let plan = purge(&node, &Policy::default());
    assert_eq!(left(&node, &plan, Family::Ip), MARK_CHAINS);
    assert!(reason(&plan, "KUBE-MARK-MASQ").contains("10-portmap.conflist"));
    assert!(plan.notes.warnings.concat().contains("the next boot"));
}

#[test]
fn all_that_a_foreign_rule_reaches_stays_and_is_unhooked() {
    let rules = "*nat\n:MINE - [0:0]\n-A MINE -j KUBE-SERVICES";
    let node = with_rules("1.34-iptables-nft", rules);
    let left = left_by_default(&node);
    let is_nat = |table: &&Table| table.name == "nat" && table.family == Family::Ip;
    let chains = &node.tables.iter().find(is_nat).unwrap().chains;
    for chain in chains.iter().filter(|it| !it.is_base) {
        let stays = left.contains(&format!("nat {}", chain.name));
        assert_eq!(stays, chain.name != "KUBE-PROXY-CANARY", "{}", chain.name);
    }
    assert!(!left.concat().contains("-j KUBE-SERVICES"));
}

#[test]
fn a_name_that_only_looks_like_kube_proxys_stays() {
    let names = [
        "filter KUBE-MARK-MASQ",
        "filter KUBE-ROUTER-INPUT",
        "nat KUBE-FUTURE",
        "nat KUBE-SVC-SHORT",
    ];
    let declare = |name: &str| format!("*{} - [0:0]\n", name.replace(' ', "\n:"));
    let node = with_rules("1.23-iptables-legacy", &names.map(declare).concat());
    let plan = purge(&node, &Policy::default());
    assert_eq!(left(&node, &plan, Family::Ip), names);
    assert!(reason(&plan, "KUBE-FUTURE").contains("no known release"));
    assert!(!format!("{:?}", plan.notes.kept).contains("KUBE-ROUTER"));
}

#[test]
fn a_set_or_a_counter_that_a_foreign_rule_uses_stays() {
    let rule = "*filter\n-A INPUT -m set --match-set KUBE-CLUSTER-IP dst,dst -j ACCEPT";
    let node = with_rules("1.34-ipvs-nft", rule);
    let plan = purge(&node, &Policy::default());
    assert_eq!(plan.sets.len(), node.sets.len() - 1);
    assert!(reason(&plan, "ipset KUBE-CLUSTER-IP").contains("nft ip filter INPUT"));

    let rule = "*filter\n-A INPUT -m nfacct --nfacct-name localhost_nps_accepted_pkts -j ACCEPT";
    let plan = purge(&with_rules("1.34-iptables-nft", rule), &Policy::default());
    assert_eq!(plan.counters, ["ct_state_invalid_dropped_pkts"]);
}

#[test]
fn a_mode_that_is_kept_loses_nothing_and_nftables_mode_needs_nothing() {
    for (capture, mode) in [
        ("1.18-iptables-legacy", Mode::Iptables),
        ("1.23-iptables-legacy", Mode::Iptables),
        ("1.34-iptables-nft", Mode::Iptables),
        ("1.23-ipvs-legacy", Mode::Ipvs),
        ("1.34-ipvs-nft", Mode::Ipvs),
    ] {
        let node = node(capture);
        let plan = purge(&node, &keeping(mode));
        assert!(plan.is_empty(), "{capture}: {plan:?}");
        let plan = purge(&node, &keeping(Mode::Nftables));
        assert_eq!(left(&node, &plan, Family::Ip), left_by_default(&node));
    }
}

#[test]
fn nothing_that_stays_refers_to_what_goes() {
    let others = ["1.18-iptables-legacy", "1.34-iptables-nft"];
    for capture in ONLY_KUBE_PROXY.into_iter().chain(others) {
        for mode in Mode::ALL {
            let node = node(capture);
            let plan = purge(&node, &keeping(mode));
            for (table, going) in node.tables.iter().zip(&plan.tables) {
                let goes = |chain| going.chains().any(|it| it == chain);
                let chains = table.chains.iter().enumerate();
                for (position, chain) in chains.filter(|it| !goes(it.0)) {
                    let rules = chain.rules().iter().enumerate();
                    for (_, rule) in rules.filter(|it| !going.removes_rule(position, it.0)) {
                        let target = rule.jump().and_then(|name| table.position(name));
                        let dangles = target.is_some_and(goes)
                            || rule.sets.iter().any(|it| plan.sets.contains(it))
                            || rule.counters.iter().any(|it| plan.counters.contains(it));
                        assert!(!dangles, "{capture}, keeping {mode}: {rule:?}");
                    }
                }
            }
        }
    }
}
