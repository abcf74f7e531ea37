//! The hosts of one call, and what can be asked of them all.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::member::Member;
use crate::cluster::objects::{Node, kubeadm};
use crate::cluster::plans::Names;
use crate::cluster::snapshot::Snapshot;
use crate::rollout::check::Check;
use crate::rollout::lifecycle::State;
use crate::rollout::run::Host;
use crate::rollout::settings::Settings;

#[derive(Default)]
pub struct Members(pub Vec<Member>);

impl Deref for Members {
    type Target = [Member];

    fn deref(&self) -> &[Member] {
        &self.0
    }
}

impl DerefMut for Members {
    fn deref_mut(&mut self) -> &mut [Member] {
        &mut self.0
    }
}

impl Members {
    pub fn in_state(&self, state: State) -> impl Iterator<Item = &Member> + Clone {
        self.iter().filter(move |it| it.is(state))
    }

    pub fn in_state_mut(&mut self, state: State) -> impl Iterator<Item = &mut Member> {
        self.iter_mut().filter(move |it| it.is(state))
    }

    pub fn hosts_in(&self, state: State) -> impl Iterator<Item = &Host> + Clone {
        self.in_state(state).map(|it| &it.host)
    }

    pub fn nodes_in(&self, state: State) -> Names {
        let hosts = self.hosts_in(state);
        hosts.map(|it| it.spec.node.clone()).collect()
    }

    /// The Nodes of those pending hosts that are `wanted`.
    pub fn due<'a>(
        &self,
        cluster: &'a Snapshot,
        wanted: impl Fn(&Member) -> bool,
    ) -> Vec<&'a Node> {
        let due = self.in_state(State::Pending).filter(|it| wanted(it));
        due.filter_map(|it| it.node(cluster)).collect()
    }

    /// For the settings that all hosts agree on.
    pub fn settings(&self) -> &Settings {
        &self[0].settings
    }

    /// The checks that are not a node's own are left out only if every host leaves them out.
    pub fn skipped(&self) -> Vec<&'static str> {
        let mut names = Check::SKIPPABLE.to_vec();
        for Member { settings, .. } in self.iter() {
            names.retain(|name| settings.skipped.iter().any(|own| own == name));
        }
        names
    }

    /// Its DaemonSet may be outside kube-system, where a batch does not look unless asked to.
    pub fn have_a_replacement_in_ipvs(&self) -> bool {
        self.iter()
            .any(|it| it.host.spec.plugin.serves_through_ipvs())
    }

    pub fn longest(&self, duration: impl Fn(&Settings) -> Duration) -> Duration {
        let each = self.iter().map(|it| duration(&it.settings));
        each.max().unwrap_or_default()
    }

    /// Whether Kubespray manages the cluster, by any host's word or by what the cluster shows.
    pub fn have_kubespray(&self, cluster: &Snapshot) -> bool {
        let shows = self.show_kubespray(cluster);
        self.iter().any(|it| it.is_kubesprays(shows))
    }

    pub fn show_kubespray(&self, cluster: &Snapshot) -> bool {
        let settings = cluster.get(&kubeadm::settings());
        settings.is_some_and(kubeadm::is_kubesprays) || self.have_kubesprays_files()
    }

    /// By the hosts alone.
    pub fn suggest_kubespray(&self) -> bool {
        let shows = self.have_kubesprays_files();
        self.iter().any(|it| it.is_kubesprays(shows))
    }

    fn have_kubesprays_files(&self) -> bool {
        let mut results = self.iter().filter_map(Member::checked);
        results.any(|it| it.kubespray)
    }
}
