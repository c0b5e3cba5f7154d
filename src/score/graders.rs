//! The graders that a recipe names.

use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use super::answers::Completion;
use super::grades::{Column, Grades};
use super::number::final_number;
use super::program::{Program, is_name};
use super::rouge::rouge_l;
use super::{bleu, json};
use crate::config::{Metric, Recipe, RowKind};
use crate::data::Question;
use crate::error::{Error, Result, quoted};

/// With more fields than this, none gets a score of its own.
const MAX_NAMED_FIELDS: usize = 16;

/// One program serves all of a run's grading, and starts when it is first needed.
pub struct Graders {
    recipe: Recipe,
    /// The keys of JSON answers that have a score of their own.
    fields: Vec<String>,
    /// The names that the user's program may not give a score.
    taken: Vec<String>,
    program: Mutex<Option<Program>>,
}

impl Graders {
    /// `questions` are all that may be graded, and `taken` are the names of the task's metrics.
    pub fn new<'q>(
        recipe: &Recipe,
        questions: impl Iterator<Item = &'q Question>,
        taken: Vec<String>,
    ) -> Self {
        let fields =
            if recipe.score.metrics.contains(&Metric::Json) { common_fields(questions) } else { Vec::new() };
        let mut graders = Self { recipe: recipe.clone(), fields, taken, program: Mutex::default() };
        graders.taken.extend(graders.known_names());
        graders
    }

    /// The names of the built-in scores that the recipe asks for, without `eval_`.
    pub fn known_names(&self) -> Vec<String> {
        self.built_in_columns(&[]).into_iter().map(|(name, _)| name).collect()
    }

    fn built_in_columns(&self, pairs: &[(&str, &Question)]) -> Vec<(String, Column)> {
        self.recipe.score.metrics.iter().flat_map(|metric| columns_of(*metric, &self.fields, pairs)).collect()
    }

    /// Starts the user's program, if there is one, so that a wrong command shows early.
    pub fn start(&self) -> Result<()> {
        self.program().map(drop)
    }

    fn program(&self) -> Result<MutexGuard<'_, Option<Program>>> {
        let mut program = self.program.lock().unwrap_or_else(PoisonError::into_inner);
        if program.is_none() && !self.recipe.score.command.is_empty() {
            *program = Some(Program::start(&self.recipe, self.taken.clone())?);
        }
        Ok(program)
    }

    /// There is a completion for each question. It fails once `stop` is set.
    pub fn grade<'q>(
        &self,
        questions: impl IntoIterator<Item = &'q Question>,
        completions: Vec<Completion>,
        stop: &AtomicBool,
    ) -> Result<Grades> {
        let pairs = Vec::from_iter(completions.iter().map(|completion| &completion.text[..]).zip(questions));
        let mut columns = self.built_in_columns(&pairs);
        if let Some(program) = &mut *self.program()? {
            columns.extend(
                program.grade(&pairs, stop)?.into_iter().map(|(name, values)| (name, Column::Values(values))),
            );
        }
        Ok(Grades { completions, columns })
    }

    /// The weight in GRPO's reward of the score `name`, if it is a reward at all.
    pub fn weight_of(&self, name: &str) -> Option<f64> {
        let weights = &self.recipe.score.weights;
        if !weights.is_empty() {
            return weights.get(name).copied();
        }
        // The further scores of `json` only tell more of the first.
        let is_detail = name.starts_with("json_") && self.taken.iter().any(|known| known == name);
        (!is_detail).then_some(1.0)
    }

    /// Refuses a weight for a score that is not among `names`.
    pub fn check_weights(&self, names: &[String]) -> Result<()> {
        let Some(name) = self.recipe.score.weights.keys().find(|name| !names.contains(name)) else {
            return Ok(());
        };
        let cause = format!("names `{name}`, which no grader gives");
        Err(self.recipe.error("score.weights", cause, format!("the scores are {}", quoted(names))))
    }

    /// Ends the user's program, which must end well.
    pub fn finish(&self) -> Result<()> {
        let program = self.program.lock().unwrap_or_else(PoisonError::into_inner).take();
        program.map_or(Ok(()), Program::finish)
    }
}

/// An answer gets its best score against any of its references.
fn columns_of(metric: Metric, fields: &[String], pairs: &[(&str, &Question)]) -> Vec<(String, Column)> {
    let best = |name: &str, score: &dyn Fn(&str, &str) -> f64| {
        let of_one = |(answer, question): &(&str, &Question)| {
            question.references.iter().map(|reference| score(answer, reference)).fold(0.0, f64::max)
        };
        (name.to_owned(), Column::Values(pairs.iter().map(of_one).collect()))
    };
    let as_json = |name: &str, score: &dyn Fn(&Value, &Value) -> f64| {
        best(name, &|answer, reference| {
            json::parse(answer).zip(json::parse(reference)).map_or(0.0, |(a, b)| score(&a, &b))
        })
    };
    match metric {
        Metric::ExactMatch => {
            vec![best("exact_match", &|answer, reference| (answer.trim() == reference.trim()).into())]
        }
        Metric::Number => vec![best("number", &|answer, reference| {
            (final_number(answer) == final_number(reference)).into()
        })],
        Metric::RougeL => vec![best("rouge_l", &rouge_l)],
        Metric::Bleu => {
            let counts =
                pairs.iter().map(|(answer, question)| bleu::Counts::of(answer, &question.references));
            vec![("bleu".to_owned(), Column::Bleu(counts.collect()))]
        }
        Metric::Json => {
            let mut columns = vec![
                as_json("json", &|answer, reference| json::are_equal(answer, reference).into()),
                as_json("json_valid", &|_, _| 1.0),
                as_json("json_fields", &json::share_of_fields),
            ];
            for field in fields {
                let has_it = |answer: &Value, reference: &Value| {
                    answer.get(field).is_some_and(|own| json::are_equal(own, &reference[field]))
                };
                columns.push(as_json(&format!("json_fields/{field}"), &|answer, reference| {
                    has_it(answer, reference).into()
                }));
            }
            columns
        }
    }
}

/// The outermost keys that every reference has, and that can be part of a metric's name.
fn common_fields<'q>(questions: impl Iterator<Item = &'q Question>) -> Vec<String> {
    let mut references =
        questions.flat_map(|question| &question.references).map(|text| json::parse(text).unwrap_or_default());
    let Some(Value::Object(mut fields)) = references.next() else { return Vec::new() };
    for reference in references {
        fields.retain(|key, _| reference.get(key).is_some());
    }
    if fields.len() > MAX_NAMED_FIELDS {
        return Vec::new();
    }
    fields.into_iter().map(|(key, _)| key).filter(|key| is_name(key)).collect()
}

/// Refuses references under which even a perfect answer would score zero.
pub fn check_references(recipe: &Recipe, questions: &[Question]) -> Result<()> {
    let references =
        || questions.iter().flat_map(|question| question.references.iter().map(move |text| (question, text)));
    if !recipe.score.metrics.is_empty()
        && recipe.train.row_kind() == RowKind::Prompts
        && let Some((question, _)) = references().find(|(_, text)| text.is_empty())
    {
        let cause = "`score.metrics` compares each answer with a reference, but this row has none";
        let hint =
            "give it an `answer` column, or choose one with `score.reference`; `score.command` needs none";
        return Err(Error::input(cause, hint).at(&question.location));
    }
    for metric in &recipe.score.metrics {
        let (name, lack, unfit) = match metric {
            Metric::ExactMatch | Metric::Bleu => continue,
            Metric::Number => {
                ("number", "has no number", references().find(|(_, text)| final_number(text).is_none()))
            }
            Metric::Json => {
                ("json", "is not JSON", references().find(|(_, text)| json::parse(text).is_none()))
            }
            Metric::RougeL => {
                let letters =
                    || references().flat_map(|(_, text)| text.chars()).filter(|c| c.is_alphabetic());
                if 2 * letters().filter(char::is_ascii).count() >= letters().count() {
                    continue;
                }
                let cause = "has \"rouge_l\", which reads only a to z and digits, but the references are in another script";
                return Err(recipe.error(
                    "score.metrics",
                    cause,
                    "remove it, or score them with `score.command`",
                ));
            }
        };
        if let Some((question, text)) = unfit {
            let cause = format!(
                "`score.metrics` has \"{name}\", but a reference for this prompt {lack}: {:.200}",
                Value::from(&text[..]).to_string()
            );
            return Err(Error::input(
                cause,
                "fix the row, choose the reference with `score.reference`, or remove the metric",
            )
            .at(&question.location));
        }
    }
    Ok(())
}
