//! Lists and dicts as Python and NumPy print them, which is how pandas and `datasets` write them into a table.

use serde_json::{Map, Number, Value};

/// This is serde_json's limit too.
const MAX_DEPTH: usize = 128;

/// Returns `None` unless all of `text` is one literal.
pub fn parse_literal(text: &str) -> Option<Value> {
    let mut parser = Parser { rest: text };
    let value = parser.value(MAX_DEPTH)?;
    parser.rest.trim().is_empty().then_some(value)
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    /// Moves past `prefix` and the white space before it, if it comes next.
    fn skip(&mut self, prefix: &str) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(prefix) else { return false };
        self.rest = rest;
        true
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        let depth = depth.checked_sub(1)?;
        if self.skip("[") {
            self.list("]", depth)
        } else if self.skip("(") {
            self.list(")", depth)
        } else if self.skip("{") {
            self.dict(depth)
        } else if self.skip("array(") {
            let list = self.value(depth)?;
            // What follows the list is its `dtype`.
            (_, self.rest) = self.rest.split_once(')')?;
            Some(list)
        } else if self.skip("'") {
            self.string('\'').map(Value::String)
        } else if self.skip("\"") {
            self.string('"').map(Value::String)
        } else {
            self.word()
        }
    }

    fn list(&mut self, end: &str, depth: usize) -> Option<Value> {
        let mut items = Vec::new();
        while !self.skip(end) {
            items.push(self.value(depth)?);
            // NumPy prints no commas.
            self.skip(",");
        }
        Some(items.into())
    }

    fn dict(&mut self, depth: usize) -> Option<Value> {
        let mut fields = Map::new();
        while !self.skip("}") {
            let Value::String(key) = self.value(depth)? else { return None };
            if !self.skip(":") {
                return None;
            }
            fields.insert(key, self.value(depth)?);
            self.skip(",");
        }
        Some(fields.into())
    }

    fn string(&mut self, quote: char) -> Option<String> {
        let mut text = String::new();
        loop {
            match self.character()? {
                '\\' => text.push(self.escape()?),
                found if found == quote => return Some(text),
                found => text.push(found),
            }
        }
    }

    fn character(&mut self) -> Option<char> {
        let found = self.rest.chars().next()?;
        self.rest = &self.rest[found.len_utf8()..];
        Some(found)
    }

    /// These are all the escapes that `repr` writes.
    fn escape(&mut self) -> Option<char> {
        let digits = match self.character()? {
            'n' => return Some('\n'),
            'r' => return Some('\r'),
            't' => return Some('\t'),
            itself @ ('\\' | '\'' | '"') => return Some(itself),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return None,
        };
        let (code, rest) = self.rest.split_at_checked(digits)?;
        self.rest = rest;
        char::from_u32(u32::from_str_radix(code, 16).ok()?)
    }

    fn word(&mut self) -> Option<Value> {
        let is_in_word = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
        let (word, rest) = self.rest.split_at(self.rest.find(|c| !is_in_word(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        match word {
            "None" | "nan" => Some(Value::Null),
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            // NumPy prints 2.0 as `2.`.
            _ => word.parse().ok().or_else(|| Number::from_f64(word.parse().ok()?)).map(Value::Number),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The texts are what pandas wrote for lists, and for the arrays that Arrow gives it.
    #[test]
    fn cells_of_pandas_read_as_their_values() {
        let escaped =
            r#"[{'content': 'It\'s "a"\n\x1b\u200b é \\ \U000e0001', 'w': None}, {'content': "It's"}]"#;
        let content = "It's \"a\"\n\u{1b}\u{200b} é \\ \u{e0001}";
        for (text, want) in [
            (escaped, json!([{ "content": content, "w": null }, { "content": "It's" }])),
            (
                "[{'c': array([{'a': 1.5}, {'a': 2.0}], dtype=object)}\n {'w': True}]",
                json!([{ "c": [{ "a": 1.5 }, { "a": 2.0 }] }, { "w": true }]),
            ),
            ("[  1  22 -100]", json!([1, 22, -100])),
            ("[('a', 'b')]", json!([["a", "b"]])),
        ] {
            assert_eq!(parse_literal(text), Some(want));
        }
    }

    #[test]
    fn fuzzed_literals_that_are_json_too_have_its_value() {
        let seeds = [
            &br#"[{'a': 'It\'s \x1b\u200b\U000e0001', 'b': array([1.5, 2. ], dtype=object)} {'c': (None, True)}]"#[..],
            br#"[{"a": "\u00e9\n\"", "b": [1, -2.5e3, {}]}, []]"#,
        ];
        crate::fuzz::fuzz(&seeds, |input| {
            let text = String::from_utf8_lossy(input);
            if let (Some(literal), Ok(json)) = (parse_literal(&text), serde_json::from_str::<Value>(&text)) {
                assert_eq!(literal, json);
            }
        });
    }

    #[test]
    fn other_text_is_no_literal() {
        let deep = "[".repeat(100_000);
        for text in
            ["[1 2 ... 9]", "[a]", "['a'] b", "['a", "{1: 2}", r"['\x1é']", r"['\ud800']", "[,]", &deep]
        {
            assert_eq!(parse_literal(text), None, "{text:.20}");
        }
    }
}
