//! `config_file`, in the forms that people and tools save it.

use serde_json::json;

use crate::support::stand_in::{Answers, StandIn};
use crate::support::*;

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn preview(node: &Node, config: impl AsRef<[u8]>) -> serde_json::Value {
    node.write("/etc/config.conf", config);
    node.run(
        NETFILTER,
        in_check_mode(&json!({"keep_mode": "configured", "config_file": "/etc/config.conf"})),
    )["removed"]
        .clone()
}

#[test]
fn every_form_gives_the_same_mode() {
    on_new_node("nft", |node| {
        node.sh("load 1.34-iptables-nft; load 1.34-nftables-nft");
        let keeping = |mode| {
            node.run(NETFILTER, in_check_mode(&json!({"keep_mode": mode})))["removed"].clone()
        };
        let plain = format!("{HEAD}mode: nftables\n");
        let utf16: Vec<_> = format!("\u{feff}{plain}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        assert_eq!(preview(node, utf16), keeping("nftables"));
        assert_eq!(
            preview(node, [b"# B\xfcro\n", plain.as_bytes()].concat()),
            keeping("nftables")
        );
        for form in [
            plain.clone(),
            format!("{HEAD}mode: ipvs\nmode: nftables\n"),
            format!("base: &base {{mode: nftables}}\n<<: *base\n{HEAD}"),
            plain.replace('\n', "\r\n"),
            format!("\u{feff}{plain}"),
            format!(
                "# mode: ipvs\n{HEAD}mode: 'nftables' # was ipvs\nipvs:\n  excludeCIDRs: null\n"
            ),
            format!("---\nkind: InitConfiguration\nmode: ipvs\n---\n---\n{plain}ipvs:\n...\n"),
            "{\n\t\"kind\": \"KubeProxyConfiguration\",\n\t\"mode\": \"nftables\"\n}".into(),
            json!({"kind": "ConfigMap", "data": {"config.conf": plain}}).to_string(),
        ] {
            assert_eq!(preview(node, &form), keeping("nftables"), "{form}");
        }
        for mode in ["", "mode: \"\"", "mode:", "mode: null"] {
            assert_eq!(
                preview(node, format!("{HEAD}{mode}\n")),
                keeping("iptables"),
                "{mode}"
            );
        }
    });
}

#[test]
fn a_file_that_is_not_clearly_a_config_changes_nothing() {
    on_new_node("nft", |node| {
        node.sh("load 1.34-nftables-nft");
        let before = node.snapshot();
        let laughs: String = (1..40)
            .map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1))
            .collect();
        for (text, cause) in [
            (String::new(), "0 documents"),
            ("kind: Config\n".into(), "0 documents"),
            (format!("{HEAD}---\n{HEAD}"), "2 documents"),
            (format!("{HEAD}mode: ipsv\n"), "\"ipsv\" is not"),
            (format!("{HEAD}mode: [ipvs]\n"), "is not iptables"),
            (
                format!("{HEAD}ipvs:\n  excludeCIDRs: 10.0.0.0/8\n"),
                "not a list",
            ),
            (
                format!("{HEAD}ipvs:\n  excludeCIDRs: [10.0.0/8, 5]\n"),
                "CIDR range; \"5\" is not",
            ),
            (format!("token: hunter2\nkind: [\n{HEAD}"), "not valid YAML"),
            ("[".repeat(100_000), "not valid YAML"),
            (format!("a0: &a0 x\n{laughs}"), "not valid YAML"),
            ("#".repeat(2 << 20), "limit of 1 MiB"),
        ] {
            node.write("/etc/config.conf", text);
            let args = json!({"keep_mode": "configured", "config_file": "/etc/config.conf"});
            let result = node.fails(NETFILTER, args, &["/etc/config.conf", cause]);
            assert!(!result.to_string().contains("hunter2"));
        }
        node.sh("mkfifo /run/pipe");
        for (path, cause) in [
            ("/etc/missing", "no such file"),
            ("/etc", "not a regular file"),
            ("/run/pipe", "not a regular file"),
        ] {
            node.fails(IPVS, json!({"config_file": path}), &[path, cause]);
        }
        node.fails(
            NETFILTER,
            json!({"keep_mode": "configured"}),
            &["needs config_file"],
        );
        assert_eq!(node.snapshot(), before);
    });
}

#[test]
fn an_empty_mode_goes_by_the_release_that_runs() {
    on_new_node("nft", |node| {
        node.sh("load 1.34-iptables-nft; load 1.34-nftables-nft");
        for (minor, mode, goes) in [
            (39, "iptables", "nftables_tables"),
            (40, "nftables", "chains"),
        ] {
            let answers = Answers {
                minor,
                ..Answers::in_mode(mode)
            };
            let _proxy = StandIn::answering(node, "kube-proxy", answers, &[]);
            let removed = preview(node, HEAD);
            let kinds =
                ["nftables_tables", "chains"].map(|it| removed.get(it).is_some() == (it == goes));
            assert_eq!(kinds, [true; 2], "1.{minor}: {removed}");
        }
    });
}

#[test]
fn an_empty_mode_of_an_unknown_release_spares_the_only_mode_that_it_may_mean() {
    for (state, warns) in [("load 1.34-nftables-nft", true), (IPTABLES_MODE, false)] {
        on_new_node("nft", |node| {
            node.sh(state);
            node.write("/etc/config.conf", HEAD);
            let args = json!({"keep_mode": "configured", "config_file": "/etc/config.conf"});
            let result = node.run(NETFILTER, args.clone());
            assert_eq!(result["changed"], false);
            let warnings = result["warnings"].to_string();
            assert_eq!(warnings.contains("Name the mode"), warns, "{warnings}");
            node.sh("ipset restore < $nodes/1.23-ipvs-legacy/ipsets");
            let removed = &node.run(NETFILTER, args)["removed"];
            assert_eq!(
                Vec::from_iter(removed.as_object().unwrap().keys()),
                ["ipsets"]
            );
        });
    }
}
