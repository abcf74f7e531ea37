//! Node ports on addresses where the new mode does not answer.

use super::Verdict::{Passes, Refuses, Warns};
use super::*;

const ONLY_PRIMARY: &str = "ip link del eth0";

#[test]
fn use_on_localhost_stops_a_switch_from_iptables() {
    for backend in BACKENDS {
        on_new_node(backend, |node| {
            node.sh(&format!(
                "{NEIGHBOURS}\n{ONLY_PRIMARY}; {IPTABLES_MODE}\n{KUBELET}"
            ));
            let check = |verdict: Verdict| {
                let found = &node.run(INFO, cluster_facts())["hazards"];
                for change in ["ipvs", "nftables"] {
                    verdict.check(&found[change], "node_ports", change);
                }
                let of_removal = match verdict {
                    Refuses(words) => Warns(words),
                    same => same,
                };
                of_removal.check(&found["remove"], "node_ports", "remove");
                assert_eq!(found["iptables"], nothing());
            };
            node.sh("echo > /dev/udp/198.18.0.1/30514; echo > /dev/udp/127.0.0.1/30515");
            check(Passes);
            node.sh("echo > /dev/udp/127.0.0.1/30514");
            check(Refuses(&["localhost", "udp 127.0.0.1:30514"]));
            node.sh("conntrack -F");
            check(Refuses(&["localhost_nps_accepted_pkts is at 1"]));
        });
    }
}

#[test]
fn use_on_a_second_address_stops_a_switch_to_nftables_unless_it_is_listed() {
    for state in [IPTABLES_MODE, IPVS_MODE_RULES] {
        on_new_node("nft", |node| {
            node.sh(&format!("{NEIGHBOURS}\n{state}"));
            let check =
                |verdict: Verdict| verdict.check(&hazards(node, "nftables"), "node_ports", state);
            check(Warns(&["10.0.2.15, 192.0.2.11", "nodePortAddresses"]));
            node.sh(
                "ip netns exec client bash -c 'echo > /dev/udp/192.0.2.11/30514'
                for try in {1..100}; do [[ $(conntrack -L) = *30514* ]] && break; sleep 0.1; done",
            );
            check(Refuses(&["udp 192.0.2.11:30514"]));
            assert_eq!(hazards(node, "ipvs"), nothing());
            assert_eq!(node.run(INFO, json!({}))["hazards"]["nftables"], nothing());

            node.write(
                "/etc/proxy.conf",
                "kind: KubeProxyConfiguration\nnodePortAddresses: [0.0.0.0/0]",
            );
            for flags in [
                ["--config", "/etc/proxy.conf"],
                ["--v=2", "--nodeport-addresses=0.0.0.0/0"],
            ] {
                let _proxy = StandIn::with_flags(node, "kube-proxy", &flags);
                check(Passes);
            }
        });
    }
}

#[test]
fn use_on_a_floating_address_stops_a_removal_where_the_replacement_does_not_serve_it() {
    on_new_node("nft", |node| {
        node.sh(&format!(
            "{NEIGHBOURS}\n{IPTABLES_MODE}; ip address add 198.18.0.100/32 dev up0"
        ));
        let check = |verdict: Verdict| verdict.check(&hazards(node, "remove"), "node_ports", "");
        let send = |address: &str| {
            node.sh(&format!(
                "ip netns exec client bash -c 'echo > /dev/udp/{address}/30514'
                for try in {{1..100}}; do [[ $(conntrack -L) = *'dst={address} '* ]] && break; sleep 0.1; done"
            ))
        };
        send("198.18.0.1");
        check(Passes);
        // Another device's first address, which Cilium may serve.
        send("192.0.2.11");
        node.sh("ip link add cilium_host type bridge");
        check(Warns(&["udp 192.0.2.11:30514"]));
        send("198.18.0.100");
        check(Refuses(&["udp 198.18.0.100:30514", "nodePort.addresses"]));
        node.sh("ip link del cilium_host");
        check(Warns(&["udp 198.18.0.100:30514"]));
    });
}
