//! A chat to sequences of tokens, in which each answer follows exactly the tokens that serving sends for it.

use std::ops::Range;

use serde_json::Value;

use super::encode::Encoded;
use super::load::Tokenizer;
use super::split::Split;
use crate::config::TrainOn;
use crate::data::chat::{Conversation, Ending, Exchange, check_nothing_is_lost, exchanges, has_reasoning};
use crate::data::check::Finding;
use crate::data::example::{Branch, Example, common_tokens};
use crate::data::layout::{Chat, calls_tools, is_muted};
use crate::error::{Error, Result};

/// A prompt's tokens, and then its answer's.
struct Sequence {
    tokens: Vec<u32>,
    prompt_len: usize,
}

/// The text of the chat's last sequence, with which the others have their starts in common.
struct Trunk {
    text: String,
    split: Split,
    /// The text has this many messages, and then a generation prompt and its answer unless that is all of them.
    messages: usize,
}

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

    pub(super) fn encode_chat(&self, given: &Chat, train_on: TrainOn) -> Result<Encoded> {
        if given.messages.is_empty() {
            return Ok(Encoded::default());
        }
        let conversation = self.conversation(given)?;
        let chat = &conversation.chat;
        let answers = trained_answers(&conversation, train_on);
        for index in &answers {
            check_typed_end(&chat.messages[*index], *index, conversation.ending)?;
        }
        let drops_reasoning = check_nothing_is_lost(&conversation, &answers)?;
        let trained = exchanges(&conversation, &answers)?;
        let trunk = self.trunk(&conversation, &trained)?;
        let mut encoded = self.join_sequences(&trunk, &trained)?;
        if train_on == TrainOn::All {
            self.train_prompts(&conversation, &trunk, &answers, &mut encoded)?;
        }

        let is_untrained = |index: usize| {
            chat.messages[index]["role"] == "assistant" && answers.binary_search(&index).is_err()
        };
        let has_trailing_turns = answers.last().is_some_and(|last| last + 1 < chat.messages.len());
        let trains_trailing_turns = train_on == TrainOn::All && trunk.messages == chat.messages.len();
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

    /// The whole chat, as transformers renders it, where that starts with the last exchange. Else that exchange.
    fn trunk(&self, conversation: &Conversation, trained: &[Exchange]) -> Result<Trunk> {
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
                return Ok(Trunk { split: self.split(&text)?, text, messages: last.index });
            }
        }
        Ok(Trunk { split: self.split(&whole)?, text: whole, messages: count })
    }

    /// The id and the text of the token that ends an answer.
    fn end_of(&self, exchange: &Exchange) -> Result<(u32, String)> {
        let written = exchange.answer.end.as_ref().and_then(|end| self.inner.token_to_id(end));
        let id = written.map_or(self.eos.clone(), Ok)?;
        Ok((id, self.inner.id_to_token(id).unwrap_or_default()))
    }

    fn sequence(&self, trunk: &Trunk, prompt: &str, exchange: &Exchange) -> Result<Sequence> {
        let (end, end_text) = self.end_of(exchange)?;
        let answer = &exchange.answer.text;
        let mut tokens = self.split_like(prompt, &trunk.text, &trunk.split)?;
        let prompt_len = tokens.len();
        let joined = self.split_like(&[prompt, answer, &end_text].concat(), &trunk.text, &trunk.split)?;
        if joined.len() > prompt_len && joined.starts_with(&tokens) && joined.last() == Some(&end) {
            return Ok(Sequence { tokens: joined, prompt_len });
        }
        // A token would straddle the prompt's end, but the model can only go on from the prompt's own tokens.
        tokens.extend(self.continuation(answer)?);
        tokens.push(end);
        Ok(Sequence { tokens, prompt_len })
    }

    /// Calls `visit` with the sequence of each exchange.
    fn for_each_sequence(
        &self,
        trunk: &Trunk,
        exchanges: &[Exchange],
        mut visit: impl FnMut(&Exchange, Sequence),
    ) -> Result<()> {
        let mut prompt = String::new();
        for exchange in exchanges {
            exchange.update(&mut prompt);
            visit(exchange, self.sequence(trunk, &prompt, exchange)?);
        }
        Ok(())
    }

    /// Trains each answer in the last sequence, if that starts with the answer's own, and else in a branch.
    fn join_sequences(&self, trunk: &Trunk, trained: &[Exchange]) -> Result<Encoded> {
        let Some((last, earlier)) = trained.split_last() else {
            return Ok(Encoded::untrained(trunk.split.tokens.clone()));
        };
        let mut prompt = String::new();
        for exchange in trained {
            exchange.update(&mut prompt);
        }
        let last = self.sequence(trunk, &prompt, last)?;
        let is_whole = trunk.split.tokens.starts_with(&last.tokens);
        let mut encoded =
            Encoded::untrained(if is_whole { &trunk.split.tokens } else { &last.tokens }.clone());
        let mut prompt_len = last.prompt_len;
        self.for_each_sequence(trunk, earlier, |_, sequence| {
            prompt_len = prompt_len.min(sequence.prompt_len);
            add_sequence(&mut encoded, &sequence);
        })?;
        add_sequence(&mut encoded, &last);
        encoded.prompt_len = prompt_len;
        Ok(encoded)
    }

    /// Trains all else too, but for turns that are marked, and for history's copies of the answers in branches.
    fn train_prompts(
        &self,
        conversation: &Conversation,
        trunk: &Trunk,
        answers: &[usize],
        encoded: &mut Encoded,
    ) -> Result<()> {
        let chat = &conversation.chat;
        let stops = self.stop_tokens();
        let tokens = &encoded.tokens;
        let through_stop = |start: usize| {
            tokens[start..].iter().position(|token| stops.contains(token)).map(|at| start + at + 1)
        };
        let muted = (0..trunk.messages).filter(|index| is_muted(&chat.messages[*index]));
        let (mut turns, others): (Vec<usize>, Vec<usize>) = muted.partition(|index| {
            chat.messages[*index]["role"] == "assistant" && has_prompt(conversation, *index)
        });
        if !encoded.branches.is_empty() {
            turns.extend(answers);
            turns.sort_unstable();
        }
        let mut left_out: Vec<Range<usize>> = Vec::new();
        self.for_each_sequence(trunk, &exchanges(conversation, &turns)?, |exchange, sequence| {
            let common = common_tokens(tokens, &sequence.tokens);
            if common == sequence.tokens.len() && !is_muted(&chat.messages[exchange.index]) {
                return;
            }
            let start = common.min(sequence.prompt_len);
            let end = through_stop(start).filter(|_| conversation.ending.is_written);
            left_out.push(start..end.unwrap_or(common));
        })?;
        for index in others {
            let prompting = trunk.messages < chat.messages.len();
            let Some(bytes) = conversation.content_in(trunk.messages, prompting, index)? else { continue };
            let mut end = trunk.split.tokens_before(bytes.end).min(tokens.len());
            end += usize::from(tokens.get(end).is_some_and(|token| stops.contains(token)));
            left_out.push(trunk.split.token_at(bytes.start).min(end)..end);
        }
        let answered = std::mem::replace(&mut encoded.labels, encoded.tokens.clone());
        for span in left_out {
            encoded.labels[span.clone()].copy_from_slice(&answered[span]);
        }
        Ok(())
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

fn check_typed_end(message: &Value, index: usize, ending: &Ending) -> Result<()> {
    let calls = if calls_tools(message) { message["tool_calls"].to_string() } else { String::new() };
    let texts = [message["content"].as_str(), message["reasoning_content"].as_str(), Some(&calls)];
    let Some(token) = texts.into_iter().flatten().find_map(|text| ending.stop_in(text)) else {
        return Ok(());
    };
    Err(Error::input(
        format!(
            "message {} has the end token {token} typed inside it, where the model would learn to stop",
            index + 1
        ),
        "take it out of the text, or remove the row",
    ))
}

fn add_sequence(encoded: &mut Encoded, Sequence { tokens, prompt_len }: &Sequence) {
    if encoded.tokens.starts_with(tokens) {
        encoded.train(*prompt_len..tokens.len());
        encoded.turn_ends.push(tokens.len());
        return;
    }
    let shared = common_tokens(&encoded.tokens, &tokens[..*prompt_len]);
    // An answer that follows the latest branch, as after a tool's result, goes on with it.
    let goes_on = |branch: &&mut Branch| {
        branch.shared <= shared && tokens[branch.shared..*prompt_len].starts_with(&branch.tokens)
    };
    if encoded.branches.last_mut().filter(goes_on).is_none() {
        encoded.branches.push(Branch { shared, ..Branch::default() });
    }
    if let Some(branch) = encoded.branches.last_mut() {
        branch.tokens = tokens[branch.shared..].to_vec();
        branch.labels.resize(prompt_len - branch.shared, Example::UNTRAINED);
        branch.labels.extend(&tokens[*prompt_len..]);
    }
}
