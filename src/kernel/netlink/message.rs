//! Building netlink requests, and taking replies apart without copying them.

use anyhow::{Context, Result, ensure};
use netlink_packet_core::{
    NLA_F_NESTED, NLA_TYPE_MASK, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer,
};
use nix::libc;

use crate::kernel::{bytes_at, c_string};

/// Requests, back to back. Each one's sequence number is its position.
#[derive(Default)]
pub struct Requests {
    bytes: Vec<u8>,
    count: u32,
}

impl Requests {
    pub fn one(kind: u16, flags: u16, header: &[u8], fill: impl FnOnce(&mut Writer)) -> Self {
        let mut requests = Self::default();
        requests.push(kind, flags, header, fill);
        requests
    }

    pub fn push(&mut self, kind: u16, flags: u16, header: &[u8], fill: impl FnOnce(&mut Writer)) {
        let start = self.bytes.len();
        let ([a, b], [c, d]) = (kind.to_ne_bytes(), (flags | NLM_F_REQUEST).to_ne_bytes());
        let [e, f, g, h] = self.count.to_ne_bytes();
        // The length, the type, the flags, the sequence number and the port.
        self.bytes
            .extend_from_slice(&[0, 0, 0, 0, a, b, c, d, e, f, g, h, 0, 0, 0, 0]);
        self.bytes.extend_from_slice(header);
        fill(&mut Writer(&mut self.bytes));
        let length = (self.bytes.len() - start) as u32;
        self.bytes[start..start + 4].copy_from_slice(&length.to_ne_bytes());
        self.count += 1;
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

pub struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    pub fn bytes(&mut self, kind: u16, value: &[u8]) {
        self.attribute(kind, |writer| writer.0.extend_from_slice(value));
    }

    /// Big-endian, as netfilter's numbers are.
    pub fn u32(&mut self, kind: u16, value: u32) {
        self.bytes(kind, &value.to_be_bytes());
    }

    pub fn string(&mut self, kind: u16, value: impl AsRef<[u8]>) {
        self.attribute(kind, |writer| {
            writer.0.extend_from_slice(value.as_ref());
            writer.0.push(0);
        });
    }

    pub fn nested(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) {
        self.attribute(kind | NLA_F_NESTED, fill);
    }

    fn attribute(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        let [a, b] = kind.to_ne_bytes();
        self.0.extend_from_slice(&[0, 0, a, b]);
        fill(self);
        let length = u16::try_from(self.0.len() - start).expect("an attribute fits in 64 KiB");
        self.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(padded(self.0.len()), 0);
    }
}

pub struct Reply<'a> {
    pub sequence: u32,
    /// The dump raced with a change, and may have skipped something.
    pub interrupted: bool,
    pub body: Body<'a>,
}

pub enum Body<'a> {
    Data(&'a [u8]),
    /// An acknowledgement or the end of a dump: zero, or a positive error code.
    Status(i32),
}

/// Takes the first message off a datagram.
pub fn next_reply<'a>(datagram: &mut &'a [u8]) -> Result<Reply<'a>> {
    const HEADER: usize = 16;
    let header = NetlinkBuffer::new(*datagram)?;
    let length = header.length() as usize;
    let payload = &datagram[HEADER..length];
    *datagram = datagram.get(padded(length)..).unwrap_or_default();
    let code = bytes_at(payload, 0).map(|code| i32::from_ne_bytes(code).saturating_abs());
    let body = match i32::from(header.message_type()) {
        libc::NLMSG_ERROR => Body::Status(code.context("a netlink error without a code")?),
        libc::NLMSG_DONE => Body::Status(code.unwrap_or(0)),
        _ => Body::Data(payload),
    };
    let interrupted = header.flags() & NLM_F_DUMP_INTR != 0;
    Ok(Reply {
        sequence: header.sequence_number(),
        interrupted,
        body,
    })
}

fn padded(length: usize) -> usize {
    (length + 3) & !3
}

/// Takes the first attribute's type and value off `bytes`, unless it is cut short. This runs for
/// each endpoint of a node, and the library's iterator is slow in a build for size.
#[inline(always)]
fn next_attribute<'a>(bytes: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let &[a, b, c, d, ..] = *bytes else {
        return None;
    };
    let length = usize::from(u16::from_ne_bytes([a, b]));
    let value = bytes.get(4..length)?;
    *bytes = bytes.get(padded(length)..).unwrap_or(&[]);
    Some((u16::from_ne_bytes([c, d]) & NLA_TYPE_MASK, value))
}

/// The values of a list of attributes, in order.
pub fn items(bytes: Option<&[u8]>) -> Result<impl Iterator<Item = &[u8]>> {
    let Attributes(mut rest) = Attributes::parse(bytes.unwrap_or_default())?;
    Ok(std::iter::from_fn(move || {
        Some(next_attribute(&mut rest)?.1)
    }))
}

/// The last attribute of a type, as far as `bytes` are well formed.
pub fn find(mut bytes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut found = None;
    while let Some((its_kind, value)) = next_attribute(&mut bytes) {
        if its_kind == kind {
            found = Some(value);
        }
    }
    found
}

/// A message's attributes, all well formed. Numbers are big-endian, as netfilter's are.
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut rest = bytes;
        while next_attribute(&mut rest).is_some() {}
        ensure!(rest.is_empty(), "a netlink attribute is cut short");
        Ok(Self(bytes))
    }

    /// Those after the four-byte header of netfilter and generic netlink.
    pub fn of_message(payload: &'a [u8]) -> Result<Self> {
        Self::parse(payload.get(4..).context("a netlink message is cut short")?)
    }

    pub fn get(&self, kind: u16) -> Option<&'a [u8]> {
        find(self.0, kind)
    }

    pub fn require(&self, kind: u16) -> Result<&'a [u8]> {
        self.get(kind)
            .with_context(|| format!("the kernel's reply lacks attribute {kind}"))
    }

    /// Empty where the attribute is missing.
    pub fn nested(&self, kind: u16) -> Result<Self> {
        Self::parse(self.get(kind).unwrap_or_default())
    }

    pub fn string(&self, kind: u16) -> Result<String> {
        self.require(kind).map(c_string)
    }

    pub fn array<const N: usize>(&self, kind: u16) -> Option<[u8; N]> {
        bytes_at(self.get(kind)?, 0)
    }

    pub fn u8(&self, kind: u16) -> Option<u8> {
        self.array(kind).map(u8::from_be_bytes)
    }

    pub fn u16(&self, kind: u16) -> Option<u16> {
        self.array(kind).map(u16::from_be_bytes)
    }

    pub fn u32(&self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }
}

#[cfg(test)]
impl Requests {
    /// The type's header and the attributes of the first request.
    pub fn first(&self) -> (&[u8], Attributes<'_>) {
        let Body::Data(payload) = next_reply(&mut self.bytes()).unwrap().body else {
            panic!()
        };
        (&payload[..4], Attributes::of_message(payload).unwrap())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attribute_that_is_cut_short_is_an_error_and_not_a_missing_one() {
        let request = Requests::one(0, 0, &[0; 4], |writer| {
            writer.string(1, "odd length");
            writer.nested(300, |inner| inner.u32(2, 7));
        });
        let (_, whole) = request.first();
        assert_eq!(whole.string(1).unwrap(), "odd length");
        assert_eq!(whole.nested(300).unwrap().u32(2), Some(7));
        assert_eq!(whole.get(2), None);
        for missing in 1..12 {
            assert!(Attributes::parse(&whole.0[..whole.0.len() - missing]).is_err());
        }
        assert!(Attributes::parse(&[0; 4]).is_err());
    }
}
