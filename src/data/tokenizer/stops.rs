//! The tokens at which an answer ends.

use std::collections::BTreeSet;

use super::load::Tokenizer;
use crate::data::chat::{ChatTemplate, Ending, Vocabulary};
use crate::data::layout::Chat;

impl Tokenizer {
    /// The text of each token that the model's files call an end of text.
    pub(super) fn end_texts(&self) -> Vec<String> {
        self.end_tokens.iter().filter_map(|id| self.inner.id_to_token(*id)).collect()
    }

    pub(super) fn ending_of<'t>(&self, template: &'t ChatTemplate) -> &'t Ending {
        template.ending(|| {
            let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
            // Some tokenizers add runs of white space as tokens.
            let added = added.map(|token| token.content.clone()).filter(|text| !text.trim().is_empty());
            Vocabulary {
                end_tokens: self.end_texts(),
                added_tokens: BTreeSet::from_iter(added).into_iter().collect(),
            }
        })
    }

    /// What the chat template writes after an answer, if that is plain text or no end token at all.
    pub fn ordinary_closing(&self) -> Option<String> {
        let ending = self.ending_of(self.chat_template().ok()?);
        (!ending.is_written || !ending.closer.is_empty()).then(|| ending.closer.clone())
    }

    /// Whether the chat template itself writes an end token after an answer.
    pub fn writes_end_token(&self) -> bool {
        self.chat_template().is_ok_and(|template| self.ending_of(template).is_written)
    }

    /// Where generation stops: at any end of text, and at the tokens that end an answer or a call in a chat.
    pub fn stop_tokens(&self) -> BTreeSet<u32> {
        let templates =
            [false, true].into_iter().filter_map(|has_tools| self.chat_template_for(has_tools).ok());
        let stops = templates.flat_map(|template| &self.ending_of(template).stops);
        stops.filter_map(|stop| self.inner.token_to_id(stop)).chain(self.end_tokens.iter().copied()).collect()
    }

    /// The added tokens that the chat template writes around turns, each with its text.
    pub fn template_tokens(&self) -> Vec<(u32, String)> {
        let round = Chat::probe("b");
        let text = self.chat_template().and_then(|template| template.render(&round, &round.messages, false));
        let tokens = text.and_then(|text| self.split(&text)).unwrap_or_default().tokens;
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        BTreeSet::from_iter(tokens)
            .into_iter()
            .filter_map(|id| Some((id, added.get(&id)?.content.clone())))
            .collect()
    }
}
