//! The adapter alone, for llama.cpp's `--lora` and Ollama's `ADAPTER`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_core::{Device::Cpu, Tensor};

use super::container::{self, Entry, Metadata};
use super::dialect::Dialect;
use super::modelfile::{Modelfile, Subject};
use super::prompts::Prompts;
use crate::adapter::{Adapter, Module};
use crate::error::{Error, Result};
use crate::model::PerLayerInputs;
use crate::model::gguf::{EMBEDDING, Layout, Slot};
use crate::ops::{Lora, Parameter};
use crate::run::bundle::Bundle;

/// A as [matrices, rank, inputs], and B as [matrices, outputs, rank]. Only experts have several matrices.
type Factors = [Tensor; 2];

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
    let mut by_tensor = BTreeMap::<_, Vec<_>>::new();
    for module in &modules {
        let Some(lora) = adapter.layer(&module.path) else { continue };
        let start = start.as_ref().and_then(|start| start.layer(&module.path));
        for (slot, [a, b]) in in_slots(layout, module, factors(lora, start, module.count())?)? {
            let place = bundle.base.gguf().and_then(|base| base.place(&slot));
            let (name, [above, below]) = place.unwrap_or((&slot.name, [0, 0]));
            let b = b.pad_with_zeros(1, above, below)?;
            by_tensor.entry(name.to_owned()).or_default().push([a, b]);
        }
    }
    let mut tensors = Vec::new();
    for (name, parts) in by_tensor {
        tensors.extend(named(&name, &parts, alpha)?);
    }
    let entries: Vec<_> = tensors.iter().map(|(name, tensor)| Entry::exact(name.clone(), tensor)).collect();
    container::write(output, &metadata, &entries, |index| Ok(tensors[index].1.clone()))?;
    modelfile.write(output)
}

/// A module's factors in the form of each tensor of the model's file that they change.
fn in_slots(layout: Layout, module: &Module, [a, b]: Factors) -> Result<Vec<(Slot, Factors)>> {
    let (name, shape) = module.tensors().swap_remove(0);
    // A slot takes its rows from the order of transformers' files.
    let b = match module.experts() {
        Some(experts) => experts.interleave(&b.transpose(0, 1)?.contiguous()?)?.transpose(0, 1)?,
        None => b,
    };
    let arrange = |slot: Slot| {
        let factors = [slot.arrange_inputs(a.clone())?, slot.arrange_outputs(b.clone())?];
        Ok((slot, factors))
    };
    layout.slots(&name, &shape)?.into_iter().map(arrange).collect()
}

/// The two tensors that add all `parts` to the tensor `name`. llama.cpp multiplies them by `alpha / rank`, with one
/// alpha for the whole file.
fn named(name: &str, parts: &[Factors], alpha: f32) -> Result<[(String, Tensor); 2]> {
    let side = |index: usize| Vec::from_iter(parts.iter().map(|factors| &factors[index]));
    let mut a = Tensor::cat(&side(0), 1)?;
    let mut b = (Tensor::cat(&side(1), 2)? * (a.dim(1)? as f64 / f64::from(alpha)))?;
    if !name.contains("_exps") {
        a = a.squeeze(0)?;
        b = b.squeeze(0)?;
    }
    if name.starts_with(EMBEDDING) {
        // llama.cpp looks a token's row up in an embedding's A.
        a = a.t()?;
    }
    Ok([(format!("{name}.lora_a"), a.contiguous()?), (format!("{name}.lora_b"), b.contiguous()?)])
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

/// `B·A` is all that the layer adds to the published weights, so B takes up the scale. A `start` that came from the
/// weights is taken out again.
fn factors(lora: &Lora, start: Option<&Lora>, count: usize) -> Result<Factors> {
    let matrix = |side: &Parameter| -> Result<Tensor> {
        let [rows, cols] = side.value.shape();
        Ok(Tensor::from_vec(side.value.to_vec()?, (count, rows / count, cols), &Cpu)?)
    };
    let (mut a, mut b) = (matrix(&lora.a)?, matrix(&lora.b)?);
    if let Some(start) = start {
        a = Tensor::cat(&[a, matrix(&start.a)?], 1)?;
        b = Tensor::cat(&[b, matrix(&start.b)?.neg()?], 2)?.contiguous()?;
    }
    Ok([a, (b * f64::from(lora.scale))?])
}
