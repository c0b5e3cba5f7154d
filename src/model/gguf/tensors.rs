//! A GGUF file's tensors, under the names and in the layouts of transformers.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{DType, Device::Cpu, Tensor};
use peft_kernels::quant::ggml;
use xxhash_rust::xxh3::Xxh3;

use super::keys::Keys;
use super::layout::{self, Layout, Slot};
use super::names::{GATES_AND_UPS, OUTPUT};
use super::places::{self, Place};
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

/// One of transformers' tensors.
struct Entry {
    shape: Vec<usize>,
    slots: Vec<Slot>,
    /// Where the file has each slot.
    places: Vec<Place>,
}

impl Entry {
    fn has_one_type(&self) -> bool {
        self.places.iter().all(|place| place.element == self.places[0].element)
    }

    /// The type in which its blocks can be used as they are.
    fn packing(&self) -> Option<ggml::Type> {
        let slot = &self.slots[0];
        let Element::Quantized(kind) = self.places[0].element else { return None };
        let is_whole_block = |block: &[u32]| {
            (block[0] as usize).is_multiple_of(block.len())
                && block.windows(2).all(|two| two[0] + 1 == two[1])
        };
        let keeps_blocks =
            slot.columns.iter().all(|order| order.chunks(kind.block_len()).all(is_whole_block));
        (keeps_blocks && self.has_one_type() && slot.keeps_values() && !slot.is_table()).then_some(kind)
    }

    /// The type in which it is read. A large tensor that is quantized is expanded to 16 bits, to spare memory.
    fn dtype(&self) -> DType {
        let slot = &self.slots[0];
        let is_held_expanded = slot.columns.is_some() && self.packing().is_none();
        match self.places[0].element {
            Element::Float(dtype) if self.has_one_type() => dtype,
            _ if slot.is_large() || is_held_expanded => DType::F16,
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
            if slots[0].part != OUTPUT || file.tensor(&slots[0].name).is_some() {
                entries.insert(name, Entry { shape, slots, places: Vec::new() });
            }
        }
        let slots = entries.values().flat_map(|entry| &entry.slots);
        let heights = BTreeMap::from_iter(slots.map(|slot| (slot.name.clone(), slot.shape[0])));
        for Entry { slots, places, .. } in entries.values_mut() {
            *places = slots.iter().map(|slot| places::find(&file, slot, &heights)).collect::<Result<_>>()?;
        }
        let drafts = Keys { file: &file, prefix: target.name }.drafts()?;
        let used =
            BTreeSet::from_iter(entries.values().flat_map(|entry| &entry.places).map(|place| &*place.tensor));
        if let Some(name) = file.names().find(|name| !used.contains(name) && !is_spare(model, drafts, name)) {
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

    /// The name of the file or of its first part, without the folder, which is private.
    pub fn file_name(&self) -> String {
        self.file.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn fuses_experts(&self) -> bool {
        has_fused_experts(&self.file)
    }

    /// The name of the tensor that holds `slot`, and how many of its rows lie above and below the slot's.
    pub fn place(&self, slot: &Slot) -> Option<(&str, [usize; 2])> {
        let entry = self.entries.get(&slot.source)?;
        let place = &entry.places[entry.slots.iter().position(|own| own.name == slot.name)?];
        Some((&place.tensor, place.rows_around))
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
        for (index, (slot, place)) in entry.slots.iter().zip(&entry.places).enumerate() {
            let Place { tensor, element, rows_around: [above, _] } = place;
            let inputs = slot.grid[2];
            let rows = slot.shape.iter().product::<usize>() / inputs;
            let step = BAND.div_ceil(inputs);
            for first in (0..rows).step_by(step) {
                let mut bytes = vec![0; element.bytes(step.min(rows - first) * inputs)];
                self.file.read(tensor, element.bytes((above + first) * inputs), &mut bytes)?;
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

/// Whether llama.cpp computes a text's next token without this tensor too, or the config has taken it up.
fn is_spare(model: &Architecture, drafts: usize, name: &str) -> bool {
    let in_block = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    let Some((Ok(block), part)) = in_block.map(|(block, part)| (block.parse::<usize>(), part)) else {
        return rope::TABLES.contains(&name);
    };
    // The blocks after the last are a draft head's.
    let Some(layer) = model.layers.get(block) else {
        return block - model.blocks() < drafts;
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
        let dtype = entry.dtype();
        let parts = entry.slots.iter().map(|_| Tensor::zeros(slot_shape, dtype, &Cpu));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let hash = self.scan(entry, |slot, first, bytes| {
            let rows = entry.places[slot].element.decode(bytes, inputs, dtype)?;
            Ok(parts[slot].slice_set(&rows, 0, first)?)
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
        let row_bytes = entry.places[0].element.bytes(slot.grid[2]);
        let mut bytes = vec![0; rows.len() * row_bytes];
        for (bytes, row) in bytes.chunks_mut(row_bytes).zip(rows) {
            self.file.read(&slot.name, *row as usize * row_bytes, bytes)?;
        }
        entry.places[0].element.decode(&bytes, slot.grid[2], entry.dtype())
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
                &entry.places[slot].element.decode(bytes, entry.slots[slot].grid[2], entry.dtype())?,
            )
        })
    }

    fn damaged(&self, name: &str, cause: &str) -> Error {
        let own = self.entries.get(name).map_or(name, |entry| &entry.places[0].tensor);
        damaged(self.file.path(), format!("`{own}`: {cause}"))
    }
}
