//! Moving Felix to another backend on some nodes, and making that the setting of all.

use serde_json::Value;

use super::{Plan, Step};
use crate::cluster::checks::replacement::StalePod;
use crate::cluster::checks::replacement::calico::backend::{self, Choice};
use crate::cluster::checks::replacement::calico::{FELIX, FELIX_V3};
use crate::cluster::objects::felix::{self, FIELD, VARIABLE};
use crate::cluster::objects::{ApiKind, DAEMON_SET, NAMESPACE, Object};
use crate::cluster::snapshot::Snapshot;
use crate::network_plugins::felix::{Backend, Place};

pub struct Setting<'a> {
    pub node: &'a str,
    pub place: &'a Place,
    pub from: Backend,
    pub to: Backend,
}

/// It reads only kube-system's workloads, so that a rollback needs no more than it would without.
pub fn set(cluster: &Snapshot, settings: &[Setting]) -> Vec<Step> {
    let (mut plan, mut stale, mut edited) = (Plan::default(), Vec::new(), Vec::new());
    for &Setting {
        node,
        place,
        from,
        to,
    } in settings
    {
        match place {
            Place::Variable { daemon_set } => {
                if !edited.contains(&daemon_set) {
                    edited.push(daemon_set);
                    let what = format!("{VARIABLE}={}; update OnDelete", to.value());
                    plan.edit(DAEMON_SET.in_system(daemon_set), what, move |found| {
                        felix::set_in_daemon_set(found, from, to);
                        Ok(())
                    });
                }
                let pods = cluster
                    .pods_of(daemon_set)
                    .filter(|it| it.node() == Some(node));
                let pods = pods.filter(|pod| pod.spec.felix_backend != Some(to));
                stale.extend(pods.map(|pod| StalePod {
                    node: node.into(),
                    namespace: NAMESPACE.into(),
                    pod: pod.name().into(),
                    daemon_set: daemon_set.clone(),
                }));
            }
            // Felix restarts by itself.
            Place::Configuration { api_version } => {
                let target = kind(api_version).named(&felix::name_for(node));
                let blank = felix::configuration(target.kind, &target.name);
                plan.steps.push(Step::Write {
                    verb: if cluster.get(&target).is_some() {
                        "update"
                    } else {
                        "create"
                    },
                    target,
                    what: Some(format!("{FIELD}: {}", to.value())),
                    change: Box::new(move |found| Ok(felix::set_for_node(found, &blank, from, to))),
                });
            }
        }
    }
    plan.steps
        .extend((!stale.is_empty()).then_some(Step::Restart(stale)));
    plan.steps
}

/// Once Felix has one backend on all nodes, takes our edits out. No Felix changes by it.
pub fn release(cluster: &Snapshot) -> Vec<Step> {
    let fixed = backend::read(cluster)
        .into_values()
        .filter_map(|felix| match felix.choice {
            Choice::Fixed { backend, .. } => Some(backend),
            Choice::KubeProxys => None,
        });
    match Vec::from_iter(std::collections::BTreeSet::from_iter(fixed))[..] {
        [backend] => release_at(cluster, backend),
        _ => Vec::new(),
    }
}

fn release_at(cluster: &Snapshot, backend: Backend) -> Vec<Step> {
    let (mut plan, value) = (Plan::default(), backend.value());
    let is_edited = |object: &&Value| felix::before(object).is_some();
    for daemon_set in cluster.all(DAEMON_SET).filter(is_edited) {
        let what = format!("{VARIABLE}={value}; the original update strategy");
        plan.edit(DAEMON_SET.of(daemon_set), what, move |found| {
            felix::release_daemon_set(found, backend);
            Ok(())
        });
    }
    for kind in [FELIX, FELIX_V3] {
        let own = Vec::from_iter(cluster.all(kind).filter(is_edited));
        let mut earlier = own.iter().filter_map(|object| felix::before(object));
        if earlier.any(|before| before.backend != backend) {
            set_for_all(&mut plan, cluster, kind, backend);
        }
        for object in own {
            match felix::is_only_ours(object) {
                true => plan.delete(cluster, kind.of(object)),
                false => plan.edit(kind.of(object), "as before the move", |found| {
                    felix::release_node(found);
                    Ok(())
                }),
            }
        }
    }
    plan.steps
}

/// In `default`, and in each FelixConfiguration that would override that with the other backend.
fn set_for_all(plan: &mut Plan, cluster: &Snapshot, kind: ApiKind, backend: Backend) {
    let what = format!("{FIELD}: {}", backend.value());
    let mut blank = felix::configuration(kind, "default");
    blank["spec"][FIELD] = backend.value().into();
    plan.create_as(cluster, kind.named("default"), blank, Some(what.clone()));
    for object in cluster.all(kind) {
        let given = object["spec"][FIELD].as_str();
        let is_due = match given.map(Backend::set_by) {
            None => object.name() == "default",
            Some(own) => own.is_some_and(|own| own != backend),
        };
        if is_due {
            plan.edit(kind.of(object), &what, move |found| {
                found["spec"][FIELD] = backend.value().into();
                Ok(())
            });
        }
    }
}

fn kind(api_version: &str) -> ApiKind {
    if api_version == FELIX_V3.api_version {
        FELIX_V3
    } else {
        FELIX
    }
}
