//! The models that a server offers, which share one base.

use std::path::Path;

use crate::adapter::Adapter;
use crate::config::Recipe;
use crate::data::{Prompting, RowReader, Tokenizer};
use crate::error::{Error, Result};
use crate::generate::Generator;
use crate::model::{Architecture, Model};
use crate::run::bundle::Bundle;

/// Devices are chosen for a text of so many tokens. The cache then takes what memory they have left.
const PLANNED_TOKENS: usize = 2048;

/// All that prompts one model.
pub struct Served {
    pub name: String,
    pub architecture: Architecture,
    /// The most tokens of a prompt and its answer.
    pub most_tokens: usize,
    pub tokenizer: Tokenizer,
    pub prompting: Prompting,
    pub reader: RowReader,
}

pub struct Loaded {
    pub model: Model,
    /// One for each of the served models. A whole model has none.
    pub adapters: Vec<Option<Adapter>>,
    pub served: Vec<Served>,
}

impl Loaded {
    /// Each bundle comes with the folder that it was opened from. There is at least one.
    pub fn new(bundles: Vec<(&Path, Bundle)>) -> Result<Self> {
        let names = bundles.iter().map(|(folder, _)| name_of(folder)).collect::<Result<Vec<_>>>()?;
        let (first_folder, first) = &bundles[0];
        for (index, (folder, bundle)) in bundles.iter().enumerate() {
            if !bundle.task.writes_text() {
                let cause =
                    format!("{} is a model for {}, and writes no text", folder.display(), bundle.task);
                return Err(Error::input(cause, "use `peft predict`"));
            }
            if names[..index].contains(&names[index]) {
                let cause = format!("two models would be named `{}`", names[index]);
                return Err(Error::input(
                    cause,
                    "a model has its folder's name, so rename one, or give a link to it",
                ));
            }
            if index > 0 {
                let both = format!("{} and {} cannot share a base", first_folder.display(), folder.display());
                check_same_base(first, bundle).map_err(|error| error.at(both))?;
            }
        }
        let tokens = PLANNED_TOKENS.min(first.base.architecture.context_length());
        let (model, adapter) =
            Model::for_inference(&first.recipe, &first.base, first.adapter.as_ref(), tokens)?;
        let most_tokens = Generator::new(&model, None)?.most_tokens();
        let mut adapters = vec![adapter];
        let mut served = Vec::new();
        for ((_, bundle), name) in bundles.into_iter().zip(names) {
            if !served.is_empty() {
                Model::check_base(&bundle.base)?;
                adapters.push(bundle.adapter.map(|adapter| model.take(adapter)).transpose()?);
            }
            let Bundle { base, tokenizer, prompting, .. } = bundle;
            let reader = RowReader::new(&Recipe::default(), false)?;
            served.push(Served {
                name,
                architecture: base.architecture,
                most_tokens,
                tokenizer,
                prompting,
                reader,
            });
        }
        Ok(Self { model, adapters, served })
    }
}

fn name_of(folder: &Path) -> Result<String> {
    if let Some(name) = folder.file_name() {
        return Ok(name.to_string_lossy().into_owned());
    }
    let whole = folder.canonicalize().map_err(|cause| Error::unreadable(folder, cause))?;
    Ok(whole.file_name().unwrap_or_default().to_string_lossy().into_owned())
}

fn check_same_base(first: &Bundle, other: &Bundle) -> Result<()> {
    let apart = "serve each by itself";
    let source_of = |bundle: &Bundle| {
        let files = &bundle.base.files;
        [Some(&files.name()[..]), files.commit(), files.gguf_file()]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" ")
    };
    if source_of(first) != source_of(other) {
        let cause = format!("one has {}, and the other {}", source_of(first), source_of(other));
        return Err(Error::input(
            cause,
            format!("{apart}; if those are one model, give it with --set model.name_or_path=..."),
        ));
    }
    if first.base.quant != other.base.quant {
        let cause = format!("one has it {}, and the other {}", first.base.as_held(), other.base.as_held());
        return Err(Error::input(cause, format!("{apart}, or choose for both with --set model.quant=...")));
    }
    if first.base.format() != other.base.format() {
        return Err(Error::input(
            "only one has `model.double_quant`",
            format!("{apart}, or choose for both with --set"),
        ));
    }
    for Bundle { base, .. } in [first, other] {
        if !base.init_deltas.is_empty() {
            return Err(Error::input("a PiSSA or LoftQ initialization changes the base's weights", apart));
        }
        if base.architecture.vocabulary != base.stored_vocabulary {
            return Err(Error::input("added tokens change the base's tables", apart));
        }
    }
    Ok(())
}
