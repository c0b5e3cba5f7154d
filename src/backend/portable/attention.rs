//! Attention that holds a segment's scores whole.

use candle_core::{D, Device::Cpu, Result, Tensor};
use peft_kernels::{Attention, Segment};

/// The inputs are the queries, the keys and the values.
pub fn attention(spec: &Attention, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
    // This turns [tokens, heads × dim] into [heads, tokens, dim].
    let by_head = |x: Tensor| x.reshape((x.dim(0)?, (), spec.head_dim))?.transpose(0, 1)?.contiguous();
    let group_size = spec.heads / spec.kv_heads;
    let kv_head_of = Tensor::from_iter((0..spec.heads).map(|head| (head / group_size) as u32), &Cpu)?;
    let mut outputs = Vec::new();
    for (index, segment) in spec.segments.iter().enumerate() {
        let rows = segment.queries.len();
        let len = segment.context_len();
        let context = Tensor::from_iter(segment.context().map(|row| row as u32), &Cpu)?;
        let seen = |x: &Tensor| by_head(x.index_select(&context, 0)?)?.index_select(&kv_head_of, 0);

        let queries = by_head(q.narrow(0, segment.queries.start, rows)?)?;
        let mut scores = (queries.matmul(&seen(k)?.t()?)? * f64::from(spec.scale))?;
        if let Some(cap) = spec.score_cap.map(f64::from) {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        if let Some(bias) = spec.bias {
            scores = (scores + Tensor::from_slice(&bias[index], (spec.heads, rows, len), &Cpu)?)?;
        }
        let scores = scores.broadcast_add(&mask(spec, segment)?)?;

        let scores = match spec.sinks {
            Some(sinks) => {
                let sinks = Tensor::from_slice(sinks, (spec.heads, 1, 1), &Cpu)?.repeat((1, rows, 1))?;
                Tensor::cat(&[scores, sinks], 2)?
            }
            None => scores,
        };
        let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?.detach())?.exp()?;
        let mut weights = weights.narrow(2, 0, len)?.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?;
        if let Some(dropout) = spec.dropout {
            let factors = (0..spec.heads).flat_map(|head| {
                let tokens = segment.queries.clone();
                tokens.flat_map(move |token| (0..len).map(dropout.for_head(head).factors(token)))
            });
            weights = (weights * Tensor::from_iter(factors, &Cpu)?.reshape((spec.heads, rows, len))?)?;
        }
        outputs.push(weights.matmul(&seen(v)?)?.transpose(0, 1)?.reshape((rows, ()))?);
    }
    Tensor::cat(&outputs, 0)
}

/// [queries, context], with zero where a query sees a key and minus infinity elsewhere.
fn mask(spec: &Attention, segment: &Segment) -> Result<Tensor> {
    let len = segment.context_len();
    let entries = (segment.parent.len()..len).flat_map(|query| {
        (0..len).map(move |key| {
            let in_window = spec.window.is_none_or(|window| query.abs_diff(key) < window);
            if in_window && (key <= query || !spec.causal) { 0.0 } else { f32::NEG_INFINITY }
        })
    });
    Tensor::from_iter(entries, &Cpu)?.reshape((segment.queries.len(), len))
}
