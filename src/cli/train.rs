//! `peft train`

use std::process::ExitCode;

use indicatif::HumanCount;

use super::args::RecipeArgs;
use super::console::{self, TrainingDisplay, print};
use super::profile::Profiler;
use super::signals::Signals;
use super::table::aligned;
use super::{report, status_of};
use crate::adapter::Adapter;
use crate::config::Bytes;
use crate::data::Sample;
use crate::error::{Error, Result};
use crate::files::shell_word;
use crate::generate::Sampling;
use crate::generate::{Answer, Generator};
use crate::run::report_inputs::{self, SampleAnswers, When};
use crate::train::distributed::{self, LaunchedGroup, ProcessGroup};
use crate::train::{self, Existing, Job, Outcome};

const STOPPED: u8 = 130;

pub fn run(arguments: &RecipeArgs, existing: Existing, profiles: bool) -> Result<ExitCode> {
    let prepare = |ranks: Option<&dyn LaunchedGroup>| Job::prepare(arguments.recipe()?, existing, ranks);
    let Some(ranks) = distributed::join()? else {
        let (job, start) = prepare(None)?;
        return carry_out(&job, start, None, profiles).map(ExitCode::from);
    };
    let group: &dyn ProcessGroup = &*ranks;
    if !group.is_leader() {
        console::log_only_errors();
    }
    // All ranks are likely to meet the same bad input, and one message is enough.
    let prepared = prepare(Some(&*ranks));
    let statuses = group.gather(&prepared.as_ref().err().map(status_of))?;
    let failure = statuses.iter().enumerate().find_map(|(rank, status)| Some((rank, (*status)?)));
    let at_rank =
        |error: Error| if group.is_leader() { error } else { error.at(format!("rank {}", group.rank())) };
    let status = match (prepared, failure) {
        (Ok((job, start)), None) => carry_out(&job, start, Some(group), profiles)
            .unwrap_or_else(|error| ranks.abort(report(at_rank(error)))),
        (Err(error), Some((rank, _))) if rank == group.rank() => report(at_rank(error)),
        (_, failure) => failure.map_or(1, |(_, status)| status),
    };
    ranks.finish();
    Ok(status.into())
}

/// Returns the exit status.
fn carry_out(job: &Job, start: Adapter, ranks: Option<&dyn ProcessGroup>, profiles: bool) -> Result<u8> {
    // The leader knows: another machine may not have the folder.
    if ranks.map_or(Ok(job.is_finished), |group| group.gather(&job.is_finished).map(|all| all[0]))? {
        tracing::info!("the run in {} is finished already", job.recipe.train.output_dir.display());
        return Ok(0);
    }
    introduce(job, &start);
    let models = job.load_models()?;
    let replicas = job.replicas(&models, start)?;
    let (mut display, signals) = (TrainingDisplay::new(&models[0]), Signals::catch()?);
    let leads = ranks.is_none_or(|group| group.is_leader());
    display.profiler = (profiles && leads).then(|| Profiler::new(&models[0].placement.devices));
    let outcome = train::train(&replicas, ranks, &mut display, &signals.stop)?;
    let (losses, profiler) = (display.losses, display.profiler.take());
    drop((display, signals));
    profiler.iter().for_each(|profiler| tracing::info!("{}", profiler.tables()));
    let Outcome::Finished(progress, best) = outcome else {
        tracing::info!("stopped; add --resume to the same command to carry on");
        return Ok(STOPPED);
    };
    if !leads {
        return Ok(0);
    }

    let run = &job.recipe.train.output_dir;
    let conclude = || {
        print(format_args!("Trained {} steps in {:.0} s", progress.step, progress.seconds))?;
        losses.iter().try_for_each(|[first, last]| print(format_args!("; loss {first:.4} → {last:.4}")))?;
        progress.evaluation.iter().try_for_each(|found| print(format_args!("; {}", found.headline())))?;
        let folder = shell_word(run);
        let command = if job.train.classes.is_empty() {
            format!("generate --from {folder}")
        } else {
            format!("predict --from {folder} --input FILE")
        };
        print(format_args!("\nThe adapter is in {folder}; try it with: peft {command}\n"))?;
        SampleAnswers::of(&replicas[0], best.as_deref(), answer_aloud)
    };
    // The page is written even if nobody reads what is printed.
    let answers = conclude();
    if let Ok(Some(answers)) = &answers {
        report_inputs::write(run, answers).unwrap_or_else(report_inputs::warn_of_loss);
    }
    crate::report::leave(run).iter().for_each(|page| tracing::info!("report: {}", page.display()));
    answers.map(|_| 0)
}

/// A line for each device of this process.
fn device_table(job: &Job) -> Vec<String> {
    let rows = job.placements.iter().flat_map(|placement| {
        placement.devices.iter().map(move |device| {
            let weights =
                job.base.weight_bytes(placement.parts_on(device), job.base.quant, device.on_gpu_as());
            let limit = device.limit().map_or(String::new(), |limit| format!(" of {}", Bytes(limit)));
            let runs = format!("{}, {}", device.hardware(), device.kernels());
            [device.name().to_owned(), placement.describe(device), format!("{}{limit}", Bytes(weights)), runs]
        })
    });
    let rows: Vec<_> =
        [["device", "holds", "weights", "runs on"].map(String::from)].into_iter().chain(rows).collect();
    aligned(&rows, 0..0)
}

fn introduce(job: &Job, adapter: &Adapter) {
    let (recipe, quant) = (&job.recipe, format!("{:?}", job.base.quant).to_lowercase());
    tracing::info!(
        "model: {} ({}), quantization {quant}",
        recipe.model.name_or_path,
        job.base.architecture.family.model_type
    );
    device_table(job).iter().for_each(|line| tracing::info!("  {line}"));
    tracing::info!(
        "adapter: rank {}, {} weights",
        recipe.lora.r,
        HumanCount(adapter.trained_weights() as u64)
    );
    if let Some(replicas @ 2..) = recipe.train.data_parallel.0 {
        let (size, accumulation) =
            (recipe.train.per_device_train_batch_size, recipe.train.gradient_accumulation_steps);
        let total = recipe.train.rows_a_step();
        tracing::info!(
            "total batch: {total} rows = {replicas} replicas × {size} rows × {accumulation} micro-batches"
        );
    }
    tracing::info!("{}", job.train.check());
    let units = if job.train.packs.is_some() { "packs" } else { "rows" };
    tracing::info!(
        "{} steps of {} {units}",
        job.schedule().steps,
        recipe.train.rows_a_step().min(job.train.units())
    );
}

fn answer_aloud(when: When, generator: Generator, sample: &Sample) -> Result<Answer> {
    match when {
        When::Before => {
            let prompt = sample.question.trim_end();
            print(format_args!("\nA held-out prompt:\n{prompt}\n\nBefore, the base model:\n"))?;
        }
        When::After => print("\nAfter, with the adapter:\n")?,
    }
    let answer = generator.answer(&sample.prompt, Sampling::Greedy, |piece| print(piece))?;
    print("\n")?;
    if !answer.stopped {
        print(format_args!("[cut at {} tokens]\n", generator.limit))?;
    }
    Ok(answer)
}
