//! Arguments that a template writes one by one, such as `<parameter=city>Oslo</parameter>` or `city="Oslo"`.

use std::sync::LazyLock;

use fancy_regex::Regex;
use serde_json::{Map, Value, json};

use super::markup::{Joint, Joints, after, between};
use crate::data::layout::parse_literal;

pub const LAST_VALUE: &str = "314159";

/// The arguments by which the markup is learned.
pub fn probe() -> Value {
    json!({ "zqa": "zqx", "zqb": 271_828, "zqc": 314_159 })
}

pub struct Pairs {
    /// What stands between the tool's name and the first key.
    opening: String,
    /// What stands between a key and its value: for text, and for anything else.
    before_text: String,
    before_other: String,
    /// What closes a text, if anything.
    quote: String,
    separator: String,
    /// What follows the name of a call without arguments.
    without_arguments: Joints,
}

impl Pairs {
    /// `text` follows the name of a call with the arguments of [`probe`].
    pub fn learn(text: &str, without_arguments: Joints) -> Option<Self> {
        let separator = between(text, "271828", "zqc")?;
        Some(Self {
            opening: text.split_once("zqa")?.0.to_owned(),
            before_text: between(text, "zqa", "zqx")?.to_owned(),
            before_other: between(text, "zqb", "271828")?.to_owned(),
            quote: between(text, "zqx", "zqb")?.strip_suffix(separator)?.to_owned(),
            separator: separator.to_owned(),
            without_arguments,
        })
    }

    /// `text` follows the tool's name. `schema` has the tool's `properties`.
    pub fn read<'t>(&self, text: &'t str, joints: &Joints, schema: &Value) -> Option<(Value, Joint<'t>)> {
        let mut arguments = Map::new();
        if let Some(joint) = self.without_arguments.read(text) {
            return Some((arguments.into(), joint));
        }
        let mut rest = after(text, &self.opening)?;
        loop {
            let (key, is_quoted, value_on) = self.read_key(rest)?;
            let (value, following) = self.read_value(value_on, is_quoted, joints, &schema[key])?;
            arguments.insert(key.to_owned(), value);
            match joints.read(following) {
                Some(joint) => return Some((arguments.into(), joint)),
                None => rest = after(following, &self.separator)?,
            }
        }
    }

    /// Returns the key, whether the markup shows that its value is text, and all from the value on.
    fn read_key<'t>(&self, text: &'t str) -> Option<(&'t str, bool, &'t str)> {
        let text = text.trim_start();
        let (key, rest) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && !"_-. ".contains(c))?);
        let past = |markup: &str| {
            let value_on = after(rest, markup)?;
            // The value's own white space stays.
            Some(value_on.strip_prefix(&markup[markup.trim_end().len()..]).unwrap_or(value_on))
        };
        match past(&self.before_text).filter(|_| self.before_text != self.before_other) {
            Some(value_on) => Some((key.trim_end(), true, value_on)),
            None => Some((key.trim_end(), false, past(&self.before_other)?)),
        }
    }

    fn read_value<'t>(
        &self,
        text: &'t str,
        is_quoted: bool,
        joints: &Joints,
        schema: &Value,
    ) -> Option<(Value, &'t str)> {
        let quote = if is_quoted { &self.quote[..] } else { "" };
        let mut splits = text.char_indices().map(|(at, _)| at).chain([text.len()]).filter_map(|at| {
            let following = text[at..].strip_prefix(quote)?;
            let is_end = after(following, &self.separator).is_some() || joints.read(following).is_some();
            (is_end && !following.starts_with(char::is_whitespace)).then_some((&text[..at], following))
        });
        if is_quoted && ["\"", "'"].contains(&quote) {
            // A quote may be escaped, and then only looks like the text's end.
            let mut splits = splits
                .filter(|(value, _)| (value.len() - value.trim_end_matches('\\').len()).is_multiple_of(2));
            let (value, following) = splits.next()?;
            return Some((
                parse_literal(&format!("{quote}{value}{quote}")).unwrap_or_else(|| value.into()),
                following,
            ));
        }
        if self.before_text != self.before_other && !is_quoted {
            // A list or an object has separators of its own.
            return splits.find_map(|(value, following)| Some((self.parse(value)?, following)));
        }
        let (value, following) = splits.next()?;
        let padding = &self.separator[..self.separator.len() - self.separator.trim_start().len()];
        let value = if quote.is_empty() { value.strip_suffix(padding).unwrap_or(value) } else { value };
        let parsed = if is_quoted || allows_text(schema, value) { None } else { self.parse(value) };
        Some((parsed.unwrap_or_else(|| value.into()), following))
    }

    /// Templates write JSON, Python's literals, or JSON with bare keys and with quotes of their own.
    fn parse(&self, value: &str) -> Option<Value> {
        static BARE_KEY: LazyLock<Option<Regex>> =
            LazyLock::new(|| Regex::new(r"([{,]\s*)([\w.-]+)\s*:").ok());
        if let Some(parsed) = serde_json::from_str(value).ok().or_else(|| parse_literal(value)) {
            return Some(parsed);
        }
        if self.quote.is_empty() {
            return None;
        }
        let mut json = String::new();
        for (index, part) in value.split(&self.quote).enumerate() {
            match index % 2 {
                0 => json += &BARE_KEY.as_ref()?.try_replacen(part, 0, "$1\"$2\":").ok()?,
                _ => json += &Value::from(part).to_string(),
            }
        }
        serde_json::from_str(&json).ok()
    }
}

/// Where the markup does not tell text from a number, the tool's schema does.
fn allows_text(schema: &Value, value: &str) -> bool {
    let has_type = |wanted: &str| {
        let options = schema["anyOf"].as_array().into_iter().flatten().chain([schema]);
        let mut types = options.map(|option| &option["type"]);
        types.any(|given| {
            given == wanted || given.as_array().is_some_and(|list| list.iter().any(|one| one == wanted))
        })
    };
    has_type("string") && !(has_type("null") && ["null", "None"].contains(&value))
}
