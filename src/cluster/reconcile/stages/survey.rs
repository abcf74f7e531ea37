//! The first stage: are the settings sound, and what has the cluster in store for each host?

use std::collections::BTreeMap;

use anyhow::Result;

use crate::cluster::checks::config_source;
use crate::cluster::checks::hazards::nftables;
use crate::cluster::fetch::Scope;
use crate::cluster::objects::scheduling::runs_on;
use crate::cluster::objects::{NAMESPACE, kubeadm};
use crate::cluster::plans::Names;
use crate::cluster::preflight;
use crate::cluster::reconcile::{Member, Reconciler, Refusals};
use crate::cluster::server::Needs;
use crate::cluster::snapshot::Snapshot;
use crate::ownership::Mode;
use crate::rollout::lifecycle::{Event, State};
use crate::rollout::messages::bad_setting;
use crate::rollout::operation::Operation;
use crate::rollout::protocol::{Batching, Next, Stage};
use crate::rollout::run::{NodeSpec, Outcome, Run};
use crate::rollout::some_of;

type Reader = fn(&Member) -> String;

impl Reconciler<'_> {
    pub fn survey(&mut self, mut problems: Refusals) -> Result<Next> {
        self.start_afresh();
        self.require_own_cluster()?;
        // Felix's settings tell which nodes a switch has work for.
        let hazards = self.run.operation == Operation::Switch;
        let needs = Needs {
            hazards,
            ..Needs::default()
        };
        self.choose_a_config()?;
        let cluster = self.read(&Scope::Cluster, needs)?;
        self.run.has_daemon_set = cluster.daemon_set().is_some();
        let outcome = &mut self.run.outcome;
        if outcome.started == 0 {
            outcome.started = self.server.now();
        }
        if let Some(info) = &mut outcome.cluster {
            (info.release, info.nodes) = (cluster.version.clone(), cluster.nodes().count());
        }
        let disagreements = self.disagreements().into_iter();
        problems.of_cluster.extend(disagreements.map(bad_setting));
        problems.of_hosts.extend(self.sample()?.of_hosts);
        if !problems.is_empty() {
            return self.refuse(&cluster, problems);
        }
        self.read_config(&cluster);
        self.run.api_service = Some(cluster.api_address()?);
        let settings = cluster.get(&kubeadm::settings());
        self.run.pod_cidrs = settings.map(kubeadm::pod_cidrs).unwrap_or_default();
        let aim = self.procedure.aim(self.view(&cluster))?;
        if let Some(config) = &aim.wanted_config {
            self.run.note_ranges(Some(config));
        }
        (self.run.mode, self.run.overrides) = (aim.mode, aim.overrides);
        (self.run.final_mode, self.run.wanted_config) = (aim.final_mode, aim.wanted_config);
        (self.run.shared_cidrs).extend(config_source::ranges_on_flags(&cluster));
        self.read_for_the_new_mode(&cluster)?;
        self.write_wanted_configs();
        self.note_felix(&cluster);
        self.update_specs(&cluster)?;
        for member in self.members.iter_mut() {
            if member.node(&cluster).is_some_and(|it| !it.is_ready()) {
                member.take(Event::GoDown);
            }
        }
        for Member { host, settings } in self.members.in_state_mut(State::Unchanged) {
            host.spec.peers = Vec::from_iter(settings.probe_from.clone());
            host.spec.tasks = Stage::Plan.node_tasks().into();
        }
        if self.run.operation == Operation::Verify {
            let hosts = self.members.hosts_in(State::Unchanged);
            self.choose_peers(&Vec::from_iter(hosts.map(|it| vec![it.name.clone()])));
        }
        Ok(Stage::Plan.into())
    }

    /// A survey may follow an earlier batch of the operator's play, or an earlier survey.
    fn start_afresh(&mut self) {
        let earlier = std::mem::take(&mut self.run);
        self.run = Run {
            operation: self.call.operation,
            peers: self.call.peers.clone(),
            batches_follow: self.goes_on_to_batches(),
            is_planned: self.call.batching == Batching::Planned,
            is_on_nodes: earlier.is_on_nodes,
            is_second_part: earlier.is_second_part,
            holds_lock: earlier.holds_lock,
            hosts_done: earlier.hosts_done,
            had_affinity: earlier.had_affinity,
            foreign_clusters: earlier.foreign_clusters,
            outcome: Outcome {
                failed: false,
                messages: Vec::new(),
                version: env!("CARGO_PKG_VERSION").into(),
                ..earlier.outcome
            },
            ..Run::default()
        };
        for Member { host, .. } in self.members.iter_mut() {
            host.results.clear();
            host.spec = NodeSpec {
                node: std::mem::take(&mut host.spec.node),
                proxy: host.spec.proxy.take(),
                earlier_purges: std::mem::take(&mut host.spec.earlier_purges),
                ..NodeSpec::default()
            };
        }
    }

    /// What the nodes need to know before they start another mode.
    fn read_for_the_new_mode(&mut self, cluster: &Snapshot) -> Result<()> {
        self.run.api_servers = Vec::from_iter(nftables::api_servers(cluster));
        if self.run.goal() == Some(Mode::Nftables) && self.run.configured_mode != self.run.goal() {
            self.run.service_cidrs = match self.run.operation {
                Operation::Switch => nftables::service_cidrs(cluster),
                other => nftables::service_cidrs(
                    &self
                        .server
                        .snapshot(&Scope::Cluster, preflight::needs(other))?,
                ),
            };
            if let Some(advice) = self.run.size.advice_against_nftables(cluster.proxy_minor()) {
                self.run.outcome.checks.warn(advice);
            }
        }
        Ok(())
    }

    fn read_config(&mut self, cluster: &Snapshot) {
        match cluster.proxy_config() {
            Ok(config) => {
                self.run.configured_mode = config.as_ref().map(|it| cluster.mode_of(it));
                self.run.note_ranges(config.as_ref());
            }
            // Another owner's ConfigMap has other keys, and the owner check has more to say about that.
            Err(error) => self.warn(format!(
                "kube-proxy's mode and excludeCIDRs are unknown: {error:#}"
            )),
        }
    }

    /// The settings that the cluster has only one of.
    fn disagreements(&self) -> Vec<String> {
        let values: [(&str, Reader); 4] = [
            ("unproxy_mode", |it| some_of(it.settings.mode)),
            ("unproxy_image", |it| some_of(&it.settings.image)),
            ("unproxy_proxy_config", |it| {
                serde_json::json!(it.settings.overrides).to_string()
            }),
            ("unproxy_backup", |it| it.settings.backup.to_string()),
        ];
        let mut problems = Vec::new();
        for (name, value) in values {
            let hosts = self.hosts_by(value);
            if hosts.len() > 1 {
                let each = hosts
                    .iter()
                    .map(|(value, hosts)| format!("{value:?} on {}", some_of(hosts)));
                problems.push(format!(
                    "{name} must be the same for all hosts, and is {}",
                    crate::ansible::sample(each, 5, "; ")
                ));
            }
        }
        for (node, hosts) in self.hosts_by(|it| it.host.spec.node.clone()) {
            if hosts.len() > 1 {
                let hosts = some_of(hosts);
                problems.push(format!("more than one host is Node {node}: {hosts}"));
            }
        }
        problems
    }

    fn hosts_by(&self, value: Reader) -> BTreeMap<String, Vec<&str>> {
        let mut hosts: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for member in self.members.iter() {
            hosts
                .entry(value(member))
                .or_default()
                .push(&*member.host.name);
        }
        hosts
    }

    /// Returns the Services that a setting names and the cluster lacks.
    pub fn sample(&mut self) -> Result<Refusals> {
        let (mut choices, mut problems) = (Vec::new(), Refusals::default());
        self.run.samples.clear();
        for Member { host, settings } in self.members.iter_mut() {
            let known = choices.iter().position(|it| *it == settings.services);
            host.spec.sample = known.unwrap_or(choices.len());
            if known.is_none() {
                let sample = self.server.sample(&settings.services)?;
                self.run.size = sample.size;
                self.run.samples.push(sample);
                choices.push(settings.services.clone());
            }
            let unknown = &self.run.samples[host.spec.sample].unknown;
            if !unknown.is_empty() {
                let problem = format!(
                    "unproxy_probe_services: the cluster has no Service {} to probe",
                    some_of(unknown)
                );
                problems.add(&host.name, [bad_setting(problem)]);
            }
        }
        Ok(problems)
    }

    /// Brings each spec up to date with its Node.
    pub fn update_specs(&mut self, cluster: &Snapshot) -> Result<()> {
        let (rollout, pending) = (self.rollout(), self.procedure.pending(self.view(cluster))?);
        self.run.to_go = pending.len();
        let daemon_set = cluster.own_daemon_set().filter(|_| !self.run.is_on_nodes);
        let hiding = cluster.pods_in(NAMESPACE);
        let hiding = hiding.filter(|it| it.spec.hides_programs);
        let hiding: Names = hiding.filter_map(|it| it.spec.node.clone()).collect();
        for member in self.members.iter_mut() {
            let Some(node) = member.node(cluster) else {
                continue;
            };
            member.host.spec = NodeSpec {
                machine: Some(node.machine()),
                addresses: node.primary_addresses(),
                kubelet_version: node.info().kubelet_version.clone(),
                progress: cluster.progress(rollout, node),
                runs_kube_proxy: member.host.spec.proxy.is_some()
                    || daemon_set.as_ref().is_some_and(|it| runs_on(it, node)),
                pod_hides: hiding.contains(node.name()),
                ..std::mem::take(&mut member.host.spec)
            };
        }
        let changes = self.procedure.changes(self.view(cluster), &pending)?;
        for (member, change) in self.members.iter_mut().zip(changes) {
            member.host.spec.change = change;
        }
        Ok(())
    }
}
