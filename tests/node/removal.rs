//! Open connections when kube-proxy's rules go, and nothing takes their packets over. So it is
//! beside a balancer that acts only when a socket connects.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use serde_json::json;
use unproxy::ansible::Report;
use unproxy::kernel::sockets;
use unproxy::node::carry::yield_sockets;
use unproxy::node::connections::forecast;
use unproxy::node::purge::{self, Options};
use unproxy::ownership::summary::PurgeSummary;
use unproxy::rollout::check::Check;

use crate::connections::{REMAINS, keeping};
use crate::detach::{MODES, NFTABLES_MODE, PATHS, options};
use crate::support::network::Place::{Host, Pod, Servers};
use crate::support::network::*;
use crate::support::snapshot::assert_same;
use crate::support::stand_in::StandIn;
use crate::support::*;

const SYSLOG: &str = "10.233.0.23:514";
const SYSLOG6: &str = "[fd85:ee78:d8a6:8607::1017]:514";

/// The forecast must change nothing, and agree with the run.
fn remove(node: &Node, options: &Options) -> (PurgeSummary, Vec<String>) {
    let before = node.sh("nft --stateless list ruleset");
    let foreseen = forecast(options).unwrap();
    assert_same(&[node.sh("nft --stateless list ruleset")], &[before]);
    let mut report = Report::default();
    let outcome = purge::both(options, &mut report);
    assert_eq!(outcome.error, None);
    assert_eq!(foreseen.counts, outcome.connections);
    (outcome, report.warnings)
}

fn counts(outcome: &PurgeSummary) -> (usize, usize) {
    (outcome.connections.kept, outcome.connections.lost)
}

#[test]
fn tcp_connections_outlast_the_last_nat_rule_and_leave_nothing_behind() {
    for (backend, mode) in MODES {
        on_new_node(backend, |node| {
            let network = Network::around(node);
            node.sh(mode);
            let (busy, idle) = (network.open(&PATHS), network.open(&PATHS));
            let traffic = || assert_eq!(broken(&busy), [""; 0]);
            let (outcome, _) = during(traffic, || remove(node, &options(json!({}))));
            assert_eq!(counts(&outcome), (2 * PATHS.len(), 0));
            assert_says(&json!(outcome.kept), &["table ip6 unproxy-connections"]);
            assert_eq!(node.run(NETFILTER, keeping(json!({})))["changed"], false);
            assert_eq!((broken(&busy), broken(&idle)), (vec![], vec![]));

            close(busy);
            close(idle);
            let result = node.run(NETFILTER, keeping(json!({})));
            assert_eq!(result["removed"], json!({"connection_tables": 2}));
            assert_eq!(node.sh(REMAINS), "");
        });
    }
}

#[test]
fn a_family_with_another_nat_rule_needs_no_table() {
    for backend in BACKENDS {
        on_new_node(backend, |node| {
            let network = Network::around(node);
            node.sh(&format!(
                "{NFTABLES_MODE}; ipt -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE
                nft 'table ip6 asleep {{ flags dormant; chain out {{ type nat hook postrouting priority 0; masquerade; }}; }}'"
            ));
            let open = network.open(&PATHS);
            assert_eq!(
                counts(&remove(node, &options(json!({}))).0),
                (PATHS.len(), 0)
            );
            assert_eq!(node.sh(REMAINS), "table ip6 unproxy-connections\n");
            assert_eq!(broken(&open), [""; 0]);
        });
    }
}

#[test]
fn connections_that_the_options_cut_are_counted() {
    let not_keeping = Options {
        keeps_connections: false,
        ..options(json!({}))
    };
    for (options, reason) in [
        (not_keeping, "keep_connections is off"),
        (options(json!({"conntrack": "all"})), "deletes their flows"),
    ] {
        on_new_node("nft", |node| {
            let network = Network::around(node);
            node.sh(NFTABLES_MODE);
            let _open = network.open(&PATHS);
            let (outcome, warnings) = remove(node, &options);
            assert_eq!(counts(&outcome), (0, PATHS.len()));
            assert_says(&json!(warnings), &[reason]);
            assert_eq!(node.sh(REMAINS), "");
        });
    }
}

/// The endpoint that gets the socket's next datagram.
fn endpoint_of(node: &Node, client: &UdpSocket, server: &UdpSocket) -> String {
    client.send(b"?").unwrap();
    assert!(server.recv(&mut [0]).is_ok(), "lost from {client:?}");
    let port = client.local_addr().unwrap().port();
    node.sh(&format!(
        "conntrack -L -p udp --orig-port-src {port} | grep -o 'src=[^ ]*' | tail -1"
    ))
}

/// For a node whose kube-proxy's rules are loaded.
pub fn check_udp_sockets(node: &Node) {
    let server = syslog_server();
    let _process = StandIn::in_the_pod(node);
    let paths = [
        (Pod, SYSLOG),
        (Pod, SYSLOG6),
        (Host, SYSLOG),
        (Host, SYSLOG6),
        (Pod, "192.0.2.11:30514"),
    ];
    let talking = paths.map(|(from, to)| hold_udp(from, to));
    let endpoints = || talking.each_ref().map(|it| endpoint_of(node, it, &server));
    let before = endpoints();
    let (quiet, misled) = (hold_udp(Pod, SYSLOG), hold_udp(Pod, SYSLOG));
    let port = misled.local_addr().unwrap().port();
    node.sh(&format!(
        "conntrack -I -p udp -s 10.233.70.2 -d 10.233.0.23 --sport {port} --dport 514 -t 99 --dst-nat 10.233.66.6 2>&1"
    ));

    let (outcome, _) = remove(node, &options(json!({})));
    assert_eq!(counts(&outcome), (paths.len() + 2, 0));
    assert_says(
        &json!(outcome.kept),
        &[&format!("10.233.70.2:{port} to {SYSLOG}")],
    );
    assert_eq!(endpoints(), before);
    for socket in [&quiet, &misled] {
        assert_says(&json!(endpoint_of(node, socket, &server)), &[".15\n"]);
    }

    drop((quiet, misled));
    let result = node.run(NETFILTER, keeping(json!({})));
    assert_eq!(result["removed"], json!({"connection_sockets": 2}));
    // As after a few quiet minutes.
    node.sh("conntrack -F");
    assert_eq!(endpoints(), before);
    drop(talking);
    node.run(NETFILTER, keeping(json!({})));
    assert_eq!(node.sh(REMAINS), "");
}

#[test]
fn a_connected_udp_socket_keeps_its_endpoint_unless_that_has_gone() {
    for (backend, mode) in MODES.into_iter().chain([("nft", "load 1.36-nftables-nft")]) {
        on_new_node(backend, |node| {
            let _network = Network::around(node);
            node.sh(mode);
            check_udp_sockets(node);
        });
    }
}

/// As upstream has proposed it: one named map has the endpoints of all Services.
#[test]
fn where_the_rules_do_not_show_the_endpoints_the_flows_do() {
    on_new_node("nft", |node| {
        let _network = Network::around(node);
        node.sh(
            "load 1.36-nftables-nft; chain='ip kube-proxy service-LCEM3QAC-shop/nodeport/udp/udp514'
            nft \"flush chain $chain
                add map ip kube-proxy shared { type ipv4_addr : ipv4_addr . inet_service; }
                add element ip kube-proxy shared { 10.233.0.23 : 10.233.65.15 . 514, 10.233.0.3 : 10.233.64.11 . 53 }
                add rule $chain meta l4proto udp dnat ip addr . port to ip daddr map @shared\"",
        );
        let server = Servers.make(|| UdpSocket::bind("[::]:514"));
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        let sockets = [SYSLOG; 8].map(|it| hold_udp(Host, it));
        endpoint_of(node, &sockets[0], &server);
        assert_eq!(counts(&remove(node, &options(json!({}))).0), (8, 0));
        for socket in &sockets {
            assert_eq!(endpoint_of(node, socket, &server), "src=10.233.65.15\n");
        }
    });
}

fn syslog_server() -> UdpSocket {
    let server = Servers.make(|| UdpSocket::bind("[::]:514"));
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    server
}

const KEPT_SOCKETS: &str = "nft list ruleset | sed -n '/map udp-sockets-v1/,/}/p'";

#[test]
fn a_second_removal_goes_by_kube_proxys_newer_rules() {
    on_new_node("nft", |node| {
        let _network = Network::around(node);
        let (server, socket) = (syslog_server(), hold_udp(Host, SYSLOG));
        let remove_with = |edit: &str| {
            node.sh(&format!(
                "sed -E '{edit}' $nodes/1.34-nftables-nft/nftables | nft -f -"
            ));
            remove(node, &options(json!({}))).0
        };
        let own = format!(
            "(pid {}): {}",
            std::process::id(),
            socket.local_addr().unwrap()
        );
        assert_says(&json!(remove_with("s/65.15:514/64.15:514/").kept), &[&own]);
        assert_eq!(endpoint_of(node, &socket, &server), "src=10.233.64.15\n");
        remove_with("s/64.15:514/65.15:514/");
        assert_eq!(endpoint_of(node, &socket, &server), "src=10.233.65.15\n");
        // The Service has gone.
        remove_with("s/10.233.0.23 /10.233.0.99 /");
        assert_eq!(node.sh(&format!("{REMAINS}; conntrack -L -p udp")), "");
    });
}

#[test]
fn a_kube_proxy_that_is_back_decides_alone() {
    let ways: [fn(&Node); 2] = [
        |_| yield_sockets(&options(json!({})), &mut Report::default()).unwrap(),
        |node| {
            let result = node.run(NETFILTER, json!({"keep_mode": "nftables"}));
            assert_eq!(result["connections"]["lost"], 0);
        },
    ];
    for give_way in ways {
        on_new_node("nft", |node| {
            let _network = Network::around(node);
            node.sh(NFTABLES_MODE);
            let (server, socket) = (syslog_server(), hold_udp(Host, SYSLOG));
            remove(node, &options(json!({})));
            yield_sockets(&options(json!({})), &mut Report::default()).unwrap();
            endpoint_of(node, &socket, &server);

            node.sh(NFTABLES_MODE);
            let _proxy = StandIn::serving(node, "kube-proxy", "nftables");
            assert_says(
                &node.run(INFO, json!({}))["warnings"],
                &["kube-proxy is back", SYSLOG],
            );
            give_way(node);
            assert_eq!(node.sh(&format!("{REMAINS}; conntrack -L -p udp")), "");
        });
    }
}

#[test]
fn only_a_socket_that_the_source_ranges_let_in_is_kept() {
    const IN_IPTABLES: &str = "id=IKNINU62WAV463LO; ipt -t nat -N KUBE-FW-$id
        ipt -t nat -A KUBE-FW-$id -s 10.233.70.2 -j KUBE-SVC-$id
        ipt -t nat -I KUBE-SERVICES -d 198.51.100.7 -p udp --dport 514 -j KUBE-FW-$id";
    const IN_NFTABLES: &str = r#"service=$(grep -om1 '10.233.0.23 . udp . 514 : goto [^, ]*' $nodes/1.34-nftables-nft/nftables)
        nft "add chain ip kube-proxy firewall-syslog { ip saddr != 10.233.70.2 drop; }
            add element ip kube-proxy firewall-ips { 198.51.100.7 . udp . 514 : goto firewall-syslog }
            add element ip kube-proxy service-ips { ${service/10.233.0.23/198.51.100.7} }""#;
    for (backend, mode) in MODES {
        on_new_node(backend, |node| {
            let (_network, _process) = (Network::around(node), StandIn::in_the_pod(node));
            let ranges = if mode == NFTABLES_MODE {
                IN_NFTABLES
            } else {
                IN_IPTABLES
            };
            node.sh(&format!("{mode}\n{ranges}"));
            let [let_in, shut_out] = [Pod, Host].map(|it| hold_udp(it, "198.51.100.7:514"));
            let server = syslog_server();
            endpoint_of(node, &let_in, &server);
            let _ = shut_out.send(b"?");
            let [refusal] = &forecast(&options(json!({}))).unwrap().findings.refusals[..] else {
                panic!("not one refusal");
            };
            assert_eq!(refusal.check, Check::Connections);
            assert!(
                refusal
                    .problem
                    .contains(&shut_out.local_addr().unwrap().to_string())
            );

            assert_eq!(counts(&remove(node, &options(json!({}))).0), (1, 1));
            assert_eq!(node.sh(KEPT_SOCKETS).matches("198.51.100.7").count(), 1);
            node.sh("conntrack -F");
            endpoint_of(node, &let_in, &server);
        });
    }
}

#[test]
fn a_saved_ruleset_loses_the_table_that_kept_connections() {
    on_new_node("nft", |node| {
        let _network = Network::around(node);
        node.sh(&format!("{NFTABLES_MODE}; nft add table inet site"));
        let _socket = hold_udp(Host, SYSLOG);
        remove(node, &options(json!({})));
        node.sh("nft list ruleset > /etc/nftables.conf");
        let warnings = &node.run(NETFILTER, keeping(json!({})))["warnings"];
        assert_says(warnings, &["/etc/nftables.conf"]);
        node.run(NETFILTER, keeping(json!({"saved_rules": "purge"})));
        assert_eq!(node.sh("cat /etc/nftables.conf"), "table inet site {\n}\n");
        assert_says(&json!(node.sh(KEPT_SOCKETS)), &["10.233.0.23"]);
    });
}

#[test]
fn by_default_a_purge_keeps_connections_where_kubelet_runs_and_else_counts_them() {
    on_new_node("nft", |node| {
        let network = Network::around(node);
        let purge = |args: serde_json::Value| {
            let preview = node.run(NETFILTER, in_check_mode(&args))["connections"].clone();
            let counts = node.run(NETFILTER, args)["connections"].clone();
            assert_eq!(preview, counts);
            ["kept", "lost"].map(|it| counts[it].as_u64().unwrap() as usize)
        };
        node.sh(NFTABLES_MODE);
        let (open, kubelet) = (network.open(&PATHS), StandIn::named(node, "kubelet"));
        assert_eq!(purge(json!({})), [PATHS.len(), 0]);
        assert_eq!(broken(&open), [""; 0]);
        drop(kubelet);
        assert_eq!(purge(json!({})), [0, PATHS.len()]);
        assert_eq!(node.sh(REMAINS), "");

        node.sh(&format!("conntrack -F; {NFTABLES_MODE}"));
        let _open = network.open(&PATHS);
        assert_eq!(purge(json!({})), [0, PATHS.len()]);
    });
}

#[test]
fn no_udp_socket_is_overlooked_while_others_come_and_go() {
    on_new_node("nft", |_| {
        for (lasting, brief) in [("127.0.0.1:514", "127.0.0.1:53"), ("[::1]:514", "[::1]:53")] {
            let held: Vec<_> = (0..100).map(|_| hold_udp(Host, lasting)).collect();
            let count = || {
                let found = sockets::connected_udp(None).unwrap().into_iter();
                found
                    .filter(|(ends, _)| ends.destination.port() == 514)
                    .count()
            };
            let queries = || (0..50).for_each(|_| drop([brief; 3].map(|it| hold_udp(Host, it))));
            let counts: BTreeSet<_> = during(queries, || (0..500).map(|_| count()).collect());
            assert_eq!(counts, [held.len()].into());
        }
    });
}

#[test]
fn a_udp_socket_that_the_replacements_own_rule_serves_leaves_nothing() {
    on_new_node("nft", |node| {
        let _network = Network::around(node);
        node.sh(IPTABLES_MODE);
        node.sh(
            "nft 'add table ip other; add chain ip other out { type nat hook output priority -90; }
            add rule ip other out ip daddr 10.233.0.23 udp dport 514 dnat to 10.233.65.15:514'",
        );
        let server = syslog_server();
        let socket = hold_udp(Host, SYSLOG);
        endpoint_of(node, &socket, &server);
        remove(node, &options(json!({})));
        assert_eq!(node.sh(REMAINS), "");
        assert_says(&json!(endpoint_of(node, &socket, &server)), &[".15\n"]);
    });
}

#[test]
fn a_udp_socket_whose_service_has_no_endpoint_is_refused_beforehand() {
    on_new_node("nft", |node| {
        let _network = Network::around(node);
        node.sh(&format!(
            "{IPTABLES_MODE}; ipt -t nat -F KUBE-SVC-IKNINU62WAV463LO"
        ));
        let socket = hold_udp(Host, SYSLOG);
        let name = format!("{} to {SYSLOG}", socket.local_addr().unwrap());
        let foreseen = forecast(&options(json!({}))).unwrap();
        assert_says(&json!(foreseen.findings.refusals), &[&name, "no endpoint"]);
        assert_eq!(foreseen.counts.lost, 1);
    });
}

#[test]
fn a_table_in_layout_1_is_kept_for_the_sockets_that_are_still_open() {
    on_new_node("nft", |node| {
        let _network = Network::around(node);
        node.sh(&format!("nft -f {FIXTURES}/connections-table-1.nft"));
        let socket = UdpSocket::bind("192.0.2.11:40002").unwrap();
        socket.connect(SYSLOG).unwrap();
        let result = node.run(IPVS, keeping(json!({})));
        assert_eq!(result["removed"], json!({"connection_sockets": 1}));
        assert_says(
            &json!(node.sh("nft list ruleset")),
            &[
                "{ 192.0.2.11 . 40002 . 10.233.0.23 . 514 : 10.233.65.15 . 514 }",
                "{ 192.0.2.11 . 40002 }",
            ],
        );
    });
}
