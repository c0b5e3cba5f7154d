//! The settings that suit a data set.

use serde_json::{Value, json};

use super::draft::Draft;
use crate::config::{Metric, Recipe, Task};
use crate::data::{Survey, labels};

/// A smaller set has no rows to spare for an evaluation.
const FEWEST_ROWS_TO_HOLD_OUT: usize = 10;
/// A tenth is held out, up to this many. Scoring generates an answer to each, twice.
const MOST_HELD_OUT: usize = 200;
/// Below this many rows, one epoch at the default rate is too few steps. `docs/defaults.md` has the measurements.
const FEW_ROWS: usize = 1000;
/// An answer of more words is seldom matched exactly, even by a good model.
const SHORT_ANSWER_WORDS: usize = 6;
const MOST_NEW_TOKENS: usize = 512;

/// What `given` sets wins over what is proposed.
pub fn draft(given: &Recipe, survey: &Survey) -> Draft {
    let entries = given.entries();
    let mut draft = Draft::default();
    let model =
        if given.is_set("model.name_or_path") { &given.model.name_or_path } else { small_model(survey.task) };
    draft.set("model.name_or_path", model, "a Hub id or a folder");
    draft.set("model.quant", "auto", "int8 where it fits, else nf4; or fp4, none");
    draft.set("lora.r", given.lora.r, "to try several: peft sweep --ranks 4,16,64 --output runs/sweep");
    draft.set("lora.lora_alpha", given.lora.lora_alpha, "");
    draft.set("train.task", survey.task, "");
    draft.set("train.output_dir", &given.train.output_dir, "");

    let train = match &entries["data.train"] {
        Value::Array(sources) if sources.len() == 1 => &sources[0],
        sources => sources,
    };
    draft.set("data.train", train, "a file, a glob, a folder, a Hub data set, or a list of them");
    for (key, value) in &survey.settings {
        draft.set(key, value, "guessed from the columns");
    }
    let evaluates = given.data.has_eval() || hold_out(&mut draft, train, survey);
    set_schedule(&mut draft, survey);
    if survey.task == Task::Distill && !given.is_set("model.name_or_path") {
        draft.set(
            "train.teacher",
            "HuggingFaceTB/SmolLM2-360M-Instruct",
            "it must have the model's tokenizer",
        );
    }
    let is_graded = given.is_set("score.metrics") || given.is_set("score.command");
    if !is_graded && !survey.answers.is_empty() && (evaluates || survey.task == Task::Grpo) {
        set_scores(&mut draft, &survey.answers);
    }

    for (key, value) in entries.iter().filter(|(key, _)| given.is_set(key) && *key != "data.train") {
        draft.set(key, value, "");
    }
    draft
}

fn small_model(task: Task) -> &'static str {
    match task {
        Task::Classify | Task::Regress | Task::MultiLabel | Task::TokenClassify => {
            "distilbert/distilbert-base-uncased"
        }
        Task::Embed => "sentence-transformers/all-MiniLM-L6-v2",
        _ => "HuggingFaceTB/SmolLM2-135M-Instruct",
    }
}

/// Returns whether there are rows to evaluate on.
fn hold_out(draft: &mut Draft, train: &Value, survey: &Survey) -> bool {
    if survey.has_eval_split && train.is_string() {
        let source = json!({ "path": train, "max_rows": MOST_HELD_OUT });
        let comment = "its validation or test split";
        // The first rows of a classifier's set may all be of one class, and all its rows are quick to evaluate.
        draft.set("data.eval", if survey.task.writes_text() { &source } else { train }, comment);
        return true;
    }
    if survey.rows < FEWEST_ROWS_TO_HOLD_OUT {
        return false;
    }
    let share = (MOST_HELD_OUT as f64 / survey.rows as f64).min(0.1);
    let rounded: f64 = format!("{share:.0e}").parse().unwrap_or(share);
    draft.set("data.eval_fraction", rounded, "held out, to tell whether it has learned");
    true
}

fn set_schedule(draft: &mut Draft, survey: &Survey) {
    if matches!(survey.task, Task::Sft | Task::Orpo | Task::Distill) && survey.rows < FEW_ROWS {
        draft.set("train.num_train_epochs", 3, "for so few rows; 1 suits many thousands");
        draft.set("train.learning_rate", 6e-4, "high, for so few rows; 2e-4 suits thousands");
    }
}

fn set_scores(draft: &mut Draft, answers: &[String]) {
    let comment = "judges generated answers: exact_match, number, json, bleu or rouge_l; [] for none";
    draft.set("score.metrics", [metric_for(answers)], comment);
    // Digits and rare words take a token for every byte or two.
    let longest = answers.iter().map(String::len).max().unwrap_or(0);
    let tokens = (longest / 2 + 16).next_power_of_two().min(MOST_NEW_TOKENS);
    draft.set("score.max_new_tokens", tokens, "the longest answer");
}

fn metric_for(answers: &[String]) -> Metric {
    let most = |holds: &dyn Fn(&str) -> bool| {
        10 * answers.iter().filter(|one| holds(one)).count() >= 9 * answers.len()
    };
    // GSM8K and its kin end a worked answer with its number.
    let is_number =
        |answer: &String| labels::number(answer.rsplit("####").next().unwrap_or_default().trim()).is_some();
    let is_json = |answer: &String| {
        serde_json::from_str::<Value>(answer).is_ok_and(|one| one.is_object() || one.is_array())
    };
    // ROUGE-L sees only ASCII's letters and digits.
    let is_latin = |answer: &str| 2 * answer.chars().filter(char::is_ascii).count() > answer.chars().count();
    if answers.iter().all(is_number) {
        Metric::Number
    } else if answers.iter().all(is_json) {
        Metric::Json
    } else if most(&|answer| is_latin(answer) && answer.split_whitespace().count() <= SHORT_ANSWER_WORDS) {
        Metric::ExactMatch
    } else if most(&is_latin) {
        Metric::RougeL
    } else {
        Metric::Bleu
    }
}
