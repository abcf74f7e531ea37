//! A blocking client, with retries and paging. It knows nothing of kube-proxy.

mod connect;
mod list;

use std::cell::Cell;
use std::fmt;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::Method;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::objects::ObjectRef;
use crate::ansible::trace;
pub use list::Query;

pub const JSON: &str = "application/json";
pub const MOST_CONFLICTS: u32 = 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_PATIENCE: Duration = Duration::from_secs(30);

pub struct Api {
    client: kube::Client,
    runtime: tokio::runtime::Runtime,
    /// Its host and port.
    pub server: String,
    /// How long one request is tried again for.
    patience: Duration,
    /// By how many seconds the server's clock was ahead of this host's in its last reply.
    pub clock_offset: Cell<i64>,
}

/// The kubeconfig's user may not do that. It holds the server's words.
#[derive(Debug)]
pub struct Forbidden(String);

/// No reply came, so another host may have better luck.
#[derive(Debug)]
pub struct Unreachable(pub String);

/// The server is overloaded or broken, and another may not be. It holds the whole message.
#[derive(Debug)]
pub struct Unavailable(pub String);

impl fmt::Display for Unavailable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl fmt::Display for Forbidden {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let said = &self.0;
        write!(
            out,
            "{said} (403); grant that, or use an administrator's kubeconfig"
        )
    }
}

impl fmt::Display for Unreachable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "cannot reach the API server at {}", self.0)
    }
}

pub struct Response {
    pub status: u16,
    retry_after: Option<Duration>,
    body: Vec<u8>,
    request: String,
}

impl Response {
    /// The Status that a failure comes with. Null if it has none.
    pub fn failure(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn success<T: DeserializeOwned>(self) -> Result<T> {
        let (status, request) = (self.status, &self.request);
        if matches!(status, 200..=299) {
            let foreign = || format!("the reply to {request} is not a Kubernetes API server's");
            ensure!(self.body.trim_ascii_start().starts_with(b"{"), foreign());
            return serde_json::from_slice(&self.body).with_context(foreign);
        }
        let failure = self.failure();
        let said = failure["message"].as_str().unwrap_or("no reason given");
        let answered = || format!("the API server answered {status} to {request}: {said}");
        match status {
            401 => bail!(
                "the API server does not accept the kubeconfig's credentials (401); \
                 its certificate or token may have expired, or be another cluster's"
            ),
            403 => bail!(Forbidden(said.to_owned())),
            429 | 500.. => bail!(Unavailable(answered())),
            _ => bail!(answered()),
        }
    }

    pub fn unless_missing<T: DeserializeOwned>(self) -> Result<Option<T>> {
        match self.status {
            404 => Ok(None),
            _ => self.success().map(Some),
        }
    }
}

impl Api {
    pub fn connect(
        kubeconfig: Option<PathBuf>,
        context: Option<&str>,
        patience: Duration,
    ) -> Result<Self> {
        connect::use_built_in_name_lookup();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let (client, server) = runtime.block_on(connect::connect(kubeconfig, context))?;
        Ok(Self {
            client,
            runtime,
            server,
            patience: patience.min(LONGEST_PATIENCE),
            clock_offset: Cell::new(0),
        })
    }

    pub fn version(&self) -> Result<String> {
        let reply: Value = self.request(Method::GET, "/version", None)?.success()?;
        let version = reply["gitVersion"].as_str().map(str::to_owned);
        version.with_context(|| format!("{} is not a Kubernetes API server", self.server))
    }

    pub fn get<T: DeserializeOwned>(&self, target: &ObjectRef) -> Result<Option<T>> {
        self.request(Method::GET, &target.path(), None)?
            .unless_missing()
    }

    pub fn request(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Response> {
        self.exchange(self.patience, method, path, body, JSON)
    }

    /// Sending twice is safe: a repeated write ends in a conflict, and its caller looks again.
    pub fn exchange(
        &self,
        patience: Duration,
        method: Method,
        path: &str,
        body: Option<&Value>,
        accept: &str,
    ) -> Result<Response> {
        let deadline = Instant::now() + patience;
        let mut pause = Duration::from_millis(100);
        loop {
            let outcome = self.runtime.block_on(async {
                let reply =
                    tokio::time::timeout(REQUEST_TIMEOUT, self.send(&method, path, body, accept));
                let late = |_| Err(anyhow!("no reply in {} s", REQUEST_TIMEOUT.as_secs()));
                reply.await.unwrap_or_else(late)
            });
            let may_pass = match &outcome {
                Ok(reply) if reply.status == 409 => {
                    matches!(method, Method::PATCH | Method::DELETE)
                }
                Ok(reply) => matches!(reply.status, 429 | 500..),
                Err(error) if is_about_trust(error) => bail!(
                    "cannot authenticate with the API server at {}: {error}; \
                     check the kubeconfig's certificate authority and credentials",
                    self.server
                ),
                Err(_) => true,
            };
            let left = deadline.saturating_duration_since(Instant::now());
            if !may_pass || left.is_zero() {
                return outcome.with_context(|| Unreachable(self.server.clone()));
            }
            let status = outcome.as_ref().map(|reply| reply.status).ok();
            trace::note(format_args!(
                "{method} {path} is tried again, after status {status:?}"
            ));
            let asked = outcome.ok().and_then(|reply| reply.retry_after);
            sleep(asked.unwrap_or_default().max(pause).min(left));
            pause = (pause * 2).min(Duration::from_secs(4));
        }
    }

    async fn send(
        &self,
        method: &Method,
        path: &str,
        body: Option<&Value>,
        accept: &str,
    ) -> Result<Response> {
        let content_type = match *method {
            Method::PATCH => "application/merge-patch+json",
            _ => JSON,
        };
        let bytes = body.map(Value::to_string).unwrap_or_default().into_bytes();
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("accept", accept)
            .header("content-type", content_type)
            .header("user-agent", concat!("unproxy/", env!("CARGO_PKG_VERSION")))
            .body(bytes.into())?;
        let explained = |error: kube::Error| anyhow!(connect::explain(&error));
        let response = self.client.send(request).await.map_err(explained)?;
        let (head, body) = response.into_parts();
        let bytes = body.collect_bytes().await.map_err(explained)?;
        if let Some(date) = head.headers.get("date")
            && let Ok(date) = DateTimeParser::new().parse_timestamp(date)
        {
            let offset = date.as_second() - Timestamp::now().as_second();
            self.clock_offset.set(offset);
        }
        let retry_after = head.headers.get("retry-after");
        Ok(Response {
            status: head.status.as_u16(),
            retry_after: retry_after
                .and_then(|seconds| seconds.to_str().ok()?.parse().ok())
                .map(Duration::from_secs),
            body: bytes.into(),
            request: format!("{method} {}", path.split('?').next().unwrap_or(path)),
        })
    }
}

/// The TLS layers hand their errors up as text only.
fn is_about_trust(error: &anyhow::Error) -> bool {
    let text = error.to_string();
    ["certificate", "fatal alert", "credential"]
        .iter()
        .any(|word| text.contains(word))
}
