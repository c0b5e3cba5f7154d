//! Values that one block makes and later blocks use, past the residual stream.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::arrange::{columns, side_by_side};
use super::device::Device;
use super::rows;
use super::tape::{Tape, Var};
use super::transfer::Transfer;
use super::value::Value;
use crate::error::{Error, Result};

/// Each block has a tape of its own, and may be on another device. So the value waits here during a pass, and so
/// do its gradients, which the later blocks' backward passes leave before that of its maker runs.
#[derive(Default)]
pub struct Shared(Mutex<Held>);

#[derive(Default)]
struct Held {
    value: Option<Value>,
    gradients: Vec<Transfer>,
}

impl Shared {
    fn held(&self) -> MutexGuard<'_, Held> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives each of the `slots` an equal share of the columns of `x`.
    pub fn publish<'a>(tape: &mut Tape<'a>, x: &Var, slots: &'a [Self]) -> Result<()> {
        let width = x.value.shape()[1] / slots.len();
        for (index, slot) in slots.iter().enumerate() {
            let range = index * width..(index + 1) * width;
            slot.set(if slots.len() == 1 { x.value.clone() } else { columns(&x.value, range)? });
        }
        let device = x.value.device().clone();
        let [] = tape.push([x], false, move |[]| {
            let gradients =
                slots.iter().map(|slot| slot.take_gradient(&device)).collect::<Result<Vec<_>>>()?;
            let gradients: Option<Vec<_>> = gradients.into_iter().collect();
            Ok([gradients.map(|gradients| side_by_side(&gradients)).transpose()?])
        });
        Ok(())
    }

    pub fn set(&self, value: Value) {
        self.held().value = Some(value);
    }

    pub fn value(&self) -> Option<Value> {
        self.held().value.clone()
    }

    /// The value, on `device`.
    pub fn fetch<'a>(&'a self, tape: &mut Tape<'a>, device: &Device) -> Result<Var> {
        let value = self.value().ok_or_else(|| Error::failure("a block needs a value that none has made"))?;
        let home = value.device().clone();
        let value = value.depart(device)?.arrive(device)?;
        // Whether anything trained lies before it is not known here.
        let [slot] = tape.push([], true, move |[gradient]| self.add_gradient(gradient, &home).map(|()| []));
        Ok(Var { value, slot })
    }

    /// `home` is the value's device.
    pub fn add_gradient(&self, gradient: Value, home: &Device) -> Result<()> {
        let transfer = gradient.depart(home)?;
        self.held().gradients.push(transfer);
        Ok(())
    }

    fn take_gradient(&self, home: &Device) -> Result<Option<Value>> {
        let Held { gradients, .. } = std::mem::take(&mut *self.held());
        let mut total = None;
        for gradient in gradients {
            let gradient = gradient.arrive(home)?;
            total = Some(match total {
                Some(earlier) => rows::add(&earlier, &gradient)?,
                None => gradient,
            });
        }
        Ok(total)
    }
}
