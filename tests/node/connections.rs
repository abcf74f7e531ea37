//! What a carry leaves for later runs, as far as that needs no IPVS. `guest::carry` has the rest.

use serde_json::{Value, json};
use unproxy::node::connections::forecast;

use crate::detach::options;
use crate::support::network::Place::{Host, Pod};
use crate::support::network::*;
use crate::support::*;

/// Prints all that a carry can leave on a node.
pub const REMAINS: &str = "
    { nft list tables; ls /run/unproxy; } 2>&1 | grep -E 'unproxy-|connections-' || true
    ip -4 route show table all proto 117; ip -6 route show table all proto 117";

pub fn keeping(args: Value) -> Value {
    with(&args, json!({"keep_connections": true}))
}

/// Opens connections that the record in the fixtures describes.
const TRANSLATION: &str = "
    ip netns exec pod sysctl -qw net.ipv4.ip_local_port_range='40000 40000'
    nft 'table inet other {
        chain in { type nat hook prerouting priority -100
            ip daddr 10.233.0.20 dnat ip to 10.233.64.12
            ip6 daddr fd85:ee78:d8a6:8607::1014 dnat ip6 to fd85:ee78:d8a6:8607::1:c; }
        chain out { type nat hook postrouting priority 100; tcp dport 80 snat ip to 10.233.71.1:50000; }; }'
";

#[test]
fn a_record_in_format_1_is_finished() {
    on_new_node("nft", |node| {
        let network = Network::around(node);
        node.sh(TRANSLATION);
        let open =
            ["10.233.0.20:80", "[fd85:ee78:d8a6:8607::1014]:80"].map(|it| network.connect(Pod, it));
        let namespace = unproxy::kernel::namespace_id().unwrap();
        let path = format!("/run/unproxy/connections-{namespace}.json");
        node.sh(&format!(
            "nft delete table inet other; conntrack -F; install -D {FIXTURES}/connections-1.json {path}
            conntrack -I -p tcp -s 10.233.70.2 -d 10.233.0.20 --sport 40001 --dport 80 -t 99 --state CLOSE"
        ));
        for args in [in_check_mode(&json!({})), json!({})] {
            let result = node.run(NETFILTER, keeping(args));
            assert_eq!(
                result["connections"],
                json!({"kept": 2, "carried": 2, "lost": 1})
            );
            assert_eq!(result["changed"], true);
        }
        assert_eq!(broken(&open), [""; 0]);
        assert_says(&json!(node.sh("conntrack -L --mark 7")), &["dport=50000"]);
        assert_eq!(
            node.sh(REMAINS),
            "table ip unproxy-connections\ntable ip6 unproxy-connections\n"
        );

        node.write(&path, "{");
        let result = node.run(IPVS, json!({}));
        assert_says(&result["warnings"], &["ignored /run/unproxy"]);
        assert_eq!(node.sh(REMAINS), "");
    });
}

#[test]
fn an_entry_that_the_kernel_refuses_costs_no_other_and_a_killed_runs_draft_goes() {
    on_new_node("nft", |node| {
        let mut record: Value =
            serde_json::from_str(include_str!("../fixtures/connections-1.json")).unwrap();
        record["connections"][0]["tcp_state"] = json!(99);
        let namespace = unproxy::kernel::namespace_id().unwrap();
        node.write(
            &format!("/run/unproxy/connections-{namespace}.json"),
            record.to_string(),
        );
        node.sh(&format!(
            "{IPTABLES_MODE}; sh -c 'touch /run/unproxy/.unproxy-draft-$$'"
        ));
        let result = node.run(NETFILTER, keeping(json!({})));
        assert_eq!(
            result["connections"],
            json!({"kept": 2, "carried": 2, "lost": 1})
        );
        assert_says(
            &result["warnings"],
            &["the kernel refused their conntrack entries"],
        );
        assert_eq!(node.sh("find /run/unproxy -name '.unproxy-draft-*'"), "");
    });
}

#[test]
fn a_removal_leaves_no_route_that_would_keep_the_host_from_the_replacement() {
    on_new_node("nft", |node| {
        let network = Network::around(node);
        node.sh(
            "ip route add local 10.233.0.1 dev lo proto 117 metric 117117
            ip link add bpfin.cali type veth peer bpfout.cali",
        );
        let _open = network.connect(Host, "10.233.0.1:6443");
        let switch = node.run(IPVS, keeping(json!({"keep_mode": "iptables"})));
        assert_says(&switch["kept"], &["route for 10.233.0.1"]);
        let foreseen = forecast(&options(json!({}))).unwrap();
        assert_says(
            &json!(foreseen.findings.refusals),
            &["go through bpfin.cali now"],
        );
        for args in [in_check_mode(&json!({})), json!({})] {
            let result = node.run(IPVS, keeping(args));
            assert_eq!(result["removed"], json!({"connection_routes": 1}));
            assert_says(&result["warnings"], &["go through bpfin.cali now"]);
        }
        assert_eq!(node.sh(REMAINS), "");
    });
}

#[test]
fn a_route_goes_once_its_sockets_have_closed_or_when_connections_need_not_be_kept() {
    const ROUTES: &str = "
        nft 'add table ip unproxy-connections; add table ip6 unproxy-connections'
        for address in 10.233.0.1 10.233.0.2 fd00::1; do
            ip route add local $address dev lo proto 117 metric 117117
        done
        ip route add local 10.233.0.8 dev lo proto 117; ip route add local 10.233.0.9 dev lo metric 117117";
    on_new_node("nft", |node| {
        let network = Network::around(node);
        node.sh(ROUTES);
        let open = [network.connect(Host, "10.233.0.1:6443")];
        let audit = node.run(INFO, json!({}));
        assert_eq!(
            audit["found"],
            json!({"connection_routes": 3, "connection_tables": 2})
        );
        assert_eq!(audit["clean"], false);
        for args in [in_check_mode(&json!({})), json!({})] {
            let result = node.run(IPVS, keeping(args));
            assert_eq!(
                result["removed"],
                json!({"connection_routes": 2, "connection_tables": 1})
            );
            assert_says(
                &result["kept"],
                &["route for 10.233.0.1", "table ip unproxy"],
            );
        }
        assert_eq!(node.run(NETFILTER, keeping(json!({})))["changed"], false);
        let audit = node.run(INFO, keeping(json!({})));
        assert_eq!(audit["clean"], true);
        assert_says(&audit["kept"], &["route for 10.233.0.1"]);
        assert_eq!(broken(&open), [""; 0]);
        let guard = "ct state new ip daddr @addresses drop";
        assert_says(
            &json!(node.sh("nft list ruleset")),
            &["{ 10.233.0.1 }", guard],
        );

        let result = node.run(NETFILTER, json!({}));
        assert_eq!(
            result["removed"],
            json!({"connection_routes": 1, "connection_tables": 1})
        );
        let left = node
            .sh("nft list tables; ip route show table local root 10.233.0.0/24 | cut -d' ' -f2");
        assert_eq!(left, "10.233.0.8\n10.233.0.9\n");
    });
}

#[test]
fn only_unanswered_flows_that_the_kept_mode_would_translate_are_released() {
    use unproxy::node::flows::release_stuck;
    use unproxy::ownership::{Mode, Policy};
    const FLOWS: &str = "
        syn() { conntrack -I -p tcp -s 10.233.64.50 -d $1 --dport $2 --sport $3 -t 99 --state SYN_SENT ${@:4} 2>&1; }
        syn 10.233.0.20 80 1; syn 192.0.2.11 30080 2
        syn 10.233.0.20 81 3; syn 203.0.113.1 30080 4; syn 10.233.0.20 80 5 --status SEEN_REPLY
        syn 10.233.0.20 80 6 --dst-nat 10.233.64.12";
    for (mode, state) in [
        (Mode::Nftables, "load 1.34-nftables-nft"),
        (Mode::Iptables, IPTABLES_MODE),
    ] {
        on_new_node("nft", |node| {
            node.sh(&format!("{state}\n{FLOWS}"));
            let release = |mode| {
                release_stuck(&Policy {
                    keep: Some(mode),
                    ..Policy::default()
                })
                .unwrap()
            };
            assert_eq!((release(Mode::Ipvs), release(mode)), (0, 2));
            let ports =
                "conntrack -L -o save | grep -o -- '--sport [0-9]*' | cut -d' ' -f2 | sort | xargs";
            assert_eq!(node.sh(ports), "3 4 5 6\n");
        });
    }
}
