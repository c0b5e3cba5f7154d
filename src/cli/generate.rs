//! `peft generate`

use std::io::{self, IsTerminal, Read, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::args::GenerateArgs;
use super::console::{print, print_answer};
use crate::config::Layers;
use crate::data::{InputRow, Prompt, Prompter, Prompting};
use crate::error::{Error, Result, quoted};
use crate::generate::Sampling;
use crate::generate::{Answer, Generator};
use crate::model::Model;
use crate::run::bundle::Bundle;
use peft_kernels::random::Key;

/// Memory is planned for no more tokens than this.
const MOST_TOKENS: usize = 1 << 20;
/// A piped prompt may be as large as a file's row.
const MAX_PROMPT_BYTES: usize = 4 << 20;
const TEMPLATE_ARGUMENTS: &str = "chat_template_kwargs";
/// The keys of `[data]` that say how to read the rows of `--input`.
const ROW_KEYS: [&str; 8] =
    ["user", "prompt", "system", "messages", "columns", "encoding", "sample_by", "ignored_keys"];

enum Questions {
    One(Vec<u32>),
    File(Vec<(InputRow, Option<Prompt>)>),
    Typed,
}

/// One whose answers are shown.
struct Voice<'a> {
    generator: Generator<'a>,
    /// The plain text that ends an answer.
    closer: Option<&'a str>,
    heading: &'static str,
    /// What its keys start with in JSON.
    prefix: &'static str,
    history: Vec<[Value; 2]>,
}

pub fn run(arguments: &GenerateArgs) -> Result<()> {
    let (bundle, sampling) = (open(arguments)?, sampling(arguments)?);
    let Bundle { recipe, base, tokenizer, adapter, .. } = &bundle;
    let prompting = &prompting(&bundle)?;
    let closer = tokenizer.closer(prompting);
    let compared = arguments.compare.then(|| bundle.require_adapter()).transpose();
    let compared = compared.map_err(|error| error.at("--compare has no base model to show"))?;
    let prompter = Prompter { tokenizer, prompting, system: arguments.system.as_deref() };
    let (questions, limit) = (Questions::read(arguments, &bundle, &prompter)?, arguments.max_new_tokens);

    let tokens =
        limit.saturating_add(questions.longest()).min(base.architecture.context_length()).min(MOST_TOKENS);
    let (model, adapter) = Model::for_inference(recipe, base, adapter.as_ref(), tokens)?;
    let restoring = compared.map(|adapter| model.restoring(base, adapter)).transpose()?;
    let voice = |adapter, heading, prefix| Voice {
        generator: Generator { model: &model, adapter, tokenizer, limit },
        closer: closer.as_deref(),
        heading,
        prefix,
        history: Vec::new(),
    };
    let mut voices = match &restoring {
        None => vec![voice(adapter.as_ref(), "", "")],
        Some(restoring) => vec![
            voice(restoring.as_ref(), "The base model:\n", "base_"),
            voice(adapter.as_ref(), "\nWith the adapter:\n", ""),
        ],
    };
    match questions {
        Questions::One(prompt) => {
            voices.iter().try_for_each(|one| one.say(&prompt, sampling.with(0)).map(drop))
        }
        Questions::File(rows) => answer_rows(&voices, &rows, sampling),
        Questions::Typed => converse(&mut voices, &prompter, sampling),
    }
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
        Some(_) => Bundle::open_with_templates(&source.from, overrides)?,
        None => Bundle::open(&source.from, Layers::default(), overrides)?,
    };
    match bundle.classes.is_empty() {
        true => Ok(bundle),
        false => Err(Error::input("--from is a classifier, and writes no text", "use `peft predict`")),
    }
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

fn sampling(&GenerateArgs { temperature, top_p, seed, .. }: &GenerateArgs) -> Result<Sampling> {
    let temperature = temperature.unwrap_or(if top_p.is_some() { 1.0 } else { 0.0 });
    if !(0.0..f64::INFINITY).contains(&temperature) {
        return Err(Error::input(
            format!("--temperature cannot be {temperature}"),
            "give 0 or more, such as 0.7",
        ));
    }
    let share = top_p.unwrap_or(1.0);
    if !(share > 0.0 && share <= 1.0) {
        return Err(Error::input(
            format!("--top-p cannot be {share}"),
            "give a number above 0, and at most 1",
        ));
    }
    if temperature == 0.0 {
        if top_p.is_some() || seed.is_some() {
            tracing::warn!("answers are greedy, so --top-p and --seed change nothing; see --temperature");
        }
        return Ok(Sampling::Greedy);
    }
    let seed = seed.unwrap_or_else(|| {
        let seed = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_nanos();
        tracing::info!("sampling with --seed {seed}");
        seed.into()
    });
    Ok(Sampling::Random { temperature, top_p: share, key: Key::new(seed) })
}

fn unreadable(cause: io::Error) -> Error {
    Error::input(format!("cannot read standard input: {cause}"), "give UTF-8 text, or --prompt")
}

fn read_piped_prompt() -> Result<String> {
    let mut input = io::stdin().take(MAX_PROMPT_BYTES as u64 + 1);
    let text = io::read_to_string(&mut input);
    if input.limit() == 0 {
        return Err(Error::input(
            format!("the prompt has more than {} MiB", MAX_PROMPT_BYTES >> 20),
            "shorten it",
        ));
    }
    Ok(text.map_err(unreadable)?.trim_end_matches(['\r', '\n']).to_owned())
}

impl Questions {
    /// All that can be wrong with them is found before the weights load.
    fn read(arguments: &GenerateArgs, bundle: &Bundle, prompter: &Prompter) -> Result<Self> {
        let shape = &bundle.base.architecture;
        if let Some(path) = &arguments.input {
            let rows = prompter.file(path, &bundle.recipe)?;
            for (row, prompt) in &rows {
                if let Some(prompt) = prompt {
                    shape.check_prompt(&prompt.tokens).map_err(|error| error.at(&row.location))?;
                }
            }
            return Ok(Self::File(rows));
        }
        let text = match &arguments.prompt {
            Some(text) => text.clone(),
            None if io::stdin().is_terminal() => return prompter.typed(&[], "?").map(|_| Self::Typed),
            None => read_piped_prompt()?,
        };
        if text.is_empty() {
            return Err(Error::input(
                "the prompt is empty",
                "give some text with --prompt, or on standard input",
            ));
        }
        let tokens = prompter.typed(&[], &text)?;
        shape.check_prompt(&tokens).map(|()| Self::One(tokens))
    }

    fn longest(&self) -> usize {
        match self {
            Self::One(tokens) => tokens.len(),
            Self::File(rows) => {
                let prompts = rows.iter().filter_map(|(_, prompt)| prompt.as_ref());
                prompts.map(|prompt| prompt.tokens.len()).max().unwrap_or(0)
            }
            Self::Typed => 0,
        }
    }
}

impl Voice<'_> {
    /// Prints an answer as it comes.
    fn say(&self, prompt: &[u32], sampling: Sampling) -> Result<Answer> {
        print(self.heading)?;
        let answer = self.generator.answer(self.closer, prompt, sampling, print_answer)?;
        print("\n")?;
        match answer.tokens.len() {
            _ if answer.stopped => {}
            count if count < self.generator.limit => {
                tracing::warn!("the answer was cut at the model's last position")
            }
            count => tracing::warn!("the answer was cut at {count} tokens; see --max-new-tokens"),
        }
        Ok(answer)
    }

    /// Forgets the oldest rounds that would leave no room for the answer.
    fn reply(&mut self, prompter: &Prompter, question: &str, sampling: Sampling) -> Result<()> {
        let positions = self.generator.model.architecture.context_length();
        let room = positions - self.generator.limit.min(positions / 2);
        let mut prompt = prompter.typed(&self.history, question)?;
        while prompt.len() > room && !self.history.is_empty() {
            tracing::warn!("the model has {positions} positions, so the oldest round is forgotten");
            self.history.remove(0);
            prompt = prompter.typed(&self.history, question)?;
        }
        let answer = self.say(&prompt, sampling)?;
        if prompter.prompting.chat {
            self.history.push(prompter.round(question, &answer.text));
        }
        Ok(())
    }
}

fn converse(voices: &mut [Voice], prompter: &Prompter, sampling: Sampling) -> Result<()> {
    tracing::info!(
        "{}; Ctrl-D ends",
        match prompter.prompting.chat {
            true => "the conversation keeps its history, and /clear starts a new one",
            false => "this model is prompted with plain text, so each line is continued by itself",
        }
    );
    for round in 0.. {
        write!(io::stderr(), "> ").ok();
        let Some(line) = io::stdin().lines().next().transpose().map_err(unreadable)? else { break };
        let mut reply = |voice: &mut Voice| voice.reply(prompter, &line, sampling.with(round));
        match line.trim() {
            "" => {}
            "/clear" => voices.iter_mut().for_each(|voice| voice.history.clear()),
            _ => match voices.iter_mut().try_for_each(&mut reply) {
                Err(error) if error.is_bad_input() => tracing::error!("{error}"),
                replied => replied?,
            },
        }
    }
    writeln!(io::stderr()).ok();
    Ok(())
}

/// Prints a line for each row. That of a blank row has the same keys, with nulls.
fn answer_rows(voices: &[Voice], rows: &[(InputRow, Option<Prompt>)], sampling: Sampling) -> Result<()> {
    let mut answered = 0;
    for (row, prompt) in rows {
        let prompt = prompt.as_ref();
        let mut line = row.line();
        line["prompt"] = json!(prompt.map(|prompt| &prompt.asked));
        line["prompt_tokens"] = json!(prompt.map(|prompt| prompt.tokens.len()));
        for Voice { generator, closer, prefix, .. } in voices.iter().rev() {
            let answer = prompt
                .map(|prompt| generator.answer(*closer, &prompt.tokens, sampling.with(answered), |_| Ok(())));
            let answer = answer.transpose().map_err(|error| error.at(&row.location))?;
            let answer = answer.as_ref();
            line[format!("{prefix}answer")] = json!(answer.map(|answer| &answer.text));
            line[format!("{prefix}tokens")] = json!(answer.map(|answer| &answer.tokens));
            line[format!("{prefix}stopped")] = json!(answer.map(|answer| answer.stopped));
        }
        print(format_args!("{line}\n"))?;
        answered += usize::from(prompt.is_some());
    }
    Ok(())
}
