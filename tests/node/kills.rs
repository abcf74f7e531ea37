//! SIGKILL at seeded moments: 88 here, and 12 more with IPVS in the guest.

use nix::libc;

use crate::flows::{FLOW, LIVE, STALE};
use crate::support::scenario::Scenario;
use crate::support::snapshot::assert_same;
use crate::support::traced::{Call, Traced};
use crate::support::*;

/// Stops at the given one of the moments around a call that can change something, counted from
/// the journal's first write. False if the run had fewer; `seen` tells how many.
fn run_to(run: &mut Traced, moment: usize, seen: &mut usize) -> bool {
    const CHANGING: [i64; 4] = [
        libc::SYS_setsockopt,
        libc::SYS_write,
        libc::SYS_unlink,
        libc::SYS_fsync,
    ];
    let mut has_begun = false;
    run.run_until(|call: Call| {
        has_begun |= call.is_rename();
        *seen += usize::from(
            has_begun
                && (call.message.is_some() || call.is_rename() || CHANGING.contains(&call.number)),
        );
        *seen > moment
    })
}

/// A kill between replacing a legacy table and restoring its counters zeroes them.
fn without_legacy_counters(lines: &[String]) -> Vec<String> {
    let strip = |line: &String| match line.starts_with("legacy") {
        true => line
            .split(' ')
            .filter(|word| !word.starts_with('['))
            .collect::<Vec<_>>()
            .join(" "),
        false => line.clone(),
    };
    lines.iter().map(strip).collect()
}

/// Kills the scenario's first module. The moments are drawn from all but its last look at the node.
pub fn check_kills(scenario: &Scenario, kills: usize, seed: u64) {
    let start = |node: &Node| {
        Traced::start(
            node,
            scenario.order[0],
            &scenario.args_of(scenario.order[0]),
        )
    };
    let mut moments = 0;
    on_new_node(scenario.backend, |node| {
        scenario.set_up(node);
        assert!(!run_to(&mut start(node), usize::MAX, &mut moments));
    });
    let mut chosen: Vec<_> = (0..moments * 3 / 4).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut chosen);
    assert!(chosen.len() >= kills, "only {moments} moments");
    for moment in chosen.into_iter().take(kills) {
        println!("kill at moment {moment} of {moments}");
        on_new_node(scenario.backend, |node| {
            let expected = without_legacy_counters(&scenario.set_up(node).1);
            let mut run = start(node);
            assert!(run_to(&mut run, moment, &mut 0));
            run.kill();
            let mut survivors = without_legacy_counters(&node.snapshot());
            survivors.retain(|line| expected.contains(line));
            assert_same(&survivors, &expected);
            scenario.purge(node);
            assert_same(&without_legacy_counters(&node.snapshot()), &expected);
        });
    }
}

fn check_netfilter_kills(backend: &'static str, state: &str, seed: u64) {
    let ours = &format!("{state}\n{FLOW}{STALE}");
    let scenario = Scenario {
        backend,
        ours,
        others: &[FIREWALL, FLOW, LIVE],
        order: [NETFILTER, IPVS],
        ..Scenario::default()
    };
    check_kills(&scenario, 22, seed);
}

#[test]
fn iptables_mode_on_nft() {
    check_netfilter_kills("nft", "load 1.34-iptables-nft; load 1.34-nftables-nft", 1);
}

#[test]
fn iptables_mode_on_legacy() {
    check_netfilter_kills("legacy", IPTABLES_MODE, 2);
}

#[test]
fn ipvs_modes_rules_on_nft() {
    check_netfilter_kills("nft", IPVS_MODE_RULES, 3);
}

#[test]
fn ipvs_modes_rules_on_legacy() {
    check_netfilter_kills("legacy", IPVS_MODE_RULES, 4);
}
