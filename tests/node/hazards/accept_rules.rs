//! Traffic that gets through only by kube-proxy's accept rules.

use super::Verdict::{Passes, Refuses, Warns};
use super::*;

const STRICT: &str = "-P FORWARD DROP";

/// Rules, the verdict, and whether a datagram to a node port reaches its pod without kube-proxy's.
#[rustfmt::skip]
const CASES: &[(&[&str], Verdict, bool)] = &[
    (&[STRICT], Refuses(&["FORWARD has the policy DROP", "KUBE-FORWARD", "-A FORWARD -m mark"]), false),
    (&[STRICT, "-I FORWARD -m conntrack --ctstate DNAT,RELATED,ESTABLISHED -j ACCEPT"], Passes, true),
    (&[STRICT, "-A FORWARD -p tcp -j ACCEPT", "-A FORWARD -p udp -j ACCEPT"], Passes, true),
    (&[STRICT, "-A FORWARD -p tcp -j ACCEPT"], Refuses(&["UDP"]), false),
    (&["-N site", "-A site -j REJECT", "-A FORWARD -j site"], Refuses(&["by way of the chain site"]), false),
    (&["-N site", "-A site -m conntrack --ctstate NEW,ESTABLISHED -j RETURN", "-A site -j DROP", "-A FORWARD -j site"], Passes, true),
    (&[STRICT, "-N site", "-A site -j ACCEPT", "-A FORWARD -j site"], Passes, true),
    (&[STRICT, "-N site", "-A FORWARD -g site", "-A FORWARD -j ACCEPT"], Refuses(&["policy DROP"]), false),
    (&[STRICT, "-N site", "-A FORWARD -j site", "-A FORWARD -j ACCEPT"], Passes, true),
    // As Flannel does.
    (&[STRICT, "-A FORWARD -s 10.233.64.0/18 -j ACCEPT", "-A FORWARD -d 10.233.64.0/18 -j ACCEPT"],
     Refuses(&["is not from 10.233.64.0/18 and not to 10.233.64.0/18"]), true),
    (&[STRICT, "-A FORWARD -i cali+ -j ACCEPT"], Refuses(&["not in by cali+"]), false),
    (&[STRICT, "-A FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT"], Refuses(&["replies"]), true),
    (&[STRICT, "-A FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT", "-A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT"], Passes, true),
    (&["-A FORWARD -i up0 -j DROP"], Refuses(&["is in by up0"]), false),
    (&["-A FORWARD ! -i docker0 -o docker0 -j DROP", "-A FORWARD -d 169.254.169.254/32 -j DROP"], Passes, true),
    (&["-A FORWARD -s 203.0.113.0/24 -j DROP"], Warns(&["is from 203.0.113.0/24"]), true),
    (&["-A FORWARD -d 10.233.0.0/16 -j DROP"], Refuses(&["is to 10.233.0.0/16"]), false),
    (&[STRICT, "-A FORWARD -m ttl --ttl-eq 1 -j ACCEPT"], Refuses(&["cannot be judged"]), false),
    // It is dropped today too.
    (&["-I FORWARD -j DROP"], Passes, false),
];

fn script(rules: &[&str]) -> String {
    rules.iter().map(|rule| format!("ipt {rule}\n")).collect()
}

#[test]
fn forwarded_traffic_is_judged_as_the_kernel_treats_it() {
    for backend in BACKENDS {
        on_new_node(backend, |node| {
            node.sh(&format!(
                "{NEIGHBOURS}\n{IPTABLES_MODE}; iptables-$backend-save -t filter > /run/filter"
            ));
            for (rules, verdict, passes) in CASES {
                node.sh(&format!(
                    "iptables-$backend-restore < /run/filter\n{}",
                    script(rules)
                ));
                let case = format!("{backend} {rules:?}");
                let info = node.run(INFO, cluster_facts());
                verdict.check(&info["hazards"]["remove"], "accept_rules", &case);
                assert_eq!(
                    info["hazards"]["nftables"]["refusals"],
                    info["hazards"]["remove"]["refusals"]
                );
                assert_eq!(
                    info["relies_on_accept_rules"] == json!([]),
                    matches!(verdict, Passes),
                    "{case}"
                );
                node.sh("ipt -F KUBE-FORWARD");
                assert_eq!(
                    gets_through(node, "forward", "client", "198.18.0.1/30514"),
                    *passes,
                    "{case}"
                );
            }
        });
    }
}

/// The chain is a stand-in with the rules that Cilium writes, and the pod's device has its name.
#[test]
fn a_removal_passes_where_cilium_accepts_its_pods_traffic() {
    for backend in BACKENDS {
        on_new_node(backend, |node| {
            node.sh(&format!(
                "{}\n{IPTABLES_MODE}\nipt {STRICT}; ipt -N CILIUM_FORWARD; ipt -I FORWARD -j CILIUM_FORWARD
                for way in '-o cilium_host' '-i cilium_host' '-i lxc+' '-i cilium_net'; do
                    ipt -A CILIUM_FORWARD $way -j ACCEPT
                done
                ip route add 10.233.64.0/18 via 10.233.64.2 dev cilium_host",
                NEIGHBOURS.replace("cni0", "cilium_host")
            ));
            assert_eq!(hazards(node, "remove"), nothing(), "{backend}");
            // kube-proxy would go on forwarding to endpoints that are no pods.
            Refuses(&["Service traffic"]).check(
                &hazards(node, "nftables"),
                "accept_rules",
                backend,
            );

            node.sh("ipt -A FORWARD -i wg0 -j ACCEPT");
            Refuses(&["replies", "wg0"]).check(&hazards(node, "remove"), "accept_rules", backend);

            node.sh("ipt -F KUBE-FORWARD");
            assert!(gets_through(node, "forward", "client", "198.18.0.1/30514"));
        });
    }
}

/// Runs the rules that the refusals quote, as an operator would.
fn follow_the_remedies(node: &Node) {
    for refusal in hazards(node, "remove")["refusals"].as_array().unwrap() {
        let quoted = refusal["remedy"].as_str().unwrap().split('`');
        node.sh(&script(&quoted.skip(1).step_by(2).collect::<Vec<_>>()));
    }
}

#[test]
fn the_remedy_ends_every_refusal_and_lets_the_traffic_through() {
    on_new_node("nft", |node| {
        node.sh(&format!(
            "{NEIGHBOURS}\n{IPTABLES_MODE}; iptables-nft-save -t filter > /run/filter"
        ));
        for (rules, ..) in CASES.iter().filter(|it| matches!(it.1, Refuses(_))) {
            node.sh(&format!(
                "iptables-nft-restore < /run/filter\n{}",
                script(rules)
            ));
            follow_the_remedies(node);
            assert_eq!(hazards(node, "remove"), nothing(), "{rules:?}");
            node.sh("ipt -F KUBE-FORWARD");
            let passes = gets_through(node, "forward", "client", "198.18.0.1/30514");
            assert!(passes, "{rules:?}");
        }
    });
}

/// The chain is a stand-in for Calico's, with one policy that drops the client's port 30514.
#[test]
fn the_remedy_leaves_a_network_policy_in_force_and_accepts_no_more_than_kube_proxy() {
    for strict in [STRICT, "-A FORWARD -j REJECT"] {
        for place in ["-I", "-A"] {
            on_new_node("nft", |node| {
                node.sh(&format!(
                    "{NEIGHBOURS}\n{IPTABLES_MODE}
                    ipt -N cali-FORWARD; ipt {place} FORWARD -j cali-FORWARD; ipt {strict}
                    ipt -A cali-FORWARD -i up0 -p udp -j DROP
                    ipt -t nat -I PREROUTING -p udp --dport 9 -j DNAT --to 10.233.64.2"
                ));
                follow_the_remedies(node);
                assert_eq!(hazards(node, "remove"), nothing());
                node.sh("ipt -F KUBE-FORWARD");
                let reaches =
                    |port| gets_through(node, "forward", "client", &format!("198.18.0.1/{port}"));
                assert!(!reaches(30514), "{strict} {place}");
                node.sh("ipt -F cali-FORWARD");
                assert!(reaches(30514), "{strict} {place}");
                assert!(!reaches(9), "another program's DNAT: {strict} {place}");
            });
        }
    }
}

#[test]
fn the_remedy_for_health_checks_opens_only_their_ports_below_the_plugins_chain() {
    on_new_node("nft", |node| {
        node.sh(&format!(
            "{NEIGHBOURS}\n{IPTABLES_MODE}
            for port in {{32001..32031..2}}; do ipt -A KUBE-NODEPORTS -p tcp --dport $port -j ACCEPT; done
            ipt -N cali-INPUT; ipt -I INPUT -j cali-INPUT; ipt -A INPUT -j REJECT"
        ));
        follow_the_remedies(node);
        assert_eq!(hazards(node, "remove"), nothing());
        let listed = node.sh("ipt -S INPUT");
        assert_eq!(listed.lines().nth(1), Some("-A INPUT -j cali-INPUT"));
        assert!(listed.contains("--dports 31000,32001,32003,"), "{listed}");
    });
}

#[test]
fn a_saved_file_is_judged_like_the_live_rules() {
    let saved_by_nft = |rules: &[&str]| {
        !rules
            .iter()
            .any(|it| it.contains("ttl") || it.contains("DNAT"))
    };
    on_new_node("nft", |node| {
        node.sh(&format!("{NEIGHBOURS}; mkdir /etc/iptables"));
        let args = with(&cluster_facts(), json!({"saved_rules": "purge"}));
        let hook = "ipt -N KUBE-FORWARD; ipt -A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
            ipt -A FORWARD -j KUBE-FORWARD";
        for (rules, verdict, _) in CASES {
            node.sh(&format!("{hook}\n{}", script(rules)));
            let live = node.run(INFO, json!({}))["relies_on_accept_rules"].clone();
            node.sh(
                "iptables-nft-save > /run/iptables; nft list ruleset > /run/nft; nft flush ruleset",
            );
            for (format, path) in [
                ("iptables", "/etc/iptables/rules.v4"),
                ("nft", "/etc/nftables.conf"),
            ] {
                if format == "nft" && !saved_by_nft(rules) {
                    continue;
                }
                node.sh(&format!("cp /run/{format} {path}"));
                assert_eq!(hazards(node, "remove"), nothing());
                let found = &node.run(INFO, args.clone())["hazards"]["remove"];
                assert_eq!(
                    *found == nothing(),
                    live == json!([]),
                    "{format} {rules:?}: {found}"
                );
                let is_refused = found["refusals"] != json!([]);
                assert_eq!(is_refused, matches!(verdict, Refuses(_)), "{rules:?}");
                let purge = node.run(NETFILTER, json!({"saved_rules": "purge"}));
                let problems = |said: &Value| -> Vec<String> {
                    let sentences = said.as_array().unwrap().iter().flat_map(Value::as_str);
                    let problems = sentences.flat_map(|it| it.split(". Without it").next());
                    problems.map(Into::into).collect()
                };
                let expected = problems(&live).into_iter().map(|it| {
                    let problem = it.trim_start_matches("nft ");
                    format!("in {path}, which is loaded at boot, {problem}")
                });
                assert_eq!(
                    problems(&purge["warnings"]),
                    expected.collect::<Vec<_>>(),
                    "{format} {rules:?}"
                );
                assert!(!purge["warnings"].to_string().contains("-I FORWARD"));
                node.sh(&format!("rm {path}"));
            }
        }
    });
}

#[test]
fn a_saved_file_of_a_family_without_services_is_no_hazard() {
    on_new_node("nft", |node| {
        node.sh(&format!(
            "{NEIGHBOURS}; ip address add 2001:db8::1/64 dev up0 nodad; mkdir /etc/iptables
            printf '%s\\n' '*filter' ':FORWARD DROP' ':KUBE-FORWARD -' '-A FORWARD -j KUBE-FORWARD' \\
                '-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT' COMMIT > /etc/iptables/rules.v6"
        ));
        let args = with(&cluster_facts(), json!({"saved_rules": "purge"}));
        let found = || node.run(INFO, args.clone())["hazards"]["remove"].clone();
        Refuses(&["rules.v6"]).check(&found(), "accept_rules", "the family is unknown");
        node.sh("ipt -t nat -N KUBE-SERVICES
            ipt -t nat -A KUBE-SERVICES -d 10.96.0.1 -p tcp --dport 443 -j DNAT --to 198.18.0.2");
        assert_eq!(found(), nothing());
    });
}

#[test]
fn health_checks_need_their_ports_open() {
    for (backend, state) in [
        ("nft", IPTABLES_MODE),
        ("legacy", IPTABLES_MODE),
        ("legacy", IPVS_MODE_RULES),
    ] {
        on_new_node(backend, |node| {
            node.sh(&format!("{NEIGHBOURS}\n{state}\nipt -P INPUT DROP"));
            for (rule, verdict) in [
                (
                    "-p tcp --dport 22",
                    Refuses(&["health checks", "--dports 31000"]),
                ),
                (
                    "-s 198.18.0.0/24 -p tcp --dport 31000",
                    Warns(&["not from 198.18.0.0/24"]),
                ),
                ("-i up0 -p tcp -m multiport --dports 80,30000:32767", Passes),
            ] {
                node.sh(&format!("ipt -A INPUT {rule} -j ACCEPT"));
                let mut found = hazards(node, "remove");
                // In IPVS mode that policy also closes the node ports, which has tests of its own.
                let refusals = found["refusals"].as_array_mut().unwrap();
                refusals.retain(|it| state != IPVS_MODE_RULES || it["check"] != "input_rules");
                verdict.check(&found, "accept_rules", rule);
            }
        });
    }
}

#[test]
fn the_ipv6_firewall_counts_only_on_a_node_with_ipv6() {
    for backend in BACKENDS {
        on_new_node(backend, |node| {
            node.sh(&format!(
                "{IPTABLES_MODE}; ip6t -P FORWARD DROP; ip6t -A FORWARD -s fd00:1::/56 -j ACCEPT"
            ));
            Refuses(&["ip6 filter FORWARD", "not from fd00:1::/56"]).check(
                &hazards(node, "remove"),
                "accept_rules",
                backend,
            );
            node.sh("ip address del 2001:db8::11/64 dev eth0");
            assert_eq!(hazards(node, "remove"), nothing());
        });
    }
}

#[test]
fn rules_that_are_too_many_to_follow_get_a_warning() {
    let mut rules = String::from(
        "*filter\n:FORWARD DROP\n:KUBE-FORWARD -\n-A KUBE-FORWARD -j ACCEPT\n-A FORWARD -j KUBE-FORWARD\n",
    );
    // Each chain jumps twice to the next, and the last one back.
    for level in 0..30 {
        let jump = format!("-A level{level} -j level{}\n", (level + 1) % 30);
        rules += &format!(":level{level} -\n{jump}{jump}");
    }
    on_new_node("nft", |node| {
        node.write(
            "/etc/iptables/rules.v4",
            rules + "-A FORWARD -j level0\nCOMMIT\n",
        );
        let purge = node.run(NETFILTER, json!({"saved_rules": "purge"}));
        assert_says(&purge["warnings"], &["too many rules to follow"]);
    });
}
