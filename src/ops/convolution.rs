//! A short causal convolution of each channel by itself, over segments laid end to end.

use peft_kernels::cpu::mixing;
use peft_kernels::{Segment, SparseRows};

use super::device::Backend;
use super::host;
use super::profile::Work;
use super::tape::{Tape, Var};
use super::value::{Value, expect_below, optional_buffer};
use crate::backend::calls::Convolve;
use crate::backend::{Operation, portable};
use crate::error::Result;

/// Its weights are frozen, and f32.
pub struct Convolution {
    /// [taps, channels]. The last tap is that of the token itself.
    pub filter: Value,
    /// [1, channels]
    pub bias: Option<Value>,
}

/// A row of the output that takes a row of the input through a tap.
#[derive(Clone, Copy)]
struct Link {
    to: u32,
    from: u32,
    tap: u32,
}

/// A token sees the end of its own context and nothing else, so nothing crosses from one row of a batch to the next.
fn links_of(segments: &[Segment], taps: usize) -> Vec<Link> {
    let mut links = Vec::new();
    for Segment { queries, keys, parent } in segments {
        let row_at = |position: usize| match position.checked_sub(parent.len()) {
            Some(own) => keys.start + own,
            None => parent.start + position,
        };
        for (to, position) in queries.clone().zip(parent.len()..) {
            for seen in (position + 1).saturating_sub(taps)..=position {
                let tap = taps - 1 - (position - seen);
                links.push(Link { to: to as u32, from: row_at(seen) as u32, tap: tap as u32 });
            }
        }
    }
    links
}

/// `x` has the rows that the segments' keys and parents name, and the result those of their queries.
pub fn convolve<'a>(
    tape: &mut Tape<'a>,
    x: &Var,
    layer: &'a Convolution,
    segments: &'a [Segment],
) -> Result<Var> {
    let [rows, channels] = x.value.shape();
    let [taps, _] = layer.filter.shape();
    x.value.expect_beside("a convolution", &layer.filter, [taps, channels])?;
    if let Some(bias) = &layer.bias {
        x.value.expect_beside("a convolution", bias, [1, channels])?;
    }
    let tokens = segments.last().map_or(0, |segment| segment.queries.end);
    let out = apply(&x.value, &links_of(segments, taps), tokens, &layer.filter, layer.bias.as_ref())?;
    Ok(tape.output([x], out, move |dy| {
        let mut links = links_of(segments, taps);
        for link in &mut links {
            std::mem::swap(&mut link.to, &mut link.from);
        }
        links.sort_by_key(|link| link.to);
        Ok([apply(&dy, &links, rows, &layer.filter, None)?])
    }))
}

/// `links` are sorted by the output's `rows`.
fn apply(x: &Value, links: &[Link], rows: usize, filter: &Value, bias: Option<&Value>) -> Result<Value> {
    let _timer = x.device().time(Work::Rows, 0);
    let matrix = &SparseRows {
        starts: (0..=rows as u32).map(|row| links.partition_point(|link| link.to < row) as u32).collect(),
        sources: links.iter().map(|link| link.from).collect(),
        weights: None,
    };
    expect_below("a convolution", &matrix.sources, x.shape()[0])?;
    let taps = &Vec::from_iter(links.iter().map(|link| link.tap));
    let shape = [rows, x.shape()[1]];
    // Without a bias, the filter stands in for it, and is not read as such.
    let inputs = [x, filter, bias.unwrap_or(filter)];
    match x.device().backend_for(Operation::Convolution) {
        Backend::Portable => host::forward(inputs, |[x, filter, shift]| {
            let sums = portable::convolve(x, matrix, taps, filter)?;
            if bias.is_some() { sums.broadcast_add(shift) } else { Ok(sums) }
        }),
        Backend::Cpu { isa, .. } => host::compute_as(shape, inputs, |out, [x, filter, shift]| {
            mixing::convolve(*isa, out, x, (matrix, taps), filter, bias.map(|_| shift.row(0)));
        }),
        Backend::Gpu(gpu) => Value::launched(x.device(), shape, |out| {
            let bias = optional_buffer(bias)?;
            gpu.convolve(Convolve {
                out,
                x: x.buffer()?,
                mixing: matrix,
                taps,
                filter: filter.buffer()?,
                bias,
            })
        }),
    }
}
