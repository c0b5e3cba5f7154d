//! What follows a run's last step, whoever started it: the sample answers, and then the report. The adapter is
//! safe by now, so a failure here is only a warning.

use std::path::PathBuf;

use crate::adapter::Adapter;
use crate::data::Sample;
use crate::error::Result;
use crate::generate::{Generator, Request, Sampling};
use crate::report;
use crate::run::report_inputs::{self, Reply, SampleAnswers};
use crate::train::{Finished, Replica};

/// An answer may be twice as long as the data's, within these bounds.
const MIN_ANSWER_TOKENS: usize = 32;
const MAX_ANSWER_TOKENS: usize = 96;

/// The sample answers as they are generated, for a terminal to show.
#[derive(Clone, Copy)]
pub enum SampleEvent<'a> {
    /// The base model begins its answer to this prompt.
    BaseStarted {
        prompt: &'a str,
    },
    AdapterStarted,
    Text(&'a str),
    /// The answer has ended, by itself or at a limit of so many tokens.
    Ended {
        cut_at: Option<usize>,
    },
}

/// Returns the report's path, if it could be written.
pub fn finish(finished: &Finished, mut on_event: impl FnMut(SampleEvent)) -> Option<PathBuf> {
    let job = finished.replica.job;
    let run = &job.recipe.train.output_dir;
    if let Some(sample) = &job.eval.sample {
        let answers = sample_answers(finished, sample, &mut on_event);
        if let Err(error) = answers.and_then(|answers| report_inputs::write(run, &answers)) {
            tracing::warn!("the report will lack the sample answers: {}", error.cause());
        }
    }
    report::leave(run)
}

/// Answers a held-out prompt without and with the adapter that the run ends with.
fn sample_answers(
    finished: &Finished,
    sample: &Sample,
    on_event: &mut impl FnMut(SampleEvent),
) -> Result<SampleAnswers> {
    let replica @ Replica { job, model, .. } = finished.replica;
    let best = finished.best.as_ref().map(|best| model.adopt(best)).transpose()?;
    let adapter = best.as_ref().unwrap_or(replica.adapter);
    let prompt = sample.question.trim_end();

    on_event(SampleEvent::BaseStarted { prompt });
    // Where the initialization has changed the base's weights, it takes an adapter to undo that.
    let before = reply(replica, model.restoring(&job.base, adapter)?.as_ref(), sample, on_event)?;
    on_event(SampleEvent::AdapterStarted);
    let after = reply(replica, Some(adapter), sample, on_event)?;

    let stops = job.tokenizer.stop_tokens();
    let expected = sample.answer.split(|token| stops.contains(token)).next().unwrap_or_default();
    let mut expected = job.tokenizer.decode(expected)?;
    if let Some(at) = job.tokenizer.closer(&job.train.prompting).and_then(|closer| expected.find(&closer)) {
        expected.truncate(at);
    }
    Ok(SampleAnswers { prompt: prompt.to_owned(), expected, before, after })
}

fn reply(
    replica: Replica,
    adapter: Option<&Adapter>,
    sample: &Sample,
    on_event: &mut impl FnMut(SampleEvent),
) -> Result<Reply> {
    let wanted =
        if sample.answer.is_empty() { replica.job.recipe.sampled_length() } else { 2 * sample.answer.len() };
    let limit = wanted.clamp(MIN_ANSWER_TOKENS, MAX_ANSWER_TOKENS);
    let tokenizer = &replica.job.tokenizer;
    let stops = Vec::from_iter(tokenizer.closer(&replica.job.train.prompting));
    let request = Request {
        adapter,
        tokenizer,
        prompt: sample.prompt.clone(),
        sampling: Sampling::default(),
        limit,
        stops,
    };
    let answer = Generator::new(replica.model, None)?.answer(request, |piece| {
        on_event(SampleEvent::Text(piece));
        Ok(())
    })?;
    on_event(SampleEvent::Ended { cut_at: if answer.stopped { None } else { Some(limit) } });
    Ok(Reply { text: answer.text, stopped: answer.stopped })
}
