//! The adapter alone, for llama.cpp's `--lora` and Ollama's `ADAPTER`.

use std::path::{Path, PathBuf};

use candle_core::{Device::Cpu, Tensor};

use super::container::{self, Entry, Metadata};
use super::dialect::Dialect;
use super::modelfile::{Modelfile, Subject};
use super::prompts::Prompts;
use crate::adapter::{Adapter, Kind, Module};
use crate::error::{Error, Result};
use crate::model::PerLayerInputs;
use crate::model::gguf::Layout;
use crate::ops::{Lora, Parameter};
use crate::run::bundle::Bundle;

/// Writes the file `output`, and returns the path of its Modelfile.
pub fn export(bundle: &Bundle, output: &Path) -> Result<PathBuf> {
    let (adapter, dialect) = (bundle.require_adapter()?, Dialect::of(&bundle.base.architecture)?);
    container::check_free(output)?;
    let modules = dialect.model.modules();
    if let Some(what) = obstacle(bundle, adapter, &modules) {
        let cause = format!("a GGUF adapter cannot hold {what}");
        return Err(Error::input(cause, "merge it instead, with `peft merge`"));
    }
    let prompts = Prompts::new(&bundle.tokenizer, &bundle.prompting, None)?;
    let modelfile = Modelfile::new(bundle, &dialect, output, Subject::Adapter, &prompts.go)?;

    let alpha = Some(adapter.settings.sizes.lora_alpha as f32).filter(|alpha| *alpha > 0.0).unwrap_or(1.0);
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", dialect.target.name);
    metadata.set("general.type", "adapter");
    metadata.set("adapter.type", "lora");
    metadata.set("adapter.lora.alpha", alpha);
    prompts.describe_template(&mut metadata);

    let mut layout = dialect.layout();
    if let Some(base) = bundle.base.gguf() {
        layout.target.fuses_experts = base.fuses_experts();
    }
    let start = adapter.initial_adapter()?;
    let mut tensors = Vec::new();
    for module in &modules {
        let Some(lora) = adapter.layer(&module.path) else { continue };
        let start = start.as_ref().and_then(|start| start.layer(&module.path));
        tensors.extend(named(layout, module, factors(lora, start, alpha, module.count())?)?);
    }
    let entries: Vec<_> = tensors.iter().map(|(name, tensor)| Entry::exact(name.clone(), tensor)).collect();
    container::write(output, &metadata, &entries, |index| Ok(tensors[index].1.clone()))?;
    modelfile.write(output)
}

/// A module's factors under the name of each tensor of the model's file that they change.
fn named(layout: Layout, module: &Module, [a, b]: [Tensor; 2]) -> Result<Vec<(String, Tensor)>> {
    let (name, shape) = module.tensors().swap_remove(0);
    // A slot takes its rows from the order of transformers' files.
    let b = match module.experts() {
        Some(experts) => experts.interleave(&b.transpose(0, 1)?.contiguous()?)?.transpose(0, 1)?,
        None => b,
    };
    let mut tensors = Vec::new();
    for slot in layout.slots(&name, &shape)? {
        let mut a = slot.arrange_inputs(a.clone())?;
        let mut b = slot.arrange_outputs(b.clone())?;
        if module.experts().is_none() {
            a = a.squeeze(0)?;
            b = b.squeeze(0)?;
        }
        if module.kind == Kind::Embedding {
            // llama.cpp looks a token's row up in an embedding's A.
            a = a.t()?.contiguous()?;
        }
        tensors.push((format!("{}.lora_a", slot.name), a));
        tensors.push((format!("{}.lora_b", slot.name), b));
    }
    Ok(tensors)
}

/// A trained part that llama.cpp would have no use for.
fn obstacle(bundle: &Bundle, adapter: &Adapter, modules: &[Module]) -> Option<String> {
    if !bundle.tokenizer.recipes_tokens().is_empty() || !bundle.base.grown_tables().is_empty() {
        return Some("added tokens".to_owned());
    }
    if adapter.settings.dora {
        return Some("DoRA's magnitudes".to_owned());
    }
    modules.iter().find_map(|module @ Module { path, .. }| {
        if adapter.saved(path).is_some() {
            return Some(format!("`{path}`, which was trained whole"));
        }
        if path.ends_with(PerLayerInputs::PROJECTION) && adapter.trains(path) {
            return Some(format!("the adapter on `{path}`, which llama.cpp would load and never apply"));
        }
        let is_shared = bundle.base.architecture.tied && module.is_table() && adapter.trains(path);
        is_shared.then(|| {
            format!("the adapter on `{path}`: the model has one table for its embedding and its head")
        })
    })
}

/// A and B for each of `count` matrices, such that `alpha / rank × B·A` is all that the layer adds to the published weights. llama.cpp has
/// one alpha, so B takes up rsLoRA and the patterns. A `start` that came from the weights is taken out again.
fn factors(lora: &Lora, start: Option<&Lora>, alpha: f32, count: usize) -> Result<[Tensor; 2]> {
    let matrix = |side: &Parameter| -> Result<Tensor> {
        let [rows, cols] = side.value.shape();
        Ok(Tensor::from_vec(side.value.to_vec()?, (count, rows / count, cols), &Cpu)?)
    };
    let (mut a, mut b) = (matrix(&lora.a)?, matrix(&lora.b)?);
    if let Some(start) = start {
        a = Tensor::cat(&[a, matrix(&start.a)?], 1)?;
        b = Tensor::cat(&[b, matrix(&start.b)?.neg()?], 2)?.contiguous()?;
    }
    let theirs = alpha / a.dim(1)? as f32;
    Ok([a, (b * f64::from(lora.scale / theirs))?])
}
