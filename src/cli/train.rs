//! `peft train`

use std::process::ExitCode;

use indicatif::HumanCount;

use super::console::{self, DeferringPrinter, STOPPED, TrainingDisplay, report_error, status_of};
use super::profile::Profiler;
use super::recipe_args::RunArgs;
use super::signals::{SAVING_A_STEP, Signals};
use super::table::aligned;
use crate::config::Bytes;
use crate::error::{Error, Result, counted};
use crate::files::shell_word;
use crate::finish::{SampleEvent, finish};
use crate::run::Existing;
use crate::run::verdict::{self, Change};
use crate::train::distributed::{self, LaunchedGroup, ProcessGroup};
use crate::train::{self, Claim, ClaimedJob, Finished, Outcome, RunningJob};

pub fn run(arguments: &RunArgs, existing: Existing, profiles: bool) -> Result<ExitCode> {
    let signals = Signals::catch()?;
    let prepare = |ranks: Option<&dyn LaunchedGroup>| train::prepare(arguments.recipe()?, existing, ranks);
    let Some(ranks) = distributed::join()? else {
        return carry_out(prepare(None)?, None, signals, profiles).map(ExitCode::from);
    };
    let group: &dyn ProcessGroup = &*ranks;
    if !group.is_leader() {
        console::log_only_errors();
    }
    let report_at_rank = |error: Error| {
        report_error(if group.is_leader() { error } else { error.at(format!("rank {}", group.rank())) })
    };
    // All ranks are likely to meet the same bad input, so only the first that has failed prints its message.
    let prepared = prepare(Some(&*ranks));
    let statuses = group.gather(&prepared.as_ref().err().map(status_of))?;
    let first_failure = statuses.iter().enumerate().find_map(|(rank, status)| Some((rank, (*status)?)));
    let status = match (prepared, first_failure) {
        (Ok(claim), None) => match carry_out(claim, Some(group), signals, profiles) {
            Ok(status) => status,
            Err(error) => ranks.abort(report_at_rank(error)),
        },
        (Err(error), Some((rank, _))) if rank == group.rank() => report_at_rank(error),
        (_, failure) => failure.map_or(1, |(_, status)| status),
    };
    ranks.finish();
    Ok(status.into())
}

/// Returns the exit status.
fn carry_out(claim: Claim, ranks: Option<&dyn ProcessGroup>, signals: Signals, profiles: bool) -> Result<u8> {
    // Only the leader knows whether the run is finished, and it tells the others.
    let mut is_finished = matches!(claim, Claim::AlreadyFinished(_));
    if let Some(group) = ranks {
        is_finished = group.gather(&is_finished)?[0];
    }
    let claimed = match claim {
        Claim::AlreadyFinished(folder) => {
            tracing::info!("the run in {} is finished already: no step remains", folder.display());
            return verdict::announce_stored(&folder).map(|()| 0);
        }
        Claim::Ready(_) if is_finished => return Ok(0),
        Claim::Ready(claimed) => *claimed,
    };
    introduce(&claimed);
    let models = claimed.load_models()?;
    let running = RunningJob::new(claimed, &models)?;

    let is_leader = ranks.is_none_or(|group| group.is_leader());
    let mut display = TrainingDisplay::new(&models[0]);
    if profiles && is_leader {
        display.profiler = Some(Profiler::new(&models[0].placement.devices));
    }
    let signals = signals.defer(SAVING_A_STEP)?;
    let outcome = running.train(ranks, &mut display, &signals.stop)?;
    let course = display.course;
    let profiler = display.profiler.take();
    drop(display);
    drop(signals);
    if let Some(profiler) = profiler {
        tracing::info!("{}", profiler.tables());
    }

    let Outcome::Finished(finished) = outcome else {
        tracing::info!("stopped; add --resume to the same command to carry on");
        return Ok(STOPPED);
    };
    if is_leader {
        conclude(&finished, course)?;
    }
    finished.comparison.map(|_| 0)
}

/// Prints the result, and the sample answers as they come. `course` is that of the steps of this process.
fn conclude(finished: &Finished, course: Option<(&str, [f64; 2])>) -> Result<()> {
    let job = finished.replica.job;
    let progress = &finished.progress;
    let mut out = DeferringPrinter::default();
    if finished.has_trained {
        out.print(format_args!("Trained {} in {:.0} s", counted(progress.step, "step"), progress.seconds));
    } else {
        out.print(format_args!("No step remains: the run has made its {}", progress.step));
    }
    if let Some((name, [first, last])) = course {
        out.print(format_args!("; {name} {first:.4} → {last:.4}"));
    }
    if let Some(evaluation) = &progress.evaluation {
        out.print(format_args!("; {}", evaluation.headline()));
    }
    let folder = shell_word(&job.recipe.train.output_dir);
    let command = if job.recipe.train.task.writes_text() {
        format!("generate --from {folder}")
    } else {
        format!("predict --from {folder} --input FILE")
    };
    out.print(format_args!("\nThe adapter is in {folder}"));
    if finished.verdict.as_ref().is_none_or(|verdict| verdict.change == Change::Better) {
        out.print(format_args!("; try it with: peft {command}"));
    }
    out.print("\n");

    let report = finish(finished, |event| match event {
        SampleEvent::BaseStarted { prompt } => {
            out.print(format_args!("\nA held-out prompt:\n{prompt}\n\nBefore, the base model:\n"));
        }
        SampleEvent::AdapterStarted => out.print("\nAfter, with the adapter:\n"),
        SampleEvent::Text(piece) => out.print(piece),
        SampleEvent::Ended { cut_at: None } => out.print("\n"),
        SampleEvent::Ended { cut_at: Some(limit) } => out.print(format_args!("\n[cut at {limit} tokens]\n")),
    });
    if let Ok(Some(comparison)) = &finished.comparison {
        out.print(format_args!("\n{comparison}"));
    }
    if let Some(report) = report {
        tracing::info!("report: {}", report.display());
    }
    // The verdict comes last, where it is seen.
    if let Some(verdict) = &finished.verdict {
        verdict.announce(&job.recipe.train.output_dir)?;
    }
    out.close()
}

/// A line for each device of this process.
fn device_table(ClaimedJob { job, placements, .. }: &ClaimedJob) -> Vec<String> {
    let rows = placements.iter().flat_map(|placement| {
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

fn introduce(claimed: &ClaimedJob) {
    let ClaimedJob { job, adapter, .. } = claimed;
    let recipe = &job.recipe;
    let quant = format!("{:?}", job.base.quant).to_lowercase();
    tracing::info!(
        "model: {} ({}), quantization {quant}",
        recipe.model.name_or_path,
        job.base.architecture.family.model_type
    );
    if let Some(teacher) = job.base.teacher() {
        tracing::info!("teacher: {} {}", teacher.files.name(), teacher.as_held());
    }
    for line in device_table(claimed) {
        tracing::info!("  {line}");
    }
    tracing::info!(
        "adapter: rank {}, {} weights",
        recipe.lora.r,
        HumanCount(adapter.trained_weights() as u64)
    );
    if let Some(replicas @ 2..) = recipe.train.data_parallel.0 {
        let size = recipe.train.per_device_train_batch_size;
        let accumulation = recipe.train.gradient_accumulation_steps;
        let total = recipe.train.rows_a_step();
        tracing::info!(
            "total batch: {total} rows = {replicas} replicas × {size} rows × {accumulation} micro-batches"
        );
    }
    tracing::info!("{}", job.train.check());
    let units = match recipe.train.group_size() {
        _ if job.train.packs.is_some() => "packs".to_owned(),
        1 => "rows".to_owned(),
        answers => format!("prompts, with {answers} answers to each"),
    };
    let steps = job.schedule().steps;
    tracing::info!(
        "{} of {} {units}",
        counted(steps, "step"),
        recipe.train.units_a_step().min(job.train.units())
    );
    if steps < verdict::FEW_STEPS && recipe.train.max_steps < 0 {
        tracing::warn!("a model learns little in so few steps; {}", verdict::more_steps(&recipe.train));
    }
}
