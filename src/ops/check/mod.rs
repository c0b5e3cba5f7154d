//! Holds a device's operations, forward and backward, to their portable forms on the CPU.
//!
//! `peft doctor` runs the thorough cases, training the quick ones first, and the tests both.

mod cases;
mod decoding;
pub(super) mod inputs;
mod joined;
mod mixers;
pub(super) mod trained;

use std::fmt;

use candle_core::DType;

pub use self::inputs::Scope;
use self::inputs::{Results, Sizes};
use super::device::{Backend, Device};
use crate::backend::{Needs, Operation};
use crate::error::{Error, Result};

#[derive(Debug, serde::Serialize)]
pub struct Finding {
    pub operation: Operation,
    /// The largest error, as a share of the largest expected value. It is `None` where that is not a number.
    pub error: Option<f32>,
    pub tolerance: f32,
    /// Why the operation could not run.
    pub fault: Option<String>,
    pub passed: bool,
    /// Whether the GPU's back end has no kernels for it, or none for these sizes, so that the host runs it.
    pub through_host: bool,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.fault, self.error) {
            (Some(fault), _) => f.write_str(fault),
            (None, Some(error)) => write!(f, "off by {error:.1e} (limit {:.1e})", self.tolerance),
            (None, None) => f.write_str("its results are not numbers"),
        }
    }
}

/// The quick check before a model is loaded that has such heads, and uses these of [`Operation::OF_SOME_MODELS`]. It
/// warns of each kernel that it replaces.
pub fn before_use(device: &Device, head_dims: &[usize], special: &[Operation]) -> Result<()> {
    let name = device.name();
    let is_used =
        |operation: &Operation| special.contains(operation) || !Operation::OF_SOME_MODELS.contains(operation);
    let operations = Vec::from_iter(Operation::ALL.into_iter().filter(is_used));
    // A model without attention needs only some size for the other checks.
    let mut findings =
        run_some(device, Scope::Quick { head_dim: *head_dims.first().unwrap_or(&16) }, &operations)?;
    for &head_dim in head_dims.iter().skip(1) {
        findings.extend(run_some(device, Scope::Quick { head_dim }, &[Operation::Attention])?);
    }
    for finding in findings {
        let operation = finding.operation;
        if finding.passed {
            if finding.through_host {
                tracing::warn!(
                    "on {name}, `{operation}` has no kernel for this model, so the host runs it, which is far slower"
                );
            }
            continue;
        }
        // Without its matmuls, a GPU would leave nearly all the work to the CPU, for hours.
        if operation == Operation::Matmul && device.is_gpu() {
            let error = Error::failure(format!("on {name}, matmuls fail their check: {finding}"));
            return Err(error
                .with_hint("run `peft doctor`; to use the CPU instead, add `--set model.device_map=cpu`"));
        }
        if operation == Operation::Joined {
            tracing::warn!(
                "on {name}, the kernels for joined layers fail their check, so each layer runs by itself, which is \
                 slower: {finding}"
            );
            continue;
        }
        let there = if device.is_gpu() { " on the host, which is far slower" } else { "" };
        tracing::warn!(
            "on {name}, the kernel for `{operation}` fails its check, so its portable form is used{there}: {finding}"
        );
    }
    Ok(())
}

/// Checks each operation in turn. One that fails falls back to its portable form on `device`, and so in the
/// later checks too. It is an error if a GPU's kernels cannot be compiled at all.
pub fn run(device: &Device, scope: Scope) -> Result<Vec<Finding>> {
    run_some(device, scope, &Operation::ALL)
}

pub fn run_some(device: &Device, scope: Scope, operations: &[Operation]) -> Result<Vec<Finding>> {
    let sizes = Sizes { scope, tiles: device.accelerator().map(|gpu| gpu.tiles()).unwrap_or_default() };
    if let Backend::Gpu(gpu) = device.backend() {
        gpu.prepare(Needs { dtype: device.dtype(), head_dims: &sizes.head_dims(), operations })?;
    }
    // The cases run on a twin of the device, so that its own account and profile stay untouched.
    let twin = device.variant(device.backend().clone(), device.dtype());
    let reference = device.reference();

    let mut findings = Vec::new();
    for &operation in operations {
        if operation == Operation::Joined && twin.gpu_for_joining().is_none() {
            continue;
        }
        let case = case_of(operation);
        let compared: Result<_> =
            device.run(|| Ok(largest_error(&case(&twin, sizes)?, &case(&reference, sizes)?)));
        let (error, fault) = match compared {
            Ok(error) => (error, None),
            Err(fault) => (None, Some(fault.cause().to_owned())),
        };
        let tolerance = tolerance(device, operation);
        let passed = error.is_some_and(|error| error <= tolerance);
        if !passed {
            device.fall_back(operation);
            twin.fall_back(operation);
        }
        let has_gpu_kernels = matches!(device.backend(), Backend::Gpu(_));
        let through_host = has_gpu_kernels
            && (device.lacks_kernels_for(operation) || twin.ran_through_host().contains(&operation));
        findings.push(Finding { operation, error, tolerance, fault, passed, through_host });
    }
    Ok(findings)
}

fn case_of(operation: Operation) -> fn(&Device, Sizes) -> Results {
    match operation {
        Operation::Rows => cases::rows,
        Operation::Norm => cases::norms,
        Operation::Rope => cases::rope,
        Operation::Activation => cases::activations,
        Operation::Expand => cases::expansion,
        Operation::Quantize => cases::quantization,
        Operation::Attention => cases::attention,
        Operation::Head => cases::head,
        Operation::Convolution => mixers::convolution,
        Operation::Recurrence => mixers::recurrence,
        Operation::Experts => mixers::experts,
        Operation::Matmul => trained::matmuls,
        Operation::Dora => trained::dora,
        Operation::Tables => trained::tables,
        Operation::Decoding => decoding::all,
        Operation::Optimizer => trained::optimizer,
        Operation::Joined => joined::blocks,
    }
}

fn tolerance(device: &Device, operation: Operation) -> f32 {
    let has_integer_matmuls = [
        Operation::Matmul,
        Operation::Attention,
        Operation::Experts,
        Operation::Head,
        Operation::Dora,
        Operation::Decoding,
    ]
    .contains(&operation);
    match (operation, device.dtype(), device.backend()) {
        (Operation::Quantize, ..) => 3e-7,
        (Operation::Optimizer, ..) => 1e-5,
        // Three steps of the format: results are rounded several times, at other points than the reference's.
        (_, DType::BF16, _) => 3.0 / 128.0,
        (_, DType::F16, _) => 3.0 / 1024.0,
        // Rounding to 16-bit integers leaves 3e-4 of a typical value.
        (.., Backend::Cpu { integers: true, .. }) if has_integer_matmuls => 1e-3,
        _ => 1e-5,
    }
}

/// The error of each list counts as a share of that list's largest expected value. It is `None` if an error is
/// not a number, or the lists' lengths differ.
fn largest_error(got: &[Vec<f32>], want: &[Vec<f32>]) -> Option<f32> {
    if !got.iter().map(Vec::len).eq(want.iter().map(Vec::len)) {
        return None;
    }
    let mut largest: f32 = 0.0;
    for (got, want) in got.iter().zip(want) {
        let peak = want.iter().fold(0.0, |peak: f32, value| peak.max(value.abs()));
        for (got, want) in got.iter().zip(want) {
            let error = (got - want).abs() / peak;
            if !error.is_finite() {
                return None;
            }
            largest = largest.max(error);
        }
    }
    Some(largest)
}
