//! `peft combine`

use std::path::PathBuf;

use clap::Args;

use super::console::print;
use super::overrides::overrides;
use crate::adapter::{Residual, Sum};
use crate::config::MAX_RANK;
use crate::error::{Error, Result};
use crate::export::combine::{check_output, combine};
use crate::run::combined::Source;
use crate::sweep::winner_or_self;

#[derive(Args)]
pub struct CombineArgs {
    /// Runs, checkpoints, sweeps or PEFT adapters of one base
    #[arg(long, value_name = "DIR", required = true, num_args = 1..)]
    from: Vec<PathBuf>,
    /// One for each adapter; a negative one subtracts [default: equal weights that add up to 1]
    #[arg(long, value_name = "W1,W2", value_delimiter = ',', allow_hyphen_values = true)]
    weights: Vec<f64>,
    /// Cut each module's update to this rank, and report the error [default: the exact sum, whose ranks add up]
    #[arg(long, value_name = "R", value_parser = clap::value_parser!(u16).range(1..=MAX_RANK as i64))]
    rank: Option<u16>,
    /// The folder to create
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    /// Change a model setting of all adapters, such as model.name_or_path=FOLDER
    #[arg(long, value_name = "model.KEY=VALUE")]
    set: Vec<String>,
}

pub fn run(arguments: &CombineArgs) -> Result<()> {
    let weights = weights_of(arguments)?;
    check_output(&arguments.output)?;
    let mut sources = Vec::new();
    for (folder, weight) in arguments.from.iter().zip(weights) {
        if weight == 0.0 {
            tracing::info!("{} has the weight 0, and is left out", folder.display());
            continue;
        }
        let source =
            Source::open(&winner_or_self(folder.clone()), weight, overrides(&arguments.set, &["model."])?)?;
        tracing::info!("adding {} × {}", weight as f32, source.bundle.subject());
        sources.push(source);
    }
    let sum = combine(&sources, arguments.rank.map(usize::from), &arguments.output)?;
    print(format_args!("wrote {}\n{}\n", arguments.output.display(), summary(&sum)))
}

fn weights_of(CombineArgs { from, weights, .. }: &CombineArgs) -> Result<Vec<f64>> {
    if weights.is_empty() {
        return Ok(vec![1.0 / from.len() as f64; from.len()]);
    }
    if weights.len() != from.len() {
        let cause = format!("--weights has {}, but --from has {}", weights.len(), from.len());
        return Err(Error::input(cause, "give one weight for each adapter, with commas between them"));
    }
    if let Some(weight) = weights.iter().find(|weight| !weight.is_finite()) {
        return Err(Error::input(format!("--weights has {weight}"), "give finite numbers, such as 0.7,0.3"));
    }
    if weights.iter().all(|weight| *weight == 0.0) {
        return Err(Error::input("all --weights are 0", "give at least one adapter another weight"));
    }
    Ok(weights.clone())
}

fn summary(Sum { ranks, residuals, .. }: &Sum) -> String {
    let lowest = ranks.iter().copied().min().unwrap_or(0);
    let highest = ranks.iter().copied().max().unwrap_or(0);
    let rank =
        if lowest == highest { format!("rank {lowest}") } else { format!("ranks {lowest} to {highest}") };
    let worst = residuals.iter().max_by(|a, b| a.1.relative().total_cmp(&b.1.relative()));
    match worst.filter(|(_, residual)| residual.relative() > 0.0) {
        None => format!("{rank}: the exact sum"),
        Some((path, worst)) => format!(
            "{rank}: relative error {:.2}% overall, and {:.2}% in the worst module, {path}",
            100.0 * Residual::total(residuals.iter().map(|(_, residual)| *residual)).relative(),
            100.0 * worst.relative(),
        ),
    }
}
