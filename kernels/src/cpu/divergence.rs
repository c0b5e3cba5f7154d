//! How far a student's next-token distribution is from a teacher's.

use super::lanes::{dot, exp, max, sum_by, sum_pairs, tanh};
use super::threads::share;
use super::{Isa, Mat, Simd, with_simd};
use crate::Divergence;

/// Fills `results` with each row's divergence and the student's entropy. Unless `gradient` is empty, it gets
/// `scale` times each divergence's gradient by the student's logits.
pub fn divergence(
    isa: Isa,
    results: &mut [[f32; 2]],
    gradient: &mut [f32],
    [student, teacher]: [Mat; 2],
    settings: Divergence,
) {
    let mut gradient_rows = gradient.chunks_mut(student.cols().max(1));
    let rows = results.iter_mut().enumerate().map(|(row, result)| (row, result, gradient_rows.next()));
    share(rows, |(row, result, gradient)| {
        let logits = [student.row(row), teacher.row(row)];
        *result = with_simd!(isa, |simd| of_row(simd, logits, gradient, settings));
    });
}

/// The softmax of one row, and its logarithm.
struct Softmax {
    probs: Vec<f32>,
    log_probs: Vec<f32>,
}

impl Softmax {
    #[inline(always)]
    fn of(simd: impl Simd, logits: &[f32], cap: Option<f32>, temperature: f32) -> Self {
        let mut log_probs = logits.to_vec();
        if let Some(cap) = cap {
            log_probs.iter_mut().for_each(|logit| *logit = cap * tanh(simd, *logit / cap));
        }
        let peak = max(&log_probs);
        let mut probs = vec![0.0; logits.len()];
        for (prob, log_prob) in probs.iter_mut().zip(&mut log_probs) {
            *log_prob = (*log_prob - peak) / temperature;
            *prob = exp(simd, *log_prob);
        }
        let total = sum_by(&probs, |prob| prob);
        let log_total = total.ln();
        for (prob, log_prob) in probs.iter_mut().zip(&mut log_probs) {
            *prob /= total;
            *log_prob -= log_total;
        }
        Self { probs, log_probs }
    }

    /// Its KL divergence from the distribution with these `log_probs`.
    #[inline(always)]
    fn divergence_from(&self, log_probs: &[f32]) -> f32 {
        let ratios = Vec::from_iter(self.log_probs.iter().zip(log_probs).map(|(own, other)| own - other));
        dot(&self.probs, &ratios)
    }
}

#[inline(always)]
fn of_row(
    simd: impl Simd,
    logits: [&[f32]; 2],
    gradient: Option<&mut [f32]>,
    settings: Divergence,
) -> [f32; 2] {
    let Divergence { vocabulary, caps, temperature, beta, scale } = settings;
    let student = Softmax::of(simd, &logits[0][..vocabulary], caps[0], temperature);
    let teacher = Softmax::of(simd, &logits[1][..vocabulary], caps[1], temperature);
    let entropy = -sum_pairs(&student.probs, &student.log_probs, |prob, log_prob| prob * log_prob);

    // At `beta` 0 only the teacher's term counts, and it is taken from the student. At 1, it is the other way round.
    let mut mixture = Vec::new();
    let log_target = if beta == 0.0 {
        &student.log_probs
    } else if beta == 1.0 {
        &teacher.log_probs
    } else {
        let mix =
            |(own, other): (&f32, &f32)| ((1.0 - beta) * own + beta * other).max(f32::MIN_POSITIVE).ln();
        mixture.extend(student.probs.iter().zip(&teacher.probs).map(mix));
        &mixture
    };
    let [student_weight, teacher_weight] = settings.weights();
    let of_student = student.divergence_from(log_target);
    let divergence = student_weight * of_student + teacher_weight * teacher.divergence_from(log_target);

    if let Some(gradient) = gradient {
        let factor = scale / temperature;
        let (gradient, padding) = gradient.split_at_mut(vocabulary);
        padding.fill(0.0);
        for (at, gradient) in gradient.iter_mut().enumerate() {
            let prob = student.probs[at];
            *gradient = if beta == 0.0 {
                factor * (prob - teacher.probs[at])
            } else {
                factor * student_weight * prob * (student.log_probs[at] - log_target[at] - of_student)
            };
        }
        if let Some(cap) = caps[0] {
            for (gradient, logit) in gradient.iter_mut().zip(logits[0]) {
                *gradient *= 1.0 - tanh(simd, logit / cap).powi(2);
            }
        }
    }
    [divergence, entropy]
}
