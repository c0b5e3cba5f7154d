//! What the model is to write after a prompt, for its answer to be the user's.

use serde_json::Value;

use super::abilities::{END_THINK, ReasoningPlace, THINK};
use super::conversation::Conversation;
use super::fit::{has_reasoning, split_at_reasoning};
use super::probe::{MARK, OTHER_MARK};
use crate::data::layout::{REASONING, calls_tools, common_len, turn};
use crate::error::{Error, Result};

#[derive(Debug, PartialEq, Eq)]
pub struct Answer {
    pub text: String,
    /// The token that follows the text. `None` stands for EOS.
    pub end: Option<String>,
}

/// A finished turn, set against the generation prompt.
struct Turn {
    /// The end of the generation prompt that the finished turn lacks.
    forced: String,
    text: String,
}

impl Conversation<'_> {
    /// The answer in message `index`. `prompt` is the text of the messages `before`, with the generation prompt.
    pub(super) fn answer(&self, before: &[usize], prompt: &str, index: usize) -> Result<Answer> {
        let abilities = &self.template.abilities;
        let closing = abilities.after_reasoning.trim();
        let message = &self.chat.messages[index];
        self.check_reasoning(prompt, index)?;
        let (block, message) = self.take_think_block(message);
        let Turn { forced, mut text } = self.turn_after(before, prompt, &message)?;
        if !block.is_empty() {
            text = format!("{block}{}", without_empty_block(&text));
        }
        let opens_with_tag = prompt.trim_end().ends_with(THINK) && !(forced.is_empty() && block.is_empty());
        let opens_otherwise =
            !forced.trim().is_empty() && abilities.before_reasoning.trim_end().ends_with(forced.trim_end());
        if opens_with_tag || opens_otherwise {
            let opening = if opens_with_tag { THINK } else { forced.trim() };
            if let Some(rest) = text.trim_start().strip_prefix(opening) {
                text = rest.trim_start().to_owned();
            } else if !text.contains(closing) {
                // An answer that has no reasoning must still close what the prompt has opened.
                text.insert_str(0, without_overlap(&abilities.after_reasoning, &text));
            }
        }
        let (text, end) = self.ending.split(&text, calls_tools(&message));
        Ok(Answer { text: text.to_owned(), end: end.cloned() })
    }

    fn check_reasoning(&self, prompt: &str, index: usize) -> Result<()> {
        let abilities = &self.template.abilities;
        let closing = abilities.after_reasoning.trim();
        let message = &self.chat.messages[index];
        let name = self.chat.name_of(index);
        if has_reasoning(message) && !closing.is_empty() && prompt.trim_end().ends_with(closing) {
            return Err(Error::input(
                format!("{name} has reasoning, but its prompt turns reasoning off"),
                "turn it on in `chat_template_kwargs`, as with `enable_thinking = true`, or remove the reasoning",
            ));
        }
        let content = message["content"].as_str().unwrap_or_default();
        let is_unclosed = content.trim_start().starts_with(THINK) && !content.contains(END_THINK);
        if is_unclosed && abilities.reasoning != ReasoningPlace::Nowhere {
            return Err(Error::input(
                format!(
                    "{name} opens {THINK} and never closes it, so the model would learn to stop while it reasons"
                ),
                "complete the answer, or remove the row",
            ));
        }
        Ok(())
    }

    /// Separates the `<think>` block that the model writes and the template would not. It may be empty.
    fn take_think_block(&self, message: &Value) -> (String, Value) {
        let abilities = &self.template.abilities;
        let mut rest = message.clone();
        let mut block = String::new();
        if abilities.reasoning == ReasoningPlace::Tags
            && let Some(Value::String(text)) =
                rest.as_object_mut().and_then(|keys| keys.shift_remove(REASONING))
            && !text.trim().is_empty()
        {
            block = format!("{THINK}\n{}{}", text.trim(), abilities.after_reasoning);
        }
        if abilities.strips_tags
            && let Some((typed, content)) = message["content"].as_str().and_then(split_at_reasoning)
        {
            block.push_str(typed);
            rest["content"] = content.into();
        }
        (block, rest)
    }

    /// What the template writes for `message` as a chat's last.
    fn turn_after(&self, before: &[usize], prompt: &str, message: &Value) -> Result<Turn> {
        let finished = self.render(before, &[message], false)?;
        if let Some(text) = finished.strip_prefix(prompt) {
            return Ok(Turn { forced: String::new(), text: text.to_owned() });
        }
        // The history differs between the two, so they are compared from a mark at its end.
        let marked = before.last().map(|last| {
            let mut marked = self.chat.messages[*last].clone();
            marked["content"] = format!("{}{MARK}", marked["content"].as_str().unwrap_or_default()).into();
            marked
        });
        let after_mark = |last: Option<&Value>, prompting: bool| -> Result<String> {
            let more: Vec<&Value> = marked.iter().chain(last).collect();
            let text = self.render(&before[..before.len().saturating_sub(1)], &more, prompting)?;
            Ok(text.rsplit(MARK).next().unwrap_or_default().to_owned())
        };
        let prompt = after_mark(None, true)?;
        let finished = after_mark(Some(message), false)?;
        if let Some(text) = finished.strip_prefix(&prompt) {
            return Ok(Turn { forced: String::new(), text: text.to_owned() });
        }
        // The user's own text may start as the generation prompt ends. A mark in its place does not.
        let plain = after_mark(Some(&turn("assistant", OTHER_MARK)), false)?;
        let lead = plain.split(OTHER_MARK).next().unwrap_or_default();
        let lead = &lead[..common_len(lead.chars(), finished.chars())];
        let header = &prompt[common_start(&prompt, &after_mark(None, false)?).len()..];
        let agreed = common_start(&prompt, lead).len();
        if agreed + header.len() >= prompt.len() {
            return Ok(Turn { forced: prompt[agreed..].to_owned(), text: finished[agreed..].to_owned() });
        }
        // Even the end of the last message differs, so the turn is found by as much of its header as it has.
        let mut starts =
            header.char_indices().map(|(at, c)| before_unclosed_tag(&header[..at + c.len_utf8()])).rev();
        let found = starts.find_map(|start| Some((start.len(), lead.rfind(start)? + start.len())));
        let (written, end) = found.unwrap_or((0, lead.len()));
        Ok(Turn { forced: header[written..].to_owned(), text: finished[end..].to_owned() })
    }
}

fn common_start<'a>(text: &'a str, other: &str) -> &'a str {
    before_unclosed_tag(&text[..common_len(text.chars(), other.chars())])
}

/// Two different tags have their first characters in common.
fn before_unclosed_tag(text: &str) -> &str {
    match text.rfind(['<', '[']) {
        Some(start) if !text[start..].contains(['>', ']']) => &text[..start],
        _ => text,
    }
}

fn without_empty_block(text: &str) -> &str {
    let inside = text.trim_start().trim_start_matches(THINK).trim_start();
    inside.strip_prefix(END_THINK).map_or(text, str::trim_start)
}

/// `closing` may end with the marker that opens an answer's content, which `text` then starts with.
fn without_overlap<'a>(closing: &'a str, text: &str) -> &'a str {
    let is_repeated =
        |at: &usize| closing[*at..].starts_with(['<', '[']) && text.starts_with(&closing[*at..]);
    &closing[..closing.char_indices().map(|(at, _)| at).find(is_repeated).unwrap_or(closing.len())]
}
