//! Which layout a file has, by the task and the columns of its first row.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::columns::{ColumnTemplate, Columns, plain_name, propose, recipe_line};
use super::pair::{PROMPTS, SIDES, round_of};
use super::reader::{Layout, Reader, Round, SYSTEM};
use crate::config::Task;
use crate::data::source::{Format, Note, Row};
use crate::error::{Error, Result, quoted};

type Known = &'static [(&'static [&'static str], Layout)];

macro_rules! round {
    ($asked:literal, $answered:literal) => {
        (&[$asked, $answered], Layout::Round(Round { asked: $asked, answered: $answered }))
    };
}

/// The columns by which each layout is known. The more telling ones come first.
const OF_ANSWERS: Known = &[
    (&["input_ids"], Layout::Tokenized),
    (&["messages"], Layout::Messages("messages")),
    (&["conversations"], Layout::Messages("conversations")),
    (&["conversation"], Layout::Messages("conversation")),
    (&["prompt", "completion"], Layout::PromptCompletion),
    round!("instruction", "output"),
    round!("instruction", "response"),
    round!("question", "answer"),
    round!("question", "response"),
    round!("prompt", "response"),
    round!("query", "response"),
    round!("problem", "solution"),
    round!("input", "output"),
    round!("user", "assistant"),
    (&["text"], Layout::Text),
];
/// What any chat may have besides its turns.
const OF_CHATS: [&str; 5] = [SYSTEM[0], SYSTEM[1], "tools", "functions", "chat_template_kwargs"];
const OF_TOKENS: [&str; 6] =
    ["input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "token_type_ids"];
const OF_CLASSES: Known = &[
    (&["input_ids"], Layout::TokenizedClass),
    (&["text", "text_pair"], Layout::Texts("text", Some("text_pair"))),
    (&["sentence1", "sentence2"], Layout::Texts("sentence1", Some("sentence2"))),
    (&["premise", "hypothesis"], Layout::Texts("premise", Some("hypothesis"))),
    (&["question1", "question2"], Layout::Texts("question1", Some("question2"))),
    (&["question", "sentence"], Layout::Texts("question", Some("sentence"))),
    (&["text"], Layout::Texts("text", None)),
    (&["sentence"], Layout::Texts("sentence", None)),
];
const OF_PAGES: Known = &[
    (&["input_ids", "bbox", "image"], Layout::TokenizedClass),
    (&["image", "words", "boxes"], Layout::Page),
];

impl Layout {
    fn name(self) -> String {
        match self {
            Self::Templates => "by the recipe's templates",
            Self::Tokenized | Self::TokenizedPair | Self::TokenizedClass => "as tokenized rows",
            Self::Messages("conversations") => "as ShareGPT conversations",
            Self::Messages(_) => "as chats",
            Self::PromptCompletion => "as `prompt` and `completion`",
            Self::Round(Round { asked: "instruction", answered: "output" }) => "as Alpaca rows",
            Self::Round(Round { asked: "instruction", .. }) => "as Dolly rows",
            Self::Round(Round { asked, answered }) => return format!("as `{asked}` and `{answered}`"),
            Self::Text => "as `text`",
            Self::Pair(None) => "as pairs",
            Self::Pair(Some(prompt)) => return format!("as pairs that answer `{prompt}`"),
            Self::Page => "as pages",
            Self::Texts(first, None) => return format!("as `{first}`"),
            Self::Texts(first, Some(second)) => return format!("as `{first}` and `{second}`"),
        }
        .to_owned()
    }

    /// The lines under [data] that choose it, of the layouts that can be confused.
    fn recipe_lines(self, first: &Columns) -> Option<String> {
        match self {
            Self::Messages(column) => Some(format!("  messages = \"{column}\"")),
            Self::PromptCompletion => {
                Some(["prompt", "completion"].map(|name| recipe_line(name, name)).join("\n"))
            }
            Self::Round(round) => {
                let parts = [&round.asked]
                    .into_iter()
                    .chain(round.contexts())
                    .filter(|name| first.contains_key(**name));
                let asked = parts.map(|name| format!("{{{{ {name} }}}}")).collect::<Vec<_>>().join("\\n\\n");
                Some(format!("  user = \"{asked}\"\n{}", recipe_line("assistant", round.answered)))
            }
            _ => None,
        }
    }

    fn is_tokenized(self) -> bool {
        matches!(self, Self::Tokenized | Self::TokenizedPair | Self::TokenizedClass)
    }
}

impl Reader {
    fn templates(&self) -> impl Iterator<Item = &ColumnTemplate> {
        [&self.system, &self.asked, &self.answered, &self.second].into_iter().flatten()
    }

    /// Every name that a column may be read by, the recipe's own first.
    pub fn wanted_spellings(&self) -> HashMap<String, Vec<String>> {
        let own = self.templates().flat_map(ColumnTemplate::names);
        let own = own.chain([&self.label, &self.messages].into_iter().flat_map(Option::as_deref));
        let known =
            [OF_ANSWERS, OF_CLASSES, OF_PAGES].into_iter().flatten().flat_map(|(names, _)| names.iter());
        let others =
            [&OF_CHATS[..], &OF_TOKENS, &SIDES, &["label", "context", "history"]].into_iter().flatten();
        let mut spellings: HashMap<_, Vec<_>> = HashMap::new();
        for name in own.chain(known.chain(others).copied()) {
            spellings.entry(plain_name(name)).or_default().push(name.to_owned());
        }
        spellings
    }

    /// Gives `Question ` the name `question`, and so for every column that is looked for.
    pub fn respell(&self, columns: Columns) -> Result<Columns> {
        let wanted = |name: &String| {
            let spellings = self.spellings.get(&plain_name(name))?;
            (!columns.contains_key(&spellings[0])).then(|| spellings[0].clone())
        };
        let (names, mut respelt) = (columns.keys().map(wanted).collect::<Vec<_>>(), Columns::new());
        for (wanted, (given, value)) in names.into_iter().zip(columns) {
            let name = wanted.unwrap_or(given);
            if respelt.insert(name.clone(), value).is_some() {
                return Err(Error::input(format!("two columns could be `{name}`"), "rename one of them"));
            }
        }
        Ok(respelt)
    }

    /// Whether a template may take a column's number as a number.
    pub fn computes_with(&self, name: &str) -> bool {
        let spellings = self.spellings.get(&plain_name(name)).into_iter().flatten();
        spellings.into_iter().any(|name| self.templates().any(|template| template.computes_with(name)))
    }

    /// Whether a table with these columns could be read.
    pub fn is_header(&self, names: &[String]) -> bool {
        let columns = self.respell(names.iter().map(|name| (name.trim().to_owned(), Value::Null)).collect());
        columns.is_ok_and(|columns| match (self.task, &self.answered) {
            (_, Some(template)) => template.names().any(|name| columns.contains_key(name)),
            (Task::Orpo | Task::Dpo, None) => self.recognize_pairs(&columns).is_some(),
            _ => !self.fitting(&columns).is_empty(),
        })
    }

    /// Of the tasks without pairs.
    fn fitting(&self, columns: &Columns) -> Vec<Layout> {
        let known = match self.task {
            _ if self.messages.is_some() => {
                let is_there = self.messages.as_ref().is_some_and(|name| columns.contains_key(name));
                return Vec::from_iter(is_there.then_some(Layout::Messages("")));
            }
            Task::Classify if self.of_pages => OF_PAGES,
            Task::Classify => OF_CLASSES,
            _ => OF_ANSWERS,
        };
        let fits = |names: &[&str]| names.iter().all(|name| columns.contains_key(*name));
        known.iter().filter(|(names, _)| fits(names)).map(|(_, layout)| *layout).collect()
    }

    /// Refuses columns that fit two layouts, unless the first reads all that the other would.
    fn check_choice(&self, fitting: &[Layout], first: &Row) -> Result<()> {
        let Some(best) = fitting.first().filter(|best| !best.is_tokenized()) else { return Ok(()) };
        let read = self.columns(*best, &first.columns);
        let reads_more = |layout: &&Layout| {
            let own = self.columns(**layout, &first.columns);
            own.iter().any(|name| {
                first.columns.contains_key(*name) && !read.contains(name) && !OF_CHATS.contains(name)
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
        if matches!(self.task, Task::Orpo | Task::Dpo) {
            return self.recognize_pairs(columns).ok_or_else(|| self.unknown(first));
        }
        let fitting = self.fitting(columns);
        let found = fitting.first().copied();
        let is_only_tokens = |layout: &Layout| {
            let read = self.columns(*layout, columns);
            layout.is_tokenized() && columns.keys().all(|name| read.contains(&name.as_str()))
        };
        match self.answered {
            Some(_) => Ok(found.filter(is_only_tokens).unwrap_or(Layout::Templates)),
            None if found == Some(Layout::Page) && self.box_units.is_none() => Err(Error::input(
                "`data.box_units` is missing",
                "under [data], set box_units = \"pixels\", or \"normalized\" for boxes from 0 to 1000",
            )),
            None => self.check_choice(&fitting, first).and(found.ok_or_else(|| self.unknown(first))),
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
        self.recognize(row).ok().filter(|own| *own != layout).map_or(Ok(()), |own| {
            let cause = format!(
                "this row reads {}, but the file's first lacks {} and reads {}",
                own.name(),
                quoted(new),
                layout.name()
            );
            Err(Error::input(cause, "mend the first row, or put each layout in a file of its own"))
        })
    }

    fn recognize_pairs(&self, columns: &Columns) -> Option<Layout> {
        if columns.get(SIDES[0]).is_some_and(|side| side.get("input_ids").is_some()) {
            return Some(Layout::TokenizedPair);
        }
        let mut sides = [&self.answered, &self.second].into_iter().zip(SIDES);
        let prompt = PROMPTS.into_iter().find(|name| self.asked.is_none() && columns.contains_key(*name));
        sides
            .all(|(template, name)| template.is_some() || columns.contains_key(name))
            .then_some(Layout::Pair(prompt))
    }

    fn unknown(&self, first: &Row) -> Error {
        let or_say = "or say under [data] what yours mean";
        let hint = match self.task {
            Task::Sft if self.messages.is_some() => "name one of them in `data.messages`".to_owned(),
            Task::Sft => format!(
                "use the columns `messages`, `prompt` and `completion`, `question` and `answer`, `instruction` \
                 and `output`, or `text`; {or_say}:\n{}",
                propose(&first.columns)
            ),
            Task::Orpo | Task::Dpo => format!(
                "use the columns `prompt`, `chosen` and `rejected`; {or_say}:\n  prompt = \"{{{{ COLUMN }}}}\"\n  \
                 chosen = \"{{{{ COLUMN }}}}\"\n  rejected = \"{{{{ COLUMN }}}}\""
            ),
            Task::Classify if self.of_pages => "a page has `image`, `words`, `boxes` and `label`".to_owned(),
            Task::Classify => format!(
                "use the columns `text`, `sentence`, or `sentence1` and `sentence2`; {or_say}:\n  \
                 text = \"{{{{ COLUMN }}}}\"\n  label = \"COLUMN\""
            ),
        };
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
        let usual =
            if columns.contains_key("labels") && !columns.contains_key("label") { "labels" } else { "label" };
        self.label
            .as_deref()
            .filter(|name| !layout.is_tokenized() || columns.contains_key(*name))
            .unwrap_or(usual)
    }

    /// The columns that are read by their names, in a file whose first row is `first`.
    fn columns<'a>(&'a self, layout: Layout, first: &Columns) -> Vec<&'a str> {
        let of_chat = |own: &[&'a str]| [own, &OF_CHATS].concat();
        let of_round = |round: Round| [&[round.asked, round.answered, "history"], round.contexts()].concat();
        let is_list = |name: &str| first.get(name).is_some_and(|part| part.is_array() || part.is_object());
        let mut names = match layout {
            Layout::Templates => Vec::new(),
            Layout::Tokenized => OF_TOKENS[..5].to_vec(),
            Layout::Messages(usual) => of_chat(&[self.messages.as_deref().unwrap_or(usual)]),
            Layout::PromptCompletion if is_list("prompt") => of_chat(&["prompt", "completion"]),
            Layout::PromptCompletion => vec!["prompt", "completion"],
            Layout::Round(round) => of_chat(&of_round(round)),
            Layout::Text => vec!["text"],
            Layout::TokenizedPair => SIDES.to_vec(),
            Layout::Pair(prompt) => {
                let sides = [&self.answered, &self.second].into_iter().zip(SIDES);
                let mut own: Vec<_> = sides
                    .filter(|(template, _)| template.is_none())
                    .map(|side| side.1)
                    .chain(prompt)
                    .collect();
                let round = prompt.and_then(round_of);
                own.extend(round.map(of_round).unwrap_or_default());
                if self.as_chat || round.is_some() || own.iter().any(|name| is_list(name)) {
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
            Layout::Page => vec!["image", "words", "boxes"],
        };
        names.extend((self.task == Task::Classify).then(|| self.label_column(layout, first)));
        names
    }

    /// How a file of `rows` was read, with those of its `given` columns that nothing reads, and those that it lacks.
    pub fn describe(&self, layout: Layout, first: &Row, given: &BTreeSet<String>, rows: usize) -> Vec<Note> {
        let given: BTreeSet<&str> = given.iter().map(String::as_str).collect();
        let templates = || self.templates().filter(|_| !layout.is_tokenized());
        let mut used: BTreeSet<&str> = templates().flat_map(|template| template.reads(&given)).collect();
        used.extend(self.columns(layout, &first.columns));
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
