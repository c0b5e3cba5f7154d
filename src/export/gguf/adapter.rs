//! The adapter alone, for llama.cpp's `--lora` and Ollama's `ADAPTER`.

use std::path::{Path, PathBuf};

use candle_core::{Device::Cpu, Tensor};

use super::container::{self, Entry, Metadata};
use super::dialect::Dialect;
use super::layout::Slot;
use super::modelfile::{Modelfile, Subject};
use super::prompts::Prompts;
use crate::adapter::{Adapter, Kind, Module};
use crate::error::{Error, Result};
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

    let (start, mut tensors) = (adapter.initial_adapter()?, Vec::new());
    for module in &modules {
        let Some(lora) = adapter.layer(&module.path) else { continue };
        let slot = Slot::new(&dialect, &format!("{}.weight", module.path), &module.shape)?;
        let [a, b] = factors(lora, start.as_ref().and_then(|start| start.layer(&module.path)), alpha)?;
        // llama.cpp looks a token's row up in an embedding's A.
        let a = if module.kind == Kind::Embedding { a.t()?.contiguous()? } else { a };
        tensors.push((format!("{}.lora_a", slot.name), a));
        tensors.push((format!("{}.lora_b", slot.name), slot.arrange_outputs(b)?));
    }
    let entries: Vec<_> = tensors.iter().map(|(name, tensor)| Entry::exact(name.clone(), tensor)).collect();
    container::write(output, &metadata, &entries, |index| Ok(tensors[index].1.clone()))?;
    modelfile.write(output)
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
        let is_shared = bundle.base.architecture.tied && module.is_table() && adapter.trains(path);
        is_shared.then(|| {
            format!("the adapter on `{path}`: the model has one table for its embedding and its head")
        })
    })
}

/// A and B, such that `alpha / rank × B·A` is all that the layer adds to the published weights. llama.cpp has
/// one alpha, so B takes up rsLoRA and the patterns. A `start` that came from the weights is taken out again.
fn factors(lora: &Lora, start: Option<&Lora>, alpha: f32) -> Result<[Tensor; 2]> {
    let matrix = |side: &Parameter| -> Result<Tensor> {
        Ok(Tensor::from_vec(side.value.to_vec()?, &side.value.shape(), &Cpu)?)
    };
    let (mut a, mut b) = (matrix(&lora.a)?, matrix(&lora.b)?);
    if let Some(start) = start {
        a = Tensor::cat(&[a, matrix(&start.a)?], 0)?;
        b = Tensor::cat(&[b, matrix(&start.b)?.neg()?], 1)?.contiguous()?;
    }
    let theirs = alpha / a.dim(0)? as f32;
    Ok([a, (b * f64::from(lora.scale / theirs))?])
}
