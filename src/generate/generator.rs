//! Answers to many prompts at once, as text that comes in pieces.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};

use peft_kernels::PAGE_SLOTS;

use super::engine::{Engine, Logits, RowId};
use super::sampling::Sampling;
use super::text::AnswerText;
use crate::adapter::Adapter;
use crate::data::Tokenizer;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::ops;

const TRAINING_ROWS: usize = 64;

#[derive(Clone)]
pub struct Request<'a> {
    pub adapter: Option<&'a Adapter>,
    /// Adapters of one base may differ in their templates, and so in their stop tokens.
    pub tokenizer: &'a Tokenizer,
    pub prompt: Vec<u32>,
    pub sampling: Sampling,
    /// The most tokens of the answer.
    pub limit: usize,
    /// The answer ends before the first of these. None is empty.
    pub stops: Vec<String>,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Answer {
    pub text: String,
    /// The token that stopped it is not among these, nor are those of a stop string.
    pub tokens: Vec<u32>,
    /// All tokens that the model wrote, those included.
    pub drawn: Vec<u32>,
    /// The sum of the entropies of their distributions, under [`Generator::measuring_entropy`].
    pub entropy: f64,
    /// This is false if it was cut, at the limit or at the model's last position.
    pub stopped: bool,
}

/// What a step has added to one row.
pub struct Progress {
    pub row: RowId,
    pub text: String,
    /// It is there once the row has ended.
    pub answer: Option<Result<Answer>>,
}

struct Row<'a> {
    tokenizer: &'a Tokenizer,
    stop_tokens: BTreeSet<u32>,
    sampling: Sampling,
    limit: usize,
    drawn: Vec<u32>,
    entropy: f64,
    /// The tokens that the repetition penalty applies to, in order.
    seen: Vec<u32>,
    text: AnswerText,
}

pub struct Generator<'a> {
    model: &'a Model,
    engine: Engine<'a>,
    rows: BTreeMap<RowId, Row<'a>>,
    entropy_temperature: Option<f32>,
}

impl<'a> Generator<'a> {
    /// Without a `batch_size`, it takes one that suits the devices.
    pub fn new(model: &'a Model, batch_size: Option<usize>) -> Result<Self> {
        let engine = Engine::new(model, batch_size)?;
        Ok(Self { model, engine, rows: BTreeMap::new(), entropy_temperature: None })
    }

    /// No one waits for a first answer in training, so more rows go at once than by default.
    pub fn for_training(model: &'a Model) -> Result<Self> {
        Self::new(model, Some(TRAINING_ROWS))
    }

    /// Has each answer sum its entropies at this `temperature`.
    pub fn measuring_entropy(self, temperature: f32) -> Self {
        Self { entropy_temperature: Some(temperature), ..self }
    }

    /// The most tokens of one text that fit the model's positions and the cache's budget.
    pub fn most_tokens(&self) -> usize {
        // A shared start may leave one page partly empty.
        let slots = self.engine.pages.budget.saturating_sub(1).saturating_mul(PAGE_SLOTS);
        slots.min(self.model.architecture.context_length())
    }

    pub fn has_room(&self) -> bool {
        self.engine.has_room()
    }

    pub fn is_idle(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn start(
        &mut self,
        Request { adapter, tokenizer, prompt, sampling, limit, stops }: Request<'a>,
    ) -> Result<RowId> {
        self.model.architecture.check_prompt(&prompt)?;
        // The last token needs no position of its own.
        let limit = limit.min(self.model.architecture.context_length() - prompt.len() + 1);
        let mut seen = Vec::new();
        if sampling.has_penalty() {
            seen.extend(BTreeSet::from_iter(&prompt));
        }
        let row = Row {
            tokenizer,
            stop_tokens: tokenizer.stop_tokens(),
            sampling,
            limit,
            drawn: Vec::new(),
            entropy: 0.0,
            seen,
            text: AnswerText::new(prompt[prompt.len() - 1], stops),
        };
        let id = self.engine.start(adapter, prompt);
        self.rows.insert(id, row);
        Ok(id)
    }

    /// Frees a row's place, with no answer.
    pub fn cancel(&mut self, id: RowId) {
        self.engine.end(id);
        self.rows.remove(&id);
    }

    /// Adds a token to each row whose prompt has been read. After an error, the generator is of no more use.
    pub fn step(&mut self) -> Result<Vec<Progress>> {
        let empty_rows =
            Vec::from_iter(self.rows.iter().filter(|(_, row)| row.limit == 0).map(|(id, _)| *id));
        let mut progress = Vec::new();
        for id in empty_rows {
            self.cancel(id);
            progress.push(Progress { row: id, text: String::new(), answer: Some(Ok(Answer::default())) });
        }
        for Logits { rows, values } in self.engine.step()? {
            let draws = Vec::from_iter(
                rows.iter().map(|id| &self.rows[id]).map(|row| row.sampling.draw(row.drawn.len(), &row.seen)),
            );
            let cap = self.model.architecture.logit_cap;
            let tokens = values.device().run(|| ops::sample(&values, cap, &draws))?;
            let mut entropies = vec![0.0; rows.len()];
            if let Some(temperature) = self.entropy_temperature {
                entropies = values.device().run(|| ops::entropies(&values, cap, temperature))?;
            }
            for ((id, token), entropy) in rows.into_iter().zip(tokens).zip(entropies) {
                let Some(mut row) = self.rows.remove(&id) else { continue };
                row.entropy += f64::from(entropy);
                progress.push(self.advance(id, row, token).unwrap_or_else(|error| {
                    self.cancel(id);
                    Progress { row: id, text: String::new(), answer: Some(Err(error)) }
                }));
            }
        }
        Ok(progress)
    }

    fn advance(&mut self, id: RowId, mut row: Row<'a>, token: Option<u32>) -> Result<Progress> {
        let token = token.ok_or_else(|| {
            Error::input("the model's output is not finite", "check the model's and the adapter's weights")
        })?;
        row.drawn.push(token);
        let is_stop_token = row.stop_tokens.contains(&token);
        if !is_stop_token {
            row.text.push(row.tokenizer, token)?;
        }
        if is_stop_token || row.text.has_stop || row.drawn.len() == row.limit {
            self.engine.end(id);
            row.text.close(row.tokenizer)?;
            let piece = row.text.take_piece();
            let stopped = is_stop_token || row.text.has_stop;
            let (text, tokens) = row.text.into_text_and_tokens();
            let answer = Answer { text, tokens, drawn: row.drawn, entropy: row.entropy, stopped };
            return Ok(Progress { row: id, text: piece, answer: Some(Ok(answer)) });
        }
        if row.sampling.has_penalty()
            && let Err(place) = row.seen.binary_search(&token)
        {
            row.seen.insert(place, token);
        }
        self.engine.push(id, token);
        let text = row.text.take_piece();
        self.rows.insert(id, row);
        Ok(Progress { row: id, text, answer: None })
    }

    /// Answers one request, while no other is under way. `on_text` is given each piece of the text as it comes.
    pub fn answer(
        &mut self,
        request: Request<'a>,
        mut on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<Answer> {
        self.start(request)?;
        loop {
            for Progress { text, answer, .. } in self.step()? {
                on_text(&text)?;
                if let Some(answer) = answer {
                    return answer;
                }
            }
        }
    }

    /// Gives `on_answer` each request's index and answer, as they end. Once `stop` is set, it returns early.
    pub fn answer_all(
        &mut self,
        requests: impl IntoIterator<Item = Request<'a>>,
        stop: &AtomicBool,
        mut on_answer: impl FnMut(usize, Result<Answer>) -> Result<()>,
    ) -> Result<()> {
        let mut requests = requests.into_iter().enumerate().fuse();
        let mut indices = BTreeMap::new();
        while !stop.load(Ordering::Relaxed) {
            while self.has_room()
                && let Some((index, request)) = requests.next()
            {
                match self.start(request) {
                    Ok(id) => drop(indices.insert(id, index)),
                    Err(error) => on_answer(index, Err(error))?,
                }
            }
            if self.is_idle() {
                break;
            }
            let mut ended = Vec::new();
            for Progress { row, answer, .. } in self.step()? {
                ended.extend(answer.and_then(|answer| Some((indices.remove(&row)?, answer))));
            }
            // A row that has failed must not cost the others their answers.
            ended.sort_by_key(|(_, answer)| answer.is_err());
            ended.into_iter().try_for_each(|(index, answer)| on_answer(index, answer))?;
        }
        Ok(())
    }
}
