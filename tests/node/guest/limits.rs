//! What a carried connection can count on, and kernels that cannot carry any.

use std::io::{Read, Write};

use serde_json::json;
use unproxy::node::connections::forecast;
use unproxy::rollout::check::Check;

use super::carry::{IPVS_ELSEWHERE, NO_TABLES, SYSCTLS, small_node};
use crate::connections::{REMAINS, keeping};
use crate::detach::{PATHS, WEB, options};
use crate::removal::check_udp_sockets;
use crate::support::network::Place::Pod;
use crate::support::network::*;
use crate::support::traced::{Call, Traced};
use crate::support::*;

#[test]
#[ignore = "needs the guest"]
fn a_carried_connection_may_stay_quiet_after_answers_of_any_size() {
    const SIZES: [usize; 6] = [100, 1000, 3000, 5000, 20_000, 60_000];
    on_new_node("nft", |node| {
        let (network, others) = small_node(node);
        // Whole segments, as from a real link.
        node.sh("ip -n servers link set eth0 gso_max_segs 1; ipt -t nat -A POSTROUTING -o eth0 -j MASQUERADE");
        let open = network.open(&[(Pod, WEB); SIZES.len()]);
        let exchange = || {
            for (Connection { ends, .. }, size) in open.iter().zip(SIZES) {
                for (mut near, mut far, size) in
                    [(&ends[0], &ends[1], 1), (&ends[1], &ends[0], size)]
                {
                    near.write_all(&vec![0; size]).unwrap();
                    far.read_exact(&mut vec![0; size]).unwrap();
                }
            }
        };
        exchange();
        node.run(IPVS, keeping(json!({})));
        (0..3).for_each(|_| exchange());
        let left = node
            .sh("sleep 1; conntrack -L -p tcp --state ESTABLISHED | awk '{ print ($3 > 890) }'");
        assert_eq!(left, "1\n".repeat(open.len() + others.len()));
    });
}

#[test]
#[ignore = "needs the guest"]
fn connected_udp_sockets_outlast_ipvs() {
    on_new_node("nft", |node| {
        let _network = Network::around(node);
        node.sh(&format!("load 1.34-ipvs-nft; {SYSCTLS}; {IPVS_ELSEWHERE}"));
        check_udp_sockets(node);
    });
}

/// With this sysctl off, IPVS holds on to its connections as it always did before Linux 5.9.
#[test]
#[ignore = "needs the guest"]
fn connections_are_carried_where_ipvs_does_not_forget_them() {
    on_new_node("nft", |node| {
        let network = Network::around(node);
        node.sh(&format!(
            "load 1.34-ipvs-nft; {SYSCTLS}; echo 0 > expire_nodest_conn"
        ));
        let (busy, idle) = (network.open(&PATHS), network.open(&PATHS));
        let purge = || [IPVS, NETFILTER].map(|it| node.run(it, keeping(json!({}))));
        let [result, _] = during(|| assert_eq!(broken(&busy), [""; 0]), purge);
        assert_eq!(
            result["connections"],
            json!({"kept": 2 * PATHS.len(), "carried": 2 * PATHS.len(), "lost": 0})
        );
        assert_says(&json!(node.sh("ipvsadm -Lnc")), &["ESTABLISHED"]);
        assert_eq!((broken(&busy), broken(&idle)), (vec![], vec![]));
    });
}

/// The request is spoiled on its way, so that this kernel refuses it as an older one would.
#[test]
#[ignore = "needs the guest"]
fn a_feature_that_the_kernel_refuses_is_found_before_a_service_goes() {
    let expression: [&[u8]; 2] = [b"lookup", b"absent"];
    let tcp_state: [&[u8]; 2] = [&[5, 0, 1, 0, 3], &[5, 0, 1, 0, 99]];
    on_new_node("nft", |node| {
        let _open = small_node(node);
        for (message, [good, bad], reason) in [
            (Call::NFT_BATCH, expression, "refuses the nftables table"),
            (
                Call::FLOW_CREATE,
                tcp_state,
                "refuses a new conntrack entry",
            ),
        ] {
            let mut run = Traced::start(node, IPVS, &in_check_mode(&keeping(json!({}))));
            let mut is_spoiled = false;
            while !is_spoiled {
                assert!(run.run_until(|call| call.message == Some(message)));
                is_spoiled = run.replace_in_request(good, bad);
            }
            let result = run.finish();
            assert_eq!(
                result["connections"],
                json!({"kept": 0, "carried": 0, "lost": 3})
            );
            assert_says(&result["warnings"], &[reason]);
        }

        let foreseen = forecast(&options(json!({}))).unwrap();
        assert_eq!(
            (foreseen.counts.kept, foreseen.findings.refusals.len()),
            (3, 0)
        );
        assert_eq!(
            node.sh(&format!("{REMAINS}; conntrack -L -s 192.0.2.1")),
            ""
        );
        node.sh(NO_TABLES);
        let foreseen = forecast(&options(json!({"keep_mode": "nftables"}))).unwrap();
        assert_eq!((foreseen.counts.kept, foreseen.counts.lost), (0, 3));
        assert_eq!(foreseen.findings.refusals[0].check, Check::Connections);
    });
}
