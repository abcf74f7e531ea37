//! What a node knows of a kube-proxy that it starts: from the process, or from the record that was
//! written before that changed.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::files;
use super::proxy::{self, Proxy, Starter};
use super::unit::ProxyUnit;
use crate::kernel::unless_missing;
use crate::ownership::Mode;
use crate::proxy_config::{ProxyConfig, flags};
use crate::rollout::node_proxy::{NodeProxy, Now};
use crate::rollout::progress::Progress;

/// Not in `/run`: a restore may come after many reboots.
const PATH: &str = "/etc/unproxy/kube-proxy.json";
const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Removal,
    Switch,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Means {
    Systemd,
    TaskFiles,
}

/// kube-proxy as it was.
#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    purpose: Purpose,
    mode: Mode,
    minor: Option<u32>,
    config: String,
    pub unit: Option<ProxyUnit>,
}

/// `None` where there is none, or none that these means reach.
pub fn find(means: Means, progress: Progress, purpose: Purpose) -> Result<Option<(Record, Now)>> {
    let mut running = proxy::running()?;
    running.retain(|it| it.starter != Starter::DaemonSet);
    ensure!(running.len() <= 1, "more than one kube-proxy runs here");
    let mode = running
        .first()
        .map(Proxy::status)
        .transpose()?
        .and_then(|it| it.mode);
    let saved = Record::read()?.filter(|it| means == Means::TaskFiles || it.unit.is_some());
    if let Some(mut saved) = saved {
        saved.unit.take_if(|_| means == Means::TaskFiles);
        let unit = saved.unit.as_ref();
        let is_off = running.is_empty() && saved.purpose == Purpose::Removal;
        let has_changed = progress.is_half_done() && mode != Some(saved.mode);
        if (is_off || has_changed || unit.is_some_and(ProxyUnit::is_on_trial))
            && unit.map_or(Ok(true), ProxyUnit::exists)?
        {
            let is_removed = is_off && unit.is_none_or(ProxyUnit::is_removed);
            let stopped = if is_removed {
                Now::Removed
            } else {
                Now::Stopped
            };
            return Ok(Some((saved, mode.map_or(stopped, Now::Runs))));
        }
    }
    let record = running
        .first()
        .map(|it| Record::of(it, means, purpose))
        .transpose()?;
    Ok(record.flatten().map(|record| {
        let now = Now::Runs(record.mode);
        (record, now)
    }))
}

impl Record {
    pub fn read() -> Result<Option<Self>> {
        let bytes = files::read(Path::new(PATH), files::LARGEST_RULE_FILE);
        let record = bytes.and_then(|it| it.as_deref().map(Self::parse).transpose());
        record.with_context(|| format!("cannot read {PATH}"))
    }

    pub fn write(&self) -> Result<()> {
        let path = Path::new(PATH);
        let write = || {
            fs::create_dir_all(path.with_file_name(""))?;
            files::write_atomically(path, &serde_json::to_vec_pretty(self)?, None)
        };
        write().with_context(|| format!("cannot write {PATH}"))
    }

    pub fn remove() -> Result<()> {
        unless_missing(fs::remove_file(PATH)).with_context(|| format!("cannot remove {PATH}"))?;
        // It stays if it has other files.
        let _ = fs::remove_dir(Path::new(PATH).with_file_name(""));
        Ok(())
    }

    pub fn describe(&self, now: Now) -> NodeProxy {
        NodeProxy {
            unit: self.unit.as_ref().map(|it| it.name.clone()),
            mode: self.mode,
            minor: self.minor,
            config: self.config.clone(),
            wanted: None,
            now,
        }
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let record: serde_json::Value = serde_json::from_slice(bytes)?;
        ensure!(
            record["format"] == FORMAT,
            "its format {} is a later release's",
            record["format"]
        );
        Ok(serde_json::from_value(record)?)
    }

    fn of(proxy: &Proxy, means: Means, purpose: Purpose) -> Result<Option<Self>> {
        let Some(process) = proxy.process() else {
            return Ok(None);
        };
        let unit = match (&proxy.starter, means) {
            (_, Means::TaskFiles) => None,
            (Starter::Unit(name), _) => Some(
                ProxyUnit::read(name, process)
                    .with_context(|| format!("cannot change the systemd unit {name}"))?,
            ),
            _ => return Ok(None),
        };
        let status = proxy.status()?;
        let mode = status
            .mode
            .context("kube-proxy does not tell its mode on its metrics port")?;
        // A program that holds kube-proxy has a config file of another kind.
        let file = process
            .flag("config")
            .filter(|_| !matches!(proxy.starter, Starter::Embedded(_)));
        let config = match &file {
            Some(file) => files::read_text(&process.file(Path::new(file)), files::LARGEST_CONFIG)?
                .with_context(|| format!("kube-proxy's config file {file} is gone"))?,
            None => flags::document(&process.arguments()).to_string(),
        };
        let named = ProxyConfig::parse(&config)
            .context("cannot read kube-proxy's config")?
            .named_mode;
        // A rollback would start what the file says.
        ensure!(
            unit.is_none() || named.is_none_or(|it| it == mode),
            "kube-proxy runs in {mode} mode, and its settings name another. Set mode {mode} there again"
        );
        Ok(Some(Self {
            format: FORMAT,
            purpose,
            mode,
            minor: status.minor,
            config,
            unit,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_format_1_has_all_that_a_switch_and_its_rollback_need() {
        let stored = include_str!("../../tests/fixtures/kube-proxy-1.json");
        let record = Record::parse(stored.as_bytes()).unwrap();
        assert_eq!((record.purpose, record.mode), (Purpose::Switch, Mode::Ipvs));
        let wanted = r#"{"kind": "KubeProxyConfiguration", "mode": "nftables", "conntrack": {"tcpBeLiberal": true}}"#;
        let files = record.unit.unwrap().files_for(wanted).unwrap();
        assert!(
            files[0]
                .1
                .contains("ExecStart=/usr/bin/kube-proxy --conntrack-tcp-be-liberal=true $ARGS\n")
        );
        assert_eq!(
            files[1].1,
            "ARGS=\"--kubeconfig=/etc/kube-proxy.conf --proxy-mode=nftables\"\n"
        );
        let later = stored.replace("\"format\": 1", "\"format\": 2");
        assert!(
            Record::parse(later.as_bytes())
                .unwrap_err()
                .to_string()
                .contains("later release")
        );
    }
}
