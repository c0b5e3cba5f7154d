//! `peft eval`

mod subject;

use std::path::Path;
use std::sync::atomic::AtomicBool;

use serde_json::json;

use self::subject::Target;
use super::console::{print, rows_bar};
use super::recipe_args::RecipeArgs;
use crate::adapter::Adapter;
use crate::config::{QUANT_KEY, Quant, Recipe};
use crate::data::Loader;
use crate::error::{Error, Result};
use crate::model::{Base, Model};
use crate::run::bundle::Bundle;
use crate::run::metrics::{Evaluation, joined};
use crate::score::{Answering, Comparison};
use crate::train::distributed::Rendezvous;
use crate::train::graders_of;
use crate::train::sampler::Policy;
use crate::train::task::{self, Scorer, objective_of};

/// The policy that the run started from, where that is not the model without its adapter.
fn reference_of(recipe: &Recipe, base: &Base, adapter: Option<&Adapter>) -> Result<Option<Adapter>> {
    let Some(folder) = &recipe.lora.init_from else {
        return adapter.map_or(Ok(None), Adapter::initial_adapter);
    };
    let start = Adapter::load(folder, &base.architecture.modules())?;
    let decomposition = |adapter: &Adapter| Some(adapter.settings.init).filter(|init| init.decomposes());
    if decomposition(&start) != adapter.and_then(decomposition) {
        let cause = "needs other base weights than what is evaluated: only one of them has a PiSSA or LoftQ initialization";
        return Err(recipe.error("lora.init_from", cause, "give --from an adapter that was trained from it"));
    }
    Ok(Some(start))
}

pub fn run(arguments: &RecipeArgs, from: Option<&Path>, as_json: bool) -> Result<()> {
    let mut target = subject::open(arguments, from)?;
    let bundle = &mut target.bundle;
    bundle.base.open_teacher(&mut bundle.recipe)?;
    let may_choose = !bundle.recipe.is_set(QUANT_KEY) && !bundle.base.is_prequantized;
    let Findings { evaluation: found, comparison } = match evaluate(&target) {
        Err(error) if error.is_out_of_memory() && may_choose && target.bundle.base.quant == Quant::Int8 => {
            tracing::info!("`{QUANT_KEY}` is \"nf4\": the model does not fit with int8");
            target.bundle.base.set_quant(Quant::Nf4);
            evaluate(&target)?
        }
        outcome => outcome?,
    };
    let subject = target.bundle.subject();
    if as_json {
        let mut line = joined(json!(found), json!({ "evaluated": subject }));
        if let Some(comparison) = comparison {
            line["comparison"] = json!(comparison);
        }
        return print(format_args!("{line}\n"));
    }
    for (name, value) in &found.0 {
        match value.as_f64() {
            Some(number) => print(format_args!("{name} {number:.4}\n"))?,
            None => print(format_args!("{name} {value}\n"))?,
        }
    }
    print(format_args!("evaluated {subject}\n"))?;
    comparison.map_or(Ok(()), |comparison| print(format_args!("\n{comparison}")))
}

struct Findings {
    evaluation: Evaluation,
    /// There is one where an adapter's answers are scored.
    comparison: Option<Comparison>,
}

fn evaluate(target: &Target) -> Result<Findings> {
    let Bundle { recipe, base, tokenizer, adapter, task: served, classes, .. } = &target.bundle;
    let asked = recipe.train.task;
    if served.writes_text() && !asked.writes_text() {
        let cause = format!("is {asked}, but the model has no head for that");
        return Err(recipe.error("train.task", cause, "give a trained one with --from"));
    }
    if !served.writes_text() && asked != *served {
        return Err(recipe.error(
            "train.task",
            "does not suit the model's head",
            format!("set it to {served}"),
        ));
    }
    base.check_task(recipe)?;
    if !recipe.data.has_eval() {
        return Err(Error::input("there are no held-out rows to evaluate on", "give some with --data PATH"));
    }

    let loader = Loader::new(recipe, tokenizer, &base.architecture)?;
    let loader = if classes.is_empty() { loader } else { loader.with_classes(classes.clone()) };
    let is_balanced = recipe.train.balances_classes();
    let (objective, eval) = if is_balanced || recipe.data.eval_fraction.is_some() {
        let [train, eval] = loader.both()?;
        target.check_same_rows(&train, &eval)?;
        (objective_of(recipe, base, if is_balanced { &train } else { &eval })?, eval)
    } else {
        let eval = loader.eval()?;
        (objective_of(recipe, base, &eval)?, eval)
    };
    let reference =
        if objective.has_reference_model() { reference_of(recipe, base, adapter.as_ref())? } else { None };

    task::distill::check(recipe, base, tokenizer, &[&eval])?;
    let graders = &graders_of(recipe, &*objective, &[&eval])?;

    let answered = eval
        .questions
        .iter()
        .map(|question| question.prompt.len().saturating_add(recipe.score.max_new_tokens));
    let longest =
        answered.max().unwrap_or(0).min(base.architecture.context_length()).max(eval.examples.longest());
    let (model, adapter) = Model::for_inference(recipe, base, adapter.as_ref(), longest)?;
    let reference = reference.map(|reference| model.adopt(&reference)).transpose()?;
    let scorer = Scorer {
        objective: &*objective,
        model: &model,
        adapter: adapter.as_ref(),
        reference: reference.as_ref(),
    };
    let batch_size = recipe.train.per_device_eval_batch_size;
    // There is nothing to save, so a signal ends the command at once.
    let stop = &AtomicBool::new(false);
    let alone = Rendezvous::new(1);
    let policy = Policy { recipe, tokenizer, graders, scorer, data: &eval, group: &alone.member(0) };
    let evaluation = policy.evaluate(&Vec::from_iter(0..eval.examples.len()), batch_size, stop)?;
    let mut evaluation = evaluation.ok_or_else(|| Error::failure("the evaluation was stopped"))?;
    if eval.questions.is_empty() {
        return Ok(Findings { evaluation, comparison: None });
    }

    let answering = Answering { model: &model, tokenizer, settings: &recipe.score, data: &eval, stop };
    graders.start()?;
    let grade = |name: &str, adapter: Option<&Adapter>| {
        tracing::info!("scoring {name}'s answers to {} prompts", eval.questions.len());
        let bar = rows_bar(eval.questions.len());
        let completions = answering.answer(adapter, &Vec::from_iter(&*eval.questions), || bar.inc(1));
        bar.finish_and_clear();
        graders.grade(&*eval.questions, completions?, stop)
    };
    let grades = grade(if adapter.is_some() { "the adapter" } else { "the model" }, adapter.as_ref())?;
    evaluation.add_scores(grades.metrics());
    let mut comparison = None;
    if let Some(adapter) = &adapter {
        let of_base = grade("the base model", model.restoring(base, adapter)?.as_ref())?;
        comparison = Some(Comparison::new(&eval.questions, [&of_base, &grades], &recipe.train));
    } else if grades.cut_count() > 0 {
        tracing::warn!(
            "{} answers were cut before their end; see `score.max_new_tokens`",
            grades.cut_count()
        );
    }
    graders.finish()?;
    Ok(Findings { evaluation, comparison })
}
