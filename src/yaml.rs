//! YAML, and so JSON, read as Kubernetes' programs read it.

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Options};

/// Of a key that is given twice, the last counts. The error gives the line and never quotes it:
/// another document of the file may hold a bootstrap token.
pub fn documents(text: &str) -> Result<Vec<Value>> {
    let mut options = Options::default();
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    options.with_snippet = false;
    // To keep comments it allows only 32 in a row under a key, and Antrea's own file has more.
    options.emit_comments = false;
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let line = error.location().map(|at| format!(" (line {})", at.line()));
        anyhow!("it is not valid YAML or JSON{}", line.unwrap_or_default())
    })
}

/// The one mapping that `text` holds.
pub fn parse(text: &str) -> Result<Value> {
    let mut found = documents(text)?;
    ensure!(found.len() <= 1, "it is not one valid YAML document");
    match found.pop() {
        Some(document) if document.is_object() => Ok(document),
        _ => bail!("it is not a YAML mapping"),
    }
}
