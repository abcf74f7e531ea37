//! A node's states in a rollout, and the only ways between them.

use serde::{Deserialize, Serialize};

/// As the Node's labels record it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    /// kubeadm's DaemonSet has the node.
    #[default]
    Untouched,
    /// In a switch: one DaemonSet's pod is to end, and the other's is not to start yet.
    Stopping,
    /// kube-proxy is off the node, or the temporary DaemonSet runs it.
    Started,
    /// The node is also purged and verified.
    Finished,
    /// kubeadm's DaemonSet, if there is one, has the node, and nobody has seen it work since a change.
    Unverified,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// kube-proxy is to leave.
    Remove,
    /// kubeadm's pod is to end, for the temporary DaemonSet's.
    StopOwn,
    StartInterim,
    /// The temporary DaemonSet's pod is to end, for kubeadm's.
    StopInterim,
    /// kubeadm's pod may start.
    Return,
    /// The pods stay, and only leftover rules go. They may have been what served.
    Purge,
    Verify,
}

impl Progress {
    /// An event that does not apply changes nothing, so every step can be repeated.
    pub fn after(self, event: Event) -> Self {
        use {Event::*, Progress::*};
        match (self, event) {
            (Untouched | Unverified, Remove) => Started,
            (Untouched | Unverified, StopOwn) => Stopping,
            (Stopping, StartInterim) => Started,
            (Started | Finished, StopInterim) => Stopping,
            (Stopping | Started | Finished, Return) => Unverified,
            (Untouched, Purge) => Unverified,
            (Finished, Purge) => Started,
            (Started, Verify) => Finished,
            (Unverified, Verify) => Untouched,
            _ => self,
        }
    }

    /// Nothing says that Services work there.
    pub fn is_half_done(self) -> bool {
        matches!(self, Self::Stopping | Self::Started | Self::Unverified)
    }

    /// It is half done, and kubeadm's kube-proxy is not even there to help.
    pub fn is_cut_off(self) -> bool {
        self.is_half_done() && self.is_away()
    }

    /// kubeadm's DaemonSet is kept off the node.
    pub fn is_away(self) -> bool {
        matches!(self, Self::Stopping | Self::Started | Self::Finished)
    }
}

/// What a run does to one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Remove,
    Restore,
    /// To the temporary DaemonSet, which runs the new mode.
    Switch,
    /// To kubeadm's DaemonSet, which runs the old mode.
    SwitchBack,
    /// To kubeadm's DaemonSet, which runs the new mode too.
    HandOver,
    /// Its kube-proxy, or the lack of one, is right. It is only purged and verified.
    Clean,
}

impl Change {
    /// Where a node that was at `from` must be, once its pods have been exchanged.
    pub fn leads_to(self, from: Progress) -> Progress {
        let events: &[Event] = match self {
            // A node that starts kube-proxy may have done so again since it was finished.
            Self::Remove => &[Event::Purge, Event::Remove],
            Self::Switch => &[Event::Purge, Event::StopOwn, Event::StartInterim],
            Self::Restore | Self::SwitchBack | Self::HandOver => &[Event::Return],
            Self::Clean => &[Event::Purge],
        };
        events.iter().fold(from, |state, event| state.after(*event))
    }

    /// The change that undoes this one on a node that was at `from`, if there is anything
    /// better to go back to.
    pub fn rollback(self, from: Progress) -> Option<Self> {
        match self {
            Self::Remove => Some(Self::Restore),
            Self::Switch => Some(Self::SwitchBack),
            Self::SwitchBack | Self::HandOver if from == Progress::Finished => Some(Self::Switch),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Change, Event, Progress::*};

    #[test]
    fn each_change_leads_to_a_state_that_only_a_verification_ends() {
        for (change, from, reached, verified) in [
            (Change::Remove, Untouched, Started, Finished),
            (Change::Remove, Started, Started, Finished),
            (Change::Remove, Unverified, Started, Finished),
            (Change::Switch, Untouched, Started, Finished),
            (Change::Switch, Stopping, Started, Finished),
            (Change::Restore, Finished, Unverified, Untouched),
            (Change::SwitchBack, Stopping, Unverified, Untouched),
            (Change::HandOver, Finished, Unverified, Untouched),
            (Change::Clean, Untouched, Unverified, Untouched),
            (Change::Clean, Finished, Started, Finished),
        ] {
            assert_eq!(change.leads_to(from), reached, "{change:?} {from:?}");
            assert!(reached.is_half_done());
            assert_eq!(reached.after(Event::Verify), verified);
            assert!(!verified.is_half_done());
        }
    }

    #[test]
    fn a_node_without_any_pod_is_never_verified() {
        assert_eq!(Stopping.after(Event::Verify), Stopping);
    }

    #[test]
    fn a_rollback_goes_only_to_what_has_worked() {
        for (change, from, rollback) in [
            (Change::Remove, Started, Some(Change::Restore)),
            (Change::Switch, Untouched, Some(Change::SwitchBack)),
            (Change::SwitchBack, Finished, Some(Change::Switch)),
            (Change::SwitchBack, Started, None),
            (Change::HandOver, Finished, Some(Change::Switch)),
            (Change::Restore, Finished, None),
            (Change::Clean, Finished, None),
        ] {
            assert_eq!(change.rollback(from), rollback, "{change:?} {from:?}");
        }
    }
}
