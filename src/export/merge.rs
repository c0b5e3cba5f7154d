//! Writes a merged model as a Hugging Face folder.

use std::path::Path;

use candle_core::{DType, Tensor};
use serde_json::{Map, json};

use super::config::merged_config;
use super::file_names::file_extension;
use super::merged::{MergeBase, Merged, Shapes};
use super::output::require_free_folder;
use crate::error::{Error, Result};
use crate::files::{self, tensors};
use crate::hub;
use crate::model::{INDEX_FILE, WEIGHTS_FILE};
use crate::run::bundle::Bundle;
use crate::run::{PROMPTING_FILE, head, served};

const MAX_SHARD_BYTES: usize = 5_000_000_000;

/// Writes a whole model to the folder `output`, in `dtype` or else in the base's own type.
pub fn merge(bundle: &Bundle, output: &Path, dtype: Option<DType>, onto: MergeBase) -> Result<()> {
    bundle.require_adapter()?;
    if let Some(extension) = file_extension(output) {
        return Err(Error::input(
            format!(
                "{} names a .{extension} file, but the merged model is a folder of safetensors",
                output.display()
            ),
            "give --output a folder's name, or use --format gguf for one file; `peft` writes no other formats",
        ));
    }
    require_free_folder(output)?;
    let merged = Merged::new(bundle, onto)?;
    let dtype = dtype.map_or_else(|| merged.stored_dtype(), Ok)?;
    files::write_folder(output, |folder| {
        let all = [&merged.shapes[..], &merged.carried].concat();
        let stored = Vec::from_iter(
            all.iter().map(|(name, shape)| (merged.stored_name(name).to_owned(), shape.clone())),
        );
        write_shards(folder, &stored, dtype, MAX_SHARD_BYTES, |index| merged.tensor(&all[index].0, dtype))?;
        if bundle.base.architecture.wrapper.is_some() {
            copy_processor_files(&bundle.base.files, folder)?;
        }
        served::save_for_merge(folder, &bundle.tokenizer, &bundle.prompting, bundle.task.writes_text())?;
        for (name, contents) in head::task_files(bundle.task, &bundle.base.architecture)? {
            files::write_in(folder, name, contents)?;
        }
        files::write_json(&folder.join(PROMPTING_FILE), &bundle.prompting)?;
        files::write_json(&folder.join(hub::CONFIG), &merged_config(bundle, dtype, merged.unties))
    })
}

/// The other towers need these to read images and sound.
fn copy_processor_files(base: &hub::ModelFiles, folder: &Path) -> Result<()> {
    for name in ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"] {
        if let Some(path) = base.optional(name)? {
            files::write_json(&folder.join(name), &files::read_json::<serde_json::Value>(&path)?)?;
        }
    }
    Ok(())
}

/// `produce` gives a tensor by its number in `all`.
fn write_shards(
    folder: &Path,
    all: &Shapes,
    dtype: DType,
    limit: usize,
    produce: impl Fn(usize) -> Result<Tensor>,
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
        tensors::write(&folder.join(file), dtype, shard, |at| produce(weight_map.len() + at))?;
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
    use candle_core::Device::Cpu;

    use super::*;

    #[test]
    fn shards_stay_under_the_limit_and_the_index_finds_each_tensor() {
        let folder = tempfile::tempdir().unwrap();
        let shapes =
            [("a", 4), ("b", 6), ("c", 30), ("d", 1)].map(|(name, len)| (name.to_owned(), vec![len]));
        let ramp = |index: usize| Ok(Tensor::arange(0.0, shapes[index].1[0] as f32, &Cpu)?);
        write_shards(folder.path(), &shapes, DType::F16, 20, ramp).unwrap();
        let index: serde_json::Value = files::read_json(&folder.path().join(INDEX_FILE)).unwrap();
        assert_eq!(index["metadata"]["total_size"], 82);
        for (number, ((name, _), shard)) in shapes.iter().zip([1, 1, 2, 3]).enumerate() {
            let file = format!("model-0000{shard}-of-00003.safetensors");
            assert_eq!(index["weight_map"][name], file);
            let stored = &candle_core::safetensors::load(folder.path().join(file), &Cpu).unwrap()[name];
            assert_eq!(
                stored.to_dtype(DType::F32).unwrap().to_vec1::<f32>().unwrap(),
                ramp(number).unwrap().to_vec1::<f32>().unwrap()
            );
        }
    }
}
