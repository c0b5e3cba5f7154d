//! The checks of generation's operations.

use peft_kernels::quant::ggml;
use peft_kernels::{Attention, Draw, PAGE_SLOTS, PageLayout, Segment};

use super::inputs::{QUANTIZED, Results, Sizes, ggml_weight, lora, on_host, random, random_f32, weight};
use crate::ops::decoding::{Decoding, KvPages, sample};
use crate::ops::device::Device;
use crate::ops::lora::Projection;
use crate::ops::value::Value;
use crate::ops::weight::Format;

pub fn all(device: &Device, sizes: Sizes) -> Results {
    Ok([matmuls(device, sizes)?, attention(device, sizes)?, sampling(device, sizes)?].concat())
}

fn matmuls(device: &Device, sizes: Sizes) -> Results {
    let mut results = Vec::new();
    for (rows, shape, rank) in sizes.pick((3, [24, 320], 3), [(1, [37, 70], 8), (17, [9, 832], 16)]) {
        let mut weights = vec![weight(device, shape, Format::Dense)?];
        for format in QUANTIZED {
            weights.push(weight(device, shape, format)?);
        }
        if shape[1].is_multiple_of(32) {
            weights.push(ggml_weight(device, shape, ggml::Type::Q4_0)?);
        }
        let x = random(device, 1, [rows, shape[1]])?;
        let residual = random(device, 2, [rows, shape[0]])?;
        let bias = random_f32(device, 6, [1, shape[0]])?;
        let lora = lora(device, shape, rank)?;
        let decoding = Decoding::default();
        for weight in &weights {
            let plain = Projection { weight, bias: None, lora: None, dropout: None };
            let adapted = Projection { bias: Some(&bias), lora: Some(&lora), ..plain };
            let sums = decoding.project(&x, &[adapted], Some(&residual))?;
            results.extend([sums[0].to_vec()?, decoding.logits(&x, plain)?.to_vec()?]);
        }
    }
    Ok(results)
}

/// A text fills the cache. Then it gets one more token, and another text goes on from within it.
fn attention(device: &Device, sizes: Sizes) -> Results {
    let mut results = Vec::new();
    let lengths = sizes.pick(PAGE_SLOTS + 3, [2 * sizes.tiles.attention_rows + 3]);
    for (head_dim, len) in sizes.head_dims().into_iter().zip(lengths.into_iter().cycle()) {
        let mut pages = KvPages::new(device, PageLayout { kv_heads: 2, head_dim })?;
        let text = Vec::from_iter(PAGE_SLOTS as u32..=(PAGE_SLOTS + len) as u32);
        let slots = [&text[..], &text[..5], &[0, 1]].concat();
        let first = [Segment { queries: 0..len, keys: 0..len, parent: 0..0 }];
        let second = [
            Segment { queries: 0..1, keys: len..len + 1, parent: 0..len },
            Segment { queries: 1..3, keys: len + 6..len + 8, parent: len + 1..len + 6 },
        ];
        let plain = Attention {
            segments: &second,
            heads: 4,
            kv_heads: 2,
            head_dim,
            scale: (head_dim as f32).sqrt().recip() * 4.0,
            causal: true,
            window: None,
            score_cap: None,
            bias: None,
            sinks: None,
            dropout: None,
        };
        for (spare_pages, segments, tokens) in [(2, &first[..], len), (3, &second[..], 3)] {
            pages.grow_to(len / PAGE_SLOTS + spare_pages)?;
            let keys = random(device, tokens as u64, [tokens, 2 * head_dim])?;
            let values = random(device, 1 + tokens as u64, keys.shape())?;
            pages.store(segments, &slots, [&keys, &values])?;
        }
        let queries = random(device, 1, [3, 4 * head_dim])?;
        let sinks = Some(&[0.5, -1.0, 2.0, 0.0][..]);
        for spec in [plain, Attention { window: Some(4), score_cap: Some(1.5), sinks, ..plain }] {
            results.push(pages.attend(&spec, &slots, &queries)?.to_vec()?);
        }
    }
    Ok(results)
}

fn sampling(device: &Device, sizes: Sizes) -> Results {
    let plain = Draw { temperature: 0.7, fraction: 0.63, ..Draw::GREEDY };
    let seen = &Vec::from_iter((0..40).step_by(2));
    let draws = [
        Draw::GREEDY,
        plain,
        Draw { top_k: 5, ..plain },
        Draw { top_p: 0.5, fraction: 0.9, ..plain },
        Draw { min_p: 0.3, fraction: 0.2, ..plain },
        Draw { repetition_penalty: 3.0, seen, top_k: 20, top_p: 0.8, ..plain },
    ];
    let mut tokens = Vec::new();
    for (vocabulary, cap) in sizes.pick((41, None), [(5 * sizes.tiles.row_threads + 1, Some(3.0))]) {
        // Every storage type holds these exactly, and some are equal.
        let logits = ((on_host(5, [draws.len(), vocabulary])? * 32.0)?.round()? / 8.0)?;
        tokens.extend(sample(&Value::activations(device, &logits)?, cap, &draws)?);
    }
    let spoilt = Value::from_vec(device, vec![0.0, f32::NAN, 1.0, 0.0, 2.0, 1.0], [2, 3])?;
    tokens.extend(sample(&spoilt, None, &[plain, Draw::GREEDY])?);
    // A token's bits are compared one by one, since no tolerance may let its neighbour pass.
    let bits = |token: Option<u32>| (0..32).map(move |bit| (token.unwrap_or(u32::MAX) >> bit & 1) as f32);
    Ok(vec![tokens.into_iter().flat_map(bits).collect()])
}
