//! What follows the final hidden states: a language model's head, or a classifier's.

use super::Pass;
use super::family::Step;
use super::loader::Linear;
use crate::error::{Error, Result};
use crate::ops::{self, LogProbs, Squash, Tape, Value, Var, Weight};

pub(super) enum Head {
    Language(LanguageHead),
    /// Its frozen layers; the adapter has the trained ones.
    Classifier(Vec<Linear>),
}

pub struct LanguageHead {
    pub(super) weight: Weight,
    /// Logits become `cap × tanh(logit / cap)`.
    pub(super) cap: Option<f32>,
}

impl LanguageHead {
    /// All logits, for the few tokens from which text is generated.
    pub fn logits(&self, hidden: &Value) -> Result<Vec<f32>> {
        let mut logits = hidden.place().run(|| ops::logits(hidden, &self.weight))?;
        self.cap
            .iter()
            .for_each(|cap| logits.iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh()));
        Ok(logits)
    }

    pub fn log_probs(&self, hidden: &Value, targets: &[u32], with_gradients: bool) -> Result<LogProbs> {
        hidden
            .place()
            .run(|| ops::target_log_probs(hidden, (&self.weight, self.cap), targets, with_gradients))
    }
}

/// From a hidden state for each row to its logits.
pub(super) fn classify<'a>(frozen: &'a [Linear], tape: &mut Tape<'a>, pass: &'a Pass, x: Var) -> Result<Var> {
    let (shape, missing) = (&pass.model.architecture, || Error::failure("the classifier lacks a layer"));
    shape.names.classifier.iter().enumerate().try_fold(x, |x, (index, step)| match *step {
        Step::Frozen(path) => {
            let layer = frozen.iter().find(|layer| layer.path == path).ok_or_else(missing)?.under(pass);
            let dropout = layer.dropout.map(|dropout| pass.for_outputs(dropout));
            ops::project(tape, &x, [ops::Projection { dropout, ..layer }]).map(|[y]| y)
        }
        Step::Trained(path) => {
            ops::dense(tape, &x, pass.adapter.and_then(|adapter| adapter.saved(path)).ok_or_else(missing)?)
        }
        Step::Tanh => ops::squash(tape, x, Squash::Tanh),
        Step::Relu => ops::squash(tape, x, Squash::Relu),
        Step::Dropout => {
            let dropout = pass.dropout(shape.dropout.classifier, "classifier", &index.to_string());
            ops::dropout(tape, x, dropout.map(|dropout| pass.for_outputs(dropout)))
        }
    })
}
