//! Finds each row's last answer, and the prompt before it, for `[score]`.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::Value;

use super::mixture::{OpenSource, files_of};
use super::prepare::Preparer;
use crate::config::{Recipe, RowKind};
use crate::data::answer::{AnswerFormat, Call, Parts};
use crate::data::batch::{Question, scored_text};
use crate::data::check::{NAMED_ROWS, list_locations};
use crate::data::example::{Example, Extra};
use crate::data::layout::columns::ColumnTemplate;
use crate::data::layout::{Chat, Content, Layout, is_muted};
use crate::data::source::{self, Item, Location, Position, Row};
use crate::data::store::Examples;
use crate::error::{Error, Result};

const REFERENCE_KEY: &str = "score.reference";

/// A question for each of the rows of `sources` that `examples` has, in their order. Under GRPO, no row lacks one.
pub fn questions(
    recipe: &Recipe,
    preparer: &Preparer,
    sources: &[OpenSource],
    examples: &Examples,
) -> Result<Vec<Question>> {
    if !recipe.scores_answers() || examples.is_empty() {
        return Ok(Vec::new());
    }
    let mut reference = None;
    if let Some(source) = &recipe.score.reference {
        let hint = "a template is Jinja, such as \"{{ answer }}\"";
        let invalid = |cause| recipe.error(REFERENCE_KEY, format!("is not a valid template: {cause}"), hint);
        reference = Some(
            ColumnTemplate::new(REFERENCE_KEY, recipe.place_of(REFERENCE_KEY), source).map_err(invalid)?,
        );
    }
    let mut finder = Finder { preparer, reference, formats: HashMap::new() };
    let place_of = |file: usize, position: Position| (file, position.line, position.item);
    let mut rows = Vec::new();
    for start in examples.row_starts() {
        let row = examples.get(start);
        // A bad answer is no reference.
        if !matches!(row.extra, Extra::Verdict(false)) {
            rows.push((place_of(examples.file_number(start), row.location.position), row));
        }
    }
    let wanted: HashMap<_, _> = rows.iter().map(|(place, row)| (*place, row)).collect();
    let wanted_files: HashSet<usize> = wanted.keys().map(|(file, ..)| *file).collect();
    let mut found = HashMap::new();
    for (number, (source, file)) in files_of(sources).enumerate() {
        if !wanted_files.contains(&number) {
            continue;
        }
        let preparer = source.preparer_or(preparer);
        finder.preparer = preparer;
        let mut layout = None;
        // The notes were logged when the rows were tokenized.
        let items =
            source::read(file, &preparer.data, &|names| preparer.reader.is_header(names), &mut Vec::new())?;
        for item in items.take(source.max_rows) {
            let item = item?;
            let location = Location { file: file.path.clone(), position: item.position };
            if layout.is_none() {
                layout = finder.row(&item, &location).and_then(|row| preparer.reader.recognize(&row)).ok();
            }
            let Some(layout) = layout else { continue };
            let place = place_of(number, item.position);
            let Some(example) = wanted.get(&place) else { continue };
            let question = finder.question(layout, item, example).map_err(|error| error.at(&location))?;
            found.extend(question.map(|question| (place, question)));
        }
    }

    let mut questions = Vec::new();
    let mut left_out = Vec::new();
    for (place, Example { location, .. }) in &rows {
        match found.get(place) {
            Some(question) => questions.push(question.clone()),
            None if preparer.reader.kind == RowKind::Prompts => {
                return Err(Error::input("this row has changed while it was read", "run the command again")
                    .at(location));
            }
            None => left_out.push(location.clone()),
        }
    }
    if !left_out.is_empty() {
        tracing::warn!(
            "{} of {} evaluation rows are not scored, because they have no prompt that the model can answer, {}",
            left_out.len(),
            rows.len(),
            list_locations(left_out.iter().take(NAMED_ROWS).cloned(), left_out.len())
        );
    }
    Ok(questions)
}

/// One question for each prompt, with the references of all that have it.
pub fn merged(questions: &[Question]) -> Vec<Question> {
    let mut merged: Vec<Question> = Vec::new();
    let mut by_prompt = HashMap::<_, usize>::new();
    for question in questions {
        match by_prompt.entry(&question.prompt) {
            Entry::Occupied(index) => merged[*index.get()].references.extend(question.references.clone()),
            Entry::Vacant(place) => {
                place.insert(merged.len());
                merged.push(question.clone());
            }
        }
    }
    merged
}

struct Finder<'a> {
    preparer: &'a Preparer<'a>,
    reference: Option<ColumnTemplate>,
    /// By the template's arguments, and whether there are tools.
    formats: HashMap<String, Arc<AnswerFormat>>,
}

impl Finder<'_> {
    fn row(&self, item: &Item, location: &Location) -> Result<Row> {
        let reader = &self.preparer.reader;
        let columns = item.row.clone().parse(|name| !reader.computes_with(name))?;
        Ok(Row { location: location.clone(), columns: reader.normalize_names(columns)? })
    }

    fn question(&mut self, layout: Layout, item: Item, example: &Example) -> Result<Option<Question>> {
        let Preparer { reader, tokenizer, model, .. } = self.preparer;
        let row = self.row(&item, &example.location)?;
        let content = match reader.kind {
            RowKind::Pairs => {
                let [chosen, _] = reader.read_pair(layout, &row.columns)?;
                chosen
            }
            RowKind::Prompts => reader.read_asked(layout, &row.columns)?,
            _ => reader.read(layout, &row.columns)?,
        };
        let mut question = Question {
            location: row.location,
            columns: item.row.clone().parse(|_| false)?,
            asked: Value::Null,
            prompt: Vec::new(),
            references: Vec::new(),
            format: None,
            tools: Vec::new(),
        };
        match content {
            Content::Plain { prompt, .. } if prompt.is_empty() => {}
            Content::Plain { prompt, completion } => {
                question.prompt = tokenizer.plain_prompt(&prompt)?;
                question.asked = prompt.into();
                question.references.push(tokenizer.without_typed_end(&completion).to_owned());
            }
            Content::Chat(chat) => self.ask_chat(chat, &mut question)?,
            Content::Tokens { tokens, labels } => self.ask_tokens(&tokens, &labels, &mut question)?,
        }
        if reader.kind == RowKind::Prompts {
            // The length limits may have cut it.
            question.prompt = example.tokens.clone();
            question.references.resize(1, String::new());
        }
        if model.check_prompt(&question.prompt).is_err() {
            return Ok(None);
        }
        if let Some(template) = &self.reference {
            let mut columns = row.columns;
            columns.extend(item.row.parse(|name| !template.computes_with(name))?);
            question.references = vec![template.render(&columns)?];
        }
        Ok(Some(question))
    }

    fn ask_chat(&mut self, mut chat: Chat, question: &mut Question) -> Result<()> {
        let tokenizer = self.preparer.tokenizer;
        let is_answer = |index: &usize| chat.is_answer(*index) && !is_muted(&chat.messages[*index]);
        let Some(index) = (1..chat.messages.len()).rfind(is_answer) else { return Ok(()) };
        let answer = chat.messages.split_off(index).swap_remove(0);
        question.prompt = tokenizer.chat_prompt(&chat)?;
        question.tools = chat.tools().cloned().unwrap_or_default();

        let mut variables = chat.variables;
        if answer["tool_calls"].is_array() || !question.tools.is_empty() {
            variables.insert("tools".to_owned(), Value::Array(Vec::new()));
        }
        let known = self.formats.entry(Value::from(variables.clone()).to_string());
        let format = known.or_insert_with(|| Arc::new(AnswerFormat::of(tokenizer, &variables)));
        question.format = Some(format.clone());

        let call_of = |call: &Value| Call {
            name: call["function"]["name"].as_str().unwrap_or_default().to_owned(),
            arguments: call["function"]["arguments"].clone(),
        };
        let content = tokenizer.without_typed_end(answer["content"].as_str().unwrap_or_default());
        question.references.push(match answer["tool_calls"].as_array() {
            Some(calls) => {
                scored_text(Parts { calls: calls.iter().map(call_of).collect(), ..Parts::default() })
            }
            None => scored_text(format.parse_written(content, &question.tools)),
        });
        question.asked = match &chat.messages[..] {
            [only] if only["role"] == "user" => only["content"].clone(),
            _ => chat.messages.into(),
        };
        Ok(())
    }

    fn ask_tokens(&self, tokens: &[u32], labels: &[u32], question: &mut Question) -> Result<()> {
        let tokenizer = self.preparer.tokenizer;
        let is_trained = |label: &u32| *label != Example::UNTRAINED;
        let end = labels.iter().rposition(is_trained).map_or(0, |last| last + 1);
        let start = labels[..end].iter().rposition(|label| !is_trained(label)).map_or(0, |before| before + 1);
        // No row can train its first token, so that alone is no prompt.
        if start > 1 {
            let stops = tokenizer.stop_tokens();
            let answer = labels[start..end].split(|token| stops.contains(token)).next().unwrap_or_default();
            question.references.push(tokenizer.decode(answer)?);
            question.asked = tokenizer.decode(&tokens[..start])?.into();
            question.prompt = tokens[..start].to_vec();
        }
        Ok(())
    }
}
