//! Keeping the old mode in force until the new one has synced.
//!
//! A starting kube-proxy deletes the other mode's state by running that mode's programs, and goes
//! on if they fail. So its pod gets files of those names that cannot run, first on its PATH.

use std::path::Path;

use super::check::{Check, Findings};
use crate::model::releases::NFTABLES_SPARES_IPVS;
use crate::ownership::Mode;

/// First on the PATH of nearly every image, and empty in kube-proxy's.
pub const FOLDER: &str = "/usr/local/sbin";

/// iptables and IPVS mode delete nothing of each other's.
pub fn programs_to_hide(old: Mode, new: Mode) -> &'static [&'static str] {
    match (old == Mode::Nftables, new == Mode::Nftables) {
        (true, false) => &["nft"],
        (false, true) => &[
            "iptables",
            "iptables-restore",
            "iptables-save",
            "ip6tables",
            "ip6tables-restore",
            "ip6tables-save",
            "ipset",
            "modprobe",
        ],
        _ => &[],
    }
}

/// From kube-proxy's PATH, and where that finds the firewall's programs.
pub fn obstacle_in_image<'a>(
    path: &str,
    programs: impl IntoIterator<Item = &'a String>,
) -> Option<String> {
    let is_before = |folder: &&str| Path::new(folder) != Path::new(FOLDER);
    let mut in_reach: Vec<_> = path.split(':').take_while(is_before).collect();
    if in_reach.len() == path.split(':').count() {
        return Some(format!("its PATH lacks {FOLDER}"));
    }
    in_reach.push(FOLDER);
    let is_in_the_way = |program: &&String| {
        in_reach
            .iter()
            .any(|folder| Path::new(program).parent() == Some(Path::new(folder)))
    };
    let found = programs.into_iter().find(is_in_the_way)?;
    Some(format!("its image has {found}"))
}

/// Up to 1.32 it flushes IPVS over netlink, whatever becomes of the programs.
pub fn flushes_ipvs_regardless(old: Mode, new: Mode, minor: u32) -> bool {
    (old, new) == (Mode::Ipvs, Mode::Nftables) && minor < NFTABLES_SPARES_IPVS
}

/// The mode to go to now, on the way to `goal`. `under_way` is that of an unfinished switch.
pub fn next_mode(own: Mode, under_way: Option<Mode>, goal: Mode, minor: u32) -> Mode {
    let is_first_part = matches!(
        (own, under_way),
        (Mode::Ipvs, None) | (Mode::Ipvs | Mode::Iptables, Some(Mode::Iptables))
    );
    match is_first_part && flushes_ipvs_regardless(Mode::Ipvs, goal, minor) {
        true => Mode::Iptables,
        false => goal,
    }
}

pub fn refuse(old: Mode, obstacle: &str, remedy: &str, findings: &mut Findings) {
    let open = match old {
        Mode::Ipvs => ". Every connection that is open through IPVS would be cut",
        _ => "",
    };
    findings.refuse(
        Check::Gap,
        format!(
            "kube-proxy would delete the old mode's rules before it has written its own, since {obstacle}. \
             New connections would fail until its first sync: nearly a second with 400 Services, and \
             longer on a slow or busy node{open}"
        ),
        format!("{remedy}, or skip this check and drain each batch with unproxy_drain"),
    );
}

/// When kube-proxy would start in nftables mode beside kube-router.
#[derive(Clone, Copy)]
pub enum Occasion {
    Rollback,
    Restore,
}

pub fn refuse_the_flush(occasion: Occasion, obstacle: &str, findings: &mut Findings) {
    let (occasion, remedy) = match occasion {
        Occasion::Rollback => (
            "a rollback",
            "Run switch_mode to iptables before the removal",
        ),
        Occasion::Restore => (
            "the restore",
            "Set unproxy_mode to iptables if its DaemonSet is gone. If kube-router does not serve \
             anyway, skip this check",
        ),
    };
    findings.refuse(
        Check::ForeignIpvs,
        format!(
            "{occasion} would start kube-proxy in nftables mode, which flushes kube-router's IPVS \
             services and so breaks the connections through them. It cannot be kept from that, since {obstacle}"
        ),
        remedy,
    );
}

#[cfg(test)]
mod tests {
    use crate::ownership::Mode::{Iptables, Ipvs, Nftables};

    #[test]
    fn only_the_way_from_ipvs_to_nftables_before_1_33_has_two_parts() {
        for (own, under_way, goal, minor, next) in [
            (Ipvs, None, Nftables, 32, Iptables),
            (Ipvs, Some(Iptables), Nftables, 32, Iptables),
            (Iptables, Some(Iptables), Nftables, 32, Iptables),
            (Iptables, None, Nftables, 32, Nftables),
            (Iptables, Some(Nftables), Nftables, 32, Nftables),
            (Ipvs, Some(Nftables), Nftables, 32, Nftables),
            (Ipvs, None, Nftables, 33, Nftables),
            (Nftables, None, Ipvs, 32, Ipvs),
        ] {
            assert_eq!(super::next_mode(own, under_way, goal, minor), next);
        }
    }

    #[test]
    fn the_folder_must_be_empty_and_come_before_the_programs() {
        for (path, program, works) in [
            (
                "/usr/local/sbin:/usr/local/bin:/usr/sbin",
                "/usr/sbin/nft",
                true,
            ),
            ("/opt:/usr/local/sbin/:/sbin", "/sbin/nft", true),
            ("/usr/sbin:/usr/local/sbin", "/usr/sbin/nft", false),
            ("/usr/local/sbin:/usr/sbin", "/usr/local/sbin/nft", false),
            ("/usr/sbin", "/usr/sbin/nft", false),
        ] {
            let obstacle = super::obstacle_in_image(path, [&program.to_owned()]);
            assert_eq!(obstacle.is_none(), works, "{path} {program}");
        }
    }
}
