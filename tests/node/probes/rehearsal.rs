use std::net::UdpSocket;
use std::process::Stdio;
use std::time::Duration;

use unproxy::node::carry::clear_the_way;
use unproxy::node::probe::{Limits, rehearse};
use unproxy::rollout::probe::{AddressKind, Probe, Rehearsal};

use super::network::*;
use crate::support::network::during;
use crate::support::{Node, on_new_node};

const RULESET: &str = "nft -s list ruleset 2>/dev/null";

fn in_each_mode(test: impl Fn(&Node, &Network, &Neighbour) + Sync) {
    let native = in_nftables();
    for (backend, rules) in [
        ("nft", IN_IPTABLES),
        ("legacy", IN_IPTABLES),
        ("nft", &native),
    ] {
        on_new_node(backend, |node| {
            let (network, pod) = (Network::new(node), Neighbour::pod(node, 1));
            node.sh(rules);
            test(node, &network, &pod);
        });
    }
}

#[track_caller]
pub fn would_break(probes: &[Probe]) -> Vec<Probe> {
    match rehearse(probes, LIMITS, None).unwrap() {
        Rehearsal::Passed => Vec::new(),
        Rehearsal::Failed(outcomes) => failed(&outcomes),
        Rehearsal::NotRehearsed(why) => panic!("{why}"),
    }
}

#[track_caller]
pub fn why_not(probes: &[Probe]) -> String {
    match rehearse(probes, LIMITS, None).unwrap() {
        Rehearsal::NotRehearsed(why) => why,
        other => panic!("{other:?}"),
    }
}

#[test]
fn it_names_what_the_replacement_does_not_serve() {
    in_each_mode(|node, _, _| {
        let (all, before) = (probes(&ALL), node.sh(RULESET));
        assert_eq!(would_break(&all), all);
        assert_eq!(node.sh(RULESET), before);

        node.sh(&serving("stand-in", -110));
        assert_eq!(would_break(&all), []);
        node.sh("nft insert rule inet stand-in services meta nfproto ipv6 udp dport 53 return");
        assert_eq!(would_break(&all), probes(&[DNS6]));
        node.sh("nft flush chain inet stand-in prerouting");
        assert_eq!(would_break(&all), all[3..]);
    });
}

#[test]
fn a_replacement_behind_netfilter_passes() {
    in_each_mode(|node, network, _| {
        network.server.sh(node, &serving("stand-in", -110));
        assert_eq!(would_break(&probes(&ALL)), []);
    });
}

#[test]
fn a_replacement_that_is_hidden_too_is_not_judged() {
    in_each_mode(|node, _, _| {
        for priority in [-101, 10] {
            node.sh(&serving("late", priority));
            assert!(why_not(&probes(&ALL)).contains("the chain services of the table late"));
            node.sh("nft delete table inet late");
        }
        node.sh("ipt -t nat -N OTHER; ipt -t nat -I OUTPUT -j OTHER
            ipt -t nat -A OTHER -d 10.96.0.80 -p tcp --dport 80 -j DNAT --to 10.244.0.2:8080");
        assert!(why_not(&probes(&[WEB])).contains("the chain OTHER of the table nat"));
        // A rule that leaves the destination alone can serve nothing.
        node.sh("ipt -t nat -A OTHER -j MARK --set-mark 1");
        assert_eq!(would_break(&probes(&[WEB, DNS])), probes(&[DNS]));
    });
}

#[test]
fn antreas_rule_for_node_ports_excuses_nothing_else() {
    in_each_mode(|node, _, _| {
        node.sh("ipset create ANTREA-NODEPORT-IP hash:ip,port
            ipt -t nat -N ANTREA-OUTPUT; ipt -t nat -I OUTPUT -j ANTREA-OUTPUT
            ipt -t nat -A ANTREA-OUTPUT -m set --match-set ANTREA-NODEPORT-IP dst,dst \\
                -j DNAT --to 169.254.0.252");
        let mut web = probes(&[WEB]);
        assert_eq!(would_break(&web), web);
        web.iter_mut()
            .for_each(|it| it.target.kind = AddressKind::NodePort);
        assert!(why_not(&web).contains("the chain ANTREA-OUTPUT"));
    });
}

#[test]
fn a_route_from_an_earlier_switch_is_not_blamed_on_the_replacement() {
    on_new_node("nft", |node| {
        let network = Network::new(node);
        node.sh(IN_IPTABLES);
        network.server.sh(node, &serving("stand-in", -110));
        node.sh("ip link add bpfin.cali type veth peer bpfout.cali
            ip route add local 10.96.0.80 dev lo proto 117 metric 117117 src 10.244.0.1");
        let from_host = &probes(&[WEB])[..1];
        let socket = UdpSocket::bind("10.96.0.80:0").unwrap();
        socket.connect(WEB).unwrap();
        clear_the_way(Duration::ZERO).unwrap();
        assert!(why_not(from_host).contains("a local route keeps that address"));
        drop(socket);
        clear_the_way(Duration::ZERO).unwrap();
        assert_eq!(would_break(from_host), []);
    });
}

#[test]
fn what_has_stopped_answering_is_not_blamed_on_the_replacement() {
    on_new_node("nft", |node| {
        let _network = Network::new(node);
        node.sh(IN_IPTABLES);
        let _pod = Neighbour::pod(node, 1);
        node.sh(&serving("stand-in", -110));
        assert_eq!(would_break(&probes(&[WEB, "10.96.0.81:80"])), []);
        assert!(why_not(&probes(&["10.96.0.81:80"])).contains("stopped answering"));
    });
}

#[test]
fn the_host_alone_does_not_pass_for_a_pod_that_has_gone() {
    on_new_node("nft", |node| {
        let _network = Network::new(node);
        node.sh(IN_IPTABLES);
        let both = probes(&[WEB]);
        assert_eq!(would_break(&both), both[..1]);
        node.sh(&serving("stand-in", -110));
        assert!(why_not(&both).contains("the pod to probe from has gone"));
    });
}

#[test]
fn addresses_that_come_and_go_meanwhile_do_not_spoil_it() {
    const MANY_ADDRESSES: &str = "ip link add kube-ipvs0 type bridge
        printf 'address add %s/32 dev kube-ipvs0\n' 10.97.{0..11}.{0..249} | ip -batch -";
    const CHURN: &str = "for n in {1..20}; do
        ip address add 10.98.0.1/32 dev lo; ip address delete 10.98.0.1/32 dev lo; done";
    on_new_node("nft", |node| {
        let _network = Network::new(node);
        node.sh(IN_IPTABLES);
        node.sh(MANY_ADDRESSES);
        let from_host = &probes(&[WEB])[..1];
        let rehearse = || (0..5).for_each(|_| assert_eq!(would_break(from_host), from_host));
        during(|| drop(node.sh(CHURN)), rehearse);
    });
}

/// Without retries, from each port that a probe may have had.
fn ask_from_every_port() {
    for port in 40000..40002 {
        let client = UdpSocket::bind(("0.0.0.0", port)).unwrap();
        client.set_read_timeout(Some(LIMITS.timeout)).unwrap();
        client.connect(DNS).unwrap();
        client.send(b"?").unwrap();
        client.recv(&mut [0]).unwrap();
    }
}

const TWO_PORTS: &str = "sysctl -qw net.ipv4.ip_local_port_range='40000 40001'";
const TO_BE_KILLED: &str = "UNPROXY_TEST_TO_BE_KILLED";

#[test]
fn a_kill_leaves_no_table_and_nothing_that_a_later_client_would_meet() {
    if std::env::var_os(TO_BE_KILLED).is_some() {
        let timeout = Duration::from_secs(300);
        rehearse(&probes(&[DNS]), Limits { timeout, ..LIMITS }, None).unwrap();
        return;
    }
    on_new_node("nft", |node| {
        let (network, pod) = (Network::new(node), Neighbour::pod(node, 1));
        node.sh(IN_IPTABLES);
        node.sh(TWO_PORTS);
        pod.sh(node, TWO_PORTS);
        let silence = "nft insert rule inet gateway in ip daddr 10.96.0.10 drop";
        network.server.sh(node, silence);
        let before = node.sh(RULESET);

        let name = "probes::rehearsal::a_kill_leaves_no_table";
        let mut command = node.command(std::env::current_exe().unwrap());
        command
            .arg(name)
            .env(TO_BE_KILLED, "1")
            .stdout(Stdio::null());
        let mut rehearsing = command.spawn().unwrap();
        let during = node.sh(&format!(
            "timeout 200 sh -c 'until [ $(conntrack -L -d 10.96.0.10 | wc -l) = 2 ]; do sleep 0.1; done'
            {RULESET}"
        ));
        // Another pod may have the very port that is hidden for this one.
        Neighbour::pod(node, 2).inside(ask_from_every_port);
        rehearsing.kill().unwrap();
        rehearsing.wait().unwrap();

        assert!(
            during.contains("10.244.1.2 . 10.96.0.10 . udp . 4000"),
            "{during}"
        );
        assert_eq!(node.sh(RULESET), before);
        ask_from_every_port();
        pod.inside(ask_from_every_port);
    });
}
