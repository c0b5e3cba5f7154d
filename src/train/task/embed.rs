//! Sentence embeddings, with sentence-transformers' `MultipleNegativesRankingLoss`: each anchor is to find its own
//! match among all other texts of the step.
//!
//! A step of several batches first embeds all its texts without a gradient. That gives the loss's gradient by each
//! embedding, which the batches then take back through the model. So how a step is split changes only rounding.

use std::collections::{BTreeMap, HashMap};

use candle_core::{Device::Cpu, Tensor};

use super::classify::log_softmax;
use super::objective::{
    Objective, OwnedObjective, Pending, Scorer, Step, Weights, metrics_of, scored_on_host,
};
use super::sums::MetricSums;
use crate::config::Recipe;
use crate::data::{Batch, Dataset, shard_rows};
use crate::error::{Error, Result};
use crate::model::Pass;
use crate::ops::Value;
use crate::run::metrics::Metrics;

// The indices of the sums.
const LOSS: usize = 0;
const ROWS: usize = 1;
const FIRST_PLACES: usize = 2;
const RECIPROCAL_RANKS: usize = 3;

/// So many anchors are compared with all texts at a time.
const ANCHOR_PART: usize = 256;
/// This is the epsilon of PyTorch's `normalize`.
const SMALLEST_NORM: f32 = 1e-12;

/// The embeddings of each row's texts, its anchor's first.
type Embedded = BTreeMap<usize, Vec<Vec<f32>>>;

pub(super) struct Embed {
    scale: f64,
    /// What the rows have come to in the whole step. Without it, a batch is a step of its own.
    contrasts: Option<BTreeMap<usize, Contrast>>,
}

struct Contrast {
    loss: f64,
    /// The gradient of all rows' losses by this row's embeddings.
    gradient: Vec<f32>,
}

fn norm(vector: &[f32]) -> f32 {
    vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(SMALLEST_NORM)
}

/// A row for each of the `vectors`, with the length 1.
fn directions(vectors: &[&Vec<f32>]) -> Result<Tensor> {
    let unit = |vector: &&Vec<f32>| {
        let norm = norm(vector);
        Vec::from_iter(vector.iter().map(|value| value / norm))
    };
    Ok(Tensor::new(Vec::from_iter(vectors.iter().map(unit)), &Cpu)?)
}

/// The gradient by `vector`, from that by its direction.
fn through_norm(vector: &[f32], gradient: &[f32]) -> Vec<f32> {
    let norm = norm(vector);
    let along = vector.iter().zip(gradient).map(|(value, slope)| value * slope).sum::<f32>() / norm;
    vector.iter().zip(gradient).map(|(value, slope)| (slope - along * value / norm) / norm).collect()
}

fn by_row(batch: &Batch, outputs: &Value) -> Result<Embedded> {
    let vectors = Vec::from_iter(outputs.to_vec()?.chunks(outputs.shape()[1]).map(<[f32]>::to_vec));
    Ok(batch.members.iter().map(|member| (member.row, vectors[member.outputs.clone()].to_vec())).collect())
}

/// Refuses steps in which an anchor's match is the only text to choose.
pub(super) fn check(recipe: &Recipe, train: &Dataset) -> Result<()> {
    let is_alone = recipe.train.rows_a_step() == 1 && !recipe.train.packing;
    if (is_alone || train.examples.len() == 1) && train.examples.iter().all(|row| row.candidates().len() == 1)
    {
        let cause = "a step has one row and no `negative`, so its anchor has no other text to be told from";
        return Err(Error::input(
            cause,
            "raise `train.per_device_train_batch_size`, or add rows or negatives",
        ));
    }
    Ok(())
}

impl Embed {
    pub fn new(scale: f64) -> Self {
        Self { scale, contrasts: None }
    }

    /// The embeddings of all replicas' rows.
    fn embed_all(&self, step: &Step) -> Result<Embedded> {
        let Scorer { model, adapter, .. } = step.scorer;
        let mut own = Vec::new();
        step.for_own_batches(|rows| {
            let batch = self.batch(&model.architecture, step.examples, rows, step.dropout);
            own.extend(Pass::new(model, adapter, &batch.input)?.infer()?.to_vec()?);
            Ok(())
        })?;

        let mut embedded = Embedded::new();
        let shards = shard_rows(step.examples, step.rows, step.group.size());
        for (bytes, rows) in step.group.gather_bytes(bytemuck::cast_slice(&own))?.iter().zip(shards) {
            let values = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes));
            let mut vectors = values.chunks(model.architecture.hidden).map(<[f32]>::to_vec);
            for row in rows {
                let texts = 1 + step.examples.get(row).candidates().len();
                embedded.insert(row, vectors.by_ref().take(texts).collect());
            }
        }
        Ok(embedded)
    }

    /// Each anchor's scaled cosines with the `candidates`.
    fn logits(&self, anchors: &Tensor, candidates: &Tensor) -> Result<Vec<Vec<f32>>> {
        Ok((anchors.matmul(&candidates.t()?)? * self.scale)?.to_vec2()?)
    }

    fn contrast(&self, embedded: &Embedded) -> Result<BTreeMap<usize, Contrast>> {
        let anchors = directions(&Vec::from_iter(embedded.values().map(|texts| &texts[0])))?;
        let candidates = directions(&Vec::from_iter(embedded.values().flat_map(|texts| &texts[1..])))?;
        let mut losses = Vec::new();
        let mut d_cosines = Vec::new();
        let mut matching = 0;
        for (logits, texts) in self.logits(&anchors, &candidates)?.iter().zip(embedded.values()) {
            let log_probs = log_softmax(logits);
            let slope = |(at, log_prob): (usize, &f64)| {
                (self.scale * (log_prob.exp() - f64::from(at == matching))) as f32
            };
            d_cosines.push(Vec::from_iter(log_probs.iter().enumerate().map(slope)));
            losses.push(-log_probs[matching]);
            matching += texts.len() - 1;
        }

        let d_cosines = Tensor::new(d_cosines, &Cpu)?;
        let d_anchors = d_cosines.matmul(&candidates)?.to_vec2::<f32>()?;
        let mut d_candidates = d_cosines.t()?.matmul(&anchors)?.to_vec2::<f32>()?.into_iter();
        let mut contrasts = BTreeMap::new();
        for (((row, texts), d_anchor), loss) in embedded.iter().zip(d_anchors).zip(losses) {
            let d_directions = [d_anchor].into_iter().chain(d_candidates.by_ref().take(texts.len() - 1));
            let gradient = d_directions.zip(texts).flat_map(|(slopes, text)| through_norm(text, &slopes));
            contrasts.insert(*row, Contrast { loss, gradient: gradient.collect() });
        }
        Ok(contrasts)
    }
}

impl Objective for Embed {
    fn for_step(&self, step: &Step) -> Result<Option<OwnedObjective>> {
        if step.is_one_batch {
            return Ok(None);
        }
        let contrasts = self.contrast(&self.embed_all(step)?)?;
        Ok(Some(Box::new(Self { scale: self.scale, contrasts: Some(contrasts) })))
    }

    /// Each anchor searches the set's distinct texts. Its other rows' matches are no rivals of this row's.
    fn evaluate_at_once(&self, step: &Step) -> Result<Option<MetricSums>> {
        let embedded = self.embed_all(step)?;
        let mut places = HashMap::new();
        let mut corpus = Vec::new();
        let mut matches_of = HashMap::<_, Vec<usize>>::new();
        let mut searches = Vec::new();
        for (row, vectors) in &embedded {
            let example = step.examples.get(*row);
            for (text, vector) in example.candidates().iter().zip(&vectors[1..]) {
                if *places.entry(text.clone()).or_insert(corpus.len()) == corpus.len() {
                    corpus.push(vector);
                }
            }
            let matching = places[&example.candidates()[0]];
            matches_of.entry(example.tokens.clone()).or_default().push(matching);
            searches.push((&vectors[0], example.tokens, matching));
        }

        let corpus = directions(&corpus)?;
        let mut sums = MetricSums::default();
        for part in searches.chunks(ANCHOR_PART) {
            let anchors = directions(&Vec::from_iter(part.iter().map(|(anchor, ..)| *anchor)))?;
            for (mut logits, (_, anchor, matching)) in self.logits(&anchors, &corpus)?.into_iter().zip(part) {
                for other in matches_of[anchor].iter().filter(|other| *other != matching) {
                    logits[*other] = f32::NEG_INFINITY;
                }
                // A tie counts against it, or a model that gives all texts one vector would be perfect.
                let rank = logits.iter().filter(|logit| **logit >= logits[*matching]).count();
                sums.add([-log_softmax(&logits)[*matching], 1.0, f64::from(rank == 1), 1.0 / rank as f64]);
            }
        }
        Ok(Some(sums))
    }

    fn score(
        &self,
        _: &Scorer,
        batch: &Batch,
        outputs: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let of_batch;
        let contrasts = match &self.contrasts {
            Some(contrasts) => contrasts,
            None => {
                of_batch = self.contrast(&by_row(batch, &outputs)?)?;
                &of_batch
            }
        };
        let [scale, _] = scales.unwrap_or_default();
        let mut sums = MetricSums::default();
        let mut gradient = Vec::new();
        for member in &batch.members {
            let contrast = &contrasts[&member.row];
            sums.add([contrast.loss, 1.0]);
            gradient.extend(contrast.gradient.iter().map(|slope| scale as f32 * slope));
        }
        scored_on_host(sums, &outputs, gradient, scales)
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(LOSS) / sums.at(ROWS)
    }

    fn evaluation_metrics(&self, sums: &MetricSums) -> Metrics {
        let rows = sums.at(ROWS);
        metrics_of([("recall_at_1", sums.at(FIRST_PLACES) / rows), ("mrr", sums.at(RECIPROCAL_RANKS) / rows)])
    }
}
