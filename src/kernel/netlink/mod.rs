//! A blocking netlink socket that streams dumps and notices when one was interrupted.

mod message;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Result, bail, ensure};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, getsockopt, recv, send, setsockopt,
    socket, sockopt,
};

use super::{Busy, error_code, family_number, modules};
use crate::model::Family;
pub use message::{Attributes, Body, Requests, Writer, find, items, next_reply};
pub use netlink_packet_core::{NLM_F_ACK as ACK, NLM_F_DUMP as DUMP};

/// The kernel fills a datagram up to 32 KiB once it has been offered that much.
const RECEIVE_BYTES: usize = 64 << 10;
/// So few that an error for each still fits in the default receive buffer.
const WINDOW: usize = 64;

/// After an error other than a refused request, replies may be left over: open a new one.
pub struct Socket {
    fd: OwnedFd,
    buffer: Vec<u8>,
}

/// Told of each request's outcome: its position, and zero or the kernel's error code.
pub type Outcomes<'a> = &'a mut dyn FnMut(usize, i32);

impl Socket {
    pub fn open(protocol: SockProtocol) -> Result<Self> {
        let fd = socket(
            AddressFamily::Netlink,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            protocol,
        )?;
        // Only keeps errors short; kernels before 4.3 lack it.
        let _ = super::sockopt::set(
            &fd,
            libc::SOL_NETLINK,
            libc::NETLINK_CAP_ACK,
            &1i32.to_ne_bytes(),
        );
        Ok(Self {
            fd,
            buffer: vec![0; RECEIVE_BYTES],
        })
    }

    pub fn netfilter() -> Result<Self> {
        Self::open(SockProtocol::NetlinkNetFilter)
    }

    /// Runs a subsystem's first request. `None` where the kernel lacks the subsystem, or it is a
    /// module that is not loaded: that holds no state, and asking would load it.
    pub fn ask_subsystem<T>(
        module: &str,
        ask: impl FnOnce(Self) -> Result<T>,
    ) -> Result<Option<T>> {
        if modules::is_unloaded(module) {
            Ok(None)
        } else {
            Self::ask_loading(ask)
        }
    }

    /// As `ask_subsystem`, but lets the kernel load the module.
    pub fn ask_loading<T>(ask: impl FnOnce(Self) -> Result<T>) -> Result<Option<T>> {
        const ABSENT: [i32; 3] = [libc::EPROTONOSUPPORT, libc::EINVAL, libc::EOPNOTSUPP];
        match Self::netfilter().and_then(ask) {
            Err(error) if error_code(&error).is_some_and(|code| ABSENT.contains(&code)) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Sends one request that is a dump or asks for an acknowledgement, and visits each answer.
    pub fn query(
        &mut self,
        request: &Requests,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.send(request)?;
        loop {
            let mut datagram = self.receive(MsgFlags::empty())?;
            while !datagram.is_empty() {
                let reply = next_reply(&mut datagram)?;
                if reply.interrupted {
                    bail!(Busy("another program kept changing it".into()));
                }
                match reply.body {
                    Body::Data(payload) => visit(payload)?,
                    Body::Status(0) => return Ok(()),
                    Body::Status(code) => return Err(io::Error::from_raw_os_error(code).into()),
                }
            }
        }
    }

    /// Sends requests at once. The kernel handles them inside the call, so all outcomes are
    /// waiting afterwards. Returns false if there were too many and some were dropped.
    pub fn submit(&mut self, requests: &Requests, outcomes: Outcomes) -> Result<bool> {
        self.send(requests)?;
        let mut complete = true;
        loop {
            let mut datagram = match self.receive(MsgFlags::MSG_DONTWAIT) {
                Ok(datagram) => datagram,
                Err(error) => match error_code(&error) {
                    Some(libc::EAGAIN) => return Ok(complete),
                    Some(libc::ENOBUFS) => {
                        complete = false;
                        continue;
                    }
                    _ => return Err(error),
                },
            };
            while !datagram.is_empty() {
                let reply = next_reply(&mut datagram)?;
                if let Body::Status(code) = reply.body {
                    outcomes(reply.sequence as usize, code);
                }
            }
        }
    }

    /// Sends a delete for each item, and calls `deleted` for each that this removed.
    /// The code `gone` says that someone else was first, which is no error.
    pub fn delete_each<T>(
        &mut self,
        items: &[T],
        encode: impl Fn(&mut Requests, &T),
        gone: i32,
        deleted: &mut dyn FnMut(&T),
    ) -> Result<()> {
        for window in items.chunks(WINDOW) {
            let mut requests = Requests::default();
            window.iter().for_each(|item| encode(&mut requests, item));
            let mut codes = [0; WINDOW];
            let complete = self.submit(&requests, &mut |position, code| codes[position] = code)?;
            window
                .iter()
                .zip(codes)
                .filter(|(_, code)| *code == 0)
                .for_each(|(it, _)| deleted(it));
            if let Some(code) = codes.into_iter().find(|code| ![0, gone].contains(code)) {
                return Err(io::Error::from_raw_os_error(code).into());
            }
            ensure!(complete, "the kernel dropped some of its answers");
        }
        Ok(())
    }

    /// Has the kernel leave out of a dump what the request's header rules out. Before Linux 4.20 it
    /// sends everything.
    pub fn filter_dumps(&self) {
        let (level, option) = (libc::SOL_NETLINK, libc::NETLINK_GET_STRICT_CHK);
        let _ = super::sockopt::set(&self.fd, level, option, &1i32.to_ne_bytes());
    }

    /// Makes room to send `wanted` bytes at once, and returns how many fit. Only root in the
    /// initial user namespace may pass the system's limit.
    pub fn make_room(&self, wanted: usize) -> Result<usize> {
        const KERNEL_RESERVE: usize = 32;
        let wanted = wanted.clamp(1 << 16, 1 << 29);
        setsockopt(&self.fd, sockopt::SndBufForce, &wanted)
            .or_else(|_| setsockopt(&self.fd, sockopt::SndBuf, &wanted))?;
        Ok(getsockopt(&self.fd, sockopt::SndBuf)? - KERNEL_RESERVE)
    }

    fn send(&self, requests: &Requests) -> Result<()> {
        send(self.fd.as_raw_fd(), requests.bytes(), MsgFlags::empty())?;
        Ok(())
    }

    fn receive(&mut self, flags: MsgFlags) -> Result<&[u8]> {
        let length = loop {
            match recv(
                self.fd.as_raw_fd(),
                &mut self.buffer,
                flags | MsgFlags::MSG_TRUNC,
            ) {
                Err(Errno::EINTR) => {}
                received => break received?,
            }
        };
        ensure!(
            length <= self.buffer.len(),
            "a netlink reply of {length} bytes was cut short"
        );
        Ok(&self.buffer[..length])
    }
}

/// The header of a netfilter request. `None` asks about every family.
pub fn netfilter_header(family: Option<Family>) -> [u8; 4] {
    [family.map_or(0, family_number), 0, 0, 0]
}
