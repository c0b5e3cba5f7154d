//! A GGUF file's tensors, under the names and in the layouts of transformers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use candle_core::{DType, Device::Cpu, Tensor};
use peft_kernels::quant::ggml;
use xxhash_rust::xxh3::Xxh3;

use super::layout::{self, Layout, Slot};
use super::names::{GATES_AND_UPS, OUTPUT};
use super::rope;
use crate::error::{Error, Result};
use crate::files::damaged;
use crate::files::gguf::{Element, GgufFile};
use crate::files::tensors::Tensors;
use crate::model::architecture::Architecture;
use crate::model::source::{Source, not_finite};
use crate::ops::{Format, Packed};

/// About so many weights are held in f32 at a time.
const BAND: usize = 1 << 22;
/// Ollama keeps the towers for images and sound in the model's own file.
const OTHER_TOWERS: [&str; 3] = ["v.", "a.", "mm."];

/// One of transformers' tensors.
struct Entry {
    shape: Vec<usize>,
    slots: Vec<Slot>,
    /// That of each slot.
    elements: Vec<Element>,
}

impl Entry {
    /// The type in which its blocks can be used as they are.
    fn packing(&self) -> Option<ggml::Type> {
        let slot = &self.slots[0];
        let Element::Quantized(kind) = self.elements[0] else { return None };
        let is_whole_block = |block: &[u32]| {
            (block[0] as usize).is_multiple_of(block.len())
                && block.windows(2).all(|two| two[0] + 1 == two[1])
        };
        let keeps_blocks =
            slot.columns.iter().all(|order| order.chunks(kind.block_len()).all(is_whole_block));
        let has_one_type = self.elements.iter().all(|element| *element == self.elements[0]);
        (keeps_blocks && has_one_type && slot.keeps_values() && !slot.is_table()).then_some(kind)
    }

    /// The type in which it is read. A large tensor that is quantized is expanded to 16 bits, to spare memory.
    fn dtype(&self) -> DType {
        match self.elements[0] {
            Element::Float(dtype) if self.elements.iter().all(|element| *element == self.elements[0]) => {
                dtype
            }
            _ if self.slots[0].is_large() || self.slots[0].columns.is_some() && self.packing().is_none() => {
                DType::F16
            }
            _ => DType::F32,
        }
    }
}

pub struct GgufTensors {
    file: GgufFile,
    entries: BTreeMap<String, Entry>,
}

impl GgufTensors {
    /// Checks that the file has the tensors of `model`, and no others.
    pub fn new(file: GgufFile, model: &Architecture) -> Result<Self> {
        let mut target = model.family.gguf.ok_or_else(|| Error::failure("llama.cpp lacks this family"))?;
        target.fuses_experts = has_fused_experts(&file);
        let layout = Layout { model, target };
        let mut entries = BTreeMap::new();
        for (name, shape) in model.tensors() {
            let slots = layout.slots(&name, &shape)?;
            if slots[0].part == OUTPUT && file.tensor(&slots[0].name).is_none() {
                continue;
            }
            let elements = slots.iter().map(|slot| element_of(&file, slot)).collect::<Result<_>>()?;
            entries.insert(name, Entry { shape, slots, elements });
        }
        let used =
            BTreeSet::from_iter(entries.values().flat_map(|entry| &entry.slots).map(|slot| &*slot.name));
        if let Some(name) = file.names().find(|name| !used.contains(name) && !is_spare(model, name)) {
            let cause = format!(
                "{} has the tensor `{name}`, for which a `{}` model has no place here",
                file.path().display(),
                target.name
            );
            return Err(Error::input(cause, "use the model's safetensors"));
        }
        Ok(Self { file, entries })
    }

    /// The format of a matrix whose blocks are used as they are.
    pub fn format(&self, name: &str) -> Option<Format> {
        self.entries.get(name)?.packing().map(Format::Ggml)
    }

    /// That of the file, or of its first part.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub fn fuses_experts(&self) -> bool {
        has_fused_experts(&self.file)
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries
            .get(name)
            .ok_or_else(|| damaged(self.file.path(), format!("it has nothing for `{name}`")))
    }

    /// Gives `take` the bytes of each slot in turn, some rows at a time, with their number in the slot. It returns
    /// the hash of all of them.
    fn scan(&self, entry: &Entry, mut take: impl FnMut(usize, usize, &[u8]) -> Result<()>) -> Result<u64> {
        let mut hash = Xxh3::new();
        for (index, (slot, element)) in entry.slots.iter().zip(&entry.elements).enumerate() {
            let inputs = slot.grid[2];
            let rows = slot.shape.iter().product::<usize>() / inputs;
            let step = BAND.div_ceil(inputs);
            for first in (0..rows).step_by(step) {
                let mut bytes = vec![0; element.bytes(step.min(rows - first) * inputs)];
                self.file.read(&slot.name, element.bytes(first * inputs), &mut bytes)?;
                if matches!(element, Element::Quantized(kind) if !kind.is_finite(&bytes)) {
                    return Err(not_finite(self, &slot.source));
                }
                hash.update(&bytes);
                take(index, first, &bytes)?;
            }
        }
        Ok(hash.digest())
    }
}

fn has_fused_experts(file: &GgufFile) -> bool {
    file.names().any(|name| name.contains(GATES_AND_UPS))
}

fn element_of(file: &GgufFile, slot: &Slot) -> Result<Element> {
    let name = &slot.name;
    let tensor =
        file.tensor(name).ok_or_else(|| damaged(file.path(), format!("the tensor `{name}` is missing")))?;
    // Writers differ in whether they list an axis of one element.
    let long_axes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|len| *len > 1));
    let has_whole_rows = slot.grid[2].is_multiple_of(tensor.element.block_len());
    if long_axes(&tensor.shape) != long_axes(&slot.shape) || !has_whole_rows {
        let cause =
            format!("`{name}` has the shape {:?}, and its keys describe {:?}", tensor.shape, slot.shape);
        return Err(damaged(file.path(), cause));
    }
    Ok(tensor.element)
}

/// Whether llama.cpp computes a text's next token without this tensor too, or the config has taken it up.
fn is_spare(model: &Architecture, name: &str) -> bool {
    let in_block = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    let Some((Ok(block), part)) = in_block.map(|(block, part)| (block.parse::<usize>(), part)) else {
        return rope::TABLES.contains(&name) || OTHER_TOWERS.iter().any(|tower| name.starts_with(tower));
    };
    // The blocks after the last are a draft head's.
    let Some(layer) = model.layers.get(block) else {
        return model.layers.iter().any(|one| one.attention().is_none());
    };
    let borrows_keys = layer.attention().is_some_and(|attention| attention.lender().is_some());
    borrows_keys && (part.starts_with("attn_k") || part.starts_with("attn_v"))
}

/// For each row of a slot, its matrix and the output that it is there.
fn place_of(slot: &Slot, row: usize) -> [usize; 2] {
    match &slot.rows {
        Some(order) => [row / order.len(), order[row % order.len()] as usize],
        None => [row / slot.grid[1], row % slot.grid[1]],
    }
}

impl Tensors for GgufTensors {
    fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    fn read_hashed(&self, name: &str) -> Result<(Tensor, u64)> {
        let entry = self.entry(name)?;
        let [count, outputs, inputs] = entry.slots[0].grid;
        let slot_shape = (count * outputs / entry.slots.len(), inputs);
        let parts = entry.slots.iter().map(|_| Tensor::zeros(slot_shape, entry.dtype(), &Cpu));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let hash = self.scan(entry, |slot, first, bytes| {
            Ok(parts[slot].slice_set(
                &entry.elements[slot].decode(bytes, inputs, entry.dtype())?,
                0,
                first,
            )?)
        })?;
        let parts = parts.into_iter().map(|part| part.reshape((count, (), inputs)));
        let mut whole = Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 1)?.contiguous()?;
        if let Some(places) = layout::row_places(&entry.slots) {
            whole = whole.index_select(&Tensor::new(places, &Cpu)?, 1)?;
        }
        Ok((entry.slots[0].restore(whole)?.reshape(&entry.shape[..])?, hash))
    }

    /// The file has the rows of a table as they are.
    fn read_rows(&self, name: &str, rows: &[u32]) -> Result<Tensor> {
        let entry = self.entry(name)?;
        let slot = &entry.slots[0];
        let row_bytes = entry.elements[0].bytes(slot.grid[2]);
        let mut bytes = vec![0; rows.len() * row_bytes];
        for (bytes, row) in bytes.chunks_mut(row_bytes).zip(rows) {
            self.file.read(&slot.name, *row as usize * row_bytes, bytes)?;
        }
        entry.elements[0].decode(&bytes, slot.grid[2], entry.dtype())
    }
}

impl Source for GgufTensors {
    fn names(&self) -> Vec<&str> {
        self.entries.keys().map(String::as_str).collect()
    }

    fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|entry| &entry.shape[..])
    }

    fn expect(&self, name: &str, shape: &[usize]) -> Result<DType> {
        let entry = self.entry(name)?;
        if entry.shape != shape {
            return Err(self.damaged(name, &format!("it has the shape {:?}, not {shape:?}", entry.shape)));
        }
        Ok(entry.dtype())
    }

    fn packed(&self, name: &str) -> Result<Option<(Vec<Packed>, u64)>> {
        let entry = self.entry(name)?;
        let Some(kind) = entry.packing() else { return Ok(None) };
        let [count, outputs, inputs] = entry.slots[0].grid;
        let row_bytes = kind.bytes(inputs);
        let block_places: Vec<usize> = match &entry.slots[0].columns {
            Some(order) => {
                order.iter().step_by(kind.block_len()).map(|at| kind.bytes(*at as usize)).collect()
            }
            None => vec![0],
        };
        let mut matrices = vec![vec![0; outputs * row_bytes]; count];
        let hash = self.scan(entry, |index, first, bytes| {
            let slot = &entry.slots[index];
            for (row, bytes) in (first..).zip(bytes.chunks(row_bytes)) {
                let [matrix, mut output] = place_of(slot, row);
                // In memory an expert's gates come before its ups, whichever order transformers has.
                if entry.slots.len() > 1 {
                    output = index * slot.shape[1] + row % slot.shape[1];
                }
                let target = &mut matrices[matrix][output * row_bytes..];
                for (blocks, place) in bytes.chunks(row_bytes / block_places.len()).zip(&block_places) {
                    target[*place..][..blocks.len()].copy_from_slice(blocks);
                }
            }
            Ok(())
        })?;
        let pack = |bytes: Vec<u8>| {
            let parts = vec![Tensor::from_vec(bytes, outputs * row_bytes, &Cpu)?];
            Ok(Packed { shape: [outputs, inputs], format: Format::Ggml(kind), parts, nested_offset: 0.0 })
        };
        Ok(Some((matrices.into_iter().map(pack).collect::<Result<_>>()?, hash)))
    }

    fn hash_table(&self, name: &str) -> Result<u64> {
        let entry = self.entry(name)?;
        self.scan(entry, |slot, _, bytes| {
            self.check_finite(
                name,
                &entry.elements[slot].decode(bytes, entry.slots[slot].grid[2], entry.dtype())?,
            )
        })
    }

    fn damaged(&self, name: &str, cause: &str) -> Error {
        let own = self.entries.get(name).map_or(name, |entry| &entry.slots[0].name);
        damaged(self.file.path(), format!("`{own}`: {cause}"))
    }
}
