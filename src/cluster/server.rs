//! All that is asked of the API server and of the clock. The simulation stands in for just this.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::Value;

use super::api::Api;
use super::fetch::{self, Scope};
use super::objects::{Kind, Target};
use super::plans::Names;
use super::services::{self, Endpoints};
use super::snapshot::Snapshot;
use crate::ansible::trace::timed;
use crate::rollout::probe::Probe;
use crate::rollout::probe::sample::{Choice, Sample};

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

    fn get(&self, target: &Target) -> Result<Option<Value>>;
    fn list(&self, kind: Kind, namespace: &str, labels: &str) -> Result<Vec<Value>>;
    fn write(&self, target: &Target, change: &dyn Fn(Option<Value>) -> Result<Value>)
    -> Result<()>;
    fn patch(&self, target: &Target, patch: &Value) -> Result<()>;
    fn delete(&self, target: &Target) -> Result<()>;
    fn evict(&self, pod: &Target) -> Result<Option<String>>;
    fn is_allowed(&self, verb: &str, target: &Target) -> Result<bool>;
    fn objection_to(&self, collection: &str, object: &Value) -> Result<Option<String>>;

    fn pods(&self, namespace: &str, labels: &str, nodes: &Names) -> Result<Vec<Value>>;
    fn snapshot(&self, scope: &Scope, needs: Needs) -> Result<Snapshot>;
    fn sample(&self, choice: &Choice) -> Result<Sample>;
    /// Whether the Service has no endpoint for `node` now. In doubt it has, and its silence counts.
    fn is_gone(&self, known: &mut Endpoints, probe: &Probe, node: &str) -> bool;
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

    fn get(&self, target: &Target) -> Result<Option<Value>> {
        self.get(target)
    }

    fn list(&self, kind: Kind, namespace: &str, labels: &str) -> Result<Vec<Value>> {
        let selectors = [("labelSelector", labels)];
        self.list(&kind.collection(namespace), &selectors, |_| {})
    }

    fn write(
        &self,
        target: &Target,
        change: &dyn Fn(Option<Value>) -> Result<Value>,
    ) -> Result<()> {
        self.write(target, change)
    }

    fn patch(&self, target: &Target, patch: &Value) -> Result<()> {
        self.patch(target, patch)
    }

    fn delete(&self, target: &Target) -> Result<()> {
        self.delete(target)
    }

    fn evict(&self, pod: &Target) -> Result<Option<String>> {
        self.evict(pod)
    }

    fn is_allowed(&self, verb: &str, target: &Target) -> Result<bool> {
        self.is_allowed(verb, target)
    }

    fn objection_to(&self, collection: &str, object: &Value) -> Result<Option<String>> {
        self.objection_to(collection, object)
    }

    fn pods(&self, namespace: &str, labels: &str, nodes: &Names) -> Result<Vec<Value>> {
        fetch::pods::to_await(self, namespace, labels, nodes)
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
}
