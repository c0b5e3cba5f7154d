//! `peft merge` and `peft export`

use std::path::Path;
use std::sync::Arc;

use candle_core::DType;

use super::args::{MergeArgs, ModelFormat, WeightType};
use super::console::print;
use crate::config::Quant;
use crate::error::{Error, Result};
use crate::export::gguf::{self, Precision};
use crate::export::verify::{self, ReadBack};
use crate::export::{self, MergeBase};
use crate::run::bundle::Bundle;

pub fn run(bundle: &Bundle, arguments: &MergeArgs) -> Result<()> {
    let MergeArgs { output, format, dtype, base, .. } = arguments;
    let is_quantized = matches!(dtype, Some(WeightType::Q8_0 | WeightType::Q4_0 | WeightType::Q4KM));
    let wants_gguf = format.map_or(is_quantized, |format| matches!(format, ModelFormat::Gguf));
    let output = output.as_deref().unwrap_or(Path::new(if wants_gguf { "merged.gguf" } else { "merged" }));
    tracing::info!("merging {}", bundle.subject());
    let names_gguf = output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
    let modelfile =
        match format.unwrap_or(if names_gguf { ModelFormat::Gguf } else { ModelFormat::Safetensors }) {
            ModelFormat::Gguf => {
                Some(gguf::merge(bundle, output, dtype.map_or(Precision::F16, precision), *base)?)
            }
            ModelFormat::Safetensors => {
                export::merge(bundle, output, dtype.map(float_type).transpose()?, *base)?;
                None
            }
        };
    if bundle.recipe.model.quant != Quant::None && !bundle.base.is_prequantized {
        tracing::info!(
            "merged into the {}",
            match base {
                MergeBase::Original => "original weights; --base dequantized takes those that training saw",
                MergeBase::Dequantized =>
                    "dequantized weights, which training saw; --base original takes the published ones",
            }
        );
    }
    print_written(output, modelfile.as_deref())?;
    match modelfile {
        _ if arguments.no_verify => Ok(()),
        Some(_) => check(bundle, ReadBack::Tensors(Arc::new(gguf::read_back(bundle, output)?)), *base),
        None => check(bundle, ReadBack::Folder(output), *base),
    }
}

/// `peft export`
pub fn export(bundle: &Bundle, output: &Path) -> Result<()> {
    print_written(output, Some(&gguf::export(bundle, output)?))
}

fn print_written(output: &Path, modelfile: Option<&Path>) -> Result<()> {
    [output]
        .into_iter()
        .chain(modelfile)
        .try_for_each(|path| print(format_args!("wrote {}\n", path.display())))
}

fn precision(dtype: WeightType) -> Precision {
    match dtype {
        WeightType::F32 => Precision::F32,
        WeightType::F16 => Precision::F16,
        WeightType::Bf16 => Precision::Bf16,
        WeightType::Q8_0 => Precision::Q8_0,
        WeightType::Q4_0 => Precision::Q4_0,
        WeightType::Q4KM => Precision::Q4KM,
    }
}

fn float_type(dtype: WeightType) -> Result<DType> {
    match dtype {
        WeightType::F32 => Ok(DType::F32),
        WeightType::F16 => Ok(DType::F16),
        WeightType::Bf16 => Ok(DType::BF16),
        _ => Err(Error::input("only GGUF has this --dtype", "add --format gguf, or use bf16, f16 or f32")),
    }
}

fn check(bundle: &Bundle, written: ReadBack, base: MergeBase) -> Result<()> {
    let Some(agreement) = verify::against(bundle, written)? else {
        tracing::warn!(
            "the merge is not checked: that needs the run's pages, where its recipe.toml names them"
        );
        return Ok(());
    };
    print(format_args!("against the model as trained: {agreement}\n"))?;
    if !agreement.is_good() {
        let is_other_base = base == MergeBase::Original && bundle.recipe.model.quant != Quant::None;
        let remedy = if is_other_base { "--base dequantized" } else { "a --dtype with more bits" };
        tracing::warn!("the merged model differs noticeably from the trained one; {remedy} comes closer");
    }
    Ok(())
}
