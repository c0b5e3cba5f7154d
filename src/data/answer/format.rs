//! The markup around an answer's reasoning, content and calls.

use serde_json::{Map, Value, json};

use super::calls::{Call, CallSyntax, NAME};
use super::markup::{after, may_become, places, settled};
use crate::config::TrainOn;
use crate::data::example::Example;
use crate::data::layout::{Chat, Content, REASONING, turn};
use crate::data::tokenizer::Tokenizer;

/// Every tokenizer can spell these.
const REASONING_MARK: &str = "zqzq";
const CONTENT_MARK: &str = "qxqx";

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Parts {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

impl Parts {
    /// The assistant's turn, as a client would send it back.
    pub fn into_turn(self) -> Value {
        let mut message = turn("assistant", &self.content);
        if !self.reasoning.is_empty() {
            message[REASONING] = self.reasoning.into();
        }
        message
    }
}

/// By default, all of an answer is its content.
#[derive(Default)]
pub struct AnswerFormat {
    reasoning: Option<ReasoningMarkup>,
    /// What stands before the content, apart from the reasoning's markup.
    before_content: String,
    calls: Option<CallSyntax>,
}

struct ReasoningMarkup {
    /// It is empty where the prompt has opened the reasoning.
    opening: String,
    closing: String,
    /// Whether even an answer without reasoning has the markup.
    is_always_there: bool,
}

impl AnswerFormat {
    /// That of answers to chats with these `variables`: the template's arguments, and any `tools`.
    pub fn of(tokenizer: &Tokenizer, variables: &Map<String, Value>) -> Self {
        let has_tools = variables.get("tools").is_some_and(Value::is_array);
        let mut variables = variables.clone();
        if has_tools {
            let parameters = json!({ "type": "object", "properties": {} });
            let function = json!({ "name": NAME, "description": "d", "parameters": parameters });
            variables.insert("tools".to_owned(), json!([{ "type": "function", "function": function }]));
        }
        let written = |message: Value| written_for(tokenizer, &variables, message);
        let before_content_of = |message| Some(written(message)?.split_once(CONTENT_MARK)?.0.to_owned());

        let plain = turn("assistant", CONTENT_MARK);
        let mut reasoned = plain.clone();
        reasoned[REASONING] = REASONING_MARK.into();
        let mut format =
            Self { before_content: before_content_of(plain).unwrap_or_default(), ..Self::default() };
        if let Some(markup) = before_content_of(reasoned) {
            format.learn_reasoning(&markup);
        }
        if has_tools {
            format.calls = CallSyntax::learn(|count, arguments| {
                let call =
                    json!({ "type": "function", "function": { "name": NAME, "arguments": arguments } });
                let text =
                    written(json!({ "role": "assistant", "content": "", "tool_calls": vec![call; count] }))?;
                Some(format.split_reasoning(&text, true)?.1.to_owned())
            });
        }
        format
    }

    /// `markup` stands before the content of an answer that has reasoning.
    fn learn_reasoning(&mut self, markup: &str) {
        let Some((opening, closing)) = markup.split_once(REASONING_MARK) else { return };
        if closing.trim().is_empty() {
            return;
        }
        let is_always_there = after(&self.before_content, &[opening, closing].concat()).is_some();
        if is_always_there {
            self.before_content.clear();
        }
        // What opens the content does not come before a call.
        let closing = closing
            .strip_suffix(&self.before_content)
            .filter(|own| !own.trim().is_empty())
            .unwrap_or(closing);
        self.reasoning = Some(ReasoningMarkup {
            opening: opening.to_owned(),
            closing: closing.to_owned(),
            is_always_there,
        });
    }

    pub fn reads_calls(&self) -> bool {
        self.calls.is_some()
    }

    /// A call that cannot be read stays in the content. `tools` are those that the chat offers.
    pub fn parse(&self, answer: &str, tools: &[Value]) -> Parts {
        let (reasoning, rest) = self.split_reasoning(answer, true).unwrap_or(("", answer));
        self.parse_after(reasoning, rest, tools)
    }

    fn parse_after(&self, reasoning: &str, rest: &str, tools: &[Value]) -> Parts {
        let rest = self.without_opening(rest);
        let mut parts =
            Parts { reasoning: reasoning.to_owned(), content: rest.to_owned(), calls: Vec::new() };
        if let Some(syntax) = &self.calls
            && let Some(at) = first_call(syntax, rest)
            && let Some((calls, following)) = syntax.read(&rest[at..], tools)
        {
            parts.content = [rest[..at].trim_end(), following.trim_end()].concat();
            parts.calls = calls;
        }
        parts
    }

    /// [`Self::parse`] for the content of a data set's answer, which has reasoning only if that is closed.
    pub fn parse_written(&self, content: &str, tools: &[Value]) -> Parts {
        let closed = self.reasoning.as_ref().and_then(|ReasoningMarkup { closing, .. }| {
            after(&content[places(content, closing).next()?..], closing)
        });
        self.parse_after("", closed.map_or(content, str::trim_start), tools)
    }

    /// The starts of the reasoning and of the content that [`Self::parse`] gives for any answer that starts so.
    pub fn settled<'t>(&self, start: &'t str) -> [&'t str; 2] {
        let Some((reasoning, rest)) = self.split_reasoning(start, false) else { return [""; 2] };
        if !self.before_content.trim().is_empty() && may_become(rest, &self.before_content) {
            return [reasoning, ""];
        }
        let rest = self.without_opening(rest);
        let Some(syntax) = &self.calls else { return [reasoning, rest] };
        match first_call(syntax, rest) {
            Some(at) => [reasoning, rest[..at].trim_end()],
            None => [reasoning, settled(rest, &syntax.opening)],
        }
    }

    fn without_opening<'t>(&self, content: &'t str) -> &'t str {
        match after(content, &self.before_content) {
            Some(rest) if !self.before_content.trim().is_empty() => rest.trim_start(),
            _ => content,
        }
    }

    /// The reasoning, and what follows it. It is `None` if text that is not `whole` does not show them yet.
    fn split_reasoning<'t>(&self, text: &'t str, is_whole: bool) -> Option<(&'t str, &'t str)> {
        let Some(ReasoningMarkup { opening, closing, is_always_there }) = &self.reasoning else {
            return Some(("", text));
        };
        let Some(inside) = after(text, opening) else {
            return if !is_whole && may_become(text, opening) { None } else { Some(("", text)) };
        };
        if let Some(at) = places(inside, closing).next() {
            return Some((inside[..at].trim(), after(&inside[at..], closing)?.trim_start()));
        }
        let is_surely_reasoning = *is_always_there || !opening.trim().is_empty();
        match [is_surely_reasoning, is_whole] {
            [true, true] => Some((inside.trim(), "")),
            [true, false] => Some((settled(inside, closing).trim_start(), "")),
            [false, true] => Some(("", text)),
            [false, false] => None,
        }
    }
}

/// Where the calls start. Calls with no markup of their own are JSON, and are the whole answer.
fn first_call(syntax: &CallSyntax, text: &str) -> Option<usize> {
    if syntax.opening.trim().is_empty() {
        return text.trim_start().starts_with('{').then_some(0);
    }
    places(text, &syntax.opening).next()
}

/// What training has the model write for `message`, up to where it would stop.
pub(super) fn written_for(
    tokenizer: &Tokenizer,
    variables: &Map<String, Value>,
    message: Value,
) -> Option<String> {
    let mut chat = Chat::new(vec![turn("user", "a"), message]);
    chat.variables.extend(variables.clone());
    let labels = tokenizer.encode(&Content::Chat(chat), TrainOn::Assistant).ok()?.labels;
    let stops = tokenizer.stop_tokens();
    let trained = labels.into_iter().filter(|label| *label != Example::UNTRAINED);
    let text = tokenizer.decode(&Vec::from_iter(trained.take_while(|token| !stops.contains(token)))).ok()?;
    let closer = tokenizer.ordinary_closing().unwrap_or_default();
    Some(text.strip_suffix(&closer).unwrap_or(&text).to_owned())
}
