//! The weights of the experts that a router has chosen.

use candle_core::{Device::Cpu, Result, Tensor};
use peft_kernels::Router;
use peft_kernels::cpu::routing::Choices;

/// The weight at each place, [places, 1], and each token's shares: its softmax, and a 1 for each of its experts.
pub fn weigh(router: &Router, logits: &Tensor, choices: &Choices) -> Result<[Tensor; 2]> {
    let exponentials = logits.broadcast_sub(&logits.max_keepdim(1)?.detach())?.exp()?;
    let probabilities = exponentials.broadcast_div(&exponentials.sum_keepdim(1)?)?;
    let experts = Tensor::from_slice(&choices.experts, (logits.dim(0)?, router.chosen), &Cpu)?;
    let mut weights = probabilities.gather(&experts, 1)?;
    let marks = logits.zeros_like()?.scatter_add(&experts, &weights.ones_like()?, 1)?;
    if router.renormalizes {
        weights = weights.broadcast_div(&weights.sum_keepdim(1)?)?;
    }
    let mut weights = weights.flatten_all()?;
    if let Some(scales) = router.scales {
        weights = (weights * Tensor::new(scales, &Cpu)?.index_select(&experts.flatten_all()?, 0)?)?;
    }
    let placed = weights.zeros_like()?.index_add(&Tensor::new(&choices.places[..], &Cpu)?, &weights, 0)?;
    Ok([placed.unsqueeze(1)?, Tensor::cat(&[probabilities, marks], 1)?])
}
