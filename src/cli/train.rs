//! `peft train`

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use indicatif::HumanCount;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::console::{TrainingDisplay, print, shell_word};
use super::generate::print_answer;
use crate::config::Recipe;
use crate::data::Sample;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::train::{Existing, Job, Outcome};

const STOPPED: u8 = 130;

pub fn run(recipe: Recipe, existing: Existing) -> Result<ExitCode> {
    let job = Job::prepare(recipe, existing)?;
    let model = Model::load_checked(&job.base)?;
    introduce(&job, &model);
    let mut display = TrainingDisplay::new(&model);
    let outcome = job.run(&model, &mut display, &*stop_on_signals()?)?;
    let losses = display.losses;
    drop(display);
    let Outcome::Finished(progress) = outcome else {
        tracing::info!("stopped; add --resume to the same command to carry on");
        return Ok(STOPPED.into());
    };

    print(format_args!("Trained {} steps in {:.0} s", progress.step, progress.seconds))?;
    losses.iter().try_for_each(|[first, last]| print(format_args!("; loss {first:.4} → {last:.4}")))?;
    progress
        .evaluation
        .iter()
        .try_for_each(|found| print(format_args!("; eval_loss {:.4}", found.eval_loss)))?;
    let folder = shell_word(&job.recipe.train.output_dir);
    print(format_args!("\nThe adapter is in {folder}; try it with: peft generate --from {folder}\n"))?;
    job.eval.sample.iter().try_for_each(|sample| compare_answers(&job, &model, sample))?;
    Ok(ExitCode::SUCCESS)
}

/// The first signal asks for a checkpoint after this step; a second one ends the program at once.
fn stop_on_signals() -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, stop.clone()).map_err(Error::failure)?;
        signal_hook::flag::register(signal, stop.clone()).map_err(Error::failure)?;
    }
    Ok(stop)
}

fn introduce(job: &Job, model: &Model) {
    let (place, recipe) = (&model.place, &job.recipe);
    let quant = format!("{:?}", recipe.model.quant).to_lowercase();
    tracing::info!(
        "model: {} ({}), quantization {quant}",
        recipe.model.name_or_path,
        model.architecture.family
    );
    tracing::info!("device: {}, {}, {}", place.name(), place.hardware(), place.kernels());
    tracing::info!(
        "adapter: rank {}, {} weights",
        recipe.lora.r,
        HumanCount(job.adapter.trained_weights() as u64)
    );
    let examples = &job.train.examples;
    let (tokens, trained) = examples
        .iter()
        .fold((0, 0), |(all, trained), row| (all + row.tokens.len(), trained + row.targets().count()));
    tracing::info!(
        "data: {} rows, {} tokens, {:.0}% of them trained; {} steps of {} rows",
        examples.len(),
        HumanCount(tokens as u64),
        100.0 * trained as f64 / tokens as f64,
        job.schedule().steps,
        recipe.train.rows_a_step().min(examples.len()),
    );
}

fn compare_answers(job: &Job, model: &Model, sample: &Sample) -> Result<()> {
    let limit = (2 * sample.answer.len()).clamp(32, 96);
    print(format_args!("\nA held-out prompt:\n{}\n", sample.question.trim_end()))?;
    for (heading, adapter) in
        [("Before, the base model", None), ("After, with the adapter", Some(&job.adapter))]
    {
        print(format_args!("\n{heading}:\n"))?;
        if !print_answer(model, adapter, &job.tokenizer, &sample.prompt, limit)? {
            print(format_args!("[cut at {limit} tokens]\n"))?;
        }
    }
    Ok(())
}
