use std::net::UdpSocket;
use std::process::Stdio;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use unproxy::node::probe::{Limits, find_unsteady, run};
use unproxy::rollout::probe::{Origin, Probe, Probed};

use super::network::*;
use crate::support::{Node, on_new_node};

const IMPATIENT: Limits = Limits {
    attempts: 1,
    timeout: Duration::from_secs(2),
};

fn served(test: impl FnOnce(&Node, &Network) + Send) {
    on_new_node("nft", |node| {
        let network = Network::new(node);
        node.sh(IN_IPTABLES);
        test(node, &network);
    });
}

fn pod_address(probed: &Probed) -> String {
    probed.pod.as_ref().unwrap().addresses[0].to_string()
}

fn refuse(node: &Node, source: &str) {
    node.sh(&format!(
        "ipt -A FORWARD -s {source} -p tcp -j REJECT --reject-with tcp-reset"
    ));
}

#[test]
fn host_and_pod_reach_both_families_and_send_no_payload() {
    served(|node, network| {
        let _pod = Neighbour::pod(node, 1);
        let dead = ["10.96.0.81:80", "10.96.0.11:53"];
        let probed = run(&probes(&[&ALL[..], &dead].concat()), LIMITS, None).unwrap();
        assert_eq!(probed.outcomes.len(), 12);
        assert_eq!(failed(&probed.outcomes), probes(&dead));
        assert_eq!(probed.not_verified, [""; 0]);
        assert_eq!(pod_address(&probed), "10.244.1.2");
        while network.seen.connections.load(Relaxed) < 4 {
            std::thread::yield_now();
        }
        assert_eq!(network.seen.payload.load(Relaxed), 0);

        run(&probes(&[DNS]), LIMITS, None).unwrap();
        let question =
            b"\0\x01\0\0\0\0\0\0\x0210\x010\x0296\x0210\x07in-addr\x04arpa\0\0\x0c\0\x01";
        assert_eq!(network.seen.query.lock().unwrap()[4..], *question);
    });
}

#[test]
fn one_lucky_answer_does_not_count() {
    served(|node, _| {
        let _pod = Neighbour::pod(node, 1);
        let every_other = "-m statistic --mode nth --every 2 --packet 1";
        node.sh(&format!(
            "ipt -A FORWARD -p tcp --syn {every_other} -j REJECT --reject-with tcp-reset"
        ));
        let mut probed = run(&probes(&[WEB, WEB6]), LIMITS, None).unwrap();
        assert_eq!(probed.answered().count(), 4);
        find_unsteady(&mut probed).unwrap();
        assert_eq!(probed.answered().count(), 3);
        let line = "10.96.0.80:80 from a pod: only some connections were answered";
        assert!(probed.not_verified[0].starts_with(line), "{probed:?}");
    });
}

#[test]
fn only_a_plain_pod_of_this_node_is_used() {
    served(|node, _| {
        let _container = Neighbour::host(node, 1);
        let elsewhere = Neighbour::uncabled_pod(node);
        elsewhere.sh(
            node,
            "ip link add eth0 up type veth; ip address add 10.9.0.2/24 dev eth0",
        );
        let probed = run(&probes(&[WEB]), LIMITS, None).unwrap();
        assert_eq!(probed.not_verified, ["from a pod: none runs on this node"]);
        assert_eq!((probed.outcomes.len(), probed.pod), (1, None));

        let meshed = [(2, "nft"), (3, "legacy")].map(|(number, backend)| {
            let pod = Neighbour::pod(node, number);
            let rule = "-t nat -A OUTPUT -p tcp -j REDIRECT --to-ports 15001";
            pod.sh(node, &format!("iptables-{backend} {rule}"));
            pod
        });
        let probed = run(&probes(&[WEB]), LIMITS, None).unwrap();
        assert!(
            probed.not_verified[0].contains("nat rules of its own"),
            "{probed:?}"
        );

        let _plain = Neighbour::pod(node, 4);
        let probed = run(&probes(&[WEB]), LIMITS, None).unwrap();
        assert_eq!(pod_address(&probed), "10.244.4.2");
        drop(meshed);
    });
}

/// A copy of `cat` stands in for the responder.
#[test]
fn ciliums_health_namespace_is_no_pod() {
    served(|node, _| {
        let health = Neighbour::pod(node, 1);
        let _plain = Neighbour::pod(node, 2);
        let chosen = || pod_address(&run(&probes(&[WEB]), LIMITS, None).unwrap());
        assert_eq!(chosen(), "10.244.1.2");

        let program = "/run/cilium-health-responder";
        node.sh(&format!("cp /bin/cat {program}"));
        let mut command = node.command(program);
        command.stdin(Stdio::piped());
        let mut responder = health.inside(|| command.spawn().unwrap());
        assert_eq!(chosen(), "10.244.2.2");
        responder.wait().unwrap();
    });
}

#[test]
fn a_pod_without_the_family_cannot_verify_it() {
    served(|node, _| {
        let older = Neighbour::pod(node, 1);
        older.sh(node, "ip address del fd00:244:1::2/64 dev eth0");
        let probed = run(&probes(&[WEB, WEB6]), LIMITS, None).unwrap();
        assert_eq!(
            (probed.outcomes.len(), failed(&probed.outcomes)),
            (3, vec![])
        );
        let line = "[fd00:96::80]:80 from a pod: the pod has no address of that family";
        assert_eq!(probed.not_verified, [line]);

        let _dual = Neighbour::pod(node, 2);
        let probed = run(&probes(&[WEB, WEB6]), LIMITS, None).unwrap();
        assert_eq!(pod_address(&probed), "10.244.2.2");
    });
}

#[test]
fn the_same_pod_is_used_while_it_lives_and_no_other_is_blamed() {
    served(|node, _| {
        let _blocked = Neighbour::pod(node, 1);
        refuse(node, "10.244.1.2");
        let open = Neighbour::pod(node, 2);
        let web = probes(&[WEB]);
        let before = run(&web, LIMITS, None).unwrap();
        assert_eq!(pod_address(&before), "10.244.2.2");
        assert_eq!(failed(&before.outcomes), []);

        let newer = Neighbour::pod(node, 3);
        refuse(node, "10.244.2.2");
        let after = run(&web, LIMITS, before.pod.as_ref()).unwrap();
        assert_eq!(
            (failed(&after.outcomes), &after.pod),
            (web[1..].to_vec(), &before.pod)
        );

        drop(open);
        let after = run(&web, LIMITS, before.pod.as_ref()).unwrap();
        assert_eq!((after.outcomes.len(), failed(&after.outcomes)), (2, vec![]));

        drop(newer);
        let after = run(&web, LIMITS, before.pod.as_ref()).unwrap();
        assert_eq!((after.outcomes.len(), failed(&after.outcomes)), (1, vec![]));
        assert!(after.not_verified[0].contains("has ended"), "{after:?}");
    });
}

#[test]
fn an_old_conntrack_entry_answers_no_query() {
    served(|node, _| {
        node.sh("sysctl -qw net.ipv4.ip_local_port_range='40000 40003'");
        for port in 40000..40003 {
            let client = UdpSocket::bind(("0.0.0.0", port)).unwrap();
            client.send_to(b"?", DNS).unwrap();
            client.recv(&mut [0]).unwrap();
        }
        node.sh("ipt -t nat -F KUBE-SERVICES");
        for _ in 0..8 {
            let probed = run(&probes(&[DNS])[..1], LIMITS, None).unwrap();
            assert_eq!(failed(&probed.outcomes).len(), 1);
        }
    });
}

#[test]
fn thousands_answer_and_thousands_that_do_not_hide_no_other() {
    served(|node, _| {
        node.sh("ipt -t nat -A OUTPUT -d 10.97.0.0/16 -p tcp -j DNAT --to 10.244.0.2:8080");
        let one = |number: u32| Probe {
            origin: Origin::Host,
            ..probes(&[&format!("10.97.{}.{}:80", number >> 8, number & 255)]).remove(0)
        };
        let many: Vec<_> = (0..5000).map(one).collect();
        let probed = run(&many, LIMITS, None).unwrap();
        assert_eq!(
            (probed.outcomes.len(), failed(&probed.outcomes)),
            (5000, vec![])
        );

        node.sh("ipt -A OUTPUT -j DROP");
        let probed = run(&many, IMPATIENT, None).unwrap();
        assert_eq!(failed(&probed.outcomes).len(), 5000);
    });
}
