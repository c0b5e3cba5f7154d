//! Finds the chat template's tokens that the base model never saw. It can neither read nor write those, and
//! so never ends an answer.

use serde_json::json;

use super::job::Job;
use super::start::frozen_table;
use crate::adapter::{Adapter, Kind};
use crate::error::{Error, Result, quoted};

/// So many ordinary rows give the usual length of one, and so many of the last are taken as spare.
const COMPARED_ROWS: usize = 64;
/// Weight decay alone leaves a row far below this share of the usual length.
const VANISHED: f32 = 1e-2;
/// Rows that got the same updates, or were filled in alike, are closer than this share of their length.
const ALIKE: f32 = 1e-2;

fn norm(values: impl Iterator<Item = f32>) -> f32 {
    values.map(|value| value * value).sum::<f32>().sqrt()
}

/// A vanished row is an error unless the adapter trains the embedding. Anything less gets a warning.
pub fn check_template_tokens(job: &Job, adapter: &Adapter) -> Result<()> {
    let frozen_embedding = frozen_table(&job.base, adapter, Kind::Embedding);
    let frozen_head = frozen_table(&job.base, adapter, Kind::LanguageHead);
    let frozen = Vec::from_iter(frozen_embedding.iter().chain(&frozen_head));
    let tokens = job.tokenizer.template_tokens();
    if !job.train.prompting.chat || tokens.is_empty() || frozen.is_empty() {
        return Ok(());
    }
    let vocabulary = job.base.architecture.vocabulary;
    let spread = (0..COMPARED_ROWS).map(|at| (at * vocabulary / COMPARED_ROWS) as u32);
    let last = (vocabulary.saturating_sub(COMPARED_ROWS)..vocabulary).map(|row| row as u32);
    let own = tokens.iter().map(|(id, _)| *id);
    let rows = job.base.stored_embeddings(&spread.chain(last).chain(own).collect::<Vec<_>>())?;
    let mut norms: Vec<f32> =
        rows.iter().take(COMPARED_ROWS).map(|(_, row)| norm(row.iter().copied())).collect();
    norms.sort_by(f32::total_cmp);
    let usual = norms.get(norms.len() / 2).copied().unwrap_or(0.0);

    let mut names = Vec::new();
    let mut any_has_vanished = false;
    for (id, name) in &tokens {
        let Some((_, row)) = rows.iter().find(|(other, _)| other == id) else { continue };
        let len = norm(row.iter().copied());
        let distance = |other: &[f32]| norm(row.iter().zip(other).map(|(a, b)| a - b));
        let has_twin = rows.iter().any(|(other, values)| other != id && distance(values) < ALIKE * len);
        let has_vanished = len < VANISHED * usual;
        if has_vanished || has_twin {
            names.push(name);
        }
        any_has_vanished |= has_vanished;
    }
    if names.is_empty() {
        return Ok(());
    }
    let cause = format!(
        "the base model was never trained on the chat template's {}, so answers may not end",
        quoted(names)
    );
    let hint = format!(
        "add {} to `lora.modules_to_save`, start from the model's instruction-tuned version, or give a \
         `data.chat_template` without them",
        json!(frozen)
    );
    if any_has_vanished && frozen_embedding.is_some() {
        return Err(Error::input(cause, hint));
    }
    tracing::warn!("{cause}; {hint}");
    Ok(())
}
