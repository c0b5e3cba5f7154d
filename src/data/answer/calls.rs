//! How a template writes calls of tools.

use serde_json::{Value, json};

use super::markup::{Joint, Joints, after};
use super::pairs::{self, LAST_VALUE, Pairs};

/// Every tokenizer can spell this.
pub const NAME: &str = "zqcalled";

#[derive(Debug, Clone, PartialEq)]
pub struct Call {
    pub name: String,
    pub arguments: Value,
}

pub struct CallSyntax {
    /// What stands before the first call. It may be empty.
    pub opening: String,
    body: Body,
    joints: Joints,
}

enum Body {
    /// A JSON object, which has the name and the arguments under these keys.
    Object {
        name: String,
        arguments: String,
    },
    /// The name, and after some markup the arguments as JSON.
    Json,
    Pairs(Box<Pairs>),
}

/// The JSON value with which `text` starts, and what follows it.
fn leading_json(text: &str) -> Option<(Value, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next()?.ok()?;
    Some((value, &text[values.byte_offset()..]))
}

/// Arguments may be JSON within a string.
fn unquoted(arguments: &Value) -> Value {
    arguments.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| arguments.clone())
}

impl Body {
    /// `text` has one call with the probe's arguments. `empty` gives the text of some calls without any.
    fn learn(text: &str, empty: impl Fn(usize) -> Option<String>) -> Option<Self> {
        for (at, _) in text.match_indices('{') {
            let Some((value @ Value::Object(_), _)) = leading_json(&text[at..]) else { continue };
            if value == pairs::probe() {
                return Some(Self::Json);
            }
            let key_of = |wanted: Value| {
                Some(value.as_object()?.iter().find(|(_, own)| unquoted(own) == wanted)?.0.clone())
            };
            if let Some((name, arguments)) = key_of(NAME.into()).zip(key_of(pairs::probe())) {
                return Some(Self::Object { name, arguments });
            }
        }
        let next = empty(2).and_then(|two| Some(two.split(NAME).nth(1)?.to_owned()));
        let without_arguments = Joints { next, end: empty(1)?.split_once(NAME)?.1.to_owned() };
        Pairs::learn(text.split_once(NAME)?.1, without_arguments).map(|pairs| Self::Pairs(pairs.into()))
    }

    /// What stands before the first of the probe's calls in `text`, and what follows it.
    fn around<'t>(&self, text: &'t str) -> Option<(&'t str, &'t str)> {
        let (before, rest) = text.split_once(NAME)?;
        match self {
            Self::Object { name, .. } => before.rmatch_indices('{').find_map(|(at, _)| {
                let (object, rest) = leading_json(&text[at..])?;
                (object[name] == NAME).then_some((&text[..at], rest))
            }),
            Self::Json => Some((before, leading_json(&rest[rest.find('{')?..])?.1)),
            Self::Pairs(_) => Some((before, rest.split_once(LAST_VALUE)?.1)),
        }
    }
}

impl CallSyntax {
    /// `written` gives what the model would write for so many calls of [`NAME`] with these arguments.
    pub fn learn(written: impl Fn(usize, &Value) -> Option<String>) -> Option<Self> {
        let one = written(1, &pairs::probe())?;
        let two = written(2, &pairs::probe());
        let body = Body::learn(&one, |count| written(count, &json!({})))?;
        let (opening, end) = body.around(&one)?;
        let next = two.as_ref().and_then(|two| Some(body.around(body.around(two)?.1)?.0.to_owned()));
        let joints = Joints { next, end: end.to_owned() };
        let syntax = Self { opening: opening.to_owned(), body, joints };

        let (calls, _) = syntax.read(&one, &[])?;
        (calls == [Call { name: NAME.to_owned(), arguments: pairs::probe() }]).then_some(syntax)
    }

    /// The calls with which `text` starts, and what follows them. `tools` are those that the chat offers.
    pub fn read<'t>(&self, text: &'t str, tools: &[Value]) -> Option<(Vec<Call>, &'t str)> {
        let mut calls = Vec::new();
        let mut rest = after(text, &self.opening)?.trim_start();
        loop {
            let (call, joint) = self.read_call(rest, tools)?;
            calls.push(call);
            match joint {
                Joint::Next(text) => rest = text,
                Joint::End(text) => return Some((calls, text)),
            }
        }
    }

    fn read_call<'t>(&self, text: &'t str, tools: &[Value]) -> Option<(Call, Joint<'t>)> {
        let (name, rest) = text
            .split_at(text.find(|c: char| !c.is_alphanumeric() && !"_-.".contains(c)).unwrap_or(text.len()));
        let (name, arguments, joint) = match &self.body {
            Body::Object { name, arguments } => {
                let (object, rest) = leading_json(text)?;
                (
                    object.get(name)?.as_str()?.to_owned(),
                    unquoted(object.get(arguments)?),
                    self.joints.read(rest)?,
                )
            }
            Body::Json => {
                let (arguments, rest) = leading_json(&rest[rest.find('{')?..])?;
                (name.to_owned(), arguments, self.joints.read(rest)?)
            }
            Body::Pairs(pairs) => {
                let tool = tools
                    .iter()
                    .map(|tool| tool.get("function").unwrap_or(tool))
                    .find(|tool| tool["name"] == name);
                let schema = tool.map_or(&Value::Null, |tool| &tool["parameters"]["properties"]);
                let (arguments, joint) = pairs.read(rest, &self.joints, schema)?;
                (name.to_owned(), arguments, joint)
            }
        };
        (!name.is_empty() && arguments.is_object()).then_some((Call { name, arguments }, joint))
    }
}
