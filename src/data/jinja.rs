//! Jinja as Python runs it: for a recipe's column templates, and for chat templates.

use std::borrow::Cow;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter};
use serde_json::{Map, Value as Json};

/// These are far more instructions than a long chat needs, and few enough to stop an endless loop within a second.
const FUEL: u64 = 5_000_000;
/// Some templates look at every later message for each one, so a long chat gets more for each pair of them.
const FUEL_A_PAIR: u64 = 20;
const LONG_CHAT: usize = 100;
const NAME: &str = "template";
/// The variable that holds all columns, for those whose names are not identifiers.
pub const ROW: &str = "row";

pub struct Template(Environment<'static>);

impl Template {
    /// A template over a row's columns. It fails rather than print a missing column or a null.
    pub fn for_columns(source: &str) -> Result<Self, String> {
        let mut environment = python_like();
        environment
            .set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().map_err(describe)?);
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        // A row's nulls come as undefined, from `get` too.
        environment.set_unknown_method_callback(|state, value, method, arguments| {
            let found =
                minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)?;
            Ok(if found.is_none() { Value::UNDEFINED } else { found })
        });
        environment.add_test("none", |value: &Value| value.is_none() || value.is_undefined());
        environment.set_formatter(|out, state, value| match value.kind() {
            ValueKind::None => Err(invalid("it prints a null; `{{ column or \"\" }}` would print nothing")),
            ValueKind::Seq | ValueKind::Map => {
                Err(invalid("it prints a list or an object; add `| tojson` or `| join`"))
            }
            _ => minijinja::escape_formatter(out, state, value),
        });
        Self::compile(environment, source.to_owned())
    }

    /// A template in the environment that transformers gives it.
    pub fn for_chats(source: &str, today: jiff::civil::Date) -> Result<Self, String> {
        let mut environment = python_like();
        environment.set_syntax(
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(describe)?,
        );
        environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, today.at(0, 0, 0, 0)).map_err(invalid)
        });
        // These tags only mark the answers, which we find without them.
        let tags = fancy_regex::Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
            .map_err(|cause| cause.to_string())?;
        let source = tags.replace_all(source, |found: &fancy_regex::Captures| {
            format!("{}{}{}", &found[1], if found.get(2).is_some() { "endif" } else { "if true" }, &found[3])
        });
        Self::compile(environment, source.into_owned())
    }

    fn compile(mut environment: Environment<'static>, source: String) -> Result<Self, String> {
        // Jinja reads every kind of line ending in a template as a newline.
        environment.add_template_owned(NAME, source.replace("\r\n", "\n")).map_err(describe)?;
        Ok(Self(environment))
    }

    /// Returns `None` if it needs a value that is missing or null.
    pub fn render_row(&self, columns: &Map<String, Json>) -> Result<Option<String>, String> {
        let columns: Vec<_> =
            columns.iter().map(|(name, value)| (name.as_str(), without_nulls(value))).collect();
        // A column of the same name comes later, and wins.
        let row = (ROW, Value::from_pairs(columns.clone()));
        let variables = Value::from_pairs([row].into_iter().chain(columns));
        match self.0.get_template(NAME).and_then(|template| template.render(variables)) {
            Err(error) if error.kind() == ErrorKind::UndefinedError => Ok(None),
            rendered => rendered.map(Some).map_err(describe),
        }
    }

    /// The variables that it reads, sorted.
    pub fn variables(&self) -> Vec<String> {
        let template = self.0.get_template(NAME);
        let mut names: Vec<_> =
            template.iter().flat_map(|template| template.undeclared_variables(false)).collect();
        names.retain(|name| self.0.globals().all(|(global, _)| global != name));
        names.sort();
        names
    }
}

/// A message in the template engine's own form, which is cheap to copy.
#[derive(Clone)]
pub struct Message(Value);

impl Message {
    pub fn new(message: &Json) -> Self {
        Self(Serde(message).into())
    }
}

/// A chat template with all of its variables but the messages.
pub struct ChatRenderer<'a> {
    template: &'a Template,
    variables: Vec<(Value, Value)>,
}

impl<'a> ChatRenderer<'a> {
    /// The chat's `own` variables win over the tokenizer's `specials`.
    pub fn new(template: &'a Template, specials: &Map<String, Json>, own: &Map<String, Json>) -> Self {
        let absent = ["tools", "documents"].map(|name| (name.into(), Value::from(())));
        let given =
            specials.iter().chain(own).map(|(name, value)| (name.as_str().into(), Serde(value).into()));
        Self { template, variables: absent.into_iter().chain(given).collect() }
    }

    /// `prompting` is `add_generation_prompt`.
    pub fn render(&self, messages: Vec<Message>, prompting: bool) -> Result<String, String> {
        self.try_render(messages, prompting).map_err(describe)
    }

    /// Whether rendering needs a filter, a function or an argument that we lack, so that the template is not to blame.
    pub fn lacks_feature(&self, messages: &[Json]) -> bool {
        use ErrorKind::{TooManyArguments, UnknownFilter, UnknownFunction, UnknownMethod, UnknownTest};
        self.try_render(messages.iter().map(Message::new).collect(), false).is_err_and(|error| {
            matches!(
                error.kind(),
                TooManyArguments | UnknownFilter | UnknownFunction | UnknownMethod | UnknownTest
            )
        })
    }

    fn try_render(&self, messages: Vec<Message>, prompting: bool) -> Result<String, minijinja::Error> {
        let mut environment = Cow::Borrowed(&self.template.0);
        if messages.len() > LONG_CHAT {
            let pairs = (messages.len() as u64).pow(2);
            environment.to_mut().set_fuel(Some(FUEL + FUEL_A_PAIR * pairs));
        }
        let messages: Vec<Value> = messages.into_iter().map(|message| message.0).collect();
        let own = [("messages".into(), messages.into()), ("add_generation_prompt".into(), prompting.into())];
        let variables = Value::from_pairs(self.variables.iter().cloned().chain(own));
        environment.get_template(NAME)?.render(variables)
    }

    pub fn render_json(&self, messages: &[Json], prompting: bool) -> Result<String, String> {
        self.render(messages.iter().map(Message::new).collect(), prompting)
    }
}

/// Filters and `~` would turn a null into the word `None`; what is undefined, they refuse.
fn without_nulls(value: &Json) -> Value {
    match value {
        Json::Null => Value::UNDEFINED,
        Json::Array(items) => items.iter().map(without_nulls).collect::<Vec<_>>().into(),
        Json::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(name, field)| (name.as_str(), without_nulls(field))))
        }
        other => Serde(other).into(),
    }
}

fn python_like() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    environment.add_filter("tojson", to_json);
    environment.add_filter("indent", indent);
    // Python cannot iterate over None, and templates test for that.
    environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
    environment
}

fn invalid(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn describe(error: minijinja::Error) -> String {
    let cause = match error.kind() {
        ErrorKind::OutOfFuel => format!("it takes more than {FUEL} instructions"),
        kind => error.detail().map_or_else(|| kind.to_string(), str::to_owned),
    };
    error.line().map_or(cause.clone(), |line| format!("{cause} (its line {line})"))
}

/// Jinja2's filter, which keeps a final newline.
fn indent(
    text: String,
    width: Option<u8>,
    first: Option<bool>,
    options: Kwargs,
) -> Result<String, minijinja::Error> {
    let width = width.or(options.get("width")?).unwrap_or(4);
    let first = first.or(options.get("first")?).unwrap_or(false);
    let blank = options.get::<Option<bool>>("blank")?.unwrap_or(false);
    options.assert_all_used()?;
    let indented = |(number, line): (usize, &str)| {
        let is_indented = if number == 0 { first } else { blank || !line.is_empty() };
        format!("{}{line}", " ".repeat(if is_indented { width.into() } else { 0 }))
    };
    Ok(text.split('\n').enumerate().map(indented).collect::<Vec<_>>().join("\n"))
}

/// Python's `json.dumps`: spaces after separators, and nothing escaped for HTML.
fn to_json(value: Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut value = serde_json::to_value(&value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let only_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    let indent: Option<u8> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    options.assert_all_used()?;
    let text = match (indent, separators.as_deref()) {
        (None, None) => dump(&value, SPACED),
        (None, Some([item, key])) => dump(&value, Separators { item, key }),
        (Some(width), None) => dump(&value, PrettyFormatter::with_indent(&vec![b' '; width.into()])),
        _ => Err(invalid("`tojson` takes two `separators`, and none with `indent`")),
    }?;
    Ok(if only_ascii { in_ascii(&text) } else { text })
}

fn in_ascii(json: &str) -> String {
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte < 0x7f => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escaped).collect()
}

fn dump(value: &Json, formatter: impl Formatter) -> Result<String, minijinja::Error> {
    let mut bytes = Vec::new();
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut bytes, formatter)).map_err(invalid)?;
    String::from_utf8(bytes).map_err(invalid)
}

/// Writes JSON as a template's `tojson` does.
pub fn python_json(value: &Json) -> String {
    dump(value, SPACED).unwrap_or_default()
}

/// What follows an item that is not the last, and what follows a key.
struct Separators<'a> {
    item: &'a str,
    key: &'a str,
}

const SPACED: Separators = Separators { item: ", ", key: ": " };

impl Formatter for Separators<'_> {
    fn begin_array_value<W: io::Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { self.item.as_bytes() })
    }

    fn begin_object_key<W: io::Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.key.as_bytes())
    }

    fn write_f64<W: io::Write + ?Sized>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        // Python uses an exponent in the same ranges as this, but gives it a sign and two digits.
        let text = format!("{value:?}");
        match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
            Some((digits, power)) => write!(out, "{digits}e{power:+03}"),
            None => out.write_all(text.as_bytes()),
        }
    }
}
