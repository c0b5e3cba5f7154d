//! The routers' loss, which is least when tokens spread evenly over the experts.
//!
//! For a group of rows it is `experts × Σ f × p`. Over all its tokens in all blocks, `f` is the share that goes to an
//! expert, and `p` that expert's mean probability. Only `p` has a gradient.

use std::ops::Range;

use candle_core::{Device::Cpu, Tensor};

use crate::error::Result;
use crate::ops::{self, Shared, Tape, Value, Var};

pub struct Balance {
    /// Runs of tokens. A prefix that rows share is there for each of them.
    spans: Vec<Range<usize>>,
    groups: Vec<Group>,
    /// Each block's mean shares in each span, as [`ops::route`] lays them out.
    means: Vec<Shared>,
}

struct Group {
    rows: usize,
    spans: Range<usize>,
}

impl Balance {
    /// `rows` has the tokens of each row, and each `group_size` of those are a group.
    pub fn new(rows: &[Vec<Range<usize>>], group_size: usize, blocks: usize) -> Self {
        let mut spans = Vec::new();
        let mut groups = Vec::new();
        for rows in rows.chunks(group_size) {
            let first = spans.len();
            spans.extend(rows.iter().flatten().filter(|span| !span.is_empty()).cloned());
            groups.push(Group { rows: rows.len(), spans: first..spans.len() });
        }
        Self { spans, groups, means: (0..blocks).map(|_| Shared::default()).collect() }
    }

    pub(super) fn note<'a>(&'a self, tape: &mut Tape<'a>, block: usize, shares: &Var) -> Result<()> {
        let means = ops::mean_rows(tape, shares, &self.spans)?;
        Shared::publish(tape, &means, &self.means[block..=block])
    }

    /// After the forward pass, returns the sum of each group's loss times its rows. It leaves `scale` times the
    /// gradient of that for the backward pass.
    pub fn finish(&self, scale: f64) -> Result<f64> {
        let noted = Vec::from_iter(self.means.iter().filter_map(|slot| Some((slot, slot.value()?))));
        let Some((_, first)) = noted.first() else { return Ok(0.0) };
        let [_, width] = first.shape();
        let experts = width / 2;
        let mut sums = vec![0.0; self.spans.len() * width];
        for (_, means) in &noted {
            for (sum, mean) in sums.iter_mut().zip(means.to_vec()?) {
                *sum += f64::from(mean);
            }
        }

        let mut loss = 0.0;
        let mut gradient = vec![0.0; sums.len()];
        for Group { rows, spans } in &self.groups {
            let tokens: usize = self.spans[spans.clone()].iter().map(Range::len).sum();
            let weight_of = |span: usize| self.spans[span].len() as f64 / (tokens * noted.len()) as f64;
            let mean_of = |col: usize| {
                spans.clone().map(|span| weight_of(span) * sums[span * width + col]).sum::<f64>()
            };
            for expert in 0..experts {
                let slope = (rows * experts) as f64 * mean_of(experts + expert);
                loss += slope * mean_of(expert);
                for span in spans.clone() {
                    gradient[span * width + expert] = (scale * slope * weight_of(span)) as f32;
                }
            }
        }
        let gradient = Tensor::from_vec(gradient, (self.spans.len(), width), &Cpu)?;
        for (slot, means) in noted {
            slot.add_gradient(Value::activations(means.device(), &gradient)?, means.device())?;
        }
        Ok(loss)
    }
}
