//! A systemd unit, through `systemctl` and drop-in files.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::files;
use crate::kernel::unless_missing;

/// Drop-ins are read in the order of their names, and the last word counts.
#[derive(Clone, Copy)]
pub enum DropIn {
    Lasting,
    UntilReboot,
}

pub struct Unit<'a>(pub &'a str);

/// Each line of `systemctl show`, by its property.
pub struct Properties(BTreeMap<String, Vec<String>>);

impl Properties {
    pub fn lines(&self, name: &str) -> &[String] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn words(&self, name: &str) -> impl Iterator<Item = &str> {
        self.lines(name).iter().flat_map(|it| it.split_whitespace())
    }
}

impl Unit<'_> {
    pub fn show(&self) -> Result<Properties> {
        let mut found: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (name, value) in self
            .run("show")?
            .lines()
            .filter_map(|it| it.split_once('='))
        {
            found
                .entry(name.to_owned())
                .or_default()
                .push(value.to_owned());
        }
        Ok(Properties(found))
    }

    pub fn stop(&self) -> Result<()> {
        self.run("stop").map(drop)
    }

    /// Also after so many failures that systemd has given up on it.
    pub fn start(&self) -> Result<()> {
        // A unit that is not loaded has no failures, and that is an error.
        let _ = self.run("reset-failed");
        self.run("start").map(drop)
    }

    pub fn has(&self, drop_in: DropIn) -> bool {
        self.path(drop_in).exists()
    }

    /// Writes it, or with `None` deletes it.
    pub fn set(&self, drop_in: DropIn, text: Option<&str>) -> Result<()> {
        let path = self.path(drop_in);
        let folder = path.with_file_name("");
        let write = || -> Result<()> {
            let Some(text) = text else {
                unless_missing(fs::remove_file(&path))?;
                // It stays if it has other drop-ins.
                let _ = fs::remove_dir(&folder);
                return Ok(());
            };
            fs::create_dir_all(&folder)?;
            files::write_atomically(&path, text.as_bytes(), None)?;
            Ok(fs::set_permissions(
                &path,
                std::os::unix::fs::PermissionsExt::from_mode(0o644),
            )?)
        };
        write().with_context(|| format!("cannot change {}", path.display()))?;
        systemctl(&["daemon-reload"]).map(drop)
    }

    pub fn path(&self, drop_in: DropIn) -> PathBuf {
        let (root, name) = match drop_in {
            DropIn::Lasting => ("etc", "removed"),
            DropIn::UntilReboot => ("run", "trial"),
        };
        format!("/{root}/systemd/system/{}.d/zz-unproxy-{name}.conf", self.0).into()
    }

    fn run(&self, verb: &str) -> Result<String> {
        systemctl(&[verb, "--", self.0])
    }
}

/// As one word of a command line in a unit's file, in which nothing is expanded.
pub fn quote(word: &str) -> String {
    let special = [
        ("\\", "\\\\"),
        ("\"", "\\\""),
        ("\n", "\\n"),
        ("%", "%%"),
        ("$", "$$"),
    ];
    let escaped = special
        .iter()
        .fold(word.to_owned(), |word, (from, to)| word.replace(from, to));
    format!("\"{escaped}\"")
}

fn systemctl(arguments: &[&str]) -> Result<String> {
    let done = Command::new("systemctl")
        .args(arguments)
        .stdin(Stdio::null())
        .output();
    let done = done.context("cannot run systemctl")?;
    let said = String::from_utf8_lossy(&done.stderr);
    ensure!(
        done.status.success(),
        "systemctl {} failed: {}",
        arguments.join(" "),
        said.trim()
    );
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}
