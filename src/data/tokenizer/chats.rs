//! A chat to tokens and labels: which of its turns are trained, and what the check of the data is to say of it.

use std::ops::Range;

use super::encode::Encoded;
use super::load::Tokenizer;
use super::sequences::{Tokens, Trunk, join, main_tokens};
use crate::config::TrainOn;
use crate::data::chat::{Conversation, Ending, Exchange, check_nothing_is_lost, exchanges, has_reasoning};
use crate::data::check::Finding;
use crate::data::layout::{Chat, REASONING, calls_tools, is_muted};
use crate::error::{Error, Result};

impl Tokenizer {
    fn conversation(&self, chat: &Chat) -> Result<Conversation<'_>> {
        let template = self.chat_template_for(chat.tools().is_some())?;
        let ending = self.ending_of(template);
        Ok(Conversation::new(template, ending, template.fit(chat, ending)?))
    }

    /// The tokens that serving sends for the answer to `chat`.
    pub fn chat_prompt(&self, chat: &Chat) -> Result<Vec<u32>> {
        let conversation = self.conversation(chat)?;
        Ok(self.split(&conversation.text(conversation.chat.messages.len(), true)?)?.tokens)
    }

    /// The tokens of all of `chat`, as transformers renders it.
    pub fn whole_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let conversation = self.conversation(chat)?;
        Ok(self.split(&conversation.text(conversation.chat.messages.len(), false)?)?.tokens)
    }

    pub(super) fn encode_chat(&self, given: &Chat, train_on: TrainOn) -> Result<Encoded> {
        if given.messages.is_empty() {
            return Ok(Encoded::default());
        }
        let conversation = self.conversation(given)?;
        let chat = &conversation.chat;
        let answers = trained_answers(&conversation, train_on);
        for index in &answers {
            check_typed_end(chat, *index, conversation.ending)?;
        }
        let drops_reasoning = check_nothing_is_lost(&conversation, &answers)?;
        let trained = exchanges(&conversation, &answers)?;
        let (trunk, shown) = self.trunk(&conversation, &trained)?;
        let sequences = self.sequences(&trunk, &trained)?;
        let main = main_tokens(&trunk, &sequences);
        let mut encoded = join(&main, &sequences);
        if train_on == TrainOn::All {
            let copied = if encoded.branches.is_empty() { &[][..] } else { &answers };
            let left_out = self.left_out(&conversation, &trunk, shown, copied, &main)?;
            let answered = std::mem::replace(&mut encoded.labels, encoded.tokens.clone());
            for span in left_out {
                encoded.labels[span.clone()].copy_from_slice(&answered[span]);
            }
        }

        let is_untrained = |index: usize| {
            chat.messages[index]["role"] == "assistant" && answers.binary_search(&index).is_err()
        };
        let has_trailing_turns = answers.last().is_some_and(|last| last + 1 < chat.messages.len());
        let trains_trailing_turns = train_on == TrainOn::All && shown == chat.messages.len();
        let findings = [
            (Finding::Reasoning, chat.messages.iter().any(has_reasoning)),
            (Finding::Tools, given.uses_tools()),
            (Finding::ToolsAsText, given.uses_tools() && !chat.uses_tools()),
            (Finding::UntrainedAnswers, (chat.context_turns..chat.messages.len()).any(is_untrained)),
            (Finding::DroppedReasoning, drops_reasoning),
            (Finding::TrailingTurns, has_trailing_turns && !trains_trailing_turns),
            (Finding::Sequences, !encoded.branches.is_empty()),
        ];
        encoded.findings =
            findings.into_iter().filter(|(_, holds)| *holds).map(|(finding, _)| finding).collect();
        Ok(encoded)
    }

    /// The whole chat, as transformers renders it, where that starts with the last exchange; or else that exchange.
    ///
    /// Also returns how many messages the template was given for it.
    fn trunk(&self, conversation: &Conversation, trained: &[Exchange]) -> Result<(Trunk, usize)> {
        let count = conversation.chat.messages.len();
        let whole = conversation.text(count, false)?;
        let mut text = String::new();
        for exchange in trained {
            exchange.update(&mut text);
        }
        if let Some(last) = trained.last() {
            text.push_str(&last.answer.text);
            text.push_str(&self.end_of(last)?.1);
            if !whole.starts_with(&text) {
                return Ok((Trunk { split: self.split(&text)?, text }, last.index));
            }
        }
        Ok((Trunk { split: self.split(&whole)?, text: whole }, count))
    }

    /// What `train_on = "all"` does not train of `main`: the turns that are marked, and history's own copies of
    /// the answers `copied`. The trunk has `shown` messages.
    fn left_out(
        &self,
        conversation: &Conversation,
        trunk: &Trunk,
        shown: usize,
        copied: &[usize],
        main: &Tokens,
    ) -> Result<Vec<Range<usize>>> {
        let messages = &conversation.chat.messages;
        let tokens = main.starting_at(0);
        let stops = self.stop_tokens();
        let mut answers = copied.to_vec();
        let mut spans = Vec::new();
        for index in (0..shown).filter(|index| is_muted(&messages[*index])) {
            if messages[index]["role"] == "assistant" && has_prompt(conversation, index) {
                answers.push(index);
            } else if let Some(bytes) = conversation.content_in(shown, shown < messages.len(), index)? {
                let mut end = trunk.split.tokens_before(bytes.end).min(tokens.len());
                end += usize::from(tokens.get(end).is_some_and(|token| stops.contains(token)));
                spans.push(trunk.split.token_at(bytes.start).min(end)..end);
            }
        }
        answers.sort_unstable();
        for sequence in self.sequences(trunk, &exchanges(conversation, &answers)?)? {
            let common = sequence.tokens.common(main);
            let start = common.min(sequence.prompt_len);
            let stop = tokens[start..].iter().position(|token| stops.contains(token));
            let end = match stop {
                Some(at) if conversation.ending.is_written => start + at + 1,
                _ => common,
            };
            spans.push(start..end);
        }
        Ok(spans)
    }
}

/// Serving cannot ask for a greeting that a template will not render a prompt for.
fn has_prompt(conversation: &Conversation, index: usize) -> bool {
    let follows_question =
        conversation.chat.messages[..index].iter().any(|message| message["role"] == "user");
    follows_question || conversation.text(index, true).is_ok_and(|prompt| !prompt.is_empty())
}

fn trained_answers(conversation: &Conversation, train_on: TrainOn) -> Vec<usize> {
    let chat = &conversation.chat;
    let mut answers: Vec<usize> = (0..chat.messages.len()).filter(|index| chat.is_answer(*index)).collect();
    if train_on == TrainOn::Last {
        answers.drain(..answers.len().saturating_sub(1));
    }
    answers.retain(|index| !is_muted(&chat.messages[*index]) && has_prompt(conversation, *index));
    answers
}

fn check_typed_end(chat: &Chat, index: usize, ending: &Ending) -> Result<()> {
    let message = &chat.messages[index];
    let calls = if calls_tools(message) { message["tool_calls"].to_string() } else { String::new() };
    let texts = [message["content"].as_str(), message[REASONING].as_str(), Some(&calls)];
    let Some(token) = texts.into_iter().flatten().find_map(|text| ending.stop_in(text)) else {
        return Ok(());
    };
    Err(Error::input(
        format!(
            "{} has the end token {token} typed inside it, where the model would learn to stop",
            chat.name_of(index)
        ),
        "take it out of the text, or remove the row",
    ))
}
