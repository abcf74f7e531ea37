//! Calico's selector language, such as `has(a) && b in {'x', 'y'}`.

use crate::cluster::objects::Node;

/// The text is anyone's, and the parser recurses.
const DEEPEST: usize = 100;

/// As in Felix, an empty or invalid selector picks nothing.
pub fn picks(selector: &str, node: &Node) -> bool {
    let mut parser = Parser {
        rest: selector,
        node,
    };
    parser.any(0) == Some(true) && parser.rest.trim().is_empty()
}

/// Evaluates as it reads. `None` is a syntax error.
struct Parser<'a> {
    rest: &'a str,
    node: &'a Node,
}

impl<'a> Parser<'a> {
    fn any(&mut self, depth: usize) -> Option<bool> {
        let mut holds = self.all(depth)?;
        while self.take("||") {
            holds |= self.all(depth)?;
        }
        Some(holds)
    }

    fn all(&mut self, depth: usize) -> Option<bool> {
        let mut holds = self.term(depth)?;
        while self.take("&&") {
            holds &= self.term(depth)?;
        }
        Some(holds)
    }

    fn term(&mut self, depth: usize) -> Option<bool> {
        let holds = if depth > DEEPEST {
            return None;
        } else if self.take("!") {
            return self.term(depth + 1).map(|holds| !holds);
        } else if self.take("(") {
            self.any(depth + 1)?
        } else if self.take("has(") {
            self.node.label(self.label()?).is_some()
        } else if self.take("all(") || self.take("global(") {
            true
        } else {
            return self.comparison();
        };
        self.take(")").then_some(holds)
    }

    fn comparison(&mut self) -> Option<bool> {
        let value = self.node.label(self.label()?);
        let test =
            |test: fn(&str, &str) -> bool, text| value.is_some_and(|value| test(value, text));
        Some(if self.take("==") {
            value == Some(self.string()?)
        } else if self.take("!=") {
            value != Some(self.string()?)
        } else if self.take("contains") {
            test(|value, part| value.contains(part), self.string()?)
        } else if self.take("starts") {
            self.take("with").then_some(())?;
            test(|value, part| value.starts_with(part), self.string()?)
        } else if self.take("ends") {
            self.take("with").then_some(())?;
            test(|value, part| value.ends_with(part), self.string()?)
        } else {
            let is_negated = self.take("not");
            (self.take("in") && self.take("{")).then_some(())?;
            let mut is_listed = false;
            while let Some(item) = self.string() {
                is_listed |= value == Some(item);
                if !self.take(",") {
                    break;
                }
            }
            self.take("}").then_some(is_listed != is_negated)?
        })
    }

    fn take(&mut self, token: &str) -> bool {
        let rest = self.rest.trim_start_matches([' ', '\t']);
        self.rest = rest.strip_prefix(token).unwrap_or(rest);
        self.rest.len() < rest.len()
    }

    fn label(&mut self) -> Option<&'a str> {
        let text = self.rest.trim_start_matches([' ', '\t']);
        let belongs = |letter: char| letter.is_ascii_alphanumeric() || "_./-".contains(letter);
        self.rest = text.trim_start_matches(belongs);
        Some(&text[..text.len() - self.rest.len()]).filter(|it| !it.is_empty())
    }

    fn string(&mut self) -> Option<&'a str> {
        let quote = ["'", "\""].into_iter().find(|quote| self.take(quote))?;
        let (text, rest) = self.rest.split_once(quote)?;
        self.rest = rest;
        Some(text)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_operator_is_read_and_a_mistake_picks_nothing() {
        let labels = serde_json::json!({"a.io/zone": "west-1", "gpu": "", "hash": "x"});
        let node = serde_json::json!({"metadata": {"labels": labels}});
        let node = serde_json::from_value(node).unwrap();
        let picking = [
            "all()",
            "a.io/zone == 'west-1'",
            "hash==\"x\"",
            "none != 'x'",
            "has( gpu ) && !has(none)",
            "a.io/zone in {'east', \"west-1\",}",
            "none not in {'x'}",
            "a.io/zone starts with 'we' && a.io/zone ends with '1' && a.io/zone contains 'st'",
            "has(gpu) || has(none) && has(none)",
            "!!(has(none) || gpu == '')",
        ];
        let deep = "(".repeat(100_000);
        let not_picking = [
            "",
            "!all()",
            "none == ''",
            "none contains ''",
            "hash in {}",
            "hash not in {'x'}",
            "(has(gpu) || has(none)) && has(none)",
            "hash = 'x'",
            "hash == x",
            "hash == 'x",
            "all() || ",
            "all())",
            &deep,
        ];
        for selector in picking {
            assert!(super::picks(selector, &node), "{selector}");
        }
        for selector in not_picking {
            assert!(!super::picks(selector, &node), "{selector}");
        }
    }
}
