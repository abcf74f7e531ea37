//! Lists, read a page at a time, so that memory follows what is kept.

use anyhow::Result;
use http::Method;
use serde_json::Value;

use super::fields::Fields;
use super::{Api, JSON, MOST_CONFLICTS, Reading};
use crate::cluster::objects::Object;

/// A server that cannot leave out the rest sends whole objects.
const METADATA: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

#[derive(Default)]
pub struct Query<'a> {
    pub selectors: &'a [(&'a str, &'a str)],
    /// As `Fields::new` takes them. By default all.
    pub fields: &'a [&'a str],
    pub only_metadata: bool,
}

impl Api {
    /// All fields of all items, each passed through `slim`.
    pub fn list(
        &self,
        path: &str,
        selectors: &[(&str, &str)],
        slim: fn(&mut Value),
    ) -> Result<Vec<Value>> {
        let query = Query {
            selectors,
            ..Query::default()
        };
        self.select(path, &query, |mut item| {
            slim(&mut item);
            Some(item)
        })
    }

    /// What `keep` makes of each item. Empty where the server has no such resource.
    pub fn select(
        &self,
        path: &str,
        query: &Query,
        keep: impl Fn(Value) -> Option<Value>,
    ) -> Result<Vec<Value>> {
        let (accept, limit) = match query.only_metadata {
            true => (METADATA, "500"),
            false => (JSON, "100"),
        };
        let fields = Fields::new(query.fields).in_page();
        let reading = Reading { accept, fields };
        let (mut items, mut next, mut restarts) = (Vec::new(), String::new(), 0);
        loop {
            let url = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(query.selectors)
                .extend_pairs([("limit", limit), ("continue", &next)])
                .finish();
            let url = format!("{path}?{url}");
            let reply = self.exchange(self.patience, Method::GET, &url, None, &reading)?;
            if reply.status == 410 && restarts < MOST_CONFLICTS {
                // The server no longer has the moment that the earlier pages were from.
                (items, next, restarts) = (Vec::new(), String::new(), restarts + 1);
                continue;
            }
            if reply.status == 404 && next.is_empty() {
                return Ok(items);
            }
            let mut page = reply.success()?;
            if let Value::Array(found) = page["items"].take() {
                items.extend(found.into_iter().filter_map(&keep));
            }
            next = page.text("/metadata/continue").to_owned();
            if next.is_empty() {
                return Ok(items);
            }
        }
    }
}
