//! Writes Jinja templates from Python's format strings.
//!
//! Fixed text goes into string literals, where neither braces nor white space mean anything to Jinja.

pub use crate::data::column_expression as column;

pub fn literal(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

pub fn print(expression: &str) -> String {
    format!("{{{{ {expression} }}}}")
}

/// A template that prints `text` as it is.
pub fn fixed(text: &str) -> String {
    if text.contains('{') { print(&literal(text)) } else { text.to_owned() }
}

pub fn when(condition: &str, then: &str) -> String {
    format!("{{% if {condition} %}}{then}{{% endif %}}")
}

pub fn either(condition: &str, then: &str, otherwise: &str) -> String {
    when(condition, &format!("{then}{{% else %}}{otherwise}"))
}

/// A template for what Python's `format` gives, where `fields` has each name with its expression.
///
/// Returns `None` if the format has another field, or a brace without its partner.
pub fn from_format(format: &str, fields: &[(&str, &str)]) -> Option<String> {
    let mut parts = Vec::new();
    let mut text = String::new();
    let mut rest = format;
    while let Some(brace) = rest.find(['{', '}']) {
        text += &rest[..brace];
        rest = &rest[brace..];
        if rest.starts_with("{{") || rest.starts_with("}}") {
            text += &rest[..1];
            rest = &rest[2..];
            continue;
        }
        let (name, after) = rest.strip_prefix('{')?.split_once('}')?;
        let (_, expression) = fields.iter().find(|(field, _)| *field == name)?;
        if !text.is_empty() {
            parts.push(literal(&std::mem::take(&mut text)));
        }
        parts.push((*expression).to_owned());
        rest = after;
    }
    text += rest;
    if !text.is_empty() || parts.is_empty() {
        parts.push(literal(&text));
    }
    Some(print(&parts.join(" ~ ")))
}

/// As [`from_format`], for a format of this program's own tables.
pub fn from_own_format(format: &str, fields: &[(&str, &str)]) -> String {
    from_format(format, fields).expect("the tables' formats have only the fields that they are given")
}
