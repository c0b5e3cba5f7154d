//! A first look at a data set, for `peft init`: its task, what its columns mean, and what its answers are like.

mod column;
mod roles;

use serde_json::Value;

use self::roles::Roles;
use super::layout::{Content, Layout, RowReader, fitting_tasks, names};
use super::source::{self, Columns, Format, Row};
use crate::config::{Data, Recipe, RowKind, SampleBy, Source, Task};
use crate::error::Result;

/// The columns are judged by this many rows.
const SAMPLED_ROWS: usize = 1000;
const SAMPLED_LINES: usize = 20;
/// One task for each kind of row, whose reader knows that kind's headers.
const KINDS: [Task; 6] = [Task::Sft, Task::Grpo, Task::Dpo, Task::Classify, Task::TokenClassify, Task::Embed];

pub struct Survey {
    pub task: Task,
    pub rows: usize,
    /// The keys that say what the columns mean, where no known layout does.
    pub settings: Vec<(&'static str, String)>,
    /// The answers of the first rows, where a model's own could be compared with them.
    pub answers: Vec<String>,
    /// Whether the source has a validation or a test split too.
    pub has_eval_split: bool,
}

/// What `recipe` sets already is not guessed.
pub fn survey(recipe: &Recipe, source: &Source) -> Result<Survey> {
    let mut recipe = recipe.clone();
    let is_task_open = !recipe.is_set("train.task");
    if is_task_open && has_tagged_words(&recipe, source) {
        recipe.train.task = Task::TokenClassify;
    }
    let (sample, rows) = read_sample(&recipe, source)?;
    let roles = Roles::of(&sample);
    if is_task_open {
        let task = task_of_settings(&recipe.data, &sample, &roles).or_else(|| likely_task(&sample, &roles));
        recipe.train.task = task.ok_or_else(|| roles.unclear_task().at(sample[0].location.file.display()))?;
    }
    let settings = missing_settings(&recipe, &sample[0], &roles)?;
    let data = &mut recipe.data;
    for (key, template) in &settings {
        match *key {
            "data.user" => data.user = Some(template.clone()),
            "data.assistant" => data.assistant = Some(template.clone()),
            _ => {}
        }
    }
    let answers = match roles.reference(recipe.train.task) {
        Some(column) => sample.iter().map(|row| column::as_text(&row.columns, column)).collect(),
        None => answers_of(&RowReader::new(&recipe, false)?, &sample),
    };
    Ok(Survey { task: recipe.train.task, rows, settings, answers, has_eval_split: has_eval_split(source) })
}

/// The first rows that are not broken, of which there is at least one, and the number of all rows.
fn read_sample(recipe: &Recipe, source: &Source) -> Result<(Vec<Row>, usize)> {
    let mut readers = vec![RowReader::new(recipe, false)?];
    if !recipe.is_set("train.task") {
        for task in KINDS {
            let mut other = recipe.clone();
            other.train.task = task;
            readers.push(RowReader::new(&other, false)?);
        }
    }
    let is_header = |cells: &[String]| readers.iter().any(|reader| reader.is_header(cells));
    let mut sample = Vec::new();
    let mut rows = 0;
    let mut first_fault = None;
    for path in source::expand(source, "data.train")? {
        let file = path.open_for(recipe.train.row_kind())?;
        for item in source::read(&file, &recipe.data, &is_header, &mut Vec::new())? {
            let item = item?;
            rows += 1;
            if sample.len() == SAMPLED_ROWS {
                continue;
            }
            let location = source::Location { file: file.path.clone(), position: item.position };
            match item.row.parse(|_| false).and_then(|columns| readers[0].normalize_names(columns)) {
                Ok(columns) => sample.push(Row { location, columns }),
                Err(error) => first_fault = first_fault.or(Some(error.at(location))),
            }
        }
    }
    if sample.is_empty() {
        return Err(first_fault.unwrap_or_else(|| source::no_rows(source.path().as_ref())));
    }
    Ok((sample, rows.min(recipe.data.max_rows.map_or(usize::MAX, usize::from))))
}

/// Whether the source is CoNLL under the name of a plain text file, as it often is.
fn has_tagged_words(recipe: &Recipe, source: &Source) -> bool {
    let by_line = Data { sample_by: Some(SampleBy::Line), ..recipe.data.clone() };
    let first_lines = || -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for path in source::expand(source, "data.train")?.iter().take(1) {
            let file = path.open()?;
            let items = source::read(&file, &by_line, &|_| false, &mut Vec::new())?;
            for item in items.take(if file.format == Format::Plain { SAMPLED_LINES } else { 0 }) {
                lines.push(column::as_text(&item?.row.parse(|_| true)?, "text"));
            }
        }
        Ok(lines)
    };
    let is_tag = |word: &str| word == "O" || word.starts_with("B-") || word.starts_with("I-");
    let is_tagged = |line: &String| line.split_whitespace().skip(1).last().is_some_and(is_tag);
    // What is wrong with the file is reported when its rows are read.
    first_lines().is_ok_and(|lines| !lines.is_empty() && lines.iter().all(is_tagged))
}

/// The task that the user's own settings for the columns are for.
fn task_of_settings(data: &Data, sample: &[Row], roles: &Roles) -> Option<Task> {
    if data.chosen.is_some() || data.rejected.is_some() {
        Some(Task::Dpo)
    } else if data.anchor.is_some() || data.positive.is_some() {
        Some(Task::Embed)
    } else if data.assistant.is_some() || data.completion.is_some() || data.messages.is_some() {
        Some(if data.label.is_some() { Task::Kto } else { Task::Sft })
    } else if let Some(label) = &data.label {
        Some(if fitting_tasks(&sample[0].columns).contains(&Task::Distill) && roles.has_named_answer() {
            Task::Kto
        } else {
            roles.task_of(label)
        })
    } else {
        data.text.as_ref().map(|_| roles.label().map_or(Task::Sft, |label| roles.task_of(label)))
    }
}

fn likely_task(sample: &[Row], roles: &Roles) -> Option<Task> {
    let first = &sample[0].columns;
    let has = |name: &str| first.contains_key(name);
    let has_classified_text =
        names::CLASSIFIED_TEXTS.iter().any(|(first, second)| has(first) && second.is_none_or(has));
    let labelled = roles.label().filter(|_| has_classified_text || roles.labelled_text().is_some());
    let fitting = fitting_tasks(first);
    Some(match fitting {
        [] if has("input_ids") && has("label") => roles.task_of("label"),
        [] if has("input_ids") => Task::Sft,
        // A score from 1 to 5 is no mark of good and bad answers, though it may start with 1.
        [Task::Kto] if !sample.iter().all(|row| fitting_tasks(&row.columns) == fitting) => Task::Sft,
        [Task::Classify] => roles.label().map_or(Task::Classify, |label| roles.task_of(label)),
        [Task::Embed] if has("answer") => Task::Sft,
        // These fit by one column alone, and the other columns may say more.
        [] | [Task::Grpo] | [Task::Sft, Task::Distill] => match labelled {
            _ if roles.sides().is_some() => Task::Dpo,
            _ if roles.has_named_answer() => Task::Sft,
            Some(label) => roles.task_of(label),
            None if fitting == [Task::Grpo] && roles.is_plain_text() => Task::Grpo,
            None if roles.round().is_some() && !has("text") => Task::Sft,
            None if !roles.has_possible_label() && (has("text") || roles.is_plain_text()) => Task::Sft,
            None => return None,
        },
        [task, ..] => *task,
    })
}

fn missing_settings(recipe: &Recipe, first: &Row, roles: &Roles) -> Result<Vec<(&'static str, String)>> {
    let reader = RowReader::new(recipe, false)?;
    let task = recipe.train.task;
    let columns = &first.columns;
    let layout = reader.recognize(first).ok();
    let is_page = names::PAGE.iter().all(|name| columns.contains_key(*name));
    // A `text` beside a `summary` is a prompt, though it could be trained alone.
    let leaves_answer_out = layout == Some(Layout::Text) && roles.has_named_answer();
    let is_known = is_page || reader.is_header(&Vec::from_iter(columns.keys().cloned()));

    let leaves_prompt_out = layout == Some(Layout::Pair(None))
        && reader.asked.is_none()
        && roles.named_question().is_some_and(|column| lacks_text_of(columns, column));

    let mut settings = Vec::new();
    if !is_known || leaves_answer_out || leaves_prompt_out {
        settings = roles.templates(reader.kind).map_err(|error| error.at(first.location.file.display()))?;
    }
    let has_label = task.has_classes() || matches!(task, Task::Regress | Task::Kto);
    let label = reader.label_column(layout.unwrap_or(Layout::Templates), columns);
    if has_label && !columns.contains_key(label) && recipe.data.label.is_none() {
        settings.extend(roles.label().map(|column| ("data.label", column.to_owned())));
    }
    if let Some(column) = roles.reference(task).filter(|_| recipe.score.reference.is_none()) {
        settings.push(("score.reference", roles::template_of(column)));
    }
    Ok(settings)
}

/// Whether a pair's sides are texts that do not repeat what `column` has.
fn lacks_text_of(columns: &Columns, column: &str) -> bool {
    let chosen = columns.get(names::SIDES[0]).and_then(Value::as_str);
    chosen.is_some_and(|side| !side.contains(column::as_text(columns, column).trim()))
}

/// A row that cannot be read is reported when the recipe is tried.
fn answers_of(reader: &RowReader, sample: &[Row]) -> Vec<String> {
    let Ok(layout) = reader.recognize(&sample[0]) else { return Vec::new() };
    let answer = |row: &Row| {
        let content = match reader.kind {
            RowKind::Answers if reader.task != Task::Kto => reader.read(layout, &row.columns),
            RowKind::Prompts => reader.read_asked(layout, &row.columns),
            _ => return None,
        };
        match content.ok()? {
            Content::Plain { prompt, completion } if !prompt.is_empty() => Some(completion),
            Content::Chat(chat) => {
                let last = chat.messages.iter().rfind(|message| message["role"] == "assistant")?;
                let calls = last.get("tool_calls").filter(|calls| calls.is_array());
                calls.map(Value::to_string).or_else(|| last["content"].as_str().map(str::to_owned))
            }
            _ => None,
        }
    };
    sample.iter().filter_map(answer).filter(|answer| !answer.trim().is_empty()).collect()
}

fn has_eval_split(source: &Source) -> bool {
    let paths =
        |key| source::expand(source, key).map(|found| Vec::from_iter(found.into_iter().map(|one| one.path)));
    match (paths("data.train"), paths("data.eval")) {
        (Ok(train), Ok(eval)) => !eval.iter().any(|path| train.contains(path)),
        _ => false,
    }
}
