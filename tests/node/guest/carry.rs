//! Connections that are open through IPVS when it goes.

use std::net::{Shutdown, TcpStream, UdpSocket};
use std::time::Duration;

use serde_json::{Value, json};
use unproxy::node::carry::masquerade_the_host;
use unproxy::ownership::Mode;

use crate::connections::{REMAINS, keeping};
use crate::support::network::Place::{Host, Outside, Pod, Servers};
use crate::support::network::*;
use crate::support::snapshot::{assert_same, is_frame};
use crate::support::traced::{Call, Traced};
use crate::support::*;

/// As kube-proxy sets them.
pub const SYSCTLS: &str =
    "cd /proc/sys/net/ipv4/vs; echo 1 > conntrack; echo 1 > expire_nodest_conn";

/// As Docker Swarm has. The kernel keeps the services of all namespaces in one table.
pub const IPVS_ELSEWHERE: &str = "ip netns add swarm
    seq -f '-A -t 10.0.0.1:%g -s rr' 1000 | ip netns exec swarm ipvsadm -R";

/// Stands in for a kernel without nftables: with the name taken, the trial is refused.
pub const NO_TABLES: &str = "nft add table ip unproxy-trial";

const WEB: &str = "10.233.0.20:80";
const WEB6: &str = "[fd85:ee78:d8a6:8607::1014]:80";
const PATHS: [(Place, &str); 10] = [
    (Pod, WEB),
    (Pod, WEB6),
    (Pod, "10.233.0.1:443"),
    (Host, WEB),
    (Host, WEB6),
    (Host, "10.233.0.1:443"),
    (Host, "192.0.2.11:30080"),
    (Outside, WEB),
    (Outside, "192.0.2.11:30080"),
    (Outside, "[2001:db8::11]:30080"),
];

/// Its real server is one of kube-proxy's too.
pub const BALANCER: &str =
    "ipvsadm -R <<< $'-A -t 192.0.2.11:8000 -s rr\\n-a -t 192.0.2.11:8000 -r 10.233.64.15:80 -m'";

/// One Service, and a masquerade that goes with it.
const SMALL_NODE: &str = "
    ip -batch - <<< $'link add kube-ipvs0 type dummy\\naddress add 10.233.0.20/32 dev kube-ipvs0'
    ipvsadm -R <<< $'-A -t 10.233.0.20:80 -s rr\\n-a -t 10.233.0.20:80 -r 10.233.64.12:80 -m'
    nft 'table ip old { chain out { type nat hook postrouting priority 100; ip saddr != 10.233.64.0/18 masquerade; }; }'
";

pub fn small_node(node: &Node) -> (Network, Vec<Connection>) {
    let network = Network::around(node);
    node.sh(&format!("{SMALL_NODE}{SYSCTLS}"));
    let connections = network.open(&[(Pod, WEB), (Host, WEB), (Outside, WEB)]);
    node.sh("nft delete table ip old");
    (network, connections)
}

fn counts(carried: usize, lost: usize) -> Value {
    json!({"kept": carried, "carried": carried, "lost": lost})
}

fn lasting_state(node: &Node) -> Vec<String> {
    let mut lines = node.snapshot();
    lines.retain(|it| !is_frame(it) && !it.starts_with("flow") && !it.contains("fe80:"));
    lines.push(node.sh(REMAINS));
    lines
}

/// Sends on held sockets, and waits until each datagram has reached some endpoint.
fn assert_datagrams_arrive(clients: &[UdpSocket], server: &UdpSocket) {
    for client in clients {
        client.send(b"?").unwrap();
        let arrived = server.recv(&mut [0]);
        assert!(arrived.is_ok(), "lost from {client:?}");
    }
}

#[test]
#[ignore = "needs the guest"]
fn every_connection_survives_a_switch_and_leaves_nothing_behind() {
    const DORMANT: &str = "for family in ip ip6; do echo table $family kube-proxy { flags dormant\\; }; done | nft -f -";
    on_new_node("nft", |node| {
        let network = Network::around(node);
        node.sh(&format!("load 1.34-nftables-nft; {BALANCER}"));
        let fresh = lasting_state(node);
        let audit = || node.run(INFO, keeping(json!({"keep_mode": "nftables"})));
        let hazards = audit()["hazards"].take();
        node.sh(&format!("{DORMANT}; load 1.34-ipvs-nft; {SYSCTLS}"));
        let (busy, mut idle) = (network.open(&PATHS), network.open(&PATHS));
        let foreign = network.open(&[(Outside, "192.0.2.11:8000")]);
        let syslog = Servers.make(|| UdpSocket::bind("[::]:514"));
        syslog.set_read_timeout(Some(PATIENCE)).unwrap();
        let held = [
            hold_udp(Pod, "10.233.0.23:514"),
            hold_udp(Host, "10.233.0.23:514"),
            hold_udp(Host, "[fd85:ee78:d8a6:8607::1017]:514"),
            hold_udp(Outside, "192.0.2.11:30514"),
        ];
        assert_datagrams_arrive(&held, &syslog);
        node.sh("nft 'add table ip kube-proxy; add table ip6 kube-proxy'");
        // Through the new mode, but from the Service's address.
        idle.push(network.connect(Host, "10.233.0.23:80"));

        let args = keeping(json!({"keep_mode": "nftables"}));
        let preview = node.run(IPVS, in_check_mode(&args));
        let traffic = || {
            assert_eq!((broken(&busy), broken(&foreign)), (vec![], vec![]));
            assert_datagrams_arrive(&held, &syslog);
        };
        let [result, _] = during(traffic, || {
            [IPVS, NETFILTER].map(|it| node.run(it, args.clone()))
        });
        // The one through the new mode is kept without being carried.
        let carried = 2 * PATHS.len();
        let counted = json!({"kept": carried + 1, "carried": carried, "lost": 0});
        assert_eq!(result["connections"], counted, "{result}");
        for key in ["connections", "removed", "kept", "warnings"] {
            assert_eq!(preview[key], result[key], "check mode got {key} wrong");
        }
        assert_says(
            &result["kept"],
            &["10.233.0.1, 10.233.0.20, 10.233.0.23, fd85"],
        );
        assert_says(&json!(node.sh("ipvsadm -Lnc")), &["ESTABLISHED 192.0.2.50"]);
        for module in [IPVS, NETFILTER] {
            assert_eq!(node.run(module, args.clone())["changed"], false);
        }
        let mut audit = audit();
        // Only the clients are new.
        let warnings = &mut audit["hazards"]["remove"]["warnings"];
        let [clients] = &std::mem::take(warnings.as_array_mut().unwrap())[..] else {
            panic!("not one warning");
        };
        assert_says(clients, &["conntrack shows", "tcp 10.233.0.20:80"]);
        assert_eq!(
            (&audit["clean"], &audit["hazards"]),
            (&json!(true), &hazards)
        );
        idle.extend(network.open(&PATHS[..9]));
        traffic();
        assert_eq!(broken(&idle), [""; 0]);

        drop(held);
        close(busy);
        close(idle);
        assert_eq!(
            node.run(NETFILTER, args)["removed"],
            json!({"connection_routes": 5, "connection_tables": 2})
        );
        assert_same(&lasting_state(node), &fresh);
    });
}

/// No other rule tracks connections afterwards, and `conntrack: all` would delete their flows.
#[test]
#[ignore = "needs the guest"]
fn every_connection_survives_a_removal_in_the_other_order() {
    on_new_node("nft", |node| {
        let network = Network::around(node);
        node.sh(&format!("load 1.34-ipvs-nft; {SYSCTLS}; {IPVS_ELSEWHERE}"));
        let (busy, idle) = (network.open(&PATHS), network.open(&PATHS));
        let counted = node.run(IPVS, in_check_mode(&json!({})));
        assert_eq!(counted["connections"], counts(0, 2 * PATHS.len()));
        let half_closed = network.connect(Pod, WEB);
        half_closed.ends[0].shutdown(Shutdown::Write).unwrap();
        let purge = || {
            node.run(NETFILTER, keeping(json!({"conntrack": "all"})));
            node.run(IPVS, keeping(json!({})))
        };
        let result = during(|| assert_eq!(broken(&busy), [""; 0]), purge);
        assert_eq!(
            result["connections"],
            counts(2 * PATHS.len() + 1, 0),
            "{result}"
        );
        assert_eq!(purge()["changed"], false);
        assert_eq!((broken(&busy), broken(&idle)), (vec![], vec![]));

        let [mut client, mut server] = half_closed.ends;
        std::io::Write::write_all(&mut server, b"late").unwrap();
        drop(server);
        assert_eq!(std::io::read_to_string(&mut client).unwrap(), "late");
        close(busy);
        close(idle);
        assert_eq!(node.run(IPVS, keeping(json!({})))["changed"], true);
        assert_eq!(node.sh(REMAINS), "");
    });
}

#[test]
#[ignore = "needs the guest"]
fn what_cannot_be_carried_is_counted_and_explained() {
    on_new_node("nft", |node| {
        let _open = small_node(node);
        let preview = |args| node.run(IPVS, in_check_mode(&args));
        assert_eq!(preview(json!({}))["connections"], counts(0, 3));
        let hazards = || node.run(INFO, json!({}))["hazards"].take();
        assert!(!hazards().to_string().contains("would be cut"));
        for (change, expected, reason) in [
            (
                "ip link add ovn-k8s-mp0 type dummy",
                counts(2, 1),
                "ovn-k8s-mp0",
            ),
            (
                "ip link add antrea-gw0 type dummy",
                counts(2, 1),
                "antrea-gw0",
            ),
            ("conntrack -D -s 10.233.70.2", counts(1, 2), "no entry"),
            (NO_TABLES, counts(0, 3), "refuses the nftables table"),
        ] {
            node.sh(change);
            let result = preview(keeping(json!({})));
            assert_eq!(result["connections"], expected, "{change}");
            assert_says(&result["warnings"], &[reason]);
        }
        let hazards = hazards();
        for change in ["remove", "iptables", "nftables"] {
            let warnings = &hazards[change]["warnings"];
            assert_says(warnings, &["would be cut", "refuses the nftables table"]);
        }
        assert_eq!(
            node.run(IPVS, keeping(json!({})))["connections"],
            counts(0, 3)
        );
        assert_eq!(node.sh(REMAINS), "table ip unproxy-trial\n");
    });
}

/// It gets no conntrack entry, since no rule of this node needs one any more.
#[test]
#[ignore = "needs the guest"]
fn a_handshake_that_only_ipvs_remembers_is_no_lost_connection() {
    const NO_ANSWERS: &str =
        "nft 'table ip lossy { chain in { type filter hook prerouting priority -300
        iifname servers drop; }; }'";
    on_new_node("nft", |node| {
        let _open = small_node(node);
        node.sh(NO_ANSWERS);
        let (web, patience) = (WEB.parse().unwrap(), Duration::from_secs(1));
        Pod.make(|| Ok(TcpStream::connect_timeout(&web, patience).unwrap_err()));
        assert_says(&json!(node.sh("ipvsadm -Lnc")), &["SYN_RECV"]);
        let result = node.run(IPVS, in_check_mode(&keeping(json!({}))));
        assert_eq!(result["connections"], counts(3, 0));
    });
}

/// The other mode, without a `clusterCIDR`, translates and does not masquerade.
#[test]
#[ignore = "needs the guest"]
fn the_host_reaches_services_while_two_modes_overlap() {
    const OTHER_MODE: &str = "nft 'table ip other { chain out { type nat hook output priority -100
        ip daddr 10.233.0.20 dnat to 10.233.64.12; }; }'
        ip -n servers route add unreachable 10.233.0.0/18";
    on_new_node("nft", |node| {
        let network = Network::around(node);
        node.sh(&format!(
            "{SMALL_NODE}{SYSCTLS}; nft delete table ip old; {OTHER_MODE}"
        ));
        let unanswered = TcpStream::connect_timeout(&WEB.parse().unwrap(), Duration::from_secs(2));
        assert!(unanswered.is_err());
        masquerade_the_host(Mode::Nftables, PATIENCE).unwrap();
        close(network.open(&[(Host, WEB)]));

        let stays = keeping(json!({"keep_mode": "ipvs"}));
        assert_eq!(node.run(IPVS, stays.clone())["changed"], false);
        assert_eq!(
            node.run(NETFILTER, stays)["removed"],
            json!({"connection_tables": 1})
        );
    });
}

/// With the services gone and no entry made, with the device gone, and at seeded moments.
#[test]
#[ignore = "needs the guest"]
fn a_killed_carry_ends_its_pause_and_the_next_run_finishes() {
    let args = keeping(json!({}));
    let has_owned_tables = unproxy::kernel::modules::is_at_least((5, 13));
    let can_change = |call: Call| call.message.is_some() || call.is_rename();
    let (mut moments, mut first_change) = (Vec::new(), None);
    on_new_node("nft", |node| {
        let _open = small_node(node);
        Traced::start(node, IPVS, &args).run_until(|call| {
            if call.message == Some(Call::NFT_BATCH) {
                first_change.get_or_insert(moments.len());
            }
            moments.extend(can_change(call).then_some(call.message));
            false
        });
    });
    let creation = moments
        .iter()
        .enumerate()
        .filter(|(_, it)| **it == Some(Call::FLOW_CREATE))
        // The trial entry's call has two moments.
        .nth(2)
        .unwrap()
        .0;
    let link_gone = moments
        .iter()
        .rposition(|it| *it == Some(nix::libc::RTM_DELLINK))
        .unwrap();
    let mut others: Vec<_> = (first_change.unwrap()..link_gone).collect();
    let seed = nix::sys::utsname::uname().unwrap().release().len() as u64;
    fastrand::Rng::with_seed(seed).shuffle(&mut others);
    let kills = std::env::var("UNPROXY_KILLS").map_or(3, |it| it.parse().unwrap());
    for moment in [creation, link_gone]
        .into_iter()
        .chain(others.into_iter().take(kills))
    {
        println!("kill at moment {moment} of {}", moments.len());
        on_new_node("nft", |node| {
            let (network, connections) = small_node(node);
            let (mut run, mut seen) = (Traced::start(node, IPVS, &args), 0);
            assert!(run.run_until(|call| {
                seen += usize::from(can_change(call));
                seen > moment
            }));
            run.kill();
            let tables = node.sh("nft list ruleset");
            let has_ended = !tables.contains("pause") && !tables.contains("gate");
            assert!(
                has_ended || !has_owned_tables && tables.contains("timeout 2m"),
                "{tables}"
            );
            close(network.open(&[(Pod, "10.233.64.12:80")]));

            assert_eq!(node.run(IPVS, args.clone())["connections"]["lost"], 0);
            assert_eq!(broken(&connections), [""; 0]);
            close(connections);
            node.run(IPVS, args.clone());
            let left = node.sh(&format!("{REMAINS}; ipvsadm -Sn; ip link show type dummy"));
            assert_eq!(left, "");
        });
    }
}
