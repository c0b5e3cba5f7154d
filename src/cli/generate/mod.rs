//! `peft generate`

mod file;
mod questions;
mod terminal;
mod voice;

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::{SystemTime, UNIX_EPOCH};

use peft_kernels::random::Key;

use self::questions::Questions;
use self::terminal::Terminal;
use self::voice::Voice;
use super::args::{GenerateArgs, SamplingArgs};
use crate::config::Layers;
use crate::data::{Prompter, Prompting};
use crate::error::{Error, Result, quoted};
use crate::generate::{Generator, MOST_PASS_TOKENS, Sampling};
use crate::model::Model;
use crate::run::bundle::Bundle;

/// Memory is planned for no more tokens than this.
const MOST_TOKENS: usize = 1 << 20;
const TEMPLATE_ARGUMENTS: &str = "chat_template_kwargs";
/// The keys of `[data]` that say how to read the rows of `--input`.
const ROW_KEYS: [&str; 8] =
    ["user", "prompt", "system", "messages", "columns", "encoding", "sample_by", "ignored_keys"];

pub fn run(arguments: &GenerateArgs) -> Result<ExitCode> {
    let bundle = open(arguments)?;
    let sampling = sampling(&arguments.sampling)?;
    let Bundle { recipe, base, tokenizer, adapter, .. } = &bundle;
    let prompting = &prompting(&bundle)?;
    let compared = arguments.compare.then(|| bundle.require_adapter()).transpose();
    let compared = compared.map_err(|error| error.at("--compare has no base model to show"))?;
    let prompter = Prompter { tokenizer, prompting, system: arguments.system.as_deref() };
    let questions = Questions::read(arguments, &bundle, &prompter)?;
    if let Some(path) = &arguments.output {
        file::check_new(path)?;
    }

    let limit = arguments.max_new_tokens;
    let positions = base.architecture.context_length();
    let batched = if arguments.input.is_some() { MOST_PASS_TOKENS } else { 0 };
    let tokens = limit.saturating_add(questions.longest()).max(batched).min(positions).min(MOST_TOKENS);
    let (model, adapter) = Model::for_inference(recipe, base, adapter.as_ref(), tokens)?;
    let restoring = compared.map(|adapter| model.restoring(base, adapter)).transpose()?;
    let stops = &Vec::from_iter(tokenizer.closer(prompting).into_iter().chain(arguments.stop.clone()));
    let voice = |adapter, heading, prefix| Voice { adapter, tokenizer, limit, stops, heading, prefix };
    let voices = &match &restoring {
        None => vec![voice(adapter.as_ref(), "", "")],
        Some(restoring) => vec![
            voice(restoring.as_ref(), "The base model:\n", "base_"),
            voice(adapter.as_ref(), "\nWith the adapter:\n", ""),
        ],
    };
    let generator = Generator::new(&model, arguments.batch_size.map(NonZeroUsize::get))?;
    let architecture = &model.architecture;
    match questions {
        Questions::File(rows) => {
            return file::answer(generator, voices, &rows, sampling, arguments.output.as_deref());
        }
        Questions::One(prompt) => Terminal { generator, voices, architecture }.answer(&prompt, sampling)?,
        Questions::Typed => Terminal { generator, voices, architecture }.converse(&prompter, sampling)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn open(GenerateArgs { source, input, .. }: &GenerateArgs) -> Result<Bundle> {
    let overrides = source.overrides(&["model.", "data."])?;
    let mut keys = vec![TEMPLATE_ARGUMENTS];
    if input.is_some() {
        keys.extend(ROW_KEYS);
    }
    let is_idle = |key: &&str| key.strip_prefix("data.").is_some_and(|name| !keys.contains(&name));
    if let Some(key) = overrides.keys().find(is_idle) {
        let hint = match input {
            Some(_) => format!("of [data], only {} have", quoted(&keys)),
            None => format!("without --input, only `model.*` and `data.{TEMPLATE_ARGUMENTS}` have"),
        };
        return Err(Error::input(format!("`--set {key}` has no meaning for this command"), hint));
    }
    let bundle = match input {
        Some(input) => Bundle::open_with_templates(&source.from, input, overrides)?,
        None => Bundle::open(&source.from, Layers::default(), overrides)?,
    };
    if !bundle.task.writes_text() {
        let cause = format!("--from is a model for {}, and writes no text", bundle.task);
        return Err(Error::input(cause, "use `peft predict`"));
    }
    Ok(bundle)
}

/// The run's way of prompting, with the template arguments of `--set` over its own.
fn prompting(bundle: &Bundle) -> Result<Prompting> {
    let given = &bundle.recipe.data.chat_template_kwargs;
    let mut prompting = bundle.prompting.clone();
    if given.is_empty() {
        return Ok(prompting);
    }
    let key = format!("`--set data.{TEMPLATE_ARGUMENTS}`");
    if !prompting.chat {
        let cause = format!("{key} needs a chat, but this model is prompted with plain text");
        return Err(Error::input(cause, "leave it out"));
    }
    bundle.tokenizer.check_arguments(given).map_err(|error| error.at(key))?;
    prompting.chat_template_kwargs.extend(given.clone());
    Ok(prompting)
}

fn sampling(arguments: &SamplingArgs) -> Result<Sampling> {
    let &SamplingArgs { temperature, top_k, top_p, min_p, repetition_penalty, seed } = arguments;
    let is_truncated = top_k.is_some_and(|count| count > 0) || top_p.is_some() || min_p.is_some();
    let sampling = Sampling {
        temperature: temperature.unwrap_or(if is_truncated { 1.0 } else { 0.0 }),
        top_k: top_k.unwrap_or(0),
        top_p: top_p.unwrap_or(1.0),
        min_p: min_p.unwrap_or(0.0),
        repetition_penalty,
        ..Sampling::default()
    };
    sampling.check(|name| format!("--{}", name.replace('_', "-")))?;
    if sampling.temperature == 0.0 {
        if is_truncated || seed.is_some() {
            tracing::warn!(
                "answers are greedy, so --top-k, --top-p, --min-p and --seed change nothing; see --temperature"
            );
        }
        return Ok(sampling);
    }
    let seed = seed.unwrap_or_else(|| {
        let seed = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_nanos();
        tracing::info!("sampling with --seed {seed}");
        seed.into()
    });
    Ok(Sampling { key: Key::new(seed), ..sampling })
}
