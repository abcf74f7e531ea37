//! The node's neighbours: pods, and a host with the server behind every Service.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::net::{TcpListener, UdpSocket};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use unproxy::node::probe::Limits;
use unproxy::rollout::probe::{AddressKind, Origin, Outcome, Probe, Protocol, Target};

use crate::support::Node;

pub const LIMITS: Limits = Limits {
    attempts: 1,
    timeout: Duration::from_secs(20),
};

pub const WEB: &str = "10.96.0.80:80";
pub const DNS: &str = "10.96.0.10:53";
pub const WEB6: &str = "[fd00:96::80]:80";
pub const DNS6: &str = "[fd00:96::10]:53";
pub const ALL: [&str; 4] = [WEB, DNS, WEB6, DNS6];

/// Each from the host and from a pod. Port 53 is asked over UDP.
pub fn probes(addresses: &[&str]) -> Vec<Probe> {
    let probe = |origin, address: &str| Probe {
        origin,
        target: Target {
            address: address.parse().unwrap(),
            protocol: [Protocol::Tcp, Protocol::Dns][usize::from(address.ends_with(":53"))],
            kind: AddressKind::Cluster,
            service: None,
            local: false,
            required: false,
        },
    };
    let from = |origin| addresses.iter().map(move |it| probe(origin, it));
    from(Origin::Host).chain(from(Origin::Pod)).collect()
}

pub fn failed(outcomes: &[Outcome]) -> Vec<Probe> {
    let failed = outcomes.iter().filter(|it| it.error.is_some());
    failed.map(|it| it.probe.clone()).collect()
}

/// A network namespace, held by a process that ends with this value.
pub struct Neighbour(Child);

impl Neighbour {
    pub fn pod(node: &Node, number: u8) -> Self {
        Self::uncabled_pod(node).cabled(node, number)
    }

    pub fn host(node: &Node, number: u8) -> Self {
        Self::start(node, |_| {}).cabled(node, number)
    }

    pub fn uncabled_pod(node: &Node) -> Self {
        Self::start(node, |command| {
            command.env("KUBERNETES_SERVICE_HOST", "10.96.0.1");
            command.args(["--pid", "--fork"]);
        })
    }

    /// The node is 10.244.N.1 and fd00:244:N::1 to it, and it has .2 and ::2.
    fn cabled(self, node: &Node, number: u8) -> Self {
        let pid = self.0.id();
        node.sh(&format!(
            "ip link add to{number} up type veth peer eth0 netns {pid}
            ip address add 10.244.{number}.1/24 dev to{number}
            ip address add fd00:244:{number}::1/64 dev to{number} nodad"
        ));
        self.sh(
            node,
            &format!(
                "ip link set lo up; ip link set eth0 up
                ip address add 10.244.{number}.2/24 dev eth0
                ip address add fd00:244:{number}::2/64 dev eth0 nodad
                ip route add default via 10.244.{number}.1
                ip route add default via fd00:244:{number}::1"
            ),
        );
        self
    }

    fn start(node: &Node, isolate: fn(&mut std::process::Command)) -> Self {
        let mut command = node.command("unshare");
        command.env_remove("KUBERNETES_SERVICE_HOST").arg("--net");
        isolate(&mut command);
        let script = "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad; echo; exec cat";
        command.args(["sh", "-c", script]);
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = started.unwrap();
        let mut output = BufReader::new(child.stdout.as_mut().unwrap());
        assert_eq!(output.read_line(&mut String::new()).unwrap(), 1);
        Self(child)
    }

    pub fn sh(&self, node: &Node, script: &str) -> String {
        let pid = self.0.id();
        node.sh(&format!(
            "nsenter -n -t {pid} bash -e <<'END'\n{script}\nEND"
        ))
    }

    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.0.id())).unwrap();
        thread::scope(|scope| {
            let entered = scope.spawn(|| {
                setns(&namespace, CloneFlags::CLONE_NEWNET).unwrap();
                work()
            });
            entered.join().unwrap()
        })
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        // Closes its input, which ends it.
        self.0.wait().unwrap();
    }
}

#[derive(Default)]
pub struct Seen {
    pub connections: AtomicUsize,
    pub payload: AtomicUsize,
    pub query: std::sync::Mutex<Vec<u8>>,
    is_over: AtomicBool,
}

/// The server is the node's gateway too, and refuses a Service address that nothing translated.
pub struct Network {
    pub server: Neighbour,
    pub seen: Arc<Seen>,
}

impl Network {
    pub fn new(node: &Node) -> Self {
        node.sh("sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.{all.forwarding=1,default.accept_dad=0}");
        let server = Neighbour::host(node, 0);
        node.sh("ip route add default via 10.244.0.2; ip route add default via fd00:244::2");
        server.sh(
            node,
            "sysctl -qw net.ipv4.icmp_ratemask=0 net.ipv6.icmp.ratelimit=0
            nft 'add table inet gateway
                add chain inet gateway in { type filter hook prerouting priority 0; }
                add rule inet gateway in fib daddr type != local tcp dport 1-65535 reject with tcp reset
                add rule inet gateway in fib daddr type != local udp dport 53 reject'",
        );
        let (tcp, udp) = server.inside(|| {
            let any = "[::]:8080";
            (
                TcpListener::bind(any).unwrap(),
                UdpSocket::bind(any).unwrap(),
            )
        });
        socket2::SockRef::from(&tcp).listen(4096).unwrap();
        let pause = Some(Duration::from_millis(200));
        socket2::SockRef::from(&tcp)
            .set_read_timeout(pause)
            .unwrap();
        udp.set_read_timeout(pause).unwrap();
        let seen = Arc::<Seen>::default();
        let serve = |step: Box<dyn Fn(&Seen) + Send>| {
            let seen = seen.clone();
            thread::spawn(move || {
                while !seen.is_over.load(Relaxed) {
                    step(&seen);
                }
            });
        };
        serve(Box::new(move |seen| {
            if let Ok((mut client, _)) = tcp.accept() {
                seen.payload
                    .fetch_add(client.read(&mut [0]).unwrap_or(0), Relaxed);
                seen.connections.fetch_add(1, Relaxed);
            }
        }));
        serve(Box::new(move |seen| {
            let mut query = [0; 512];
            if let Ok((length, client)) = udp.recv_from(&mut query) {
                *seen.query.lock().unwrap() = query[..length].to_vec();
                udp.send_to(b"not DNS", client).unwrap();
            }
        }));
        Self { server, seen }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.seen.is_over.store(true, Relaxed);
    }
}

/// `ALL`, in the node's iptables backend, beside a hostPort and Docker's port 80.
pub const IN_IPTABLES: &str = "
    fill() {
        $1 -t nat -N KUBE-SERVICES; $1 -t nat -N KUBE-SEP-AAAAAAAAAAAAAAAA
        for other in DOCKER CNI-DN-0123; do
            $1 -t nat -N $other
            $1 -t nat -A $other -i docker0 -j RETURN
            $1 -t nat -A $other -p tcp --dport 80 -j DNAT --to $4:1
        done
        for hook in OUTPUT PREROUTING; do
            $1 -t nat -A $hook -j KUBE-SERVICES
            $1 -t nat -A $hook -m addrtype --dst-type LOCAL -j DOCKER
        done
        $1 -t nat -A KUBE-SERVICES -d $2 -p tcp --dport 80 -j KUBE-SEP-AAAAAAAAAAAAAAAA
        $1 -t nat -A KUBE-SERVICES -d $3 -p udp --dport 53 -j KUBE-SEP-AAAAAAAAAAAAAAAA
        for it in tcp udp; do $1 -t nat -A KUBE-SEP-AAAAAAAAAAAAAAAA -p $it -j DNAT --to $4:8080; done
    }
    fill ipt 10.96.0.80 10.96.0.10 10.244.0.2
    fill ip6t fd00:96::80 fd00:96::10 [fd00:244::2]
";

/// An nftables table that serves `ALL`.
pub fn serving(table: &str, priority: i32) -> String {
    format!(
        "nft -f - <<< 'table inet {table} {{
            chain services {{
                ip daddr 10.96.0.80 tcp dport 80 dnat ip to 10.244.0.2:8080
                ip daddr 10.96.0.10 udp dport 53 dnat ip to 10.244.0.2:8080
                ip6 daddr fd00:96::80 tcp dport 80 dnat ip6 to [fd00:244::2]:8080
                ip6 daddr fd00:96::10 udp dport 53 dnat ip6 to [fd00:244::2]:8080
            }}
            chain output {{ type nat hook output priority {priority}; jump services; }}
            chain prerouting {{ type nat hook prerouting priority {priority}; jump services; }}
        }}'"
    )
}

/// With the check that refuses a Service address that nat has left alone.
pub fn in_nftables() -> String {
    serving("kube-proxy", -100)
        + "
        nft -f - <<< 'table inet kube-proxy {
            chain check { ip daddr 10.96.0.0/16 reject; ip6 daddr fd00:96::/64 reject; }
            chain filter-forward { type filter hook forward priority -110; ct state new jump check; }
            chain filter-output { type filter hook output priority -90; ct state new jump check; }
        }'
        sysctl -qw net.ipv4.icmp_ratemask=0 net.ipv6.icmp.ratelimit=0"
}
