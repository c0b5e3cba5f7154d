//! Samples a model's own answers, and has them rewarded. The model that is trained samples them, where it lies.

use std::sync::atomic::{AtomicBool, Ordering};

use peft_kernels::random::Key;

use super::distributed::ProcessGroup;
use super::task::{self, Scorer};
use crate::config::{Recipe, RowKind, Task};
use crate::data::{Dataset, Examples, Tokenizer};
use crate::error::Result;
use crate::generate::{Generator, Request, Sampling};
use crate::run::metrics::Evaluation;
use crate::run::rollout::{Reward, Rollout, SampledAnswer};
use crate::score::{Completion, Graders, unless_stopped};

/// The source of the answers that a run trains on.
pub trait Sampler {
    /// The answers to the prompts of `rows`, unless any replica is asked to `stop` meanwhile. `round` counts the steps
    /// that could have sampled before. Every replica must call this.
    fn rollout(&mut self, round: usize, rows: &[usize], stop: &AtomicBool) -> Result<Option<Rollout>>;
}

/// One replica's model, with a set of rows.
#[derive(Clone, Copy)]
pub struct Policy<'a> {
    pub recipe: &'a Recipe,
    pub tokenizer: &'a Tokenizer,
    /// Only the leader's are used.
    pub graders: &'a Graders,
    pub scorer: Scorer<'a>,
    pub data: &'a Dataset,
    pub group: &'a dyn ProcessGroup,
}

impl Sampler for Policy<'_> {
    fn rollout(&mut self, round: usize, rows: &[usize], stop: &AtomicBool) -> Result<Option<Rollout>> {
        let settings = &self.recipe.train;
        let key = Key::new(settings.seed).named("answers").with(round as u64);
        self.sample(rows, settings.group_size(), key, stop)
    }
}

/// A row for each of the rollout's answers to the prompts in `examples`.
pub(super) fn answered(examples: &Examples, rollout: &Rollout) -> Result<Examples> {
    let mut answered = Vec::new();
    for (row, group) in rollout.rows.iter().zip(rollout.answers.chunks(rollout.group_size())) {
        let asked = examples.get(*row);
        answered.extend(group.iter().map(|answer| asked.with_answer(&answer.tokens)));
    }
    Examples::of(&answered)
}

impl Policy<'_> {
    /// Evaluates some `rows`, which rise. Prompts get one answer each, from the same random numbers every time.
    pub fn evaluate(
        &self,
        rows: &[usize],
        batch_size: usize,
        stop: &AtomicBool,
    ) -> Result<Option<Evaluation>> {
        let examples = &self.data.examples;
        if self.recipe.train.row_kind() != RowKind::Prompts {
            let chosen = examples.subset(|row| rows.binary_search(&row).is_ok());
            return task::evaluate(&self.scorer, &chosen, batch_size, self.group).map(Some);
        }
        let Some(rollout) = self.sample(rows, 1, Key::new(0).named("evaluation"), stop)? else {
            return Ok(None);
        };
        let own = self.scorer.objective.for_rollout(&rollout);
        let scorer =
            Scorer { objective: own.as_deref().map_or(self.scorer.objective, |own| own), ..self.scorer };
        task::evaluate(&scorer, &answered(examples, &rollout)?, batch_size, self.group).map(Some)
    }

    /// An answer depends only on `key` and on its place among all, and so not on the number of replicas.
    fn sample(
        &self,
        rows: &[usize],
        group_size: usize,
        key: Key,
        stop: &AtomicBool,
    ) -> Result<Option<Rollout>> {
        let share = rows.len().div_ceil(self.group.size()) * group_size;
        let all = rows.iter().flat_map(|row| std::iter::repeat_n(*row, group_size)).enumerate();
        let own = Vec::from_iter(all.skip(self.group.rank() * share).take(share));
        let answered = self.answer(&own, key, stop)?;
        let Some(shares) = Option::<Vec<_>>::from_iter(self.group.gather(&answered)?) else {
            return Ok(None);
        };

        let (answers, entropies): (Vec<SampledAnswer>, Vec<f64>) = shares.into_iter().flatten().unzip();
        let tokens: usize = answers.iter().map(|answer| answer.tokens.len()).sum();
        let entropy = entropies.iter().sum::<f64>() / tokens as f64;
        let rollout = Rollout { rows: rows.to_vec(), answers, entropy, ..Rollout::default() };
        if self.recipe.train.task != Task::Grpo {
            return Ok(Some(rollout));
        }
        let mut rewards = None;
        if self.group.is_leader() {
            rewards = unless_stopped(self.reward(&rollout, stop), stop)?;
        }
        Ok(self.group.gather(&rewards)?.swap_remove(0).map(|rewards| Rollout { rewards, ..rollout }))
    }

    /// Each of `asked` is an answer's place and its row. Each answer comes with the sum of its tokens' entropies.
    fn answer(
        &self,
        asked: &[(usize, usize)],
        key: Key,
        stop: &AtomicBool,
    ) -> Result<Option<Vec<(SampledAnswer, f64)>>> {
        let Self { recipe, tokenizer, data, .. } = *self;
        let Scorer { model, adapter, .. } = self.scorer;
        let settings = &recipe.train;
        let sampling = Sampling {
            temperature: settings.temperature,
            top_k: settings.top_k,
            top_p: settings.top_p,
            min_p: settings.min_p,
            repetition_penalty: settings.repetition_penalty,
            key,
        };
        let row_limit = recipe.data.length_limit().min(model.architecture.context_length());
        let closer = tokenizer.closer(&data.prompting);
        let request = |(place, row): &(usize, usize)| {
            let prompt = data.examples.get(*row).prompt().to_vec();
            let is_chat = data.row_questions.get(*row).is_none_or(|question| question.format.is_some());
            Request {
                adapter,
                tokenizer,
                limit: recipe.sampled_length().min(row_limit - prompt.len()),
                prompt,
                sampling: sampling.with(*place),
                stops: closer.iter().filter(|_| is_chat).chain(&recipe.score.stop).cloned().collect(),
            }
        };

        // Generation and training have buffers of other sizes, and neither should hold those of the other.
        model.placement.settle();
        let mut generator = Generator::for_training(model)?;
        if settings.task == Task::Grpo {
            generator = generator.measuring_entropy(settings.temperature as f32);
        }
        let mut answers = vec![Default::default(); asked.len()];
        generator.answer_all(asked.iter().map(request), stop, |index, answer| {
            let (_, row) = asked[index];
            let answer = answer.map_err(|error| error.at(data.examples.get(row).location))?;
            let text = data.row_questions.get(row).map(|question| question.completion(&answer.text));
            let sampled = SampledAnswer {
                tokens: answer.drawn,
                is_cut: !answer.stopped,
                text: text.unwrap_or_default(),
            };
            answers[index] = (sampled, answer.entropy);
            Ok(())
        })?;
        drop(generator);
        model.placement.settle();
        Ok((!stop.load(Ordering::Relaxed)).then_some(answers))
    }

    fn reward(&self, rollout: &Rollout, stop: &AtomicBool) -> Result<Vec<Reward>> {
        let questions = rollout.rows.iter().map(|row| &self.data.row_questions[*row]);
        let questions = questions.flat_map(|question| std::iter::repeat_n(question, rollout.group_size()));
        let completion =
            |answer: &SampledAnswer| Completion { text: answer.text.clone(), is_cut: answer.is_cut };
        let grades = self.graders.grade(questions, rollout.answers.iter().map(completion).collect(), stop)?;
        self.graders.check_weights(&Vec::from_iter(grades.by_answer().map(|(name, _)| name.to_owned())))?;
        let reward = |(name, values): (&str, Vec<f64>)| {
            Some(Reward { name: name.to_owned(), weight: self.graders.weight_of(name)?, values })
        };
        Ok(grades.by_answer().filter_map(reward).collect())
    }
}
