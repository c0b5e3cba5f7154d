//! Folds an adapter into its base model, a tensor at a time.

use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::{Map, json};

use super::config::merged_config;
use crate::adapter::{Adapter, Kind, Module, as_quantized};
use crate::config::Quant;
use crate::error::{Error, Result};
use crate::files::tensors::TensorFiles;
use crate::files::{self, hub, tensors};
use crate::model::{Base, INDEX_FILE, WEIGHTS_FILE};
use crate::ops::Dense;
use crate::train::bundle::{Bundle, PROMPTING_FILE};

const MAX_SHARD_BYTES: usize = 5_000_000_000;

/// Which weights the adapter is added to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum MergeBase {
    /// The published weights, as PEFT's `merge_and_unload` does
    Original,
    /// The quantized weights that training saw, expanded again
    Dequantized,
}

type Shapes = [(String, Vec<usize>)];

/// Writes a whole model to the folder `output`, in `dtype` or else in the base's own type.
pub fn merge(bundle: &Bundle, output: &Path, dtype: Option<DType>, onto: MergeBase) -> Result<()> {
    let (base, adapter) = (&bundle.base, bundle.require_adapter()?);
    check_output(output)?;
    let weights = base.weights()?;
    let first = &weights.used[0].0;
    let stored_dtype = || weights.files.expect(first, weights.files.shape(first).unwrap_or_default());
    let dtype = dtype.map_or_else(stored_dtype, Ok)?;
    let modules = base.architecture.modules();
    let is_table = |module: &&Module| matches!(module.kind, Kind::Embedding | Kind::LanguageHead);
    let unties =
        bundle.classes.is_empty() && modules.iter().filter(is_table).any(|table| adapter.trains(&table.path));
    let merger = Merger { base, adapter, files: &weights.files, modules: &modules, onto };
    let merged = |name: &str| -> Result<Tensor> {
        let tensor = merger.tensor(name)?.to_dtype(dtype)?;
        if !is_finite(&tensor)? {
            let cause = format!("the merged `{name}` is not finite in {}", dtype.as_str());
            return Err(Error::input(
                cause,
                "use --dtype bf16 or f32; if that fails too, the weights are damaged",
            ));
        }
        Ok(tensor)
    };
    files::write_folder(output, |folder| {
        write_shards(
            folder,
            &with_new_tensors(&weights.used, &modules, unties),
            dtype,
            MAX_SHARD_BYTES,
            merged,
        )?;
        bundle.tokenizer.save(folder, bundle.prompting.chat)?;
        files::write_json(&folder.join(PROMPTING_FILE), &bundle.prompting)?;
        files::write_json(&folder.join(hub::CONFIG), &merged_config(bundle, dtype, unties))
    })
}

/// The base's tensors, and those of a classifier's head or of a head that was the embedding.
fn with_new_tensors(used: &Shapes, modules: &[Module], unties: bool) -> Vec<(String, Vec<usize>)> {
    let mut all = used.to_vec();
    for Module { path, shape, kind, has_bias, .. } in modules {
        let name = format!("{path}.weight");
        let is_needed = *kind == Kind::Classifier || (unties && *kind == Kind::LanguageHead);
        if is_needed && used.iter().all(|(known, _)| *known != name) {
            all.push((name, shape.to_vec()));
            all.extend(has_bias.then(|| (format!("{path}.bias"), vec![shape[0]])));
        }
    }
    all
}

struct Merger<'a> {
    base: &'a Base,
    adapter: &'a Adapter,
    files: &'a TensorFiles,
    modules: &'a [Module],
    onto: MergeBase,
}

impl Merger<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        let (path, part) = name.rsplit_once('.').unwrap_or_default();
        if let Some(Dense { weight, bias }) = self.adapter.saved(path) {
            let trained = bias.as_ref().filter(|_| part == "bias").unwrap_or(weight);
            return Ok(Tensor::new(trained.value.to_vec()?, &Device::Cpu)?);
        }
        let stored = self.base.read(self.files, name)?;
        match self.modules.iter().find(|module| module.path == path && part == "weight") {
            // An embedding's adapter maps tokens to channels, and so sees its table transposed too.
            Some(module) if module.transposed || module.kind == Kind::Embedding => {
                Ok(self.weight(module, stored.t()?.contiguous()?)?.t()?.contiguous()?)
            }
            Some(module) => self.weight(module, stored),
            None => Ok(stored),
        }
    }

    /// Both are [outputs, inputs].
    fn weight(&self, module: &Module, stored: Tensor) -> Result<Tensor> {
        let is_quantized = module.kind == Kind::Quantized && self.onto == MergeBase::Dequantized;
        let quant = if is_quantized { self.base.quant } else { Quant::None };
        let mut weight = self.adapter.shifts(quant).apply(&module.path, stored)?;
        if quant != Quant::None {
            weight = as_quantized(&weight, self.base.format())?;
        }
        self.adapter.layer(&module.path).map_or(Ok(weight.clone()), |lora| lora.merged_into(&weight))
    }
}

fn check_output(output: &Path) -> Result<()> {
    let refuse = |cause: &str, hint| Err(Error::input(format!("{} {cause}", output.display()), hint));
    let extension = output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if ["gguf", "safetensors"].contains(&extension.as_str()) {
        return refuse(
            "names a file, but the merged model is a folder of safetensors",
            "give --output a folder's name; llama.cpp's convert_hf_to_gguf.py makes a GGUF file of that",
        );
    }
    let is_filled = output.is_dir() && output.read_dir().map_or(true, |mut entries| entries.next().is_some());
    match files::obstacle(output) {
        Some(file) if file != output => {
            refuse(&format!("is inside the file {}", file.display()), "give another --output")
        }
        file if file.is_some() || is_filled => {
            refuse("exists already", "remove it, or give another --output")
        }
        _ => Ok(()),
    }
}

fn is_finite(tensor: &Tensor) -> Result<bool> {
    // Zero times anything finite is zero; times anything else it is NaN.
    Ok((tensor * 0.0)?.sum_all()?.to_dtype(DType::F32)?.to_scalar::<f32>()? == 0.0)
}

fn write_shards(
    folder: &Path,
    all: &Shapes,
    dtype: DType,
    limit: usize,
    produce: impl Fn(&str) -> Result<Tensor>,
) -> Result<()> {
    let bytes = |shapes: &Shapes| {
        shapes.iter().map(|(_, shape)| shape.iter().product::<usize>() * dtype.size_in_bytes()).sum::<usize>()
    };
    let (mut shards, mut rest) = (Vec::new(), all);
    while !rest.is_empty() {
        let count = (2..=rest.len()).take_while(|count| bytes(&rest[..*count]) <= limit).last().unwrap_or(1);
        shards.extend(rest.split_off(..count));
    }
    let mut weight_map = Map::new();
    for (index, shard) in shards.iter().enumerate() {
        let numbered = format!("model-{:05}-of-{:05}.safetensors", index + 1, shards.len());
        let file = if shards.len() == 1 { WEIGHTS_FILE } else { &numbered };
        tensors::write(&folder.join(file), dtype, shard, |at| produce(&shard[at].0))?;
        weight_map.extend(shard.iter().map(|(name, _)| (name.clone(), file.into())));
    }
    if shards.len() == 1 {
        return Ok(());
    }
    files::write_json(
        &folder.join(INDEX_FILE),
        &json!({ "metadata": { "total_size": bytes(all) }, "weight_map": weight_map }),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_stay_under_the_limit_and_the_index_finds_each_tensor() {
        let folder = tempfile::tempdir().unwrap();
        let shapes =
            [("a", 4), ("b", 6), ("c", 30), ("d", 1)].map(|(name, len)| (name.to_owned(), vec![len]));
        let ramp = |name: &str| {
            let len = shapes.iter().find(|(known, _)| known == name).unwrap().1[0];
            Ok(Tensor::arange(0.0, len as f32, &Device::Cpu)?)
        };
        write_shards(folder.path(), &shapes, DType::F16, 20, ramp).unwrap();
        let index: serde_json::Value = files::read_json(&folder.path().join(INDEX_FILE)).unwrap();
        assert_eq!(index["metadata"]["total_size"], 82);
        for ((name, _), shard) in shapes.iter().zip([1, 1, 2, 3]) {
            let file = format!("model-0000{shard}-of-00003.safetensors");
            assert_eq!(index["weight_map"][name], file);
            let stored =
                &candle_core::safetensors::load(folder.path().join(file), &Device::Cpu).unwrap()[name];
            assert_eq!(
                stored.to_dtype(DType::F32).unwrap().to_vec1::<f32>().unwrap(),
                ramp(name).unwrap().to_vec1::<f32>().unwrap()
            );
        }
    }
}
