//! Rule files that are loaded at boot.

use serde_json::{Value, json};

use crate::support::scenario::Scenario;
use crate::support::*;

const SAVE_IPTABLES: &str = "mkdir -p /etc/iptables
    iptables-$backend-save -c > /etc/iptables/rules.v4; ip6tables-$backend-save > /etc/iptables/rules.v6";

fn purge_files() -> Value {
    json!({"saved_rules": "purge"})
}

fn read(path: &str) -> Vec<u8> {
    std::fs::read(path).unwrap()
}

/// The stock programs load the edited files on a new node, which must equal the purged one.
fn check_boot(backend: &'static str, state: &[&str], files: &[&str], restore: &str, show: &str) {
    let (purged, edited) = on_new_node(backend, |node| {
        node.sh(&state.join("\n"));
        let originals: Vec<_> = files.iter().map(|path| read(path)).collect();
        let preview = node.run(NETFILTER, in_check_mode(&purge_files()));
        assert_eq!(
            files.iter().map(|path| read(path)).collect::<Vec<_>>(),
            originals
        );
        let result = node.run(NETFILTER, purge_files());
        assert_eq!(preview["removed"], result["removed"]);
        let backups = result["backups"].as_array().unwrap().iter();
        assert_eq!(
            backups
                .map(|path| read(path.as_str().unwrap()))
                .collect::<Vec<_>>(),
            originals
        );
        let again = node.run(NETFILTER, purge_files());
        assert_eq!(again["changed"], false);
        let warnings = again["warnings"].as_array().unwrap().iter();
        let mut others = warnings.filter(|it| !it.to_string().contains("KUBE-MARK-MASQ stays"));
        assert_eq!(others.next(), None);
        (
            node.sh(show),
            files.iter().map(|path| read(path)).collect::<Vec<_>>(),
        )
    });
    on_new_node(backend, |node| {
        files
            .iter()
            .zip(&edited)
            .for_each(|(path, bytes)| node.write(path, bytes));
        node.sh(restore);
        assert_eq!(node.sh(show), purged);
    });
}

#[test]
fn by_default_a_file_gets_a_warning_and_no_edit() {
    for path in ["/etc/iptables/rules.v4", "/etc/sysconfig/iptables"] {
        let save =
            format!("mkdir -p $(dirname {path}); iptables-nft-save > {path}; chmod 444 {path}");
        let [_, result] = Scenario {
            ours: IPTABLES_MODE,
            others: &[&save],
            mentions: &[path],
            ..Scenario::default()
        }
        .check();
        assert_eq!(
            (&result["backups"], &result["removed"]["saved_lines"]),
            (&json!([]), &Value::Null)
        );
    }
}

#[test]
fn photon_os_files_load_after_the_edit() {
    let save = "mkdir -p /etc/systemd/scripts; cd /etc/systemd/scripts
        iptables-legacy-save > ip4save; ip6tables-legacy-save > ip6save";
    check_boot(
        "legacy",
        &[IPTABLES_MODE, FIREWALL, save],
        &[
            "/etc/systemd/scripts/ip4save",
            "/etc/systemd/scripts/ip6save",
        ],
        "cd /etc/systemd/scripts; iptables-legacy-restore < ip4save; ip6tables-legacy-restore < ip6save",
        "for t in mangle nat filter; do ipt -t $t -S; ip6t -t $t -S; done",
    );
}

#[test]
fn iptables_and_ipset_files_load_after_the_edit() {
    let users = r#"
        ipt -t nat -N SHIM; ipt -t nat -A SHIM -g KUBE-MARK-MASQ
        ipt -t raw -A OUTPUT -m set --match-set KUBE-CLUSTER-IP dst,dst
        ipt -A FORWARD -m comment --comment 'a \" -j KUBE-FORWARD' -j ACCEPT
        ipt -A FORWARD -j LOG --log-prefix -jKUBE-FORWARD
        ipset create portals list:set; ipset add portals KUBE-EXTERNAL-IP"#;
    for (backend, ours) in [
        ("nft", IPVS_MODE_RULES),
        ("legacy", &format!("{IPVS_MODE_RULES}{IPTABLES_MODE}")),
    ] {
        check_boot(
            backend,
            &[
                ours,
                FIREWALL,
                KUBELET,
                users,
                SAVE_IPTABLES,
                "ipset save > /etc/iptables/ipsets",
            ],
            &[
                "/etc/iptables/rules.v4",
                "/etc/iptables/rules.v6",
                "/etc/iptables/ipsets",
            ],
            "cd /etc/iptables; ipset restore < ipsets; iptables-$backend-restore -c < rules.v4; ip6tables-$backend-restore < rules.v6",
            "for t in raw mangle nat filter; do ipt -t $t -S; ip6t -t $t -S; done; ipset save | sort",
        );
    }
}

#[test]
fn an_nft_file_loads_after_the_edit() {
    let chains = "nft -f - <<< 'table ip nat {
        chain KUBE-MARK-MASQ { meta mark set 1; }; chain KUBE-NODEPORTS {}; chain KUBE-SERVICES { jump KUBE-NODEPORTS; }
        chain OUTPUT { type nat hook output priority -100; jump KUBE-SERVICES comment \"} {\"; udp dport vmap { 9 : jump KUBE-MARK-MASQ }; }
    }; table inet site { chain input { tcp dport 23 drop comment \"table ip kube-proxy {\"; }; }'";
    let save = "mkdir /etc/nftables.d; nft list ruleset > /etc/nftables.d/all; echo 'include \"nftables.d/*\"' > /etc/nftables.conf";
    let state = ["load 1.34-nftables-nft", chains, save];
    check_boot(
        "nft",
        &state,
        &["/etc/nftables.d/all"],
        "nft -f /etc/nftables.d/all",
        "nft list ruleset",
    );
    on_new_node("nft", |node| {
        node.sh(&state.join("\n"));
        node.run(NETFILTER, purge_files());
        assert!(
            !node
                .sh("nft -f /etc/nftables.conf; nft list tables")
                .contains("kube-proxy"),
            "the backup was loaded"
        );
    });
}

#[test]
fn a_file_is_judged_by_its_own_graph_and_keeps_every_other_byte() {
    let staying = [
        &b"# B\xfcro\r\n*nat\r\n:KUBE-MARK-MASQ - [0:0]\r\n  -N SHIM\r\n"[..],
        b"\r\n--append SHIM --jump=KUBE-MARK-MASQ\r\n# -A OUTPUT -j KUBE-SERVICES\r\nCOMMIT",
    ];
    let going = b":KUBE-SERVICES - [0:0]\r\n[1:2] -I OUTPUT 1 -jKUBE-SERVICES\r\n-A\tKUBE-SERVICES -j KUBE-MARK-MASQ\r\n";
    on_new_node("nft", |node| {
        node.write("/etc/real/rules", [staying[0], going, staying[1]].concat());
        node.sh("mkdir /etc/iptables; ln -s ../real/rules /etc/iptables/rules.v4; chown 7:8 /etc/real/rules; chmod 640 /etc/real/rules");
        let result = node.run(NETFILTER, purge_files());
        assert_eq!(result["removed"], json!({"saved_lines": 3}));
        assert_says(
            &result["kept"],
            &[
                "/etc/iptables/rules.v4: ip nat chain KUBE-MARK-MASQ",
                "SHIM",
            ],
        );
        assert_eq!(read("/etc/real/rules"), staying.concat());
        assert_eq!(
            node.sh("test -L /etc/iptables/rules.v4; stat -c %u:%g:%a /etc/real/*"),
            "7:8:640\n7:8:640\n"
        );
    });
}

#[test]
fn a_file_that_cannot_be_edited_safely_stops_the_run_before_any_change() {
    for (path, text, cause) in [
        (
            "/etc/iptables/rules.v6",
            "*nat\n:KUBE-SERVICES -\n-A OUTPUT -j KUBE-SERVICES\n-I OUTPUT 2 -j ACCEPT\nCOMMIT\n",
            "line 4 counts on the position",
        ),
        (
            "/etc/iptables/rules.v6",
            "*nat\n:KUBE-SERVICES -\n-A OUTPUT -j KUBE-SERVICES\0\nCOMMIT\n",
            "line 3 holds a NUL byte",
        ),
        (
            "/etc/nftables.conf",
            "table ip kube-proxy {\n}\nadd chain ip kube-proxy x\n",
            "line 3 is not as",
        ),
        (
            "/etc/nftables.conf",
            "table ip kube-proxy { }; table ip site { }\n",
            "line 1 is not as",
        ),
        (
            "/etc/nftables.conf",
            "add table ip nat\nadd chain ip nat KUBE-SERVICES\n",
            "line 2 is not as",
        ),
        (
            "/etc/nftables.conf",
            "table ip kube-proxy {\n}\ninclude \"$site\"\n",
            "$site cannot be found",
        ),
        (
            "/etc/ipset.conf",
            "create new hash:ip\ncreate KUBE-IPVS-IPS hash:ip\nswap new KUBE-IPVS-IPS\n",
            "line 3 gives a set",
        ),
    ] {
        on_new_node("nft", |node| {
            node.sh(&format!("{IPTABLES_MODE}\n{SAVE_IPTABLES}"));
            node.write(path, text);
            let before = (node.snapshot(), read("/etc/iptables/rules.v4"));
            node.fails(
                NETFILTER,
                purge_files(),
                &[path, cause, "Nothing was changed"],
            );
            assert_eq!((node.snapshot(), read("/etc/iptables/rules.v4")), before);
            assert_says(
                &node.run(NETFILTER, json!({}))["warnings"],
                &[path, "by hand"],
            );
        });
    }
}

#[test]
fn a_file_past_the_limit_is_not_read() {
    on_new_node("nft", |node| {
        node.sh("mkdir /etc/iptables; truncate -s 129M /etc/iptables/rules.v4");
        node.fails(NETFILTER, purge_files(), &["rules.v4", "limit of 128 MiB"]);
        assert_says(
            &node.run(NETFILTER, json!({}))["warnings"],
            &["cannot check /etc/iptables/rules.v4"],
        );
    });
}

#[test]
fn a_backup_in_format_1_is_the_original_and_loads() {
    on_new_node("nft", |node| {
        let fixture = format!("{FIXTURES}/rules.v4.unproxy-v1.1798182000.bak");
        node.write("/etc/iptables/rules.v4", read(&fixture));
        let backup = node.run(NETFILTER, purge_files())["backups"][0]
            .as_str()
            .unwrap()
            .to_owned();
        assert!(
            backup.starts_with("/etc/iptables/rules.v4.unproxy-v1.") && backup.ends_with(".bak"),
            "{backup}"
        );
        assert_eq!(read(&backup), read(&fixture));
        assert!(
            node.sh(&format!("iptables-nft-restore < {fixture}; ipt -t nat -S"))
                .contains("-j KUBE-SERVICES")
        );
    });
}

#[test]
fn a_chain_that_an_included_file_uses_stays_however_it_is_included() {
    for include in [
        "site.d/[0-9]*.nft",
        "/etc/*.d/??-local.nft",
        "./site.d/10-local.nft",
    ] {
        on_new_node("nft", |node| {
            let chains = "table ip nat {\nchain KUBE-MARK-MASQ {\n}\nchain KUBE-SERVICES {\n}\n}";
            node.write(
                "/etc/nftables.conf",
                format!("{chains}\ndefine a = 1; include \"{include}\"\n"),
            );
            node.write(
                "/etc/site.d/10-local.nft",
                "table ip nat { chain site { jump KUBE-MARK-MASQ; }; }\n",
            );
            assert_eq!(
                node.run(NETFILTER, purge_files())["removed"],
                json!({"saved_lines": 2})
            );
            assert!(
                node.sh("cd /etc; nft -f nftables.conf; nft list ruleset")
                    .contains("jump KUBE-MARK-MASQ")
            );
        });
    }
}

#[test]
fn a_saved_set_stays_for_a_live_rule_and_for_any_spelling_in_a_file() {
    on_new_node("nft", |node| {
        node.sh(&format!("{IPVS_MODE_RULES} ipset save > /etc/ipset.conf; ipt -A INPUT -m set --match-set KUBE-CLUSTER-IP dst,dst"));
        let rules = "-A INPUT -m set --set KUBE-EXTERNAL-IP dst,dst\n-A INPUT -m set --match-set \"KUBE-LOOP-BACK\" dst,dst,src";
        node.write(
            "/etc/iptables/rules.v4",
            format!("*filter\n{rules}\nCOMMIT\n"),
        );
        assert_says(
            &node.run(NETFILTER, purge_files())["kept"],
            &["/etc/ipset.conf: ipset KUBE-EXTERNAL-IP"],
        );
        let left = node.sh("awk '/^create/ {print $2}' /etc/ipset.conf | sort");
        assert_eq!(left, "KUBE-CLUSTER-IP\nKUBE-EXTERNAL-IP\nKUBE-LOOP-BACK\n");
    });
}

#[test]
fn an_ipvs_file_can_still_be_edited_after_a_purge_that_only_warned() {
    on_new_node("nft", |node| {
        node.sh(IPVS_MODE_RULES);
        let foreign = "-A -t 192.0.2.100:6443 -s rr\n";
        node.write("/etc/ipvsadm.rules", "-A -t 10.233.0.1:https\n");
        assert_says(
            &node.run(INFO, json!({}))["warnings"],
            &["line 1 has a name"],
        );
        node.write(
            "/etc/ipvsadm.rules",
            format!("-A -t 10.233.0.1:443 -s rr\n{foreign}-A -u 192.0.2.11:30514\n"),
        );
        for module in [IPVS, NETFILTER, NETFILTER, INFO] {
            assert_says(
                &node.run(module, json!({}))["warnings"],
                &["/etc/ipvsadm.rules"],
            );
        }
        assert_eq!(
            node.run(NETFILTER, purge_files())["removed"],
            json!({"saved_lines": 2})
        );
        assert_eq!(
            node.sh("cat /etc/ipvsadm.rules; ls -A /run/unproxy"),
            foreign
        );
    });
}
