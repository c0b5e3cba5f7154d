//! PEFT's `adapter_model.safetensors`.
//!
//! PiSSA's and LoftQ's initial weights are stored with the adapter, as `[B, −B₀]·[A; A₀]`. On the untouched
//! base, that subtracts them again, and loading needs no decomposition.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use candle_core::{DType, Device::Cpu, Tensor};

use super::delta::{InitDelta, InitDeltas};
use super::module::{BaseTensors, Kind, Module};
use super::part::Part;
use super::settings::{CONFIG_FILE, Settings};
use super::targets;
use super::weights::{Adapter, stacks_of};
use crate::error::{Error, Result};
use crate::files::tensors::{self, TensorFiles, Tensors};
use crate::ops::Parameter;

pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// What PEFT wrote before it had safetensors.
const PICKLED_FILE: &str = "adapter_model.bin";
/// Parts of a tensor's path in a living model, which PEFT leaves out of its files, but trainers may not.
const WRAPPERS: [&str; 5] =
    ["default", "modules_to_save", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];

/// No vocabulary comes near this.
const MAX_SIDE: usize = 1 << 22;

/// A copy of a table may have been stored in bf16, whose 8 bits give this share of the largest value.
const TABLE_TOLERANCE: f32 = 1.0 / 256.0;

/// PEFT's name for its copy of an embedding or a head that has an adapter.
fn table_name(path: &str) -> String {
    Part::Weight.name(&format!("{path}.base_layer"))
}

fn may_have_copy(module: &Module) -> bool {
    module.is_table() || module.kind == Kind::Classifier
}

fn weights_in(folder: &Path) -> PathBuf {
    let present = [WEIGHTS_FILE, PICKLED_FILE].into_iter().find(|name| folder.join(name).is_file());
    folder.join(present.unwrap_or(WEIGHTS_FILE))
}

/// Opens the weights in `folder`, with the names that PEFT gives the tensors today.
pub(super) fn open(folder: &Path) -> Result<TensorFiles> {
    let file = TensorFiles::open(&[weights_in(folder)])?.renamed(|name| {
        let parts: Vec<_> = name.split('.').filter(|part| !WRAPPERS.contains(part)).collect();
        parts.join(".").replace(".original_module.", ".base_layer.").replace("_vector.weight", "_vector")
    });
    // The model's vocabulary and labels are made to fit these shapes.
    for name in file.names() {
        let shape = file.shape(name).unwrap_or_default();
        if shape.iter().any(|size| !(1..=MAX_SIDE).contains(size)) {
            return Err(
                file.damaged(name, format!("its shape is {shape:?}, but a side has 1 to {MAX_SIDE} values"))
            );
        }
    }
    Ok(file)
}

/// How many of their last dotted parts two names share.
fn shared_ending(name: &str, other: &str) -> usize {
    name.rsplit('.').zip(other.rsplit('.')).take_while(|(own, other)| own == other).count()
}

/// The error for a tensor that the file at `path` lacks. It shows the file's name that is most like it.
fn missing_tensor(file: &TensorFiles, path: &Path, name: &str) -> Error {
    let missing = format!("{}: the tensor `{name}` is missing", path.display());
    let Some(found) = file.names().min_by_key(|found| Reverse(shared_ending(name, found))) else {
        return Error::input(
            format!("{missing}, and the file has no tensors at all"),
            "save the adapter again",
        );
    };
    let hint = "check that its config and the base model are those of its training; if only the prefix differs, \
                rename its tensors";
    Error::input(format!("{missing}; the file has names such as `{found}`"), hint)
}

/// The trained half of a matrix that is stored with its initial value, or else the initial half.
fn read_half(file: &TensorFiles, path: &str, part: Part, shape: [usize; 2], trained: bool) -> Result<Tensor> {
    let name = part.name(path);
    let axis = part.rank_axis().unwrap_or(0);
    file.expect(&name, &part.shape_with_init(shape))?;
    let first = if trained { 0 } else { shape[axis] };
    Ok(file.read(&name)?.to_dtype(DType::F32)?.narrow(axis, first, shape[axis])?.contiguous()?)
}

impl Adapter {
    /// Unlike PEFT, this fails on a tensor that is missing or left over.
    pub fn load(folder: &Path, modules: &[Module]) -> Result<Self> {
        let mut settings = Settings::read(folder)?;
        settings.targets = targets::without_absent(settings.targets, modules);
        let adapted =
            settings.adapted(modules).map_err(|error| error.at(folder.join(CONFIG_FILE).display()))?;
        let stacks = stacks_of(&adapted);
        let weights = weights_in(folder);
        let has_init = settings.init.decomposes();
        let file = open(folder)?;
        let mut adapter = Self::build(settings, modules, &|path, part, shape| {
            let stack = stacks.get(path);
            let name = part.name(stack.map_or(path, |stack| &stack.path));
            if !file.contains(&name) {
                return Err(missing_tensor(&file, &weights, &name));
            }
            let matrix = match stack {
                Some(stack) if part == Part::B => {
                    file.expect(&name, &stack.stored_shape(shape))?;
                    stack.restore_b(&file.read(&name)?.to_dtype(DType::F32)?)?
                }
                _ if has_init && part.rank_axis().is_some() => read_half(&file, path, part, shape, true)?,
                _ => return file.read_floats(&name, part.stored_shape(&shape)),
            };
            Ok(matrix.flatten_all()?.to_vec1()?)
        })?;
        if has_init {
            adapter.init_deltas = adapter.read_init_deltas(&file)?;
        }
        let tables = modules.iter().filter(|module| may_have_copy(module));
        let copies = tables.map(|module| adapter.copy_name(module));
        let used: BTreeSet<String> =
            adapter.parameters().into_iter().map(|(name, _)| name).chain(copies).collect();
        // PEFT also adapts the pooler of a model without a head, which no embedding passes through.
        let is_idle = |name: &str| targets::lacks_head(modules) && name.contains(".pooler.");
        if let Some(unused) = file.names().find(|name| !used.contains(*name) && !is_idle(name)) {
            let cause = format!("{}: the tensor `{unused}` belongs to no targeted module", weights.display());
            return Err(Error::input(cause, "check that the adapter was made for this base model and task"));
        }
        Ok(adapter)
    }

    fn read_init_deltas(&self, file: &TensorFiles) -> Result<InitDeltas> {
        let mut deltas = BTreeMap::new();
        for (path, lora) in &self.layers {
            let [a, b] = Part::sides(self.embedding.as_ref() == Some(path));
            let a = read_half(file, path, a, lora.a.value.shape(), false)?;
            let b = read_half(file, path, b, lora.b.value.shape(), false)?.neg()?;
            deltas.insert(path.clone(), InitDelta { a, b, scale: lora.scale });
        }
        Ok(InitDeltas::new(deltas))
    }

    /// The name under which PEFT may keep a copy of a frozen embedding or head.
    fn copy_name(&self, module: &Module) -> String {
        if self.trains(&module.path) { table_name(&module.path) } else { Part::Weight.name(&module.path) }
    }

    /// The copy in `folder` of a frozen embedding or head, if there is one.
    pub fn table_copy(&self, folder: &Path, table: &Module) -> Result<Option<Tensor>> {
        let file = open(folder)?;
        let name = self.copy_name(table);
        if !file.contains(&name) {
            return Ok(None);
        }
        file.expect(&name, &table.shape)?;
        file.read(&name).map(Some)
    }

    /// The rows that the embedding and the head had in training, if the adapter in `folder` shows that.
    pub fn vocabulary(folder: &Path, modules: &[Module]) -> Result<Option<usize>> {
        let file = open(folder)?;
        let rows = |Module { path, .. }: &Module| {
            let axes = [
                (Part::Weight.name(path), 0),
                (table_name(path), 0),
                (Part::EmbeddingA.name(path), 1),
                (Part::B.name(path), 0),
            ];
            axes.into_iter().find_map(|(name, axis)| file.shape(&name)?.get(axis).copied())
        };
        let mut tables = modules.iter().filter(|module| module.is_table());
        Ok(tables.find_map(rows).filter(|rows| *rows > 0))
    }

    /// PEFT would use the copies of frozen tables that it finds in `folder`, so they must be the base's.
    pub fn check_tables(&self, folder: &Path, modules: &[Module], base: BaseTensors) -> Result<()> {
        for module in modules.iter().filter(|module| may_have_copy(module)) {
            let Some(copy) = self.table_copy(folder, module)? else { continue };
            let copy: Vec<f32> = copy.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
            let own = module.weight_in(base)?;
            let limit = TABLE_TOLERANCE * own.iter().fold(0.0, |peak: f32, one| peak.max(one.abs()));
            if !copy.iter().zip(own).all(|(copy, own)| (copy - own).abs() <= limit) {
                let file = weights_in(folder);
                let path = &module.path;
                let cause =
                    format!("{}: its copy of `{path}` differs from the base model's table", file.display());
                return Err(Error::input(cause, "give the model that the adapter was trained on"));
            }
        }
        Ok(())
    }

    /// How many labels the classifier in `folder` has, whose last layer is at `path`; `None` for other adapters.
    pub fn label_count(folder: &Path, path: &str) -> Result<Option<usize>> {
        let file = open(folder)?;
        // Under another prefix it is still a classifier, and loading it shows the names.
        let name = file.names().find(|name| targets::ends_with(name, &format!("{path}.weight")));
        Ok(name.and_then(|name| file.shape(name)?.first().copied()))
    }

    fn stored_shape(&self, path: &str, part: Part, parameter: &Parameter) -> Vec<usize> {
        let shape = parameter.value.shape();
        if let Some(stack) = self.stacks.get(path).filter(|_| part == Part::B) {
            return stack.stored_shape(shape).to_vec();
        }
        let shape = if self.settings.init.decomposes() { part.shape_with_init(shape) } else { shape };
        part.stored_shape(&shape).to_vec()
    }

    fn stored(&self, (path, part, parameter): (&str, Part, &Parameter)) -> Result<Tensor> {
        let own = Tensor::from_vec(parameter.value.to_vec()?, &parameter.value.shape(), &Cpu)?;
        if let Some(stack) = self.stacks.get(path).filter(|_| part == Part::B) {
            return stack.store_b(&own);
        }
        Ok(match (part.rank_axis(), self.init_deltas.of(path)) {
            (Some(0), Some(delta)) => Tensor::cat(&[&own, &delta.a], 0)?,
            (Some(_), Some(delta)) => Tensor::cat(&[&own, &delta.b.neg()?], 1)?.contiguous()?,
            _ => own,
        })
    }

    /// `base` and `revision` say which model it belongs to. `grown` are the tables that have other rows than
    /// in that model, which PEFT needs copies of.
    pub fn save(
        &self,
        folder: &Path,
        (base, revision): (&str, Option<&str>),
        task_type: &str,
        (grown, tensors): (&[Module], BaseTensors),
    ) -> Result<()> {
        let parts: Vec<_> = self.parts().collect();
        let frozen = grown.iter().filter(|module| self.saved(&module.path).is_none());
        let copies: Vec<_> = frozen.map(|module| (self.copy_name(module), module)).collect();
        let own = parts
            .iter()
            .map(|(path, part, one)| (self.name_of(path, *part), self.stored_shape(path, *part, one)));
        let copied = copies.iter().map(|(name, module)| (name.clone(), module.shape.to_vec()));
        let shapes: Vec<_> = own.chain(copied).collect();
        tensors::write(&folder.join(WEIGHTS_FILE), DType::F32, &shapes, |index| match parts.get(index) {
            Some(part) => self.stored(*part),
            None => Ok(Tensor::new(copies[index - parts.len()].1.weight_in(tensors)?, &Cpu)?),
        })?;
        self.settings.write(folder, base, revision, task_type)
    }
}
