//! Finding the rule files that are loaded at boot, and taking kube-proxy's lines out of them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};

use super::describe::{kind, section};
use super::files;
use super::flows::Journal;
use super::options::SavedChoice;
use super::purge::Options;
use crate::ansible::Report;
use crate::model::Node;
use crate::ownership::accepts::Reliance;
use crate::ownership::firewall::Site;
use crate::ownership::frontends::Frontends;
use crate::ownership::plan::Plan;
use crate::ownership::saved::{self, Finding, Format, Known, LOCATIONS, SavedFile};
use crate::rollout::check::{Check, Findings};

/// A backup is the file byte for byte, so its name carries the format's version.
const BACKUP_MARK: &str = "unproxy-v1";
const MOST_FILES: usize = 256;

pub struct RuleFile {
    /// As it is loaded. It may be a link.
    path: PathBuf,
    format: Format,
    /// Loaded through a wildcard, which must not match its backup.
    by_wildcard: bool,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct SavedRules {
    dirty: Vec<(RuleFile, Finding)>,
    unreadable: Vec<String>,
    /// An include that leads nowhere from here may still jump to kube-proxy's chains at boot.
    lost_include: Option<String>,
}

impl SavedRules {
    /// In files of every format.
    pub fn on(node: &Node, plan: &Plan, options: &Options, report: &mut Report) -> Self {
        let known = Known {
            node,
            policy: &options.policy,
            plan,
            site: &Site::of(node),
            remembered: Journal::open(None, options, report).remembered(),
        };
        Self::find(&known, |_| true, report)
    }

    pub fn find(known: &Known, concerns: impl Fn(Format) -> bool, report: &mut Report) -> Self {
        let (mut found, mut files) = (Self::default(), Vec::new());
        for (format, pattern) in LOCATIONS.iter().filter(|(format, _)| concerns(*format)) {
            found.load(*format, Path::new(pattern), &mut files);
        }
        let texts: Vec<_> = files
            .iter()
            .map(|file| String::from_utf8_lossy(&file.bytes))
            .collect();
        let saved: Vec<_> = files
            .iter()
            .zip(&texts)
            .map(|(file, text)| SavedFile {
                format: file.format,
                text,
            })
            .collect();
        let findings = saved::judge(&saved, known);
        for (file, mut finding) in files.into_iter().zip(findings) {
            for (object, reason) in &finding.notes.kept {
                report.keep(format!("{}: {object}", file.path.display()), reason);
            }
            if file.format == Format::Nft && !finding.lines.is_empty() {
                finding.obstacle = finding.obstacle.or(found.lost_include.clone());
            }
            if !finding.lines.is_empty() || finding.obstacle.is_some() {
                found.dirty.push((file, finding));
            }
        }
        found
    }

    /// kube-proxy's services in the IPVS files.
    pub fn services(&self) -> Frontends {
        self.dirty
            .iter()
            .flat_map(|(_, finding)| &finding.services)
            .copied()
            .collect()
    }

    /// The traffic that the files would drop at the next boot, once they are purged.
    pub fn reliances(&self) -> impl Iterator<Item = Reliance> {
        self.dirty.iter().flat_map(|(file, finding)| {
            finding.reliances.iter().map(|reliance| Reliance {
                problem: format!(
                    "in {}, which is loaded at boot, {}",
                    file.path.display(),
                    reliance.problem
                ),
                ..reliance.clone()
            })
        })
    }

    pub fn is_clean(&self) -> bool {
        self.dirty.is_empty()
    }

    /// Why a rollout must not begin: it would leave these files, or fail at editing them.
    pub fn refusals(&self, choice: SavedChoice) -> Findings {
        const OR_WARN: &str = "or set unproxy_saved_rules: warn to leave the file as it is";
        let mut findings = Findings::default();
        for (file, finding) in self.dirty.iter().filter(|_| choice != SavedChoice::Warn) {
            let remedy = match (&finding.obstacle, choice) {
                (Some(obstacle), _) => format!("Edit it by hand, since {obstacle}, {OR_WARN}"),
                (None, SavedChoice::Purge) => continue,
                (None, _) => format!(
                    "Set unproxy_saved_rules: purge to take those lines out with a backup, {OR_WARN}"
                ),
            };
            let path = file.path.display();
            let problem =
                format!("{path} would bring outdated Service rules back at the next boot");
            findings.refuse(Check::SavedRules, problem, remedy);
        }
        for problem in self
            .unreadable
            .iter()
            .filter(|_| choice == SavedChoice::Purge)
        {
            findings.refuse(Check::SavedRules, problem, format!("Repair it, {OR_WARN}"));
        }
        findings
    }

    pub fn warn(&self, report: &mut Report) {
        self.unreadable
            .iter()
            .for_each(|problem| report.warn(problem));
        for (file, finding) in &self.dirty {
            let remedy = match &finding.obstacle {
                Some(obstacle) => format!("Edit it by hand, since {obstacle}"),
                None => "netfilter_purge with `saved_rules: purge` takes it out".into(),
            };
            report.warn(format!(
                "{} would bring kube-proxy's state back at boot. {remedy}",
                file.path.display()
            ));
        }
    }

    /// Edits every file or, if one cannot be edited safely, none.
    pub fn purge(
        &self,
        check_mode: bool,
        backups: &mut Vec<String>,
        report: &mut Report,
    ) -> Result<()> {
        let obstacles = self.dirty.iter().filter_map(|(file, finding)| {
            Some(format!(
                "edit {} by hand, since {}",
                file.path.display(),
                finding.obstacle.as_ref()?
            ))
        });
        let problems: Vec<_> = self.unreadable.iter().cloned().chain(obstacles).collect();
        if !problems.is_empty() {
            bail!("cannot purge the saved rules: {}", problems.join("; "));
        }
        self.reliances().for_each(|it| report.warn(it.to_string()));
        for (file, finding) in &self.dirty {
            if !check_mode {
                let backup = file
                    .rewrite(finding)
                    .with_context(|| format!("cannot edit {}", file.path.display()))?;
                backups.push(backup.display().to_string());
            }
            report.count_removed(kind::SAVED_LINES, finding.lines.len());
            let line = format!("kube-proxy's lines ({} of them)", finding.lines.len());
            section(
                &mut report.diff,
                &file.path.display().to_string(),
                vec![line],
            );
        }
        Ok(())
    }

    fn load(&mut self, format: Format, pattern: &Path, files: &mut Vec<RuleFile>) {
        if let Err(error) = self.try_load(format, pattern, files) {
            self.unreadable.push(format!(
                "cannot check {} for kube-proxy's rules: {error:#}",
                pattern.display()
            ));
        }
    }

    fn try_load(
        &mut self,
        format: Format,
        pattern: &Path,
        files: &mut Vec<RuleFile>,
    ) -> Result<()> {
        for path in files::matching(pattern)? {
            let real = fs::canonicalize(&path)?;
            if files
                .iter()
                .any(|file| fs::canonicalize(&file.path).is_ok_and(|it| it == real))
            {
                continue;
            }
            ensure!(
                files.len() < MOST_FILES,
                "there are more than {MOST_FILES} rule files"
            );
            let bytes = files::read(&path, files::LARGEST_RULE_FILE)?.unwrap_or_default();
            let text = if format == Format::Nft {
                String::from_utf8_lossy(&bytes)
            } else {
                "".into()
            };
            let included: Vec<_> = saved::includes(&text)
                .into_iter()
                .map(PathBuf::from)
                .collect();
            let folder = path.with_file_name("");
            files.push(RuleFile {
                by_wildcard: path != pattern,
                path,
                format,
                bytes,
            });
            for name in included {
                // nft looks for a relative name in /etc, and newer ones beside the file too.
                let places = [Path::new("/etc").join(&name), folder.join(&name)];
                let is_pattern = name.to_string_lossy().contains(['*', '?', '[']);
                if !is_pattern && !places.iter().any(|place| place.is_file()) {
                    self.lost_include = Some(format!(
                        "the included file {} cannot be found",
                        name.display()
                    ));
                }
                places
                    .iter()
                    .for_each(|place| self.load(format, place, files));
            }
        }
        Ok(())
    }
}

impl RuleFile {
    /// Returns the backup's path.
    fn rewrite(&self, finding: &Finding) -> Result<PathBuf> {
        let path = fs::canonicalize(&self.path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let dot = if self.by_wildcard { "." } else { "" };
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
        let mut names = (now..)
            .map(|time| path.with_file_name(format!("{dot}{name}.{BACKUP_MARK}.{time}.bak")));
        let backup = names
            .find(|backup| backup.symlink_metadata().is_err())
            .unwrap_or_default();
        files::write_atomically(&backup, &self.bytes, Some(&path))?;

        let lines = self
            .bytes
            .split_inclusive(|byte| *byte == b'\n')
            .enumerate();
        let staying: Vec<_> = lines
            .filter(|(number, _)| !finding.lines.contains(number))
            .map(|it| it.1)
            .collect();
        let current = files::read(&path, files::LARGEST_RULE_FILE)?;
        ensure!(
            current.as_ref() == Some(&self.bytes),
            "another program changed it meanwhile"
        );
        files::write_atomically(&path, &staying.concat(), Some(&path))?;
        Ok(backup)
    }
}
