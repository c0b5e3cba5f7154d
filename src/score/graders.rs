//! The graders that a recipe names.

use std::sync::atomic::AtomicBool;

use serde_json::Value;

use super::answers::Completion;
use super::grades::{Column, Grades};
use super::number::final_number;
use super::program::{Program, is_name};
use super::rouge::rouge_l;
use super::{bleu, json};
use crate::config::{Metric, Recipe};
use crate::data::Question;
use crate::error::{Error, Result};

/// With more fields than this, none gets a score of its own.
const MAX_NAMED_FIELDS: usize = 16;

pub struct Graders<'a> {
    metrics: &'a [Metric],
    questions: &'a [Question],
    program: Option<Program>,
}

impl<'a> Graders<'a> {
    /// It starts the user's program, which may not give a score one of the `taken` names.
    pub fn start(recipe: &'a Recipe, questions: &'a [Question], mut taken: Vec<String>) -> Result<Self> {
        let mut program = None;
        if !recipe.score.command.is_empty() {
            taken.extend(known_names(recipe, questions));
            program = Some(Program::start(recipe, taken)?);
        }
        Ok(Self { metrics: &recipe.score.metrics, questions, program })
    }

    /// There is a completion for each question. It fails once `stop` is set.
    pub fn grade(&mut self, completions: Vec<Completion>, stop: &AtomicBool) -> Result<Grades> {
        let pairs =
            Vec::from_iter(completions.iter().map(|completion| &completion.text[..]).zip(self.questions));
        let mut columns = Vec::new();
        for metric in self.metrics {
            columns.extend(columns_of(*metric, self.questions, &pairs));
        }
        if let Some(program) = &mut self.program {
            columns.extend(
                program.grade(&pairs, stop)?.into_iter().map(|(name, values)| (name, Column::Values(values))),
            );
        }
        Ok(Grades { completions, columns })
    }

    /// Ends the user's program, which must end well.
    pub fn finish(self) -> Result<()> {
        self.program.map_or(Ok(()), Program::finish)
    }
}

/// The names of the built-in scores that the recipe asks for, without `eval_`.
pub fn known_names(recipe: &Recipe, questions: &[Question]) -> Vec<String> {
    let columns = recipe.score.metrics.iter().flat_map(|metric| columns_of(*metric, questions, &[]));
    columns.map(|(name, _)| name).collect()
}

/// An answer gets its best score against any of its references.
fn columns_of(metric: Metric, questions: &[Question], pairs: &[(&str, &Question)]) -> Vec<(String, Column)> {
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
            for field in common_fields(questions) {
                let has_it = |answer: &Value, reference: &Value| {
                    answer.get(&field).is_some_and(|own| json::are_equal(own, &reference[&field]))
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
fn common_fields(questions: &[Question]) -> Vec<String> {
    let mut references = questions
        .iter()
        .flat_map(|question| &question.references)
        .map(|text| json::parse(text).unwrap_or_default());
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
