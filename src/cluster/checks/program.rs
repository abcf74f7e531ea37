//! How a container's program is started: its flags and its variables, as kubelet resolves them.

use jiff::Timestamp;
use serde_json::Value;

use crate::cluster::objects::{CONFIG_MAP, Object, ObjectRef, PodSpec, pod_spec};
use crate::cluster::snapshot::Snapshot;

#[derive(Clone, Copy)]
pub struct Program<'a> {
    cluster: &'a Snapshot,
    pub pod: PodSpec<'a>,
    pub container: &'a Value,
}

/// A value, and since when it has stood where it stands.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setting {
    pub value: String,
    /// `None` for what is in the pod template, which no pod can be behind unseen.
    pub since: Option<Timestamp>,
}

impl Setting {
    pub fn fixed(value: impl Into<String>) -> Self {
        Self {
            value: value.into(),
            since: None,
        }
    }

    pub fn in_field(object: &Value, field: &[&str]) -> Option<Self> {
        let value = field.iter().fold(object, |parent, key| &parent[key]);
        Some(Self {
            value: value.as_str()?.to_owned(),
            since: last_written(object, field),
        })
    }
}

/// Why a setting cannot be told from here.
#[derive(Clone, Debug, PartialEq)]
pub struct Unreadable(pub String);

impl<'a> Program<'a> {
    pub fn all_of(cluster: &'a Snapshot, pod: PodSpec<'a>) -> impl Iterator<Item = Self> {
        pod_spec::containers(pod.fields).map(move |container| Self::of(cluster, pod, container))
    }

    pub fn of(cluster: &'a Snapshot, pod: PodSpec<'a>, container: &'a Value) -> Self {
        Self {
            cluster,
            pod,
            container,
        }
    }

    pub fn name(self) -> &'a str {
        self.container.text("/name")
    }

    /// How a message names it.
    pub fn describe(self) -> String {
        match pod_spec::has_container(self.pod.fields, self.name()) {
            true => self.pod.holder().to_string(),
            false => format!("init container {} of {}", self.name(), self.pod.holder()),
        }
    }

    /// The last value of a flag that takes one.
    pub fn flag(self, name: &str) -> Option<String> {
        self.flags(name).pop()
    }

    /// The items of a list, which may be given with commas and more than once.
    pub fn list(self, name: &str) -> Vec<String> {
        let values = self.flags(name);
        let items = values.iter().flat_map(|value| items(value));
        items.map(str::to_owned).collect()
    }

    /// A boolean flag never takes the next word as its value.
    pub fn switch(self, name: &str) -> Option<bool> {
        let given = self.words().filter_map(|word| value_of(word, name)).last();
        given.map(|value| value.is_none_or(|word| is_true(&self.expand(word))))
    }

    pub fn variable(self, name: &str) -> Result<Option<Setting>, Unreadable> {
        let own = self.container.items("/env").iter().rev();
        for variable in own.filter(|it| it["name"] == name) {
            let source = variable.at("/valueFrom/configMapKeyRef");
            if variable["valueFrom"].is_null() {
                return Ok(Some(Setting::fixed(variable.text("/value"))));
            } else if source.is_null() {
                return Err(Unreadable(format!("{name} is not in a ConfigMap")));
            } else if let Some(found) = self.key_of(source, source.text("/key"))? {
                return Ok(Some(found));
            }
        }
        for shared in self.container.items("/envFrom").iter().rev() {
            if let Some(key) = name.strip_prefix(shared.text("/prefix"))
                && let Some(source) = shared.get("configMapRef")
                && let Some(found) = self.key_of(source, key)?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// For a variable of which only a known value matters.
    pub fn text_of(self, variable: &str) -> String {
        let found = self.variable(variable).unwrap_or_default();
        found.unwrap_or_default().value
    }

    /// The ConfigMap that is mounted as this folder.
    pub fn mounted_at(self, folder: &str) -> Option<ObjectRef> {
        let folder = folder.trim_end_matches('/');
        let mut mounts = self.container.items("/volumeMounts").iter();
        let mount = mounts.rfind(|it| it.text("/mountPath").trim_end_matches('/') == folder)?;
        let mut volumes = self.pod.fields.items("/volumes").iter();
        let volume = volumes.find(|it| it["name"] == mount["name"])?;
        let name = volume.at("/configMap/name").as_str()?;
        Some(CONFIG_MAP.at(self.pod.namespace, name))
    }

    fn key_of(self, source: &Value, key: &str) -> Result<Option<Setting>, Unreadable> {
        let target = CONFIG_MAP.at(self.pod.namespace, source.text("/name"));
        match self.cluster.get(&target) {
            Some(found) => Ok(Setting::in_field(found, &["data", key])),
            None if source["optional"] == true => Ok(None),
            None => Err(Unreadable::missing(self.cluster, &target)),
        }
    }

    fn flags(self, name: &str) -> Vec<String> {
        let mut words = self.words().peekable();
        let mut values = Vec::new();
        while let Some(word) = words.next() {
            if let Some(value) = value_of(word, name) {
                let value = value.or_else(|| words.next_if(|next| !next.starts_with('-')));
                values.push(self.expand(value.unwrap_or("true")));
            }
        }
        values
    }

    /// An argument that is no flag may be a whole command line for a shell.
    fn words(self) -> impl Iterator<Item = &'a str> {
        let given = self.container.words("/command");
        let given = given.chain(self.container.words("/args"));
        given.flat_map(|word| {
            let is_one = word.starts_with('-');
            let parts = word.split(move |letter: char| !is_one && letter.is_whitespace());
            parts.filter(|part| !part.is_empty())
        })
    }

    /// kubelet replaces `$(NAME)`, and leaves it where there is no such variable.
    fn expand(self, text: &str) -> String {
        let mut pieces = text.trim_matches(['"', '\'']).split("$(");
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let known = piece
                .split_once(')')
                .and_then(|(name, rest)| Some(self.variable(name).ok()??.value + rest));
            expanded += &known.unwrap_or_else(|| format!("$({piece}"));
        }
        expanded
    }
}

impl Unreadable {
    pub fn missing(cluster: &Snapshot, target: &ObjectRef) -> Self {
        Self(match cluster.forbidden.contains(&target.kind) {
            true => format!("the kubeconfig's user may not get {target}"),
            false => format!("{target} does not exist"),
        })
    }
}

/// For `-name`, `--name` and `--name=value`.
fn value_of<'w>(word: &'w str, name: &str) -> Option<Option<&'w str>> {
    let rest = word.strip_prefix('-')?.trim_start_matches('-');
    match rest.strip_prefix(name)? {
        "" => Some(None),
        rest => rest.strip_prefix('=').map(Some),
    }
}

pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ' ']).filter(|item| !item.is_empty())
}

/// As Go's `strconv.ParseBool` reads it.
pub fn is_true(word: &str) -> bool {
    ["true", "t", "1"].contains(&word.trim().to_ascii_lowercase().as_str())
}

/// When the writer of a field last changed the object.
pub fn last_written(object: &Value, field: &[&str]) -> Option<Timestamp> {
    let owns = |entry: &&Value| {
        let mut keys = field.iter().map(|key| format!("f:{key}"));
        keys.try_fold(&entry["fieldsV1"], |fields, key| fields.get(key))
            .is_some()
    };
    let writers = object.items("/metadata/managedFields").iter().filter(owns);
    let times = writers.filter_map(|entry| entry.text("/time").parse().ok());
    let created = object.text("/metadata/creationTimestamp").parse().ok();
    times.max().or(created)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn flags_are_read_in_every_form_that_go_takes() {
        let env = json!([{"name": "OFF", "value": "false"}, {"name": "HOST", "value": "api"}]);
        for (args, value, switch) in [
            (json!(["--url=a", "--url", "b", "--on"]), "b", Some(true)),
            (json!(["-url", "a", "--on", "false"]), "a", Some(true)),
            (json!(["--url=a b", "--on=0", "--only"]), "a b", Some(false)),
            (json!(["--url=$(HOST):$(PORT)"]), "api:$(PORT)", None),
            (
                json!(["-c", "run --url='a' \\\n --on=$(OFF)"]),
                "a",
                Some(false),
            ),
        ] {
            let pod = json!({"containers": [{"args": args, "env": env}]});
            let daemon_set = json!({"spec": {"template": {"spec": pod}}});
            let pod = PodSpec::of_daemon_set(&daemon_set);
            let cluster = Snapshot::default();
            let program = Program::all_of(&cluster, pod).next().unwrap();
            assert_eq!(program.flag("url").unwrap(), value, "{args}");
            assert_eq!(program.switch("on"), switch, "{args}");
        }
    }
}
