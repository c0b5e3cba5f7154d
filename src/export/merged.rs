//! A model with its adapter folded in, whose tensors are made one at a time.

use std::collections::HashMap;

use candle_core::{DType, Device::Cpu, Tensor};

use crate::adapter::{Adapter, Kind, Module, as_quantized};
use crate::config::Quant;
use crate::error::{Error, Result};
use crate::model::{Base, Model, StoredExperts, StoredTensors};
use crate::ops::{Dense, Format};
use crate::run::bundle::Bundle;

/// Which weights the adapter is added to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum MergeBase {
    /// The published weights, as PEFT's `merge_and_unload` does
    Original,
    /// The quantized weights that training saw, expanded again
    Dequantized,
}

pub type Shapes = [(String, Vec<usize>)];

pub struct Merged<'a> {
    base: &'a Base,
    adapter: &'a Adapter,
    files: StoredTensors,
    modules: Vec<Module>,
    onto: MergeBase,
    /// Its tensors, with the names and the layouts of transformers.
    pub shapes: Vec<(String, Vec<usize>)>,
    /// The base's other towers, which stay as they are.
    pub carried: Vec<(String, Vec<usize>)>,
    /// Each tensor that is a part of one expert's matrix.
    expert_parts: HashMap<String, ExpertPart>,
    /// Whether the embedding and the head no longer hold the same table.
    pub unties: bool,
}

#[derive(Clone, Copy)]
struct ExpertPart {
    /// Its number among the modules.
    module: usize,
    expert: usize,
    part: usize,
}

impl<'a> Merged<'a> {
    pub fn new(bundle: &'a Bundle, onto: MergeBase) -> Result<Self> {
        let (base, adapter) = (&bundle.base, bundle.require_adapter()?);
        if onto == MergeBase::Original && base.is_prequantized && base.gguf().is_none() {
            return Err(Error::input(
                format!(
                    "--base original needs the original weights, but {} is quantized already",
                    base.files.name()
                ),
                "name the model that it was made from with --set model.name_or_path=... \
                 --set model.allow_other_base=true, or use --base dequantized",
            ));
        }
        Model::check_base(base)?;
        let (weights, modules) = (base.weights()?, base.architecture.modules());
        let unties = bundle.task.writes_text()
            && modules.iter().filter(|module| module.is_table()).any(|table| adapter.trains(&table.path));
        let mut shapes = with_new_tensors(&weights.used, &modules, unties);
        if base.architecture.pages.is_some() {
            // LayoutLMv2's classifier never reads its pooler, but transformers reports a model that lacks it.
            let names = ["weight", "bias"].map(|part| format!("layoutlmv2.pooler.dense.{part}"));
            shapes.extend(
                names.iter().filter_map(|name| Some((name.clone(), weights.files.shape(name)?.into()))),
            );
        }
        let mut expert_parts = HashMap::new();
        for (index, module) in modules.iter().enumerate() {
            let Some(experts) = module.experts() else { continue };
            let parts = StoredExperts::new(module, &weights.files)?.parts().unwrap_or_default();
            for (number, (name, _)) in parts.into_iter().enumerate() {
                let per_expert = experts.parts.len();
                expert_parts.insert(
                    name,
                    ExpertPart { module: index, expert: number / per_expert, part: number % per_expert },
                );
            }
        }
        Ok(Self {
            base,
            adapter,
            files: weights.files,
            modules,
            onto,
            shapes,
            carried: weights.carried,
            expert_parts,
            unties,
        })
    }

    /// [`Self::shapes`], but with each layer of experts as one tensor.
    pub fn stacked_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let stack_of = |(name, shape): &(String, Vec<usize>)| match self.expert_parts.get(name) {
            Some(ExpertPart { module, expert: 0, part: 0 }) => {
                self.modules[*module].tensors().into_iter().next()
            }
            Some(_) => None,
            None => Some((name.clone(), shape.clone())),
        };
        self.shapes.iter().filter_map(stack_of).collect()
    }

    /// The name that a tensor has in the base's files.
    pub fn stored_name<'s>(&'s self, name: &'s str) -> &'s str {
        self.files.original_name(name)
    }

    /// That of the base's own tensors.
    pub fn stored_dtype(&self) -> Result<DType> {
        let first = &self.shapes[0].0;
        self.files.expect(first, self.files.shape(first).unwrap_or_default())
    }

    /// One of [`Self::carried`], or one of [`Self::shapes`] or [`Self::stacked_shapes`], which must be finite in `dtype`.
    pub fn tensor(&self, name: &str, dtype: DType) -> Result<Tensor> {
        if self.carried.iter().any(|(known, _)| known == name) {
            return Ok(self.files.read_spare(name)?.to_dtype(dtype)?);
        }
        let mut tensor = self.values(name, dtype)?.to_dtype(dtype)?;
        if let Some((_, shape)) = self.shapes.iter().find(|(known, _)| known == name) {
            tensor = tensor.reshape(&shape[..])?;
        }
        if !is_finite(&tensor)? {
            let cause = format!("the merged `{name}` is not finite in {}", dtype.as_str());
            return Err(Error::input(
                cause,
                "use --dtype bf16 or f32; if that fails too, the weights are damaged",
            ));
        }
        Ok(tensor)
    }

    /// One expert's matrix, as [outputs, inputs] with each part whole.
    fn expert(&self, module: &Module, stored: &mut StoredExperts, expert: usize) -> Result<Tensor> {
        let mut weight = stored.matrix(expert, |name| self.files.read(name))?;
        let format = self.base.format_of(module, self.base.quant);
        if self.onto == MergeBase::Dequantized && matches!(format, Format::Int8 | Format::FourBit { .. }) {
            weight = as_quantized(&weight, format)?;
        }
        match self.adapter.layer(&module.path) {
            Some(lora) => lora.added_to_expert(&weight, expert, module.count()),
            None => Ok(weight),
        }
    }

    /// It may be flat, and in another type than `dtype`.
    fn values(&self, name: &str, dtype: DType) -> Result<Tensor> {
        if let Some(&ExpertPart { module, expert, part }) = self.expert_parts.get(name) {
            let module = &self.modules[module];
            let mut stored = StoredExperts::new(module, &self.files)?;
            let rows = module.shape[0] / stored.experts.parts.len();
            return Ok(self
                .expert(module, &mut stored, expert)?
                .narrow(0, part * rows, rows)?
                .force_contiguous()?);
        }
        if let Some(module) =
            self.modules.iter().find(|module| module.experts().is_some() && module.path == name)
        {
            let mut stored = StoredExperts::new(module, &self.files)?;
            let mut experts = Vec::new();
            for expert in 0..module.count() {
                let matrix = self.expert(module, &mut stored, expert)?.to_dtype(dtype)?;
                experts.push(stored.as_stacked(&matrix)?);
            }
            return Ok(Tensor::stack(&experts, 0)?);
        }
        let (path, part) = name.rsplit_once('.').unwrap_or_default();
        if let Some(Dense { weight, bias }) = self.adapter.saved(path) {
            let trained = bias.as_ref().filter(|_| part == "bias").unwrap_or(weight);
            return Ok(Tensor::new(trained.value.to_vec()?, &Cpu)?);
        }
        let stored = self.base.read(&self.files, name)?;
        // A frozen table is often the largest tensor, and is passed on without a copy.
        let may_change = |module: &&Module| module.kind == Kind::Quantized || self.adapter.trains(path);
        match self.modules.iter().find(|module| module.path == path && part == "weight").filter(may_change) {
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
        let mut weight = self.adapter.init_deltas(quant).apply(&module.path, stored)?;
        if quant != Quant::None {
            weight = as_quantized(&weight, self.base.format())?;
        }
        self.adapter.layer(&module.path).map_or(Ok(weight.clone()), |lora| lora.merged_into(&weight))
    }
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

fn is_finite(tensor: &Tensor) -> Result<bool> {
    // In parts, which spares a second copy.
    let parts = tensor.flatten_all()?.chunk(tensor.elem_count().div_ceil(1 << 20), 0)?;
    parts.iter().try_fold(true, |all, part| {
        Ok(all && part.to_dtype(DType::F32)?.to_vec1::<f32>()?.iter().all(|value| value.is_finite()))
    })
}
