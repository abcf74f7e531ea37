//! A kube-proxy without a config file takes the same settings from flags.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::{KIND, Overrides};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Switch,
    Number,
    List,
    Gates,
}

/// Each setting that has a flag. nftables mode shares some with iptables mode.
const FLAGS: [(&str, &str, Kind); 24] = [
    ("mode", "proxy-mode", Kind::Text),
    ("clusterCIDR", "cluster-cidr", Kind::Text),
    (
        "conntrack.maxPerCore",
        "conntrack-max-per-core",
        Kind::Number,
    ),
    ("conntrack.min", "conntrack-min", Kind::Number),
    (
        "conntrack.tcpBeLiberal",
        "conntrack-tcp-be-liberal",
        Kind::Switch,
    ),
    (
        "conntrack.tcpCloseWaitTimeout",
        "conntrack-tcp-timeout-close-wait",
        Kind::Text,
    ),
    (
        "conntrack.tcpEstablishedTimeout",
        "conntrack-tcp-timeout-established",
        Kind::Text,
    ),
    (
        "conntrack.udpStreamTimeout",
        "conntrack-udp-timeout-stream",
        Kind::Text,
    ),
    ("conntrack.udpTimeout", "conntrack-udp-timeout", Kind::Text),
    ("featureGates", "feature-gates", Kind::Gates),
    (
        "iptables.localhostNodePorts",
        "iptables-localhost-nodeports",
        Kind::Switch,
    ),
    ("iptables.masqueradeAll", "masquerade-all", Kind::Switch),
    (
        "iptables.masqueradeBit",
        "iptables-masquerade-bit",
        Kind::Number,
    ),
    (
        "iptables.minSyncPeriod",
        "iptables-min-sync-period",
        Kind::Text,
    ),
    ("iptables.syncPeriod", "iptables-sync-period", Kind::Text),
    ("ipvs.excludeCIDRs", "ipvs-exclude-cidrs", Kind::List),
    ("ipvs.minSyncPeriod", "ipvs-min-sync-period", Kind::Text),
    ("ipvs.scheduler", "ipvs-scheduler", Kind::Text),
    ("ipvs.strictARP", "ipvs-strict-arp", Kind::Switch),
    ("ipvs.syncPeriod", "ipvs-sync-period", Kind::Text),
    ("nftables.masqueradeAll", "masquerade-all", Kind::Switch),
    (
        "nftables.minSyncPeriod",
        "iptables-min-sync-period",
        Kind::Text,
    ),
    ("nftables.syncPeriod", "iptables-sync-period", Kind::Text),
    ("nodePortAddresses", "nodeport-addresses", Kind::List),
];

/// A flag with its new value, or with none if it is to go.
pub type Edit = (&'static str, Option<String>);

/// The KubeProxyConfiguration that these arguments amount to.
pub fn document(arguments: &[String]) -> Value {
    let mut document = json!({"kind": KIND});
    for (setting, flag, kind) in FLAGS {
        let values = split(arguments, flag).0;
        let Some(last) = values.last() else { continue };
        let items = values
            .iter()
            .flat_map(|it| it.split(','))
            .filter(|it| !it.is_empty());
        let is_on = |word: &str| ["true", "t", "1"].contains(&word.to_ascii_lowercase().as_str());
        *setting
            .split('.')
            .fold(&mut document, |parent, key| &mut parent[key]) = match kind {
            Kind::Text => json!(last),
            Kind::Switch => json!(is_on(last)),
            Kind::Number => json!(last.parse::<i64>().ok()),
            Kind::List => items.collect(),
            Kind::Gates => {
                let gates = items.filter_map(|it| it.split_once('='));
                gates.map(|(gate, word)| (gate, is_on(word))).collect()
            }
        };
    }
    document
}

/// What leads from one such document to another.
pub fn edits(before: &Value, after: &Value) -> Result<Vec<Edit>> {
    let at = |document: &Value, setting: &str| {
        setting
            .split('.')
            .fold(document, |parent, key| &parent[key])
            .clone()
    };
    let mut edits = Vec::new();
    for side in [
        Overrides::new(before.clone())?,
        Overrides::new(after.clone())?,
    ] {
        for (path, _) in side.settings() {
            let name = if path[0] == "featureGates" {
                path[0].into()
            } else {
                path.join(".")
            };
            if at(before, &name) == at(after, &name) {
                continue;
            }
            let row = FLAGS.iter().find(|row| row.0 == name);
            let flag = row
                .with_context(|| format!("it runs on flags, and none is known for {name}"))?
                .1;
            let word = |value: &Value| value.as_str().map_or(value.to_string(), Into::into);
            let value = match at(after, &name) {
                Value::Null => None,
                Value::Array(items) => Some(Vec::from_iter(items.iter().map(word)).join(",")),
                Value::Object(gates) => {
                    let each = gates.iter().map(|(gate, on)| format!("{gate}={on}"));
                    Some(Vec::from_iter(each).join(","))
                }
                other => Some(word(&other)),
            };
            // It goes into a unit's file, where other letters have a meaning.
            let is_plain =
                |letter: char| letter.is_ascii_alphanumeric() || ".,:/=-_".contains(letter);
            if value.as_ref().is_some_and(|it| !it.chars().all(is_plain)) {
                bail!("{name} has a value that cannot be given as a flag");
            }
            edits.push((flag, value.filter(|it| !it.is_empty())));
        }
    }
    edits.sort();
    edits.dedup();
    Ok(edits)
}

pub fn edited(arguments: &[String], edits: &[Edit]) -> Vec<String> {
    edits
        .iter()
        .fold(arguments.to_vec(), |arguments, (flag, value)| {
            let mut others = split(&arguments, flag).1;
            others.extend(value.as_ref().map(|value| format!("--{flag}={value}")));
            others
        })
}

/// A flag's values, and all other arguments.
pub fn split(arguments: &[String], flag: &str) -> (Vec<String>, Vec<String>) {
    let (mut values, mut others, mut words) = (Vec::new(), Vec::new(), arguments.iter());
    while let Some(word) = words.next() {
        match word.strip_prefix("--").and_then(|it| it.strip_prefix(flag)) {
            Some("") if is_switch(flag) => values.push("true".into()),
            Some("") => values.extend(words.next().cloned()),
            Some(rest) if rest.starts_with('=') => values.push(rest[1..].into()),
            _ => others.push(word.clone()),
        }
    }
    (values, others)
}

/// A unit's file, or a file of variables, with the flag changed wherever it is written out. `None`
/// if it is nowhere.
pub fn replace_in(text: &str, (flag, value): &Edit) -> Option<String> {
    let (name, mut is_found) = (format!("--{flag}"), false);
    let new = value
        .as_ref()
        .map_or(String::new(), |value| format!("{name}={value}"));
    let is_end = |letter: char| letter.is_whitespace() || "\"'\\".contains(letter);
    let edit_line = |line: &str| {
        let mut pieces = line.split(&name);
        let mut edited = pieces.next().unwrap_or_default().to_owned();
        for rest in pieces {
            let value = match rest.chars().next() {
                _ if line.trim_start().starts_with(['#', ';']) => None,
                Some('=') => Some(&rest[1..]),
                next if next.is_none_or(is_end) && is_switch(flag) => {
                    (edited, is_found) = (edited + &new + rest, true);
                    continue;
                }
                Some(' ' | '\t') => Some(rest.trim_start()),
                _ => None,
            };
            // A quote that opens the value closes it too.
            let after = value.and_then(|value| match value.chars().next() {
                Some(quote @ ('"' | '\'')) => value[1..].split_once(quote).map(|it| it.1),
                Some('\\') => None,
                _ => Some(value.trim_start_matches(|letter| !is_end(letter))),
            });
            is_found |= after.is_some();
            edited += &after.map_or(format!("{name}{rest}"), |after| format!("{new}{after}"));
        }
        edited
    };
    let edited = text.split_inclusive('\n').map(edit_line).collect();
    is_found.then_some(edited)
}

fn is_switch(flag: &str) -> bool {
    FLAGS
        .iter()
        .any(|row| row.1 == flag && row.2 == Kind::Switch)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn a_change_of_settings_becomes_a_change_of_flags() {
        let given = words(
            "--masquerade-all --v 2 --proxy-mode ipvs --feature-gates=A=true --ipvs-scheduler=sh",
        );
        let before = document(&given);
        assert_eq!(before["nftables"]["masqueradeAll"], true);
        let mut after = before.clone();
        let overrides = "{mode: nftables, featureGates: {B: false}, ipvs: {scheduler: null}, nodePortAddresses: [10.0.0.0/8, primary]}";
        Overrides::new(overrides.into())
            .unwrap()
            .merge_into(&mut after);
        assert_eq!(
            edited(&given, &edits(&before, &after).unwrap()),
            words(
                "--masquerade-all --v 2 --feature-gates=A=true,B=false \
                 --nodeport-addresses=10.0.0.0/8,primary --proxy-mode=nftables"
            )
        );
        for wrong in [
            json!({"oomScoreAdj": 1}),
            json!({"ipvs": {"scheduler": "rr\nExecStop=x"}}),
        ] {
            assert!(edits(&json!({}), &wrong).is_err());
        }
    }

    #[test]
    fn a_flag_is_changed_as_people_write_it_and_no_other_byte() {
        for (before, after) in [
            (
                "a --proxy-mode=ipvs \\\r\n b",
                Some("a --proxy-mode=nftables \\\r\n b"),
            ),
            (
                "ARGS=\"--v=2 --proxy-mode ipvs\"\n",
                Some("ARGS=\"--v=2 --proxy-mode=nftables\"\n"),
            ),
            (
                "a --proxy-mode=\"ipvs\" --b",
                Some("a --proxy-mode=nftables --b"),
            ),
            (
                "a --proxy-mode=${MODE}\\\n",
                Some("a --proxy-mode=nftables\\\n"),
            ),
            ("# --proxy-mode=ipvs\n --proxy-mode-x=1", None),
            ("a --proxy-mode \\\n ipvs", None),
        ] {
            let edit = ("proxy-mode", Some("nftables".into()));
            assert_eq!(replace_in(before, &edit).as_deref(), after);
        }
        let gone = replace_in("a --masquerade-all --v=2", &("masquerade-all", None));
        assert_eq!(gone.unwrap(), "a  --v=2");
    }
}
