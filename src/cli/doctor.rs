//! `peft doctor`

use std::process::ExitCode;

use candle_core::DType;
use serde_json::json;

use super::console::print;
use crate::backend::cuda::{self, survey::Survey};
use crate::config::{Bytes, DeviceName, Recipe};
use crate::error::Result;
use crate::ops::check::{self, Finding, Scope};
use crate::ops::{Backend, Device, Ring};
use crate::placement::devices;

/// The default form of a device first, then the others that a recipe can ask for.
fn variants(device: &Device) -> Vec<Device> {
    let fused = device.backend();
    let others = match (device.dtype(), fused) {
        (_, Backend::Cpu { integers: true, .. }) => vec![(Backend::fused(true), DType::F32)],
        (_, Backend::Cpu { .. } | Backend::Portable) => Vec::new(),
        (default, Backend::Gpu(_)) => {
            let types = [DType::F16, DType::F32].into_iter().filter(|dtype| *dtype != default);
            types.map(|dtype| (fused.clone(), dtype)).chain([(Backend::Portable, default)]).collect()
        }
    };
    [device.clone()]
        .into_iter()
        .chain(others.into_iter().map(|(form, dtype)| device.variant(form, dtype)))
        .collect()
}

fn describe(kernels: &str, findings: &[Finding]) -> String {
    let failures = findings.iter().filter(|finding| !finding.passed);
    let failures: String =
        failures.map(|finding| format!("    FAILED {}: {finding}\n", finding.operation)).collect();
    let passed = findings.iter().filter(|finding| finding.passed);
    let worst = passed.clone().filter_map(|finding| finding.error).fold(0.0, f32::max);
    let counts = format!("{} of {} operations pass", passed.count(), findings.len());
    format!("  {kernels}: {counts}, off by {worst:.1e} at most\n{failures}")
}

/// The status is 1 if a check fails, or a GPU that the driver lists cannot be opened.
pub fn run(as_json: bool) -> Result<ExitCode> {
    let say = |text: String| if as_json { Ok(()) } else { print(text) };
    let (survey, versions, count) = (Survey::take(), cuda::versions(), cuda::count());
    let mut remedies = match &count {
        _ if !cuda::IS_BUILT => survey.remedies(),
        Err(error) => {
            vec![format!("no GPU can be used: {}; {}", error.cause(), error.hint().unwrap_or_default())]
        }
        Ok(_) => Vec::new(),
    };
    say(format!(
        "peft {}, built {} CUDA\n",
        env!("CARGO_PKG_VERSION"),
        if cuda::IS_BUILT { "with" } else { "without" }
    ))?;
    survey.driver.iter().try_for_each(|version| say(format!("NVIDIA kernel module {version}\n")))?;
    versions.iter().try_for_each(|(name, version)| say(format!("{name} {version}\n")))?;

    let (mut reports, mut gpus, mut passed) = (Vec::new(), Vec::new(), true);
    for name in [DeviceName::Cpu(0)].into_iter().chain((0..count.unwrap_or(0)).map(DeviceName::Cuda)) {
        let device = match devices::open(&Recipe::default(), [name; 2], 1) {
            Ok(device) => device,
            Err(error) => {
                remedies
                    .push(format!("{name} cannot be opened: {}; run `nvidia-smi` to see why", error.cause()));
                passed = false;
                continue;
            }
        };
        let memory = device
            .card()
            .map(|card| format!(", {} of {} free", Bytes(card.free_bytes), Bytes(card.total_bytes)));
        say(format!("\n{name}: {}{}\n", device.hardware(), memory.unwrap_or_default()))?;
        gpus.extend(device.is_gpu().then(|| device.clone()));
        let mut checks = Vec::new();
        for variant in variants(&device) {
            let findings = check::run(&variant, Scope::Thorough);
            say(describe(&variant.kernels(), &findings))?;
            passed &= findings.iter().all(|finding| finding.passed);
            checks.push(json!({ "kernels": variant.kernels(), "operations": findings }));
        }
        let (hardware, kernels) = (device.hardware(), device.kernels());
        reports.push(json!({ "name": name, "hardware": hardware, "card": device.card(), "kernels": kernels, "checks": checks }));
    }
    if !passed {
        remedies
            .push("training replaces a kernel that fails by its portable form, which is slower".to_owned());
    }
    let ring = match gpus.first().map(Ring::card_of) {
        Some(Ok(_)) => Some(Ring::check(&gpus)),
        Some(Err(error)) => {
            remedies.push(format!("several GPUs would sum gradients through host memory: {error}"));
            None
        }
        None => None,
    };
    if let Some(outcome) = &ring {
        let verdict =
            outcome.as_ref().map_or_else(|error| format!("FAILED: {error}"), |()| "passes".to_owned());
        say(format!("\nNCCL over {} GPUs {verdict}\n", gpus.len()))?;
        passed &= outcome.is_ok();
    }
    remedies.iter().try_for_each(|remedy| say(format!("\nnote: {remedy}\n")))?;
    if as_json {
        let report = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "built_with_cuda": cuda::IS_BUILT,
        "built_with_mpi": cfg!(feature = "mpi"),
            "machine": survey,
            "libraries": versions.into_iter().collect::<std::collections::BTreeMap<_, _>>(),
            "devices": reports,
            "nccl_passed": ring.map(|outcome| outcome.is_ok()),
            "remedies": remedies,
            "passed": passed,
        });
        print(format_args!("{report}\n"))?;
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
