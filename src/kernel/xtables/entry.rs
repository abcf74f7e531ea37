//! One `ipt_entry` or `ip6t_entry`: a header, matches, and a target.

use crate::kernel::{SetNames, bytes_at, c_bytes, extension, ip_at};
use crate::model::{Family, Field, Rule, Test, Values};

pub const VERDICT_DROP: i32 = -1;
pub const VERDICT_ACCEPT: i32 = -2;
pub const VERDICT_RETURN: i32 = -5;

/// A match or target starts with its size, its name and its revision.
const EXTENSION_HEADER: usize = 32;
const INVERTS_PROTOCOL: u8 = 0x40;
const DEVICE_NAME_SIZE: usize = 16;

/// Byte offsets in the header, the same on x86_64 and aarch64.
struct Layout {
    address_size: usize,
    protocol: usize,
    /// The flags are just before.
    inversions: usize,
    goto_flag: u8,
    /// Those for a test of the fragment offset, or of the traffic class.
    other_flags: u8,
    /// Where the target's offset is, followed by the entry's size.
    sizes: usize,
    header_size: usize,
}

const fn layout(family: Family) -> &'static Layout {
    match family {
        Family::Ip => &Layout {
            address_size: 4,
            protocol: 80,
            inversions: 83,
            goto_flag: 2,
            other_flags: 1,
            sizes: 88,
            header_size: 112,
        },
        Family::Ip6 => &Layout {
            address_size: 16,
            protocol: 128,
            inversions: 132,
            goto_flag: 4,
            other_flags: 2,
            sizes: 140,
            header_size: 168,
        },
    }
}

pub struct Entry<'a> {
    pub bytes: &'a [u8],
    family: Family,
    target: usize,
}

impl<'a> Entry<'a> {
    /// The entry at the start of `bytes`.
    pub fn parse(family: Family, bytes: &'a [u8]) -> Option<Self> {
        let layout = layout(family);
        let (target, size) = (
            size_at(bytes, layout.sizes)?,
            size_at(bytes, layout.sizes + 2)?,
        );
        let is_sound = target >= layout.header_size && target + EXTENSION_HEADER <= size;
        is_sound.then_some(Self {
            bytes: bytes.get(..size)?,
            family,
            target,
        })
    }

    /// The bytes of `-m comment --comment COMMENT -j RETURN`.
    pub fn commented_return(family: Family, comment: &str) -> Vec<u8> {
        const COMMENT_SIZE: usize = 256;
        const PADDED_VERDICT_SIZE: usize = 8;
        let extension = |name: &str, data: &[u8], data_size: usize| {
            let size = EXTENSION_HEADER + data_size;
            let mut bytes = [&(size as u16).to_ne_bytes(), name.as_bytes()].concat();
            bytes.resize(EXTENSION_HEADER, 0);
            bytes.extend(data);
            bytes.resize(size, 0);
            bytes
        };
        let layout = layout(family);
        let mut bytes = vec![0; layout.header_size];
        bytes.extend(extension("comment", comment.as_bytes(), COMMENT_SIZE));
        let target = bytes.len();
        bytes.extend(extension(
            "",
            &VERDICT_RETURN.to_ne_bytes(),
            PADDED_VERDICT_SIZE,
        ));
        let sizes = [target, bytes.len()].map(|it| (it as u16).to_ne_bytes());
        bytes[layout.sizes..][..4].copy_from_slice(sizes.as_flattened());
        bytes
    }

    /// The name of the chain that this entry opens.
    pub fn chain_name(&self) -> Option<&'a [u8]> {
        self.bytes[self.target + 2..]
            .starts_with(b"ERROR\0")
            .then(|| self.target_data())
    }

    /// The standard target's: negative for a verdict, else the offset to go on at.
    pub fn verdict(&self) -> Option<i32> {
        let is_standard = self.bytes[self.target + 2] == 0;
        bytes_at(self.target_data(), 0)
            .filter(|_| is_standard)
            .map(i32::from_ne_bytes)
    }

    pub fn verdict_offset(&self) -> usize {
        self.target + EXTENSION_HEADER
    }

    /// All but the standard target, which only the table can resolve.
    pub fn decode(&self, sets: &SetNames) -> Option<Rule> {
        let layout = layout(self.family);
        let mut rule = Rule {
            is_goto: self.bytes[layout.inversions - 1] & layout.goto_flag != 0,
            tests: self.header_tests()?,
            ..Rule::default()
        };
        let mut matches = &self.bytes[layout.header_size..self.target];
        while !matches.is_empty() {
            let (found, rest) = matches.split_at_checked(size_at(matches, 0)?)?;
            let (header, data) = found.split_at_checked(EXTENSION_HEADER)?;
            extension::read_match(&mut rule, self.family, c_bytes(&header[2..31]), data, sets);
            matches = rest;
        }
        let header = &self.bytes[self.target..self.verdict_offset()];
        let (name, revision) = (c_bytes(&header[2..31]), header[31].into());
        extension::read_target(
            &mut rule,
            self.family,
            name,
            revision,
            self.target_data(),
            sets,
        );
        Some(rule.summarized(self.family))
    }

    fn target_data(&self) -> &'a [u8] {
        &self.bytes[self.verdict_offset()..]
    }

    /// The header has both addresses, their masks, both devices' names, and their masks.
    fn header_tests(&self) -> Option<Vec<Test>> {
        let layout = layout(self.family);
        let (size, inversions) = (layout.address_size, self.bytes[layout.inversions]);
        let number =
            |at: usize| ip_at(self.family, &self.bytes[at * size..]).map(Values::number_of);
        let mut tests = Vec::new();
        let sides = [
            (Field::Source, Field::InDevice),
            (Field::Destination, Field::OutDevice),
        ];
        for (side, (address_field, device_field)) in sides.into_iter().enumerate() {
            let (address, mask) = (number(side)?, number(side + 2)?);
            let free = !mask & u128::MAX >> (128 - 8 * size);
            if mask != 0 {
                let test = match free.trailing_ones() == free.count_ones() {
                    true => Test::Within(address_field, Values::between(address, address | free)),
                    false => Test::Unknown,
                };
                tests.push(test.negated_if(inversions >> (3 + side) & 1 == 1));
            }
            let device = |at| &self.bytes[4 * size + at * DEVICE_NAME_SIZE..][..DEVICE_NAME_SIZE];
            let compared = c_bytes(device(side + 2)).len();
            if compared > 0 {
                let names = Values::of_compared_name(&device(side)[..compared]);
                tests.push(
                    Test::Within(device_field, names).negated_if(inversions >> side & 1 == 1),
                );
            }
        }
        let protocol = size_at(self.bytes, layout.protocol)?;
        if protocol != 0 {
            let test = Test::Within(Field::Protocol, Values::one(protocol as u16));
            tests.push(test.negated_if(inversions & INVERTS_PROTOCOL != 0));
        }
        if self.bytes[layout.inversions - 1] & layout.other_flags != 0 {
            tests.push(Test::Unknown);
        }
        Some(tests)
    }
}

fn size_at(bytes: &[u8], offset: usize) -> Option<usize> {
    bytes_at(bytes, offset).map(|size| u16::from_ne_bytes(size).into())
}
