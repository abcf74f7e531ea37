//! All that is asked of the API server and of the clock. The simulation stands in for just this.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::Value;

use super::api::{Api, Query};
use super::fetch::{self, Scope, pods};
use super::objects::rollout::Revision;
use super::objects::{CONTROLLER_REVISION, NAMESPACE, NODE, Node, ObjectRef, Pod};
use super::owners::{During, Owners};
use super::services::{self, Endpoints};
use super::snapshot::Snapshot;
use crate::ansible::trace::timed;
use crate::model::Portal;
use crate::rollout::probe::Probe;
use crate::rollout::probe::sample::{Choice, Sample};
use crate::rollout::traffic::verdict::Owner;

/// What a snapshot needs beside kube-proxy's objects and the Nodes.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub replacements: bool,
    pub hazards: bool,
}

/// `Api` says what each verb does with a missing object or a conflict.
pub trait Server {
    /// Its host and port.
    fn address(&self) -> String;
    /// Seconds since 1970, by the API server's clock.
    fn now(&self) -> i64;
    /// By this host's clock, for waits.
    fn instant(&self) -> Instant;
    fn sleep(&self, duration: Duration);

    fn get(&self, target: &ObjectRef) -> Result<Option<Value>>;
    fn write(
        &self,
        target: &ObjectRef,
        change: &dyn Fn(Option<Value>) -> Result<Value>,
    ) -> Result<()>;
    fn patch(&self, target: &ObjectRef, patch: &Value) -> Result<()>;
    fn delete(&self, target: &ObjectRef) -> Result<()>;
    fn evict(&self, pod: &ObjectRef) -> Result<Option<String>>;
    fn is_allowed(&self, verb: &str, target: &ObjectRef) -> Result<bool>;
    fn objection_to(&self, collection: &str, object: &Value) -> Result<Option<String>>;

    fn node(&self, name: &str) -> Result<Option<Node>>;
    fn pods(&self, filter: pods::Filter) -> Result<Vec<Pod>>;
    /// Those in kube-system with these labels.
    fn revisions(&self, labels: &str) -> Result<Vec<Revision>>;
    fn snapshot(&self, scope: &Scope, needs: Needs) -> Result<Snapshot>;
    fn sample(&self, choice: &Choice) -> Result<Sample>;
    /// Whether the Service has no endpoint for `node` now. In doubt it has, and its silence counts.
    fn is_gone(&self, known: &mut Endpoints, probe: &Probe, node: &str) -> bool;
    fn owner(&self, known: &mut Owners, portal: Portal, during: Option<During>) -> Owner;
}

impl Server for Api {
    fn address(&self) -> String {
        self.server().into()
    }

    fn now(&self) -> i64 {
        self.now()
    }

    fn instant(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }

    fn get(&self, target: &ObjectRef) -> Result<Option<Value>> {
        self.get(target)
    }

    fn write(
        &self,
        target: &ObjectRef,
        change: &dyn Fn(Option<Value>) -> Result<Value>,
    ) -> Result<()> {
        self.write(target, change)
    }

    fn patch(&self, target: &ObjectRef, patch: &Value) -> Result<()> {
        self.patch(target, patch)
    }

    fn delete(&self, target: &ObjectRef) -> Result<()> {
        self.delete(target)
    }

    fn evict(&self, pod: &ObjectRef) -> Result<Option<String>> {
        self.evict(pod)
    }

    fn is_allowed(&self, verb: &str, target: &ObjectRef) -> Result<bool> {
        self.is_allowed(verb, target)
    }

    fn objection_to(&self, collection: &str, object: &Value) -> Result<Option<String>> {
        self.objection_to(collection, object)
    }

    fn node(&self, name: &str) -> Result<Option<Node>> {
        self.get(&NODE.named(name))
    }

    fn pods(&self, filter: pods::Filter) -> Result<Vec<Pod>> {
        pods::list(self, filter)
    }

    fn revisions(&self, labels: &str) -> Result<Vec<Revision>> {
        let path = CONTROLLER_REVISION.collection(Some(NAMESPACE));
        self.list(&path, &Query::labelled(labels))
    }

    fn snapshot(&self, scope: &Scope, needs: Needs) -> Result<Snapshot> {
        let mut cluster = timed("read the cluster", || fetch::snapshot(self, scope))?;
        if needs.replacements {
            timed("read the network plugin", || {
                fetch::replacements(self, &mut cluster)
            })?;
        }
        if needs.hazards {
            timed("read the add-ons", || fetch::hazards(self, &mut cluster))?;
        }
        Ok(cluster)
    }

    fn sample(&self, choice: &Choice) -> Result<Sample> {
        timed("sample the Services", || services::sample(self, choice))
    }

    fn is_gone(&self, known: &mut Endpoints, probe: &Probe, node: &str) -> bool {
        !known.exist_for(self, probe, node)
    }

    fn owner(&self, known: &mut Owners, portal: Portal, during: Option<During>) -> Owner {
        known.of(self, portal, during)
    }
}
