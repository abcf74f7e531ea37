//! What a rule in a file asks of a packet, in iptables' words and in nft's.

use super::words::Word;
use crate::model::{Field, SCTP, TCP, Test, UDP, Values, Word as Bits, state};
use crate::ownership::Ranges;

/// The modules all of whose options are either known here or make a test unknown.
const MODULES: [&str; 11] = [
    "addrtype",
    "comment",
    "conntrack",
    "iprange",
    "mark",
    "multiport",
    "nfacct",
    "sctp",
    "state",
    "tcp",
    "udp",
];

pub fn of_iptables(words: &[Word]) -> Vec<Test> {
    let (mut tests, mut negated, mut after_target) = (Vec::new(), false, false);
    let mut words = words.iter().peekable();
    while let Some(word) = words.next() {
        negated |= word.is("!");
        if word.quoted || !word.text.starts_with('-') {
            continue;
        }
        let (option, value) = word.text.split_once('=').unwrap_or_else(|| {
            let value = words.next_if(|it| it.quoted || !it.text.starts_with(['-', '!']));
            (word.text, value.map_or("", |it| it.text))
        });
        let values: Vec<_> = value.split(',').collect();
        let test = match option {
            "-s" | "--source" | "--src" | "--src-range" => addresses(Field::Source, &values),
            "-d" | "--destination" | "--dst" | "--dst-range" => {
                addresses(Field::Destination, &values)
            }
            "-i" | "--in-interface" => Some(devices(Field::InDevice, &values, '+')),
            "-o" | "--out-interface" => Some(devices(Field::OutDevice, &values, '+')),
            "-p" | "--protocol" => protocols(&values),
            "--dport" | "--dports" | "--destination-port" | "--destination-ports" => ports(&values),
            "--ctstate" | "--state" => Some(states(&values)),
            "--mark" => {
                let (value, mask) = value.split_once('/').unwrap_or((value, "0xffffffff"));
                mark(mask, value)
            }
            "--src-type" => Some(address_types(Bits::SourceType, &values)),
            "--dst-type" => Some(address_types(Bits::DestinationType, &values)),
            "-m" | "--match" if MODULES.contains(&value) => continue,
            "-m" | "--match" => None,
            "--comment" | "--nfacct-name" | "-c" => continue,
            _ if after_target
                || option.starts_with("-j")
                || ["-g", "--jump", "--goto"].contains(&option) =>
            {
                after_target = true;
                continue;
            }
            _ => None,
        };
        tests.push(
            test.unwrap_or(Test::Unknown)
                .negated_if(std::mem::take(&mut negated)),
        );
    }
    tests
}

pub fn of_nft(words: &[Word]) -> Vec<Test> {
    let texts: Vec<_> = words.iter().map(|word| word.text).collect();
    let (mut tests, mut rest) = (Vec::new(), texts.as_slice());
    loop {
        rest = match rest {
            []
            | [
                "accept" | "drop" | "reject" | "return" | "jump" | "goto",
                ..,
            ] => return tests,
            ["comment" | "packets" | "bytes", _, rest @ ..] | ["counter", rest @ ..] => rest,
            _ => {
                let Some(later) = nft_test(rest, &mut tests) else {
                    tests.push(Test::Unknown);
                    return tests;
                };
                later
            }
        }
    }
}

/// Returns the words after it.
fn nft_test<'a>(words: &'a [&'a str], tests: &mut Vec<Test>) -> Option<&'a [&'a str]> {
    let (key, rest) = match words {
        [
            "meta",
            "mark",
            "&",
            mask,
            operator @ ("==" | "!="),
            value,
            rest @ ..,
        ] => {
            tests.push(mark(mask, value)?.negated_if(*operator == "!="));
            return Some(rest);
        }
        ["fib", side, "type", rest @ ..] => (("fib", *side), rest),
        [key @ ("iifname" | "oifname" | "iif" | "oif"), rest @ ..] => (("meta", *key), rest),
        [header, key, rest @ ..] => ((*header, *key), rest),
        _ => return None,
    };
    let (negated, rest) = match rest {
        ["!=", rest @ ..] => (true, rest),
        _ => (false, rest),
    };
    let length = match rest {
        ["{", ..] => rest.iter().position(|it| *it == "}")? + 1,
        _ => {
            1 + 2 * rest
                .iter()
                .skip(1)
                .step_by(2)
                .take_while(|it| **it == ",")
                .count()
        }
    };
    let (values, rest) = rest.split_at_checked(length)?;
    let values: Vec<_> = values
        .iter()
        .copied()
        .filter(|it| !["{", "}", ","].contains(it))
        .collect();
    let test = match key {
        ("ip" | "ip6", "saddr") => addresses(Field::Source, &values)?,
        ("ip" | "ip6", "daddr") => addresses(Field::Destination, &values)?,
        ("meta", "iifname" | "iif") => devices(Field::InDevice, &values, '*'),
        ("meta", "oifname" | "oif") => devices(Field::OutDevice, &values, '*'),
        ("meta", "l4proto") | ("ip", "protocol") | ("ip6", "nexthdr") => protocols(&values)?,
        (protocol, "dport") => {
            tests.push(protocols(&[protocol])?);
            ports(&values)?
        }
        ("ct", "state") => states(&values),
        ("ct", "status") if values == ["dnat"] => states(&values),
        ("fib", "saddr") => address_types(Bits::SourceType, &values),
        ("fib", "daddr") => address_types(Bits::DestinationType, &values),
        _ => return None,
    };
    tests.push(test.negated_if(negated));
    Some(rest)
}

fn within(field: Field, texts: &[&str], parse: impl Fn(&str) -> Option<Values>) -> Option<Test> {
    let values: Option<_> = texts.iter().map(|text| parse(text)).collect();
    Some(Test::Within(field, values?))
}

fn addresses(field: Field, texts: &[&str]) -> Option<Test> {
    within(field, texts, |text| match text.split_once('-') {
        Some((first, last)) => {
            let [first, last] = [first, last].map(|it| it.parse().ok().map(Values::number_of));
            Some(Values::between(first?, last?))
        }
        None => Ranges::parse_one(text).ok().map(Values::of_net),
    })
}

fn devices(field: Field, names: &[&str], wildcard: char) -> Test {
    let values = |name: &&str| match name.ends_with(wildcard) {
        true => Values::of_compared_name(name.trim_end_matches(wildcard).as_bytes()),
        false => Values::of_device(name.as_bytes()),
    };
    Test::Within(field, names.iter().map(values).collect())
}

fn protocols(names: &[&str]) -> Option<Test> {
    within(Field::Protocol, names, |name| {
        Some(match name.to_ascii_lowercase().as_str() {
            "all" | "0" => Values::all(),
            "tcp" => Values::one(TCP),
            "udp" => Values::one(UDP),
            "sctp" => Values::one(SCTP),
            // No other carries Service traffic.
            other => other.parse::<u8>().map(Values::one).unwrap_or_default(),
        })
    })
}

fn ports(texts: &[&str]) -> Option<Test> {
    within(Field::Port, texts, |text| {
        let (first, last) = text.split_once([':', '-']).unwrap_or((text, text));
        Some(Values::between(
            first.parse::<u16>().ok()?,
            last.parse::<u16>().ok()?,
        ))
    })
}

/// No traffic that is judged is in any other state.
fn states(names: &[&str]) -> Test {
    let bit = |name: &&str| match name.to_ascii_lowercase().as_str() {
        "new" => state::NEW,
        "established" => state::ESTABLISHED,
        "dnat" => state::DNAT,
        _ => 0,
    };
    Test::any_bit(
        Bits::State,
        names.iter().map(bit).fold(0, |all, bit| all | bit),
    )
}

fn mark(mask: &str, value: &str) -> Option<Test> {
    let number = |text: &str| match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    };
    Some(Test::Bits(
        Bits::Mark,
        number(mask)?,
        Values::one(number(value)?),
    ))
}

fn address_types(word: Bits, names: &[&str]) -> Test {
    let kinds = (1u8..).zip(["unicast", "local"]);
    let named = kinds.filter(|(_, kind)| names.iter().any(|it| it.eq_ignore_ascii_case(kind)));
    Test::Bits(
        word,
        u32::MAX,
        named.map(|(number, _)| Values::one(number)).collect(),
    )
}
