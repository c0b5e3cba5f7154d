//! One request's answers in OpenAI's shapes: whole, or as a stream of chunks.

use std::hash::{BuildHasher, RandomState};

use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;

use super::error::ApiError;
use super::prompts::{Asked, ChatReply};
use super::worker::Update;
use crate::data::Call;
use crate::generate::Answer;

pub struct Reply {
    /// What every chunk starts with.
    head: Value,
    chat: Option<ChatReply>,
    choices: Vec<Choice>,
    unfinished: usize,
    prompt_tokens: usize,
    completion_tokens: usize,
    streams_usage: bool,
    /// Dropping the reply, as happens when its client leaves, closes this and frees the request's place.
    updates: UnboundedReceiver<Update>,
    _place: OwnedSemaphorePermit,
}

#[derive(Clone, Default)]
struct Choice {
    text: String,
    /// How much of the reasoning and of the content has been sent.
    sent: [usize; 2],
}

fn random_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(()))
}

impl Reply {
    pub fn new(
        model: &str,
        asked: Asked,
        updates: UnboundedReceiver<Update>,
        place: OwnedSemaphorePermit,
    ) -> Self {
        let Asked { options, prompts, chat } = asked;
        let (prefix, object) = match chat {
            Some(_) if options.streams => ("chatcmpl-", "chat.completion.chunk"),
            Some(_) => ("chatcmpl-", "chat.completion"),
            None => ("cmpl-", "text_completion"),
        };
        let created = jiff::Timestamp::now().as_second();
        let count = prompts.len() * options.n;
        Self {
            head: json!({ "id": random_id(prefix), "object": object, "created": created, "model": model }),
            chat,
            choices: vec![Choice::default(); count],
            unfinished: count,
            prompt_tokens: prompts.iter().map(Vec::len).sum(),
            completion_tokens: 0,
            streams_usage: options.streams_usage,
            updates,
            _place: place,
        }
    }

    /// The next choice that has more text, and its answer if that has ended.
    async fn next_update(&mut self) -> Result<(usize, Option<Answer>), ApiError> {
        let update = self.updates.recv().await.ok_or_else(|| ApiError::internal("the model has stopped"))?;
        let answer = update.answer.transpose().map_err(|error| ApiError::internal(error.cause()))?;
        self.choices[update.choice].text += &update.text;
        if let Some(answer) = &answer {
            self.unfinished -= 1;
            self.completion_tokens += answer.drawn.len();
        }
        Ok((update.choice, answer))
    }

    fn with_choices(&self, choices: Vec<Value>) -> Value {
        let mut body = self.head.clone();
        body["choices"] = choices.into();
        body
    }

    fn with_usage(&self, choices: Vec<Value>) -> Value {
        let mut body = self.with_choices(choices);
        body["usage"] = json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        });
        body
    }

    pub async fn whole(mut self) -> Result<Value, ApiError> {
        let mut choices = vec![Value::Null; self.choices.len()];
        while self.unfinished > 0 {
            let (index, Some(answer)) = self.next_update().await? else { continue };
            let Some(chat) = &self.chat else {
                choices[index] = choice(index, "text", json!(answer.text), Some(finish_reason(&answer, &[])));
                continue;
            };
            let parts = chat.parse(&answer.text);
            let content = Some(parts.content).filter(|content| !content.is_empty() || parts.calls.is_empty());
            let mut message = json!({ "role": "assistant", "content": content });
            add_reasoning(&mut message, &parts.reasoning);
            if !parts.calls.is_empty() {
                message["tool_calls"] = parts.calls.iter().map(tool_call).collect();
            }
            choices[index] = choice(index, "message", message, Some(finish_reason(&answer, &parts.calls)));
        }
        Ok(self.with_usage(choices))
    }

    /// What a stream starts with.
    pub fn first_chunks(&self) -> Vec<Value> {
        let opening = |index| {
            self.with_choices(vec![choice(
                index,
                "delta",
                json!({ "role": "assistant", "content": "" }),
                None,
            )])
        };
        (0..self.choices.len()).filter(|_| self.chat.is_some()).map(opening).collect()
    }

    /// There may be none for an update whose text must wait. After the last chunks, or an error, it gives `None`.
    pub async fn next_chunks(&mut self) -> Option<Vec<Value>> {
        if self.unfinished == 0 {
            return None;
        }
        let (index, answer) = match self.next_update().await {
            Ok(update) => update,
            Err(error) => {
                self.unfinished = 0;
                return Some(vec![error.body()]);
            }
        };
        let choices = self.choices[index].take_new(index, self.chat.as_ref(), answer.as_ref());
        let mut chunks = Vec::from_iter(choices.into_iter().map(|choice| self.with_choices(vec![choice])));
        if self.unfinished == 0 && self.streams_usage {
            chunks.push(self.with_usage(Vec::new()));
        }
        Some(chunks)
    }
}

impl Choice {
    /// What has not been sent yet, and the reason if the `answer` has ended. Calls are sent whole, at the end.
    fn take_new(&mut self, index: usize, chat: Option<&ChatReply>, answer: Option<&Answer>) -> Vec<Value> {
        let Some(chat) = chat else {
            let reason = answer.map(|answer| finish_reason(answer, &[]));
            return vec![choice(index, "text", std::mem::take(&mut self.text).into(), reason)];
        };
        let parts = answer.map(|answer| chat.parse(&answer.text));
        let known = match &parts {
            Some(parts) => [&parts.reasoning[..], &parts.content],
            None => chat.format.settled(&self.text),
        };
        let [reasoning, content] = [0, 1].map(|part| {
            let new = known[part].get(self.sent[part]..).unwrap_or_default();
            self.sent[part] += new.len();
            new
        });
        let mut delta = json!({});
        add_reasoning(&mut delta, reasoning);
        if !content.is_empty() {
            delta["content"] = content.into();
        }
        let calls = parts.as_ref().map_or(&[][..], |parts| &parts.calls);
        if !calls.is_empty() {
            let numbered = |(number, call): (usize, &Call)| {
                let mut call = tool_call(call);
                call["index"] = number.into();
                call
            };
            delta["tool_calls"] = calls.iter().enumerate().map(numbered).collect();
        }
        let mut choices = Vec::new();
        if delta != json!({}) {
            choices.push(choice(index, "delta", delta, None));
        }
        choices.extend(
            answer.map(|answer| choice(index, "delta", json!({}), Some(finish_reason(answer, calls)))),
        );
        choices
    }
}

fn choice(index: usize, key: &str, value: Value, finish_reason: Option<&str>) -> Value {
    json!({ "index": index, key: value, "logprobs": null, "finish_reason": finish_reason })
}

fn finish_reason(answer: &Answer, calls: &[Call]) -> &'static str {
    match calls {
        _ if !answer.stopped => "length",
        [] => "stop",
        _ => "tool_calls",
    }
}

fn add_reasoning(message: &mut Value, reasoning: &str) {
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
}

fn tool_call(Call { name, arguments }: &Call) -> Value {
    let function = json!({ "name": name, "arguments": arguments.to_string() });
    json!({ "id": random_id("call_"), "type": "function", "function": function })
}
