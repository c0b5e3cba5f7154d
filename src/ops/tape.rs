//! Chains the operations' backward passes.

use super::decoding::Decoding;
use super::host::try_map;
use super::rows;
use super::value::{Value, expect_shape};
use crate::error::{Error, Result};

/// The slot of a value's gradient; `None` where nothing trained depends on it.
pub(super) type Slot = Option<usize>;

/// A value on a tape.
#[derive(Clone)]
pub struct Var {
    pub value: Value,
    pub(super) slot: Slot,
}

impl Var {
    pub fn constant(value: Value) -> Self {
        Self { value, slot: None }
    }
}

/// A result that is computed only on demand. Running a block again for its backward pass needs
/// everything but its output, and so skips the last matmul.
pub struct Deferred<'a> {
    pub(super) slot: Slot,
    pub(super) compute: Box<dyn FnOnce() -> Result<Value> + Send + 'a>,
}

impl Deferred<'_> {
    pub fn get(self) -> Result<Var> {
        Ok(Var { value: (self.compute)()?, slot: self.slot })
    }
}

impl From<Var> for Deferred<'_> {
    fn from(Var { value, slot }: Var) -> Self {
        Self { slot, compute: Box::new(|| Ok(value)) }
    }
}

type Step<'a> = Box<dyn FnOnce(&mut [Option<Value>]) -> Result<()> + Send + 'a>;

pub struct Tape<'a> {
    recording: bool,
    /// With it, linear layers use generation's matmuls.
    pub(super) decoding: Option<&'a Decoding>,
    slots: usize,
    steps: Vec<Step<'a>>,
}

impl<'a> Tape<'a> {
    /// Runs `forward` and keeps nothing.
    pub fn run(input: Value, forward: impl FnOnce(&mut Self, Var) -> Result<Deferred<'a>>) -> Result<Value> {
        Self::run_with(None, input, forward)
    }

    /// [`Self::run`], for generation if there is a `decoding`.
    pub fn run_with(
        decoding: Option<&'a Decoding>,
        input: Value,
        forward: impl FnOnce(&mut Self, Var) -> Result<Deferred<'a>>,
    ) -> Result<Value> {
        let mut tape = Self { recording: false, decoding, slots: 0, steps: Vec::new() };
        Ok(forward(&mut tape, Var::constant(input))?.get()?.value)
    }

    /// Runs `forward` and keeps what its backward pass needs. `input_gradient` says whether anything
    /// trained comes before `input`.
    pub fn record(
        input: Value,
        input_gradient: bool,
        forward: impl FnOnce(&mut Self, Var) -> Result<Deferred<'a>>,
    ) -> Result<(Deferred<'a>, Recording<'a>)> {
        let mut tape = Self { recording: true, decoding: None, slots: 1, steps: Vec::new() };
        let output = forward(&mut tape, Var { value: input, slot: input_gradient.then_some(0) })?;
        let recording = Recording { tape, output: output.slot };
        Ok((output, recording))
    }

    /// The output of `forward`, and the gradients of all its inputs.
    pub(super) fn differentiate<const N: usize>(
        inputs: [Value; N],
        d_output: Value,
        forward: impl FnOnce(&mut Self, [Var; N]) -> Result<Var>,
    ) -> Result<(Value, Vec<Value>)> {
        let mut tape = Self { recording: true, decoding: None, slots: N, steps: Vec::new() };
        let mut slots = 0..;
        let output = forward(&mut tape, inputs.map(|value| Var { value, slot: slots.next() }))?;
        let gradients = Recording { tape, output: output.slot }.unwind(d_output)?;
        Ok((output.value, gradients.into_iter().take(N).flatten().collect()))
    }

    /// Notes an operation. `backward` turns its outputs' gradients into its inputs'; an operation that
    /// `trains` also adds to the gradients of its parameters.
    pub(super) fn push<const IN: usize, const OUT: usize>(
        &mut self,
        inputs: [&Var; IN],
        trains: bool,
        backward: impl FnOnce([Value; OUT]) -> Result<[Option<Value>; IN]> + Send + 'a,
    ) -> [Slot; OUT] {
        let inputs = inputs.map(|input| input.slot);
        if !self.recording || !(trains || inputs.iter().any(Option::is_some)) {
            return [None; OUT];
        }
        let outputs: [usize; OUT] = std::array::from_fn(|index| self.slots + index);
        self.slots += OUT;
        self.steps.push(Box::new(move |gradients| {
            let lost = || Error::failure("no gradient reached an operation's output");
            let found = backward(try_map(outputs, |slot| gradients[slot].take().ok_or_else(lost))?)?;
            for (slot, gradient) in inputs.into_iter().zip(found) {
                let (Some(slot), Some(gradient)) = (slot, gradient) else { continue };
                gradients[slot] = Some(match gradients[slot].take() {
                    Some(earlier) => rows::add(&earlier, &gradient)?,
                    None => gradient,
                });
            }
            Ok(())
        }));
        outputs.map(Some)
    }

    /// [`Self::push`] for the usual operation, with one output and no parameters.
    pub(super) fn output<const IN: usize>(
        &mut self,
        inputs: [&Var; IN],
        value: Value,
        backward: impl FnOnce(Value) -> Result<[Value; IN]> + Send + 'a,
    ) -> Var {
        let device = value.device().clone();
        let shape = value.shape();
        let [slot] = self.push(inputs, false, move |[d_out]| {
            device.expect_same("a backward pass", d_out.device())?;
            expect_shape("a backward pass", d_out.shape(), shape)?;
            Ok(backward(d_out)?.map(Some))
        });
        Var { value, slot }
    }
}

/// A finished forward pass.
pub struct Recording<'a> {
    tape: Tape<'a>,
    output: Slot,
}

impl Recording<'_> {
    /// Adds to the parameters' gradients, and returns the input's if it was asked for.
    pub fn backward(self, d_output: Value) -> Result<Option<Value>> {
        Ok(self.unwind(d_output)?.swap_remove(0))
    }

    fn unwind(self, d_output: Value) -> Result<Vec<Option<Value>>> {
        let mut gradients = vec![None; self.tape.slots];
        let Some(output) = self.output else { return Ok(gradients) };
        gradients[output] = Some(d_output);
        // Each step frees what it saved as soon as it has run.
        for step in self.tape.steps.into_iter().rev() {
            step(&mut gradients)?;
        }
        Ok(gradients)
    }
}
