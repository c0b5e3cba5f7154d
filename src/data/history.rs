//! A model's answer as a client sends it back: with its reasoning apart, and without the template's markup.

use serde_json::{Map, Value};

use super::example::Example;
use super::layout::{Chat, Content, turn};
use super::tokenizer::Tokenizer;
use crate::config::TrainOn;

/// Every tokenizer can spell these.
const REASONING_MARK: &str = "zqzq";
const CONTENT_MARK: &str = "qxqx";

/// The assistant's turn for which the model has written `answer`, under the template's `arguments`.
pub fn turn_of_answer(tokenizer: &Tokenizer, arguments: &Map<String, Value>, answer: &str) -> Value {
    let plain = turn("assistant", CONTENT_MARK);
    let mut reasoned = plain.clone();
    reasoned["reasoning_content"] = REASONING_MARK.into();

    let markup = markup_before_content(tokenizer, arguments, reasoned).unwrap_or_default();
    if let Some((reasoning, content)) = split_reasoning(answer, &markup) {
        let mut message = turn("assistant", content);
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        return message;
    }
    let markup = markup_before_content(tokenizer, arguments, plain).unwrap_or_default();
    match answer.trim_start().strip_prefix(markup.trim()) {
        Some(content) if !markup.trim().is_empty() => turn("assistant", content.trim_start()),
        _ => turn("assistant", answer),
    }
}

/// What training has the model write for `message`, up to its content.
fn markup_before_content(
    tokenizer: &Tokenizer,
    arguments: &Map<String, Value>,
    message: Value,
) -> Option<String> {
    let mut chat = Chat::new(vec![turn("user", "a"), message]);
    chat.variables.extend(arguments.clone());
    let mut trained = tokenizer.encode(&Content::Chat(chat), TrainOn::Assistant).ok()?.labels;
    trained.retain(|label| *label != Example::UNTRAINED);
    let text = tokenizer.decode(&trained).ok()?;
    Some(text.split_once(CONTENT_MARK)?.0.to_owned())
}

/// Returns the reasoning and the content, if `answer` has the `markup` that stands around reasoning.
fn split_reasoning<'a>(answer: &'a str, markup: &str) -> Option<(&'a str, &'a str)> {
    let (opening, closing) = markup.split_once(REASONING_MARK)?;
    if closing.trim().is_empty() {
        return None;
    }
    let rest = answer.trim_start().strip_prefix(opening.trim())?;
    let (reasoning, content) = rest.split_once(closing.trim())?;
    Some((reasoning.trim(), content.trim_start()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::Data;
    use crate::hub::ModelFiles;
    use crate::testing::fixture;

    /// `answer` is the Jinja that writes the assistant's message `m`.
    fn tokenizer_with(answer: &str) -> Tokenizer {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("chat.jinja");
        let source = "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %}ANSWER\
            {% endif %}{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}";
        std::fs::write(&path, source.replace("ANSWER", answer)).unwrap();
        let model = ModelFiles::locate(&fixture("llama").to_string_lossy(), "main").unwrap();
        Tokenizer::load(&model, &Data { chat_template: Some(path), ..Data::default() }).unwrap()
    }

    #[test]
    fn an_answer_loses_the_templates_markup_and_keeps_its_reasoning_apart() {
        let channels =
            "{% if m.reasoning_content %}[analysis]{{ m.reasoning_content }}[end]{% endif %}[final]";
        let tags = "<think>\n{{ m.reasoning_content }}\n</think>\n\n";
        let reasoned = json!({ "role": "assistant", "content": "42", "reasoning_content": "6 x 7" });
        for (template, answer, want) in [
            (channels, "[analysis]6 x 7[end][final]42", reasoned.clone()),
            (channels, "[final]42", turn("assistant", "42")),
            (channels, "[analysis]cut sho", turn("assistant", "[analysis]cut sho")),
            (tags, "<think>\n6 x 7\n</think>\n\n42", reasoned),
            (tags, "<think>\n\n</think>\n\n42", turn("assistant", "42")),
            ("", " <think>a</think> 42", turn("assistant", " <think>a</think> 42")),
        ] {
            assert_eq!(turn_of_answer(&tokenizer_with(template), &Map::new(), answer), want);
        }
    }
}
