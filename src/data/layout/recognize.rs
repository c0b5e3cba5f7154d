//! Which layout a file has, by the task and the columns of its first row.

use std::collections::BTreeSet;

use serde_json::Value;

use super::columns::{ColumnTemplate, propose};
use super::kind::Layout;
use super::matches::is_negative;
use super::messages::holds_messages;
use super::names::{self, SIDES};
use super::other_tasks::suggestion;
use super::reader::RowReader;
use crate::config::{RowKind, Task};
use crate::data::source::{Columns, Format, Note, Row};
use crate::error::{Error, Result, quoted};

/// Layouts, each with the columns by which it is known. The more telling ones come first.
type KnownLayouts = Vec<(Vec<&'static str>, Layout)>;

fn sft_layouts() -> KnownLayouts {
    let mut known = vec![(vec!["input_ids"], Layout::Tokenized)];
    known.extend(names::CHATS.map(|column| (vec![column], Layout::Messages(column))));
    known.push((vec![names::PROMPT, "completion"], Layout::PromptCompletion));
    for question in names::QUESTIONS {
        let asked = question.column;
        for &answered in question.answers {
            known.push((vec![asked, answered], Layout::Round { asked, answered }));
        }
    }
    known.push((
        vec!["query", names::CALLS, "tools"],
        Layout::Round { asked: "query", answered: names::CALLS },
    ));
    known.push((vec!["text"], Layout::Text));
    known
}

/// Data sets often keep the original question beside a `prompt` that is made from it.
fn prompt_layouts() -> KnownLayouts {
    let columns = [names::PROMPT].into_iter().chain(names::CHATS).chain(names::questions().skip(1));
    let asked = columns.map(|column| (vec![column], Layout::Asked(column)));
    [(vec!["input_ids"], Layout::Tokenized)].into_iter().chain(asked).collect()
}

/// Only a row to predict can be a text that is not yet split, and only one to train on can be tokens.
fn word_layouts(is_predicting: bool) -> KnownLayouts {
    let mut known = Vec::from_iter(names::WORDS.map(|column| (vec![column], Layout::Words(column))));
    if is_predicting {
        known.extend(["text", "sentence"].map(|column| (vec![column], Layout::Texts(column, None))));
    } else {
        known.push((vec!["input_ids"], Layout::TokenizedClass));
    }
    known
}

fn embedded_layouts() -> KnownLayouts {
    let columns = ["text", "sentence", "anchor", "query", "question"];
    columns.map(|column| (vec![column], Layout::Texts(column, None))).into()
}

fn classifier_layouts() -> KnownLayouts {
    let mut known = vec![(vec!["input_ids"], Layout::TokenizedClass)];
    for (first, second) in names::CLASSIFIED_TEXTS {
        known.push(([first].into_iter().chain(second).collect(), Layout::Texts(first, second)));
    }
    known
}

fn page_layouts() -> KnownLayouts {
    vec![(names::TOKENIZED_PAGE.into(), Layout::TokenizedClass), (names::PAGE.into(), Layout::Page)]
}

impl RowReader {
    /// Whether a table with these columns could be read.
    pub fn is_header(&self, cells: &[String]) -> bool {
        let Ok(columns) = self.header_columns(cells) else { return false };
        match (self.kind, self.leading_template()) {
            (_, Some(template)) => template.names().any(|name| columns.contains_key(name)),
            (RowKind::Pairs, None) => self.recognize_pairs(&columns).is_some(),
            (RowKind::Matches, None) => self.recognize_matches(&columns).is_some(),
            _ => !self.fitting(&columns).is_empty(),
        }
    }

    /// The template that has rows read by templates, if the recipe has it.
    fn leading_template(&self) -> Option<&ColumnTemplate> {
        if self.kind == RowKind::Prompts { self.asked.as_ref() } else { self.answered.as_ref() }
    }

    /// The layouts that fit `columns`, for a task without pairs.
    fn fitting(&self, columns: &Columns) -> Vec<Layout> {
        if let Some(column) = &self.messages {
            let layout = if self.kind == RowKind::Prompts { Layout::Asked("") } else { Layout::Messages("") };
            return if columns.contains_key(column) { vec![layout] } else { Vec::new() };
        }
        let known = match self.kind {
            RowKind::Texts | RowKind::Words if self.of_pages => page_layouts(),
            RowKind::Texts if self.task == Task::Embed => embedded_layouts(),
            RowKind::Texts => classifier_layouts(),
            RowKind::Words => word_layouts(self.is_predicting),
            RowKind::Prompts => prompt_layouts(),
            _ => sft_layouts(),
        };
        let fits = |names: &[&str]| names.iter().all(|name| columns.contains_key(*name));
        known.into_iter().filter(|(names, _)| fits(names)).map(|(_, layout)| layout).collect()
    }

    /// Refuses columns that fit two layouts, unless the first reads all that the other would.
    fn check_choice(&self, fitting: &[Layout], first: &Row) -> Result<()> {
        let Some(best) = fitting.first().filter(|best| !best.is_tokenized()) else { return Ok(()) };
        let read = self.columns(*best, &first.columns);
        let reads_more = |layout: &&Layout| {
            let own = self.columns(**layout, &first.columns);
            own.iter().any(|name| {
                first.columns.contains_key(*name)
                    && !read.contains(name)
                    && !names::chat_extras().contains(name)
            })
        };
        let choices = [best].into_iter().chain(fitting.iter().filter(reads_more));
        let choices: Vec<String> = choices.filter_map(|layout| layout.recipe_lines(&first.columns)).collect();
        if choices.len() < 2 {
            return Ok(());
        }
        let cause = format!("more than one layout fits the columns {}", quoted(first.columns.keys()));
        Err(Error::input(cause, format!("say which under [data]:\n{}", choices.join("\nor\n")))
            .at(&first.location))
    }

    /// Templates win, except over rows that are nothing but tokens, as `peft preview` prints them.
    pub fn recognize(&self, first: &Row) -> Result<Layout> {
        let columns = &first.columns;
        match self.kind {
            RowKind::Pairs => return self.recognize_pairs(columns).ok_or_else(|| self.unknown(first)),
            RowKind::Matches => return self.recognize_matches(columns).ok_or_else(|| self.unknown(first)),
            _ => {}
        }
        let fitting = self.fitting(columns);
        let found = fitting.first().copied();
        let is_only_tokens = |layout: &Layout| {
            let read = self.columns(*layout, columns);
            layout.is_tokenized() && columns.keys().all(|name| read.contains(&name.as_str()))
        };
        match self.leading_template() {
            Some(_) => Ok(found.filter(is_only_tokens).unwrap_or(Layout::Templates)),
            None if found == Some(Layout::Page) && self.box_units.is_none() => Err(Error::input(
                "`data.box_units` is missing",
                "under [data], set box_units = \"pixels\", or \"normalized\" for boxes from 0 to 1000",
            )),
            None => {
                self.check_choice(&fitting, first)?;
                found.ok_or_else(|| self.unknown(first))
            }
        }
    }

    /// Refuses a row that `layout` would read only in part, because the file's first row lacks a column.
    pub fn check_like_first(&self, row: &Row, layout: Layout, first: &Row) -> Result<()> {
        let is_new =
            |(name, value): &(&String, &Value)| !value.is_null() && !first.columns.contains_key(*name);
        let new: Vec<_> = row.columns.iter().filter(is_new).map(|(name, _)| name).collect();
        if new.is_empty() {
            return Ok(());
        }
        let own = match self.recognize(row) {
            Ok(own) if own != layout => own,
            _ => return Ok(()),
        };
        let cause = format!(
            "this row reads {}, but the file's first lacks {} and reads {}",
            own.name(),
            quoted(new),
            layout.name()
        );
        Err(Error::input(cause, "fix the first row, or put each layout in a file of its own"))
    }

    fn recognize_pairs(&self, columns: &Columns) -> Option<Layout> {
        if columns.get(SIDES[0]).is_some_and(|side| side.get("input_ids").is_some()) {
            return Some(Layout::TokenizedPair);
        }
        let mut sides = [&self.answered, &self.second].into_iter().zip(SIDES);
        let prompt = names::pair_prompts().find(|name| self.asked.is_none() && columns.contains_key(*name));
        sides
            .all(|(template, name)| template.is_some() || columns.contains_key(name))
            .then_some(Layout::Pair(prompt))
    }

    fn unknown(&self, first: &Row) -> Error {
        let or_say = "or say under [data] what yours mean";
        let lines = |keys: &[&str]| {
            String::from_iter(keys.iter().map(|key| format!("\n  {key} = \"{{{{ COLUMN }}}}\"")))
        };
        let hint = match self.kind {
            RowKind::Answers | RowKind::Prompts if self.messages.is_some() => {
                "name one of them in `data.messages`".to_owned()
            }
            RowKind::Answers => format!(
                "use the columns `messages`, `prompt` and `completion`, `question` and `answer`, `instruction` \
                 and `output`, or `text`; {or_say}:\n{}",
                propose(&first.columns)
            ),
            RowKind::Prompts => {
                format!("use the column `prompt`, `messages` or `question`; {or_say}:{}", lines(&["user"]))
            }
            RowKind::Pairs => format!(
                "use the columns `prompt`, `chosen` and `rejected`; {or_say}:{}",
                lines(&["prompt", "chosen", "rejected"])
            ),
            RowKind::Texts if self.of_pages => "a page has `image`, `words`, `boxes` and `label`".to_owned(),
            RowKind::Words if self.of_pages => {
                "a page has `image`, `words`, `boxes` and `ner_tags`".to_owned()
            }
            RowKind::Texts if self.task == Task::Embed => {
                format!("use the column `text`; {or_say}:{}", lines(&["anchor"]))
            }
            RowKind::Texts => format!(
                "use the columns `text`, `sentence`, or `sentence1` and `sentence2`; {or_say}:{}\n  label = \"COLUMN\"",
                lines(&["text"])
            ),
            RowKind::Words if self.is_predicting => {
                "give a `text`, or a list of words in `tokens`".to_owned()
            }
            RowKind::Words => "give lists in `tokens` and `ner_tags`, or a .conll file".to_owned(),
            RowKind::Matches => {
                format!(
                    "use the columns `anchor` and `positive`; {or_say}:{}",
                    lines(&["anchor", "positive"])
                )
            }
        };
        let hint = if self.is_predicting { hint } else { suggestion(self.task, &first.columns) + &hint };
        let cause = format!("no known layout has the columns {}", quoted(first.columns.keys()));
        let is_table = matches!(Format::named_by(&first.location.file), Some(Format::Table(_)));
        let or_name = if is_table {
            "\nif the file has no header, name its columns too:\n  columns = [\"a\", \"b\"]"
        } else {
            ""
        };
        Error::input(cause, hint + or_name).at(&first.location)
    }

    /// `data.label`, or else the usual name. Tokenized rows have the usual one whatever their source had.
    pub fn label_column(&self, layout: Layout, columns: &Columns) -> &str {
        let names: &[&str] = match self.task {
            Task::Kto => &names::VERDICTS,
            Task::TokenClassify => &names::TAGS,
            Task::MultiLabel => &["labels", "tags", "label"],
            Task::Regress => &["label", "labels", "score"],
            _ => &["label", "labels"],
        };
        // The `labels` of a language model's tokens are its targets.
        let is_meant =
            |name: &&str| !(layout == Layout::Tokenized && *name == "labels") && columns.contains_key(*name);
        let usual = names.iter().copied().find(is_meant).unwrap_or(names[0]);
        self.label
            .as_deref()
            .filter(|name| !layout.is_tokenized() || columns.contains_key(*name))
            .unwrap_or(usual)
    }

    /// The columns that are read by their names, in a file whose first row is `first`.
    fn columns<'a>(&'a self, layout: Layout, first: &Columns) -> Vec<&'a str> {
        let of_chat = |own: &[&'a str]| [own, &names::chat_extras()].concat();
        let of_question = |asked: &'static str| [&[asked, "history"], names::contexts(asked)].concat();
        let is_list = |name: &str| holds_messages(first, name);
        let mut read = match layout {
            Layout::Templates if self.as_chat => of_chat(&[]),
            Layout::Templates => Vec::new(),
            Layout::Tokenized => names::TOKENS.to_vec(),
            Layout::Messages(usual) => of_chat(&[self.messages.as_deref().unwrap_or(usual)]),
            Layout::PromptCompletion
                if self.prompts_are_chats || is_list("prompt") || is_list("completion") =>
            {
                of_chat(&["prompt", "completion"])
            }
            Layout::PromptCompletion => vec!["prompt", "completion"],
            Layout::Round { asked, answered } => [of_chat(&of_question(asked)), vec![answered]].concat(),
            Layout::Text if is_list("text") => of_chat(&["text"]),
            Layout::Text => vec!["text"],
            Layout::TokenizedPair => SIDES.to_vec(),
            Layout::Pair(prompt) => {
                let sides = [&self.answered, &self.second].into_iter().zip(SIDES);
                let mut own: Vec<_> = sides
                    .filter(|(template, _)| template.is_none())
                    .map(|side| side.1)
                    .chain(prompt)
                    .collect();
                let question = names::pair_questions().find(|column| prompt == Some(column));
                if let Some(asked) = question {
                    own.extend(of_question(asked));
                    own.push(SIDES[0]);
                }
                if self.as_chat
                    || self.prompts_are_chats
                    || question.is_some()
                    || own.iter().any(|name| is_list(name))
                {
                    of_chat(&own)
                } else {
                    own
                }
            }
            Layout::TokenizedClass if self.of_pages => {
                vec!["input_ids", "attention_mask", "token_type_ids", "bbox", "image"]
            }
            Layout::TokenizedClass => vec!["input_ids", "attention_mask", "token_type_ids"],
            Layout::Texts(first, second) => [first].into_iter().chain(second).collect(),
            Layout::Page => names::PAGE.to_vec(),
            Layout::Asked(column) => vec![column],
            Layout::Words(column) => vec![column],
            Layout::Matches(anchor, positive) => {
                let parts = [(&self.answered, anchor), (&self.second, positive)];
                parts.into_iter().filter(|(template, _)| template.is_none()).map(|(_, name)| name).collect()
            }
        };
        if is_list("input") {
            read.push(names::INSTRUCTIONS);
        }
        match self.task {
            Task::MultiLabel if self.has_tag_columns(first) => {
                read.extend(self.listed_labels.iter().map(String::as_str))
            }
            Task::Classify | Task::Regress | Task::MultiLabel | Task::TokenClassify | Task::Kto => {
                read.push(self.label_column(layout, first));
            }
            Task::Reward => read.push(names::MARGIN),
            _ => {}
        }
        read
    }

    /// Says how a file of `rows` was read, which of its `given` columns nothing reads, and which columns it lacks.
    pub fn describe(&self, layout: Layout, first: &Row, given: &BTreeSet<String>, rows: usize) -> Vec<Note> {
        let given: BTreeSet<&str> = given.iter().map(String::as_str).collect();
        let templates = || self.templates().filter(|_| !layout.is_tokenized());
        let mut used: BTreeSet<&str> = templates().flat_map(|template| template.reads(&given)).collect();
        used.extend(self.columns(layout, &first.columns));
        match self.kind {
            // The graders are given all of a row.
            RowKind::Prompts => used.extend(&given),
            RowKind::Matches if self.negative.is_none() => {
                used.extend(given.iter().filter(|name| is_negative(name)))
            }
            _ => {}
        }
        let unused = quoted(given.difference(&used));
        let unused = if unused.is_empty() { unused } else { format!("; not used: {unused}") };
        let mut notes = vec![Note::Info(format!("{rows} rows, read {}{unused}", layout.name()))];
        for template in templates() {
            let lack = |name| {
                Note::Warning(format!("no row has the column `{name}`, which `{}` reads", template.key))
            };
            notes.extend(template.reads(&given).difference(&given).map(lack));
        }
        notes
    }
}
