//! From logits to tokens.

use super::lanes::{abs_max, exp, max};
use super::threads::share_map;
use super::{Isa, Mat, with_simd};
use crate::Draw;

/// A token for each row, unless its logits are not finite. With a `cap`, they first become `cap × tanh(logit / cap)`.
pub fn sample(isa: Isa, logits: Mat, cap: Option<f32>, draws: &[Draw]) -> Vec<Option<u32>> {
    share_map(draws.iter().enumerate(), |(row, draw)| {
        let logits = logits.row(row);
        if !isa.vectorize(|| abs_max(logits)).is_finite() {
            return None;
        }
        let mut logits = match cap {
            Some(cap) => logits.iter().map(|logit| cap * (logit / cap).tanh()).collect(),
            None => logits.to_vec(),
        };
        for token in draw.seen {
            let logit = &mut logits[*token as usize];
            let penalized = if *logit < 0.0 {
                *logit * draw.repetition_penalty
            } else {
                *logit / draw.repetition_penalty
            };
            *logit = penalized.clamp(f32::MIN, f32::MAX);
        }
        choose(isa, &logits, draw).map(|token| token as u32)
    })
}

fn choose(isa: Isa, logits: &[f32], draw: &Draw) -> Option<usize> {
    let peak = isa.vectorize(|| max(logits));
    if draw.temperature == 0.0 {
        return logits.iter().position(|logit| *logit == peak);
    }
    let mut weights = logits.to_vec();
    with_simd!(isa, |simd| for weight in &mut weights {
        *weight = exp(simd, (*weight - peak) / draw.temperature);
    });
    if (1..logits.len()).contains(&draw.top_k) {
        let floor = *logits.to_vec().select_nth_unstable_by(draw.top_k - 1, |a, b| b.total_cmp(a)).1;
        clear_below(floor, logits, &mut weights);
    }
    if draw.top_p < 1.0 {
        clear_below(nucleus_floor(draw.top_p, logits, &weights), logits, &mut weights);
    }
    for weight in &mut weights {
        *weight = if *weight < draw.min_p { 0.0 } else { *weight };
    }

    let target = f64::from(draw.fraction) * total(&weights);
    let mut so_far = 0.0;
    weights.iter().position(|weight| {
        so_far += f64::from(*weight);
        so_far > target
    })
}

fn total(weights: &[f32]) -> f64 {
    weights.iter().copied().map(f64::from).sum()
}

fn clear_below(floor: f32, logits: &[f32], weights: &mut [f32]) {
    for (weight, logit) in weights.iter_mut().zip(logits) {
        *weight = if *logit < floor { 0.0 } else { *weight };
    }
}

/// The least logit among the fewest tokens that have `share` of the weights.
fn nucleus_floor(share: f32, logits: &[f32], weights: &[f32]) -> f32 {
    let total = total(weights);
    // All tokens that weigh less than this cannot make up the share that is left out, so they need no sorting.
    let negligible = ((1.0 - f64::from(share)) * total / logits.len() as f64).min(1.0) as f32;
    let mut ranked = Vec::from_iter(logits.iter().zip(weights).filter(|(_, weight)| **weight >= negligible));
    ranked.sort_unstable_by(|a, b| b.0.total_cmp(a.0));
    let mut so_far = 0.0;
    let last = ranked.into_iter().find(|(_, weight)| {
        so_far += f64::from(**weight);
        so_far >= f64::from(share) * total
    });
    last.map_or(f32::MIN, |(logit, _)| *logit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_close;

    /// How often each token comes, over evenly spread fractions.
    fn shares(isa: Isa, logits: [f32; 4], cap: Option<f32>, draw: Draw) -> [f32; 4] {
        const DRAWS: usize = 1000;
        let draws = Vec::from_iter((0..DRAWS).map(|at| Draw { fraction: at as f32 / DRAWS as f32, ..draw }));
        let mut shares = [0.0; 4];
        for token in sample(isa, Mat::repeated(&logits, DRAWS), cap, &draws) {
            shares[token.unwrap() as usize] += 1.0 / DRAWS as f32;
        }
        shares
    }

    #[test]
    fn tokens_come_as_often_as_their_probabilities_say() {
        let logits = [0.5_f32, 4.0, 2.0, 3.0].map(f32::ln);
        let plain = Draw { temperature: 1.0, ..Draw::GREEDY };
        let cases = [
            (plain, [0.5, 4.0, 2.0, 3.0]),
            (Draw { temperature: 0.5, ..plain }, [0.25, 16.0, 4.0, 9.0]),
            (Draw { temperature: 1e-40, ..plain }, [0.0, 1.0, 0.0, 0.0]),
            (Draw { top_p: 0.75, ..plain }, [0.0, 4.0, 2.0, 3.0]),
            (Draw { top_p: 1e-9, ..plain }, [0.0, 1.0, 0.0, 0.0]),
            // The temperature comes first: two tokens then have 25 of 29.25 parts.
            (Draw { temperature: 0.5, top_p: 0.75, ..plain }, [0.0, 16.0, 0.0, 9.0]),
            (Draw { top_k: 2, ..plain }, [0.0, 4.0, 0.0, 3.0]),
            (Draw { top_k: 9, ..plain }, [0.5, 4.0, 2.0, 3.0]),
            (Draw { top_k: 2, temperature: f32::MAX, ..plain }, [0.0, 1.0, 0.0, 1.0]),
            // Of the three tokens that `top_k` leaves, two have 7 of 9 parts.
            (Draw { top_k: 3, top_p: 0.75, ..plain }, [0.0, 4.0, 0.0, 3.0]),
            (Draw { min_p: 0.6, ..plain }, [0.0, 4.0, 0.0, 3.0]),
            (Draw { min_p: 1.0, ..plain }, [0.0, 1.0, 0.0, 0.0]),
            // Halving a logit takes the root of its weight, and doubling it squares the weight.
            (Draw { repetition_penalty: 2.0, seen: &[0, 1], ..plain }, [0.25, 2.0, 2.0, 3.0]),
            (Draw { repetition_penalty: 2.0, seen: &[1], ..Draw::GREEDY }, [0.0, 0.0, 0.0, 1.0]),
        ];
        for isa in Isa::available() {
            for (draw, weights) in cases {
                let got = shares(isa, logits, None, draw);
                assert_close(&got, &weights.map(|weight| weight / weights.iter().sum::<f32>()), 1.1e-3);
                assert_eq!(got.map(|share| share == 0.0), weights.map(|weight| weight == 0.0), "{draw:?}");
            }
            // Under the cap, the weights are 1, 2, 2 and 1/2.
            let capped = shares(isa, [0.0, 50.0, 70.0, -60.0], Some(2_f32.ln()), plain);
            assert_close(&capped, &[1.0, 2.0, 2.0, 0.5].map(|weight| weight / 5.5), 1.1e-3);
        }
    }

    #[test]
    fn the_first_of_equals_is_the_likeliest_and_logits_must_be_finite() {
        let logits = [[1.0, 2.0, 2.0], [1.0, f32::NAN, 0.0], [1.0, f32::NEG_INFINITY, 0.0]];
        let tokens = sample(Isa::detect(), Mat::new(logits.as_flattened(), 3, 3), None, &[Draw::GREEDY; 3]);
        assert_eq!(tokens, [Some(1), None, None]);
    }
}
