//! A firewall on the input hook, before IPVS mode is left. Its sets and a bridge stand in for that
//! mode. IPVS takes what gets past the input hook, and the other modes what gets to nat.

use super::Verdict::{Passes, Refuses, Warns};
use super::*;

const IPVS_MODE: &str = "
    ip link add kube-ipvs0 type bridge; ip address add 198.51.100.20/32 dev kube-ipvs0
    ipset create KUBE-EXTERNAL-IP hash:ip,port; ipset add KUBE-EXTERNAL-IP 198.51.100.20,udp:25
    ipset create KUBE-NODE-PORT-UDP bitmap:port range 0-65535; ipset add KUBE-NODE-PORT-UDP 30514
    ip address flush eth0; ip -n client address add 198.18.0.3/24 dev eth0";
const LEAVING: [&str; 3] = ["iptables", "nftables", "remove"];

/// Whether each of the client's two addresses gets to that point with a datagram to the node port,
/// and then to the external address.
fn arrivals(node: &Node, point: &str) -> [bool; 4] {
    let counters = node.sh(&format!(
        r#"nft 'table ip judge {{
            set sent {{ type ipv4_addr . inet_service; flags dynamic; }}
            set arrived {{ type ipv4_addr . inet_service; flags dynamic; }}
            chain first {{ type filter hook prerouting priority -400; add @sent {{ ip saddr . udp dport }}; }}
            chain last {{ type filter hook {point}; add @arrived {{ ip saddr . udp dport }}; }}
        }}'
        ip netns exec client python3 -c 'from socket import *
for target in ("198.18.0.1", 30514), ("198.51.100.20", 25):
    for source in "198.18.0.2", "198.18.0.3":
        it = socket(type=SOCK_DGRAM); it.bind((source, 0)); it.sendto(b"?", target)'
        for try in {{1..100}}; do [[ $(nft list set ip judge sent) = *'198.18.0.3 . 25'* ]] && break; sleep 0.1; done
        nft list set ip judge arrived; nft delete table ip judge"#
    ));
    ["2 . 30514", "3 . 30514", "2 . 25", "3 . 25"].map(|it| counters.contains(it))
}

#[test]
fn the_refusals_rule_shuts_out_the_same_clients_before_nat_and_ends_the_refusal() {
    let table = |rules: &str| {
        format!(
            "nft 'table inet site {{ chain gate {{ type filter hook input priority 10; ct status dnat accept; {rules}; }}; }}'"
        )
    };
    #[rustfmt::skip]
    let cases = [
        ("ipt -P INPUT DROP".into(), Refuses(&["policy DROP", "node port 30514/udp", "udp 198.51.100.20:25"]), [false; 4]),
        ("ipt -A INPUT -p udp --dport 30000:32767 ! -s 198.18.0.2 -j DROP".into(), Refuses(&["saddr != { 198.18.0.2 }"]), [true, false, true, true]),
        ("ipt -A INPUT -s 198.18.0.2 -j DROP".into(), Refuses(&["saddr { 198.18.0.2 }"]), [false, true, false, true]),
        (table("udp dport 30000-32767 accept; reject"), Refuses(&["nft inet site gate", "198.51.100.20"]), [true, true, false, false]),
        (table("udp dport { 25, 30000-32767 } accept; reject"), Passes, [true; 4]),
        ("ipt -A INPUT -i cni0 -j DROP; ipt -A INPUT -p tcp --dport 22 -j DROP".into(), Passes, [true; 4]),
        ("ipt -P INPUT DROP; ipt -t raw -A PREROUTING -i up0 -p udp -j DROP".into(), Passes, [false; 4]),
        ("ipt -A INPUT -m ttl --ttl-lt 2 -j DROP".into(), Warns(&["cannot be judged"]), [true; 4]),
    ];
    for backend in BACKENDS {
        on_new_node(backend, |node| {
            node.sh(&format!("{NEIGHBOURS}\n{IPVS_MODE}"));
            for (rules, verdict, today) in &cases {
                node.sh(&format!(
                    "nft flush ruleset; ipt -P INPUT ACCEPT; ipt -F; ipt -t raw -F; {rules}"
                ));
                assert_eq!(arrivals(node, "input priority 99"), *today, "{rules}");
                let found = node.run(INFO, cluster_facts())["hazards"].clone();
                for change in LEAVING {
                    let mut own = found[change].clone();
                    own["refusals"]
                        .as_array_mut()
                        .unwrap()
                        .retain(|it| it["check"] == "input_rules");
                    verdict.check(&own, "input_rules", rules);
                }
                if let Some(remedy) = found["nftables"]["refusals"][0]["remedy"].as_str() {
                    assert_eq!(arrivals(node, "prerouting priority -100"), [true; 4]);
                    node.sh(remedy.split('`').nth(1).unwrap());
                    assert_eq!(hazards(node, "nftables"), nothing(), "{rules}");
                }
                assert_eq!(
                    arrivals(node, "prerouting priority -100"),
                    *today,
                    "{rules}"
                );
            }
        });
    }
}

#[test]
fn a_removal_goes_by_what_takes_the_packets_over() {
    on_new_node("nft", |node| {
        node.sh(&format!(
            "{NEIGHBOURS}\n{IPVS_MODE}; ipt -P INPUT DROP; ipt -t raw -A PREROUTING -j DROP
            ip link add cilium_host type bridge"
        ));
        Refuses(&["before any netfilter rule"]).check(&hazards(node, "remove"), "input_rules", "");
        // kube-router uses IPVS too.
        node.sh("ipt -t raw -F; ip link del cilium_host; ip link add kube-dummy-if type bridge");
        assert_eq!(hazards(node, "remove"), nothing());
    });
}
