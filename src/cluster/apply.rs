//! Carrying out a plan, and telling what was done.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::api::Api;
use super::checks::{Check, some_of};
use super::fetch::slim;
use super::objects::{NAMESPACE, NODE, Object, POD, pod};
use super::plans::{Names, Plan, Pods, Step};
use crate::ansible::Report;

/// Adds a refusal for whatever the plan, or the rest of its rollout, is not allowed to do.
pub fn check_permissions(api: &Api, plan: &mut Plan) -> Result<()> {
    let mut needed: BTreeSet<_> = plan.steps.iter().filter_map(Step::permission).collect();
    if !needed.is_empty() {
        needed.extend(plan.later_permissions.iter().cloned());
    }
    let mut denied = Vec::new();
    for (verb, target) in needed {
        if !api.is_allowed(verb, &target)? {
            denied.push(format!("{verb} {target}").trim_end().to_owned());
        }
    }
    if !denied.is_empty() {
        plan.findings.refuse(
            Check::Permissions,
            format!("the kubeconfig's user may not {}", denied.join(", ")),
            "Grant that, or use an administrator's kubeconfig",
        );
    }
    Ok(())
}

pub struct Runner<'a> {
    pub api: &'a Api,
    /// The label selector of kube-proxy's pods, which spares the server listing all others.
    pub selector: String,
    pub wait: bool,
    pub wait_timeout: Duration,
}

impl Runner<'_> {
    pub fn run(&self, step: &Step, report: &mut Report) -> Result<()> {
        match step {
            Step::Write {
                target,
                verb,
                change,
                ..
            } => {
                let written = self.api.write(target, change);
                written.with_context(|| format!("cannot {verb} {target}"))?;
            }
            Step::Delete(target) => {
                let deleted = self.api.delete(target);
                deleted.with_context(|| format!("cannot delete {target}"))?;
            }
            Step::Label { node, key, value } => {
                let labelled = self.api.label(&NODE.at("", node), key, *value);
                labelled.with_context(|| format!("cannot label Node {node}"))?;
            }
            Step::Await {
                daemon_set,
                nodes,
                until,
            } => {
                self.poll(|| self.laggards(daemon_set, nodes, *until))?;
            }
        }
        record(step, report);
        match step {
            Step::Delete(target) if self.wait => self.poll(|| {
                let held = |it: Value| {
                    let finalizers = some_of(it.words("/metadata/finalizers"));
                    format!("{target} is still there (finalizers: [{finalizers}])")
                };
                Ok(self.api.get(target)?.map(held))
            }),
            _ => Ok(()),
        }
    }

    /// Until `obstacle` finds none.
    fn poll(&self, obstacle: impl Fn() -> Result<Option<String>>) -> Result<()> {
        let start = Instant::now();
        while let Some(obstacle) = obstacle()? {
            if start.elapsed() >= self.wait_timeout {
                bail!("after {} s, {obstacle}", self.wait_timeout.as_secs());
            }
            sleep((start.elapsed() / 5).clamp(Duration::from_millis(100), Duration::from_secs(3)));
        }
        Ok(())
    }

    fn laggards(&self, daemon_set: &str, nodes: &Names, until: Pods) -> Result<Option<String>> {
        let on_node = match nodes.first() {
            Some(node) if nodes.len() == 1 => format!("spec.nodeName={node}"),
            _ => String::new(),
        };
        let selectors = [
            ("labelSelector", &*self.selector),
            ("fieldSelector", &*on_node),
        ];
        let mut pods = self
            .api
            .list(&POD.collection(NAMESPACE), &selectors, slim)?;
        pods.retain(|it| pod::belongs_to(it, daemon_set) && nodes.contains(pod::node(it)));
        if until == Pods::Gone {
            let hosts = some_of(pods.iter().map(pod::node));
            return Ok((!pods.is_empty()).then(|| {
                format!("{daemon_set} still has a pod on {hosts}; see to kubelet there")
            }));
        }
        let serving = pods.iter().filter(|it| pod::is_serving(it));
        let serving: BTreeSet<_> = serving.map(pod::node).collect();
        let late = nodes.iter().filter(|it| !serving.contains(it.as_str()));
        let late = some_of(late.map(|node| {
            let found = pods.iter().find(|it| pod::node(it) == node);
            format!("{node} ({})", found.map_or("no pod", pod::trouble))
        }));
        Ok((!late.is_empty()).then(|| format!("{daemon_set} is not Ready on {late}; see its log")))
    }
}

/// Notes a step that is done, or in check mode would be.
pub fn record(step: &Step, report: &mut Report) {
    let line = match step {
        Step::Write { target, what, .. } if what.is_empty() => format!("+ {target}"),
        Step::Write { target, what, .. } => format!("+ {target}: {what}"),
        Step::Label {
            node,
            key,
            value: Some(value),
        } => format!("+ Node {node}: label {key}={value}"),
        Step::Label {
            node,
            key,
            value: None,
        } => format!("- Node {node}: label {key}"),
        Step::Delete(target) => {
            if report.removed.is_some() {
                report.count_removed(target.kind.plural, 1);
            }
            format!("- {target}")
        }
        Step::Await { .. } => return,
    };
    report.changed = true;
    report.diff.push(line);
}
