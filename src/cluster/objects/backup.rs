//! The ConfigMap that holds kube-proxy's objects after they are deleted.
//!
//! Format 1: the key `format` is "1", and `objects.json` is a List that `kubectl create` accepts.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{CONFIG_MAP, NAMESPACE, Object, ObjectRef, as_manifest, kubeadm, rollout, take};

const FORMAT: &str = "1";
const OBJECTS: &str = "objects.json";

pub fn target() -> ObjectRef {
    CONFIG_MAP.in_system("kube-proxy-backup")
}

#[derive(Clone, Default, PartialEq)]
pub struct Backup(BTreeMap<ObjectRef, Value>);

impl Backup {
    /// Empty where there is no ConfigMap. One that cannot be read is an error, so it is never overwritten.
    pub fn read(config_map: Option<&Value>) -> Result<Self> {
        let place = || format!("cannot read the backup in {}", target());
        config_map.map_or(Ok(Self::default()), |it| parse(it).with_context(place))
    }

    /// The live objects as they were before any rollout.
    pub fn of(live: impl Fn(&ObjectRef) -> Option<Value>) -> Self {
        let saved = |target: ObjectRef| {
            let mut object = live(&target)?;
            rollout::REMOVAL.remove_affinity(&mut object);
            // The token Secrets of older clusters go with their account.
            take(&mut object, "", "secrets");
            Some((target, as_manifest(&object)))
        };
        Self(kubeadm::addon().filter_map(saved).collect())
    }

    /// An object that `newer` lacks stays, so a run on a half-removed cluster loses nothing.
    pub fn updated_with(&self, newer: &Self) -> Self {
        let mut merged = self.clone();
        merged.0.extend(newer.0.clone());
        merged
    }

    pub fn get(&self, target: &ObjectRef) -> Option<&Value> {
        self.0.get(target)
    }

    pub fn stored_in(&self, config_map: Option<Value>) -> Value {
        let mut config_map = config_map.unwrap_or_else(|| {
            let metadata = json!({"name": target().name, "namespace": NAMESPACE});
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
        });
        let items: Vec<_> = kubeadm::addon().filter_map(|it| self.get(&it)).collect();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        config_map["data"] = json!({"format": FORMAT, OBJECTS: format!("{list:#}\n")});
        config_map
    }
}

fn parse(config_map: &Value) -> Result<Backup> {
    let format = config_map.text("/data/format");
    ensure!(
        format == FORMAT,
        "its format is {format:?}, and this release reads {FORMAT:?}; use a newer release, \
         or copy that ConfigMap somewhere and delete it"
    );
    let list: Value = serde_json::from_str(config_map["data"][OBJECTS].text(""))
        .with_context(|| format!("{OBJECTS} is damaged"))?;
    // Whoever may write this ConfigMap must not get a restore to create anything else.
    let place = |object: &Value| {
        let is_its = |target: &ObjectRef| {
            object["kind"] == target.kind.name && target.kind.of(object) == *target
        };
        let target = kubeadm::addon().find(is_its).with_context(|| {
            let (kind, name) = (object.text("/kind"), object.name());
            format!("it holds {kind} {name}, which is not one of kube-proxy's objects")
        })?;
        Ok((target, object.clone()))
    };
    let objects = list.items("/items").iter().map(place);
    objects.collect::<Result<_>>().map(Backup)
}
