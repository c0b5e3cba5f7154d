//! A base model before its weights are loaded. It knows enough to find bad input.

use std::collections::BTreeSet;
use std::sync::{Arc, Once, OnceLock};

use candle_core::{DType, Tensor};

use super::encoding::Encoding;
use super::expected::Expectation;
use super::locate;
use super::shards::Shards;
use super::stored::StoredTensors;
use crate::adapter::{InitDeltas, Kind, Module};
use crate::config::{self, Quant, Recipe, Targets};
use crate::error::{Error, Result};
use crate::files::read_json;
use crate::files::tensors::TensorFiles;
use crate::hub::{CONFIG, ModelFiles};
use crate::model::architecture::Architecture;
use crate::model::family::Wrapper;
use crate::model::gguf::GgufTensors;
use crate::model::layoutlmv2::{self, PageEncoder};
use crate::model::parts::PerLayerInputs;
use crate::ops::{Format, Packed};
use peft_kernels::quant::four_bit::{FP4, NF4};
use peft_kernels::quant::ggml;

pub struct Base {
    pub files: ModelFiles,
    /// `config.json` as it is.
    pub config: serde_json::Value,
    pub architecture: Architecture,
    pub quant: Quant,
    double_quant: bool,
    /// Whether its files hold the layers quantized; those are used as they are.
    pub is_prequantized: bool,
    pub(super) encoding: Encoding,
    gguf: Option<Arc<GgufTensors>>,
    tensors: OnceLock<Result<StoredTensors>>,
    pub(super) unused_warning: Once,
    pages: OnceLock<Result<Arc<PageEncoder>>>,
    /// What an adapter's initialization takes from the linear layers, before they are quantized.
    pub init_deltas: InitDeltas,
    /// The rows of the tables in its files; added tokens make the architecture's more.
    pub stored_vocabulary: usize,
    pub(super) given_rows: GivenRows,
    pub(super) expectation: Option<Expectation>,
    pub(super) teacher: Option<Box<Teacher>>,
}

pub(super) struct Teacher {
    pub base: Base,
    /// Unless the recipe or its files say how it is quantized, it is as the student is.
    pub follows_student: bool,
}

/// The rows of added tokens, where an adapter's file has copies of them.
#[derive(Default)]
pub(super) struct GivenRows {
    pub embedding: Option<Tensor>,
    pub head: Option<Tensor>,
}

impl Base {
    /// Opens the recipe's base with the head of its task.
    pub fn open(recipe: &Recipe) -> Result<Self> {
        let mut base = Self::open_as_stored(recipe)?;
        base.set_head(recipe, recipe.train.task, recipe.lora.init_from.as_deref())?;
        Ok(base)
    }

    /// It counts as a language model until [`Self::set_head`] is called.
    pub fn open_as_stored(recipe: &Recipe) -> Result<Self> {
        let settings = &recipe.model;
        let (files, gguf) = locate::files_of(recipe)?;
        let config_path = files.required(CONFIG)?;
        let config = read_json(&config_path)?;
        let path = gguf.as_ref().map_or(config_path, |gguf| gguf.path().to_owned());
        let mut architecture = Architecture::parse(&config, &path)?;
        let gguf = match gguf {
            Some(file) => Some(Arc::new(GgufTensors::new(file, &architecture)?)),
            None => None,
        };
        if let Some(given) = settings.dropout {
            for rate in architecture.dropout.rates() {
                *rate = given as f32;
            }
        }
        let encoding = match gguf {
            Some(_) => Encoding::Gguf,
            None => Encoding::parse(&config).map_err(|error| error.at(path.display()))?,
        };
        let scheme = if let Encoding::Bitsandbytes(scheme) = encoding { Some(scheme) } else { None };
        if let Some(scheme) = scheme {
            scheme.check(recipe)?;
        }
        if architecture.pages.is_some() {
            if !matches!(encoding, Encoding::Floats) {
                let cause =
                    format!("{}: a LayoutLMv2 that is quantized already is not supported", path.display());
                return Err(Error::input(cause, "use the original model"));
            }
            layoutlmv2::check_preprocessor(&files)?;
        }
        let asked = if gguf.is_some() { Quant::None } else { settings.quant };
        let quant = scheme.map_or(asked, |scheme| scheme.quant);
        let double_quant = scheme.and_then(|scheme| scheme.double_quant).unwrap_or(settings.double_quant);
        Ok(Self {
            files,
            config,
            stored_vocabulary: architecture.vocabulary,
            architecture,
            quant,
            double_quant,
            init_deltas: InitDeltas::default(),
            given_rows: GivenRows::default(),
            expectation: None,
            teacher: None,
            is_prequantized: scheme.is_some() || gguf.is_some(),
            encoding,
            gguf,
            tensors: OnceLock::new(),
            unused_warning: Once::new(),
            pages: OnceLock::new(),
        })
    }

    /// Writes its quantization into `settings`, which may have left that to its files.
    pub fn settle(&self, settings: &mut config::Model) {
        settings.quant = self.quant;
        settings.double_quant = self.double_quant;
    }

    /// What `all-linear` comes to. An adapter for a GGUF file must work in llama.cpp, which applies none to the
    /// projection of the per-layer embeddings.
    pub fn all_linear(&self) -> Targets {
        if self.gguf.is_none() || self.architecture.per_layer_inputs.is_none() {
            return Targets::all_linear();
        }
        let modules = self.architecture.modules();
        let linear = modules.iter().filter(|module| module.kind == Kind::Quantized);
        let mut names = BTreeSet::from_iter(linear.filter_map(|module| module.path.rsplit('.').next()));
        names.remove(PerLayerInputs::PROJECTION);
        Targets::Names(names.into_iter().map(str::to_owned).collect())
    }

    /// The quantization in which it could take the least memory.
    pub fn smallest_quant(&self) -> Quant {
        if self.is_prequantized { self.quant } else { Quant::Nf4 }
    }

    /// It is loaded once, so that replicas share the backbone and what it has computed.
    pub fn page_encoder(&self) -> Result<Option<Arc<PageEncoder>>> {
        let Some(shape) = &self.architecture.pages else { return Ok(None) };
        let load = || PageEncoder::load(shape, &self.open_shards()?.files).map(Arc::new);
        self.pages.get_or_init(load).clone().map(Some)
    }

    /// Describes the tensors after a merge, which gave them the `shape` of the model as trained.
    pub fn once_merged(mut self, shape: &Architecture) -> Self {
        self.assume_floats();
        Self { architecture: shape.clone(), quant: Quant::None, stored_vocabulary: shape.vocabulary, ..self }
    }

    /// From now on its weights come as floats from other tensors than those of its files.
    pub fn assume_floats(&mut self) {
        self.is_prequantized = false;
        self.encoding = Encoding::Floats;
    }

    /// The type of its files' weights, as far as its config tells.
    pub(in crate::model) fn stored_type(&self) -> DType {
        let configs = [&self.config, &self.config[Wrapper::CONFIG_KEY]];
        let mut names = configs
            .into_iter()
            .flat_map(|config| ["dtype", "torch_dtype"].map(|key| config[key].as_str()))
            .flatten();
        // The published gpt-oss names no type.
        let is_16_bit =
            names.next().map_or(matches!(self.encoding, Encoding::Mxfp4), |name| name.ends_with("16"));
        if is_16_bit { DType::BF16 } else { DType::F32 }
    }

    /// The format in which a module's weights are held under `quant`.
    pub fn format_of(&self, module: &Module, quant: Quant) -> Format {
        match self.encoding {
            Encoding::Mxfp4 if module.experts().is_some() => Format::Ggml(ggml::Type::MXFP4),
            Encoding::Gguf if module.is_quantized() => self
                .gguf
                .as_ref()
                .and_then(|gguf| gguf.format(&module.weight_name()))
                .unwrap_or(Format::Dense),
            _ if module.is_quantized() => self.format_under(quant),
            _ => Format::Dense,
        }
    }

    /// What the blocks' linear layers are brought to after they are read. Nothing is quantized twice, and
    /// a layer that the files' maker left out stays as it is.
    pub fn format(&self) -> Format {
        if self.is_prequantized { Format::Dense } else { self.format_under(self.quant) }
    }

    /// A matrix that its files hold quantized, or that of each expert, and their hash.
    pub(super) fn packed(&self, name: &str) -> Result<Option<(Vec<Packed>, u64)>> {
        match self.encoding {
            Encoding::Floats | Encoding::Fp8 { .. } => Ok(None),
            _ => self.tensor_files()?.packed(name),
        }
    }

    /// The tensors of its GGUF file, if it is one.
    pub fn gguf(&self) -> Option<&GgufTensors> {
        self.gguf.as_deref()
    }

    /// How it is held, as in "the base model in NF4".
    pub fn as_held(&self) -> &'static str {
        if self.gguf.is_some() { "as its GGUF file has it" } else { self.quant.as_held() }
    }

    pub fn format_under(&self, quant: Quant) -> Format {
        match quant {
            Quant::Nf4 => Format::FourBit { levels: &NF4, double: self.double_quant },
            Quant::Fp4 => Format::FourBit { levels: &FP4, double: self.double_quant },
            Quant::Int8 => Format::Int8,
            Quant::None => Format::Dense,
        }
    }

    /// Takes the files that an equal base has opened, so that it describes the weights that were loaded from them.
    pub fn share_files(&mut self, opened: StoredTensors) {
        self.tensors = OnceLock::from(Ok(opened));
    }

    /// The files are downloaded and opened once.
    pub(super) fn tensor_files(&self) -> Result<StoredTensors> {
        let open = || {
            Ok(StoredTensors::new(match &self.gguf {
                Some(gguf) => gguf.clone(),
                None => Arc::new(self.open_shards()?),
            }))
        };
        self.tensors.get_or_init(open).clone()
    }

    fn open_shards(&self) -> Result<Shards> {
        let files = TensorFiles::open(&locate::shards(&self.files)?)?;
        Shards::new(files, &self.architecture, self.encoding, self.stored_type())
    }

    /// Whether loading it would download nothing.
    pub fn has_local_weights(&self) -> bool {
        self.gguf.is_some() || locate::has_local_shards(&self.files)
    }
}
