//! A run's plan and its outcome, in words.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::check::{Check, Refusal};
use super::lifecycle::State;
use super::probe::Origin;
use super::run::{ClusterInfo, Host, Run};
use super::settings::{Pause, Settings, TaskFiles};
use super::{listed, some_of};
use crate::model::release;
use crate::model::releases::NEWEST_TRIED;

/// Without them, a switch that keeps its mode would be undone.
pub const SAME_SETTINGS: &str = " with the same unproxy_proxy_config";
pub const RUN_AGAIN: &str = "Next: fix the cause, and run the same command again.";
pub const MAY_BE_ITS_BATCH: &str = "If that run is still going, the nodes that are not verified may be its current batch. Look at its output first.";
pub const MOVED: &str = "someone else changed this node's label during the run";
pub const REVERTED: &str = "kube-proxy's DaemonSet was replaced during the run, as by `kubeadm upgrade` or \
                            `kubectl rollout undo`, so its old pods are back on the nodes that were done";

pub fn bad_setting(problem: String) -> Refusal {
    Refusal {
        check: Check::Settings,
        problem,
        remedy: "Correct it".into(),
    }
}

pub fn interrupted(nodes: &BTreeSet<String>) -> Refusal {
    Refusal {
        check: Check::Interrupted,
        problem: format!(
            "{} MAY HAVE NO SERVICES: a change began there, and was not verified",
            some_of(nodes)
        ),
        remedy:
            "Once that host is up, run this again for it first (--limit), or run restore (after a \
                 switch: switch_mode with the old mode). If it is gone for good, delete its Node"
                .into(),
    }
}

/// For a node that has tried to do without kube-proxy's rules.
pub fn attached_again(symptom: &str, gap: Duration, is_intact: bool) -> String {
    let now = match is_intact {
        true => {
            "It runs on kube-proxy's last rules, which follow no change of a Service, until \
                 kube-proxy's pod is back"
        }
        false => "Another program has meanwhile deleted some of those rules",
    };
    format!(
        "without kube-proxy's rules, {symptom}. The node attached them again after {:.1} s. {now}",
        gap.as_secs_f32()
    )
}

pub fn cluster(info: &ClusterInfo) -> Vec<String> {
    let plural = if info.nodes == 1 { "" } else { "s" };
    let mut lines = vec![format!(
        "Cluster: {}, Kubernetes {}, {} Node{plural}",
        info.server, info.release, info.nodes
    )];
    if release(&info.release).is_some_and(|it| it > (1, NEWEST_TRIED)) {
        lines.push(format!(
            "Release: newer than 1.{NEWEST_TRIED}, the newest that this collection was tried on. \
             Start with one node, by --limit"
        ));
    }
    lines
}

/// Batches of one host that follow each other share a line.
pub fn batches(batches: &[Vec<String>]) -> Vec<String> {
    let (mut lines, mut first, all) = (Vec::new(), 1, batches.len());
    for group in batches.chunk_by(|one, next| one.len() == 1 && next.len() == 1) {
        let (hosts, last) = (group.concat().join(", "), first + group.len() - 1);
        lines.push(match group.len() {
            1 => format!("Batch {first} of {all}: {hosts}"),
            _ => format!("Batches {first} to {last} of {all}, one node each: {hosts}"),
        });
        first = last + 1;
    }
    lines
}

/// What the run is about to do, to which cluster, and under those safeguards that are set.
pub fn plan(run: &Run, change: &str, hosts: &[(&Host, &Settings)]) -> Vec<String> {
    let in_force = |title: &str, value: &dyn Fn(&Settings) -> Option<String>| {
        let mut by_value: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (host, settings) in hosts {
            if let Some(value) = value(settings) {
                by_value.entry(value).or_default().push(&host.name);
            }
        }
        let each = by_value
            .iter()
            .map(|(value, names)| match names.len() == hosts.len() {
                true => value.clone(),
                false => format!("{value} on {}", some_of(names)),
            });
        (!by_value.is_empty())
            .then(|| format!("{title}: {}", crate::ansible::sample(each, 5, "; ")))
    };
    let outcome = &run.outcome;
    let mut lines = cluster(&outcome.cluster.clone().unwrap_or_default());
    if !outcome.replacement.is_empty() {
        lines.push(format!("Replacement: {}", some_of(&outcome.replacement)));
    }
    lines.push(format!("Change: {change}"));
    if run.operation.only_looks() {
        return lines;
    }
    for which in TaskFiles::ALL {
        lines.extend(in_force(which.variable(), &|it| listed(it.files(which))));
    }
    let time_to_sync = run.size.time_to_sync();
    if time_to_sync >= Duration::from_secs(60) {
        let minutes = |settings: &Settings| {
            (settings.wait_timeout + time_to_sync)
                .as_secs()
                .div_ceil(60)
        };
        let wait = |settings: &Settings| Some(format!("up to {} min", minutes(settings)));
        lines.extend(in_force("Wait for kube-proxy's first sync", &wait));
    }
    lines.extend(in_force("Pause", &|settings| {
        settings.pause.map(|pause| match pause {
            Pause::Seconds(seconds) => format!("{seconds} s"),
            Pause::Confirm => "until you confirm".into(),
        })
    }));
    lines.extend(in_force("Drain", &|settings| {
        Some(format!("for up to {} s", settings.drain?.as_secs()))
    }));
    lines.extend(in_force("Skipped checks", &|settings| {
        (!settings.skipped.is_empty()).then(|| settings.skipped.join(", "))
    }));
    lines
}

/// To follow what was done to these hosts.
pub fn verdict<'a>(hosts: impl Iterator<Item = &'a Host> + Clone) -> String {
    let lacking = |origin| {
        hosts
            .clone()
            .filter(move |host| is_unverified(host, origin))
    };
    let without_pod = listed(lacking(Some(Origin::Pod)).map(|it| &it.name));
    match (lacking(None).next(), without_pod) {
        (Some(_), _) => "but NOT VERIFIED".into(),
        (None, None) => "and Services answer".into(),
        (None, Some(names)) => format!("and Services answer (no pod was probed on {names})"),
    }
}

/// A line for each kind of host of which the run knows less than its end suggests.
pub fn reservations<'a>(hosts: impl Iterator<Item = &'a Host> + Clone) -> Vec<String> {
    let those = |state, wanted: &dyn Fn(&Host) -> bool| {
        let found = hosts.clone();
        let found = found.filter(|host| host.spec.status.state == state && wanted(host));
        listed(found.map(|host| &host.name))
    };
    let has_no_pod = |it: &Host| is_unverified(it, Some(Origin::Pod)) && !is_unverified(it, None);
    let lists = [
        (
            "NOT VERIFIED, since no probe ran",
            those(State::Done, &|it| is_unverified(it, None)),
        ),
        (
            "Verified from the host only, since no pod could be used for a probe",
            those(State::Done, &has_no_pod),
        ),
        (
            "Not reached, so not verified",
            those(State::Unreachable, &|_| true),
        ),
        ("Not Ready", those(State::NotReady, &|_| true)),
    ];
    lists
        .into_iter()
        .filter_map(|(what, hosts)| Some(format!("{what}: {}.", hosts?)))
        .collect()
}

/// From that origin, or from any.
fn is_unverified(host: &Host, origin: Option<Origin>) -> bool {
    let verified = &host.spec.status.verified;
    origin.map_or(verified.is_empty(), |it| !verified.contains(&it))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::first_sync::ClusterSize;
    use crate::rollout::operation::Operation;

    #[test]
    fn the_plan_names_an_untried_release_and_a_long_wait() {
        let mut host = Host::default();
        (host.settings.variables).insert("unproxy_node_name".into(), "node1".into());
        let settings = Settings::read(&host.settings, Operation::Remove).unwrap();
        let said = |release: &str, endpoints| {
            let mut run = Run {
                operation: Operation::Remove,
                size: ClusterSize {
                    service_ports: 100,
                    endpoints,
                },
                ..Run::default()
            };
            run.outcome.cluster = Some(ClusterInfo {
                release: release.into(),
                ..ClusterInfo::default()
            });
            plan(&run, "remove", &[(&host, &settings)]).join("\n")
        };
        let usual = said("v1.34.9", 500);
        assert!(
            !usual.contains("newer than") && !usual.contains("first sync"),
            "{usual}"
        );
        assert!(said("v1.36.1", 500).contains("newer than 1.34"));
        assert!(said("v1.34.9", 60_000).contains("first sync: up to 11 min"));
        assert_eq!(
            usual.lines().count(),
            2,
            "what is not set has no line: {usual}"
        );
    }

    #[test]
    fn batches_of_one_host_share_a_line() {
        let planned =
            ["a", "b c", "d", "e"].map(|it| Vec::from_iter(it.split(' ').map(Into::into)));
        let lines = [
            "Batch 1 of 4: a",
            "Batch 2 of 4: b, c",
            "Batches 3 to 4 of 4, one node each: d, e",
        ];
        assert_eq!(batches(&planned), lines);
    }
}
