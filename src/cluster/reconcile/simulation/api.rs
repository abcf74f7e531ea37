//! A stand-in for the API server's verbs, and for the clock.

use std::cell::{Cell, RefCell, RefMut};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

use super::world::{AGENT, World, object};
use crate::cluster::api::{Unavailable, Unreachable};
use crate::cluster::fetch::Scope;
use crate::cluster::objects::rollout::{REMOVAL, Revision, SWITCH};
use crate::cluster::objects::{NAMESPACE, NODE, Node, ObjectRef, POD, Pod, kubeadm, lease};
use crate::cluster::owners::{During, Owners};
use crate::cluster::plans::Names;
use crate::cluster::server::{Needs, Server};
use crate::cluster::services::Endpoints;
use crate::cluster::snapshot::Snapshot;
use crate::model::Portal;
use crate::rollout::probe::Probe;
use crate::rollout::probe::sample::{Choice, Sample};
use crate::rollout::traffic::verdict::Owner;

pub struct Api<'a> {
    world: RefCell<&'a mut World>,
    instant: Cell<Instant>,
}

impl<'a> Api<'a> {
    pub fn of(world: &'a mut World) -> Self {
        Self {
            world: world.into(),
            instant: Instant::now().into(),
        }
    }

    fn request(&self) -> Result<RefMut<'_, &'a mut World>> {
        let mut world = self.world.borrow_mut();
        match &mut world.api.requests_left {
            Some(0) => bail!(Unreachable("no route to host".into())),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(world)
    }

    /// The controllers act on it at once, and its reply can be lost too.
    fn change(&self, change: impl FnOnce(&mut World) -> Result<()>) -> Result<()> {
        change(*self.request()?)?;
        self.world.borrow_mut().reconcile();
        self.request().map(drop)
    }
}

/// It is named after its owner and its node.
fn pod(namespace: &str, (kind, owner): (&str, &str), node: &str) -> Pod {
    let name = format!("{owner}.{node}");
    let owner = json!({"kind": kind, "name": owner, "controller": true});
    let fields = json!({
        "metadata": {"uid": name, "ownerReferences": [owner]},
        "spec": {"nodeName": node},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    });
    Pod::deserialize(object(&POD.at(namespace, &name), fields))
        .unwrap()
        .slimmed()
}

fn node_of(pod: &ObjectRef) -> &str {
    pod.name.split_once('.').expect("a simulated pod").1
}

impl Server for Api<'_> {
    fn address(&self) -> String {
        "simulated".into()
    }

    fn now(&self) -> i64 {
        self.world.borrow().now
    }

    fn instant(&self) -> Instant {
        self.instant.get()
    }

    /// Nothing happens meanwhile, so long strides spare the time.
    fn sleep(&self, _: Duration) {
        self.world.borrow_mut().now += 20;
        self.instant.update(|it| it + Duration::from_secs(20));
    }

    fn get(&self, target: &ObjectRef) -> Result<Option<Value>> {
        let world = self.request()?;
        Ok(match *target == lease::target() {
            true => world.lease.clone(),
            false => world.objects.get(target).cloned(),
        })
    }

    fn node(&self, name: &str) -> Result<Option<Node>> {
        Ok(self
            .get(&NODE.named(name))?
            .map(Node::deserialize)
            .transpose()?)
    }

    fn revisions(&self, _: &str) -> Result<Vec<Revision>> {
        self.request().map(|_| Vec::new())
    }

    fn write(
        &self,
        target: &ObjectRef,
        edit: &dyn Fn(Option<Value>) -> Result<Value>,
    ) -> Result<()> {
        let wanted = edit(self.get(target)?)?;
        if *target == lease::target() {
            self.request()?.lease = Some(wanted);
            return Ok(());
        }
        self.change(|world| {
            world.objects.insert(target.clone(), wanted);
            Ok(())
        })
    }

    fn patch(&self, node: &ObjectRef, patch: &Value) -> Result<()> {
        self.change(|world| {
            if world.api.refuses_patches {
                bail!(Unavailable("500".into()));
            } else if world.guarded.as_ref() == Some(&node.name) {
                bail!("a webhook denied the request");
            }
            let broken = world.broken_transition.and_then(|(meant, reached)| {
                let mut rollouts = [REMOVAL, SWITCH].into_iter();
                Some(
                    rollouts
                        .find(|rollout| rollout.mark(meant) == *patch)?
                        .mark(reached),
                )
            });
            world.patch(&node.name, broken.as_ref().unwrap_or(patch));
            Ok(())
        })
    }

    fn delete(&self, target: &ObjectRef) -> Result<()> {
        self.change(|world| {
            if target.kind == POD {
                let node = node_of(target);
                let machine = world.machines.get_mut(node).expect("a pod's node");
                machine.has_stale_agent = false;
                let is_drained = machine.is_drained;
                world.require(is_drained, || {
                    format!("{node} is not drained, and its agent restarts")
                });
            }
            world.lease.take_if(|_| *target == lease::target());
            world.objects.remove(target);
            Ok(())
        })
    }

    fn evict(&self, pod: &ObjectRef) -> Result<Option<String>> {
        let mut world = self.request()?;
        let machine = world.machines.get_mut(node_of(pod)).expect("a pod's node");
        machine.is_drained = !machine.holds_up_a_drain;
        Ok(machine.holds_up_a_drain.then(|| "a budget".into()))
    }

    fn is_allowed(&self, _: &str, _: &ObjectRef) -> Result<bool> {
        Ok(true)
    }

    fn objection_to(&self, _: &str, _: &Value) -> Result<Option<String>> {
        Ok(None)
    }

    fn pods(
        &self,
        namespace: Option<&str>,
        _: Option<&str>,
        nodes: Option<&Names>,
    ) -> Result<Vec<Pod>> {
        let is_wanted = |node: &String| nodes.is_none_or(|nodes| nodes.contains(node));
        let (world, mut pods) = (self.request()?, Vec::new());
        for (node, machine) in world.machines.iter().filter(|it| is_wanted(it.0)) {
            if namespace == Some(NAMESPACE) {
                let owners = machine
                    .pod
                    .map(|it| it.daemon_set)
                    .into_iter()
                    .chain([AGENT]);
                pods.extend(owners.map(|it| pod(NAMESPACE, ("DaemonSet", it), node)));
            } else if !machine.is_drained || machine.holds_up_a_drain {
                pods.push(pod("default", ("ReplicaSet", "web"), node));
            }
        }
        Ok(pods)
    }

    fn snapshot(&self, scope: &Scope, _: Needs) -> Result<Snapshot> {
        let (world, mut cluster) = (self.request()?, Snapshot::new("v1.34.3".into()));
        let batch = scope.narrowed(world.objects.get(&kubeadm::daemon_set()));
        cluster.batch = batch.cloned();
        let is_wanted = |node: &String| batch.is_none_or(|nodes| nodes.contains(node));
        for (target, object) in &world.objects {
            if target.kind != NODE || is_wanted(&target.name) {
                cluster.put(target.kind, object);
            }
        }
        for (node, machine) in world.machines.iter().filter(|it| is_wanted(it.0)) {
            let proxy = machine.pod.map(|it| it.daemon_set).into_iter();
            for owner in proxy.chain(machine.has_stale_agent.then_some(AGENT)) {
                cluster.add_pods([pod(NAMESPACE, ("DaemonSet", owner), node)]);
            }
        }
        Ok(cluster)
    }

    fn sample(&self, _: &Choice) -> Result<Sample> {
        Ok(Sample::default())
    }

    fn is_gone(&self, _: &mut Endpoints, _: &Probe, _: &str) -> bool {
        false
    }

    fn owner(&self, _: &mut Owners, _: Portal, _: Option<During>) -> Owner {
        Owner::Unknown
    }
}
