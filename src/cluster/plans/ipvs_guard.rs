//! kube-proxy in nftables mode flushes all of IPVS when it starts, and with that the Services that
//! kube-router serves. From 1.34 it leaves IPVS alone if `modprobe` fails, so while a removal or a
//! restore may start it beside kube-router, its DaemonSet hides that program.

use serde_json::Value;

use super::Plan;
use crate::cluster::checks::{Findings, replacement};
use crate::cluster::objects::rollout::REMOVAL;
use crate::cluster::objects::{gapless, kubeadm};
use crate::cluster::snapshot::Snapshot;
use crate::model::releases::NFTABLES_NEEDS_MODPROBE;
use crate::ownership::Mode;
use crate::rollout::gapless::{Occasion, refuse_the_flush};

#[derive(PartialEq)]
pub enum Guard {
    Needless,
    Possible,
    /// With the obstacle.
    Impossible(String),
}

impl Guard {
    /// For a kube-proxy that is to start from this DaemonSet, in this mode.
    pub fn of(cluster: &Snapshot, daemon_set: &Value, mode: Option<Mode>) -> Self {
        if mode != Some(Mode::Nftables) || !replacement::serves_through_ipvs(cluster) {
            Self::Needless
        } else if cluster.minor_of(Some(daemon_set)) < NFTABLES_NEEDS_MODPROBE {
            Self::Impossible(format!("its release is before 1.{NFTABLES_NEEDS_MODPROBE}"))
        } else if gapless::folder_is_taken(daemon_set) {
            Self::Impossible(format!(
                "its DaemonSet mounts something at {}",
                gapless::FOLDER
            ))
        } else {
            Self::Possible
        }
    }

    pub fn of_a_rollback(cluster: &Snapshot) -> Self {
        let mode = super::restore::mode(cluster, None).unwrap_or_default();
        let daemon_set = cluster.daemon_set();
        daemon_set.map_or(Self::Needless, |it| Self::of(cluster, it, mode))
    }

    pub fn check(&self, occasion: Occasion, findings: &mut Findings) {
        if let Self::Impossible(obstacle) = self {
            refuse_the_flush(occasion, obstacle, findings);
        }
    }
}

impl Plan {
    /// Only with our node affinity in place, since the edit would otherwise restart every pod.
    pub(super) fn guard_ipvs(&mut self, cluster: &Snapshot) {
        if cluster.daemon_set().is_some_and(|it| !gapless::is_in(it)) {
            self.edit(kubeadm::daemon_set(), "hide modprobe", |daemon_set| {
                gapless::hide_modprobe(daemon_set);
                Ok(())
            });
        }
    }

    /// Comes ahead of `remove_affinity`. A DaemonSet that was created with our edits has no revision
    /// without them yet, and its pods can be spared a restart only once it has.
    pub(super) fn restore_the_template(&mut self) {
        self.edit(
            kubeadm::daemon_set(),
            "the original pod template",
            |daemon_set| {
                let mut plain = daemon_set.clone();
                REMOVAL.remove_affinity(&mut plain);
                daemon_set["spec"]["template"] = plain["spec"]["template"].take();
                Ok(())
            },
        );
    }
}
