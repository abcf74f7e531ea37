//! The hold on what IPVS passes to a pod. No Felix marks any packet here.

use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use unproxy::network_plugins::felix::Signs;
use unproxy::node::hold;
use unproxy::rollout::hold::Gaps;

use crate::probes::network::*;
use crate::support::*;
use crate::traffic::ask;

#[test]
#[ignore = "needs the guest"]
fn what_ipvs_passes_on_is_held_but_not_the_host_or_its_transparent_proxy() {
    on_new_node("nft", |node| {
        let (_network, outsider) = (Network::new(node), Neighbour::host(node, 2));
        node.sh(
            "sysctl -qw net.ipv4.vs.conntrack=1; ip address add 10.96.0.80/32 dev lo
            ipvsadm -A -t 10.96.0.80:80; ipvsadm -a -t 10.96.0.80:80 -r 10.244.0.2:8080 -m
            ip rule add iif to0 to 10.244.2.9 table 9; ip route add local default dev lo table 9",
        );
        let signs = Signs {
            devices: vec!["to0".into()],
            masks: [0xffff_0000; 2],
        };
        let gaps = Gaps {
            no_rules: false,
            through_ipvs: true,
        };
        let address = |text: &str| text.parse::<SocketAddr>().unwrap();
        assert!(outsider.inside(|| ask(WEB)));

        hold::begin(&signs, gaps, Duration::from_secs(600)).unwrap();
        let briefly = || TcpStream::connect_timeout(&address(WEB), Duration::from_secs(2));
        assert!(outsider.inside(briefly).is_err());
        assert!(ask("10.244.0.2:8080"));
        let proxy = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
        proxy.set_ip_transparent_v4(true).unwrap();
        proxy.bind(&address("10.244.2.9:5000").into()).unwrap();
        let proxy = UdpSocket::from(proxy);
        proxy.set_read_timeout(Some(LIMITS.timeout)).unwrap();
        proxy.send_to(b"?", "10.244.0.2:8080").unwrap();
        proxy.recv(&mut [0; 16]).unwrap();

        assert!(hold::end().unwrap());
        assert!(outsider.inside(|| ask(WEB)));
    });
}
