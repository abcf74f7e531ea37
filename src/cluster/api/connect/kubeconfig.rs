//! Kubeconfig files, read as kubectl reads them. The client library is stricter in many small ways,
//! so it is given only the context in use, in the one form that it takes.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::{HeaderValue, Uri};
use kube::config::Kubeconfig;
use serde_json::{Value, json};

use crate::cluster::objects::Object;

const LARGEST: u64 = 16 << 20;
const PATHS: [&str; 4] = [
    "certificate-authority",
    "client-certificate",
    "client-key",
    "tokenFile",
];

/// Of several files, the first that has a name or a current context counts.
pub fn load(paths: &[PathBuf], context: Option<&str>) -> Result<Kubeconfig> {
    let mut files = Vec::new();
    for path in paths {
        let folder = path.parent().unwrap_or(path);
        files.extend(read(path)?.into_iter().map(|document| (document, folder)));
    }
    let entry = |kind: &str, name: &str| {
        files.iter().find_map(|(document, folder)| {
            let mut entries = document.items(&format!("/{kind}s")).iter();
            let found = entries.find(|it| it["name"] == name)?;
            Some(resolved(found[kind].clone(), folder))
        })
    };
    let mut current = files.iter().map(|it| &it.0["current-context"]);
    let name = context.or_else(|| current.find_map(Value::as_str));
    let name = name.context("it has no current context; set the option context")?;
    let context = entry("context", name);
    let context = context.with_context(|| format!("it has no context named {name:?}"))?;
    let cluster = entry("cluster", context.text("/cluster"));
    let cluster = cluster.with_context(|| format!("it lacks the cluster of context {name:?}"))?;
    let server = cluster.text("/server").parse::<Uri>();
    ensure!(
        server.is_ok_and(|it| matches!(it.scheme_str(), Some("https" | "http"))),
        "its server is not a URL such as https://192.0.2.1:6443"
    );
    let mut user = entry("user", context.text("/user")).unwrap_or_default();
    // The library would send the line break at the file's end too.
    if let Some(file) = user["tokenFile"].as_str() {
        let token = std::fs::read_to_string(file);
        let token = token.with_context(|| format!("cannot read its tokenFile {file}"))?;
        user["token"] = token.trim().into();
        user["tokenFile"].take();
    }
    // The library would panic.
    ensure!(
        HeaderValue::from_str(user.text("/token")).is_ok(),
        "its token holds a line break or another control character"
    );
    let whole = json!({
        "current-context": "only",
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": cluster}],
        "users": [{"name": "only", "user": user}],
    });
    // serde's error would quote the value, which may be a token.
    serde_json::from_value(whole).map_err(|_| anyhow!("it is not a valid kubeconfig"))
}

fn read(path: &Path) -> Result<Vec<Value>> {
    match File::open(path).and_then(|file| file.metadata()) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("permission denied; use become")
        }
        Err(error) => bail!(error),
        Ok(file) => ensure!(
            file.is_file() && file.len() <= LARGEST,
            "it is not a regular file of at most 16 MiB"
        ),
    }
    let bytes = std::fs::read(path)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut documents = crate::yaml::documents(&text).context("it is not a valid kubeconfig")?;
    documents.iter_mut().for_each(tidy);
    let is_mapping = |it: &Value| it.is_object() || it.is_null();
    ensure!(
        documents.iter().all(is_mapping),
        "it is not a valid kubeconfig"
    );
    Ok(documents)
}

/// To Go, a field that is null or empty is not set. A kubeconfig has no field that is a number.
fn tidy(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            // The `value` of a credential plugin's variable may well be empty.
            fields.retain(|key, it| !it.is_null() && (it != "" || key == "value"));
            let own = fields.iter_mut().filter(|(key, _)| *key != "extension");
            own.for_each(|(_, it)| tidy(it));
        }
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Number(number) => *value = number.to_string().into(),
        _ => {}
    }
}

/// A cluster or a user, with its paths made independent of its file and its base64 on one line.
fn resolved(mut entry: Value, folder: &Path) -> Value {
    let beside = |path: &str| folder.join(path).to_string_lossy().into();
    for (key, value) in entry.as_object_mut().into_iter().flatten() {
        match value {
            Value::String(text) if key.ends_with("-data") => text.retain(|it| !it.is_whitespace()),
            Value::String(path) if PATHS.contains(&key.as_str()) => *value = beside(path),
            Value::Array(all) if key == "extensions" => all.retain(|it| !it["extension"].is_null()),
            Value::Object(_) if key == "exec" && value.text("/command").contains('/') => {
                value["command"] = beside(value.text("/command"));
            }
            _ => {}
        }
    }
    entry
}
