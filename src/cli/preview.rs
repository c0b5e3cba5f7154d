//! `peft preview`: rows as the model will see them.

use serde_json::{Value, json};

use super::console::print;
use crate::adapter;
use crate::config::Recipe;
use crate::data::{Classes, Example, Extra, Tokenizer};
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
    let classes = Classes::new(&train.classes, recipe.data.labels.is_some());
    // `rows` counts the file's rows, so all pieces of a split one are shown.
    let count = train.examples.row_starts().nth(rows).unwrap_or(train.examples.len());
    for example in train.examples.iter().take(count) {
        if as_json {
            print(format_args!("{}\n", tokenized(&example, &classes)))?;
        } else {
            print(shown(&example, &train.classes, &tokenizer)?)?;
        }
    }
    Ok(())
}

/// The row in the form that can be trained on in turn.
fn tokenized(example: &Example, classes: &Classes) -> Value {
    let side = |side: &Example| {
        let label = |label: &u32| if *label == Example::UNTRAINED { -100 } else { i64::from(*label) };
        json!({ "input_ids": side.tokens, "labels": side.labels.iter().map(label).collect::<Vec<_>>() })
    };
    match &example.extra {
        Extra::Nothing => side(example),
        Extra::Rejected(rejected) => json!({ "chosen": side(example), "rejected": side(rejected) }),
        Extra::Class { label, token_types, page } => {
            let label = label.map(|index| classes.tokenized_label(index));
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
    let mut text = String::new();
    let mut previous = 0..0;
    for run in example.labels.chunk_by(|a, b| (*a == Example::UNTRAINED) == (*b == Example::UNTRAINED)) {
        // A run is decoded with the one before it: alone, it could lose its leading space.
        let end = previous.end + run.len();
        let shown = tokenizer.decode(&example.tokens[previous.clone()])?.len();
        let both = tokenizer.decode(&example.tokens[previous.start..end])?;
        let part = &both[both.floor_char_boundary(shown)..];
        text += &if run[0] == Example::UNTRAINED { part.to_owned() } else { format!("⟦{part}⟧") };
        previous = previous.end..end;
    }
    Ok(text)
}
