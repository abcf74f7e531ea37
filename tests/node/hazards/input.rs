//! A firewall on the input hook, before a switch to IPVS. A local address stands in for
//! `kube-ipvs0`, which takes a Service's traffic to the same hook.

use super::Verdict::{Passes, Refuses, Warns};
use super::*;

const BOTH: &[&str] = &["cluster IPs", "node ports"];

/// Whether the pod's datagram to the DNS Service, and the client's to a node port, get through.
fn service_traffic(node: &Node) -> [bool; 2] {
    node.sh("ip address replace 10.233.0.3/32 dev lo");
    let found = [("pod", "10.233.0.3/53"), ("client", "198.18.0.1/30514")]
        .map(|(sender, target)| gets_through(node, "input", sender, target));
    node.sh("ip address del 10.233.0.3/32 dev lo");
    found
}

#[test]
fn iptables_rules_are_judged_as_the_kernel_treats_them() {
    let open = "ipt -A INPUT -d 10.233.0.0/18 -j ACCEPT; ipt -A INPUT -d 198.51.100.0/24 -j ACCEPT
        for p in tcp udp sctp; do ipt -A INPUT -p $p --dport 30000:32767 -j ACCEPT; done
        ipt -A INPUT -p tcp --syn --dport 25 -j ACCEPT";
    let usual =
        "ipt -A INPUT -i lo -j ACCEPT; ipt -A INPUT -m state --state ESTABLISHED,RELATED -j ACCEPT";
    #[rustfmt::skip]
    let cases = [
        (format!("{usual}; ipt -A INPUT -j DROP"), Refuses(&["filter INPUT ends in a rule", "tcp 10.233.0.1:443", "node ports", "load-balancer"]), [false; 2]),
        (format!("{usual}; {open}; ipt -A INPUT -j DROP"), Passes, [true; 2]),
        ("ipt -P INPUT DROP; ipt -A INPUT -m conntrack --ctstate DNAT -j ACCEPT".into(), Refuses(BOTH), [false; 2]),
        ("ipt -P INPUT DROP; ipt -A INPUT -m iprange --src-range 10.233.0.0-10.233.200.9 -j ACCEPT".into(), Refuses(&["node ports", "not from 10.233.0.0-10.233.200.9"]), [true, false]),
        ("ipt -P INPUT DROP; ipt -A INPUT -i up0 -j ACCEPT".into(), Refuses(&["cluster IPs"]), [false, true]),
        ("ipt -P INPUT DROP; ipt -A INPUT -i up0 -j ACCEPT; ipt -A INPUT -i cni+ -j ACCEPT".into(), Warns(&["not in by cni+"]), [true; 2]),
        ("ipt -A INPUT ! -i cni0 -p udp -j REJECT".into(), Refuses(&["udp 198.18.0.1:30514"]), [true, false]),
        ("ipt -A INPUT -s 203.0.113.7 -j DROP; ipt -A INPUT -p tcp --dport 23 -j DROP".into(), Passes, [true; 2]),
        ("ipt -A INPUT -s 10.233.64.0/18 -j DROP".into(), Refuses(&["cluster IPs"]), [false, true]),
        // In the shape of ufw's and of Calico's chains.
        ("ipt -N not-local; ipt -A not-local -m addrtype --dst-type LOCAL -j RETURN; ipt -A not-local -j DROP; ipt -A INPUT -j not-local".into(), Passes, [true; 2]),
        ("ipt -N pods; ipt -A pods -m mark --mark 0x10000/0x10000 -j RETURN; ipt -A pods -j DROP; ipt -A INPUT -i cali+ -g pods".into(), Passes, [true; 2]),
        ("ipt -N site; ipt -A site -m ttl --ttl-gt 1 -j RETURN; ipt -A site -j DROP; ipt -A INPUT -j site".into(), Warns(&["may drop"]), [true; 2]),
    ];
    for backend in BACKENDS {
        on_new_node(backend, |node| {
            node.sh(&format!(
                "{NEIGHBOURS}; ipt -S; iptables-$backend-save -t filter > /run/filter"
            ));
            for (rules, verdict, passes) in &cases {
                node.sh(&format!("iptables-$backend-restore < /run/filter; {rules}"));
                assert_eq!(service_traffic(node), *passes, "{rules}");
                node.sh(IPTABLES_MODE);
                verdict.check(&hazards(node, "ipvs"), "input_rules", rules);
                node.run(NETFILTER, json!({}));
            }
        });
    }
}

#[test]
fn so_are_native_nftables_rules() {
    let usual = "iif lo accept; ct state vmap { established : accept, related : accept, invalid : drop }; tcp dport { 22, 6443 } accept";
    let open =
        "ip daddr { 10.233.0.0/18, 198.51.100.0/24 } accept; th dport { 25, 30000-32767 } accept";
    let table = |family: &str, hook: &str, rules: &str, zone: &str| {
        format!(
            "table {family} site {{ chain zone {{ {zone}; }}; chain gate {{ type filter hook input {hook}; {rules}; }}; }}"
        )
    };
    let strict = "priority 0; policy drop";
    #[rustfmt::skip]
    let cases = [
        (table("inet", strict, usual, "counter"), Refuses(&["nft inet site gate has the policy DROP", "INPUT"]), [false; 2]),
        (table("ip", strict, usual, "counter"), Refuses(&["nft ip site gate"]), [false; 2]),
        (table("inet", strict, &format!("{usual}; meta nfproto ipv6 accept; {open}"), "counter"), Passes, [true; 2]),
        (table("inet", strict, "meta nfproto ipv6 accept", "counter"), Refuses(BOTH), [false; 2]),
        (table("ip", strict, "ip saddr 10.233.64.0/18 accept; th dport > 30514 accept", "counter"), Refuses(&[":30443 and 2 more", "not from 10.233.64.0/18"]), [true, false]),
        (table("ip", strict, "fib daddr type local ip saddr != 10.0.0.0/8 accept", "counter"), Refuses(&["cluster IPs"]), [false, true]),
        // In the shape of firewalld's.
        (table("ip", "priority 10", "ct status dnat accept; iifname vmap { \"up0\" : goto zone }; accept", "tcp dport 22 accept; reject"), Refuses(&["chain zone", "node ports"]), [true, false]),
        (table("ip", "priority 10", "ct status dnat accept; iifname vmap { \"up0\" : goto zone }; accept", open), Passes, [true; 2]),
        (table("ip", strict, usual, "counter").replacen('{', "{ flags dormant;", 1), Passes, [true; 2]),
    ];
    on_new_node("nft", |node| {
        node.sh(NEIGHBOURS);
        for (rules, verdict, passes) in &cases {
            node.write("/run/site", rules.clone() + "\n");
            node.sh("nft flush ruleset; nft -f /run/site");
            assert_eq!(service_traffic(node), *passes, "{rules}");
            node.sh("load 1.34-nftables-nft");
            verdict.check(&hazards(node, "ipvs"), "input_rules", rules);
            assert_eq!(hazards(node, "iptables"), nothing());
        }
    });
}

#[test]
fn many_services_and_a_long_list_of_bans_are_followed() {
    on_new_node("legacy", |node| {
        node.load_services(1000);
        let bans =
            (0..3000).map(|it| format!("-A INPUT -s 203.{}.{}.1 -j DROP\n", it >> 8, it & 255));
        let rules = format!("*filter\n:INPUT DROP\n{}COMMIT\n", bans.collect::<String>());
        node.write("/run/bans", rules);
        node.sh("iptables-legacy-restore < /run/bans; ipt -A INPUT -d 10.96.0.0/23 -j ACCEPT");
        let found = hazards(node, "ipvs");
        Refuses(&["udp 10.96.2.0:53", "and 485 more"]).check(&found, "input_rules", "");
        assert!(found.to_string().len() < 1000);
    });
}
