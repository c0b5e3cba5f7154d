//! Finds the turns of a long chat in linear time.
//!
//! To find a turn, the template renders its chat again, which for all turns takes quadratic time. So a turn of a
//! long chat is found in an excerpt, and the result counts only if the whole text reads the same there.

use std::collections::BTreeSet;
use std::ops::Range;

use super::template::ChatTemplate;
use crate::data::layout::{Chat, calls_tools};
use crate::error::Result;

/// Up to here, the whole chat is no more work than its excerpts.
const SHORT_CHAT: usize = 16;

/// A few rounds of a chat, as a chat of their own.
struct Excerpt {
    chat: Chat,
    text: String,
    /// Each message's index in the whole chat.
    indices: Vec<usize>,
}

impl Excerpt {
    fn index_of(&self, index: usize) -> usize {
        self.indices.partition_point(|own| *own < index)
    }
}

/// Finds a chat's turns in its text, from the first to the last.
pub struct TurnFinder<'a> {
    template: &'a ChatTemplate,
    chat: &'a Chat,
    text: &'a str,
    /// Where each of the assistant's turns is. A round runs from one of them to the next.
    round_starts: Vec<usize>,
    last_question: usize,
    /// The latest answer that was found: its message, and the byte at which its content ends.
    previous: Option<(usize, usize)>,
}

impl<'a> TurnFinder<'a> {
    /// `text` is the whole of `chat` as `template` renders it.
    pub fn new(template: &'a ChatTemplate, chat: &'a Chat, text: &'a str) -> Self {
        let with_role = |role| (0..chat.messages.len()).filter(move |at| chat.messages[*at]["role"] == role);
        let round_starts = with_role("assistant").collect();
        let last_question = with_role("user").next_back().unwrap_or(0);
        Self { template, chat, text, round_starts, last_question, previous: None }
    }

    /// Where the answer `index` lies: from the end of its header to the end of its content.
    pub fn answer(&mut self, index: usize) -> Result<Range<usize>> {
        let template = self.template;
        let bytes =
            self.find(index, |chat, text, index, earliest| template.locate(chat, text, index, earliest))?;
        self.previous = Some((index, bytes.end));
        Ok(bytes)
    }

    /// Where the content of any other message lies.
    pub fn content(&self, index: usize) -> Result<Range<usize>> {
        self.find(index, |chat, text, index, _| self.template.content(chat, text, index))
    }

    /// Refuses a chat whose text would be the same without its tools, or without a call of them.
    pub fn check_tools(&self) -> Result<()> {
        for index in (0..self.chat.messages.len()).filter(|index| calls_tools(&self.chat.messages[*index])) {
            let shows_call = |excerpt: Excerpt| {
                self.template.check_call(&excerpt.chat, &excerpt.text, excerpt.index_of(index)).is_ok()
            };
            if !self.excerpt(&[index]).is_some_and(shows_call) {
                self.template.check_call(self.chat, self.text, index)?;
            }
        }
        self.template.check_tool_list(self.chat, self.text)
    }

    /// `locate` is given a chat, its text, the message's index, and the end of the answer before it.
    fn find(
        &self,
        index: usize,
        locate: impl Fn(&Chat, &str, usize, usize) -> Result<Range<usize>>,
    ) -> Result<Range<usize>> {
        let Some((previous, previous_end)) = self.previous else {
            return locate(self.chat, self.text, index, 0);
        };
        let in_excerpt = |excerpt: Excerpt| {
            let Excerpt { chat, text, .. } = &excerpt;
            let from = self.template.content(chat, text, excerpt.index_of(previous)).ok()?.end;
            let bytes = locate(chat, text, excerpt.index_of(index), from).ok()?;
            let start = previous_end + bytes.start.checked_sub(from)?;
            let reads_the_same = self.text[previous_end..].starts_with(text.get(from..bytes.end)?);
            reads_the_same.then(|| start..start + bytes.len())
        };
        match self.excerpt(&[previous, index]).and_then(in_excerpt) {
            Some(bytes) => Ok(bytes),
            None => locate(self.chat, self.text, index, previous_end),
        }
    }

    /// The messages of the round that has message `index`. What precedes the first answer is a round too.
    fn round_of(&self, index: usize) -> Range<usize> {
        let next = self.round_starts.partition_point(|start| *start <= index);
        let start = next.checked_sub(1).map_or(0, |round| self.round_starts[round]);
        start..self.round_starts.get(next).copied().unwrap_or(self.chat.messages.len())
    }

    /// The rounds of the messages `wanted`, and those that templates treat in ways of their own: the first, the
    /// last, and that of the last question. A short chat has no excerpts.
    fn excerpt(&self, wanted: &[usize]) -> Option<Excerpt> {
        let messages = &self.chat.messages;
        if messages.len() <= SHORT_CHAT {
            return None;
        }
        let special = [0, self.last_question, messages.len() - 1];
        let indices: BTreeSet<usize> =
            special.iter().chain(wanted).flat_map(|index| self.round_of(*index)).collect();
        let mut chat = Chat::new(indices.iter().map(|index| messages[*index].clone()).collect());
        chat.variables = self.chat.variables.clone();
        let text = self.template.render(&chat, &chat.messages, false).ok()?;
        Some(Excerpt { chat, text, indices: indices.into_iter().collect() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;
    use crate::data::layout::turn;
    use crate::testing::Expected;

    fn long_chat(calls_tools: bool) -> Chat {
        let mut messages = vec![turn("system", "Be brief.")];
        for round in 0..12 {
            messages.push(turn("user", &format!("Question {round}")));
            if calls_tools && round % 4 == 3 {
                let call =
                    json!({ "type": "function", "function": { "name": "f", "arguments": { "a": round } } });
                messages.push(json!({ "role": "assistant", "content": "", "tool_calls": [call] }));
                messages.push(turn("tool", "7"));
            }
            let answers = ["Yes", " spaced \n", "", "<think>\nWhy?\n</think>\n\nSo"];
            messages.push(turn("assistant", answers[round % answers.len()]));
        }
        Chat::new(messages)
    }

    #[test]
    fn excerpts_find_the_turns_where_the_whole_chat_does() {
        let numbering =
            "{% for m in messages %}[{{ loop.index }} {{ m.role }}] {{ m.content }}</s>{% endfor %}";
        let cases = Expected::json("chats");
        let sources = cases.as_array().unwrap().iter().filter_map(|case| case["template"].as_str());
        let mut compared = 0;
        for source in sources.chain([numbering]) {
            let specials =
                Map::from_iter([("bos_token".into(), "<s>".into()), ("eos_token".into(), "</s>".into())]);
            let template =
                ChatTemplate::new(source.to_owned(), specials, jiff::civil::date(2026, 1, 1)).unwrap();
            let chat = long_chat(template.has_tools);
            let Ok(text) = template.render(&chat, &chat.messages, false) else { continue };
            let mut finder = TurnFinder::new(&template, &chat, &text);
            let mut earliest = 0;
            for index in 1..chat.messages.len() {
                if chat.is_answer(index) {
                    let want = template.locate(&chat, &text, index, earliest).unwrap();
                    assert_eq!(finder.answer(index).unwrap(), want, "{index} of {source}");
                    earliest = want.end;
                } else {
                    assert_eq!(
                        finder.content(index).unwrap(),
                        template.content(&chat, &text, index).unwrap()
                    );
                }
            }
            compared += 1;
        }
        assert!(compared >= 4, "{compared}");
    }

    #[test]
    fn after_the_first_answer_the_whole_chat_is_not_rendered_again() {
        let source = "{% for m in messages %}{% if messages|length > 16 and loop.index > 3 and m.content > '~' %}\
                      {{ raise_exception('marked') }}{% endif %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}";
        let template =
            ChatTemplate::new(source.to_owned(), Map::new(), jiff::civil::date(2026, 1, 1)).unwrap();
        let chat = long_chat(false);
        let text = template.render(&chat, &chat.messages, false).unwrap();
        assert!(template.locate(&chat, &text, 4, 0).is_err());
        let mut finder = TurnFinder::new(&template, &chat, &text);
        for index in (0..chat.messages.len()).filter(|index| chat.is_answer(*index)) {
            // This template has no generation prompt, so its header is the model's to say.
            let want = format!("<assistant>{}", chat.messages[index]["content"].as_str().unwrap());
            assert_eq!(text[finder.answer(index).unwrap()], want);
        }
    }
}
