//! Chooses each token's experts, and weighs them.
//!
//! A choice is one token's going to one expert. Choices are numbered token by token, and each has a place among
//! the rows that the experts work on. Those are sorted by expert, and then by token.

use std::ops::Range;

use super::lanes::{dot, exp_in_place, max};
use super::rowwise::fill_rows;
use super::{Isa, Mat, with_simd};
use crate::Router;

pub struct Choices {
    /// The expert of each choice.
    pub experts: Vec<u32>,
    /// The place of each choice.
    pub places: Vec<u32>,
    /// The token at each place.
    pub tokens: Vec<u32>,
    /// The first place of each expert, and then the number of places.
    starts: Vec<u32>,
}

impl Choices {
    pub fn new(router: &Router, logits: Mat) -> Self {
        let mut experts = Vec::with_capacity(logits.rows() * router.chosen);
        for token in 0..logits.rows() {
            choose(logits.row(token), router.chosen, &mut experts);
        }
        let mut starts = vec![0; router.experts + 1];
        for expert in &experts {
            starts[*expert as usize + 1] += 1;
        }
        for expert in 0..router.experts {
            starts[expert + 1] += starts[expert];
        }
        let mut next_places = starts.clone();
        let mut places = Vec::with_capacity(experts.len());
        let mut tokens = vec![0; experts.len()];
        for (choice, expert) in experts.iter().enumerate() {
            let place = &mut next_places[*expert as usize];
            places.push(*place);
            tokens[*place as usize] = (choice / router.chosen) as u32;
            *place += 1;
        }
        Self { experts, places, tokens, starts }
    }

    pub fn places_of(&self, expert: usize) -> Range<usize> {
        self.starts[expert] as usize..self.starts[expert + 1] as usize
    }

    /// The expert and the place of each of a token's choices.
    fn of_token(&self, router: &Router, token: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
        let choices = token * router.chosen..(token + 1) * router.chosen;
        choices.map(|choice| (self.experts[choice] as usize, self.places[choice] as usize))
    }
}

/// Appends the experts of the `count` largest logits, the largest first.
fn choose(logits: &[f32], count: usize, experts: &mut Vec<u32>) {
    let first = experts.len();
    for (expert, logit) in logits.iter().enumerate() {
        if experts.len() == first + count {
            let beats_the_last = *logit > logits[experts[first + count - 1] as usize];
            if !beats_the_last {
                continue;
            }
            experts.pop();
        }
        let rank = experts[first..].iter().take_while(|other| logits[**other as usize] >= *logit).count();
        experts.insert(first + rank, expert as u32);
    }
}

/// What a token's probabilities are divided by to give its weights.
fn divisor(router: &Router, choices: &Choices, token: usize, probabilities: &[f32]) -> f32 {
    if !router.renormalizes {
        return 1.0;
    }
    choices.of_token(router, token).map(|(expert, _)| probabilities[expert]).sum()
}

fn scale_of(router: &Router, expert: usize) -> f32 {
    router.scales.map_or(1.0, |scales| scales[expert])
}

fn softmax(isa: Isa, out: &mut [f32], logits: &[f32]) {
    out.copy_from_slice(logits);
    with_simd!(isa, |simd| {
        let total = exp_in_place(simd, out, max(logits));
        out.iter_mut().for_each(|probability| *probability /= total);
    });
}

/// `weights` gets the weight at each place. `shares` is [tokens, 2 × experts], and gets each token's softmax, and
/// then a 1 for each expert that it goes to.
pub fn weigh(isa: Isa, router: &Router, logits: Mat, choices: &Choices, [weights, shares]: [&mut [f32]; 2]) {
    fill_rows(isa, shares, 2 * router.experts, |token, shares| {
        let (probabilities, marks) = shares.split_at_mut(router.experts);
        softmax(isa, probabilities, logits.row(token));
        marks.fill(0.0);
        for (expert, _) in choices.of_token(router, token) {
            marks[expert] = 1.0;
        }
    });
    for (token, shares) in shares.chunks(2 * router.experts).enumerate() {
        let divisor = divisor(router, choices, token, shares);
        for (expert, place) in choices.of_token(router, token) {
            weights[place] = shares[expert] / divisor * scale_of(router, expert);
        }
    }
}

/// The gradients of what [`weigh`] gives.
#[derive(Clone, Copy)]
pub struct Gradients<'a> {
    pub d_weights: &'a [f32],
    pub d_shares: Option<Mat<'a>>,
}

pub fn weigh_backward(
    isa: Isa,
    router: &Router,
    logits: Mat,
    choices: &Choices,
    Gradients { d_weights, d_shares }: Gradients,
    d_logits: &mut [f32],
) {
    fill_rows(isa, d_logits, router.experts, |token, d_logits| {
        let mut probabilities = vec![0.0; router.experts];
        softmax(isa, &mut probabilities, logits.row(token));
        let divisor = divisor(router, choices, token, &probabilities);
        let d_weight = |(expert, place): (usize, usize)| d_weights[place] * scale_of(router, expert);
        let own = choices.of_token(router, token);
        let mean: f32 = own.clone().map(|choice| probabilities[choice.0] / divisor * d_weight(choice)).sum();
        for (d_logit, probability) in d_logits.iter_mut().zip(&probabilities) {
            *d_logit = if router.renormalizes { 0.0 } else { -probability * mean };
        }
        for choice @ (expert, _) in own {
            d_logits[expert] = probabilities[expert] / divisor * (d_weight(choice) - mean);
        }

        let Some(d_shares) = d_shares else { return };
        let d_probabilities = &d_shares.row(token)[..router.experts];
        let mean = dot(&probabilities, d_probabilities);
        for expert in 0..router.experts {
            d_logits[expert] += probabilities[expert] * (d_probabilities[expert] - mean);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_logits_are_chosen_and_places_are_sorted_by_expert_and_token() {
        let router = Router { experts: 4, chosen: 2, renormalizes: true, scales: None };
        let logits = [[0.0, 3.0, -1.0, 4.0], [1.0, 1.0, 1.0, 1.0], [2.0, 5.0, 0.0, 2.0]];
        let choices = Choices::new(&router, Mat::new(logits.as_flattened(), 3, 4));
        assert_eq!(choices.experts, [3, 1, 0, 1, 1, 0]);
        assert_eq!(choices.places, [5, 2, 0, 3, 4, 1]);
        assert_eq!(choices.tokens, [1, 2, 0, 1, 2, 0]);
        assert_eq!(choices.starts, [0, 2, 5, 5, 6]);
    }
}
