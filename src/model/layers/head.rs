//! What follows the final hidden states: a language model's head, or a classifier's.

use crate::error::{Error, Result};
use crate::model::Pass;
use crate::model::architecture::HEAD;
use crate::model::families::names::Step;
use crate::model::load::loader::Linear;
use crate::ops::{self, Projection, Squash, Tape, TrainedHead, Value, Var, Weight};

pub enum Head {
    Language(LanguageHead),
    /// Its frozen layers; the adapter has the trained ones.
    Classifier(Vec<Linear>),
}

pub struct LanguageHead {
    pub weight: Weight,
    /// Logits become `cap × tanh(logit / cap)`.
    pub cap: Option<f32>,
}

/// The log-probabilities of some targets.
pub struct Scores<'a> {
    /// [tokens, 1], in f32.
    pub values: Value,
    backward: Backward<'a>,
}

type Backward<'a> = Box<dyn Fn(&[f32]) -> Result<Value> + 'a>;

impl Scores<'_> {
    /// The gradient, by the hidden states, of the sum of each value times its factor. A head that is trained
    /// gets its own too.
    pub fn gradient(&self, factors: &[f32]) -> Result<Value> {
        (self.backward)(factors)
    }
}

impl LanguageHead {
    fn trained<'a>(&'a self, pass: &'a Pass) -> Option<TrainedHead<'a>> {
        let adapter = pass.adapter?;
        let adapted = |lora| {
            let dropout = pass.dropout(Some(adapter.settings.dropout as f32), HEAD, "");
            let dropout = dropout.map(|dropout| pass.for_outputs(dropout));
            TrainedHead::Adapted(Projection { weight: &self.weight, bias: None, lora: Some(lora), dropout })
        };
        adapter.layer(HEAD).map(adapted).or(adapter.saved(HEAD).map(TrainedHead::Whole))
    }

    /// All logits, for the few tokens from which text is generated. `hidden` is what `pass` gave.
    pub fn logits(&self, pass: &Pass, hidden: &Value) -> Result<Vec<f32>> {
        let mut logits = hidden.device().run(|| match self.trained(pass) {
            Some(head) => head.logits(hidden),
            None => ops::logits(hidden, &self.weight),
        })?;
        self.cap
            .iter()
            .for_each(|cap| logits.iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh()));
        Ok(logits)
    }

    pub fn log_probs<'a>(
        &'a self,
        pass: &'a Pass,
        hidden: &'a Value,
        targets: &'a [u32],
        with_gradients: bool,
    ) -> Result<Scores<'a>> {
        let (device, cap) = (hidden.device(), self.cap);
        let Some(head) = self.trained(pass) else {
            let found =
                device.run(|| ops::target_log_probs(hidden, (&self.weight, cap), targets, with_gradients))?;
            let values = found.values.clone();
            return Ok(Scores { values, backward: Box::new(move |factors| found.gradient(factors)) });
        };
        Ok(Scores {
            values: device.run(|| head.log_probs(hidden, targets, cap))?,
            backward: Box::new(move |factors| device.run(|| head.backward(hidden, targets, cap, factors))),
        })
    }
}

/// From a hidden state for each row to its logits.
pub fn classify<'a>(frozen: &'a [Linear], tape: &mut Tape<'a>, pass: &'a Pass, x: Var) -> Result<Var> {
    let (shape, missing) = (&pass.model.architecture, || Error::failure("the classifier lacks a layer"));
    shape.names.classifier.iter().enumerate().try_fold(x, |x, (index, step)| match *step {
        Step::Frozen(path) => {
            if let Some(whole) = pass.adapter.and_then(|adapter| adapter.saved(path)) {
                return ops::dense(tape, &x, whole);
            }
            let layer = frozen.iter().find(|layer| layer.path == path).ok_or_else(missing)?.under(pass);
            let dropout = layer.dropout.map(|dropout| pass.for_outputs(dropout));
            ops::project(tape, &x, [Projection { dropout, ..layer }]).map(|[y]| y)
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
