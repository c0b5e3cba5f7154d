//! One row to its example, and what the length limits made of it.

use super::lengths;
use crate::config::{Data, Overlong, Recipe, RowKind, Task};
use crate::data::check::Finding;
use crate::data::example::{Example, Extra, PromptHashes, common_tokens};
use crate::data::layout::{Content, Label, Layout, RowReader, labels, names, present, read_verdict};
use crate::data::prompting::Prompting;
use crate::data::source::{Location, Row};
use crate::data::tokenizer::{Encoded, Limits, Tokenizer};
use crate::error::{Error, Result};
use crate::model::Architecture;

/// A probe needs only a few tokens, and all of them go through the model at once.
const PROBED_TOKENS: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Training,
    /// Labels are not read, and no row may be left out.
    Predicting,
    /// Only a file's first rows are read, and nothing is said of them.
    Probing,
}

/// A finding that leaves the row as it is, with a detail for the message.
pub(super) type Remark = (Finding, Option<String>);

pub struct Prepared {
    pub example: Example,
    /// The further pieces of a text that is split.
    pub continuations: Vec<Example>,
    /// Why the row is cut or dropped. It is `None` for a row that is kept whole.
    pub outcome: Option<Finding>,
    /// The tokens of the row, or of a pair's longer side, before any cut.
    pub whole_len: usize,
    /// The tokens that the length limits cut or drop.
    pub lost: usize,
    pub prompts: PromptHashes,
    pub prompting: Prompting,
    /// Until the classes are known, the examples' classes and tags are indices into these.
    pub labels: Vec<Label>,
    pub remarks: Vec<Remark>,
}

impl Prepared {
    /// `lengths` has the tokens of each side before any cut.
    pub(super) fn new(
        example: Example,
        outcome: Option<Finding>,
        lengths: &[usize],
        prompts: PromptHashes,
    ) -> Self {
        let total: usize = lengths.iter().sum();
        let lost = match outcome {
            Some(Finding::Cut) => total.saturating_sub(example.token_count()),
            Some(Finding::TooLong | Finding::CutToNothing) => total,
            _ => 0,
        };
        Self {
            example,
            continuations: Vec::new(),
            outcome,
            whole_len: lengths.iter().copied().max().unwrap_or(0),
            lost,
            prompts,
            prompting: Prompting::default(),
            labels: Vec::new(),
            remarks: Vec::new(),
        }
    }

    pub fn is_kept(&self) -> bool {
        matches!(self.outcome, None | Some(Finding::Cut))
    }
}

/// The length limits, and what becomes of a row that is over them.
#[derive(Clone, Copy)]
pub(super) struct LengthPolicy {
    pub limits: Limits,
    pub overlong: Overlong,
}

pub struct Preparer<'a> {
    /// The recipe's settings, with the length limit that the model allows.
    pub data: Data,
    pub tokenizer: &'a Tokenizer,
    pub model: &'a Architecture,
    pub reader: RowReader,
}

impl<'a> Preparer<'a> {
    pub fn new(recipe: &Recipe, tokenizer: &'a Tokenizer, model: &'a Architecture) -> Result<Self> {
        let data = lengths::resolve(recipe, model)?;
        let reader = RowReader::new(recipe, model.pages.is_some())?
            .with_template(|chat| tokenizer.decode(&tokenizer.chat_prompt(chat)?));
        Ok(Self { data, tokenizer, model, reader })
    }

    pub fn prepare(&self, layout: Layout, row: &Row, purpose: Purpose) -> Result<Prepared> {
        let policy = self.length_policy(purpose);
        let prepared = match self.reader.kind {
            RowKind::Answers | RowKind::Pairs if self.reader.task == Task::Reward => {
                self.prepare_rewarded(layout, row, policy)?
            }
            RowKind::Answers if self.reader.task == Task::Kto => self.prepare_judged(layout, row, policy)?,
            RowKind::Answers => self.prepare_text(&self.reader.read(layout, &row.columns)?, row, policy)?,
            RowKind::Prompts => self.prepare_prompt(layout, row, policy)?,
            RowKind::Pairs => self.prepare_pair(layout, row, policy)?,
            RowKind::Texts => self.prepare_classified(layout, row, policy)?,
            RowKind::Words => self.prepare_words(layout, row, policy)?,
            RowKind::Matches => self.prepare_matches(layout, row, policy)?,
        };
        if purpose == Purpose::Predicting && prepared.outcome == Some(Finding::NothingToTrain) {
            return Err(Error::input("this row has no text", "fix or remove it"));
        }
        if purpose == Purpose::Predicting && prepared.outcome == Some(Finding::CutToNothing) {
            return Err(Error::input("this row's answer lies beyond the limit", "raise `data.max_length`"));
        }
        Ok(prepared)
    }

    fn length_policy(&self, purpose: Purpose) -> LengthPolicy {
        let mut limits = Limits::of(&self.data);
        let mut overlong = self.data.overlong;
        if purpose == Purpose::Probing {
            limits.row = limits.row.min(PROBED_TOKENS);
            overlong = Overlong::Truncate;
        }
        if purpose == Purpose::Predicting && overlong != Overlong::Split {
            overlong = Overlong::Truncate;
        }
        LengthPolicy { limits, overlong }
    }

    fn prepare_text(&self, content: &Content, row: &Row, mut policy: LengthPolicy) -> Result<Prepared> {
        let prompts = content.prompt_hashes(self.data.train_on);
        let mut remarks = self.remarks_on(&content.texts());
        let mut encoded = self.tokenizer.encode(content, self.data.train_on)?;
        let prompting = self.prompting_of(content, &encoded.findings)?;
        remarks.extend(encoded.findings.iter().map(|finding| (*finding, None)));
        let whole_len = encoded.longest();
        let whole_count = encoded.token_count();

        let limit = policy.limits.row;
        // A piece needs a target, and a token to predict it from.
        let splits = matches!(policy.overlong, Overlong::Auto | Overlong::Split)
            && content.is_plain_text()
            && limit >= 2;
        if splits {
            policy.limits.row = usize::MAX;
        }
        let outcome = self.apply_limits(&mut encoded, policy)?;
        let cut = whole_count.saturating_sub(encoded.token_count());
        let pieces =
            if splits { encoded.split_off(limit, self.tokenizer.leading_tokens()) } else { Vec::new() };
        let example = example_of(encoded, &row.location);
        let lengths = [example.token_count() + cut];
        Ok(Prepared {
            continuations: pieces.into_iter().map(|piece| example_of(piece, &row.location)).collect(),
            whole_len,
            prompting,
            remarks,
            ..Prepared::new(example, outcome, &lengths, prompts)
        })
    }

    /// A row whose answer is marked as good or as bad.
    fn prepare_judged(&self, layout: Layout, row: &Row, policy: LengthPolicy) -> Result<Prepared> {
        let is_good = read_verdict(&row.columns, self.reader.label_column(layout, &row.columns))?;
        let content = self.reader.read(layout, &row.columns)?;
        if content.is_plain_text() {
            let hint =
                "give it `prompt` and `completion`; to label whole texts, set `train.task` to \"classify\"";
            return Err(Error::input("this row has no prompt", hint));
        }
        let mut prepared = self.prepare_text(&content, row, policy)?;
        prepared.example.extra = Extra::Verdict(is_good);
        Ok(prepared)
    }

    /// A prompt that the model answers itself.
    fn prepare_prompt(&self, layout: Layout, row: &Row, policy: LengthPolicy) -> Result<Prepared> {
        let mut content = self.reader.read_asked(layout, &row.columns)?;
        let prompts = content.prompt_hashes(self.data.train_on);
        let tokens = match &mut content {
            Content::Chat(chat) => {
                chat.messages.pop();
                let is_asked = chat.messages.iter().any(|message| message["role"] != "system");
                if is_asked { self.tokenizer.chat_prompt(chat)? } else { Vec::new() }
            }
            Content::Plain { prompt, .. } if prompt.is_empty() => Vec::new(),
            Content::Plain { prompt, .. } => self.tokenizer.plain_prompt(prompt)?,
            Content::Tokens { tokens, labels } => {
                let example = Example::unlabelled(&row.location, tokens.clone(), Extra::Nothing);
                let example = Example { labels: labels.clone(), ..example };
                // Tokens without labels are all prompt.
                if example.prompt().is_empty() { example.tokens } else { example.prompt().to_vec() }
            }
        };
        if tokens.is_empty() {
            return Err(Error::input("this row has nothing to answer", "fix or remove it"));
        }
        let texts = match &content {
            Content::Plain { prompt, .. } => vec![&prompt[..]],
            other => other.texts(),
        };
        let remarks = self.remarks_on(&texts);
        let prompting = self.prompting_of(&content, &[])?;

        // One token stands in for the answer, so that the limits leave room for it.
        let whole_len = tokens.len();
        let mut encoded = Encoded::untrained(tokens);
        encoded.tokens.push(0);
        encoded.labels.push(0);
        let outcome = self.apply_limits(&mut encoded, policy)?;
        encoded.tokens.pop();
        encoded.labels.pop();
        let example = example_of(encoded, &row.location);
        Ok(Prepared { prompting, remarks, ..Prepared::new(example, outcome, &[whole_len], prompts) })
    }

    fn prepare_pair(&self, layout: Layout, row: &Row, policy: LengthPolicy) -> Result<Prepared> {
        let sides = self.reader.read_pair(layout, &row.columns)?;
        let encoded = self.tokenizer.encode_pair(&sides, self.data.train_on)?;
        self.pair_of(&sides, encoded, row, policy)
    }

    /// A reward model reads each side to its end, as it does when it is served. A row to predict has one side.
    fn prepare_rewarded(&self, layout: Layout, row: &Row, policy: LengthPolicy) -> Result<Prepared> {
        let whole = |content: &Content| -> Result<Encoded> {
            // This also checks that the template loses nothing.
            let encoded = self.tokenizer.encode(content, self.data.train_on)?;
            let Content::Chat(chat) = content else { return Ok(encoded) };
            if !encoded.has_target() {
                return Ok(encoded);
            }
            let mut whole = Encoded::untrained(self.tokenizer.whole_chat(chat)?);
            whole.prompt_len = common_tokens(&whole.tokens, &encoded.tokens[..encoded.prompt_len]);
            whole.train(whole.prompt_len..whole.tokens.len());
            Ok(Encoded { findings: encoded.findings, ..whole })
        };
        if self.reader.is_predicting {
            let mut encoded = whole(&self.reader.read(layout, &row.columns)?)?;
            let lengths = [encoded.token_count()];
            let outcome = self.apply_limits(&mut encoded, policy)?;
            let example = example_of(encoded, &row.location);
            return Ok(Prepared::new(example, outcome, &lengths, PromptHashes::default()));
        }

        let sides = self.reader.read_pair(layout, &row.columns)?;
        let mut prepared = self.pair_of(&sides, [whole(&sides[0])?, whole(&sides[1])?], row, policy)?;
        if present(&row.columns, names::MARGIN).is_some()
            && let Extra::Rejected(rejected) = &mut prepared.example.extra
        {
            rejected.extra = Extra::Margin(labels::read_number(&row.columns, names::MARGIN)?);
        }
        Ok(prepared)
    }

    fn pair_of(
        &self,
        sides: &[Content; 2],
        [mut chosen, mut rejected]: [Encoded; 2],
        row: &Row,
        policy: LengthPolicy,
    ) -> Result<Prepared> {
        let prompts = sides[0].prompt_hashes(self.data.train_on);
        let mut remarks = self.remarks_on(&[sides[0].texts(), sides[1].texts()].concat());
        let mut findings = [&chosen.findings[..], &rejected.findings].concat();
        findings.sort_unstable();
        findings.dedup();
        let prompting = self.prompting_of(&sides[0], &findings)?;
        remarks.extend(findings.into_iter().map(|finding| (finding, None)));

        let lengths = [chosen.token_count(), rejected.token_count()];
        let whole_len = chosen.longest().max(rejected.longest());
        let chosen_outcome = self.apply_limits(&mut chosen, policy)?;
        let rejected_outcome = self.apply_limits(&mut rejected, policy)?;
        if chosen.tokens == rejected.tokens && chosen.branches == rejected.branches {
            remarks.push((Finding::SameSides, None));
        }
        let extra = Extra::Rejected(Box::new(example_of(rejected, &row.location)));
        let example = Example { extra, ..example_of(chosen, &row.location) };
        // A pair has the outcome of its worse side, which sorts later.
        let outcome = chosen_outcome.max(rejected_outcome);
        Ok(Prepared { whole_len, prompting, remarks, ..Prepared::new(example, outcome, &lengths, prompts) })
    }

    /// `findings` are those of its tokens.
    fn prompting_of(&self, content: &Content, findings: &[Finding]) -> Result<Prompting> {
        let Content::Chat(chat) = content else { return Ok(Prompting::default()) };
        let template = self.tokenizer.chat_template_for(chat.tools().is_some())?;
        let mut chat_template_kwargs = chat.variables.clone();
        chat_template_kwargs.retain(|name, _| name != "tools" && template.mentions(name));
        Ok(Prompting {
            chat: true,
            system: template.system_of(chat).map(str::to_owned),
            chat_template_kwargs,
            tools_as_text: findings.contains(&Finding::ToolsAsText),
            frame: None,
        })
    }

    pub(super) fn remarks_on(&self, texts: &[&str]) -> Vec<Remark> {
        let mut remarks = Vec::new();
        if texts.iter().any(|text| text.trim().is_empty()) {
            remarks.push((Finding::Blank, None));
        }
        if let Some(token) = texts.iter().find_map(|text| self.tokenizer.special_token_in(text)) {
            remarks.push((Finding::TypedSpecial, Some(token.to_owned())));
        }
        remarks
    }

    /// Cuts the row where the policy allows that, and says why it is not kept whole.
    fn apply_limits(&self, encoded: &mut Encoded, policy: LengthPolicy) -> Result<Option<Finding>> {
        let labels = encoded.labels.iter().filter(|label| **label != Example::UNTRAINED);
        let in_branches = encoded.branches.iter().flat_map(|branch| &branch.tokens);
        self.check_ids(encoded.tokens.iter().chain(labels).chain(in_branches))?;
        if !encoded.has_target() {
            return Ok(Some(Finding::NothingToTrain));
        }
        let Some((cause, key)) = encoded.excess(policy.limits) else { return Ok(None) };
        let outcome = outcome_of_excess(policy.overlong, cause, key)?;
        if outcome != Finding::Cut {
            return Ok(Some(outcome));
        }
        let mut cut_at = policy.limits;
        if policy.overlong == Overlong::Split {
            // Only the limits of the prompt and of the completion ask for a cut.
            cut_at.row = usize::MAX;
        }
        encoded.truncate(cut_at, self.tokenizer.leading_tokens());
        if encoded.longest() > policy.limits.row {
            return Ok(Some(Finding::Unfit));
        }
        Ok(Some(if encoded.has_target() { Finding::Cut } else { Finding::CutToNothing }))
    }

    pub(super) fn check_ids<'t>(&self, ids: impl IntoIterator<Item = &'t u32>) -> Result<()> {
        let vocabulary = self.model.vocabulary;
        if let Some(id) = ids.into_iter().find(|id| **id as usize >= vocabulary) {
            let cause = format!("the token id {id} is beyond the model's vocabulary of {vocabulary}");
            return Err(Error::input(cause, "use the tokenizer that belongs to the model"));
        }
        Ok(())
    }
}

fn example_of(Encoded { tokens, labels, branches, .. }: Encoded, location: &Location) -> Example {
    Example { location: location.clone(), tokens, labels, branches, extra: Extra::Nothing }
}

pub(super) fn outcome_of_excess(overlong: Overlong, cause: String, key: &str) -> Result<Finding> {
    match overlong {
        Overlong::Auto | Overlong::Split | Overlong::Truncate => Ok(Finding::Cut),
        Overlong::Drop => Ok(Finding::TooLong),
        Overlong::Error => {
            Err(Error::input(cause, format!("shorten it, raise `{key}`, or change `data.overlong`")))
        }
    }
}
