//! The rehearsal on a stock kernel, and beside IPVS.

use unproxy::rollout::probe::AddressKind;

use crate::probes::network::*;
use crate::probes::rehearsal::{why_not, would_break};
use crate::support::on_new_node;
use crate::traffic::check_who_is_found;

/// `ALL`, and one virtual service that is not kube-proxy's.
const IN_IPVS: &str = "
    ip -batch - <<< 'link add kube-ipvs0 type dummy
        address add 10.96.0.80/32 dev kube-ipvs0
        address add 10.96.0.10/32 dev kube-ipvs0
        address add fd00:96::80/128 dev kube-ipvs0
        address add fd00:96::10/128 dev kube-ipvs0
        address add 192.0.2.100/32 dev lo'
    serve() { echo -A $1 -s rr; echo -a $1 -r $2:8080 -m; }
    {
        for it in '-t 10.96.0.80:80' '-u 10.96.0.10:53' '-t 192.0.2.100:80'; do serve \"$it\" 10.244.0.2; done
        for it in '-t [fd00:96::80]:80' '-u [fd00:96::10]:53'; do serve \"$it\" '[fd00:244::2]'; done
    } | ipvsadm -R
    echo 1 >/proc/sys/net/ipv4/vs/conntrack
    nft -f - <<< 'table inet source {
        chain out { type nat hook postrouting priority 100; oifname to0 masquerade; }
    }'
";

#[test]
#[ignore = "needs the guest"]
fn what_only_ipvs_serves_would_break() {
    on_new_node("nft", |node| {
        let (_network, _pod) = (Network::new(node), Neighbour::pod(node, 1));
        node.sh(IN_IPVS);
        let all = probes(&ALL);
        assert_eq!(would_break(&all), all);
        assert_eq!(would_break(&probes(&["192.0.2.100:80"])), []);

        let mut outside = probes(&[WEB]);
        outside
            .iter_mut()
            .for_each(|it| it.target.kind = AddressKind::LoadBalancer);
        assert!(why_not(&outside).starts_with("another host may serve"));

        node.sh(&serving("stand-in", -110));
        assert_eq!(would_break(&all), []);
        node.sh("nft flush chain inet stand-in prerouting");
        assert_eq!(would_break(&all), all[4..]);

        node.sh("ip link add kube-dummy-if type dummy");
        assert!(why_not(&all).starts_with("kube-router may serve"));
    });
}

#[test]
#[ignore = "needs the guest"]
fn the_clients_that_only_ipvs_serves_are_found() {
    let sets = "
        ipset create KUBE-CLUSTER-IP hash:ip,port
        ipset create KUBE-6-CLUSTER-IP hash:ip,port family inet6
        for it in 80,tcp:80 10,udp:53; do
            ipset add KUBE-CLUSTER-IP 10.96.0.$it; ipset add KUBE-6-CLUSTER-IP fd00:96::$it
        done";
    let rules = format!("{IN_IPVS}{sets}");
    on_new_node("nft", |node| check_who_is_found(node, &rules));
}
