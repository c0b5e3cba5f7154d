//! Chooses each token's experts, and moves rows to the experts and back.

use std::sync::Arc;

use candle_core::{DType, Tensor};
use peft_kernels::cpu::Mat;
use peft_kernels::cpu::routing::{self as cpu, Choices};
use peft_kernels::{Router, SparseRows};

use crate::backend::calls::{ChoiceTables, Route, RouteBackward, SumRows};
use crate::backend::{Accelerator, Operation, portable};
use crate::error::Result;
use crate::ops::device::Backend;
use crate::ops::host::{self, try_map};
use crate::ops::profile::Work;
use crate::ops::rows;
use crate::ops::tape::{Tape, Var};
use crate::ops::value::{Value, expect_shape, optional_buffer};

/// Which token goes to which experts. The experts' rows, or places, are sorted by expert and then by token.
#[derive(Clone)]
pub struct Routing {
    pub(super) experts: usize,
    tokens: usize,
    chosen: usize,
    pub(super) choices: Arc<HeldChoices>,
    /// Whether the experts use generation's matmuls. A GPU has one kernel for both.
    pub(super) is_decoding: bool,
}

pub(super) enum HeldChoices {
    OnHost(Choices),
    OnGpu(Box<GpuChoices>),
}

pub(super) struct GpuChoices {
    pub gpu: Arc<dyn Accelerator>,
    /// In the order of [`ChoiceTables`].
    tables: [Value; 4],
}

impl GpuChoices {
    pub fn tables(&self) -> Result<ChoiceTables<'_>> {
        let [experts, places, tokens, starts] = try_map(self.tables.each_ref(), Value::buffer)?;
        Ok(ChoiceTables { experts, places, tokens, starts })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    ToExperts,
    ToTokens,
}

impl Routing {
    pub(super) fn places(&self) -> usize {
        self.tokens * self.chosen
    }

    /// Gives each place its token's row, or each token the sum of its places' rows. Each undoes the other's gradient.
    fn carry(&self, x: &Value, direction: Direction) -> Result<Value> {
        let is_outward = direction == Direction::ToExperts;
        let [before, after] =
            if is_outward { [self.tokens, self.places()] } else { [self.places(), self.tokens] };
        let [_, cols] = x.shape();
        expect_shape("routing", x.shape(), [before, cols])?;
        match &*self.choices {
            HeldChoices::OnHost(choices) if is_outward => rows::gather(x, &choices.tokens),
            HeldChoices::OnHost(choices) => {
                rows::mix(x, &SparseRows::even(choices.places.clone(), self.chosen))
            }
            HeldChoices::OnGpu(choices) => Value::launched(x.device(), [after, cols], |out| {
                let ChoiceTables { tokens, places, .. } = choices.tables()?;
                let _timer = x.device().time(Work::Rows, 0);
                choices.gpu.sum_rows(SumRows {
                    out,
                    x: x.buffer()?,
                    sources: if is_outward { tokens } else { places },
                })
            }),
        }
    }
}

/// Gives each place the row of its token.
pub fn dispatch(tape: &mut Tape, x: &Var, routing: &Routing) -> Result<Var> {
    let value = routing.carry(&x.value, Direction::ToExperts)?;
    let routing = routing.clone();
    Ok(tape.output([x], value, move |dy| Ok([routing.carry(&dy, Direction::ToTokens)?])))
}

/// Gives each token the sum of its places' rows.
pub fn collect(tape: &mut Tape, x: &Var, routing: &Routing) -> Result<Var> {
    let value = routing.carry(&x.value, Direction::ToTokens)?;
    let routing = routing.clone();
    Ok(tape.output([x], value, move |dy| Ok([routing.carry(&dy, Direction::ToExperts)?])))
}

pub struct Routed {
    pub routing: Routing,
    /// [places, 1]
    pub weights: Var,
    /// [tokens, 2 × experts]: each token's softmax, and then a 1 for each expert that it goes to.
    pub shares: Option<Var>,
}

pub fn route<'a>(tape: &mut Tape<'a>, logits: &Var, router: Router<'a>, with_shares: bool) -> Result<Routed> {
    let [tokens, _] = logits.value.shape();
    expect_shape("routing", logits.value.shape(), [tokens, router.experts])?;
    expect_shape("routing", [1, router.scales.map_or(router.experts, <[_]>::len)], [1, router.experts])?;
    let (choices, [weights, shares]) = forward(&router, &logits.value)?;
    let is_decoding = tape.decoding.is_some();
    let routing = Routing {
        experts: router.experts,
        tokens,
        chosen: router.chosen,
        choices: Arc::new(choices),
        is_decoding,
    };

    let input = logits.value.clone();
    let choices = routing.choices.clone();
    let gradient = move |d_weights: Value, d_shares: Option<Value>| {
        Ok([Some(backward(&router, &input, &choices, &d_weights, d_shares.as_ref())?)])
    };
    if !with_shares {
        let [slot] = tape.push([logits], false, move |[d_weights]| gradient(d_weights, None));
        return Ok(Routed { routing, weights: Var { value: weights, slot }, shares: None });
    }
    let slots = tape.push([logits], false, move |[d_weights, d_shares]| gradient(d_weights, Some(d_shares)));
    let shares = Some(Var { value: shares, slot: slots[1] });
    Ok(Routed { routing, weights: Var { value: weights, slot: slots[0] }, shares })
}

/// The choices, and their weights and shares.
fn forward(router: &Router, logits: &Value) -> Result<(HeldChoices, [Value; 2])> {
    let device = logits.device();
    let [tokens, experts] = logits.shape();
    let places = tokens * router.chosen;
    let empty_results =
        || try_map([[places, 1], [tokens, 2 * experts]], |shape| Value::scratch(device, shape));
    let _timer = device.time(Work::Rows, 0);
    match device.backend_for(Operation::Experts) {
        Backend::Portable => {
            let choices = Choices::new(router, Mat::new(&logits.to_vec()?, tokens, experts));
            let results = portable::weigh(router, &logits.widened()?, &choices)?;
            Ok((
                HeldChoices::OnHost(choices),
                try_map(results, |result| Value::activations(device, &result))?,
            ))
        }
        Backend::Cpu { isa, .. } => host::with_mats([logits], |[logits]| {
            let choices = Choices::new(router, logits);
            let [weights, shares] = empty_results()?;
            let weigh = |weights: &mut [f32], shares: &mut [f32]| {
                cpu::weigh(*isa, router, logits, &choices, [weights, shares])
            };
            weights.write(|weights| shares.write(|shares| weigh(weights, shares)))??;
            Ok((HeldChoices::OnHost(choices), [weights, shares]))
        }),
        Backend::Gpu(gpu) => {
            let table = |len| Value::scratch_as(device, [1, len], DType::U32);
            let choices = GpuChoices {
                gpu: gpu.clone(),
                tables: try_map([places, places, places, experts + 1], table)?,
            };
            let [weights, shares] = empty_results()?;
            gpu.route(Route {
                router,
                choices: choices.tables()?,
                weights: weights.buffer()?,
                shares: shares.buffer()?,
                logits: logits.buffer()?,
            })?;
            Ok((HeldChoices::OnGpu(Box::new(choices)), [weights, shares]))
        }
    }
}

fn backward(
    router: &Router,
    logits: &Value,
    choices: &HeldChoices,
    d_weights: &Value,
    d_shares: Option<&Value>,
) -> Result<Value> {
    let device = logits.device();
    let _timer = device.time(Work::Rows, 0);
    match (choices, device.backend_for(Operation::Experts)) {
        (HeldChoices::OnGpu(choices), _) => Value::launched(device, logits.shape(), |d_logits| {
            choices.gpu.route_backward(RouteBackward {
                router,
                choices: choices.tables()?,
                d_logits,
                d_weights: d_weights.buffer()?,
                d_shares: optional_buffer(d_shares)?,
                logits: logits.buffer()?,
            })
        }),
        (HeldChoices::OnHost(choices), Backend::Cpu { isa, .. }) => {
            let d_weights = &d_weights.to_vec()?;
            // Without shares, the logits stand in for their gradient, and are not read as such.
            host::compute([logits, d_shares.unwrap_or(logits)], |d_logits, [logits, of_shares]| {
                let gradients = cpu::Gradients { d_weights, d_shares: d_shares.map(|_| of_shares) };
                cpu::weigh_backward(*isa, router, logits, choices, gradients, d_logits);
            })
        }
        (HeldChoices::OnHost(choices), _) => {
            // The form's one output is the weights, and then the shares if they have a gradient.
            let gradients = [d_weights].into_iter().chain(d_shares);
            let flat = gradients
                .map(|gradient| gradient.view(0, [gradient.len(), 1]))
                .collect::<Result<Vec<_>>>()?;
            let d_out = Value::concatenated(&Vec::from_iter(&flat))?;
            let [d_logits] = host::backward([logits], &d_out, |[logits]| {
                let [weights, shares] = portable::weigh(router, logits, choices)?;
                Tensor::cat(&[weights, shares.reshape(((), 1))?][..flat.len()], 0)
            })?;
            Ok(d_logits)
        }
    }
}
