//! Stopping, starting and configuring a kube-proxy that is a systemd unit.
//!
//! A new mode is first tried by a drop-in under `/run`, so a node that reboots meanwhile starts the
//! old one. The unit's own files change only once the node has worked without the old rules.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::files;
use super::systemd::{self, DropIn, Unit};
use crate::kernel::process::Process;
use crate::kernel::{signals, unless_missing};
use crate::proxy_config::flags;
use crate::yaml;

const TRIAL: &str = "/run/unproxy/trial";
const REMOVED: &str = "\
# unproxy.kube has removed kube-proxy from this node. Its playbook restore deletes this file.
[Unit]
ConditionPathExists=!/
";

/// All that a rollback needs of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProxyUnit {
    pub name: String,
    program: String,
    arguments: Vec<String>,
    search_path: String,
    /// Without one, it runs on flags.
    config_file: Option<PathBuf>,
    /// That one, or else those that may hold its flags, in the order in which systemd reads them.
    files: Vec<(PathBuf, String)>,
}

impl ProxyUnit {
    pub fn read(name: &str, process: &Process) -> Result<Self> {
        let shown = Unit(name).show()?;
        ensure!(
            shown.lines("MainPID") == [process.pid.to_string()],
            "kube-proxy is not its main process"
        );
        ensure!(
            shown.lines("Transient") != ["yes"],
            "it is a transient unit"
        );
        ensure!(
            shown.lines("NeedDaemonReload") != ["yes"],
            "its files have changed since the last `systemctl daemon-reload`"
        );
        let mut bound = ["RequiredBy", "BoundBy", "ConsistsOf"]
            .into_iter()
            .flat_map(|it| shown.words(it));
        if let Some(other) = bound.next() {
            bail!("{other} would stop together with it");
        }
        let hooks = ["ExecStartPre", "ExecStop", "ExecStopPost"].into_iter();
        let flushes =
            |word: &str| ["--cleanup", "-F", "--flush", "flush", "--clear", "-C"].contains(&word);
        ensure!(
            !hooks.flat_map(|it| shown.words(it)).any(flushes),
            "it seems to delete rules each time that it stops or starts"
        );
        let program = shown
            .words("ExecStart")
            .find_map(|it| it.strip_prefix("path="));
        let program = program.filter(|it| it.ends_with("kube-proxy") || it.ends_with("hyperkube"));
        let program = program.context("its ExecStart is not kube-proxy itself")?;
        let working_folder = fs::read_link(format!("/proc/{}/cwd", process.pid))?;
        let config_file = process.flag("config").map(|it| working_folder.join(it));
        let config_file = config_file.map(fs::canonicalize).transpose()?;
        let listed = ["FragmentPath", "DropInPaths", "EnvironmentFiles"].into_iter();
        let listed = listed
            .flat_map(|it| shown.words(it))
            .filter(|it| it.starts_with('/'));
        let paths = config_file
            .clone()
            .map_or(Vec::from_iter(listed.map(PathBuf::from)), |it| vec![it]);
        let mut files = Vec::new();
        for path in paths.iter().filter(|it| it.exists()) {
            let failed = || format!("cannot read {}", path.display());
            let bytes = files::read(path, files::LARGEST_CONFIG).with_context(failed)?;
            let text = String::from_utf8(bytes.unwrap_or_default()).with_context(failed)?;
            files.push((fs::canonicalize(path)?, text));
        }
        Ok(Self {
            name: name.into(),
            program: program.into(),
            arguments: process.arguments(),
            search_path: process.variable("PATH").unwrap_or_default(),
            config_file,
            files,
        })
    }

    pub fn exists(&self) -> Result<bool> {
        Ok(self.unit().show()?.lines("LoadState") != ["not-found"])
    }

    pub fn is_on_trial(&self) -> bool {
        self.unit().has(DropIn::UntilReboot)
    }

    pub fn is_removed(&self) -> bool {
        self.unit().has(DropIn::Lasting)
    }

    pub fn stop(&self) -> Result<()> {
        self.unit().stop()
    }

    /// A condition that never holds outlasts an installer, which may write and enable the unit anew.
    pub fn keep_stopped(&self) -> Result<()> {
        self.unit().set(DropIn::Lasting, Some(REMOVED))
    }

    /// With these programs hidden from it, until `end_trial`.
    pub fn try_out(&self, wanted: &str, hidden: &[&str]) -> Result<()> {
        let copy = format!("{TRIAL}/config.conf");
        let edits = match self.config_file {
            Some(_) => vec![("config", Some(copy.clone()))],
            None => self.edits(wanted)?,
        };
        self.restart(|| {
            self.begin_trial(&flags::edited(&self.arguments, &edits), hidden)?;
            Ok(fs::write(&copy, wanted)?)
        })
    }

    /// Makes what was tried the unit's own. A restart in the same mode leaves its rules in place.
    pub fn adopt(&self, wanted: &str) -> Result<()> {
        let files = self.files_for(wanted)?;
        self.restart(|| write_all(&files).and_then(|()| self.end_trial()))
    }

    /// Undoes a switch from any point, with these programs hidden from it until `end_trial`.
    pub fn put_back(&self, hidden: &[&str]) -> Result<()> {
        self.restart(|| {
            write_all(&self.files)?;
            self.begin_trial(&self.arguments, hidden)
        })
    }

    /// Undoes a removal, with the unit's files as they are now.
    pub fn start_again(&self, hidden: &[&str]) -> Result<()> {
        self.unit().set(DropIn::Lasting, None)?;
        if !hidden.is_empty() {
            self.begin_trial(&self.arguments, hidden)?;
        }
        self.unit().start()
    }

    pub fn end_trial(&self) -> Result<()> {
        self.unit().set(DropIn::UntilReboot, None)?;
        unless_missing(fs::remove_dir_all(TRIAL))?;
        Ok(())
    }

    /// Fails where the change cannot be written down.
    pub fn files_for(&self, wanted: &str) -> Result<Vec<(PathBuf, String)>> {
        if let Some(path) = &self.config_file {
            return Ok(vec![(path.clone(), wanted.into())]);
        }
        let mut files = self.files.clone();
        for edit @ (flag, value) in &self.edits(wanted)? {
            let edited = files
                .iter()
                .map(|(path, text)| Some((path.clone(), flags::replace_in(text, edit)?)));
            let edited = BTreeMap::from_iter(edited.flatten());
            files
                .iter_mut()
                .for_each(|(path, text)| *text = edited.get(path).unwrap_or(text).clone());
            let is_given = !flags::split(&self.arguments, flag).0.is_empty();
            ensure!(
                !is_given || !edited.is_empty(),
                "none of its files has --{flag} written out"
            );
            if let Some(value) = value.as_ref().filter(|_| !is_given) {
                let start = format!("\nExecStart={}", self.program);
                let last = files
                    .iter_mut()
                    .rev()
                    .find_map(|(_, text)| Some((text.rfind(&start)?, text)));
                let (at, text) =
                    last.with_context(|| format!("its ExecStart has no place for --{flag}"))?;
                text.insert_str(at + start.len(), &format!(" --{flag}={value}"));
            }
        }
        Ok(files)
    }

    fn edits(&self, wanted: &str) -> Result<Vec<flags::Edit>> {
        flags::edits(&flags::document(&self.arguments), &yaml::parse(wanted)?)
    }

    /// It ends by itself when its config file changes, so it is stopped first. Its rules serve on.
    fn restart(&self, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        let _signals = signals::Deferred::begin()?;
        self.stop()?;
        meanwhile()?;
        self.unit().start()
    }

    /// `/run` is often mounted noexec, where a file of our own would be passed over. A file of
    /// variables has the last word over PATH.
    fn begin_trial(&self, arguments: &[String], hidden: &[&str]) -> Result<()> {
        unless_missing(fs::remove_dir_all(TRIAL))?;
        fs::create_dir_all(format!("{TRIAL}/bin"))?;
        for program in hidden {
            std::os::unix::fs::symlink("/bin/false", format!("{TRIAL}/bin/{program}"))?;
        }
        fs::write(
            format!("{TRIAL}/variables"),
            format!("PATH={TRIAL}/bin:{}\n", self.search_path),
        )?;
        let words = [&self.program]
            .into_iter()
            .chain(arguments)
            .map(|it| systemd::quote(it));
        let command = Vec::from_iter(words).join(" ");
        let text = format!(
            "[Service]\nEnvironmentFile={TRIAL}/variables\nExecStart=\nExecStart={command}\n"
        );
        self.unit().set(DropIn::UntilReboot, Some(&text))
    }

    fn unit(&self) -> Unit<'_> {
        Unit(&self.name)
    }
}

fn write_all(wanted: &[(PathBuf, String)]) -> Result<()> {
    let write = |path: &Path, text: &String| match files::read(path, files::LARGEST_CONFIG)? {
        Some(bytes) if bytes == text.as_bytes() => Ok(()),
        found => files::write_atomically(path, text.as_bytes(), found.map(|_| path)),
    };
    wanted.iter().try_for_each(|(path, text)| {
        write(path, text).with_context(|| format!("cannot write {}", path.display()))
    })
}
