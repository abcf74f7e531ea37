//! Network devices, through the rtnetlink crate. Nothing async leaves this file.

use std::net::IpAddr;

use anyhow::{Result, bail};
use futures_util::TryStreamExt;
use ipnet::IpNet;
use nix::libc;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkInfo};
use rtnetlink::{Error, Handle, LinkDummy, LinkUnspec};
use tokio::runtime::{Builder, Runtime};

use crate::model::{Address, Link};

pub struct Links {
    runtime: Runtime,
    handle: Handle,
}

impl Links {
    pub fn open() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_io().build()?;
        let (connection, handle, _) = runtime.block_on(async { rtnetlink::new_connection() })?;
        runtime.spawn(connection);
        Ok(Self { runtime, handle })
    }

    pub fn find(&self, name: &str) -> Result<Option<Link>> {
        let mut replies = self
            .handle
            .link()
            .get()
            .match_name(name.to_owned())
            .execute();
        let found = self.run(replies.try_next(), libc::ENODEV)?.flatten();
        Ok(found.map(|link| {
            let is_dummy = link.attributes.iter().any(|attribute| {
                matches!(attribute, LinkAttribute::LinkInfo(info)
                    if info.contains(&LinkInfo::Kind(InfoKind::Dummy)))
            });
            Link {
                index: link.header.index,
                is_dummy,
            }
        }))
    }

    /// It stays down. One that exists is left as it is.
    pub fn add_dummy(&self, name: &str) -> Result<()> {
        let request = self.handle.link().add(LinkDummy::new(name).down().build());
        self.run(request.execute(), libc::EEXIST).map(drop)
    }

    pub fn set_up(&self, link: Link) -> Result<()> {
        let change = LinkUnspec::new_with_index(link.index).up().build();
        self.run(self.handle.link().set(change).execute(), libc::ENODEV)
            .map(drop)
    }

    /// As an address of one host. One that the device has is left as it is.
    pub fn add_address(&self, link: Link, address: IpAddr) -> Result<()> {
        let prefix = IpNet::from(address).prefix_len();
        let request = self.handle.address().add(link.index, address, prefix);
        self.run(request.execute(), libc::EEXIST).map(drop)
    }

    /// With its addresses. False if it was gone already.
    pub fn delete(&self, link: Link) -> Result<bool> {
        Ok(self
            .run(self.handle.link().del(link.index).execute(), libc::ENODEV)?
            .is_some())
    }

    /// False if it was gone already.
    pub fn delete_address(&self, address: Address) -> Result<bool> {
        let ip = address.net.addr();
        let mut message = AddressMessage::default();
        message.header.family = if ip.is_ipv4() {
            AddressFamily::Inet
        } else {
            AddressFamily::Inet6
        };
        message.header.index = address.link;
        message.header.prefix_len = address.net.prefix_len();
        message.attributes.push(AddressAttribute::Local(ip));
        let request = self.handle.address().del(message).execute();
        Ok(self.run(request, libc::EADDRNOTAVAIL)?.is_some())
    }

    /// `None` where the kernel answers with the code `missing`.
    fn run<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
        missing: i32,
    ) -> Result<Option<T>> {
        match self.runtime.block_on(request) {
            Err(Error::NetlinkError(error)) if error.raw_code() == -missing => Ok(None),
            Err(Error::NetlinkError(error)) => Err(error.to_io().into()),
            // Printing it would link in the code that prints every kind of message.
            Err(_) => bail!("rtnetlink gave an answer that does not fit the request"),
            Ok(answer) => Ok(Some(answer)),
        }
    }
}
