//! How a rollout is kept in the cluster: a label on each node that it has reached, and a node affinity in
//! kube-proxy's DaemonSet that keeps its pods off those nodes. The key's `v1` is the format version.

use serde::Deserialize;
use serde_json::{Value, json};

pub use super::INTERIM;
use super::scheduling::{is_empty_term, required_terms};
use super::{
    CONFIG_MAP, DAEMON_SET, KUBE_PROXY, Node, Object, ObjectRef, Pod, as_manifest, gapless, pod,
    pod_spec, take,
};
use crate::rollout::progress::Progress;

const STOPPING: &str = "stopping";
const STARTED: &str = "started";
const FINISHED: &str = "finished";
/// A label of its own, since the rollout's would keep kube-proxy off the node.
pub const UNVERIFIED: &str = "v1.unproxy.kube/unverified";
/// On a Node that a drain of ours cordoned.
pub const CORDONED: &str = "v1.unproxy.kube/cordoned";
pub const REVISION: &str = "controller-revision-hash";

pub const REMOVAL: Rollout = Rollout {
    key: "v1.unproxy.kube/removal",
};
pub const SWITCH: Rollout = Rollout {
    key: "v1.unproxy.kube/switch",
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

#[derive(Clone, Copy)]
pub struct Rollout {
    /// The nodes' label, and the DaemonSet's annotation that holds its own update strategy.
    pub key: &'static str,
}

/// One of a DaemonSet's pod templates, past or present.
#[derive(Deserialize)]
pub struct Revision {
    metadata: pod::Metadata,
    #[serde(default)]
    data: Value,
}

impl Rollout {
    /// The label that records it.
    pub fn label(self, progress: Progress) -> Option<(&'static str, &'static str)> {
        match progress {
            Progress::Untouched => None,
            Progress::Stopping => Some((self.key, STOPPING)),
            Progress::Started => Some((self.key, STARTED)),
            Progress::Finished => Some((self.key, FINISHED)),
            Progress::Unverified => Some((UNVERIFIED, "true")),
        }
    }

    /// The merge patch that leaves a Node with just that label.
    pub fn mark(self, progress: Progress) -> Value {
        let mut labels = json!({self.key: null, UNVERIFIED: null});
        if let Some((key, value)) = self.label(progress) {
            labels[key] = value.into();
        }
        json!({"metadata": {"labels": labels}})
    }

    /// Labels mean nothing to a DaemonSet without our node affinity, such as one that an upgrade has
    /// put back.
    pub fn progress(self, node: &Node, daemon_set: Option<&Value>) -> Progress {
        let has_effect = daemon_set.is_none_or(|it| self.has_affinity(it));
        match node.label(self.key).filter(|_| has_effect) {
            Some(STOPPING) => Progress::Stopping,
            Some(FINISHED) => Progress::Finished,
            Some(_) => Progress::Started,
            None if node.label(UNVERIFIED).is_some() => Progress::Unverified,
            None => Progress::Untouched,
        }
    }

    /// The pods that differ from kubeadm's template only by our edits, and that template's revision.
    /// They need no restart: a pod never has the DaemonSet's node affinity, and the volume that
    /// hides programs is empty once its ConfigMap is gone, or hides only `modprobe`.
    pub fn pods_to_keep<'a>(
        daemon_set: &Value,
        revisions: &'a [Revision],
        pods: &'a [Pod],
    ) -> Option<(&'a str, Vec<&'a Pod>)> {
        let template_of = |revision: &Revision| {
            let mut template = revision.data.at("/spec/template").clone();
            take(&mut template, "", "$patch");
            template
        };
        let without_our_edits = |template: Value| {
            let mut plain = daemon_set.clone();
            plain["spec"]["template"] = template;
            REMOVAL.remove_affinity(&mut plain);
            SWITCH.remove_affinity(&mut plain);
            plain["spec"]["template"].take()
        };
        let plain = without_our_edits(daemon_set["spec"]["template"].clone());
        let own = revisions
            .iter()
            .filter(|it| it.metadata.daemon_set() == Some(KUBE_PROXY));
        let alike = own.filter(|it| without_our_edits(template_of(it)) == plain);
        let (unedited, edited): (Vec<_>, Vec<_>) = alike.partition(|it| template_of(it) == plain);
        let hash =
            |metadata: &'a pod::Metadata| metadata.labels.controller_revision_hash.as_deref();
        let edited = Vec::from_iter(edited.iter().map(|it| hash(&it.metadata)));
        let own = pods.iter().filter(|it| it.belongs_to(KUBE_PROXY));
        let pods = own.filter(|it| edited.contains(&hash(&it.metadata)));
        Some((hash(&unedited.first()?.metadata)?, pods.collect()))
    }

    /// By the template: `kubectl rollout undo` takes it out of that, and leaves our annotation.
    pub fn has_affinity(self, daemon_set: &Value) -> bool {
        let terms = required_terms(pod_spec::template(daemon_set)).iter();
        let mut rules = terms.flat_map(|it| it.items("/matchExpressions"));
        rules.any(|it| it["key"] == self.key)
    }

    /// Whether `remove_affinity` has anything to undo.
    pub fn has_edited(self, daemon_set: &Value) -> bool {
        daemon_set.annotation(self.key).is_some() || self.has_affinity(daemon_set)
    }

    /// `OnDelete` comes in the same write, or the new affinity would restart every pod.
    pub fn add_affinity(self, daemon_set: &mut Value) {
        let own = update_on_delete(daemon_set);
        if daemon_set.annotation(self.key).is_none() {
            daemon_set["metadata"]["annotations"][self.key] = own.to_string().into();
        }
        if !self.has_affinity(daemon_set) {
            let unlabelled = json!({"key": self.key, "operator": "DoesNotExist"});
            require(daemon_set, unlabelled);
        }
    }

    /// Undoes our edits and no other. The pods from before it match the template again, and stay.
    pub fn remove_affinity(self, daemon_set: &mut Value) {
        if !self.has_edited(daemon_set) {
            return;
        }
        if let Some(own) = take(daemon_set, "/metadata/annotations", self.key) {
            daemon_set["spec"]["updateStrategy"] =
                serde_json::from_str(own.text("")).unwrap_or_default();
        }
        gapless::set(daemon_set, &[]);
        let terms = terms(daemon_set);
        terms.retain_mut(|term| {
            let was_empty = is_empty_term(term);
            let mut rules = term.items("/matchExpressions").to_vec();
            rules.retain(|rule| rule["key"] != self.key);
            take(term, "", "matchExpressions");
            if !rules.is_empty() {
                term["matchExpressions"] = rules.into();
            }
            was_empty || !is_empty_term(term)
        });
        if terms.is_empty() {
            let spec = &mut daemon_set["spec"]["template"]["spec"];
            take(spec, "/affinity/nodeAffinity", REQUIRED);
            for (parent, key) in [("/affinity", "nodeAffinity"), ("", "affinity")] {
                if spec.at(parent)[key] == json!({}) {
                    take(spec, parent, key);
                }
            }
        }
    }
}

/// Returns the strategy that it had.
pub fn update_on_delete(daemon_set: &mut Value) -> Value {
    let strategy = &mut daemon_set["spec"]["updateStrategy"];
    std::mem::replace(strategy, json!({"type": "OnDelete"}))
}

/// The merge patch that cordons a Node as ours, or uncordons it.
pub fn cordon(cordoned: bool) -> Value {
    let (label, flag) = (cordoned.then_some("true"), cordoned.then_some(true));
    json!({"metadata": {"labels": {CORDONED: label}}, "spec": {"unschedulable": flag}})
}

pub fn interim_daemon_set() -> ObjectRef {
    DAEMON_SET.in_system(INTERIM)
}

pub fn interim_config_map() -> ObjectRef {
    CONFIG_MAP.in_system(INTERIM)
}

/// A copy under the interim name, which no other manager will take for its own.
pub fn interim_copy(object: &Value) -> Value {
    let mut copy = as_manifest(object);
    copy["metadata"] = json!({"name": INTERIM, "namespace": object.namespace()});
    copy
}

/// kube-proxy's DaemonSet for the nodes that a switch has reached, on the interim ConfigMap.
pub fn interim_of(daemon_set: &Value) -> Value {
    let mut own = daemon_set.clone();
    SWITCH.remove_affinity(&mut own);
    let mut interim = interim_copy(&own);
    update_on_delete(&mut interim);
    let spec = &mut interim["spec"];
    spec["selector"]["matchLabels"][SWITCH.key] = "interim".into();
    spec["template"]["metadata"]["labels"][SWITCH.key] = "interim".into();
    let volumes = spec["template"]["spec"]["volumes"].as_array_mut();
    for volume in volumes.into_iter().flatten() {
        if volume.text("/configMap/name") == KUBE_PROXY {
            volume["configMap"]["name"] = INTERIM.into();
        }
    }
    let reached = json!({"key": SWITCH.key, "operator": "In", "values": [STARTED, FINISHED]});
    require(&mut interim, reached);
    interim
}

/// Terms are alternatives, so each gets the rule. An empty term picks no node, and must stay so.
fn require(daemon_set: &mut Value, rule: Value) {
    let terms = terms(daemon_set);
    for term in terms.iter_mut().filter(|term| !is_empty_term(term)) {
        list(&mut term["matchExpressions"]).push(rule.clone());
    }
    if terms.is_empty() {
        terms.push(json!({"matchExpressions": [rule]}));
    }
}

fn terms(daemon_set: &mut Value) -> &mut Vec<Value> {
    let affinity = &mut daemon_set["spec"]["template"]["spec"]["affinity"];
    list(&mut affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"])
}

fn list(value: &mut Value) -> &mut Vec<Value> {
    if !value.is_array() {
        *value = json!([]);
    }
    value.as_array_mut().expect("just made a list")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::objects::scheduling::runs_on;

    #[test]
    fn our_affinity_keeps_off_labelled_nodes_only_and_comes_off_whole() {
        let named = json!([{"key": "metadata.name", "operator": "In", "values": ["a"]}]);
        let zoned = json!([{"key": "zone", "operator": "Exists"}]);
        let terms = json!([{"matchFields": named}, {}, {"matchExpressions": zoned}]);
        for spec in [
            json!({}),
            json!({"affinity": {"podAntiAffinity": {}}}),
            json!({"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}),
        ] {
            let original = json!({
                "metadata": {"annotations": {}},
                "spec": {"updateStrategy": {"type": "RollingUpdate"}, "template": {"spec": spec}},
            });
            let mut edited = original.clone();
            REMOVAL.add_affinity(&mut edited);
            // As `kubectl rollout undo` does.
            edited["spec"]["template"] = original["spec"]["template"].clone();
            assert!(REMOVAL.has_edited(&edited) && !REMOVAL.has_affinity(&edited));
            REMOVAL.add_affinity(&mut edited);
            REMOVAL.add_affinity(&mut edited);
            for name in ["a", "b"] {
                let mut node = Node::default();
                node.metadata.name = name.into();
                assert_eq!(runs_on(&edited, &node), runs_on(&original, &node));
                let labels = [(REMOVAL.key, STARTED), ("zone", "x")];
                node.metadata.labels = labels.map(|it| (it.0.into(), it.1.into())).into();
                assert!(!runs_on(&edited, &node));
            }
            REMOVAL.remove_affinity(&mut edited);
            assert_eq!(edited, original);
        }
    }
}
