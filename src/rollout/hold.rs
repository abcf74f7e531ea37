//! When a node holds back the new connections that Felix has not judged.

use super::lifecycle::State;
use super::run::NodeSpec;
use crate::ownership::Mode;

/// How packets may get past Felix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gaps {
    /// As it changes its backend, it deletes its old rules before the new ones are there.
    pub no_rules: bool,
    /// It judges what IPVS serves only once it has restarted with support for that.
    pub through_ipvs: bool,
}

/// As kube-proxy starts in that mode. The hold stays until the run ends, since a rollback moves
/// Felix again with no task ahead of it.
pub fn at_first(spec: &NodeSpec, starting: Option<Mode>) -> Option<Gaps> {
    let no_rules = spec.felix.is_some();
    let restarts_felix = no_rules || spec.status.state == State::RollingBack;
    let through_ipvs = restarts_felix && starting == Some(Mode::Ipvs);
    (no_rules || through_ipvs).then_some(Gaps {
        no_rules,
        through_ipvs,
    })
}

/// Once IPVS serves no more, on a node that had it. The purge ends Felix's support for it, and a
/// rollback would start IPVS mode with no task ahead of it.
pub fn after_ipvs(spec: &NodeSpec) -> Option<Gaps> {
    let leaves = spec.felix_signs.is_some()
        && spec.status.state == State::Changing
        && spec.verify.mode.is_some_and(|it| it != Mode::Ipvs);
    leaves.then_some(Gaps {
        no_rules: spec.felix.is_some(),
        through_ipvs: true,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network_plugins::felix::{Backend, Move, Signs};

    #[test]
    fn each_restart_of_felix_has_its_gaps_held() {
        use Mode::{Iptables, Ipvs, Nftables};
        use State::{Changing, RollingBack};
        let name = |gaps: Option<Gaps>| match gaps.map(|it| (it.no_rules, it.through_ipvs)) {
            None => "",
            Some((true, true)) => "both",
            Some((true, false)) => "rules",
            Some((false, true)) => "ipvs",
            Some((false, false)) => "an empty table",
        };
        for (state, mode, moves, first, later) in [
            (Changing, Some(Nftables), true, "rules", "both"),
            (Changing, Some(Iptables), false, "", "ipvs"),
            (Changing, Some(Ipvs), true, "both", ""),
            (Changing, Some(Ipvs), false, "", ""),
            (Changing, None, true, "rules", ""),
            (Changing, None, false, "", ""),
            (RollingBack, Some(Ipvs), true, "both", ""),
            (RollingBack, Some(Ipvs), false, "ipvs", ""),
            (RollingBack, Some(Iptables), true, "rules", ""),
            (RollingBack, Some(Iptables), false, "", ""),
        ] {
            let mut spec = NodeSpec {
                felix: moves.then(|| Move {
                    to: Backend::of(mode),
                    edit: None,
                }),
                felix_signs: Some(Signs {
                    devices: vec!["cali".into()],
                    masks: [0xffff_0000; 2],
                }),
                ..NodeSpec::default()
            };
            (spec.status.state, spec.verify.mode) = (state, mode);
            let found = (name(at_first(&spec, mode)), name(after_ipvs(&spec)));
            assert_eq!(found, (first, later), "{state:?} {mode:?} {moves}");
        }
    }
}
