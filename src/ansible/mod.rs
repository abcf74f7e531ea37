//! Ansible's protocol for binary modules: arguments in, one JSON result out.

mod args;
mod coerce;
mod console;
mod report;
mod spec;
pub mod trace;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::Value;

pub use args::Args;
use console::Invocation;
pub use report::{Kept, Report, sample};
pub use spec::{Kind, Module, Opt};

pub type Body = fn(&Args, &mut Report) -> Result<()>;

/// A file that is several modules is the one that it is called by, or else the first. Ansible
/// adds a prefix and a suffix to the name.
pub fn run_by_name(modules: &[(&Module, Body)]) -> ExitCode {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let named = modules.iter().find(|it| name.contains(it.0.name));
    let (module, body) = named.unwrap_or(&modules[0]);
    run(module, *body)
}

/// The whole of a module's `main`. What `body` put in the report survives its failure,
/// so a run that fails half-way still tells what it changed.
pub fn run(module: &Module, body: Body) -> ExitCode {
    report_panics_as_json();
    let mut report = Report::default();
    let outcome = match console::invocation(module, std::env::args_os().skip(1)) {
        Ok(Invocation::Print(text)) => {
            print_line(&text);
            return ExitCode::SUCCESS;
        }
        Ok(Invocation::Run(given)) => {
            if given.get("_ansible_verbosity").and_then(Value::as_u64) >= Some(3) {
                trace::start();
            }
            report.warnings_apart = given.contains_key("_ansible_unproxy_warnings_apart");
            Args::parse(module, given).and_then(|args| {
                report.show_diff = args.diff;
                trace::timed(module.name, || body(&args, &mut report))
            })
        }
        Err(error) => Err(error),
    };
    if let Some(lines) = trace::take() {
        report.set("trace", lines);
    }
    let failed = outcome.is_err();
    print_line(&report.into_json(outcome.err()).to_string());
    ExitCode::from(u8::from(failed))
}

fn report_panics_as_json() {
    std::panic::set_hook(Box::new(|panic| {
        let msg = format!("internal error, please report it: {panic}");
        print_line(&serde_json::json!({"failed": true, "msg": msg}).to_string());
        std::process::exit(1);
    }));
}

fn print_line(text: &str) {
    // With standard output closed there is nobody left to tell.
    let _ = writeln!(std::io::stdout(), "{text}");
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_still_gives_json() {
        if std::env::var_os("PANIC_HERE").is_some() {
            super::report_panics_as_json();
            panic!("on purpose");
        }
        let child = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["a_panic_still_gives_json", "--nocapture"])
            .env("PANIC_HERE", "1")
            .output()
            .unwrap();
        let stdout = String::from_utf8(child.stdout).unwrap();
        let result: serde_json::Value =
            serde_json::from_str(&stdout[stdout.find('{').unwrap()..]).unwrap();
        assert_eq!(child.status.code(), Some(1));
        assert_eq!(result["failed"], true);
        assert!(result["msg"].as_str().unwrap().contains("on purpose"));
    }
}
