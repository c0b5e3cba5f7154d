//! Fills the templates, which escape all that they print except the charts.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior, Value, context};
use serde::Serialize;

use super::numbers;
use crate::error::{Error, Result};

const TEMPLATES: [(&str, &str); 7] = [
    ("page.html", include_str!("templates/page.html")),
    ("parts.html", include_str!("templates/parts.html")),
    ("run.html", include_str!("templates/run.html")),
    ("runs.html", include_str!("templates/runs.html")),
    ("scores.html", include_str!("templates/scores.html")),
    ("sweep.html", include_str!("templates/sweep.html")),
    ("style.css", include_str!("templates/style.css")),
];
/// A section's contents, or why there are none. A damaged file costs the page only its own section.
#[derive(Serialize)]
pub struct Part<T> {
    pub found: Option<T>,
    pub fault: Option<String>,
}

impl<T> From<Result<Option<T>>> for Part<T> {
    fn from(read: Result<Option<T>>) -> Self {
        let fault = read.as_ref().err().map(|error| error.cause().to_owned());
        fault.iter().for_each(|fault| tracing::warn!("a part of the report is left out: {fault}"));
        Self { found: read.ok().flatten(), fault }
    }
}

/// A headline figure.
#[derive(Serialize)]
pub struct Tile {
    label: String,
    value: String,
    detail: String,
}

impl Tile {
    pub fn new(label: &str, value: String, detail: Option<String>) -> Self {
        Self { label: label.to_owned(), value, detail: detail.unwrap_or_default() }
    }
}

fn clip(text: String, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

pub fn render(template: &str, name: &str, page: &impl Serialize) -> Result<String> {
    let fill = || {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.add_filter("clip", clip);
        environment.add_filter("grouped", numbers::grouped);
        environment.add_filter("fixed", |value: f64| format!("{value:.4}"));
        environment.add_filter("signed", |value: f64| format!("{value:+.4}"));
        TEMPLATES.into_iter().try_for_each(|(name, source)| environment.add_template(name, source))?;
        let (page, version) = (Value::from(Serde(page)), env!("CARGO_PKG_VERSION"));
        environment.get_template(template)?.render(context! { name, page, version })
    };
    fill().map_err(|cause: minijinja::Error| Error::failure(format!("cannot lay out the report: {cause}")))
}
