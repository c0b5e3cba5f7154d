//! From a request's messages or text to tokens.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::error::ApiError;
use super::models::Served;
use super::parameters::{MAX_CHOICES, Options, Parameters};
use crate::data::{AnswerFormat, Parts, Prompter};

const ARGUMENTS: &str = "chat_template_kwargs";
/// OpenAI's default for `/v1/completions`. A chat's answer may fill the model's positions.
const COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
}

/// A request that has passed all checks.
pub struct Asked {
    pub options: Options,
    pub prompts: Vec<Vec<u32>>,
    /// Only a chat has one.
    pub chat: Option<ChatReply>,
}

/// How a chat's answer is taken apart.
pub struct ChatReply {
    pub format: AnswerFormat,
    tools: Vec<Value>,
    max_calls: usize,
}

impl ChatReply {
    pub fn parse(&self, answer: &str) -> Parts {
        let mut parts = self.format.parse(answer, &self.tools);
        parts.calls.truncate(self.max_calls);
        parts
    }
}

impl Asked {
    pub fn read(endpoint: Endpoint, served: &Served, mut parameters: Parameters) -> Result<Self, ApiError> {
        let options = parameters.options()?;
        let (name, asked) = match endpoint {
            Endpoint::Chat => ("messages", read_chat(served, parameters, options)?),
            Endpoint::Completions => ("prompt", read_completion(served, parameters, options)?),
        };
        for prompt in &asked.prompts {
            if prompt.len() > served.most_tokens {
                let message =
                    format!("the prompt has {} tokens; the limit is {}", prompt.len(), served.most_tokens);
                return Err(ApiError::invalid(name, message).with_code("context_length_exceeded"));
            }
            served.architecture.check_prompt(prompt).map_err(|error| ApiError::of_prompt(name, &error))?;
        }
        Ok(asked)
    }
}

fn read_chat(served: &Served, mut parameters: Parameters, mut options: Options) -> Result<Asked, ApiError> {
    let Served { tokenizer, prompting, reader, .. } = served;
    let messages: Vec<Map<String, Value>> = parameters.require("messages", "a list of messages")?;
    let mut tools: Vec<Value> = parameters.take("tools", "a list of tools")?.unwrap_or_default();
    if !tools.iter().all(|tool| tool["type"] == "function" && tool["function"]["name"].is_string()) {
        return Err(ApiError::invalid(
            "tools",
            "each tool must have the `type` \"function\", and a `function` with a `name`",
        ));
    }
    if tools.iter().any(|tool| tool["function"]["strict"] == true) {
        let message = "this server cannot hold a call to its schema; leave `strict` out";
        return Err(ApiError::invalid("tools", message).with_code("unsupported_value"));
    }
    match parameters.take::<Value>("tool_choice", "\"auto\" or \"none\"")? {
        Some(choice) if choice == "none" => tools.clear(),
        Some(choice) if choice != "auto" => {
            let message = "this server cannot force a call; `tool_choice` must be \"auto\" or \"none\"";
            return Err(ApiError::invalid("tool_choice", message).with_code("unsupported_value"));
        }
        _ => {}
    }
    let is_parallel = parameters.take("parallel_tool_calls", "true or false")?.unwrap_or(true);
    let arguments = template_arguments(served, &mut parameters)?;
    parameters.finish()?;

    let columns =
        [("messages", messages.into()), ("tools", tools.clone().into()), (ARGUMENTS, arguments.into())];
    let request = Map::from_iter(columns.map(|(name, value)| (name.to_owned(), value)));
    let prompter = Prompter { tokenizer, prompting, system: None };
    let (prompt, format) =
        prompter.request(reader, &request).map_err(|error| ApiError::of_prompt("messages", &error))?;
    if !tools.is_empty() && !format.reads_calls() {
        let message =
            "this server cannot read calls as this model's chat template writes them; leave `tools` out";
        return Err(ApiError::invalid("tools", message).with_code("unsupported_parameter"));
    }
    options.stops.extend(tokenizer.closer(prompting));
    let max_calls = if is_parallel { usize::MAX } else { 1 };
    Ok(Asked { options, prompts: vec![prompt], chat: Some(ChatReply { format, tools, max_calls }) })
}

/// An argument that the template does not read is refused.
fn template_arguments(served: &Served, parameters: &mut Parameters) -> Result<Map<String, Value>, ApiError> {
    const EFFORT: &str = "reasoning_effort";
    let mut arguments = Map::new();
    let effort = parameters
        .take::<String>(EFFORT, "a text")?
        .map(|effort| Map::from_iter([(EFFORT.to_owned(), effort.into())]));
    for (name, given) in [(ARGUMENTS, parameters.take(ARGUMENTS, "an object")?), (EFFORT, effort)] {
        let Some(given) = given else { continue };
        if given.contains_key("tools") {
            return Err(ApiError::invalid(name, "give the tools in `tools`"));
        }
        served.tokenizer.check_arguments(&given).map_err(|error| ApiError::of_prompt(name, &error))?;
        arguments.extend(given);
    }
    Ok(arguments)
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompts {
    One(Prompt),
    Several(Vec<Prompt>),
}

fn read_completion(
    served: &Served,
    mut parameters: Parameters,
    mut options: Options,
) -> Result<Asked, ApiError> {
    let given = match parameters.require("prompt", "a text, a list of token ids, or a list of those")? {
        Prompts::One(prompt) => vec![prompt],
        Prompts::Several(prompts) => prompts,
    };
    parameters.finish()?;
    if given.len() * options.n > MAX_CHOICES {
        let message = format!(
            "the prompts and `n` ask for {} answers; the limit is {MAX_CHOICES}",
            given.len() * options.n
        );
        return Err(ApiError::invalid("prompt", message));
    }
    let tokens_of = |prompt| match prompt {
        Prompt::Text(text) => {
            served.tokenizer.plain_prompt(&text).map_err(|error| ApiError::of_prompt("prompt", &error))
        }
        Prompt::Tokens(tokens) => Ok(tokens),
    };
    options.max_tokens.get_or_insert(COMPLETION_TOKENS);
    Ok(Asked { options, prompts: given.into_iter().map(tokens_of).collect::<Result<_, _>>()?, chat: None })
}
