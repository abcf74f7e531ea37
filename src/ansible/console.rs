//! The command line: Ansible's args file, or `key=value` words from a console or a container.

use std::ffi::OsString;
use std::fmt::Write;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value, json};

use super::coerce::default_value;
use super::spec::{Kind, Module, Opt};

pub enum Invocation {
    Print(String),
    Run(Map<String, Value>),
}

pub fn invocation(module: &Module, words: impl Iterator<Item = OsString>) -> Result<Invocation> {
    let words: Vec<OsString> = words.collect();
    // Running with defaults must be asked for: these programs change firewalls.
    ensure!(
        !words.is_empty(),
        "no arguments were given; see {} --help",
        module.name
    );
    let (mut given, mut flags) = (Map::new(), Vec::new());
    for word in &words {
        let text = word.to_string_lossy();
        match (text.as_ref(), text.split_once('=')) {
            ("-h" | "--help", _) => return Ok(Invocation::Print(help(module))),
            ("-V" | "--version", _) => {
                let version = format!("{} {}", module.name, env!("CARGO_PKG_VERSION"));
                return Ok(Invocation::Print(version));
            }
            ("--describe", _) => return Ok(Invocation::Print(describe(module).to_string())),
            ("--check", _) => flags.push("_ansible_check_mode"),
            ("--diff", _) => flags.push("_ansible_diff"),
            (flag, _) if flag.starts_with('-') => bail!("unknown flag {flag}; see --help"),
            (_, Some((key, value))) if !key.contains('/') => add(&mut given, key, value.into())?,
            _ => {
                for (key, value) in read_args_file(module, Path::new(word))? {
                    add(&mut given, &key, value)?;
                }
            }
        }
    }
    given.extend(flags.into_iter().map(|flag| (flag.to_owned(), true.into())));
    Ok(Invocation::Run(given))
}

/// A second `exclude_cidrs=` must not silently take the first one's protection away.
fn add(given: &mut Map<String, Value>, key: &str, value: Value) -> Result<()> {
    let earlier = given.insert(key.to_owned(), value);
    ensure!(
        earlier.is_none(),
        "{key} is given twice; separate a list's items with commas"
    );
    Ok(())
}

fn read_args_file(module: &Module, path: &Path) -> Result<Map<String, Value>> {
    let takes_data = module
        .options
        .iter()
        .any(|it| matches!(it.kind, Kind::Data));
    let most_mib: u64 = if takes_data { 512 } else { 1 };
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?
            .take((most_mib << 20) + 1)
            .read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= most_mib << 20,
            "it is larger than {most_mib} MiB"
        );
        match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))? {
            Value::Object(given) => Ok(given),
            _ => Err(anyhow!("it is not a JSON object")),
        }
    };
    read().with_context(|| format!("cannot read the args file {}", path.display()))
}

fn describe(module: &Module) -> Value {
    let describe = |option: &Opt| {
        let facts = json!({
            "type": option.type_name(),
            "default": default_value(option),
            "choices": option.choices(),
            "required": option.required,
        });
        (option.name.to_owned(), facts)
    };
    let options: Map<_, _> = module.options.iter().map(describe).collect();
    json!({"name": module.name, "options": options, "returns": module.returns})
}

fn help(module: &Module) -> String {
    let Module { name, about, .. } = module;
    let mut text = format!(
        "{about}\n\n\
         Usage: {name} [--check] [--diff] OPTION=VALUE...\n       \
         {name} [--check] [--diff] ARGS.json\n       \
         {name} --help | --version | --describe\n\n\
         Prints one JSON result, and exits 1 if it failed. --check changes nothing.\n\
         Give at least one argument. Separate a list's items with commas.\n\nOptions:"
    );
    for option in module.options {
        let values = option
            .choices()
            .map_or(option.type_name().to_uppercase(), |all| all.join("|"));
        let _ = write!(text, "\n  {}={values}", option.name);
        if !matches!(option.default, "" | "[]") {
            let _ = write!(text, " (default: {})", option.default);
        }
        let _ = write!(text, "\n      {}", option.about);
    }
    text
}
