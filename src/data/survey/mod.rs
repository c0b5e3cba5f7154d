//! A first look at a data set, for `peft init`: its task, what its columns mean, and what its answers are like.

mod roles;

use serde_json::Value;

use self::roles::Roles;
use super::layout::{Content, Layout, RowReader, fitting_tasks, names};
use super::source::{self, Columns, Format, Row};
use crate::config::{Recipe, RowKind, Source, Task};
use crate::error::Result;

/// The columns are judged by this many rows.
const SAMPLED_ROWS: usize = 1000;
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
    let (sample, rows) = read_sample(recipe, source)?;
    let roles = Roles::of(&sample);
    let mut recipe = recipe.clone();
    if !recipe.is_set("train.task") {
        recipe.train.task = likely_task(&sample[0].columns, &roles);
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
        Some(column) => sample.iter().map(|row| roles::as_text(&row.columns, column)).collect(),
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
        let mut file = path.open()?;
        if file.format == Format::Plain && recipe.train.task == Task::TokenClassify {
            file.format = Format::Conll;
        }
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

fn likely_task(first: &Columns, roles: &Roles) -> Task {
    let has_answer = roles.named_answer().is_some();
    match fitting_tasks(first) {
        [Task::Classify] => roles.task_of_label().unwrap_or(Task::Classify),
        [Task::Embed] if first.contains_key("answer") => Task::Sft,
        // These fit by one column alone, and the other columns may say more.
        [] | [Task::Grpo] | [Task::Sft, Task::Distill] if roles.sides().is_some() => Task::Dpo,
        [] | [Task::Grpo] | [Task::Sft, Task::Distill] if has_answer => Task::Sft,
        [Task::Grpo] if roles.is_plain_text() => Task::Grpo,
        [] | [Task::Grpo] | [Task::Sft, Task::Distill] => roles.task_of_label().unwrap_or(Task::Sft),
        [task, ..] => *task,
    }
}

fn missing_settings(recipe: &Recipe, first: &Row, roles: &Roles) -> Result<Vec<(&'static str, String)>> {
    let reader = RowReader::new(recipe, false)?;
    let task = recipe.train.task;
    let columns = &first.columns;
    let layout = reader.recognize(first).ok();
    let is_page = names::PAGE.iter().all(|name| columns.contains_key(*name));
    // A `text` beside a `summary` is a prompt, though it could be trained alone.
    let leaves_answer_out = layout == Some(Layout::Text) && roles.named_answer().is_some();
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
    chosen.is_some_and(|side| !side.contains(roles::as_text(columns, column).trim()))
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
