//! What needs IPVS, dummy devices or a stock kernel's limits.

mod carry;
mod detach;
mod hold;
mod ipvs;
mod limits;
mod rehearsal;
mod user_namespace;

use crate::flows::FLOW;
use crate::support::scenario::Scenario;
use crate::support::*;
use crate::{kills, modes, random};

#[test]
#[ignore = "needs the guest"]
fn iptables_and_nftables_modes_go_on_this_kernel_too() {
    let ours = &format!(
        "load 1.34-iptables-nft; load 1.34-nftables-nft; load 1.23-iptables-legacy\n{FLOW} flow udp 10.233.0.3 53 --zone 7"
    );
    Scenario {
        ours,
        others: &[FIREWALL],
        ..Scenario::default()
    }
    .check();
}

#[test]
#[ignore = "needs the guest"]
fn the_four_switches_to_and_from_ipvs() {
    modes::check_switches_to("ipvs", &["iptables", "nftables"]);
    modes::check_switches_to("iptables", &["ipvs"]);
    modes::check_switches_to("nftables", &["ipvs"]);
}

#[test]
#[ignore = "needs the guest"]
fn random_foreign_state_survives() {
    random::seeds(2).for_each(|seed| {
        random::check_seed(
            seed,
            &[
                ("nft", "load 1.34-ipvs-nft"),
                ("legacy", "load 1.23-ipvs-legacy"),
            ],
        )
    });
}

/// Six kills on each of the two guest kernels, at different moments.
#[test]
#[ignore = "needs the guest"]
fn ipvs_purge_can_be_killed() {
    let ours = &format!(
        "{}{FLOW} flow udp 10.233.0.3 53; flow udp 192.0.2.11 30514",
        ipvs::SMALL_NODE
    );
    let seed = nix::sys::utsname::uname().unwrap().release().len() as u64;
    kills::check_kills(
        &Scenario {
            ours,
            others: &["ipvsadm -A -t 192.0.2.11:6443"],
            ..Scenario::default()
        },
        6,
        seed,
    );
}
