//! What each answer has scored.

use serde_json::{Map, Value};

use super::answers::Completion;
use super::bleu;

/// One score, for each question.
#[derive(Debug, Clone)]
pub enum Column {
    /// The whole set's score is their mean.
    Values(Vec<f64>),
    Bleu(Vec<bleu::Counts>),
}

impl Column {
    /// The score of a set of questions, in which one may come several times.
    pub fn over(&self, questions: impl ExactSizeIterator<Item = usize>) -> f64 {
        match self {
            Self::Values(values) => {
                let count = questions.len() as f64;
                questions.map(|question| values[question]).sum::<f64>() / count
            }
            Self::Bleu(counts) => {
                let mut total = bleu::Counts::default();
                questions.for_each(|question| total += counts[question]);
                total.corpus_score()
            }
        }
    }

    pub fn of_one(&self, question: usize) -> f64 {
        match self {
            Self::Values(values) => values[question],
            Self::Bleu(counts) => counts[question].sentence_score(),
        }
    }

    /// Whether each answer is either right or wrong.
    pub fn is_binary(&self) -> bool {
        matches!(self, Self::Values(values) if values.iter().all(|value| [0.0, 1.0].contains(value)))
    }
}

#[derive(Debug, Clone)]
pub struct Grades {
    pub completions: Vec<Completion>,
    /// Each has its name, without `eval_`.
    pub(super) columns: Vec<(String, Column)>,
}

impl Grades {
    /// The scores of the whole set, as an evaluation names them.
    pub fn metrics(&self) -> Map<String, Value> {
        let score = |(name, column): &(String, Column)| {
            (format!("eval_{name}"), column.over(0..self.completions.len()).into())
        };
        self.columns.iter().map(score).collect()
    }

    /// Each score's name, and its value for each answer.
    pub fn by_answer(&self) -> impl Iterator<Item = (&str, Vec<f64>)> {
        let values =
            |column: &Column| (0..self.completions.len()).map(|answer| column.of_one(answer)).collect();
        self.columns.iter().map(move |(name, column)| (name.as_str(), values(column)))
    }

    pub fn cut_count(&self) -> usize {
        self.completions.iter().filter(|completion| completion.is_cut).count()
    }
}
