//! What only the old mode does for the node.

use super::Verdict::{Passes, Refuses, Warns};
use super::*;

/// A bridge stands in for the dummy device, which the development kernel lacks.
const HOLDS_ADDRESSES: &str = "
    ip link set eth0 up; ip link add kube-ipvs0 type bridge
    ipset create KUBE-CLUSTER-IP hash:ip,port; ipset create KUBE-EXTERNAL-IP hash:ip,port
    hold() { ip address add $2/32 dev kube-ipvs0; ipset add $1 $2,tcp:443; }
    hold KUBE-CLUSTER-IP 10.96.0.1; hold KUBE-CLUSTER-IP 10.96.0.0";

#[test]
fn leaving_ipvs_needs_a_route_to_the_cluster_ips() {
    on_new_node("nft", |node| {
        node.sh(HOLDS_ADDRESSES);
        let check = |verdict: Verdict| {
            let found = &node.run(INFO, json!({}))["hazards"];
            for change in ["iptables", "nftables"] {
                verdict.check(&found[change], "service_route", change);
            }
            assert_eq!([&found["remove"], &found["ipvs"]], [&nothing(); 2]);
        };
        check(Refuses(&["no route", "10.96.0.1"]));
        node.sh("ip route add 10.97.0.0/16 dev eth0");
        check(Refuses(&["no route"]));
        node.sh("ip route add 10.96.0.0/28 dev eth0");
        check(Passes);
    });
}

#[test]
fn an_external_address_that_only_ipvs_mode_announces_is_refused() {
    on_new_node("nft", |node| {
        node.sh(&format!(
            "{HOLDS_ADDRESSES}; ip route add default dev eth0
            echo 0 > /proc/sys/net/ipv4/conf/all/arp_ignore
            hold KUBE-EXTERNAL-IP 192.0.2.11; hold KUBE-EXTERNAL-IP 203.0.113.80; hold KUBE-EXTERNAL-IP 192.0.2.80"
        ));
        for change in ["remove", "iptables", "nftables"] {
            Refuses(&["answers ARP for 192.0.2.80 only"]).check(
                &hazards(node, change),
                "service_addresses",
                change,
            );
        }
        node.sh("echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore");
        assert_eq!(hazards(node, "remove"), nothing());
    });
}

#[test]
fn invalid_packets_that_iptables_mode_has_dropped_call_for_tcp_be_liberal() {
    on_new_node("nft", |node| {
        node.sh(&format!("{NEIGHBOURS}\n{IPTABLES_MODE}"));
        let found = || node.run(INFO, json!({}))["hazards"]["nftables"].clone();
        assert_eq!(found(), nothing());
        // With both SYN and FIN set, conntrack finds a packet invalid.
        node.sh(
            r#"ip netns exec client python3 -c 'from socket import *
socket(AF_INET, SOCK_RAW, IPPROTO_TCP).sendto(bytes.fromhex("9c4000500000000100000000500300ff00000000"), ("10.233.64.2", 0))'
            for try in {1..100}; do [[ $(nfacct get ct_state_invalid_dropped_pkts) = *'1, bytes'* ]] && break; sleep 0.1; done"#,
        );
        let words = &["dropped 1 packets", "conntrack.tcpBeLiberal"];
        Warns(words).check(&found(), "", "");
        // It gives the module a release from before the kernel's fix.
        let mut old = node.command("setarch");
        let old = old
            .arg("--uname-2.6")
            .arg(binary(INFO))
            .arg("keep_mode=none")
            .output();
        let found_on_old = &result_of(&old.unwrap())["hazards"]["nftables"];
        Refuses(words).check(found_on_old, "invalid_packets", "");
        node.sh("echo 1 > /proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal");
        assert_eq!(found(), nothing());
    });
}

#[test]
fn a_conntrack_limit_that_only_kube_proxy_raises_must_be_set_at_boot() {
    on_new_node("nft", |node| {
        node.sh("rm -rf /etc/sysctl.conf /etc/sysctl.d; mkdir /etc/sysctl.d");
        let check = |conntrack: Value, verdict: Verdict| {
            let config = json!({"kind": "KubeProxyConfiguration", "conntrack": conntrack});
            node.write("/run/config", config.to_string());
            let _proxy = StandIn::with_flags(node, "kube-proxy", &["--config=/run/config"]);
            verdict.check(
                &hazards(node, "remove"),
                "conntrack_limit",
                &config.to_string(),
            );
            assert_eq!(hazards(node, "nftables"), nothing());
        };
        let refused = Refuses(&["99000000", "/etc/sysctl.d"]);
        check(json!({"min": null}), Passes);
        check(json!({"maxPerCore": 32_768, "min": 131_072}), Passes);
        check(json!({"maxPerCore": 0, "min": 99_000_000}), Passes);
        check(
            json!({"maxPerCore": 99_000_000}),
            Refuses(&["nf_conntrack_max"]),
        );
        for (file, line, verdict) in [
            (
                "sysctl.d/10-a.conf",
                "# net.nf_conntrack_max = 99000000",
                refused,
            ),
            (
                "sysctl.d/10-a.conf",
                "net.netfilter.nf_conntrack_max = 99000000",
                Passes,
            ),
            ("sysctl.d/20-b.conf", "-net/nf_conntrack_max=1000", refused),
            ("sysctl.conf", "net.nf_conntrack_max=99000001", Passes),
        ] {
            node.write(&format!("/etc/{file}"), line);
            check(json!({"min": 99_000_000}), verdict);
        }
    });
}
