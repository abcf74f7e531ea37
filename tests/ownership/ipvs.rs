//! IPVS services, and the device and sets that show whose they are.

use unproxy::model::{Node, VirtualService};
use unproxy::ownership::Policy;
use unproxy::ownership::plan::{Plan, Scope};

use crate::capture::*;

const CAPTURES: [&str; 2] = ["1.23-ipvs-legacy", "1.34-ipvs-nft"];

fn staying(node: &Node, plan: &Plan) -> Vec<String> {
    let stays = |service: &&VirtualService| {
        let portal = service.portal();
        portal.is_none_or(|it| !plan.services.contains(&it))
    };
    let services = node.services.iter().filter(stays);
    services.map(ToString::to_string).collect()
}

#[test]
fn kube_proxys_services_go_and_other_balancers_stay() {
    for capture in CAPTURES {
        let mut node = node(capture);
        node.services.extend([
            service("tcp", "192.0.2.11:6443"),
            service("udp", "192.0.2.11:30080"),
            service("tcp", "203.0.113.9:30080"),
            VirtualService::Mark(7),
        ]);
        let plan = purge(&node, &Policy::default());
        let others = [
            "tcp 192.0.2.11:6443",
            "udp 192.0.2.11:30080",
            "tcp 203.0.113.9:30080",
            "fwmark 7",
        ];
        assert_eq!(staying(&node, &plan), others, "{capture}");
        assert_eq!(plan.link.map(|it| it.index), Some(IPVS_LINK.index));
        assert!(reason(&plan, "fwmark 7").contains("nothing shows"));
    }
}

#[test]
fn an_excluded_address_keeps_its_services_and_the_device() {
    let node = node("1.34-ipvs-nft");
    let policy = Policy {
        exclude: ranges("10.233.0.3"),
        ..Policy::default()
    };
    let plan = purge(&node, &policy);
    let dns = ["tcp 10.233.0.3:53", "udp 10.233.0.3:53"];
    assert_eq!(staying(&node, &plan), dns);
    assert!(plan.link.is_none());
    let bound = node.addresses_on(node.ipvs_link).count();
    assert_eq!(plan.addresses.len(), bound - 1);
    assert!(plan.notes.warnings.concat().contains("frozen"));
}

#[test]
fn on_a_shared_address_only_what_the_sets_list_goes() {
    let mut node = node("1.34-ipvs-nft");
    node.services.push(service("tcp", "198.51.100.10:6443"));
    assert_eq!(staying(&node, &purge(&node, &Policy::default())), [""; 0]);
    let policy = Policy {
        shared: ranges("198.51.100.10"),
        ..Policy::default()
    };
    let plan = purge(&node, &policy);
    assert_eq!(staying(&node, &plan), ["tcp 198.51.100.10:6443"]);
}

#[test]
fn what_kube_router_has_taken_over_stays() {
    let (mut node, link) = (node("1.34-ipvs-nft"), dummy(8));
    node.router_link = Some(link);
    bind(&mut node, link.index, "10.233.0.20");
    node.services.push(service("tcp", "10.233.0.20:30080"));
    let plan = purge(&node, &Policy::default());
    assert_eq!(staying(&node, &plan), ["tcp 10.233.0.20:80"]);
    assert!(reason(&plan, "10.233.0.20:80").contains("kube-router"));
}

#[test]
fn without_sets_or_device_only_the_service_range_proves_anything() {
    let captured = node("1.34-ipvs-nft");
    let node = Node {
        services: captured.services,
        ..Node::default()
    };
    assert!(purge(&node, &Policy::default()).is_empty());
    let policy = Policy {
        service_ranges: ranges("10.233.0.0/18"),
        ..Policy::default()
    };
    let plan = purge(&node, &policy);
    assert_eq!(plan.services.len(), 13);
    assert!(!staying(&node, &plan).concat().contains("10.233."));
}

#[test]
fn the_sets_outlast_the_services_whichever_purge_comes_first() {
    for capture in CAPTURES {
        let mut node = node(capture);
        let first = Plan::new(&node, &Policy::default(), Scope::Netfilter);
        assert!(first.awaits_other_purge && first.sets.is_empty() && first.services.is_empty());
        let first = Plan::new(&node, &Policy::default(), Scope::Ipvs);
        assert_eq!(first.services.len(), node.services.len());
        assert!(!first.sets.contains(&"KUBE-CLUSTER-IP".into()));

        node.services.clear();
        let second = Plan::new(&node, &Policy::default(), Scope::Netfilter);
        assert_eq!(second.sets.len(), node.sets.len());
    }
}
