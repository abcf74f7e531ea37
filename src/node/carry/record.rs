//! The connections that are being carried, so that the run after a kill can finish. Once IPVS has
//! forgotten them, nothing else tells where they led.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::ansible::Report;
use crate::kernel::conntrack::Entry;
use crate::kernel::{self, unless_missing};
use crate::node::files;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record<Connections> {
    format: u32,
    connections: Connections,
}

fn path() -> Result<PathBuf> {
    let namespace = kernel::namespace_id()?;
    Ok(format!("/run/unproxy/connections-{namespace}.json").into())
}

pub fn read(report: &mut Report) -> Result<Vec<Entry>> {
    let path = path()?;
    let parse = || {
        let Some(bytes) = files::read(&path, files::LARGEST_RULE_FILE)? else {
            return Ok(Vec::new());
        };
        let Record {
            format,
            connections,
        } = serde_json::from_slice(&bytes)?;
        ensure!(format == FORMAT, "its format {format} is a later release's");
        Ok(connections)
    };
    Ok(parse().unwrap_or_else(|error| {
        report.warn(format!(
            "ignored {}, so the connections that a killed run was carrying are lost: {error:#}",
            path.display()
        ));
        Vec::new()
    }))
}

/// The connections matter more than their record, so a read-only `/run` is only a warning.
pub fn write(connections: &[Entry], report: &mut Report) {
    let store = || {
        let path = path()?;
        fs::create_dir_all(path.with_file_name(""))?;
        let record = Record {
            format: FORMAT,
            connections,
        };
        files::write_atomically(&path, &serde_json::to_vec(&record)?, None)
    };
    if let Err(error) = store() {
        report.warn(format!(
            "cannot write to /run/unproxy, so a kill would have lost the open connections: {error:#}"
        ));
    }
}

pub fn remove() -> Result<()> {
    let path = path()?;
    if path.exists() {
        unless_missing(fs::remove_file(&path))
            .with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}
