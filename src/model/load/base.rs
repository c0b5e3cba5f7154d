//! A base model before its weights are loaded: all that bad input can be found by.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once, OnceLock};

use candle_core::DType;
use serde::Deserialize;

use super::bitsandbytes::Scheme;
use super::growth::GivenRows;
use super::stored::StoredTensors;
use crate::adapter::InitDeltas;
use crate::config::{self, Quant, Recipe, Task};
use crate::error::{Error, Result};
use crate::files::tensors::{TensorFiles, Tensors};
use crate::files::{damaged, read_json};
use crate::hub::{CONFIG, ModelFiles};
use crate::model::architecture::{Architecture, HEAD};
use crate::model::layoutlmv2::{self, Pages};
use crate::ops::{Format, Packed};
use peft_kernels::quant::four_bit::{FP4, NF4};

pub const WEIGHTS_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// The weights, or the list of their shards.
const ENTRY_FILES: [&str; 4] =
    [WEIGHTS_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json"];

pub struct Base {
    pub files: ModelFiles,
    /// `config.json` as it is.
    pub config: serde_json::Value,
    pub architecture: Architecture,
    pub quant: Quant,
    double_quant: bool,
    /// Whether its files hold the layers quantized; those are used as they are.
    pub is_prequantized: bool,
    tensors: OnceLock<Result<StoredTensors>>,
    unused_warning: Once,
    pages: OnceLock<Result<Arc<Pages>>>,
    /// What an adapter's start takes from the linear layers, before they are quantized.
    pub init_deltas: InitDeltas,
    /// The rows of the tables in its files; added tokens make the architecture's more.
    pub stored_vocabulary: usize,
    pub given_rows: GivenRows,
}

/// A model's tensors, checked against its architecture.
pub struct Weights {
    pub files: StoredTensors,
    /// The names and shapes of those that the model uses.
    pub used: Vec<(String, Vec<usize>)>,
}

impl Base {
    pub fn open(recipe: &Recipe) -> Result<Self> {
        let settings = &recipe.model;
        let files = ModelFiles::locate(&settings.name_or_path, &settings.revision)
            .map_err(|error| error.at(recipe.place_of("model.name_or_path")))?;
        if files.commit().is_none() && settings.revision != config::Model::default().revision {
            let cause = format!("the folder {} has no revisions", settings.name_or_path);
            return Err(Error::input(cause, "remove `model.revision`, or set it to \"main\""));
        }
        let path = files.required(CONFIG)?;
        let config = read_json(&path)?;
        let mut architecture = Architecture::parse(&config, &path)?;
        if let Some(given) = settings.dropout {
            architecture.dropout.rates().for_each(|rate| *rate = given as f32);
        }
        let scheme = Scheme::parse(&config).map_err(|error| error.at(path.display()))?;
        scheme.iter().try_for_each(|scheme| scheme.check(recipe))?;
        if architecture.pages.is_some() {
            if scheme.is_some() {
                let cause =
                    format!("{}: a LayoutLMv2 that is quantized already is not supported", path.display());
                return Err(Error::input(cause, "use the original model"));
            }
            layoutlmv2::check_preprocessor(&files)?;
        }
        let quant = scheme.map_or(settings.quant, |scheme| scheme.quant);
        let double_quant = scheme.and_then(|scheme| scheme.double_quant).unwrap_or(settings.double_quant);
        let (init_deltas, stored_vocabulary) = (InitDeltas::default(), architecture.vocabulary);
        Ok(Self {
            files,
            config,
            architecture,
            quant,
            double_quant,
            init_deltas,
            stored_vocabulary,
            given_rows: GivenRows::default(),
            is_prequantized: scheme.is_some(),
            tensors: OnceLock::new(),
            unused_warning: Once::new(),
            pages: OnceLock::new(),
        })
    }

    /// Writes its quantization into `settings`, which may have left that to its files.
    pub fn settle(&self, settings: &mut config::Model) {
        (settings.quant, settings.double_quant) = (self.quant, self.double_quant);
    }

    /// The quantization in which it could take the least memory.
    pub fn smallest_quant(&self) -> Quant {
        if self.is_prequantized { self.quant } else { Quant::Nf4 }
    }

    /// Loaded once, so that replicas share the backbone and what it has computed.
    pub fn pages(&self) -> Result<Option<Arc<Pages>>> {
        let load = |shape| Pages::load(shape, &self.tensor_files()?.files).map(Arc::new);
        let shared = |shape| self.pages.get_or_init(|| load(shape)).clone();
        self.architecture.pages.as_ref().map(shared).transpose()
    }

    /// What describes its tensors after a merge, which gave them the `shape` of the model as trained.
    pub fn once_merged(self, shape: &Architecture) -> Self {
        Self {
            architecture: shape.clone(),
            quant: Quant::None,
            is_prequantized: false,
            stored_vocabulary: shape.vocabulary,
            ..self
        }
    }

    /// What the blocks' linear layers are brought to after they are read. Nothing is quantized twice, and
    /// a layer that the files' maker left out stays as it is.
    pub fn format(&self) -> Format {
        if self.is_prequantized { Format::Dense } else { self.format_under(self.quant) }
    }

    /// A matrix that its files hold quantized, and its hash.
    pub fn packed(&self, name: &str) -> Result<Option<(Packed, u64)>> {
        if self.is_prequantized { self.tensor_files()?.packed(name) } else { Ok(None) }
    }

    pub fn format_under(&self, quant: Quant) -> Format {
        match quant {
            Quant::Nf4 => Format::FourBit { levels: &NF4, double: self.double_quant },
            Quant::Fp4 => Format::FourBit { levels: &FP4, double: self.double_quant },
            Quant::Int8 => Format::Int8,
            Quant::None => Format::Dense,
        }
    }

    /// Downloads the weights if need be, and reads their headers.
    pub fn weights(&self) -> Result<Weights> {
        let files = self.tensor_files()?;
        let mut used = self.architecture.tensors();
        let head = format!("{HEAD}.weight");
        used.retain(|(name, _)| *name != head || files.contains(&head) || !self.architecture.tied);
        used.iter()
            .try_for_each(|(name, shape)| files.expect(name, &self.stored_shape(name, shape)).map(drop))?;
        let is_used = |name: &&str| self.is_of_no_use(name) || used.iter().any(|(used, _)| used == name);
        if let Some(name) = files.names().find(|name| !is_used(name)) {
            self.unused_warning.call_once(|| {
                tracing::warn!("the model has tensors that its config.json gives no use, such as `{name}`");
            });
        }
        Ok(Weights { files, used })
    }

    /// A tensor as f32, if the model has it in that shape. It downloads the weights if need be.
    pub fn floats(&self, name: &str, shape: &[usize]) -> Result<Option<Vec<f32>>> {
        let files = self.tensor_files()?;
        let is_there = files.shape(&self.stored_name(&files, name)) == Some(&self.stored_shape(name, shape));
        let read = || Ok(self.read(&files, name)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?);
        is_there.then(read).transpose()
    }

    /// Tensors that files are known to have to spare: tables that are computed here, and other tasks' heads.
    fn is_of_no_use(&self, name: &str) -> bool {
        let is_computed =
            ["inv_freq", "position_ids", ".attn.bias", ".attn.masked_bias", "num_batches_tracked"]
                .iter()
                .any(|end| name.ends_with(end));
        let is_a_head = !name.starts_with(self.architecture.names.root) || name.contains(".pooler.");
        is_computed || (is_a_head && self.architecture.labels.is_some())
    }

    /// Downloaded and opened once.
    pub fn tensor_files(&self) -> Result<StoredTensors> {
        let open = || {
            let files =
                TensorFiles::open(&self.shards()?)?.renamed(|name| self.architecture.names.modernize(name));
            match self.is_prequantized {
                true => StoredTensors::quantized(files, &self.architecture),
                false => Ok(StoredTensors::plain(files)),
            }
        };
        self.tensors.get_or_init(open).clone()
    }

    /// The names of its labels, if it is a classifier already.
    pub fn classes(&self) -> Option<Vec<String>> {
        self.config["architectures"][0]
            .as_str()
            .filter(|name| name.ends_with("ForSequenceClassification"))?;
        // transformers leaves out two labels that have no names.
        let names = &self.config["id2label"];
        let name = |index: usize| {
            names[index.to_string()]
                .as_str()
                .filter(|name| *name != format!("LABEL_{index}"))
                .map_or(index.to_string(), str::to_owned)
        };
        Some((0..names.as_object().map_or(2, |names| names.len())).map(name).collect())
    }

    /// Refuses an encoder for any task but classifying.
    pub fn check_task(&self, recipe: &Recipe) -> Result<()> {
        if self.architecture.is_encoder() && recipe.train.task != Task::Classify {
            let cause = format!(
                "must be \"classify\": a `{}` model is an encoder, and writes no text",
                self.architecture.family
            );
            return Err(recipe.error("train.task", cause, "set it so, or use a decoder"));
        }
        Ok(())
    }

    fn shards(&self) -> Result<Vec<PathBuf>> {
        let (name, path) = self.files.first_of(&ENTRY_FILES)?;
        shard_names(name, &path)?.iter().map(|name| self.files.required(name)).collect()
    }

    /// Whether loading it would download nothing.
    pub fn has_local_weights(&self) -> bool {
        let names = ENTRY_FILES.iter().find_map(|name| shard_names(name, &self.files.local(name)?).ok());
        names.is_some_and(|names| names.iter().all(|name| self.files.local(name).is_some()))
    }
}

/// `name` is one of [`ENTRY_FILES`], and lies at `path`.
fn shard_names(name: &str, path: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if !name.ends_with(".index.json") {
        return Ok([name.to_owned()].into());
    }
    let names: BTreeSet<String> = read_json::<Index>(path)?.weight_map.into_values().collect();
    if names.is_empty() { Err(damaged(path, "it lists no tensors")) } else { Ok(names) }
}
