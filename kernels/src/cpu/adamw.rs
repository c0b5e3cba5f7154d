//! The arithmetic of AdamW, on moments held in f32.

use super::Isa;
use super::lanes::dot;
use crate::AdamStep;

/// Updates the weights and the two moments. Decay comes first, as in PyTorch.
pub fn update(
    isa: Isa,
    step: &AdamStep,
    weights: &mut [f32],
    gradients: &[f32],
    [mean, variance]: [&mut [f32]; 2],
) {
    let AdamStep { gradient_scale, betas, beta_complements, epsilon, decay, step_size, variance_correction } =
        *step;
    isa.vectorize(
        #[inline(always)]
        || {
            for ((weight, gradient), (mean, variance)) in
                weights.iter_mut().zip(gradients).zip(mean.iter_mut().zip(variance))
            {
                let gradient = gradient * gradient_scale;
                *mean = *mean * betas[0] + gradient * beta_complements[0];
                *variance = *variance * betas[1] + gradient * gradient * beta_complements[1];
                *weight =
                    *weight * decay - step_size * *mean / (variance.sqrt() / variance_correction + epsilon);
            }
        },
    );
}

pub fn sum_of_squares(isa: Isa, values: &[f32]) -> f64 {
    // Short sums in f32 are fast and exact enough; their total is not.
    let part = |part| {
        isa.vectorize(
            #[inline(always)]
            || dot(part, part),
        )
    };
    values.chunks(1024).map(|values| f64::from(part(values))).sum()
}
