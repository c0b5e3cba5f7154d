//! Distillation, as TRL has it: the mean divergence of the student's next-token distributions from a teacher's.

use peft_kernels::Divergence;
use peft_kernels::random::Key;

use super::objective::{Objective, Pending, Scorer, Weights, metrics_of};
use super::sums::MetricSums;
use crate::config::{Recipe, Train};
use crate::data::{Batch, Dataset, Example, Examples, Tokenizer};
use crate::error::{Error, Result};
use crate::model::{Architecture, Base, Pass};
use crate::ops::{self, Value};
use crate::run::metrics::Metrics;

// The indices of the sums.
const LOSS: usize = 0;
const ENTROPY: usize = 1;
const TOKENS: usize = 2;

pub(super) struct Distill {
    beta: f32,
    temperature: f32,
    can_share_prefixes: bool,
}

impl Distill {
    pub fn new(settings: &Train, base: &Base) -> Self {
        let mut models = [base].into_iter().chain(base.teacher());
        Self {
            beta: settings.beta as f32,
            temperature: settings.temperature as f32,
            can_share_prefixes: models.all(|model| model.architecture.can_share_prefixes()),
        }
    }
}

const TEACHER_KEY: &str = "train.teacher";

/// Refuses a teacher that cannot read the student's tokens of `sets`, and rows that the student cannot answer.
pub fn check(recipe: &Recipe, base: &Base, tokenizer: &Tokenizer, sets: &[&Dataset]) -> Result<()> {
    let Some(teacher) = base.teacher() else { return Ok(()) };
    let theirs = Tokenizer::load(&teacher.files, &recipe.data)
        .map_err(|error| error.at(recipe.place_of(TEACHER_KEY)))?;
    let count = tokenizer.token_count();
    if theirs.token_count() != count || theirs.fingerprint(count)? != tokenizer.fingerprint(count)? {
        let cause = format!(
            "has another tokenizer than the student, with {} tokens beside the student's {count}, so their \
             probabilities are not of the same tokens",
            theirs.token_count()
        );
        let hint = "choose a teacher of the student's family; or have it answer the prompts with `peft generate`, and \
                    train on those answers with the task \"sft\"";
        return Err(recipe.error(TEACHER_KEY, cause, hint));
    }

    let positions = teacher.architecture.context_length();
    sets.iter().try_for_each(|data| check_set(recipe, positions, data))
}

fn check_set(recipe: &Recipe, positions: usize, data: &Dataset) -> Result<()> {
    let answer = if recipe.train.samples_answers() { recipe.sampled_length() } else { 0 };
    let longest = data.examples.summary().longest.saturating_add(answer).min(recipe.data.length_limit());
    if longest > positions {
        let cause = format!("has {positions} positions, and a row may have {longest} tokens");
        return Err(recipe.error(TEACHER_KEY, cause, format!("set `data.max_length` to {positions}")));
    }
    if recipe.train.samples_answers()
        && let Some(row) = data.examples.iter().find(|row| row.prompt().is_empty())
    {
        let cause = "this row has no prompt for the student to answer";
        return Err(Error::input(cause, "give it one, or set `train.lmbda` to 0").at(&row.location));
    }
    Ok(())
}

impl Objective for Distill {
    fn weights(&self, example: &Example) -> Weights {
        [example.target_count() as f64, 0.0]
    }

    fn batch(&self, _: &Architecture, examples: &Examples, rows: &[usize], dropout: Option<Key>) -> Batch {
        Batch::of_texts(examples, rows, dropout, self.can_share_prefixes)
    }

    fn score(
        &self,
        scorer: &Scorer,
        batch: &Batch,
        hidden: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let student = scorer.model;
        let teacher =
            student.teacher.as_deref().ok_or_else(|| Error::failure("the teacher is not loaded"))?;
        let teachers_pass = Pass::new(teacher, None, &batch.input)?;
        let teachers_hidden = teachers_pass.infer()?;
        let pass = Pass::for_head(student, scorer.adapter, &batch.input);

        let [scale, _] = scales.unwrap_or_default();
        let settings = Divergence {
            vocabulary: student.architecture.vocabulary.min(teacher.architecture.vocabulary),
            caps: [student, teacher].map(|model| model.architecture.logit_cap),
            temperature: self.temperature,
            beta: self.beta,
            scale: scale as f32,
        };
        let own = pass.head_input(&hidden)?;
        let taught = teachers_pass.head_input(&teachers_hidden)?;
        let found = hidden.device().run(|| ops::distill(own, taught, settings, scales.is_some()))?;
        let on_device = found.values;
        let read = move || {
            let mut sums = MetricSums::default();
            for [divergence, entropy] in on_device.to_vec()?.as_chunks().0 {
                sums.add([f64::from(*divergence), f64::from(*entropy), 1.0]);
            }
            Ok(sums)
        };
        Ok((Box::new(read), found.gradient))
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(LOSS) / sums.at(TOKENS)
    }

    fn training_metrics(&self, sums: &MetricSums) -> Metrics {
        metrics_of([("entropy", sums.at(ENTROPY) / sums.at(TOKENS))])
    }
}
