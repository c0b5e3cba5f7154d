//! Adds adapters of one base into one adapter's folder.

use std::path::Path;

use super::compatibility::check_pair;
use super::file_names::file_extension;
use super::output::require_free_folder;
use crate::adapter::{Sum, Term};
use crate::config::{self, QUANT_KEY, Quant};
use crate::data::Prompting;
use crate::error::{Error, Result};
use crate::run::combined::{Combination, Source};

/// Refuses an `output` that [`combine`] could not take.
pub fn check_output(output: &Path) -> Result<()> {
    if let Some(extension) = file_extension(output) {
        let cause = format!("{} names a .{extension} file, but an adapter is a folder", output.display());
        return Err(Error::input(cause, "give --output a folder's name"));
    }
    require_free_folder(output)
}

/// Writes the weighted sum of the updates of `sources`, of which there is at least one, cut to `rank` if that is given.
pub fn combine(sources: &[Source], rank: Option<usize>, output: &Path) -> Result<Sum> {
    let mut terms = Vec::new();
    for (index, source) in sources.iter().enumerate() {
        let adapter = source.bundle.require_adapter()?;
        // Records of the bases may be missing, so two that each suit the first need not suit each other.
        for earlier in &sources[..index] {
            check_pair(earlier, source)?;
        }
        terms.push(Term { adapter, weight: source.weight, folder: &source.folder });
    }
    let base = &sources[0].bundle.base;
    let tensors = |name: &str, shape: &[usize]| base.floats(name, shape);
    let sum = Sum::of(&terms, rank, &base.architecture.modules(), &base.grown_tables(), &tensors)?;

    let leading = sources.iter().find(|source| source.bundle.prompting.chat).unwrap_or(&sources[0]);
    let combination = Combination {
        sources,
        adapter: &sum.adapter,
        model: model_settings(sources),
        tokenizer: &leading.bundle.tokenizer,
        prompting: common_prompting(sources, leading),
    };
    // The sum may have taken a while.
    require_free_folder(output)?;
    combination.write(output)?;
    Ok(sum)
}

/// The first adapter's base, quantized as all of them had it. Otherwise only the published weights suit all alike.
fn model_settings(sources: &[Source]) -> config::Model {
    let first = &sources[0].bundle;
    let mut model = first.recipe.model.clone();
    if first.base.is_prequantized || sources.iter().any(|source| source.has_chosen_quant) {
        return model;
    }
    let format = |settings: &config::Model| {
        (settings.quant, settings.double_quant && matches!(settings.quant, Quant::Nf4 | Quant::Fp4))
    };
    let decomposes =
        |source: &Source| source.bundle.adapter.as_ref().is_some_and(|own| own.settings.init.decomposes());
    let reason = if sources.iter().any(|source| format(&source.bundle.recipe.model) != format(&model)) {
        "the adapters were trained under different quantizations"
    } else if model.quant != Quant::None && sources.iter().any(decomposes) {
        "the update of a PiSSA or LoftQ adapter counts from the published weights"
    } else {
        return model;
    };
    tracing::warn!(
        "{reason}, so the sum loads on the unquantized base; --set {QUANT_KEY}=... chooses another"
    );
    model.quant = Quant::None;
    model
}

/// What all adapters that were trained on chats have in common. The chat template is that of the `leading` one.
fn common_prompting(sources: &[Source], leading: &Source) -> Prompting {
    let mut common = Prompting::default();
    for source in sources {
        common.add_row(source.bundle.prompting.clone());
    }
    let frame = &leading.bundle.prompting.frame;
    if sources.iter().all(|source| source.bundle.prompting.frame == *frame) {
        common.frame = frame.clone();
    }
    let templates = |source: &Source| {
        let tokenizer = &source.bundle.tokenizer;
        let named = tokenizer.named_templates().map(|(_, template)| template);
        Vec::from_iter(tokenizer.template_source().into_iter().chain(named).map(str::to_owned))
    };
    for source in sources.iter().filter(|source| source.bundle.prompting.chat) {
        let folder = source.folder.display();
        let own = &source.bundle.prompting;
        if templates(source) != templates(leading) {
            tracing::warn!(
                "{folder} has another chat template than {}, whose template the sum takes, since it comes first",
                leading.folder.display()
            );
        }
        if own.system != common.system {
            tracing::warn!(
                "the system message of {folder} is not the others', so the sum has none of its own"
            );
        }
        if own.chat_template_kwargs != common.chat_template_kwargs {
            tracing::warn!("the sum lacks those template arguments of {folder} that the others do not share");
        }
    }
    common
}
