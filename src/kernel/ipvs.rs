//! IPVS virtual services, through generic netlink. There is no flush here.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use nix::libc;
use nix::sys::socket::SockProtocol;

use super::netlink::{ACK, Attributes, DUMP, Requests, Socket, Writer};
use super::{family_from, family_number, ip_at, unless_missing};
use crate::model::{Family, Portal, SCTP, TCP, UDP, VirtualService};

const PROC_FILE: &str = "/proc/thread-self/net/ip_vs";
const DELETE_SERVICE: [u8; 4] = [3, 1, 0, 0];
const GET_SERVICE: [u8; 4] = [4, 1, 0, 0];
const GET_SERVER: [u8; 4] = [8, 1, 0, 0];
const SERVICE: u16 = 1;
const FAMILY: u16 = 1;
const PROTOCOL: u16 = 2;
const ADDRESS: u16 = 3;
const PORT: u16 = 4;
const MARK: u16 = 5;
const SERVER: u16 = 2;
const SERVER_ADDRESS: u16 = 1;
const SERVER_PORT: u16 = 2;
const SERVER_WEIGHT: u16 = 4;
const SERVER_ACTIVE: u16 = 7;

/// Answers without loading the module, which asking for its netlink family would do.
pub fn is_loaded() -> bool {
    Path::new(PROC_FILE).exists()
}

/// Netlink answers only root of the initial user namespace. Anyone may see that the table is empty.
fn has_services() -> Result<bool> {
    const HEADER_LINES: usize = 3;
    let Some(table) = unless_missing(File::open(PROC_FILE))? else {
        return Ok(false);
    };
    Ok(BufReader::new(table)
        .lines()
        .nth(HEADER_LINES)
        .transpose()?
        .is_some())
}

/// A dump that races with a change may skip services without saying so: list again after deleting.
pub fn list() -> Result<Vec<VirtualService>> {
    let mut services = Vec::new();
    if has_services()? {
        let (mut socket, kind) = open()?;
        socket.query(
            &Requests::one(kind, DUMP, &GET_SERVICE, |_| {}),
            |payload| {
                services.push(decode(payload)?);
                Ok(())
            },
        )?;
    }
    Ok(services)
}

pub struct RealServer {
    pub address: SocketAddr,
    pub takes_new_connections: bool,
    /// How many of its connections are established or in their handshake.
    pub active: usize,
}

/// None if the service has gone.
///
/// `/proc/net/ip_vs` has them too, but leaves services out while another namespace has some.
pub fn real_servers(service: Portal) -> Result<Vec<RealServer>> {
    let (mut socket, kind) = open()?;
    ask_for_servers(&mut socket, kind, service)
}

/// For each of these services that has any, how many connections are established or in their
/// handshake.
pub fn active(services: impl IntoIterator<Item = Portal>) -> Result<BTreeMap<Portal, usize>> {
    let (mut services, mut counts) = (services.into_iter().peekable(), BTreeMap::new());
    if services.peek().is_some() {
        let (mut socket, kind) = open()?;
        for service in services {
            let servers = ask_for_servers(&mut socket, kind, service)?;
            let count: usize = servers.iter().map(|it| it.active).sum();
            counts.extend((count > 0).then_some((service, count)));
        }
    }
    Ok(counts)
}

fn ask_for_servers(socket: &mut Socket, kind: u16, service: Portal) -> Result<Vec<RealServer>> {
    let mut servers = Vec::new();
    let request = Requests::one(kind, DUMP, &GET_SERVER, |it| name_service(it, &service));
    socket.query(&request, |payload| {
        servers.push(decode_server(payload, Family::of(service.address))?);
        Ok(())
    })?;
    Ok(servers)
}

pub fn decode_server(payload: &[u8], family: Family) -> Result<RealServer> {
    let server = Attributes::of_message(payload)?.nested(SERVER)?;
    let number = |kind| server.array(kind).map(u32::from_ne_bytes);
    let decoded = || {
        let address = ip_at(family, server.get(SERVER_ADDRESS)?)?;
        Some(RealServer {
            address: SocketAddr::new(address, server.u16(SERVER_PORT)?),
            takes_new_connections: number(SERVER_WEIGHT)? > 0,
            active: number(SERVER_ACTIVE)? as usize,
        })
    };
    decoded().context("the kernel described a real server only in part")
}

pub struct Connection {
    pub client: SocketAddr,
    pub service: Portal,
    pub is_established: bool,
}

/// Reading them all takes the kernel quadratic time.
pub fn connections() -> Result<impl Iterator<Item = Result<Connection>>> {
    const FAILED: &str = "cannot read IPVS's connections";
    let table = unless_missing(File::open("/proc/thread-self/net/ip_vs_conn")).context(FAILED)?;
    let lines = table.into_iter().flat_map(|it| BufReader::new(it).lines());
    Ok(lines.filter_map(|line| {
        line.map(|it| listed_connection(&it))
            .context(FAILED)
            .transpose()
    }))
}

fn listed_connection(line: &str) -> Option<Connection> {
    let words: Vec<_> = line.split_whitespace().collect();
    let &[protocol, from, from_port, to, to_port, _, _, state] = words.first_chunk()?;
    let client = listed_portal(protocol, from, from_port)?;
    Some(Connection {
        client: SocketAddr::new(client.address, client.port),
        service: listed_portal(protocol, to, to_port)?,
        is_established: state == "ESTABLISHED",
    })
}

/// Ports and IPv4 addresses are listed as hexadecimal numbers.
fn listed_portal(protocol: &str, address: &str, port: &str) -> Option<Portal> {
    Some(Portal {
        protocol: match protocol {
            "TCP" => TCP,
            "UDP" => UDP,
            "SCTP" => SCTP,
            _ => return None,
        },
        address: match u32::from_str_radix(address, 16) {
            Ok(bits) => IpAddr::V4(bits.into()),
            Err(_) => address.parse().ok()?,
        },
        port: u16::from_str_radix(port, 16).ok()?,
    })
}

/// Their real servers go with them.
pub fn delete(services: &[Portal], deleted: &mut dyn FnMut(&Portal)) -> Result<()> {
    let (mut socket, kind) = open()?;
    let encode = |requests: &mut Requests, portal: &Portal| {
        requests.push(kind, 0, &DELETE_SERVICE, |it| name_service(it, portal));
    };
    socket.delete_each(services, encode, libc::ESRCH, deleted)
}

fn name_service(request: &mut Writer, portal: &Portal) {
    let address = match portal.address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    };
    let family = u16::from(family_number(Family::of(portal.address)));
    request.nested(SERVICE, |service| {
        service.bytes(FAMILY, &family.to_ne_bytes());
        service.bytes(PROTOCOL, &u16::from(portal.protocol).to_ne_bytes());
        service.bytes(ADDRESS, &address);
        service.bytes(PORT, &portal.port.to_be_bytes());
    });
}

pub fn decode(payload: &[u8]) -> Result<VirtualService> {
    let service = Attributes::of_message(payload)?.nested(SERVICE)?;
    if let Some(mark) = service.array(MARK) {
        return Ok(VirtualService::Mark(u32::from_ne_bytes(mark)));
    }
    let small = |kind| u8::try_from(u16::from_ne_bytes(service.array(kind)?)).ok();
    let portal = || {
        let address = ip_at(family_from(small(FAMILY)?)?, service.get(ADDRESS)?)?;
        Some(Portal {
            address,
            protocol: small(PROTOCOL)?,
            port: service.u16(PORT)?,
        })
    };
    portal()
        .map(VirtualService::Portal)
        .context("a virtual service without an address")
}

/// A socket, and the message type that this kernel gave IPVS.
fn open() -> Result<(Socket, u16)> {
    const CONTROLLER: u16 = 16;
    const GET_FAMILY: [u8; 4] = [3, 1, 0, 0];
    const FAMILY_ID: u16 = 1;
    const FAMILY_NAME: u16 = 2;
    let mut socket = Socket::open(SockProtocol::NetlinkGeneric)?;
    let mut kind = None;
    let request = Requests::one(CONTROLLER, ACK, &GET_FAMILY, |writer| {
        writer.string(FAMILY_NAME, "IPVS")
    });
    socket.query(&request, |payload| {
        kind = Attributes::of_message(payload)?
            .array(FAMILY_ID)
            .map(u16::from_ne_bytes);
        Ok(())
    })?;
    Ok((
        socket,
        kind.context("the kernel did not tell IPVS's netlink family")?,
    ))
}
