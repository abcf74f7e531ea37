//! Lists, read a page at a time, so that memory follows what is kept.

use anyhow::Result;
use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Api, JSON, MOST_CONFLICTS};

/// A server that cannot leave out the rest sends whole objects.
const METADATA: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

#[derive(Default)]
pub struct Query<'a> {
    pub labels: Option<&'a str>,
    /// A field, and the value that it must have.
    pub field: Option<(&'a str, &'a str)>,
    pub only_metadata: bool,
}

#[derive(Deserialize)]
struct Page<T> {
    #[serde(default)]
    metadata: ListMeta,
    items: Option<Vec<T>>,
}

impl<'a> Query<'a> {
    pub fn labelled(labels: &'a str) -> Self {
        Self {
            labels: Some(labels),
            ..Self::default()
        }
    }
}

impl Api {
    /// Empty where the server has no such resource.
    pub fn list<T: DeserializeOwned>(&self, path: &str, query: &Query) -> Result<Vec<T>> {
        self.select(path, query, Some)
    }

    /// What `keep` makes of each item.
    pub fn select<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &Query,
        keep: impl Fn(T) -> Option<T>,
    ) -> Result<Vec<T>> {
        let (accept, limit) = match query.only_metadata {
            true => (METADATA, "500"),
            false => (JSON, "100"),
        };
        let field = query.field.map(equals);
        let (mut items, mut next, mut restarts) = (Vec::new(), None::<String>, 0);
        loop {
            let parameters = [
                ("labelSelector", query.labels),
                ("fieldSelector", field.as_deref()),
                ("limit", Some(limit)),
                ("continue", next.as_deref()),
            ];
            let url = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(parameters.iter().filter_map(|it| Some((it.0, it.1?))))
                .finish();
            let url = format!("{path}?{url}");
            let reply = self.exchange(self.patience, Method::GET, &url, None, accept)?;
            if reply.status == 410 && restarts < MOST_CONFLICTS {
                // The server no longer has the moment that the earlier pages were from.
                (items, next, restarts) = (Vec::new(), None, restarts + 1);
                continue;
            }
            if reply.status == 404 && next.is_none() {
                return Ok(items);
            }
            let page: Page<T> = reply.success()?;
            items.extend(page.items.into_iter().flatten().filter_map(&keep));
            next = page.metadata.continue_.filter(|token| !token.is_empty());
            if next.is_none() {
                return Ok(items);
            }
        }
    }
}

/// A Node's name may come from an inventory, and hold any character.
fn equals((field, value): (&str, &str)) -> String {
    let escaped = value
        .replace('\\', r"\\")
        .replace(',', r"\,")
        .replace('=', r"\=");
    format!("{field}={escaped}")
}
