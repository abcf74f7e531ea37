//! What `kube_proxy_info` says that a change would break. Each hazard has a harmless twin.

mod accept_rules;
mod closed_ports;
mod host_ports;
mod input;
mod node_ports;
mod old_mode;
mod service_range;

use serde_json::{Value, json};

use crate::support::stand_in::{Answers, StandIn};
use crate::support::*;

/// Another host behind the default route, and a pod.
const NEIGHBOURS: &str = "
    attach() {
        ip netns add $1; ip link add $2 type veth peer name eth0 netns $1
        ip address add $3.1/24 dev $2; ip link set $2 up
        ip -n $1 -batch - <<< \"address add $3.2/24 dev eth0
            link set eth0 up
            route add default via $3.1\"
    }
    attach client up0 198.18.0; attach pod cni0 10.233.64
    ip route add default via 198.18.0.2; echo 1 > /proc/sys/net/ipv4/ip_forward";

fn cluster_facts() -> Value {
    json!({"node_addresses": ["198.18.0.1"], "pod_cidrs": ["10.233.64.0/18"]})
}

fn hazards(node: &Node, change: &str) -> Value {
    node.run(INFO, cluster_facts())["hazards"][change].clone()
}

fn nothing() -> Value {
    json!({"refusals": [], "warnings": []})
}

#[derive(Clone, Copy, Debug)]
enum Verdict<'a> {
    Passes,
    /// With what it must say.
    Warns(&'a [&'a str]),
    Refuses(&'a [&'a str]),
}

impl Verdict<'_> {
    #[track_caller]
    fn check(self, found: &Value, check: &str, case: &str) {
        let refusals = found["refusals"].as_array().unwrap();
        assert!(
            refusals.iter().all(|it| it["check"] == check),
            "{case}: {found}"
        );
        let refuses = matches!(self, Self::Refuses(_));
        assert_eq!(!refusals.is_empty(), refuses, "{case}: {found}");
        match self {
            Self::Passes => assert_eq!(found["warnings"], json!([]), "{case}"),
            Self::Warns(words) => assert_says(&found["warnings"], words),
            Self::Refuses(words) => assert_says(&found["refusals"], words),
        }
    }
}

/// Whether a datagram from the client or the pod gets past the filters on a hook.
fn gets_through(node: &Node, hook: &str, sender: &str, target: &str) -> bool {
    let counters = node.sh(&format!(
        "nft 'add table ip judge
            add chain ip judge before {{ type filter hook {hook} priority -90; }}
            add chain ip judge after {{ type filter hook {hook} priority 90; }}
            add rule ip judge before meta l4proto udp counter
            add rule ip judge after meta l4proto udp counter'
        ip netns exec {sender} bash -c 'echo > /dev/udp/{target}'
        for try in {{1..100}}; do [[ $(nft list chain ip judge before) = *'packets 1'* ]] && break; sleep 0.1; done
        nft list table ip judge; nft delete table ip judge"
    ));
    let passed = counters.matches("packets 1").count();
    assert!(passed > 0, "the datagram never reached the hook");
    passed == 2
}

#[test]
fn a_plain_node_has_none_and_nor_has_the_mode_that_runs() {
    on_new_node("nft", |node| {
        let none = json!({"remove": nothing(), "iptables": nothing(), "ipvs": nothing(), "nftables": nothing()});
        assert_eq!(node.run(INFO, json!({}))["hazards"], none);
        node.sh(&format!("{IPTABLES_MODE}\n{KUBELET}"));
        assert_eq!(node.run(INFO, json!({}))["hazards"], none);

        node.sh("ipt -P FORWARD DROP; load 1.34-nftables-nft");
        let _proxy = StandIn::answering(node, "kube-proxy", Answers::in_mode("nftables"), &[]);
        let found = &node.run(INFO, json!({"keep_mode": "iptables"}))["hazards"];
        assert_eq!(found["nftables"], nothing());
        assert_says(&found["remove"], &["accept_rules"]);
        node.fails(
            INFO,
            json!({"node_addresses": "10.0.0.0/8"}),
            &["is not an IP address"],
        );
    });
}
