//! Which kernel modules are there, found without loading any.

use std::fs;
use std::sync::LazyLock;

/// Names every built-in module. `/sys/module` does not.
static BUILT_IN: LazyLock<Option<String>> = LazyLock::new(|| index("modules.builtin"));

pub fn release() -> String {
    nix::sys::utsname::uname()
        .map(|name| name.release().to_string_lossy().into())
        .unwrap_or_default()
}

pub fn is_at_least(wanted: (u32, u32)) -> bool {
    crate::model::release(&release()) >= Some(wanted)
}

/// True only where it is certain that the module is neither loaded nor built in.
pub fn is_unloaded(module: &str) -> bool {
    BUILT_IN
        .as_ref()
        .is_some_and(|built_in| !lists(built_in, module))
        && fs::read_to_string("/proc/modules").is_ok_and(|loaded| {
            !loaded
                .lines()
                .any(|line| line.split(' ').next() == Some(module))
        })
}

pub fn is_loadable(module: &str) -> bool {
    index("modules.dep").is_some_and(|modules| lists(&modules, module))
}

fn index(file: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/lib/modules/{}/{file}", release())).ok();
    text.filter(|text| !text.is_empty())
}

fn lists(index: &str, module: &str) -> bool {
    index.contains(&format!("/{module}.ko"))
}
