//! The processes of this network namespace.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::libc;

use super::sockets::Listener;

/// A process may end at any moment. From then on its details read as empty.
pub struct Process {
    pub pid: u32,
    pub name: String,
}

/// The processes of this network namespace whose name is `wanted`.
pub fn find(wanted: impl Fn(&str) -> bool) -> Result<Vec<Process>> {
    let here = fs::metadata("/proc/thread-self/ns/net")
        .context("cannot read /proc/thread-self/ns/net")?
        .ino();
    let mut found = Vec::new();
    for process in all()?.filter(|process| wanted(&process.name)) {
        if process.namespace()? == Some(here) {
            found.push(process);
        }
    }
    Ok(found)
}

/// The process that holds a listening socket, if it can be seen from here.
pub fn holder(listener: &Listener) -> Option<Process> {
    all().ok()?.find(|process| process.holds(listener))
}

/// Of every namespace.
pub fn all() -> Result<impl Iterator<Item = Process>> {
    let entries = fs::read_dir("/proc")
        .context("cannot list /proc")?
        .flatten();
    Ok(entries.filter_map(|entry| {
        let mut process = Process {
            pid: entry.file_name().to_str()?.parse().ok()?,
            name: String::new(),
        };
        process.name = process.read("comm").trim_end().to_owned();
        Some(process)
    }))
}

impl Process {
    pub fn arguments(&self) -> Vec<String> {
        self.read("cmdline")
            .split_terminator('\0')
            .skip(1)
            .map(str::to_owned)
            .collect()
    }

    pub fn cgroups(&self) -> String {
        self.read("cgroup")
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        let environment = self.read("environ");
        let mut pairs = environment
            .split('\0')
            .filter_map(|pair| pair.split_once('='));
        pairs
            .find(|(key, _)| *key == name)
            .map(|(_, value)| value.to_owned())
    }

    pub fn holds(&self, listener: &Listener) -> bool {
        self.sockets().any(|inode| inode == listener.inode)
    }

    /// Their inodes.
    pub fn sockets(&self) -> impl Iterator<Item = u64> + use<> {
        let descriptors = fs::read_dir(self.path("fd"))
            .into_iter()
            .flatten()
            .flatten();
        descriptors
            .filter_map(|fd| fs::read_link(fd.path()).ok())
            .filter_map(|file| {
                let inode = file.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
                inode.parse().ok()
            })
    }

    /// Where a path of its own, inside its container, is found from here.
    pub fn file(&self, path: &Path) -> PathBuf {
        match path.strip_prefix("/") {
            Ok(inside) => self.path("root").join(inside),
            Err(_) => self.path("cwd").join(path),
        }
    }

    /// Where its PATH finds `program`, as it sees it.
    pub fn find_program(&self, program: &str) -> Option<PathBuf> {
        let search = self.variable("PATH")?;
        let mut candidates = search.split(':').map(|it| Path::new(it).join(program));
        candidates.find(|path| {
            let target = self.resolve(path.clone());
            let facts = target.and_then(|it| self.file(&it).metadata().ok());
            facts.is_some_and(|it| it.is_file() && it.mode() & 0o111 != 0)
        })
    }

    /// The file that it would run for `program`, after following links.
    pub fn which(&self, program: &str) -> Option<PathBuf> {
        self.resolve(self.find_program(program)?)
    }

    /// The last value of `--name VALUE` or `--name=VALUE`, with one dash or two.
    pub fn flag(&self, name: &str) -> Option<String> {
        let mut arguments = self.arguments().into_iter();
        let mut found = None;
        while let Some(argument) = arguments.next() {
            let Some(flag) = argument.strip_prefix('-') else {
                continue;
            };
            let flag = flag.trim_start_matches('-');
            match flag.split_once('=') {
                Some((key, value)) if key == name => found = Some(value.to_owned()),
                None if flag == name => found = arguments.next(),
                _ => {}
            }
        }
        found
    }

    fn resolve(&self, mut path: PathBuf) -> Option<PathBuf> {
        const MOST_LINKS: usize = 16;
        // The kernel would resolve an absolute link against our root, not the container's.
        for _ in 0..MOST_LINKS {
            match fs::read_link(self.file(&path)) {
                Ok(target) => path = path.parent()?.join(target),
                Err(_) => return Some(path),
            }
        }
        None
    }

    fn namespace(&self) -> Result<Option<u64>> {
        match fs::metadata(self.path("ns/net")) {
            Ok(namespace) => Ok(Some(namespace.ino())),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
                Ok(None)
            }
            // Root in a user namespace may not look at the host's processes. A file in /proc/net
            // belongs to one network namespace, and anyone may look at it.
            Err(_) if !self.shares_proc_net() => Ok(None),
            Err(error) => Err(error).context(format!("cannot inspect process {}", self.pid)),
        }
    }

    fn shares_proc_net(&self) -> bool {
        let inode = |path: &Path| fs::metadata(path).map(|file| file.ino()).ok();
        inode(&self.path("net/dev")) == inode(Path::new("/proc/thread-self/net/dev"))
    }

    fn read(&self, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(file)).unwrap_or_default()).into_owned()
    }

    fn path(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.pid).into()
    }
}
