//! `peft preview`: rows as the model will see them.

use serde_json::{Value, json};

use super::console::print;
use crate::adapter;
use crate::config::Recipe;
use crate::data::{Example, Extra, Tokenizer};
use crate::error::Result;
use crate::model::Base;
use crate::run::bundle;
use crate::run::load::load_tokenizer;

pub fn run(recipe: &Recipe, rows: usize, as_json: bool) -> Result<()> {
    recipe.check()?;
    let mut base = Base::open(recipe)?;
    base.check_task(recipe)?;
    let tokenizer = load_tokenizer(recipe, &mut base, recipe.lora.init_from.as_deref())?;
    let [train, _] = bundle::loader(recipe, &base, &tokenizer)?.both()?;
    base.architecture.labels = Some(train.classes.len()).filter(|labels| *labels > 0);
    adapter::Settings::check(recipe, &base.architecture.modules())?;
    tracing::info!("{}", train.check());
    train.examples.iter().take(rows).try_for_each(|example| match as_json {
        true => print(format_args!("{}\n", tokenized(&example))),
        false => print(format_args!("{}", shown(&example, &train.classes, &tokenizer)?)),
    })
}

/// The row in the form that can be trained on in turn.
fn tokenized(example: &Example) -> Value {
    let side = |side: &Example| {
        let label = |label: &u32| if *label == Example::UNTRAINED { -100 } else { i64::from(*label) };
        json!({ "input_ids": side.tokens, "labels": side.labels.iter().map(label).collect::<Vec<_>>() })
    };
    match &example.extra {
        Extra::Nothing => side(example),
        Extra::Rejected(rejected) => json!({ "chosen": side(example), "rejected": side(rejected) }),
        Extra::Class { label, token_types, page } => {
            let mut row = json!({ "input_ids": example.tokens, "label": label });
            if !token_types.is_empty() {
                row["token_type_ids"] = json!(token_types);
            }
            if let Some(page) = page {
                // The printed rows may be kept in any folder.
                let image = std::path::absolute(&page.image).unwrap_or_else(|_| page.image.clone());
                (row["bbox"], row["image"]) = (json!(page.boxes), json!(image.to_string_lossy()));
            }
            row
        }
    }
}

fn shown(example: &Example, classes: &[String], tokenizer: &Tokenizer) -> Result<String> {
    let location = &example.location;
    let side = |name: &str, side: &Example| -> Result<String> {
        let (tokens, trained, text) = (side.tokens.len(), side.targets().count(), marked(side, tokenizer)?);
        Ok(format!("── {location}{name}: {tokens} tokens, {trained} trained (in ⟦ ⟧)\n{text}\n"))
    };
    match &example.extra {
        Extra::Nothing => side("", example),
        Extra::Rejected(rejected) => Ok(side(", chosen", example)? + &side(", rejected", rejected)?),
        Extra::Class { label, page, .. } => {
            let (tokens, text) = (example.tokens.len(), tokenizer.decode(&example.tokens)?);
            let class = label.map_or("", |label| &classes[label as usize]);
            let image =
                page.as_ref().map_or(String::new(), |page| format!(", image {}", page.image.display()));
            Ok(format!("── {location}: {tokens} tokens{image}, label {class}\n{text}\n"))
        }
    }
}

fn marked(example: &Example, tokenizer: &Tokenizer) -> Result<String> {
    let (mut text, mut shown, mut end) = (String::new(), 0, 0);
    for run in example.labels.chunk_by(|a, b| (*a == Example::UNTRAINED) == (*b == Example::UNTRAINED)) {
        // A run is decoded with all before it: alone, it could lose its leading space.
        end += run.len();
        let so_far = tokenizer.decode(&example.tokens[..end])?;
        let part = &so_far[so_far.floor_char_boundary(shown)..];
        text += &if run[0] == Example::UNTRAINED { part.to_owned() } else { format!("⟦{part}⟧") };
        shown = so_far.len();
    }
    Ok(text)
}
