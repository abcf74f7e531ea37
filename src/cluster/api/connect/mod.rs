//! From a kubeconfig to a client, and its errors in words that hold no credential.

mod kubeconfig;

use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use kube::client::AuthError;
use kube::config::KubeConfigOptions;

const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";
const OF_DISTRIBUTIONS: [&str; 3] = [
    "/etc/rancher/k3s/k3s.yaml",
    "/etc/rancher/rke2/rke2.yaml",
    "/var/lib/k0s/pki/admin.conf",
];

/// The client, and its server as `host:port`.
pub async fn connect(
    kubeconfig: Option<PathBuf>,
    context: Option<&str>,
) -> Result<(kube::Client, String)> {
    let paths = kubeconfig.map_or_else(default_paths, |path| Ok(vec![path]))?;
    let names: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
    load(&paths, context)
        .await
        .with_context(|| format!("cannot use the kubeconfig {}", names.join(":")))
}

async fn load(paths: &[PathBuf], context: Option<&str>) -> Result<(kube::Client, String)> {
    let file = kubeconfig::load(paths, context)?;
    let own_proxy = file
        .clusters
        .iter()
        .find_map(|it| it.cluster.clone()?.proxy_url);
    let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
        .await
        .map_err(|error| plain(&error))?;
    config.proxy_url = (own_proxy.or_else(|| proxy_for(&config.cluster_url)))
        .map(|url| url.parse().context("the proxy's URL is not valid"))
        .transpose()?;
    config.connect_timeout = Some(Duration::from_secs(10));
    config.default_retry = false;
    let authority = config.cluster_url.authority().map_or("", |it| it.as_str());
    let server = authority.rsplit('@').next().unwrap_or_default().to_owned();
    let client = kube::Client::try_from(config).map_err(|error| plain(&error))?;
    Ok((client, server))
}

/// The proxy that kubectl would take from the environment. The client library holds NO_PROXY
/// against the proxy's own address, not the server's.
fn proxy_for(server: &Uri) -> Option<String> {
    let variable = |name: &str| {
        let spellings = [name.to_owned(), name.to_ascii_lowercase()].into_iter();
        spellings.flat_map(std::env::var).find(|it| !it.is_empty())
    };
    let proxy = variable("HTTPS_PROXY")?;
    let direct = variable("NO_PROXY").unwrap_or_default() + ",localhost,127.0.0.0/8,::1";
    // The matcher takes this for all names, and Go for all addresses too.
    if direct.split(',').any(|it| it.trim() == "*") {
        return None;
    }
    let matcher = Matcher::builder().https(&proxy).no(direct).build();
    matcher.intercept(server).map(|_| proxy)
}

fn default_paths() -> Result<Vec<PathBuf>> {
    if let Some(list) = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        // As kubectl does, pass over the listed files that do not exist.
        let listed = std::env::split_paths(&list);
        let found: Vec<_> = listed
            .filter(|path| !matches!(path.try_exists(), Ok(false)))
            .collect();
        ensure!(
            !found.is_empty(),
            "no file of KUBECONFIG={} exists",
            list.display()
        );
        return Ok(found);
    }
    let home = std::env::var_os("HOME").map(|home| Path::new(&home).join(".kube/config"));
    let usual = [ADMIN_CONF.into()].into_iter().chain(home);
    let usual = Vec::from_iter(usual.chain(OF_DISTRIBUTIONS.map(PathBuf::from)));
    let readable = usual.iter().find(|path| File::open(path).is_ok());
    let found = readable.or_else(|| usual.iter().find(|path| path.exists()));
    let found = found.with_context(|| {
        format!(
            "found no kubeconfig in KUBECONFIG, {ADMIN_CONF} or ~/.kube/config, nor one of k3s, RKE2 or k0s; \
             run this on a control-plane node, or set the option kubeconfig"
        )
    })?;
    Ok(vec![found.clone()])
}

fn plain(error: &(dyn Error + 'static)) -> anyhow::Error {
    anyhow!(explain(error))
}

/// The error with its causes. Those that quote a proxy's URL or a credential
/// plugin's output are replaced whole, since the errors around them repeat their text.
pub fn explain(error: &(dyn Error + 'static)) -> String {
    let causes = || std::iter::successors(Some(error), |error| (*error).source());
    if let Some(safe) = causes().find_map(without_secrets) {
        return safe;
    }
    let mut text = String::new();
    for cause in causes().map(ToString::to_string) {
        if !text.contains(&cause) {
            text = if text.is_empty() {
                cause
            } else {
                format!("{text}: {cause}")
            };
        }
    }
    if text.contains("UnsupportedCertVersion") {
        return "a certificate is X.509 version 1, which is not supported; \
                issue it again with an extension, such as extendedKeyUsage"
            .into();
    }
    text.replace("ServiceError: ", "")
        .replace("client error (Connect): ", "")
}

fn without_secrets(error: &(dyn Error + 'static)) -> Option<String> {
    if let Some(
        kube::Error::ProxyProtocolUnsupported { .. } | kube::Error::ProxyProtocolDisabled { .. },
    ) = error.downcast_ref()
    {
        return Some("the proxy's URL is not http, https or socks5".into());
    }
    match error.downcast_ref()? {
        AuthError::AuthExecRun { out, .. } => Some(format!(
            "its credential plugin failed ({}); run the plugin by hand to see why",
            out.status
        )),
        AuthError::AuthExecParse(_) | AuthError::AuthExec(_) | AuthError::ParseTokenKey(_) => {
            Some("its credential plugin gave no valid credential".into())
        }
        _ => None,
    }
}

/// Static glibc would load the host's own name-service libraries, which may crash it.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub fn use_built_in_name_lookup() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both arguments are static C strings, and no thread that looks up names exists yet.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

#[cfg(not(all(target_env = "gnu", target_feature = "crt-static")))]
pub fn use_built_in_name_lookup() {}
