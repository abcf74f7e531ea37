//! All that is asked of the API server and of the clock. The simulation stands in for just this.

use std::time::{Duration, Instant};

use anyhow::Result;
use http::Method;
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::{Api, JSON, MOST_CONFLICTS, Query};
use super::fetch::{self, Scope};
use super::objects::rollout::Revision;
use super::objects::{CONTROLLER_REVISION, NAMESPACE, NODE, Node, Object, ObjectRef, Pod};
use super::owners::{During, Owners};
use super::plans::Names;
use super::services::{self, Endpoints};
use super::snapshot::Snapshot;
use crate::ansible::trace::timed;
use crate::model::Portal;
use crate::rollout::probe::Probe;
use crate::rollout::probe::sample::{Choice, Sample};
use crate::rollout::traffic::verdict::Owner;

/// What is to become of an object, or of its absence.
pub type Rewrite<'a> = &'a dyn Fn(Option<Value>) -> Result<Value>;

/// What a snapshot needs beside kube-proxy's objects and the Nodes.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub replacements: bool,
    pub hazards: bool,
}

/// The implementation below says what each verb does with a missing object or a conflict.
pub trait Server {
    /// Its host and port.
    fn address(&self) -> String;
    /// Seconds since 1970, by the API server's clock.
    fn now(&self) -> i64;
    /// By this host's clock, for waits.
    fn instant(&self) -> Instant;
    fn sleep(&self, duration: Duration);

    fn get(&self, target: &ObjectRef) -> Result<Option<Value>>;
    fn write(&self, target: &ObjectRef, change: Rewrite) -> Result<()>;
    fn patch(&self, target: &ObjectRef, patch: &Value) -> Result<()>;
    fn delete(&self, target: &ObjectRef) -> Result<()>;
    fn evict(&self, pod: &ObjectRef) -> Result<Option<String>>;
    fn is_allowed(&self, verb: &str, target: &ObjectRef) -> Result<bool>;
    fn objection_to(&self, collection: &str, object: &Value) -> Result<Option<String>>;

    fn node(&self, name: &str) -> Result<Option<Node>>;
    /// What is `None` leaves out no pod.
    fn pods(
        &self,
        namespace: Option<&str>,
        labels: Option<&str>,
        nodes: Option<&Names>,
    ) -> Result<Vec<Pod>>;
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
        self.server.clone()
    }

    fn now(&self) -> i64 {
        Timestamp::now().as_second() + self.clock_offset.get()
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

    /// Makes the object what `change` makes of the current one, again if another writer came between.
    fn write(&self, target: &ObjectRef, change: Rewrite) -> Result<()> {
        let mut conflicts = 0;
        loop {
            let current: Option<Value> = self.get(target)?;
            let wanted = change(current.clone())?;
            let reply = match current {
                Some(current) if current == wanted => return Ok(()),
                Some(_) => self.request(Method::PUT, &target.path(), Some(&wanted))?,
                None => self.request(Method::POST, &target.collection(), Some(&wanted))?,
            };
            conflicts += 1;
            if reply.status != 409 || conflicts == MOST_CONFLICTS {
                return reply.success::<IgnoredAny>().map(drop);
            }
            self.sleep(Duration::from_millis(50) * conflicts);
        }
    }

    /// A merge patch. An object that is gone needs none.
    fn patch(&self, target: &ObjectRef, patch: &Value) -> Result<()> {
        let reply = self.request(Method::PATCH, &target.path(), Some(patch))?;
        reply.unless_missing::<IgnoredAny>().map(drop)
    }

    /// The server's reason, if it would refuse to create this. Nothing is stored.
    fn objection_to(&self, collection: &str, object: &Value) -> Result<Option<String>> {
        let path = format!("{collection}?dryRun=All");
        let reply = self.request(Method::POST, &path, Some(object))?;
        match reply.status {
            // These say nothing of the object. A 500 that lasts is a webhook that is down.
            ..=399 | 401 | 429 | 502.. => reply.success::<IgnoredAny>().map(|_| None),
            _ => Ok(Some(reply.failure().text("/message").to_owned())),
        }
    }

    /// Returns the server's reason where a disruption budget forbids it for now, or where the
    /// pod's namespace is being deleted, which ends it too.
    fn evict(&self, pod: &ObjectRef) -> Result<Option<String>> {
        let metadata = json!({"name": pod.name, "namespace": pod.namespace});
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata});
        let path = format!("{}/eviction", pod.path());
        let reply = self.exchange(Duration::ZERO, Method::POST, &path, Some(&eviction), JSON)?;
        let failure = reply.failure();
        let is_terminating = failure.text("/details/causes/0/reason") == "NamespaceTerminating";
        if is_terminating || matches!(reply.status, 429 | 500..) {
            let cause = failure.text("/details/causes/0/message");
            let reason = format!("{} {cause}", failure.text("/message"));
            return Ok(Some(reason.trim().into()));
        }
        reply.unless_missing::<IgnoredAny>().map(|_| None)
    }

    fn delete(&self, target: &ObjectRef) -> Result<()> {
        let options = json!({"propagationPolicy": "Background"});
        let reply = self.request(Method::DELETE, &target.path(), Some(&options))?;
        reply.unless_missing::<IgnoredAny>().map(drop)
    }

    fn is_allowed(&self, verb: &str, target: &ObjectRef) -> Result<bool> {
        let mut parts = target.kind.plural.split('/');
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": {
                "verb": verb,
                "group": target.kind.group(),
                "resource": parts.next(),
                "subresource": parts.next(),
                "namespace": target.namespace,
                // The authorizer is not told the name of an object that is being created.
                "name": if verb == "create" { "" } else { &target.name },
            }},
        });
        let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
        let reply: Value = self.request(Method::POST, path, Some(&review))?.success()?;
        Ok(reply["status"]["allowed"] == true)
    }

    fn node(&self, name: &str) -> Result<Option<Node>> {
        self.get(&NODE.named(name))
    }

    fn pods(
        &self,
        namespace: Option<&str>,
        labels: Option<&str>,
        nodes: Option<&Names>,
    ) -> Result<Vec<Pod>> {
        fetch::pods(self, namespace, labels, nodes)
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
