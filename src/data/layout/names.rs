//! The names by which columns are known. Training, pairs and `peft generate` all find a row's prompt by these.

/// These columns hold a chat's list of messages.
pub const CHATS: [&str; 3] = ["messages", "conversations", "conversation"];
/// This column holds a question, the plain text before a completion, or a list of messages.
pub const PROMPT: &str = "prompt";
pub const SIDES: [&str; 2] = ["chosen", "rejected"];
pub const SYSTEM: [&str; 2] = ["system", "system_prompt"];
/// Any chat may have these columns besides its turns.
pub const CHAT_EXTRAS: [&str; 5] = [SYSTEM[0], SYSTEM[1], "tools", "functions", "chat_template_kwargs"];
pub const TOKENS: [&str; 5] = ["input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"];

/// A column that holds what the user asks.
pub struct Question {
    pub column: &'static str,
    /// Each of these columns makes one round of a chat with it.
    pub answers: &'static [&'static str],
    /// Whether it is the user's turn in a preference pair that has no `prompt`.
    pub in_pairs: bool,
}

/// The more telling columns come first.
pub const QUESTIONS: [Question; 7] = [
    Question { column: PROMPT, answers: &["response"], in_pairs: false },
    Question { column: "instruction", answers: &["output", "response"], in_pairs: true },
    Question { column: "question", answers: &["answer", "response"], in_pairs: true },
    Question { column: "query", answers: &["response"], in_pairs: false },
    Question { column: "problem", answers: &["solution"], in_pairs: false },
    Question { column: "input", answers: &["output"], in_pairs: true },
    Question { column: "user", answers: &["assistant"], in_pairs: false },
];

/// The columns of a classifier's one or two texts. The more telling ones come first.
pub const CLASSIFIED_TEXTS: [(&str, Option<&str>); 7] = [
    ("text", Some("text_pair")),
    ("sentence1", Some("sentence2")),
    ("premise", Some("hypothesis")),
    ("question1", Some("question2")),
    ("question", Some("sentence")),
    ("text", None),
    ("sentence", None),
];
pub const PAGE: [&str; 3] = ["image", "words", "boxes"];
pub const TOKENIZED_PAGE: [&str; 3] = ["input_ids", "bbox", "image"];

pub fn questions() -> impl Iterator<Item = &'static str> {
    QUESTIONS.iter().map(|question| question.column)
}

pub fn pair_questions() -> impl Iterator<Item = &'static str> {
    QUESTIONS.iter().filter(|question| question.in_pairs).map(|question| question.column)
}

/// The columns that may hold a pair's prompt. `messages` comes late, because it often repeats the chosen side.
pub fn pair_prompts() -> impl Iterator<Item = &'static str> {
    [PROMPT, "conversations", "messages"].into_iter().chain(pair_questions())
}

/// The columns that may hold the context of the question in `column`. Alpaca has `input`, and Dolly `context`.
pub fn contexts(column: &str) -> &'static [&'static str] {
    if column == "instruction" { &["input", "context"] } else { &["context"] }
}

/// Every name by which some layout reads a column.
pub fn all() -> Vec<&'static str> {
    let mut names = vec!["completion", "label", "context", "history", "token_type_ids"];
    names.extend([&CHATS[..], &SIDES, &CHAT_EXTRAS, &TOKENS, &PAGE, &TOKENIZED_PAGE].concat());
    for question in QUESTIONS {
        names.push(question.column);
        names.extend(question.answers);
    }
    for (first, second) in CLASSIFIED_TEXTS {
        names.push(first);
        names.extend(second);
    }
    names
}

/// A name without its letter case, and with `_` between its words.
pub fn normalized(name: &str) -> String {
    let is_separator = |c: char| c.is_whitespace() || "_-\u{feff}".contains(c);
    let words: Vec<&str> = name.split(is_separator).filter(|word| !word.is_empty()).collect();
    words.join("_").to_lowercase()
}
