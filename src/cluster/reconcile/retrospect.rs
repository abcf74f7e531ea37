//! Notes what kube-proxy was before the run, for its closing lines.

use super::Reconciler;
use crate::cluster::objects::rollout::REMOVAL;
use crate::cluster::plans::switch::under_way;
use crate::cluster::snapshot::Snapshot;
use crate::rollout::closing::{self, After, Before, Removed};

impl Reconciler<'_> {
    /// Only the first plan of a run sees that.
    pub(super) fn note_what_was_before(&mut self, cluster: &Snapshot) {
        let is_off = |node| cluster.progress(REMOVAL, node).is_away();
        let config = cluster.proxy_config().unwrap_or_default();
        let former = config.map(|it| self.run.overrides.undoing(&it));
        let own = self.members.iter().flat_map(|it| &it.host.spec.proxy);
        self.run.outcome.before.get_or_insert(Before {
            mode: self.run.configured_mode,
            removed: match cluster.daemon_set() {
                None if !own.clone().any(|it| it.runs()) => Removed::Everywhere,
                None if own.clone().all(|it| it.runs()) => Removed::Nowhere,
                None => Removed::Partly,
                Some(_) if cluster.nodes().any(is_off) => Removed::Partly,
                Some(_) => Removed::Nowhere,
            },
            switching_to: under_way(cluster).unwrap_or_default().map(|it| it.mode),
            proxy_config: former.unwrap_or_default(),
        });
    }

    /// Adds to the lines of `sum_up`, for a run that has changed something or would.
    pub(super) fn look_back(&mut self, cluster: &Snapshot) {
        let hosts = self.members.iter().map(|it| &it.host);
        let without = hosts.filter(|it| {
            it.spec.progress.is_away() || it.spec.proxy.as_ref().is_some_and(|own| !own.runs())
        });
        let after = After {
            operation: self.run.operation,
            mode: self.run.goal(),
            can_restore: self.run.is_on_nodes || cluster.own_daemon_set().is_some(),
            has_kubespray: self.members.have_kubespray(cluster),
            hosts_without: without.map(|it| &*it.name).collect(),
        };
        let outcome = &mut self.run.outcome;
        let before = outcome.before.as_ref();
        let Some(found) = before.and_then(|it| closing::retrospect(it, &after)) else {
            return;
        };
        if self.check_mode {
            outcome.messages[0] += &format!(" At present it is {}.", found.former);
        } else {
            outcome.messages[0] += &format!(" Before, it was {}.", found.former);
            outcome.messages.push(found.way_back);
        }
    }
}
