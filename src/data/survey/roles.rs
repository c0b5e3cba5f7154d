//! What the columns of no known layout mean. A wrong guess would train, so there is none while a text is left over.

use super::column::{Column, Kind};
use crate::config::{RowKind, Task};
use crate::data::layout::columns::expression;
use crate::data::layout::names;
use crate::data::source::Row;
use crate::error::{Error, Result, quoted};

// The last word of a column's name tells its role. In each list, the more telling words come first.
const ASKED: &[&str] = &[
    "question",
    "prompt",
    "query",
    "instruction",
    "input",
    "request",
    "problem",
    "q",
    "user",
    "human",
    "customer",
    "article",
    "document",
    "text",
    "source",
    "src",
];
const ANSWERED: &[&str] = &["answer", "response", "reply", "completion", "output", "solution", "a"];
/// These are answers only where they hold texts. Otherwise they are a class, or the name of a speaker.
const ANSWERED_IF_TEXT: &[&str] = &["assistant", "agent", "bot", "summary", "translation", "target", "tgt"];
const CHOSEN: &[&str] = &["chosen", "accepted", "preferred", "better", "good"];
const REJECTED: &[&str] = &["rejected", "dispreferred", "worse", "bad"];
const LABEL: &[&str] = &[
    "label",
    "class",
    "category",
    "sentiment",
    "intent",
    "topic",
    "tag",
    "target",
    "rating",
    "score",
    "star",
];
/// These say something about a row, and are no part of it.
const BOOKKEEPING: &[&str] =
    &["id", "uuid", "idx", "index", "url", "date", "time", "timestamp", "at", "year", "username"];
/// So do these, unless they hold texts.
const PROVENANCE: &[&str] = &["language", "lang", "source", "split", "domain", "license", "author"];

pub struct Roles {
    /// The columns that may be a part of what is learned.
    columns: Vec<Column>,
    all_names: String,
}

fn is_bookkeeping(column: &Column) -> bool {
    // These are pandas' names for its index.
    let is_index = column.name.is_empty()
        || ["Unnamed: ", "__index_level_"].iter().any(|start| column.name.starts_with(start));
    let is_among = |words: &[&str]| words.iter().any(|word| column.is_called(word));
    let is_about_row = is_among(BOOKKEEPING) || (is_among(PROVENANCE) && column.kind != Kind::Text);
    is_index || (is_about_row && !column.mentions(LABEL))
}

impl Roles {
    pub fn of(sample: &[Row]) -> Self {
        let names = sample[0].columns.keys();
        let mut columns = Vec::from_iter(names.clone().map(|name| Column::of(name, sample)));
        // A chat reads its system message and its reasoning by their names.
        columns.retain(|column| {
            !is_bookkeeping(column) && !names::chat_extras().contains(&column.name.as_str())
        });
        // A short prompt that has many answers is no class.
        for column in &mut columns {
            let is_prompt = ["prompt", "question", "instruction"].iter().any(|word| column.is_called(word));
            if is_prompt && column.kind == Kind::Class && !column.is_numeric {
                column.kind = Kind::Text;
            }
        }
        Self { columns, all_names: quoted(names) }
    }

    /// The columns of the most telling of `words` that any has.
    fn called(&self, words: &[&str], suits: impl Fn(&Column) -> bool) -> Vec<&Column> {
        let with =
            |word: &&str| Vec::from_iter(self.columns.iter().filter(|one| one.is_called(word) && suits(one)));
        words.iter().map(with).find(|found| !found.is_empty()).unwrap_or_default()
    }

    fn texts_besides(&self, others: &[Option<&str>]) -> Vec<&str> {
        let texts = self.columns.iter().filter(|column| column.kind == Kind::Text);
        texts.map(|column| column.name.as_str()).filter(|name| !others.contains(&Some(name))).collect()
    }

    fn possible_labels(&self) -> Vec<&Column> {
        self.columns.iter().filter(|column| !matches!(column.kind, Kind::Text | Kind::Idle)).collect()
    }

    pub fn has_possible_label(&self) -> bool {
        !self.possible_labels().is_empty()
    }

    pub fn named_question(&self) -> Option<&str> {
        only(&self.called(ASKED, |column| column.kind == Kind::Text))
    }

    fn named_answers(&self) -> Vec<&Column> {
        let plain = self.called(ANSWERED, |column| column.kind != Kind::List);
        if plain.is_empty() {
            self.called(ANSWERED_IF_TEXT, |column| column.kind == Kind::Text)
        } else {
            plain
        }
    }

    pub fn has_named_answer(&self) -> bool {
        !self.named_answers().is_empty()
    }

    /// The column that goes with the question in `asked`.
    fn context_of(&self, asked: &str) -> Option<&str> {
        let words = if asked == "instruction" { &["input", "context"][..] } else { &["context"] };
        only(&self.called(words, |column| column.name != asked && column.kind != Kind::List))
    }

    /// The columns of a question and of its answer. Of two texts with no telling names, the first asks.
    pub fn round(&self) -> Option<[&str; 2]> {
        let answers = self.named_answers();
        let asked = self.named_question();
        let answered = only(&answers);
        let context = asked.and_then(|asked| self.context_of(asked));
        let is_first = |name: &str| self.texts_besides(&[context]).first() == Some(&name);
        match (asked, answered, &self.texts_besides(&[asked, answered, context])[..]) {
            _ if answers.len() > 1 => None,
            (Some(asked), Some(answered), []) => Some([asked, answered]),
            (None, Some(answered), [asked]) => Some([asked, answered]),
            (Some(asked), None, [answered]) if is_first(asked) => Some([asked, answered]),
            (None, None, [asked, answered]) if !self.has_possible_label() => Some([asked, answered]),
            (Some(asked), None, []) | (None, None, &[asked]) => Some([asked, self.label()?]),
            _ => None,
        }
    }

    /// Whether the rows are one text, with nothing to answer it. An answer alone has lost its question.
    pub fn is_plain_text(&self) -> bool {
        self.texts_besides(&[]).len() == 1 && !self.has_named_answer() && !self.has_possible_label()
    }

    pub fn sides(&self) -> Option<[&str; 2]> {
        let with = |words: &[&str]| {
            let is_side =
                |column: &&Column| column.mentions(words) && matches!(column.kind, Kind::Text | Kind::List);
            only(&Vec::from_iter(self.columns.iter().filter(is_side)))
        };
        Some([with(CHOSEN)?, with(REJECTED)?])
    }

    fn named_labels(&self) -> Vec<&Column> {
        let suits =
            |column: &Column| column.kind != Kind::Idle && (column.is_short || column.kind == Kind::List);
        let called = self.called(LABEL, suits);
        if called.is_empty() {
            self.columns.iter().filter(|one| one.mentions(LABEL) && suits(one)).collect()
        } else {
            called
        }
    }

    pub fn label(&self) -> Option<&str> {
        only(&self.named_labels()).or_else(|| only(&self.possible_labels()))
    }

    /// The only text, where there is one besides the label.
    pub fn labelled_text(&self) -> Option<&str> {
        if let [text] = self.texts_besides(&[self.label()])[..] { Some(text) } else { None }
    }

    /// The task that predicts the column `label`.
    pub fn task_of(&self, label: &str) -> Task {
        match self.columns.iter().find(|column| column.name == label).map(|column| column.kind) {
            Some(Kind::List) => Task::MultiLabel,
            Some(Kind::Fraction) => Task::Regress,
            _ => Task::Classify,
        }
    }

    /// The column that GRPO's graders compare with, where its name is not one that they know.
    pub fn reference(&self, task: Task) -> Option<&str> {
        let [_, answered] = self.round().filter(|_| task == Task::Grpo)?;
        Some(answered).filter(|name| !names::REFERENCES.contains(name))
    }

    /// The recipe's templates for rows of this `kind`.
    pub fn templates(&self, kind: RowKind) -> Result<Vec<(&'static str, String)>> {
        let (keys, columns): (&[&'static str], Option<Vec<&str>>) = match kind {
            RowKind::Answers if self.is_plain_text() => (&["data.text"], Some(self.texts_besides(&[]))),
            RowKind::Answers => (&["data.user", "data.assistant"], self.round().map(Vec::from)),
            RowKind::Prompts if self.is_plain_text() => (&["data.user"], Some(self.texts_besides(&[]))),
            RowKind::Prompts => (&["data.user"], self.round().map(|[asked, _]| vec![asked])),
            RowKind::Pairs => (&["data.user", "data.chosen", "data.rejected"], self.pair()),
            RowKind::Texts => (&["data.text"], self.labelled_text().map(|text| vec![text])),
            RowKind::Matches => (&["data.anchor", "data.positive"], self.round().map(Vec::from)),
            // Lists of words have no templates.
            RowKind::Words => return Ok(Vec::new()),
        };
        self.check_header()?;
        let flags = Vec::from_iter(keys.iter().map(|key| flag_for(key)));
        let columns = columns.ok_or_else(|| self.unclear(&format!("say it: {}", flags.join(" "))))?;
        let template = |(key, column): (&&'static str, &str)| match self.context_of(column) {
            Some(context) if *key == "data.user" && !columns.contains(&context) => {
                let has_context = expression(context);
                let context = template_of(context);
                (*key, format!("{}{{% if {has_context} %}}\n\n{context}{{% endif %}}", template_of(column)))
            }
            _ => (*key, template_of(column)),
        };
        Ok(keys.iter().zip(columns.iter().copied()).map(template).collect())
    }

    fn pair(&self) -> Option<Vec<&str>> {
        let [chosen, rejected] = self.sides()?;
        match self.texts_besides(&[Some(chosen), Some(rejected), self.context_of("")])[..] {
            [asked] => Some(vec![asked, chosen, rejected]),
            _ => None,
        }
    }

    fn check_header(&self) -> Result<()> {
        if !self.columns.iter().any(|column| column.is_unnamed) {
            return Ok(());
        }
        let cause =
            format!("its first line looks like a row, and not like a header: {:.200}", self.all_names);
        let hint = "name its columns, as in --set 'data.columns=[\"question\",\"answer\"]'; if that line is the header, \
                    say what each means, as in --set 'data.user={{ row[\"COLUMN\"] }}'";
        Err(Error::input(cause, hint))
    }

    /// The error for columns that could be for several tasks.
    pub fn unclear_task(&self) -> Error {
        let [user, assistant, text] = ["data.user", "data.assistant", "data.text"].map(flag_for);
        let hint = format!(
            "say it:\n  to write answers: {user} {assistant}\n  to predict a label: {text} --set data.label=COLUMN\n  \
             to learn plain text: --task sft {text}"
        );
        self.check_header().err().unwrap_or_else(|| self.unclear(&hint))
    }

    fn unclear(&self, hint: &str) -> Error {
        Error::input(format!("the names of the columns {} do not tell what they mean", self.all_names), hint)
    }
}

fn only<'a>(columns: &[&'a Column]) -> Option<&'a str> {
    if let [column] = columns { Some(&column.name) } else { None }
}

fn flag_for(key: &str) -> String {
    format!("--set '{key}={{{{ COLUMN }}}}'")
}

pub fn template_of(column: &str) -> String {
    format!("{{{{ {} }}}}", expression(column))
}
