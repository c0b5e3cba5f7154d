//! Ollama's Go template, derived from a Jinja one.
//!
//! Rendering conversations whose messages are marks shows what the template writes between messages.
//! Further conversations then test whether that is all it does.

use crate::error::{Error, Result};

/// A role and a content.
pub type Turn<'a> = (&'a str, &'a str);
/// Gives the prompt for the answer to a conversation.
pub type Render<'a> = &'a dyn Fn(&[Turn]) -> Result<String>;

const SYSTEM: &str = "system";
const USER: &str = "user";
const ASSISTANT: &str = "assistant";
/// Private-use characters, which templates neither strip nor look for.
const MARK: &str = "\u{f8f3}\u{f8f4}";
const BLANKS: [char; 4] = [' ', '\n', '\t', '\r'];
/// Between messages that must share a turn, as Ollama itself joins them.
const JOINT: &str = "\n\n";

/// Go's templates have no `trim`, and no subtraction: `len (slice . 1)` is the length less one.
const GO_TRIM: &str = r#"{{- define "trim" }}
{{- if not . }}
{{- else if eq (slice . 0 1) " " "\n" "\t" "\r" }}{{ template "trim" slice . 1 }}
{{- else if eq (slice . (len (slice . 1))) " " "\n" "\t" "\r" }}{{ template "trim" slice . 0 (len (slice . 1)) }}
{{- else }}{{ . }}
{{- end }}
{{- end }}
"#;

const CASES: [(&str, &[Turn]); 6] = [
    ("one question", &[(USER, "Who?")]),
    ("a system message", &[(SYSTEM, "Be brief."), (USER, "Who?")]),
    ("several turns", &[(USER, "A?"), (ASSISTANT, "B."), (USER, "C?"), (ASSISTANT, "D."), (USER, "E?")]),
    (
        "several turns after a system message",
        &[(SYSTEM, "S."), (USER, "A?"), (ASSISTANT, "B."), (USER, "C?"), (ASSISTANT, "D."), (USER, "E?")],
    ),
    (
        "messages with white space or markup",
        &[(USER, " \n<a> & \"b\"\n\nc\t\n"), (ASSISTANT, "\n d\r\n\n e "), (USER, "  {{ f }}\n")],
    ),
    (
        "an earlier answer that has <think> in it",
        &[(USER, "A?"), (ASSISTANT, "<think>\nB\n</think>\n\nC."), (USER, "D?")],
    ),
];

/// What a template writes around the messages.
pub struct Frame {
    /// Before and after a system message, up to the first question.
    around_system: [String; 2],
    /// Before the first question where there is none. It has the template's own system message.
    opening: String,
    before_answer: String,
    after_answer: String,
    /// After the last question.
    closing: String,
    /// The roles whose messages lose the white space at their ends.
    trimmed: Vec<&'static str>,
}

/// The `N` texts before, between and after the messages of `roles`.
fn gaps<const N: usize>(render: Render, roles: &[&str]) -> Option<[String; N]> {
    let text = render(&Vec::from_iter(roles.iter().map(|role| (*role, MARK)))).ok()?;
    Vec::from_iter(text.split(MARK).map(str::to_owned)).try_into().ok()
}

fn trims(render: Render, role: &str) -> bool {
    let (padded, roles) = (format!("\t{MARK}\t"), [SYSTEM, USER, ASSISTANT, USER]);
    let turns = roles[usize::from(role != SYSTEM)..]
        .iter()
        .map(|one| (*one, if *one == role { &*padded } else { "a" }));
    render(&Vec::from_iter(turns)).is_ok_and(|text| text.contains(MARK) && !text.contains(&padded))
}

impl Frame {
    pub fn derive(render: Render) -> Result<Self> {
        let [opening, closing] = gaps(render, &[USER]).ok_or_else(|| {
            let cause =
                "the chat template does not write a question once and as it is, so it has no twin in Ollama";
            Error::input(cause, "use `peft merge --format safetensors`")
        })?;
        let [before_answer, after_answer] = match gaps(render, &[USER, ASSISTANT, USER]) {
            Some([_, before, after, _]) => [before, after],
            None => [closing.clone(), opening.clone()],
        };
        // Where a template has no system turn, the message leads the first question.
        let around_system = match gaps(render, &[SYSTEM, USER]) {
            Some([before, after, _]) => [before, after],
            None => [opening.clone(), JOINT.to_owned()],
        };
        let trimmed = [SYSTEM, USER, ASSISTANT].into_iter().filter(|role| trims(render, role)).collect();
        Ok(Self { around_system, opening, before_answer, after_answer, closing, trimmed })
    }

    /// What the Go template gives for turns that alternate.
    fn render(&self, turns: &[Turn]) -> String {
        let mut text = if turns[0].0 == SYSTEM { String::new() } else { self.opening.clone() };
        for (role, content) in turns {
            let [before, after] = match *role {
                SYSTEM => self.around_system.each_ref().map(String::as_str),
                ASSISTANT => [&*self.before_answer, &self.after_answer],
                _ => ["", ""],
            };
            let is_trimmed = self.trimmed.contains(role);
            text.extend([before, if is_trimmed { content.trim_matches(BLANKS) } else { content }, after]);
        }
        text + &self.closing
    }

    /// A kind of conversation that the Jinja template takes, and renders otherwise.
    pub fn first_difference(&self, render: Render) -> Option<&'static str> {
        let differs = |turns| render(turns).is_ok_and(|text| text != self.render(turns));
        CASES.into_iter().find(|(_, turns)| differs(turns)).map(|(case, _)| case)
    }

    /// `system` is the message for a conversation that brings none. A conversation that ends in an answer
    /// is left open, for the model to go on with.
    pub fn to_go(&self, system: Option<&str>) -> String {
        let content = |role, value: &str| match self.trimmed.contains(&role) {
            true => format!("{{{{ template \"trim\" {value} }}}}"),
            false => format!("{{{{ {value} }}}}"),
        };
        let given = system.filter(|text| !text.is_empty());
        let given = given.map_or(".System".to_owned(), |text| format!("or .System {}", literal(text)));
        let [before_system, after_system] = self.around_system.each_ref().map(|text| print(text));
        let [opening, before_answer, after_answer, closing] =
            [&self.opening, &self.before_answer, &self.after_answer, &self.closing].map(|text| print(text));
        let (system, joint) = (content(SYSTEM, "$system"), print(JOINT));
        let (question, answer) = (content(USER, ".Content"), content(ASSISTANT, ".Content"));
        let trim = if self.trimmed.is_empty() { "" } else { GO_TRIM };
        format!(
            r#"{trim}{{{{- $system := {given} }}}}
{{{{- if $system }}}}{before_system}{system}{after_system}
{{{{- else }}}}{opening}
{{{{- end }}}}
{{{{- $last := "none" }}}}
{{{{- range .Messages }}}}
{{{{- if eq .Role "assistant" }}}}
{{{{- if eq $last "assistant" }}}}{joint}{{{{ else }}}}{before_answer}{{{{ end }}}}{answer}
{{{{- $last = "assistant" }}}}
{{{{- else if ne .Role "system" }}}}
{{{{- if eq $last "assistant" }}}}{after_answer}{{{{ else if eq $last "user" }}}}{joint}{{{{ end }}}}{question}
{{{{- $last = "user" }}}}
{{{{- end }}}}
{{{{- end }}}}
{{{{- if ne $last "assistant" }}}}{closing}{{{{ end }}}}"#
        )
    }
}

/// A Go string that can end neither itself nor the Modelfile's `"""`, and that has only characters which
/// Ollama's parser keeps.
fn literal(text: &str) -> String {
    let escape = |one: char| match one {
        '\n' => r"\n".to_owned(),
        '\\' => r"\\".to_owned(),
        ' '..='~' if one != '"' => one.to_string(),
        ..='\u{ffff}' => format!(r"\u{:04x}", u32::from(one)),
        _ => format!(r"\U{:08x}", u32::from(one)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

fn print(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("{{{{ {} }}}}", literal(text)) }
}
