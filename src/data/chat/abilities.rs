//! What a template has a place for, and in which form it wants it.

use serde_json::{Value, json};

use super::probe::{CALLED, LISTED, MARK, OTHER_MARK, Prober, SHORT_ID, calls, question, result, tools};
use crate::data::layout::{REASONING, common_len, turn};

pub const THINK: &str = "<think>";
pub const END_THINK: &str = "</think>";
/// Templates read an answer's reasoning from one of these keys.
const REASONING_KEYS: [&str; 4] = [REASONING, "reasoning", "thinking", "thought"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReasoningPlace {
    Key(&'static str),
    /// The content is a list, whose first part has the type `thinking`.
    Part,
    /// The model writes it between `<think>` tags, at the start of its answer.
    Tags,
    Nowhere,
}

impl ReasoningPlace {
    /// Puts `reasoning` where the template looks for it. Tags are written only when the answer is.
    pub fn put(self, message: &mut Value, reasoning: Value) {
        match self {
            Self::Key(key) => message[key] = reasoning,
            Self::Part => {
                let text = json!({ "type": "text", "text": message["content"] });
                message["content"] = json!([{ "type": "thinking", "thinking": reasoning }, text]);
            }
            Self::Tags | Self::Nowhere => message[REASONING] = reasoning,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallIds {
    /// They are written where there are any.
    Optional,
    /// They are needed, or they are never written and may only tell which call a result answers.
    Any,
    /// They are needed, and must be nine letters and digits.
    Short,
}

pub struct Abilities {
    pub has_tools: bool,
    /// Whether it also takes a tool that is not wrapped as a `function`.
    pub takes_bare_tools: bool,
    pub call_ids: CallIds,
    /// Whether it writes which call a result answers.
    pub labels_results: bool,
    pub reasoning: ReasoningPlace,
    /// The text of a small chat up to its answer's reasoning.
    pub before_reasoning: String,
    /// What stands between an answer's reasoning and its content.
    pub after_reasoning: String,
    /// Whether it removes a `<think>` block even from a chat's last answer, or puts an empty one before it.
    pub strips_tags: bool,
    /// Whether it has a place for reasoning, and would not take it there from `<think>` tags in the content.
    pub moves_tags: bool,
    /// Whether a developer's message is to be given as a system message.
    pub developer_is_system: bool,
    /// What `add_generation_prompt` adds.
    pub generation_prompt: String,
}

impl Abilities {
    pub fn of(source: &str, prober: Prober) -> Self {
        let calling = |id| prober.render_with(&tools(), &[question(), calls(1, id)], false);
        let round = |id| prober.render_with(&tools(), &[question(), calls(1, id), result(id)], true);
        let call_ids = match (round(None), round(Some("call_0"))) {
            (Some(without), Some(with)) if without != with => CallIds::Optional,
            (None, None) => CallIds::Short,
            _ => CallIds::Any,
        };
        // A template that we cannot run with tools must fail on such rows, and not get them as text.
        let has_tools = match calling(Some(SHORT_ID)) {
            Some(text) => text.contains(CALLED) && text.contains(LISTED),
            None => prober.lacks_feature(&tools(), &[question(), calls(1, Some(SHORT_ID))]),
        };
        let bare = json!({ "tools": [tools()["tools"][0]["function"]] });
        let takes_bare_tools =
            prober.render_with(&bare, &[question()], true).is_some_and(|text| text.contains(LISTED));

        let opening_with = |role| prober.render(&[turn(role, MARK), question()], true);
        let developer = opening_with("developer").filter(|text| text.contains(MARK));
        let tagged = turn("assistant", &format!("{THINK}{MARK}{END_THINK}{OTHER_MARK}"));
        let tagged = prober.render_with(&thinking(), &[question(), tagged], false).unwrap_or_default();
        let [prompt, history] =
            [true, false].map(|prompting| prober.render(&[question()], prompting).unwrap_or_default());
        let mut abilities = Self {
            has_tools,
            takes_bare_tools,
            call_ids,
            labels_results: labels_results(prober),
            reasoning: if source.contains(END_THINK) || source.contains(THINK) {
                ReasoningPlace::Tags
            } else {
                ReasoningPlace::Nowhere
            },
            before_reasoning: THINK.to_owned(),
            after_reasoning: format!("\n{END_THINK}\n\n"),
            strips_tags: !tagged.is_empty() && (!tagged.contains(MARK) || has_empty_block(&tagged)),
            moves_tags: false,
            developer_is_system: developer.is_none() || developer == opening_with("system"),
            generation_prompt: prompt[common_len(prompt.chars(), history.chars())..].to_owned(),
        };
        abilities.find_reasoning(prober, &tagged);
        abilities
    }

    /// `tagged` is the text of a small chat whose reasoning is typed in tags.
    fn find_reasoning(&mut self, prober: Prober, tagged: &str) {
        for place in REASONING_KEYS.map(ReasoningPlace::Key).into_iter().chain([ReasoningPlace::Part]) {
            let mut answer = turn("assistant", OTHER_MARK);
            place.put(&mut answer, MARK.into());
            let text = prober.render_with(&thinking(), &[question(), answer], false).unwrap_or_default();
            let Some((before, rest)) = text.split_once(MARK) else { continue };
            let Some((between, _)) = rest.split_once(OTHER_MARK) else { continue };
            // A template that does not know such a part may print it with its keys.
            if place == ReasoningPlace::Part && text.matches("type").count() > tagged.matches("type").count()
            {
                continue;
            }
            self.moves_tags = !text
                .split_whitespace()
                .flat_map(str::chars)
                .eq(tagged.split_whitespace().flat_map(str::chars));
            self.reasoning = place;
            before.clone_into(&mut self.before_reasoning);
            between.clone_into(&mut self.after_reasoning);
            return;
        }
    }
}

/// The arguments by which templates turn reasoning on.
fn thinking() -> Value {
    json!({ "enable_thinking": true, "thinking": true })
}

/// Whether the block around [`MARK`] comes right after another.
fn has_empty_block(text: &str) -> bool {
    let before = text.split(MARK).next().unwrap_or_default();
    before.trim_end().trim_end_matches(THINK).trim_end().ends_with(END_THINK)
}

fn labels_results(prober: Prober) -> bool {
    let other_id = "987654321";
    let mut calling = calls(2, Some(SHORT_ID));
    calling["tool_calls"][1]["id"] = other_id.into();
    calling["tool_calls"][1]["function"]["name"] = LISTED.into();
    let answering = |id, name: &str| {
        let mut result = result(Some(id));
        result["name"] = name.into();
        prober.render_with(&tools(), &[question(), calling.clone(), result], true)
    };
    answering(SHORT_ID, CALLED) != answering(other_id, LISTED)
}
