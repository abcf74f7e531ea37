//! The CNI configs, in the folder that the container runtime reads.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use super::files;
use crate::kernel::process::{self, Process};
use crate::ownership::catalog;

const DEFAULT_FOLDER: &str = "/etc/cni/net.d";

struct Runtime {
    name: &'static str,
    /// The flag that names the folder, and overrules the config.
    folder_flag: &'static str,
    /// Each flag that names a config, what to append to it, and its default. Later ones win.
    configs: &'static [(&'static str, &'static str, &'static str)],
    /// JSON pointers, for each version of the config's format.
    keys: &'static [&'static str],
}

const RUNTIMES: [Runtime; 3] = [
    Runtime {
        name: "containerd",
        folder_flag: "",
        configs: &[
            ("config", "", "/etc/containerd/config.toml"),
            // As k3s and RKE2 spell it.
            ("c", "", ""),
        ],
        keys: &[
            "/plugins/io.containerd.cri.v1.runtime/cni/conf_dir",
            "/plugins/io.containerd.grpc.v1.cri/cni/conf_dir",
            "/plugins/cri/cni/conf_dir",
        ],
    },
    Runtime {
        name: "crio",
        folder_flag: "cni-config-dir",
        configs: &[
            ("config", "", "/etc/crio/crio.conf"),
            ("config-dir", "/*", "/etc/crio/crio.conf.d"),
        ],
        keys: &["/crio/network/network_dir"],
    },
    Runtime {
        name: "cri-dockerd",
        folder_flag: "cni-conf-dir",
        configs: &[],
        keys: &[],
    },
];

/// portmap's `externalSetMarkChain` needs the chain for the next pod, though no rule shows it yet.
/// `unread` gets the runtimes' configs that may name another folder, but cannot be read.
pub fn mark_users(unread: &mut BTreeSet<String>) -> Result<Vec<String>> {
    let quoted = format!("\"{}\"", catalog::MARK_MASQ);
    let mut users = Vec::new();
    for folder in folders(unread)? {
        let mut found = configs(&folder, &["conf", "conflist", "json"])?;
        // From CNI 1.1 on, a network's plugins may also be in a folder of the network's name.
        let networks = found
            .iter()
            .flat_map(|(_, text)| serde_json::from_str::<Value>(text));
        let networks: BTreeSet<_> = networks
            .filter_map(|it| Some(folder.join(Path::new(it["name"].as_str()?).file_name()?)))
            .collect();
        for network in networks {
            found.extend(configs(&network, &["conf"])?);
        }
        found.retain(|(_, text)| text.contains(&quoted));
        users.extend(found.iter().map(|(path, _)| path.display().to_string()));
    }
    Ok(users)
}

fn configs(folder: &Path, endings: &[&str]) -> Result<Vec<(PathBuf, String)>> {
    let folder = PathBuf::from(glob::Pattern::escape(&folder.to_string_lossy()));
    let mut found = Vec::new();
    for ending in endings {
        for path in files::matching(&folder.join(format!("*.{ending}")))? {
            let text = files::read_text(&path, files::LARGEST_CONFIG)
                .with_context(|| format!("cannot read the CNI config {}", path.display()))?;
            found.extend(text.map(|text| (path, text)));
        }
    }
    Ok(found)
}

/// Those of the runtimes that run. Where none can be seen, the default and all that configs name.
fn folders(unread: &mut BTreeSet<String>) -> Result<BTreeSet<PathBuf>> {
    let mut found = BTreeSet::new();
    let runtime_of = |name: &str| RUNTIMES.iter().find(|it| it.name == name);
    for process in process::find(|name| runtime_of(name).is_some())? {
        let folder = runtime_of(&process.name).and_then(|it| it.folder(Some(&process), unread));
        found.insert(folder.unwrap_or(DEFAULT_FOLDER.into()));
    }
    if found.is_empty() {
        found.extend(RUNTIMES.iter().filter_map(|it| it.folder(None, unread)));
        found.insert(DEFAULT_FOLDER.into());
    }
    // Up to 1.23 kubelet called the plugins itself, for Docker.
    let kubelets = process::find(|name| name == "kubelet")?;
    found.extend(
        kubelets
            .iter()
            .filter_map(|it| it.flag("cni-conf-dir"))
            .map(PathBuf::from),
    );
    Ok(found)
}

impl Runtime {
    fn folder(&self, process: Option<&Process>, unread: &mut BTreeSet<String>) -> Option<PathBuf> {
        let flag = |name: &str| process.filter(|_| !name.is_empty())?.flag(name);
        let is_moved = flag("c").is_some();
        let patterns = self.configs.iter().filter_map(|(name, ending, default)| {
            let default = (!default.is_empty() && !is_moved).then(|| default.to_string());
            Some(PathBuf::from(flag(name).or(default)? + ending))
        });
        let named = || {
            patterns
                .filter_map(|it| self.named_in(&it, 0, unread))
                .next_back()
        };
        flag(self.folder_flag).or_else(named).map(PathBuf::from)
    }

    fn named_in(
        &self,
        pattern: &Path,
        depth: usize,
        unread: &mut BTreeSet<String>,
    ) -> Option<String> {
        const DEEPEST_IMPORT: usize = 3;
        let named = |path: &PathBuf| {
            let text = files::read_text(path, files::LARGEST_CONFIG).transpose()?;
            let Ok(Ok(config)) = text.map(|text| basic_toml::from_str::<Value>(&text)) else {
                unread.insert(path.display().to_string());
                return None;
            };
            let imports = config["imports"]
                .as_array()
                .filter(|_| depth < DEEPEST_IMPORT);
            let mut imports = imports
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
                .rev();
            let imported =
                imports.find_map(|it| self.named_in(&path.parent()?.join(it), depth + 1, unread));
            let own = || {
                self.keys
                    .iter()
                    .find_map(|key| config.pointer(key)?.as_str())
            };
            imported.or_else(|| own().filter(|it| !it.is_empty()).map(str::to_owned))
        };
        files::matching(pattern).ok()?.iter().rev().find_map(named)
    }
}
