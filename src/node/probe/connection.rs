//! One attempt at one target: a TCP handshake, or a DNS query.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Socket, Type};

use super::rounds::Errors;
use crate::kernel::own_table::Packet;
use crate::kernel::tracked::Tracked;
use crate::rollout::probe::{Protocol, Target};

/// Tells a probe from a real client on whichever node it arrives. Systems start from 64, 128 or 255,
/// and no path is long enough to bring the last down to this.
pub const HOP_LIMIT: u8 = 191;
/// So many start together, and then the servers get a moment.
const BURST: usize = 128;
const BETWEEN_BURSTS: Duration = Duration::from_millis(20);
const MOST_PORTS_TRIED: usize = 32;

pub struct Connection {
    destination: SocketAddr,
    protocol: Protocol,
    /// Its source port is this socket's alone until it is dropped.
    socket: io::Result<Socket>,
}

impl Connection {
    pub fn open(target: &Target, tracked: &mut Option<Tracked>) -> Self {
        Self {
            destination: target.address,
            protocol: target.protocol,
            socket: fresh_socket(target, tracked),
        }
    }

    /// What it will send. Of a TCP connection, the source address is still unspecified.
    pub fn packet(&self) -> Option<Packet> {
        let socket = self.socket.as_ref().ok()?;
        packet_of(socket, self.protocol, self.destination).ok()
    }

    /// Ends it with a reset, which needs no more packets, and keeps its port.
    pub fn abort(&self) {
        let nowhere = libc::sockaddr {
            sa_family: libc::AF_UNSPEC as libc::sa_family_t,
            sa_data: [0; 14],
        };
        if let Ok(socket) = &self.socket {
            // SAFETY: the call reads one `sockaddr`, and is given one with its size.
            unsafe { libc::connect(socket.as_raw_fd(), &nowhere, size_of_val(&nowhere) as u32) };
        }
    }

    /// Sends its first packet, and gives the inode of its socket.
    pub fn begin(&self) -> Option<u64> {
        let path = format!("/proc/self/fd/{}", self.start().ok()?.as_raw_fd());
        Some(std::fs::metadata(path).ok()?.ino())
    }

    fn start(&self) -> Result<&Socket, String> {
        let socket = self.socket.as_ref().map_err(io::Error::to_string)?;
        let sent = match self.protocol {
            Protocol::Tcp => socket.connect(&self.destination.into()),
            Protocol::Dns => socket.send(&query(self.destination.ip())).map(drop),
        };
        match sent {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error.to_string()),
            _ => Ok(socket),
        }
    }

    fn awaited(&self) -> PollFlags {
        match self.protocol {
            Protocol::Tcp => PollFlags::POLLOUT,
            Protocol::Dns => PollFlags::POLLIN,
        }
    }

    fn finish(&self, mut socket: &Socket) -> Option<String> {
        let error = match self.protocol {
            // These two come only after the handshake, from a server that hung up on us.
            Protocol::Tcp => socket.take_error().unwrap_or_else(Some).filter(|error| {
                !matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE))
            }),
            Protocol::Dns => socket.read(&mut [0]).err(),
        };
        error.map(|error| error.to_string())
    }
}

/// Each has at least `timeout`. The sockets stay open.
pub fn try_all(connections: &[Connection], timeout: Duration) -> Result<Errors> {
    let mut errors = vec![Some("connection timed out".to_owned()); connections.len()];
    let mut waiting = Vec::new();
    for (position, connection) in connections.iter().enumerate() {
        if position > 0 && position % BURST == 0 {
            std::thread::sleep(BETWEEN_BURSTS);
        }
        match connection.start() {
            Ok(socket) => waiting.push((position, socket)),
            Err(error) => errors[position] = Some(error),
        }
    }
    let deadline = Instant::now() + timeout;
    while !waiting.is_empty() {
        let mut events: Vec<_> = waiting
            .iter()
            .map(|&(position, socket)| PollFd::new(socket.as_fd(), connections[position].awaited()))
            .collect();
        let left = deadline.saturating_duration_since(Instant::now());
        match poll(&mut events, PollTimeout::try_from(left)?) {
            Ok(0) => break,
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut has_news = events.iter().map(|it| it.any().unwrap_or(true));
        for (position, socket) in waiting.extract_if(.., |_| has_news.next() == Some(true)) {
            errors[position] = connections[position].finish(socket);
        }
    }
    Ok(errors)
}

/// One whose datagrams no old conntrack entry would carry past the rules. A new TCP connection
/// replaces such an entry.
fn fresh_socket(target: &Target, tracked: &mut Option<Tracked>) -> io::Result<Socket> {
    for _ in 0..MOST_PORTS_TRIED {
        // The kernel picks a free port. It takes that back when a connection ends, unless it was
        // asked for by number.
        let picked = local_address(&bind(target, 0)?)?.port();
        let socket = match bind(target, picked) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => continue,
            bound => bound?,
        };
        if target.protocol == Protocol::Dns {
            socket.connect(&target.address.into())?;
            let packet = packet_of(&socket, target.protocol, target.address)?;
            if tracked.as_mut().is_some_and(|it| it.has(&packet)) {
                continue;
            }
        }
        return Ok(socket);
    }
    Err(io::Error::other("found no unused source port"))
}

fn bind(target: &Target, port: u16) -> io::Result<Socket> {
    let kind = match target.protocol {
        Protocol::Tcp => Type::STREAM,
        Protocol::Dns => Type::DGRAM,
    };
    let any = match target.address {
        SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
        SocketAddr::V6(_) => IpAddr::from(Ipv6Addr::UNSPECIFIED),
    };
    let domain = Domain::for_address(target.address);
    let socket = Socket::new(domain, kind.nonblocking(), None)?;
    match target.address {
        SocketAddr::V4(_) => socket.set_ttl_v4(HOP_LIMIT.into())?,
        SocketAddr::V6(_) => socket.set_unicast_hops_v6(HOP_LIMIT.into())?,
    }
    socket.bind(&SocketAddr::new(any, port).into())?;
    Ok(socket)
}

fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    let address = socket.local_addr()?.as_socket();
    address.ok_or(io::ErrorKind::InvalidData.into())
}

fn packet_of(socket: &Socket, protocol: Protocol, destination: SocketAddr) -> io::Result<Packet> {
    Ok(Packet {
        protocol: protocol.number(),
        source: local_address(socket)?,
        destination,
    })
}

/// Asks for the server's own name, which a cluster's DNS knows whatever its domain, and without
/// asking upstream.
fn query(server: IpAddr) -> Vec<u8> {
    const ONE_QUESTION: [u8; 12] = [0x75, 0x70, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    const ROOT_PTR_IN: [u8; 5] = [0, 0, 12, 0, 1];
    let name = match server {
        IpAddr::V4(address) => {
            let reversed = Ipv4Addr::from_bits(address.to_bits().swap_bytes());
            format!("{reversed}.in-addr.arpa")
        }
        IpAddr::V6(address) => {
            let digits = format!("{:032x}", address.to_bits());
            let reversed: String = digits.chars().rev().flat_map(|it| [it, '.']).collect();
            format!("{reversed}ip6.arpa")
        }
    };
    let mut message = ONE_QUESTION.to_vec();
    for label in name.split('.') {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    message.extend(ROOT_PTR_IN);
    message
}
