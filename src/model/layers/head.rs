//! What follows the final hidden states: a language model's head, or a classifier's.

use peft_kernels::Activation;

use super::context::{Context, Tokens};
use super::linear::Linear;
use crate::adapter::Kind;
use crate::error::{Error, Result};
use crate::model::architecture::HEAD;
use crate::model::family::Step;
use crate::model::load::Loader;
use crate::ops::{
    self, Decoding, Format, Normalizer, Projection, Squash, Tape, TrainedHead, Value, Var, Weight,
};

pub enum Head {
    Language(LanguageHead),
    Classifier(Classifier),
}

/// The frozen parts of a classifier's head. The adapter has the trained ones. That of embeddings has no parts at all.
#[derive(Default)]
pub struct Classifier {
    layers: Vec<Linear>,
    norm: Option<Normalizer>,
}

impl Head {
    /// A language head that `is_tied` is read from the embedding's table.
    pub fn load(loader: &mut Loader, is_tied: bool) -> Result<Self> {
        let shape = &loader.base.architecture;
        if !shape.writes_text() {
            let frozen = shape.head_modules().into_iter().filter(|module| module.kind == Kind::Plain);
            let layers = frozen.map(|module| Linear::load(loader, &module)).collect::<Result<_>>()?;
            let norm = shape.head_norm().map(|path| loader.norm(path)).transpose()?;
            return Ok(Self::Classifier(Classifier { layers, norm }));
        }
        let path = if is_tied { shape.path(shape.names.tokens) } else { HEAD.to_owned() };
        let weight = loader.matrix(&path, Format::Dense)?;
        Ok(Self::Language(LanguageHead { weight, cap: shape.logit_cap }))
    }
}

pub struct LanguageHead {
    pub(super) weight: Weight,
    /// Logits become `cap × tanh(logit / cap)`.
    cap: Option<f32>,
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
    /// gets its own gradient too.
    pub fn gradient(&self, factors: &[f32]) -> Result<Value> {
        (self.backward)(factors)
    }
}

impl LanguageHead {
    fn trained<'a>(&'a self, context: &'a Context) -> Option<TrainedHead<'a>> {
        let adapter = context.adapter?;
        let Some(lora) = adapter.layer(HEAD) else { return adapter.saved(HEAD).map(TrainedHead::Whole) };
        let dropout = context.dropout(Some(adapter.settings.dropout as f32), HEAD, "", Tokens::Outputs);
        Some(TrainedHead::Adapted(Projection { weight: &self.weight, bias: None, lora: Some(lora), dropout }))
    }

    pub fn logits(&self, context: &Context, hidden: &Value) -> Result<Vec<f32>> {
        let mut logits = hidden.device().run(|| match self.trained(context) {
            Some(head) => head.logits(hidden),
            None => ops::logits(hidden, &self.weight),
        })?;
        if let Some(cap) = self.cap {
            for logit in &mut logits {
                *logit = cap * (*logit / cap).tanh();
            }
        }
        Ok(logits)
    }

    pub fn trained_or_frozen<'a>(&'a self, context: &'a Context) -> TrainedHead<'a> {
        let frozen = Projection { weight: &self.weight, bias: None, lora: None, dropout: None };
        self.trained(context).unwrap_or(TrainedHead::Adapted(frozen))
    }

    /// The logits before the cap, which stay on the device.
    pub fn decoded_logits(&self, context: &Context, decoding: &Decoding, hidden: &Value) -> Result<Value> {
        let head = self.trained_or_frozen(context);
        hidden.device().run(|| head.decoded_logits(decoding, hidden))
    }

    /// The logits are divided by `temperature`, after any cap.
    pub fn log_probs<'a>(
        &'a self,
        context: &'a Context,
        hidden: &Value,
        targets: &'a [u32],
        temperature: f32,
        with_gradients: bool,
    ) -> Result<Scores<'a>> {
        let device = hidden.device().clone();
        // The head is linear, so its input and its cap can be divided in place of the logits.
        let divided = move |x: Value| {
            if temperature == 1.0 {
                return Ok(x);
            }
            x.device().run(|| ops::scale_rows(&x, &vec![1.0 / temperature; targets.len()]))
        };
        let hidden = divided(hidden.clone())?;
        let cap = self.cap.map(|cap| cap / temperature);
        let Some(head) = self.trained(context) else {
            let found = device
                .run(|| ops::target_log_probs(&hidden, (&self.weight, cap), targets, with_gradients))?;
            let values = found.values.clone();
            return Ok(Scores {
                values,
                backward: Box::new(move |factors| divided(found.gradient(factors)?)),
            });
        };
        let values = device.run(|| head.log_probs(&hidden, targets, cap))?;
        let backward =
            move |factors: &[f32]| divided(device.run(|| head.backward(&hidden, targets, cap, factors))?);
        Ok(Scores { values, backward: Box::new(backward) })
    }
}

impl Classifier {
    /// Turns the hidden state of each row, or of each wanted token, into its scores.
    pub fn forward<'a>(&'a self, tape: &mut Tape<'a>, context: &'a Context, mut x: Var) -> Result<Var> {
        let shape = context.architecture;
        let trained_whole = |path: &str| context.adapter.and_then(|adapter| adapter.saved(path));
        let missing = || Error::failure("the classifier lacks a layer");
        for (index, step) in shape.head_steps().iter().enumerate() {
            x = match *step {
                Step::Frozen(path) | Step::Trained(path) if let Some(layer) = trained_whole(path) => {
                    ops::dense(tape, &x, layer)?
                }
                Step::Frozen(path) | Step::Unbiased(path) => {
                    let layer = self.layers.iter().find(|layer| layer.path == path).ok_or_else(missing)?;
                    let [output] = ops::project(tape, &x, [layer.projection(context, Tokens::Outputs)])?;
                    output
                }
                Step::Trained(_) => return Err(missing()),
                Step::Norm(_) => ops::normalize(tape, &x, self.norm.as_ref().ok_or_else(missing)?)?,
                Step::Gelu => ops::activate(tape, Activation::Gelu, x, None)?,
                Step::Tanh => ops::squash(tape, x, Squash::Tanh)?,
                Step::Relu => ops::squash(tape, x, Squash::Relu)?,
                Step::Dropout => {
                    let rate = shape.dropout.classifier;
                    let dropout = context.dropout(rate, "classifier", &index.to_string(), Tokens::Outputs);
                    ops::dropout(tape, x, dropout)?
                }
            };
        }
        Ok(x)
    }
}
