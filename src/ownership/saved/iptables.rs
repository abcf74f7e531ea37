//! The format of iptables-save.

use super::words::{self, Syntax, Word};
use super::{Finding, Known, WrittenTable, matches};
use crate::model::{Family, Rule, Target, Test};
use crate::ownership::catalog;

const SYNTAX: Syntax = Syntax {
    punctuation: b"",
    escapes: true,
    trailing_comments: false,
};
/// The options that name the chain that a line is about.
const COMMANDS: [&str; 16] = [
    "-A",
    "--append",
    "-I",
    "--insert",
    "-N",
    "--new-chain",
    "-F",
    "--flush",
    "-X",
    "--delete-chain",
    "-D",
    "--delete",
    "-R",
    "--replace",
    "-Z",
    "--zero",
];

pub fn judge(text: &str, family: Family, known: &Known) -> Finding {
    let (mut tables, mut current) = (Vec::new(), None);
    // Table, chain and line of each command that counts on the position of other rules.
    let mut positional = Vec::new();
    let mut finding = Finding::default();
    for (number, line) in words::lines(text) {
        let words = words::split(line, &SYNTAX);
        let Some(first) = words.first().map(|word| word.text) else {
            continue;
        };
        if let Some(name) = first.strip_prefix('*') {
            current = Some(WrittenTable::open(&mut tables, family, name));
        }
        let Some(table) = current else { continue };
        // iptables-restore reads only up to there.
        if line.contains('\0') && line.contains("KUBE-") {
            finding.obstacle = Some(format!("line {} holds a NUL byte", number + 1));
        }
        let written = &mut tables[table];
        let command = words
            .iter()
            .position(|word| !word.quoted && COMMANDS.contains(&word.text));
        if let Some(name) = first.strip_prefix(':') {
            let chain = written.chain(name);
            written.declarations[chain].push(number);
            written.table.chains[chain].drops_by_policy =
                words.get(1).is_some_and(|it| it.is("DROP"));
        } else if let [verb, name, policy, ..] = &words[..]
            && (verb.is("-P") || verb.is("--policy"))
        {
            let chain = written.chain(name.text);
            written.table.chains[chain].drops_by_policy = policy.is("DROP");
        } else if let Some([verb, name, rest @ ..]) = command.map(|command| &words[command..]) {
            let chain = written.chain(name.text);
            let place = rest
                .first()
                .and_then(|word| word.text.parse::<usize>().ok());
            if place.is_some_and(|at| at > 1) {
                positional.push((table, chain, number));
            }
            let mut rule = rule(number, rest);
            let inserts = verb.is("-I") || verb.is("--insert");
            if !(inserts || verb.is("-A") || verb.is("--append")) {
                rule.tests.push(Test::Unknown);
            }
            let position = inserts.then(|| place.unwrap_or(1).saturating_sub(1));
            written.add_rule(chain, position, rule);
        } else if line.contains("KUBE-") {
            finding.obstacle = Some(format!(
                "line {} is not as iptables-save writes it",
                number + 1
            ));
        }
    }

    tables
        .iter()
        .for_each(|written| written.judge(known, &mut finding));
    let goes = |rule: &Rule| finding.lines.contains(&(rule.id as usize));
    for (table, chain, number) in positional {
        if !finding.lines.contains(&number)
            && tables[table].table.chains[chain].rules().iter().any(goes)
        {
            finding.obstacle = Some(format!(
                "line {} counts on the position of other rules",
                number + 1
            ));
        }
    }
    let rules = tables
        .iter()
        .flat_map(|it| &it.table.chains)
        .flat_map(|chain| chain.rules());
    let staying = rules.filter(|rule| finding.obstacle.is_some() || !goes(rule));
    finding.sets_in_use = staying.flat_map(|rule| rule.sets.clone()).collect();
    finding
}

fn rule(line: usize, words: &[Word]) -> Rule {
    let mut rule = Rule {
        id: line as u64,
        tests: matches::of_iptables(words),
        ..Rule::default()
    };
    let mut words = words.iter();
    while let Some(word) = words.next() {
        let (option, attached) = match word.text.split_once('=') {
            _ if word.quoted => ("", word.text),
            Some((option, value)) if option.starts_with("--") => (option, value),
            _ if ["-j", "-g"]
                .iter()
                .any(|short| word.text.starts_with(short)) =>
            {
                word.text.split_at(2)
            }
            _ => (word.text, ""),
        };
        let mut value = || match attached {
            "" => words.next().map_or("", |word| word.text).to_owned(),
            _ => attached.to_owned(),
        };
        match option {
            "-j" | "--jump" | "-g" | "--goto" => {
                rule.is_goto = ["-g", "--goto"].contains(&option);
                rule.target = match value().as_str() {
                    "ACCEPT" => Target::Accept,
                    "DROP" | "REJECT" => Target::Refuse,
                    "RETURN" => Target::Return,
                    // Whatever is not a chain of this table reaches nothing.
                    name => Target::Chain(name.into()),
                }
            }
            "--comment" => rule.comment = value(),
            "--nfacct-name" => rule.counters.push(value()),
            "--ctstate" | "--state" => rule.matches_conntrack = true,
            "--log-prefix" | "--nflog-prefix" | "--string" => drop(value()),
            // The options that name a set have had several spellings, and may be shortened.
            _ => {
                let names = [option, attached].into_iter();
                rule.sets.extend(
                    names
                        .filter(|it| catalog::proxy_set(it).is_some())
                        .map(String::from),
                );
            }
        }
    }
    rule
}
