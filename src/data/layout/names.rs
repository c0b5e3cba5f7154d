//! The names by which columns are known. Training, pairs and `peft generate` all find a row's prompt by these.

/// These columns hold a chat's list of messages.
pub const CHATS: [&str; 3] = ["messages", "conversations", "conversation"];
/// This column holds a question, the plain text before a completion, or a list of messages.
pub const PROMPT: &str = "prompt";
pub const SIDES: [&str; 2] = ["chosen", "rejected"];
/// xLAM's column for an answer that is a list of calls.
pub const CALLS: &str = "answers";
pub const SYSTEM: [&str; 5] =
    ["system", "system_prompt", "system_message", "system_instruction", "systemInstruction"];
/// The Responses API's system message, beside an `input` of messages.
pub const INSTRUCTIONS: &str = "instructions";
pub const TOOLS: [&str; 3] = ["tools", "functions", "toolConfig"];
/// These columns are given to the chat template under their own names.
pub const TEMPLATE_ARGUMENTS: [&str; 3] = ["enable_thinking", "reasoning_effort", "documents"];
/// These columns hold the reasoning of a row's answer.
pub const REASONING: [&str; 10] = [
    "reasoning_content",
    "reasoning",
    "reasoning_trace",
    "thinking",
    "think",
    "thought",
    "thoughts",
    "chain_of_thought",
    "cot",
    "complex_cot",
];
/// These hold the reasoning of each of the [`SIDES`].
pub const SIDE_REASONING: [[&str; 2]; 2] =
    [["chosen_reasoning", "chosen_thinking"], ["rejected_reasoning", "rejected_thinking"]];
pub const MEDIA: [&str; 6] = ["image", "images", "audio", "audios", "video", "videos"];

/// These marks of a row or a message say how much it counts.
pub const WEIGHT_MARKS: [&str; 4] = ["weight", "sample_weight", "loss_weight", "loss_scale"];
/// These marks are false for what is not to be trained.
pub const TRAIN_MARKS: [&str; 8] = [
    "loss",
    "loss_mask",
    "step_loss_mask",
    "compute_loss",
    "train",
    "training",
    "trainable",
    "train_on_turn",
];
/// These marks are true for what is not to be trained.
pub const MASK_MARKS: [&str; 2] = ["masked", "is_masked"];
/// These columns say whether a row's answer is a good one.
pub const VERDICTS: [&str; 13] = [
    "label",
    "labels",
    "kto_tag",
    "is_correct",
    "correct",
    "correctness",
    "is_good",
    "desirable",
    "accepted",
    "passed",
    "success",
    "resolved",
    "reward",
];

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
/// These may hold the reference of a prompt that the model answers itself.
pub const REFERENCES: [&str; 7] =
    ["completion", "answer", "response", "output", "solution", "assistant", "ground_truth"];
pub const WORDS: [&str; 2] = ["tokens", "words"];
/// These hold a list with each word's tag, or with a whole row's tags.
pub const TAGS: [&str; 4] = ["ner_tags", "labels", "tags", "label"];
/// The columns of an anchor and of the text that matches it. The more telling ones come first.
pub const MATCHES: [(&str, &str); 6] = [
    ("anchor", "positive"),
    ("query", "positive"),
    ("query", "document"),
    ("query", "passage"),
    ("query", "answer"),
    ("question", "answer"),
];
/// This column, its plural, and `negative_1` and so on hold texts that do not match the anchor.
pub const NEGATIVE: &str = "negative";
/// By how much a pair's chosen side is to score higher.
pub const MARGIN: &str = "margin";
pub const PAGE: [&str; 3] = ["image", "words", "boxes"];
/// A list in one of these columns says which turns or tokens to train, whatever its entries are.
pub const TURN_MARKS: [&str; 4] = ["mask", "train_on_turns", "train_turns", "roles_to_train"];
pub const TOKENIZED_PAGE: [&str; 3] = ["input_ids", "bbox", "image"];

/// Any chat may have these columns besides its turns.
pub fn chat_extras() -> Vec<&'static str> {
    let reasoning = [&REASONING[..], SIDE_REASONING.as_flattened()].concat();
    [&SYSTEM[..], &TOOLS, &["chat_template_kwargs"], &TEMPLATE_ARGUMENTS, &reasoning].concat()
}

pub fn questions() -> impl Iterator<Item = &'static str> {
    QUESTIONS.iter().map(|question| question.column)
}

pub fn pair_questions() -> impl Iterator<Item = &'static str> {
    QUESTIONS.iter().filter(|question| question.in_pairs).map(|question| question.column)
}

/// The columns that may hold a pair's prompt. `messages` comes late, because it often repeats the chosen side.
pub fn pair_prompts() -> impl Iterator<Item = &'static str> {
    [PROMPT, "conversations", "conversation", "messages"].into_iter().chain(pair_questions())
}

/// The columns that may hold the context of the question in `column`. Alpaca has `input`, and Dolly `context`.
pub fn contexts(column: &str) -> &'static [&'static str] {
    if column == "instruction" { &["input", "context"] } else { &["context"] }
}

/// Every name by which some layout reads a column.
pub fn all() -> Vec<&'static str> {
    let mut names = vec!["completion", "label", "context", "history", "token_type_ids"];
    names.extend([&CHATS[..], &SIDES, &chat_extras(), &TOKENS, &PAGE, &TOKENIZED_PAGE].concat());
    names.extend(
        [
            &MEDIA[..],
            &WEIGHT_MARKS,
            &TRAIN_MARKS,
            &MASK_MARKS,
            &TURN_MARKS,
            &VERDICTS,
            &[CALLS, INSTRUCTIONS],
        ]
        .concat(),
    );
    names.extend([&REFERENCES[..], &WORDS, &TAGS, &[NEGATIVE, "negatives", MARGIN, "score"]].concat());
    names.extend(MATCHES.into_iter().flat_map(<[&str; 2]>::from));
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
