//! Writes a merged model as one GGUF file, a tensor at a time.

use std::path::{Path, PathBuf};

use candle_core::DType;
use candle_core::quantized::GgmlDType;
use xxhash_rust::xxh3::Xxh3;

use super::container::{self, Entry, Metadata};
use super::dialect::Dialect;
use super::encoding;
use super::modelfile::{Modelfile, Subject};
use super::precision::Precision;
use super::prompts::Prompts;
use super::splitting::Definition;
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result};
use crate::export::merged::{MergeBase, Merged};
use crate::files::gguf::GgufFile;
use crate::model::gguf::{EMBEDDING, GgufTensors, OUTPUT, Slot};
use crate::run::bundle::Bundle;

/// That of the quantized types' blocks.
const QUANTIZATION_VERSION: u32 = 2;

/// Writes the file `output`, and returns the path of its Modelfile.
pub fn merge(bundle: &Bundle, output: &Path, precision: Precision, onto: MergeBase) -> Result<PathBuf> {
    bundle.require_adapter()?;
    let dialect = Dialect::of(&bundle.base.architecture)?;
    container::check_free(output)?;
    let (mut metadata, prompts) = describe(bundle, &dialect, output)?;
    metadata.set("general.file_type", precision.file_type());
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    let modelfile = Modelfile::new(bundle, &dialect, output, Subject::Model, &prompts.go)?;

    let merged = Merged::new(bundle, onto)?;
    let (slots, ropes) = (slots(&dialect, &merged)?, dialect.rope_tables()?);
    let head = if slots.iter().any(|slot| slot.part == OUTPUT) { OUTPUT } else { EMBEDDING };
    let entry = |slot: &Slot| Entry {
        name: slot.name.clone(),
        shape: slot.shape.clone(),
        dtype: precision.of(slot, slot.part == head, dialect.model.blocks()),
    };
    let tables = ropes.iter().map(|(name, table)| Entry::exact(name.clone(), table));
    let entries: Vec<_> = slots.iter().map(entry).chain(tables).collect();
    container::write(output, &metadata, &entries, |index| match slots.get(index) {
        Some(slot) => slot.arrange(merged.tensor(&slot.source, held_as(slot, entries[index].dtype))?),
        None => Ok(ropes[index - slots.len()].1.clone()),
    })?;
    dialect.warn_of_differences();
    modelfile.write(output)
}

/// The file `path`, which has the merged model of `bundle`.
pub fn read_back(bundle: &Bundle, path: &Path) -> Result<GgufTensors> {
    GgufTensors::new(GgufFile::open(&[path.to_owned()])?, &bundle.base.architecture)
}

/// The type in memory of a whole tensor, which the file has in `stored`.
fn held_as(slot: &Slot, stored: GgmlDType) -> DType {
    match stored {
        _ if !slot.is_large() => DType::F32,
        GgmlDType::F32 => DType::F32,
        GgmlDType::BF16 => DType::BF16,
        _ => DType::F16,
    }
}

/// All but what depends on the precision.
fn describe(bundle: &Bundle, dialect: &Dialect, output: &Path) -> Result<(Metadata, Prompts)> {
    let (tokenizer, definition) = (&bundle.tokenizer, Definition::of(&bundle.tokenizer)?);
    let splitting = definition.splitting()?;
    let vocabulary = Vocabulary::new(tokenizer, &definition.model, splitting, dialect.model.vocabulary)?;
    let prompts = Prompts::new(tokenizer, &bundle.prompting, Some(splitting))?;
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", dialect.target.name);
    metadata.set("general.type", "model");
    if let Some(name) = vocabulary.model_name(&output.file_stem().unwrap_or_default().to_string_lossy()) {
        metadata.set("general.name", name.as_str());
    }
    dialect.describe(&mut metadata);
    vocabulary.describe(&mut metadata);
    prompts.describe(&mut metadata);
    Ok((metadata, prompts))
}

/// In the order of use, and without a head that is a copy of the embedding, as some tied models store.
fn slots(dialect: &Dialect, merged: &Merged) -> Result<Vec<Slot>> {
    let mut slots = Vec::new();
    for (name, shape) in merged.stacked_shapes() {
        slots.extend(dialect.layout().slots(&name, &shape)?);
    }
    slots.sort_by_key(|slot| (slot.part.starts_with(OUTPUT), slot.block));
    let find = |part| slots.iter().position(|slot| slot.part == part);
    let Some(embedding) = find(EMBEDDING) else { return Ok(slots) };
    let head = find(OUTPUT);
    if !dialect.target.supports_tied_head {
        let copy = head.is_none().then(|| slots[embedding].as_head());
        return Ok(slots.into_iter().chain(copy).collect());
    }
    let Some(head) = head else { return Ok(slots) };
    let hash = |at: usize| -> Result<u64> {
        let table = merged.tensor(&slots[at].source, merged.stored_dtype()?)?;
        let mut hash = Xxh3::new();
        encoding::encode(&slots[at].name, &table, GgmlDType::F32, |bytes| {
            hash.update(bytes);
            Ok(())
        })?;
        Ok(hash.digest())
    };
    if dialect.model.tied && !merged.unties && hash(embedding)? == hash(head)? {
        slots.remove(head);
    } else if !dialect.target.supports_untied_head {
        let cause = format!(
            "llama.cpp's `{}` has one table for its embedding and its head, and here `{}` and `{}` differ",
            dialect.target.name, slots[embedding].source, slots[head].source
        );
        return Err(Error::input(cause, "use --format safetensors, or train neither of the two"));
    }
    Ok(slots)
}
