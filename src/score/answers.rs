//! Generates the answers that are scored.

use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use crate::adapter::Adapter;
use crate::config::Score;
use crate::data::{Dataset, Question, Tokenizer};
use crate::error::{Error, Result};
use crate::generate::{Generator, Request, Sampling};
use crate::model::Model;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Completion {
    /// It has neither reasoning nor the template's markup.
    pub text: String,
    pub is_cut: bool,
}

#[derive(Clone, Copy)]
pub struct Answering<'a> {
    pub model: &'a Model,
    pub tokenizer: &'a Tokenizer,
    pub settings: &'a Score,
    pub data: &'a Dataset,
    /// Once it is set, answering fails.
    pub stop: &'a AtomicBool,
}

impl Answering<'_> {
    /// The greedy answers to some of the data's `questions`, in their order. `on_answer` is called as each ends.
    pub fn answer(
        &self,
        adapter: Option<&Adapter>,
        questions: &[&Question],
        mut on_answer: impl FnMut(),
    ) -> Result<Vec<Completion>> {
        let Self { model, tokenizer, settings, data, stop } = *self;
        let closer = tokenizer.closer(&data.prompting);
        let request = |question: &&Question| {
            let closer = closer.iter().filter(|_| question.format.is_some());
            Request {
                adapter,
                tokenizer,
                prompt: question.prompt.clone(),
                sampling: Sampling::default(),
                limit: settings.max_new_tokens,
                stops: closer.chain(&settings.stop).cloned().collect(),
            }
        };
        let mut completions = vec![Completion::default(); questions.len()];
        // Generation and training have buffers of other sizes, and neither should hold those of the other.
        model.placement.settle();
        Generator::new(model, None)?.answer_all(questions.iter().map(request), stop, |index, answer| {
            let answer = answer.map_err(|error| error.at(&questions[index].location))?;
            completions[index] =
                Completion { text: questions[index].completion(&answer.text), is_cut: !answer.stopped };
            on_answer();
            Ok(())
        })?;
        model.placement.settle();
        check_stop(stop)?;
        Ok(completions)
    }
}

pub(super) fn check_stop(stop: &AtomicBool) -> Result<()> {
    match stop.load(Ordering::Relaxed) {
        true => Err(Error::failure("a signal has stopped the scoring")),
        false => Ok(()),
    }
}

/// After a signal, any failure counts as its doing, since Ctrl-C also reaches the user's program.
pub fn unless_stopped<T>(outcome: Result<T>, stop: &AtomicBool) -> Result<Option<T>> {
    match outcome {
        Err(_) if stop.load(Ordering::Relaxed) => Ok(None),
        outcome => outcome.map(Some),
    }
}
