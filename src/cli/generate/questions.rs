//! What there is to answer: one prompt, a file's rows, or what is typed.

use std::io::{self, IsTerminal, Read};

use crate::cli::args::GenerateArgs;
use crate::data::{InputRow, Prompt, Prompter};
use crate::error::{Error, Result};
use crate::run::bundle::Bundle;

/// A piped prompt may be as large as a file's row.
const MAX_PROMPT_BYTES: usize = 4 << 20;

pub enum Questions {
    One(Vec<u32>),
    File(Vec<(InputRow, Option<Prompt>)>),
    Typed,
}

pub fn unreadable(cause: io::Error) -> Error {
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
    pub fn read(arguments: &GenerateArgs, bundle: &Bundle, prompter: &Prompter) -> Result<Self> {
        let shape = &bundle.base.architecture;
        if let Some(path) = &arguments.input {
            let rows = prompter.file(path, &bundle.recipe, arguments.limit.map_or(usize::MAX, Into::into))?;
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

    pub fn longest(&self) -> usize {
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
