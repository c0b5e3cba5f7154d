//! `peft preview`: rows as the model will see them.

use serde_json::{Value, json};

use super::console::print;
use crate::adapter;
use crate::config::Recipe;
use crate::data::{Classes, Example, Extra, Target, Tokenizer};
use crate::error::Result;
use crate::model::Base;
use crate::run::bundle;
use crate::run::inherit::inherit;
use crate::run::load::load_tokenizer;
use crate::run::metrics::joined;

pub fn run(recipe: &Recipe, rows: usize, as_json: bool) -> Result<()> {
    recipe.check()?;
    let mut recipe = recipe.clone();
    if let Some(sentence) = inherit(&mut recipe)? {
        tracing::info!("{sentence}");
    }
    let recipe = &recipe;
    let mut base = Base::open(recipe)?;
    base.check_task(recipe)?;
    let tokenizer = load_tokenizer(recipe, &mut base, recipe.lora.init_from.as_deref())?;
    let [train, _] = bundle::loader(recipe, &base, &tokenizer)?.both()?;
    base.architecture.labels = train.classes.len().max(1);
    adapter::Settings::check(recipe, &base.architecture.modules())?;
    tracing::info!("{}", train.check());
    let classes = Classes::new(&train.classes, recipe.data.labels.is_some());
    // `rows` counts the file's rows, so all pieces of a split one are shown.
    let count = train.examples.row_starts().nth(rows).unwrap_or(train.examples.len());
    for example in train.examples.iter().take(count) {
        if as_json {
            for line in tokenized(&example, &classes) {
                print(format_args!("{line}\n"))?;
            }
        } else {
            print(shown(&example, &train.classes, &tokenizer)?)?;
        }
    }
    Ok(())
}

/// The row in the form that can be trained on in turn, with a line for each sequence.
fn tokenized(example: &Example, classes: &Classes) -> Vec<Value> {
    let sequence = |sequence: &Example| {
        let label = |label: &u32| if *label == Example::UNTRAINED { -100 } else { i64::from(*label) };
        json!({ "input_ids": sequence.tokens, "labels": sequence.labels.iter().map(label).collect::<Vec<_>>() })
    };
    match &example.extra {
        Extra::Nothing | Extra::Margin(_) => example.sequences().map(|one| sequence(&one)).collect(),
        Extra::Verdict(is_good) => {
            example.sequences().map(|one| joined(sequence(&one), json!({ "label": is_good }))).collect()
        }
        Extra::Matches(texts) => {
            let [anchor, positive] = [&example.tokens, &texts[0]].map(|text| json!({ "input_ids": text }));
            let negatives = Vec::from_iter(texts[1..].iter().map(|text| json!({ "input_ids": text })));
            vec![json!({ "anchor": anchor, "positive": positive, "negatives": negatives })]
        }
        Extra::Rejected(rejected) if example.sides().all(|side| side.branches.is_empty()) => {
            let mut row = json!({ "chosen": sequence(example), "rejected": sequence(rejected) });
            if let Extra::Margin(margin) = rejected.extra {
                row["margin"] = json!(margin);
            }
            vec![row]
        }
        // No two of these are a pair by themselves, so no line has both sides.
        Extra::Rejected(rejected) => {
            let chosen = example.sequences().map(|one| json!({ "chosen": sequence(&one) }));
            chosen.chain(rejected.sequences().map(|one| json!({ "rejected": sequence(&one) }))).collect()
        }
        Extra::Class { target, token_types, page } => {
            let mut row = json!({ "input_ids": example.tokens });
            match target {
                Target::Unknown => {}
                Target::Class(class) => row["label"] = classes.tokenized_label(*class),
                Target::Number(number) => row["label"] = json!(number),
                Target::Tags(tags) => {
                    row["labels"] = tags.iter().map(|tag| classes.label(*tag as usize)).collect()
                }
                Target::Words(words) => {
                    let mut labels = vec![-100; example.tokens.len()];
                    words.iter().for_each(|word| labels[word.position as usize] = i64::from(word.tag));
                    row["labels"] = json!(labels);
                }
            }
            if !token_types.is_empty() {
                row["token_type_ids"] = json!(token_types);
            }
            if let Some(page) = page {
                // The printed rows may be kept in any folder.
                let image = std::path::absolute(&page.image).unwrap_or_else(|_| page.image.clone());
                row["bbox"] = json!(page.boxes);
                row["image"] = json!(image.to_string_lossy());
            }
            vec![row]
        }
    }
}

fn shown(example: &Example, classes: &[String], tokenizer: &Tokenizer) -> Result<String> {
    let location = &example.location;
    match &example.extra {
        Extra::Nothing if example.target_count() == 0 => {
            let text = tokenizer.decode(&example.tokens)?;
            Ok(format!("── {location}: {} tokens, which the model answers\n{text}\n", example.tokens.len()))
        }
        Extra::Nothing | Extra::Margin(_) => shown_side(example, "", tokenizer),
        Extra::Verdict(is_good) => shown_side(example, if *is_good { ", good" } else { ", bad" }, tokenizer),
        Extra::Matches(texts) => {
            let names = ["anchor", "positive"].into_iter().chain(std::iter::repeat("negative"));
            let mut shown = String::new();
            for (text, name) in [&example.tokens].into_iter().chain(texts).zip(names) {
                shown +=
                    &format!("── {location}, {name}: {} tokens\n{}\n", text.len(), tokenizer.decode(text)?);
            }
            Ok(shown)
        }
        Extra::Rejected(rejected) => {
            Ok(shown_side(example, ", chosen", tokenizer)? + &shown_side(rejected, ", rejected", tokenizer)?)
        }
        Extra::Class { target, page, .. } => {
            let tokens = example.tokens.len();
            let name = |class: &u32| classes[*class as usize].as_str();
            let mut text = tokenizer.decode(&example.tokens)?;
            let label = match target {
                Target::Unknown => String::new(),
                Target::Class(class) => format!("label {}", name(class)),
                Target::Number(number) => format!("label {number}"),
                Target::Tags(tags) => format!("labels {}", Value::from_iter(tags.iter().map(name))),
                Target::Words(words) => {
                    text = tagged(example, classes, tokenizer)?;
                    format!("{} words, each with its tag (in ⟦ ⟧)", words.len())
                }
            };
            let image =
                page.as_ref().map_or(String::new(), |page| format!(", image {}", page.image.display()));
            Ok(format!("── {location}: {tokens} tokens{image}, {label}\n{text}\n"))
        }
    }
}

/// A word's tag stands before it, since it belongs to its first token.
fn tagged(example: &Example, classes: &[String], tokenizer: &Tokenizer) -> Result<String> {
    let words = example.words();
    let starts =
        Vec::from_iter(words.iter().map(|word| word.position as usize).chain([example.tokens.len()]));
    let mut text = tokenizer.decode(&example.tokens[..starts[0]])?;
    for (word, span) in words.iter().zip(starts.windows(2)) {
        let tokens = tokenizer.decode(&example.tokens[span[0]..span[1]])?;
        text += &format!(" ⟦{}⟧{}", classes[word.tag as usize], tokens.trim_start());
    }
    Ok(text.trim_start().to_owned())
}

fn shown_side(side: &Example, name: &str, tokenizer: &Tokenizer) -> Result<String> {
    let count = side.branches.len() + 1;
    let mut shown = String::new();
    for (sequence, number) in side.sequences().zip(1..) {
        let which = if count > 1 { format!(", sequence {number} of {count}") } else { String::new() };
        let size = format!("{} tokens, {} trained", sequence.tokens.len(), sequence.target_count());
        let text = marked(&sequence, tokenizer)?;
        shown += &format!("── {}{name}{which}: {size} (in ⟦ ⟧)\n{text}\n", side.location);
    }
    Ok(shown)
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
