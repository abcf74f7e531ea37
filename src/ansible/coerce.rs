//! Ansible converts nothing for a binary module: ad-hoc and templated values arrive as strings.

use serde_json::Value;

use super::spec::{Kind, Opt};

const OMITTED: &str = "__omit_place_holder__";
const LONGEST_QUOTE: usize = 80;

/// The value in its proper type, null for "not set", or all that is wrong with it.
pub fn coerce(kind: Kind, value: &Value) -> Result<Value, Vec<String>> {
    if is_unset(kind, value) {
        return Ok(Value::Null);
    }
    let scalar = match kind {
        Kind::List(check) => return list(value, |word| check(word).map(|()| word.into())),
        Kind::ChoiceList(choices) => return list(value, |word| choice(word, choices)),
        Kind::Data => Ok(true.into()),
        Kind::Bool => text(value).and_then(|word| boolean(&word)),
        Kind::Int(least, most) => text(value).and_then(|word| integer(&word, least, most)),
        Kind::Text | Kind::Path => text(value).map(Value::from),
        Kind::Choice(choices) => text(value).and_then(|word| choice(&word, choices)),
    };
    scalar.map_err(|problem| vec![format!("{} {problem}", quote(value))])
}

/// Null where there is none. A list's default is written `[]` where it is the empty list.
pub fn default_value(option: &Opt) -> Value {
    match option.default {
        "" => Value::Null,
        text => coerce(option.kind, &text.into()).expect("a default is a valid value"),
    }
}

/// A value as it appears in a message, cut short if it is long.
pub fn quote(value: &Value) -> String {
    let shown = value.to_string();
    match shown.char_indices().nth(LONGEST_QUOTE) {
        Some((end, _)) => format!("{}...", &shown[..end]),
        None => shown,
    }
}

fn is_unset(kind: Kind, value: &Value) -> bool {
    match value.as_str().map(str::trim) {
        // `{{ [] | join(',') }}` is a list of nothing, and "not set" may mean everything.
        Some("") => !matches!(kind, Kind::List(_) | Kind::ChoiceList(_)),
        Some("null") => !matches!(kind, Kind::Text | Kind::Path),
        Some(word) => word.starts_with(OMITTED),
        None => value.is_null(),
    }
}

fn text(value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        _ => Err("is not a single value".into()),
    }
}

fn boolean(word: &str) -> Result<Value, String> {
    match word.to_ascii_lowercase().as_str() {
        "y" | "yes" | "on" | "1" | "1.0" | "true" | "t" => Ok(true.into()),
        "n" | "no" | "off" | "0" | "0.0" | "false" | "f" => Ok(false.into()),
        _ => Err("is not true or false".into()),
    }
}

fn integer(word: &str, least: u64, most: u64) -> Result<Value, String> {
    // Division in a template gives "30.0".
    match word.strip_suffix(".0").unwrap_or(word).parse::<u64>() {
        Ok(number) if (least..=most).contains(&number) => Ok(number.into()),
        _ => Err(format!("is not a whole number from {least} to {most}")),
    }
}

fn choice(word: &str, choices: &[&str]) -> Result<Value, String> {
    match choices
        .iter()
        .find(|choice| choice.eq_ignore_ascii_case(word))
    {
        Some(choice) => Ok((*choice).into()),
        None => Err(format!("is not one of {}", choices.join(", "))),
    }
}

fn list(value: &Value, item: impl Fn(&str) -> Result<Value, String>) -> Result<Value, Vec<String>> {
    let (mut items, mut problems) = (Vec::new(), Vec::new());
    for word in words(value).map_err(|problem| vec![format!("{} {problem}", quote(value))])? {
        match item(&word) {
            Ok(item) => items.push(item),
            Err(problem) => problems.push(format!("{} {problem}", quote(&word.into()))),
        }
    }
    if problems.is_empty() {
        Ok(items.into())
    } else {
        Err(problems)
    }
}

fn words(value: &Value) -> Result<Vec<String>, String> {
    match value {
        Value::Null => Ok(Vec::new()),
        Value::Array(items) => Ok(items
            .iter()
            .map(words)
            .collect::<Result<Vec<_>, _>>()?
            .concat()),
        Value::Object(_) => Err("is not a list of words".into()),
        _ => Ok(split(&text(value)?)),
    }
}

/// Splits `a,b`, `a b`, and a list that was printed as JSON or by Python. No option's words hold
/// a comma, a quote or a space. Brackets that are left over reach the item's check, and fail it.
fn split(text: &str) -> Vec<String> {
    let unbracketed = text
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    let unquote = |word: &'_ str| {
        let inner = ['"', '\'']
            .iter()
            .find_map(|q| word.strip_prefix(*q)?.strip_suffix(*q));
        inner.unwrap_or(word).to_owned()
    };
    unbracketed
        .unwrap_or(text)
        .split(|letter: char| letter == ',' || letter.is_whitespace())
        .map(unquote)
        .filter(|word| !word.is_empty() && !word.starts_with(OMITTED))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn lists_read_the_same_in_every_form() {
        let forms = [
            json!(["a", "b"]),
            json!("a,b"),
            json!("a, b,"),
            json!("a\nb\n"),
            json!(r#"["a","b"]"#),
            json!(" ['a', 'b']"),
            json!("[a, b]"),
            json!(["a", "__omit_place_holder__1f", null, "", ["b"]]),
        ];
        for form in forms {
            assert_eq!(
                coerce(Kind::List(|_| Ok(())), &form),
                Ok(json!(["a", "b"])),
                "{form}"
            );
        }
    }

    #[test]
    fn a_bracketed_address_is_not_a_list() {
        let read = coerce(Kind::List(|_| Ok(())), &json!("[fd00::1]:443,[fd00::2]:80"));
        assert_eq!(read, Ok(json!(["[fd00::1]:443", "[fd00::2]:80"])));
    }

    #[test]
    fn scalars_may_be_strings() {
        for (kind, given, wanted) in [
            (Kind::Bool, json!("Yes"), json!(true)),
            (Kind::Bool, json!("False"), json!(false)),
            (Kind::Bool, json!(0), json!(false)),
            (Kind::Bool, json!(""), json!(null)),
            (Kind::List(|_| Ok(())), json!(" "), json!([])),
            (Kind::ChoiceList(&["a"]), json!(""), json!([])),
            (Kind::Int(0, 99), json!(" 5"), json!(5)),
            (Kind::Int(0, 99), json!(30.0), json!(30)),
            (Kind::Int(0, 99), json!("null"), json!(null)),
            (Kind::Choice(&["ipvs"]), json!("IPVS"), json!("ipvs")),
        ] {
            assert_eq!(coerce(kind, &given), Ok(wanted), "{given}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for (kind, given) in [
            (Kind::Bool, json!("maybe")),
            (Kind::Bool, json!(2)),
            (Kind::Int(0, 99), json!(-1)),
            (Kind::Int(0, 99), json!(100)),
            (Kind::Int(0, 99), json!("1.5")),
            (Kind::Text, json!(["a"])),
            (Kind::ChoiceList(&["a"]), json!("['a'")),
            (Kind::ChoiceList(&["a"]), json!({"a": 1})),
        ] {
            assert!(coerce(kind, &given).is_err(), "{given}");
        }
    }
}
