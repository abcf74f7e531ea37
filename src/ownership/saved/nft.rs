//! The format of `nft list ruleset`: nftables mode's tables, and iptables-nft's chains.
//! nft's language allows much more. What is written any other way only ever keeps things.

use super::words::{self, Syntax, Word};
use super::{Finding, Known, WrittenTable, matches};
use crate::model::{Family, OtherUser, Rule, Table, Target};
use crate::ownership::catalog::{self, NATIVE_TABLE, PREFIX};
use crate::ownership::{Mode, Policy};

const SYNTAX: Syntax = Syntax {
    punctuation: b"{};,",
    escapes: false,
    trailing_comments: true,
};

/// The block that a line is in.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Elsewhere,
    NativeTable,
    /// One that a purge wrote for the connections of its day.
    OwnTable,
    Table(usize),
    Chain(usize, usize),
}

/// The paths that a file includes, as written.
pub fn includes(text: &str) -> Vec<&str> {
    let candidates = words::lines(text).filter(|(_, line)| line.contains("include"));
    let paths = |(_, line)| {
        let words = words::split(line, &SYNTAX);
        let pairs = words.windows(2).filter(|pair| pair[0].is("include"));
        pairs.map(|pair| pair[1].text).collect::<Vec<_>>()
    };
    candidates.flat_map(paths).collect()
}

/// `others` are the files that are loaded with this one, and so may refer to its chains.
pub fn judge<'a>(text: &'a str, others: impl Iterator<Item = &'a str>, known: &Known) -> Finding {
    let (mut finding, mut tables, mut mentioned) = (Finding::default(), Vec::new(), Vec::new());
    let native_goes = !known.policy.keeps(Mode::Nftables);
    let mut has_odd_chains = false;
    let (mut place, mut depth, mut continued) = (Place::Elsewhere, 0usize, false);
    for (number, line) in words::lines(text) {
        let words = words::split(line, &SYNTAX);
        let count = |brace| words.iter().filter(|word| word.is(brace)).count();
        let outer = depth;
        let continues_earlier = std::mem::replace(&mut continued, line.trim_end().ends_with('\\'));
        depth = (depth + count("{")).saturating_sub(count("}"));
        let closes_alone = depth < outer
            && words.iter().all(|word| word.is("}") || word.is(";"))
            && count("}") == 1;
        if outer == 0 {
            place = opened_table(&words, &mut tables);
        }
        let tangled = match (place, &words[..]) {
            (Place::OwnTable, _) => {
                finding.lines.insert(number);
                depth == 0 && !closes_alone
            }
            (Place::NativeTable, _) => {
                finding.lines.extend(native_goes.then_some(number));
                native_goes && depth == 0 && !closes_alone
            }
            (Place::Table(table), [keyword, name, brace])
                if outer == 1 && keyword.is("chain") && brace.is("{") =>
            {
                let chain = tables[table].chain(name.text);
                tables[table].declarations[chain].push(number);
                place = Place::Chain(table, chain);
                false
            }
            (Place::Chain(table, chain), _) if depth < 2 => {
                tables[table].declarations[chain].push(number);
                place = Place::Table(table);
                !closes_alone
            }
            (Place::Chain(table, chain), _) => {
                let is_whole_rule = outer == 2 && depth == 2 && !continued && !continues_earlier;
                let sets_drop = |pair: &[Word]| pair[0].is("policy") && pair[1].is("drop");
                tables[table].table.chains[chain].drops_by_policy |=
                    words.windows(2).any(sets_drop);
                tables[table].add_rule(chain, None, rule(number, &words, is_whole_rule));
                false
            }
            _ => {
                mentioned.extend(chain_names(&words));
                let declares = declares_unwanted_chain(&words, known.policy);
                has_odd_chains |= declares;
                declares || native_goes && outer == 0 && names_native_table(&words)
            }
        };
        if tangled {
            finding.obstacle.get_or_insert(format!(
                "line {} is not as `nft list ruleset` writes it",
                number + 1
            ));
        }
    }
    for (_, line) in others.flat_map(words::lines) {
        let words = words::split(line, &SYNTAX);
        mentioned.extend(chain_names(&words));
        let is_command = words.first().is_some_and(|word| !word.is("table"));
        if !finding.lines.is_empty() && is_command && names_native_table(&words) {
            finding
                .obstacle
                .get_or_insert("a file that is loaded with it refers to the same table".into());
        }
    }
    for written in &mut tables {
        written.table.other_users.push(OtherUser {
            phrase: "a map, a command or another file".into(),
            chains: mentioned.clone(),
        });
        written.judge(known, &mut finding);
    }
    if finding.lines.is_empty() && !has_odd_chains && !text.contains(NATIVE_TABLE) {
        finding.obstacle = None;
    }
    finding
}

fn opened_table(words: &[Word], tables: &mut Vec<WrittenTable>) -> Place {
    let texts: Vec<_> = words.iter().map(|word| word.text).collect();
    let (family, name) = match texts[..] {
        ["table", "ip", name, "{"] | ["table", name, "{"] => (Family::Ip, name),
        ["table", "ip6", name, "{"] => (Family::Ip6, name),
        _ => return Place::Elsewhere,
    };
    match name {
        NATIVE_TABLE => Place::NativeTable,
        _ if catalog::OWN_TABLES.contains(&name) => Place::OwnTable,
        _ if Table::NAMES.contains(&name) => Place::Table(WrittenTable::open(tables, family, name)),
        _ => Place::Elsewhere,
    }
}

fn names_native_table(words: &[Word]) -> bool {
    let names_it = |pair: &[Word]| {
        ["ip", "ip6", "table"].contains(&pair[0].text) && pair[1].text == NATIVE_TABLE
    };
    words.windows(2).any(names_it)
}

/// As `add chain ip nat NAME` does, or a chain that is written on one line.
fn declares_unwanted_chain(words: &[Word], policy: &Policy) -> bool {
    let is_unwanted = |word: &Word| {
        let known = Table::NAMES
            .iter()
            .find_map(|table| catalog::proxy_chain(table, word.text));
        known.is_some_and(|known| !known.modes.iter().any(|mode| policy.keeps(*mode)))
    };
    let mut after_keyword = words.split(|word| word.is("chain")).skip(1);
    after_keyword.any(|rest| {
        rest.iter()
            .take(3)
            .take_while(|word| !word.is("{"))
            .any(is_unwanted)
    })
}

fn chain_names(words: &[Word]) -> impl Iterator<Item = String> {
    words
        .iter()
        .filter(|word| word.text.starts_with(PREFIX))
        .map(|word| word.text.to_owned())
}

fn rule(line: usize, words: &[Word], is_whole: bool) -> Rule {
    let after = |keywords: &'static [&str]| {
        let pairs = words
            .windows(2)
            .filter(|pair| keywords.iter().any(|keyword| pair[0].is(keyword)));
        pairs.map(|pair| pair[1].text.to_owned())
    };
    let mut rule = Rule {
        id: line as u64,
        mapped_chains: after(&["jump", "goto"]).collect(),
        comment: after(&["comment"]).next().unwrap_or_default(),
        matches_conntrack: words.iter().any(|word| word.is("ct")),
        tests: matches::of_nft(words),
        is_goto: words.iter().any(|word| word.is("goto")),
        ..Rule::default()
    };
    // Only a line that is one plain jump can be a hook, and be taken out alone.
    if is_whole && !words.iter().any(|word| word.is("vmap") || word.is(";")) {
        let has = |verdict| words.iter().any(|word| word.is(verdict));
        rule.target = match rule.mapped_chains.len() {
            1 => Target::Chain(rule.mapped_chains.remove(0)),
            0 if has("accept") => Target::Accept,
            0 if has("drop") || has("reject") => Target::Refuse,
            0 if has("return") => Target::Return,
            _ => Target::Other,
        };
    }
    rule
}
