//! What only a GPU can get wrong. `scripts/check-cuda` runs these on the emulator.

use std::path::Path;

use candle_core::Device::Cpu;
use peft_kernels::Activation;

use super::*;
use crate::backend::Operation;
use crate::backend::calls::CopyBuffer;
use crate::ops::check::trained::EXACT_STEP;
use crate::ops::moments::MIN_8BIT_LEN;
use crate::testing::gpu;

/// `scripts/check-cuda` plants its bugs under this test.
#[test]
#[ignore = "needs the emulator"]
fn the_quick_check_passes_on_a_gpu() {
    assert_all_pass(&gpu(0, DType::BF16).unwrap(), Scope::Quick { head_dim: 16 });
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn the_widest_heads_stay_on_a_gpu() {
    assert_all_pass(&gpu(0, DType::BF16).unwrap(), Scope::Quick { head_dim: 512 });
}

#[test]
#[ignore = "needs the emulator"]
fn heads_that_are_too_wide_for_the_kernels_are_reported() -> Result<()> {
    let findings = check::run(&gpu(0, DType::BF16).unwrap(), Scope::Quick { head_dim: 520 })?;
    let through_host: Vec<_> = findings.iter().filter(|finding| finding.through_host).collect();
    assert!(matches!(through_host[..], [only] if only.operation.to_string() == "attention" && only.passed));
    Ok(())
}

/// An adapter's term is a thousandth of a residual, or of a bias, and so below half of its last bit in bf16. PEFT
/// adds the term to the base's output first. That varies, and so carries the term across the rounding on average.
#[test]
#[ignore = "needs the emulator"]
fn a_small_adapter_survives_a_large_residual_or_bias() -> Result<()> {
    const TOKENS: usize = 256;
    const WIDTH: usize = 64;
    const LARGE: f32 = 1.5;
    const TERM: f32 = LARGE / 1000.0;
    let device = &gpu(0, DType::BF16).unwrap();
    let filled = |value: f32, shape: [usize; 2]| vec![value; shape[0] * shape[1]];

    // The input's first channel is 1, and the adapter copies it to every output, times `TERM`.
    let mut inputs = crate::testing::noise(1, TOKENS * WIDTH);
    inputs.iter_mut().step_by(WIDTH).for_each(|first| *first = 1.0);
    let x = Value::activations(device, &Tensor::from_vec(inputs, (TOKENS, WIDTH), &Cpu)?)?;
    let mut a = filled(0.0, [8, WIDTH]);
    a[0] = 1.0;
    let a = Parameter::new(device, a, [8, WIDTH])?;
    let b = Parameter::new(device, filled(1.0, [WIDTH, 8]), [WIDTH, 8])?;
    let adapter = Lora { a, b, scale: TERM, magnitude: None };
    let base = Weight::new(device, (check::inputs::on_host(2, [WIDTH, WIDTH])? * 0.02)?, Format::Dense)?;
    let residual = Var::constant(Value::activations(device, &Tensor::full(LARGE, (TOKENS, WIDTH), &Cpu)?)?);
    let bias = Value::from_vec(device, filled(LARGE, [1, WIDTH]), [1, WIDTH])?;
    let norm = Normalizer { norm: Norm { centred: false, epsilon: 0.0 }, weight: bias.clone(), bias: None };
    let rope = RopeTables { cos: bias.clone(), sin: bias.clone(), head_dim: 2 * bias.shape()[1] };
    let plain = Projection { weight: &base, bias: None, lora: None, dropout: None };

    for way in ["residual", "bias", "joined"] {
        let mean_output = |lora| -> Result<f64> {
            let layer = Projection { lora, ..plain };
            // Only the layer after attention runs, so the others need not fit it.
            let block = BlockLayers {
                attention_norm: &norm,
                attention_inputs: vec![plain],
                heads: Heads { query_channels: WIDTH, key_channels: WIDTH, norms: None, rope: &rope },
                attention_output: layer,
                mlp_norm: &norm,
                mlp_inputs: vec![plain; 2],
                activation: Activation::Silu,
                mlp_output: plain,
            };
            let output = Tape::run(x.clone(), |tape, x| match way {
                "residual" => project_onto(tape, &x, layer, None, &residual),
                "bias" => project(tape, &x, [Projection { bias: Some(&bias), ..layer }]).map(|[y]| y.into()),
                _ => {
                    let block = JoinedBlock::new(tape, block, TOKENS)?.unwrap();
                    Ok(block.after_attention(tape, x, residual.clone())?.into())
                }
            })?;
            Ok(output.to_vec()?.into_iter().map(f64::from).sum::<f64>() / (TOKENS * WIDTH) as f64)
        };
        let survived = (mean_output(Some(&adapter))? - mean_output(None)?) / f64::from(TERM);
        // A fifth of the outputs move by one step of 2^-7, so the mean has a standard error of 1.6%.
        assert!((survived - 1.0).abs() < 0.05, "{way}: {survived:.3} of the term survives");
    }
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn blocks_are_not_joined_once_a_kernel_that_they_need_has_failed() {
    for operation in [Operation::Joined, Operation::Norm] {
        let device = gpu(0, DType::BF16).unwrap();
        assert!(device.gpu_for_joining().is_some());
        device.fall_back(operation);
        assert!(device.gpu_for_joining().is_none());
        assert_eq!(device.ran_through_host(), []);
    }
}

#[test]
#[ignore = "needs the emulator"]
fn a_gpu_takes_only_its_own_memory() -> Result<()> {
    let [here, there] = [0, 1].map(|index| gpu(index, DType::F32).unwrap());
    let own = random(&here, 1, [2, 4])?;
    let foreign = random(&there, 1, [2, 4])?;
    let on_host = random(&device(Backend::Portable), 1, [2, 4])?;
    let copy = here.accelerator().unwrap().copy(CopyBuffer { to: own.buffer()?, from: foreign.buffer()? });
    assert!(copy.unwrap_err().cause().contains("not its own"));
    assert!(own.tensor().is_err() && on_host.buffer().is_err());
    assert!(Value::scratch(&here, [1, 1])?.to_vec()?[0].is_nan(), "new memory must not start as zeros");
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn a_head_is_padded_once_and_not_at_every_matmul() -> Result<()> {
    let device = &gpu(0, DType::BF16).unwrap();
    for format in [Format::Dense, Format::Int8] {
        let padded = weight(device, [9, 16], format)?.expanded_with_padding()?;
        assert_eq!(padded.shape(), [16, 16]);
        assert_close(&padded.to_vec()?[9 * 16..], &[0.0; 7 * 16], 0.0);
    }
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn paged_state_passes_through_in_pieces_of_a_tensor_and_changes_no_bit() -> Result<()> {
    const LARGE: usize = 10 * MIN_8BIT_LEN + 260;
    for eight_bit in [false, true] {
        let mut results = Vec::new();
        for is_paged_out in [false, true] {
            let device = &gpu(0, DType::BF16).unwrap();
            let lens = [7, LARGE, MIN_8BIT_LEN + 257];
            let parameters = host::try_map(lens, |len| parameter(device, len as u64, [1, len]))?;
            let mut adamw = AdamW::new(device, &parameters.each_ref(), eight_bit, Some(Path::new("")))?;
            assert!(!is_paged_out || adamw.page_out()?);
            device.settle();
            let held = device.peak_bytes_in_use();
            for seed in 0..2 {
                for parameter in &parameters {
                    parameter.gradient.assign(&check::inputs::on_host(seed, parameter.value.shape())?)?;
                }
                adamw.update(&EXACT_STEP)?;
            }
            assert!(device.peak_bytes_in_use() - held < adamw.state_len(1) * size_of::<f32>() / 2);

            let mut result = Vec::new();
            for (index, parameter) in parameters.iter().enumerate() {
                result.extend([
                    parameter.value.to_vec()?,
                    parameter.operand().to_vec()?,
                    adamw.state(index)?,
                ]);
            }
            // Codes may look like NaN, so the bits are compared.
            results.push(bytemuck::cast_vec::<f32, u32>(result.concat()));
        }
        assert!(results[0] == results[1], "8 bits: {eight_bit}");
    }
    Ok(())
}
