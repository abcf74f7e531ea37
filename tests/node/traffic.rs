//! Counting a node's real connections, beside rules in the shape of kube-proxy's.

use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use serde_json::json;
use unproxy::node::probe;
use unproxy::node::traffic::{self, Listener, Timing};
use unproxy::ownership::Ranges;
use unproxy::rollout::traffic::Heard;

use crate::probes::network::*;
use crate::support::*;

const NODE_PORT: &str = "10.244.2.1:30080";
const HEALTHZ: &str = "10.244.2.1:10256";
const TIMING: Timing = Timing {
    window: Duration::ZERO,
    longest: Duration::ZERO,
    grace: Duration::from_millis(100),
};

const NODE_PORT_RULES: &str = "
    ipt -t nat -N KUBE-NODEPORTS
    ipt -t nat -A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
    ipt -t nat -A KUBE-NODEPORTS -p tcp --dport 30080 -j KUBE-SEP-AAAAAAAAAAAAAAAA
";

/// `ALL`, with the maps by which nftables mode lists its Services.
const IN_NFTABLES: &str = "
    fill() {
        nft -f - <<< \"table $1 kube-proxy {
            chain endpoint { meta l4proto { tcp, udp } dnat to $5:8080; }
            map service-ips {
                type $2 . inet_proto . inet_service : verdict
                elements = { $3 . tcp . 80 : goto endpoint, $4 . udp . 53 : goto endpoint }
            }
            set cluster-ips { type $2; elements = { $3, $4 }; }
            chain services { $1 daddr . meta l4proto . th dport vmap @service-ips; }
            chain output { type nat hook output priority -100; jump services; }
            chain prerouting { type nat hook prerouting priority -100; jump services; }
        }\"
    }
    fill ip ipv4_addr 10.96.0.80 10.96.0.10 10.244.0.2
    fill ip6 ipv6_addr fd00:96::80 fd00:96::10 [fd00:244::2]
";

/// A node with a pod, and with a host that is routed through it.
pub struct Scene {
    pub pod: Neighbour,
    pub outsider: Neighbour,
    _network: Network,
}

impl Scene {
    pub fn new(node: &Node, rules: &str) -> Self {
        let scene = Self {
            _network: Network::new(node),
            pod: Neighbour::pod(node, 1),
            outsider: Neighbour::host(node, 2),
        };
        node.sh(rules);
        // Once, so that no later packet waits for a neighbour's address.
        assert!(scene.everybody_asks(&ALL));
        scene
    }

    pub fn everybody_asks(&self, addresses: &[&str]) -> bool {
        let ask_all = || addresses.iter().filter(|it| !ask(it)).count() == 0;
        ask_all() & self.pod.inside(ask_all) & self.outsider.inside(ask_all)
    }
}

/// One connection, as any program makes it. Port 53 is asked over UDP.
pub fn ask(address: &str) -> bool {
    ask_within(address, Duration::from_secs(5))
}

fn ask_within(address: &str, time: Duration) -> bool {
    let address: SocketAddr = address.parse().unwrap();
    if address.port() != 53 {
        return TcpStream::connect_timeout(&address, time).is_ok();
    }
    let socket = UdpSocket::bind("[::]:0").unwrap();
    socket.set_read_timeout(Some(time)).unwrap();
    socket.connect(address).unwrap();
    socket.send(b"?").is_ok() && socket.recv(&mut [0; 16]).is_ok()
}

fn ask_in_vain(address: &str) {
    for _ in 0..2 {
        assert!(!ask_within(address, Duration::from_millis(50)));
    }
}

pub fn start() -> Listener {
    Listener::start(&Ranges::default()).unwrap().unwrap()
}

fn heard(listener: &Listener) -> Heard {
    listener.heard_in(Duration::ZERO).unwrap()
}

pub fn relying(listener: &Listener) -> Vec<String> {
    let clients = listener.reliance(&heard(listener)).unwrap().clients;
    let lines = clients
        .iter()
        .map(|it| format!("{} {} {}", it.source, it.portal, it.connections));
    let mut lines = Vec::from_iter(lines);
    lines.sort();
    lines
}

/// Each silent group, and whether nothing on the node served it.
pub fn silent(listener: &Listener) -> Vec<(String, bool)> {
    let (_, silent) = listener.compare(TIMING).unwrap();
    let describe = silent
        .iter()
        .map(|it| (it.group.to_string(), it.is_unserved));
    describe.collect()
}

/// With `rules` serving `ALL`, beside a replacement that leaves out one client of each kind.
pub fn check_who_is_found(node: &Node, rules: &str) {
    let scene = Scene::new(node, rules);
    node.sh(&serving("stand-in", -110));
    let mut listener = start();
    assert!(scene.everybody_asks(&ALL));
    assert_eq!(relying(&listener), [""; 0]);
    let counts = heard(&listener).counts();
    assert_eq!((counts.seen, counts.answered), (12, 12));

    node.sh("nft -f - <<< '
        insert rule inet stand-in services iifname to2 ip daddr 10.96.0.80 return
        insert rule inet stand-in services iifname to1 ip6 daddr fd00:96::10 return
        insert rule inet stand-in output ip daddr 10.96.0.10 return'");
    listener.restart().unwrap();
    assert!(scene.everybody_asks(&ALL) && scene.everybody_asks(&[WEB]));
    let probed = probe::run(&probes(&ALL), LIMITS, None).unwrap();
    assert_eq!(probed.answered().count(), 8);
    let expected = [
        "host 10.244.2.2 tcp 10.96.0.80:80 2",
        "pod fd00:244:1::2 udp [fd00:96::10]:53 1",
        "the node itself udp 10.96.0.10:53 1",
    ];
    assert_eq!(relying(&listener), expected);
    assert_eq!(heard(&listener).counts().seen, 15);
}

#[test]
fn only_the_clients_that_the_replacement_leaves_to_kube_proxy_are_found() {
    for (backend, rules) in [
        ("nft", IN_IPTABLES),
        ("legacy", IN_IPTABLES),
        ("nft", IN_NFTABLES),
    ] {
        on_new_node(backend, |node| check_who_is_found(node, rules));
    }
}

#[test]
fn a_node_port_counts_and_a_service_that_has_lost_its_endpoints_does_not() {
    on_new_node("nft", |node| {
        let scene = Scene::new(node, &format!("{IN_IPTABLES}{NODE_PORT_RULES}"));
        let listener = start();
        node.sh("ipt -t nat -D KUBE-SERVICES 1");
        scene.pod.inside(|| ask_in_vain(WEB));
        assert!(scene.outsider.inside(|| ask(NODE_PORT)));
        assert_eq!(
            relying(&listener),
            ["host 10.244.2.2 tcp 10.244.2.1:30080 1"]
        );
        let counts = heard(&listener).counts();
        assert_eq!((counts.seen, counts.answered), (3, 1));
    });
}

#[test]
fn a_replacement_that_acts_after_kube_proxy_is_a_blind_spot_and_no_finding() {
    let device = |name| format!("ip link add {name} type bridge");
    for (replacement, found, words) in [
        (serving("late", -90), 0, "the table late"),
        (device("kube-dummy-if"), 0, "kube-router"),
        (device("antrea-gw0"), 0, "Antrea"),
        (device("bpfin.cali"), 2, "Calico"),
    ] {
        on_new_node("nft", |node| {
            let scene = Scene::new(node, &format!("{IN_IPTABLES}{replacement}"));
            let listener = start();
            assert!(scene.everybody_asks(&[WEB]));
            let reliance = listener.reliance(&heard(&listener)).unwrap();
            assert_eq!(reliance.clients.len(), found, "{words}");
            assert_says(&json!(reliance.blind_spots), &[words]);
        });
    }
}

#[test]
fn a_comparison_tells_a_lost_service_from_a_dead_pod() {
    on_new_node("nft", |node| {
        let scene = Scene::new(node, &format!("{IN_IPTABLES}{NODE_PORT_RULES}"));
        let mut listener = start();
        assert!(scene.everybody_asks(&[WEB, DNS6, NODE_PORT]));
        listener.keep_as_baseline(&heard(&listener)).unwrap();

        let mut listener = Listener::resume(&Ranges::default()).unwrap().unwrap();
        listener.restart().unwrap();
        assert!(scene.everybody_asks(&[WEB, WEB, DNS6, DNS6]));
        assert_eq!(silent(&listener), []);

        // conntrack keeps neither: one is reset at once, and the other is dropped on its way.
        node.sh("ipt -t nat -F KUBE-NODEPORTS; ip6t -A FORWARD -i to1 -j DROP");
        listener.disregard_the_past().unwrap();
        scene.outsider.inside(|| ask_in_vain(NODE_PORT));
        scene.pod.inside(|| ask_in_vain(DNS6));
        scene.pod.inside(|| ask_in_vain(WEB6));
        let of_outsider = "2 connections of host 10.244.2.2 to tcp 10.244.2.1:30080";
        let of_pod = "2 connections of pod fd00:244:1::2 to udp [fd00:96::10]:53";
        assert_eq!(
            silent(&listener),
            [(of_outsider.into(), true), (of_pod.into(), false)]
        );

        let (_, both) = listener.compare(TIMING).unwrap();
        node.sh("ip6t -F FORWARD");
        assert!(scene.pod.inside(|| ask(DNS6)));
        let blamed = listener.blame(both, Duration::ZERO).unwrap();
        assert!(matches!(&blamed[..], [it] if it.group.to_string() == of_pod));
    });
}

#[test]
fn conntrack_shows_a_routed_client_and_like_the_listener_who_polls_the_nodes_health() {
    on_new_node("nft", |node| {
        let scene = Scene::new(node, IN_IPTABLES);
        let server = std::net::TcpListener::bind("0.0.0.0:10256").unwrap();
        let listener = start();
        thread::scope(|scope| {
            scope.spawn(|| server.incoming().take(6).for_each(drop));
            assert!(scene.everybody_asks(&[HEALTHZ, HEALTHZ]));
        });
        let heard = heard(&listener);
        assert_eq!(json!(heard.pollers()), json!(["10.244.2.2"]));
        assert_eq!(heard.counts().seen, 0);

        let warnings = || node.run(INFO, json!({}))["hazards"]["remove"]["warnings"].clone();
        let routed = "host 10.244.2.2 to tcp 10.96.0.80:80";
        assert_says(&warnings(), &["10.244.2.2 polls", routed]);
        assert!(!warnings().to_string().contains("10.244.1.2"));
        node.sh(&serving("stand-in", -110));
        assert!(!warnings().to_string().contains(routed));
    });
}

#[test]
fn a_crowd_is_counted_though_it_cannot_be_listed() {
    const CLIENTS: u32 = 5000;
    on_new_node("nft", |node| {
        let scene = Scene::new(node, IN_IPTABLES);
        scene
            .outsider
            .sh(node, "ip route add local 100.64.0.0/16 dev lo");
        node.sh(
            "ip route add 100.64.0.0/16 via 10.244.2.2; ipt -A FORWARD -s 100.64.0.0/16 -j DROP",
        );
        let listener = start();
        scene.outsider.inside(|| {
            for number in 1..=CLIENTS {
                let source = std::net::Ipv4Addr::from_bits(0x6440_0000 + number);
                let socket = UdpSocket::bind((source, 0)).unwrap();
                socket.send_to(b"?", DNS).unwrap();
            }
        });
        assert!(scene.pod.inside(|| ask(WEB)));
        let counts = heard(&listener).counts();
        assert_eq!((counts.seen, counts.answered), (u64::from(CLIENTS) + 1, 1));
        assert!(
            (900..CLIENTS.into()).contains(&counts.unnamed),
            "{counts:?}"
        );
        let late = "more clients than can be listed tcp 10.96.0.80:80 1";
        assert!(relying(&listener).contains(&late.into()));
    });
}

#[test]
fn a_client_is_found_among_many_services_and_a_saved_copy_loads_on_top() {
    on_new_node("nft", |node| {
        let scene = Scene::new(node, IN_NFTABLES);
        node.sh(
            "elements=$(printf '10.96.0.80 . tcp . %d : goto endpoint, ' {1..1500})
            nft -f - <<< \"add element ip kube-proxy service-ips { $elements }\"",
        );
        let listener = start();
        assert!(scene.pod.inside(|| ask("10.96.0.80:1500")));
        assert_eq!(relying(&listener).len(), 1);
        node.sh(
            "nft list set ip unproxy-traffic services | sed s/10.96.0.80/10.96.1.2/ | nft -f -",
        );
    });
}

#[test]
fn what_a_killed_run_leaves_can_be_saved_and_loaded_and_goes_with_a_purge() {
    on_new_node("nft", |node| {
        let scene = Scene::new(node, IN_IPTABLES);
        let left = || node.sh("nft list tables | grep unproxy || true; ls /run/unproxy");
        drop(start());
        assert!(scene.everybody_asks(&ALL));
        node.sh("for it in ip ip6; do
            nft list table $it unproxy-traffic >/run/saved
            nft delete table $it unproxy-traffic; nft -f /run/saved
        done");
        assert!(traffic::stop().unwrap());
        assert_eq!(left(), "");

        drop(start());
        node.sh(&format!(
            "cp {FIXTURES}/traffic-1.json /run/unproxy/traffic-*.json"
        ));
        assert!(Listener::resume(&Ranges::default()).unwrap().is_some());
        node.run(NETFILTER, in_check_mode(&json!({})));
        assert_eq!(left().lines().count(), 3);
        node.run(NETFILTER, json!({}));
        assert_eq!(left(), "");
        assert!(Listener::resume(&Ranges::default()).unwrap().is_none());
    });
}
