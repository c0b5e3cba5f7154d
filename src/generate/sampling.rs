//! From logits to one token.

use peft_kernels::random::Key;

/// The index of the largest logit; of equals, the first.
pub fn likeliest(logits: &[f32]) -> usize {
    (0..logits.len()).fold(0, |best, index| if logits[index] > logits[best] { index } else { best })
}

#[derive(Debug, Clone, Copy)]
pub enum Sampling {
    Greedy,
    /// Draws from the fewest tokens that have `top_p` of the probability at `temperature`. Both are above 0.
    Random {
        temperature: f64,
        top_p: f64,
        key: Key,
    },
}

impl Sampling {
    /// The same settings, with random numbers of its own.
    pub fn with(self, index: usize) -> Self {
        match self {
            Self::Greedy => self,
            Self::Random { temperature, top_p, key } => {
                Self::Random { temperature, top_p, key: key.with(index as u64) }
            }
        }
    }

    /// `logits` are finite.
    pub(super) fn choose(self, logits: &[f32]) -> usize {
        let best = likeliest(logits);
        let Self::Random { temperature, top_p, key } = self else { return best };
        let weight = |logit: &f32| ((f64::from(*logit) - f64::from(logits[best])) / temperature).exp();
        let mut ranked: Vec<(usize, f64)> = logits.iter().map(weight).enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut total = 0.0;
        for (_, weight) in &mut ranked {
            total += *weight;
            *weight = total;
        }
        let reaching = |sum: f64| ranked[ranked.partition_point(|(_, so_far)| *so_far < sum)];
        let (_, kept) = reaching(top_p * total);
        reaching(key.fraction() * kept).0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_close;

    #[test]
    fn tokens_come_as_often_as_their_probabilities_say() {
        const DRAWS: usize = 40_000;
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(|share| share.ln() + 90.0);
        for (temperature, top_p, weights) in [
            (1.0, 1.0, [1.0, 4.0, 2.0, 3.0]),
            (0.5, 1.0, [1.0, 16.0, 4.0, 9.0]),
            (1.0, 0.75, [0.0, 4.0, 2.0, 3.0]),
            // The temperature comes first: two tokens then have 25 of 30 parts.
            (0.5, 0.75, [0.0, 16.0, 0.0, 9.0]),
            (1.0, 1e-9, [0.0, 1.0, 0.0, 0.0]),
            (1e-300, 1.0, [0.0, 1.0, 0.0, 0.0]),
        ] {
            let (sampling, mut got) = (Sampling::Random { temperature, top_p, key: Key::new(1) }, [0.0; 4]);
            (0..DRAWS).for_each(|draw| got[sampling.with(draw).choose(&logits)] += 1.0 / DRAWS as f32);
            // Four standard deviations.
            assert_close(&got, &weights.map(|weight| weight / weights.iter().sum::<f32>()), 0.01);
            assert_eq!(got.map(|share| share == 0.0), weights.map(|weight| weight == 0.0));
        }
    }
}
