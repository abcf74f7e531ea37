//! Real hosts inside the Service range, which nftables mode cuts off.

use unproxy::node::way_to_the_api;
use unproxy::ownership::Mode;

use super::Verdict::{Passes, Refuses};
use super::*;

/// A host behind the default route, with an address in the captures' Service range.
const HOST_INSIDE: &str =
    "ip -n client address add 10.233.9.9/32 dev eth0; ip -n client link set lo up";

/// No port is open there, so an answer is a refusal.
fn is_reached(node: &Node, address: &str) -> bool {
    let said = node.sh(&format!(
        "timeout 1 bash -c '</dev/tcp/{address}/80' 2>&1 || true"
    ));
    said.contains("refused")
}

#[test]
fn a_network_or_a_host_that_answers_there_is_refused() {
    on_new_node("nft", |node| {
        node.sh(&format!("{NEIGHBOURS}\n{HOST_INSIDE}\n{IPTABLES_MODE}"));
        let check = |verdict: Verdict| {
            let args = with(
                &cluster_facts(),
                json!({"service_cidrs": ["10.233.0.0/18"]}),
            );
            let found = &node.run(INFO, args)["hazards"];
            // The warning is of node ports on the node's other addresses.
            let refused = with(&found["nftables"], json!({"warnings": []}));
            verdict.check(&refused, "service_addresses", "");
            assert_eq!(found["ipvs"], nothing());
        };
        node.sh(
            "flow() { conntrack -I -p udp -s 10.233.64.2 --sport 1 --dport 53 -t 99 \"$@\" 2>&1; }
            flow -d 10.233.0.3 --status SEEN_REPLY --dst-nat 10.233.64.11; flow -d 10.233.8.8
            ip address add 10.233.0.20/32 dev lo",
        );
        check(Passes);
        node.sh(
            "flow() { conntrack -I -p udp -s 10.233.64.2 --sport 1 --dport 53 -t 99 \"$@\" 2>&1; }
            flow -d 10.233.9.9 --status SEEN_REPLY",
        );
        check(Refuses(&["10.233.0.0/18", "connect to (10.233.9.9)"]));
        node.sh("ip address add 10.233.9.1/24 dev up0");
        check(Refuses(&["own network (10.233.9.0/24)"]));
    });
}

#[test]
fn the_way_to_the_api_server_is_cleared_of_the_mode_that_is_left_and_of_no_other() {
    on_new_node("nft", |node| {
        node.sh(&format!(
            "{NEIGHBOURS}\n{HOST_INSIDE}; load 1.34-nftables-nft; ip link add kube-ipvs0 type bridge
            for address in 198.18.0.2 10.233.0.1; do ip address add $address/32 dev kube-ipvs0; done"
        ));
        let clear = |mode| way_to_the_api::clear(mode, &["198.18.0.2".parse().unwrap()]).unwrap();
        let held =
            || node.sh("ip -4 -brief address show kube-ipvs0 | grep -o '[0-9.]*/32' | xargs");
        clear(Mode::Nftables);
        assert_eq!(held(), "10.233.0.1/32\n");
        assert!(!is_reached(node, "10.233.9.9"));

        clear(Mode::Ipvs);
        assert!(is_reached(node, "10.233.9.9"));
        let once = node.sh("nft list ruleset");
        clear(Mode::Iptables);
        assert_eq!(node.sh("nft list ruleset"), once);
    });
}
