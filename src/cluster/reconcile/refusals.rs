//! What speaks against a run, and whom it concerns.

use std::collections::BTreeMap;

use crate::rollout::check::Refusal;
use crate::rollout::some_of;

#[derive(Default)]
pub struct Refusals {
    pub of_cluster: Vec<Refusal>,
    /// Each with the name of its host.
    pub of_hosts: Vec<(String, Refusal)>,
}

impl From<Vec<Refusal>> for Refusals {
    fn from(of_cluster: Vec<Refusal>) -> Self {
        let of_hosts = Vec::new();
        Self {
            of_cluster,
            of_hosts,
        }
    }
}

impl Refusals {
    pub fn is_empty(&self) -> bool {
        self.of_cluster.is_empty() && self.of_hosts.is_empty()
    }

    pub fn add(&mut self, host: &str, refusals: impl IntoIterator<Item = Refusal>) {
        let named = refusals.into_iter().map(|it| (host.to_owned(), it));
        self.of_hosts.extend(named);
    }

    /// One for each refusal, with the hosts that share it.
    pub fn lines(self) -> Vec<String> {
        let unnamed = self.of_cluster.into_iter().map(|it| (it, Vec::new()));
        let mut hosts = BTreeMap::from_iter(unnamed);
        for (host, refusal) in self.of_hosts {
            hosts.entry(refusal).or_default().push(host);
        }
        let line = |(mut refusal, hosts): (Refusal, Vec<String>)| {
            if !hosts.is_empty() {
                refusal.problem = format!("{}: {}", some_of(hosts), refusal.problem);
            }
            refusal.to_string()
        };
        hosts.into_iter().map(line).collect()
    }
}
