//! Parsing only some fields of a reply. Most of a large cluster's bytes are in fields that nothing
//! reads, and parsed they would take ten times their size.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// The keys to keep, each with those to keep of its value. With none, all is kept.
#[derive(Default)]
pub struct Fields<'a>(BTreeMap<&'a str, Fields<'a>>);

impl<'a> Fields<'a> {
    /// A path is its keys with spaces between, since labels hold dots and slashes. It goes through
    /// lists: `spec containers name`.
    pub fn new(paths: &[&'a str]) -> Self {
        let mut root = Self::default();
        for path in paths {
            let keys = path.split(' ');
            keys.fold(&mut root, |parent, key| parent.0.entry(key).or_default());
        }
        root
    }

    /// For a page of a list of such objects.
    pub fn in_page(self) -> Self {
        Self([("metadata", Self::default()), ("items", self)].into())
    }

    pub fn parse(&self, json: &[u8]) -> serde_json::Result<Value> {
        self.deserialize(&mut serde_json::Deserializer::from_slice(json))
    }
}

impl<'de> DeserializeSeed<'de> for &Fields<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<Value, D::Error> {
        match self.0.is_empty() {
            true => Value::deserialize(source),
            false => source.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for &Fields<'_> {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object or a list")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| list.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Value, A::Error> {
        let mut kept = Map::new();
        while let Some(key) = object.next_key::<String>()? {
            if let Some(fields) = self.0.get(key.as_str()) {
                kept.insert(key, object.next_value_seed(fields)?);
            } else {
                object.next_value::<IgnoredAny>()?;
            }
        }
        Ok(kept.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn only_the_named_fields_are_kept_and_a_damaged_reply_is_an_error() {
        let fields = Fields::new(&["a b", "a x.io/c d", "whole", "none b"]);
        let given = json!({
            "a": [{"b": 1, "z": [{"b": 2}]}, {"x.io/c": {"d": null, "z": "\""}}],
            "whole": {"z": [true]},
            "none": null,
            "z\"": {"a": 1},
        });
        let kept =
            json!({"a": [{"b": 1}, {"x.io/c": {"d": null}}], "whole": {"z": [true]}, "none": null});
        let text = given.to_string();
        assert_eq!(fields.parse(text.as_bytes()).unwrap(), kept);
        assert_eq!(Fields::new(&[]).parse(text.as_bytes()).unwrap(), given);
        for damaged in [&text[..text.len() - 1], "<html>", r#"{"a": 1}"#] {
            assert!(fields.parse(damaged.as_bytes()).is_err(), "{damaged}");
        }
    }
}
