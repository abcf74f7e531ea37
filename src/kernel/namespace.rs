//! The other network namespaces that processes are in, and working inside one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use nix::libc;
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::SockProtocol;

use super::address;
use super::netlink::{ACK, Attributes, DUMP, Requests, Socket};

const OWN: &str = "/proc/thread-self/ns/net";

/// Keeps the namespace from ending, so hold it briefly.
pub struct Namespace {
    file: File,
    pub inode: u64,
}

/// The processes of each other namespace that may be looked at, by its inode. Of both, the
/// longest-running come first.
pub fn others() -> Result<Vec<(u64, Vec<u32>)>> {
    let own = fs::metadata(OWN).context("cannot read this network namespace")?;
    let mut found = BTreeMap::<_, Vec<_>>::new();
    let entries = fs::read_dir("/proc").context("cannot list /proc")?;
    for pid in entries.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok()) {
        if let Ok(namespace) = fs::metadata(path(pid))
            && namespace.ino() != own.ino()
            && let Some(started) = start_time(pid)
        {
            let processes = found.entry(namespace.ino()).or_default();
            processes.push((started, pid));
        }
    }
    found.values_mut().for_each(|processes| processes.sort());
    let mut found: Vec<_> = found.into_iter().collect();
    found.sort_by_key(|(_, processes)| processes[0]);
    let pids = |processes: Vec<(u64, u32)>| processes.into_iter().map(|it| it.1).collect();
    Ok(found.into_iter().map(|it| (it.0, pids(it.1))).collect())
}

fn path(pid: u32) -> String {
    format!("/proc/{pid}/ns/net")
}

fn start_time(pid: u32) -> Option<u64> {
    const FIELDS_AFTER_THE_NAME: usize = 19;
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.nth(FIELDS_AFTER_THE_NAME)?.parse().ok()
}

impl Namespace {
    /// `None` if the process has ended.
    pub fn of(pid: u32) -> Option<Self> {
        let file = File::open(path(pid)).ok()?;
        let inode = file.metadata().ok()?.ino();
        Some(Self { file, inode })
    }

    /// Sockets that `work` opens stay in the namespace. It finds its files under
    /// `/proc/thread-self/net`, not `/proc/net`.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        std::thread::scope(|scope| {
            let inside = scope.spawn(|| {
                setns(&self.file, CloneFlags::CLONE_NEWNET)
                    .context("cannot enter its network namespace")?;
                work()
            });
            inside.join().expect("a panic ends the process")
        })
    }

    /// Those that others can reach it at.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        let all = self.enter(address::list)?.into_iter();
        let is_routable = |address: &IpAddr| match address {
            IpAddr::V4(address) => !address.is_loopback() && !address.is_link_local(),
            IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
        };
        Ok(all.map(|it| it.net.addr()).filter(is_routable).collect())
    }

    /// Whether one of its devices has its other end, or its parent, in the caller's namespace.
    pub fn is_attached_here(&self) -> Result<bool> {
        let here = File::open(OWN)?;
        self.enter(|| {
            let mut socket = Socket::open(SockProtocol::NetlinkRoute)?;
            // First, since listing the devices is what gives their peers' namespaces a number.
            let peers = peer_numbers(&mut socket)?;
            Ok(number_of(&mut socket, &here)?.is_some_and(|it| peers.contains(&it)))
        })
    }
}

fn peer_numbers(socket: &mut Socket) -> Result<Vec<[u8; 4]>> {
    const HEADER: usize = 16;
    let mut numbers = Vec::new();
    let request = Requests::one(libc::RTM_GETLINK, DUMP, &[0; HEADER], |_| {});
    socket.query(&request, |payload| {
        let link = payload.get(HEADER..).unwrap_or_default();
        numbers.extend(Attributes::parse(link)?.array(libc::IFLA_LINK_NETNSID));
        Ok(())
    })?;
    Ok(numbers)
}

fn number_of(socket: &mut Socket, namespace: &File) -> Result<Option<[u8; 4]>> {
    const NUMBER: u16 = 1;
    const DESCRIPTOR: u16 = 3;
    let request = Requests::one(libc::RTM_GETNSID, ACK, &[0; 4], |request| {
        request.bytes(DESCRIPTOR, &namespace.as_raw_fd().to_ne_bytes());
    });
    let mut number = None;
    socket.query(&request, |payload| {
        number = Attributes::of_message(payload)?.array(NUMBER);
        Ok(())
    })?;
    Ok(number)
}
