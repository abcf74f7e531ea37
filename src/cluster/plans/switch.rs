//! Changing kube-proxy's mode on some nodes while the others keep theirs.
//!
//! An interim DaemonSet and ConfigMap run the new mode on the labelled nodes. The interim ConfigMap
//! is made first and deleted last: while it exists, a switch to its mode is under way.

use anyhow::Result;
use serde_json::Value;

use super::{Plan, Pods, Request, Step, labelled, names, those, unfinished};
use crate::cluster::checks::{Check, owner, some_of, version};
use crate::cluster::objects::rollout::{
    self, FINISHED, INTERIM, REMOVAL, STARTED, STOPPING, SWITCH,
};
use crate::cluster::objects::scheduling::runs_on;
use crate::cluster::objects::{KUBE_PROXY, NODE, Object, kubeadm, pod, yaml};
use crate::cluster::snapshot::Snapshot;
use crate::proxy_config::{KEY, ProxyConfig};

struct Switch<'a> {
    cluster: &'a Snapshot,
    request: &'a Request<'a>,
    mode: &'a str,
    /// kube-proxy's DaemonSet, without the fence.
    daemon_set: Value,
    config_map: &'a Value,
    config: ProxyConfig,
}

pub fn plan(cluster: &Snapshot, request: &Request, mode: &str) -> Result<Plan> {
    let mut plan = Plan::default();
    let chosen = plan.chosen(cluster, request);
    if request.checks("owner") {
        owner::check(cluster, &mut plan.findings);
    }
    let daemon_set = cluster.daemon_set().filter(|it| !REMOVAL.fences(it));
    let (Some(daemon_set), Some(config_map)) = (daemon_set, cluster.get(&kubeadm::config_map()))
    else {
        let problem = "kube-proxy is removed, in whole or in part";
        plan.findings
            .refuse(Check::Rollout, problem, "Run restore first");
        return Ok(plan);
    };
    let mut switch = Switch {
        cluster,
        request,
        mode,
        daemon_set: daemon_set.clone(),
        config_map,
        config: ProxyConfig::in_config_map(config_map)?,
    };
    SWITCH.unfence(&mut switch.daemon_set);
    let chosen = those(&chosen, |node| runs_on(&switch.daemon_set, node));
    let nodes = plan.only_up(&chosen, "left as they are, for a later run");
    let interim = cluster.get(&rollout::interim_config_map());
    let interim = interim.map(ProxyConfig::in_config_map).transpose()?;
    match interim.as_ref().map(mode_of) {
        // The run that ended a switch was cut short.
        Some(under_way) if under_way == mode && mode_of(&switch.config) == mode => {
            switch.end(&mut plan, &labelled(cluster, SWITCH));
        }
        _ if mode_of(&switch.config) == mode => switch.go_back(&mut plan, &nodes),
        Some(under_way) if under_way != mode => plan.findings.refuse(
            Check::Rollout,
            format!("a switch to {under_way} is under way"),
            format!(
                "Finish it, or undo it by switching to {}",
                mode_of(&switch.config)
            ),
        ),
        _ => switch.go_on(&mut plan, &nodes)?,
    }
    plan.outcome = match plan.pending.is_empty() {
        true => format!("in {mode} mode"),
        false if nodes.is_empty() => {
            format!("not yet in {mode} mode on {}", some_of(&plan.pending))
        }
        false => {
            let (done, pending) = (some_of(names(&nodes)), some_of(&plan.pending));
            format!("in {mode} mode on {done}; not finished: {pending}")
        }
    };
    Ok(plan)
}

impl Switch<'_> {
    fn go_on(&self, plan: &mut Plan, nodes: &[&Value]) -> Result<()> {
        let cluster = self.cluster;
        let progress =
            |node: &Value, wanted: &[_]| wanted.contains(&cluster.progress(SWITCH, node));
        let moving = those(nodes, |node| progress(node, &[None, Some(STOPPING)]));
        self.check(plan, &moving);
        if !nodes.is_empty() {
            self.copy_config(plan)?;
            plan.fence(cluster, SWITCH);
            let daemon_set = rollout::interim_of(&self.daemon_set);
            plan.create(cluster, rollout::interim_daemon_set(), daemon_set);
        }
        // Two modes at once would undo each other's work, so the old pod ends first.
        plan.label(
            SWITCH,
            &those(&moving, |node| progress(node, &[None])),
            Some(STOPPING),
        );
        plan.wait(KUBE_PROXY, &moving, Pods::Gone);
        plan.label(SWITCH, &moving, Some(STARTED));
        if self.request.wait {
            plan.wait(INTERIM, nodes, Pods::Ready);
        }
        plan.pending = unfinished(cluster, SWITCH);
        if self.request.finished {
            let open = those(nodes, |node| !progress(node, &[Some(FINISHED)]));
            plan.label(SWITCH, &open, Some(FINISHED));
            plan.pending = &plan.pending - &names(nodes);
        }
        let ending = self.ending(plan, nodes);
        plan.later_permissions = ending.iter().filter_map(Step::permission).collect();
        if self.request.finished && plan.pending.is_empty() {
            plan.steps.extend(ending);
        }
        Ok(())
    }

    /// The checks judge kube-proxy's own ConfigMap, so an edit made in mid-switch must reach the copy.
    fn copy_config(&self, plan: &mut Plan) -> Result<()> {
        let target = rollout::interim_config_map();
        let mut copy = rollout::interim_copy(self.config_map);
        set_mode(&mut copy, self.mode)?;
        match self.cluster.get(&target) {
            Some(found) if found["data"] != copy["data"] => {
                plan.edit(target, "the edits to kube-proxy's own", move |it| {
                    it["data"] = copy["data"].clone();
                    Ok(())
                });
            }
            _ => plan.create(self.cluster, target, copy),
        }
        Ok(())
    }

    /// The steps that follow the last batch.
    fn ending(&self, so_far: &Plan, batch: &[&Value]) -> Vec<Step> {
        let mut plan = Plan::default();
        let mode = self.mode.to_owned();
        let what = format!("mode: {mode}");
        plan.edit(kubeadm::config_map(), what, move |it| set_mode(it, &mode));
        let mut marked = labelled(self.cluster, SWITCH);
        marked.extend(those(batch, |node| node.label(SWITCH.key).is_none()));
        if !marked.is_empty() || !so_far.steps.is_empty() || self.has_leftovers() {
            self.end(&mut plan, &marked);
        }
        plan.steps
    }

    /// Hands the nodes back to kubeadm's DaemonSet, before the interim one goes: a kill between
    /// the two must not leave the cluster without a kube-proxy.
    fn end(&self, plan: &mut Plan, marked: &[&Value]) {
        let what = "its own affinity and update strategy again";
        plan.edit(kubeadm::daemon_set(), what, |it| {
            SWITCH.unfence(it);
            Ok(())
        });
        plan.steps.push(Step::Delete(rollout::interim_daemon_set()));
        if self.request.wait {
            plan.wait(INTERIM, marked, Pods::Gone);
            let wanted = those(marked, |node| runs_on(&self.daemon_set, node));
            plan.wait(KUBE_PROXY, &wanted, Pods::Ready);
        }
        plan.label(SWITCH, marked, None);
        plan.steps.push(Step::Delete(rollout::interim_config_map()));
    }

    /// Back to the cluster's own mode. Without a switch under way, that is nothing to do.
    fn go_back(&self, plan: &mut Plan, nodes: &[&Value]) {
        if !self.has_leftovers() {
            return;
        }
        let is_away = |node: &Value| self.cluster.progress(SWITCH, node).is_some();
        let moving = those(nodes, is_away);
        let running = those(&moving, |node| node.label(SWITCH.key) != Some(STOPPING));
        plan.label(SWITCH, &running, Some(STOPPING));
        plan.wait(INTERIM, &moving, Pods::Gone);
        let away: Vec<_> = self.cluster.all(NODE).filter(|it| is_away(it)).collect();
        let staying = &names(&away) - &names(&moving);
        plan.pending = match self.request.finished {
            true => staying.clone(),
            false => names(&away),
        };
        if staying.is_empty() {
            return self.end(plan, &labelled(self.cluster, SWITCH));
        }
        plan.label(SWITCH, &moving, None);
        if self.request.wait {
            plan.wait(KUBE_PROXY, nodes, Pods::Ready);
        }
    }

    fn has_leftovers(&self) -> bool {
        let interim = [rollout::interim_config_map(), rollout::interim_daemon_set()];
        interim.iter().any(|it| self.cluster.get(it).is_some())
            || self
                .cluster
                .daemon_set()
                .is_some_and(|it| SWITCH.fences(it))
    }

    fn check(&self, plan: &mut Plan, nodes: &[&Value]) {
        let findings = &mut plan.findings;
        let mut volumes = pod::spec(&self.daemon_set).items("/volumes").iter();
        if !volumes.any(|volume| volume.text("/configMap/name") == KUBE_PROXY) {
            findings.refuse(
                Check::Rollout,
                format!(
                    "{} does not mount {}",
                    kubeadm::daemon_set(),
                    kubeadm::config_map()
                ),
                "Change the mode where this kube-proxy takes its configuration from",
            );
        }
        if self.request.checks("version") {
            let image = self.daemon_set.text(&pod::image_pointer(&self.daemon_set));
            version::check_mode(self.mode, image, &self.config, nodes, findings);
        }
        if self.mode == "nftables" && self.config.node_port_addresses().is_empty() {
            findings.warn(
                "in nftables mode node ports answer only on a node's primary address, unless \
                 nodePortAddresses names others, and never on localhost",
            );
        }
    }
}

pub fn mode_of(config: &ProxyConfig) -> &'static str {
    config.mode_in(0).name()
}

fn set_mode(config_map: &mut Value, mode: &str) -> Result<()> {
    let text = config_map["data"][KEY].text("");
    config_map["data"][KEY] = yaml::set(text, "mode", mode.into())?.into();
    Ok(())
}
