//! `peft generate`

use std::io::{self, IsTerminal, Write};

use super::console::print;
use crate::adapter::Adapter;
use crate::data::Tokenizer;
use crate::error::{Error, Result};
use crate::model::{Generation, Model};
use crate::train::bundle::Bundle;

pub fn run(bundle: &Bundle, prompt: Option<String>, limit: usize) -> Result<()> {
    if !bundle.classes.is_empty() {
        return Err(Error::input("--from is a classifier, and writes no text", "use `peft predict`"));
    }
    let unreadable =
        |cause| Error::input(format!("cannot read standard input: {cause}"), "give UTF-8 text, or --prompt");
    let piped = || io::read_to_string(io::stdin()).map(|text| text.trim_end_matches(['\r', '\n']).to_owned());
    let prompt = prompt
        .map(Ok)
        .or_else(|| (!io::stdin().is_terminal()).then(piped))
        .transpose()
        .map_err(unreadable)?;
    if prompt.as_deref() == Some("") {
        return Err(Error::input(
            "the prompt is empty",
            "give some text with --prompt, or on standard input",
        ));
    }
    // A token has at least a byte.
    let tokens = limit.saturating_add(prompt.as_ref().map_or(0, String::len)).min(1 << 20);
    let (model, adapter) =
        Model::for_inference(&bundle.recipe, &bundle.base, bundle.adapter.as_ref(), tokens)?;
    let answer = |text: &str| {
        let prompt = bundle.tokenizer.prompt(&bundle.prompting, text)?;
        if !print_answer(&model, adapter.as_ref(), &bundle.tokenizer, &prompt, limit)? {
            tracing::warn!(
                "the answer was cut at {limit} tokens, or at the model's last position; see --max-new-tokens"
            );
        }
        Ok(())
    };
    if let Some(prompt) = prompt {
        return answer(&prompt);
    }
    loop {
        write!(io::stderr(), "> ").ok();
        let Some(line) = io::stdin().lines().next().transpose().map_err(unreadable)? else { return Ok(()) };
        if !line.trim().is_empty() {
            answer(&line)?;
        }
    }
}

/// Prints an answer as it comes, and a newline. Returns whether it ended by itself, within `limit` tokens.
pub fn print_answer(
    model: &Model,
    adapter: Option<&Adapter>,
    tokenizer: &Tokenizer,
    prompt: &[u32],
    limit: usize,
) -> Result<bool> {
    let (mut generation, stops) = (Generation::new(model, adapter, prompt)?, tokenizer.stop_tokens());
    // The prompt's last token is decoded along, or the answer could lose its leading space.
    let mut tokens = prompt[prompt.len() - 1..].to_vec();
    let (mut shown, mut ended) = (tokenizer.decode(&tokens)?.len(), false);
    for count in 1..=limit {
        if count > 1 && !generation.has_room() {
            break;
        }
        let token = generation.next_token()?;
        ended = stops.contains(&token);
        tokens.extend((!ended).then_some(token));
        let text = tokenizer.decode(&tokens)?;
        // A character whose bytes have not all come waits for the rest.
        if ended || count == limit || !text.ends_with(char::REPLACEMENT_CHARACTER) {
            print(&text[text.floor_char_boundary(shown)..])?;
            shown = text.len();
        }
        if ended {
            break;
        }
    }
    print("\n").map(|()| ended)
}
