//! `peft plan`

use std::time::Duration;

use indicatif::{HumanCount, HumanDuration};
use serde_json::json;

use super::console::print;
use super::table::aligned;
use crate::config::{Bytes, Recipe};
use crate::error::Result;
use crate::memory::Load;
use crate::model::Footprint;
use crate::plan::{Gpus, Plan};

pub fn run(recipe: Recipe, gpus: Option<&str>, as_json: bool) -> Result<()> {
    let plan = Plan::new(recipe, gpus.map(Gpus::parse).transpose()?.as_ref())?;
    if as_json {
        return print(format_args!("{}\n", json!(plan)));
    }
    let [weights, rows, steps, tokens] =
        [plan.trained_weights as u64, plan.rows as u64, plan.steps as u64, plan.tokens].map(HumanCount);
    let mut lines = vec![
        format!(
            "{}, with {} frozen and {weights} trained weights",
            plan.model,
            HumanCount(plan.parameters as u64)
        ),
        format!(
            "{steps} steps over {rows} rows: {tokens} tokens, up to {} in a micro-batch",
            plan.largest_batch_tokens
        ),
    ];
    if plan.replicas > 1 {
        lines.push(format!(
            "{} replicas together take a batch of {} in each step",
            plan.replicas, plan.total_batch_size
        ));
    }
    lines.push(String::new());
    lines.extend(memory_table(&plan.devices));
    let replicas =
        if plan.replicas > 1 { format!(" for {} such replicas", plan.replicas) } else { String::new() };
    let process = match plan.process_bytes {
        0 => String::new(),
        bytes => format!(", of which {} is the program, the tokenizer and the data", Bytes(bytes)),
    };
    lines.push(format!("\nPeak memory: about {}{replicas}{process}", Bytes(plan.peak_memory_bytes)));
    if let Some(recomputation) = &plan.recomputation {
        lines.push(format!("Gradient checkpointing: {recomputation}"));
    }
    lines.push(plan.train_seconds.map_or(
        "Time: it can be measured only on devices that hold the model".to_owned(),
        |seconds| {
            let speed = plan.tokens as f64 / seconds;
            format!(
                "Time: about {}, at {speed:.0} tokens/s, without loading, evaluating and saving",
                duration(seconds)
            )
        },
    ));
    lines.push(match &plan.shortfall {
        Some(shortfall) => format!("It does not fit: {shortfall}\nhint: {}", plan.changes),
        None if plan.measures.is_empty() => "It fits.".to_owned(),
        None => format!("It fits, with the same updates: {}.", plan.measures.join("; ")),
    });
    print(format_args!("{}\n", lines.join("\n")))
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} minutes", seconds / 60.0),
        ..172_800.0 => format!("{:.1} hours", seconds / 3600.0),
        _ => HumanDuration(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)).to_string(),
    }
}

fn memory_table(loads: &[Load]) -> Vec<String> {
    let titles =
        ["device", "holds", "weights", "adapters", "optimizer", "activations", "logits", "total", "limit"];
    let row = |load: &Load| {
        let Footprint { weights, adapters, optimizer, activations, logits } = load.footprint;
        let [weights, adapters, optimizer, activations, logits, total] =
            [weights, adapters, optimizer, activations + load.scratch, logits, load.total()]
                .map(|bytes| Bytes(bytes).to_string());
        let limit = load.limit.map_or("none".to_owned(), |limit| Bytes(limit).to_string());
        [
            load.device.clone(),
            load.holds.clone(),
            weights,
            adapters,
            optimizer,
            activations,
            logits,
            total,
            limit,
        ]
    };
    aligned(&Vec::from_iter([titles.map(String::from)].into_iter().chain(loads.iter().map(row))), 2..9)
}
