//! A chat's answers, each with the prompt that serving sends for it.
//!
//! To render every prompt whole takes quadratic time. So where a long chat's template leaves history alone, an
//! excerpt shows what each prompt adds to the one before. That counts only if the last prompt comes out right.

use super::answer::Answer;
use super::conversation::Conversation;
use crate::data::layout::common_prefix;
use crate::error::Result;

/// Up to here, whole prompts are little more work than excerpts.
const SHORT_CHAT: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub struct Exchange {
    /// The answer's message.
    pub index: usize,
    /// The prompt is this many bytes of the previous exchange's prompt, and then `added`.
    kept: usize,
    added: String,
    pub answer: Answer,
}

impl Exchange {
    /// Turns the previous exchange's prompt into this one's.
    pub fn update(&self, prompt: &mut String) {
        prompt.truncate(self.kept);
        prompt.push_str(&self.added);
    }
}

/// The exchanges of the messages `answers`, which are in order.
pub fn exchanges(conversation: &Conversation, answers: &[usize]) -> Result<Vec<Exchange>> {
    if let Some(&last) = answers.last().filter(|last| **last > SHORT_CHAT) {
        let (exchanges, prompt) = collect(conversation, answers, true)?;
        if prompt == conversation.text(last, true)? {
            return Ok(exchanges);
        }
    }
    collect(conversation, answers, false).map(|(exchanges, _)| exchanges)
}

/// Returns the last prompt too.
fn collect(
    conversation: &Conversation,
    answers: &[usize],
    use_excerpts: bool,
) -> Result<(Vec<Exchange>, String)> {
    let mut exchanges: Vec<Exchange> = Vec::new();
    let mut prompt = String::new();
    for &index in answers {
        let previous = exchanges.last().filter(|_| use_excerpts);
        let exchange =
            match previous.and_then(|previous| of_excerpt(conversation, previous.index, &prompt, index)) {
                Some(exchange) => exchange,
                None => of_whole(conversation, &prompt, index)?,
            };
        exchange.update(&mut prompt);
        exchanges.push(exchange);
    }
    Ok((exchanges, prompt))
}

fn of_whole(conversation: &Conversation, previous_prompt: &str, index: usize) -> Result<Exchange> {
    let prompt = conversation.text(index, true)?;
    let answer = conversation.answer(&Vec::from_iter(0..index), &prompt, index)?;
    let kept = common_prefix(previous_prompt, &prompt);
    Ok(Exchange { index, kept, added: prompt[kept..].to_owned(), answer })
}

/// Returns `None` if the template refuses the excerpt, or changes more of the previous prompt than its header.
fn of_excerpt(
    conversation: &Conversation,
    previous: usize,
    previous_prompt: &str,
    index: usize,
) -> Option<Exchange> {
    let earlier = conversation.render(&conversation.excerpt(previous, previous), &[], true).ok()?;
    let before = conversation.excerpt(previous, index);
    let prompt = conversation.render(&before, &[], true).ok()?;
    let common = common_prefix(&earlier, &prompt);
    let dropped = &earlier[common..];
    let header = &conversation.template.abilities.generation_prompt;
    // Template arguments can lengthen the header, as by an empty block of reasoning.
    if dropped.len() > header.len() + conversation.template.abilities.after_reasoning.len() {
        return None;
    }
    let kept = previous_prompt.strip_suffix(dropped)?.len();
    let answer = conversation.answer(&before, &prompt, index).ok()?;
    Some(Exchange { index, kept, added: prompt[common..].to_owned(), answer })
}

#[cfg(test)]
mod tests {
    use serde_json::Map;

    use super::*;
    use crate::data::chat::{ChatTemplate, Vocabulary};
    use crate::data::layout::{Chat, turn};

    const PLAIN: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}\
                         {{ '<assistant>' if add_generation_prompt }}";

    fn with_long_chat(source: &str, check: impl Fn(&Conversation, &[usize])) {
        let template =
            ChatTemplate::new(source.to_owned(), Map::new(), jiff::civil::date(2026, 1, 1)).unwrap();
        let ending =
            template.ending(|| Vocabulary { end_tokens: vec!["</s>".into()], added_tokens: Vec::new() });
        let turns = (0..80).map(|at| turn(["user", "assistant"][at % 2], &format!("Text {at}")));
        let answers: Vec<usize> = (1..80).step_by(2).collect();
        check(&Conversation::new(&template, ending, Chat::new(turns.collect())), &answers);
    }

    #[test]
    fn a_long_chat_has_the_exchanges_that_whole_prompts_give() {
        let numbering = PLAIN.replace("<{{ m.role }}>", "<{{ m.role }}>{{ loop.index }} ");
        let sliding = PLAIN.replace("in messages", "in messages[-9:]");
        let last_is_loud = PLAIN.replace("m.content", "m.content | upper if loop.last else m.content");
        for source in [PLAIN, &numbering, &sliding, &last_is_loud] {
            with_long_chat(source, |conversation, answers| {
                let (want, _) = collect(conversation, answers, false).unwrap();
                assert_eq!(exchanges(conversation, answers).unwrap(), want, "{source}");
            });
        }
    }

    #[test]
    fn where_history_is_left_alone_only_the_last_prompt_is_rendered_whole() {
        let refusing = format!("{{{{ raise_exception('long') if 8 < messages | length < 79 }}}}{PLAIN}");
        with_long_chat(&refusing, |conversation, answers| {
            assert!(collect(conversation, answers, false).is_err());
            assert_eq!(exchanges(conversation, answers).unwrap()[20].answer.text, "Text 41");
        });
    }
}
