//! The captures as files that are loaded at boot.

use unproxy::model::{Family, Node};
use unproxy::ownership::firewall::Site;
use unproxy::ownership::saved::{self, Format, Known, SavedFile};
use unproxy::ownership::{Mode, Policy};

use crate::capture::*;

/// The lines that each file keeps.
fn edited(node: &Node, policy: &Policy, files: &[(Format, String)]) -> Vec<Vec<String>> {
    let known = Known {
        node,
        policy,
        plan: &purge(node, policy),
        site: &Site::of(node),
        remembered: Default::default(),
    };
    let files = Vec::from_iter(files.iter().map(|(format, text)| SavedFile {
        format: *format,
        text,
    }));
    let edit = |(file, finding): (&SavedFile, saved::Finding)| {
        assert_eq!(finding.obstacle, None);
        let lines = file.text.lines().enumerate();
        let kept = lines.filter(|(number, _)| !finding.lines.contains(number));
        kept.map(|(_, line)| line.to_owned()).collect()
    };
    let findings = saved::judge(&files, &known);
    files.iter().zip(findings).map(edit).collect()
}

#[test]
fn a_file_keeps_the_chains_and_hooks_that_the_kernel_keeps() {
    for (capture, name) in [
        ("1.18-iptables-legacy", "iptables.legacy.v4"),
        ("1.23-ipvs-legacy", "iptables.legacy.v4"),
        ("1.34-iptables-nft", "iptables.nft.v4"),
        ("1.34-ipvs-nft", "iptables.nft.v4"),
    ] {
        let files = [(Format::Iptables(Family::Ip), file(capture, name).unwrap())];
        for policy in Mode::ALL.map(keeping) {
            let node = node(capture);
            let (mut table, mut in_file) = (String::new(), Vec::new());
            for line in edited(&node, &policy, &files).concat() {
                match line.split(' ').collect::<Vec<_>>()[..] {
                    [name] if name.starts_with('*') => table = name[1..].into(),
                    [name, "-", _] => in_file.push(format!("{table} {}", &name[1..])),
                    ["-A", chain, .., "-j", target] if !chain.starts_with("KUBE-") => {
                        in_file.push(format!("{table} {chain} -j {target}"));
                    }
                    _ => {}
                }
            }
            in_file.sort();
            let live = left(&node, &purge(&node, &policy), Family::Ip);
            assert_eq!(in_file, live, "{capture}, {policy:?}");
        }
    }
}

#[test]
fn nftables_modes_tables_go_whole_unless_that_mode_is_kept() {
    let own = "table inet mine {\n\tchain kube-proxy {\n\t}\n}";
    let text = file("1.34-nftables-nft", "nftables").unwrap() + own;
    let files = [(Format::Nft, text.clone())];
    let after = |policy| edited(&Node::default(), &policy, &files)[0].join("\n");
    assert_eq!(after(Policy::default()), own);
    assert_eq!(after(keeping(Mode::Iptables)), own);
    assert_eq!(after(keeping(Mode::Nftables)), text);
}

#[test]
fn saved_services_and_sets_go_but_for_other_owners() {
    let (capture, balancer, set) = (
        "1.34-ipvs-nft",
        "-A -t 192.0.2.11:6443 -s rr",
        "create KUBE-MINE hash:ip",
    );
    let files = [
        (Format::Ipvs, file(capture, "ipvs").unwrap() + balancer),
        (Format::Ipset, file(capture, "ipsets").unwrap() + set),
    ];
    let after = edited(&node(capture), &Policy::default(), &files);
    assert_eq!(after, [[balancer], [set]]);
}
