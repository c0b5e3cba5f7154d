//! `peft merge`

use candle_core::DType;

use super::args::{MergeArgs, WeightType};
use super::console::print;
use crate::config::Quant;
use crate::error::Result;
use crate::export::verify::{self, ReadBack};
use crate::export::{self, MergeBase};
use crate::train::bundle::Bundle;

pub fn run(bundle: &Bundle, arguments: &MergeArgs) -> Result<()> {
    let MergeArgs { output, dtype, base, .. } = arguments;
    let dtype = dtype.map(|dtype| match dtype {
        WeightType::F32 => DType::F32,
        WeightType::F16 => DType::F16,
        WeightType::Bf16 => DType::BF16,
    });
    export::merge(bundle, output, dtype, *base)?;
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
    print(format_args!("wrote {}\n", output.display()))?;
    if arguments.no_verify { Ok(()) } else { check(bundle, ReadBack::Folder(output), *base) }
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
