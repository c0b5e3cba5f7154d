//! The tokenizer classes of transformers 5, and which of them `AutoTokenizer` picks for a model.

use serde_json::{Value, json};
use tokenizers::ModelWrapper;

use super::sources::Sources;
use crate::model::Family;

/// All but `Generic` take the vocabulary and the merges from `tokenizer.json`, and replace its other steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Generic,
    Llama,
    CodeLlama,
    Gemma,
    Qwen2,
    Qwen3_5,
    Gpt2,
    GptNeoX,
    Roberta,
    XlmRoberta,
    Bert,
}

/// Each name may also end in `Fast`.
const NAMES: [(&str, Class); 17] = [
    ("PreTrainedTokenizer", Class::Generic),
    ("TokenizersBackend", Class::Generic),
    ("LlamaTokenizer", Class::Llama),
    ("CodeLlamaTokenizer", Class::CodeLlama),
    ("GemmaTokenizer", Class::Gemma),
    ("Qwen2Tokenizer", Class::Qwen2),
    ("Qwen3_5Tokenizer", Class::Qwen3_5),
    ("GPT2Tokenizer", Class::Gpt2),
    ("GPTNeoXTokenizer", Class::GptNeoX),
    ("RobertaTokenizer", Class::Roberta),
    ("XLMRobertaTokenizer", Class::XlmRoberta),
    ("BertTokenizer", Class::Bert),
    ("DistilBertTokenizer", Class::Bert),
    ("ElectraTokenizer", Class::Bert),
    ("MobileBertTokenizer", Class::Bert),
    ("LayoutLMTokenizer", Class::Bert),
    ("LayoutLMv2Tokenizer", Class::Bert),
];

/// The name of `Class::Generic` that transformers 4 knows too.
pub const GENERIC_NAME: &str = "PreTrainedTokenizerFast";

/// The class that transformers uses for this `model_type`, whichever the model's files name.
pub fn imposed_name(model_config: &Value) -> Option<&'static str> {
    Family::of(model_config)?.imposed_tokenizer_class
}

/// The name of the class that `AutoTokenizer` picks, when it may run none of the model's own code.
pub fn picked_name(sources: &Sources) -> &str {
    let Sources { config, model_config, .. } = sources;
    let named = config["tokenizer_class"].as_str().or(model_config["tokenizer_class"].as_str());
    let has_own_code = config["auto_map"].is_array() || !config["auto_map"]["AutoTokenizer"].is_null();
    let imposed = imposed_name(model_config);
    let picked = if has_own_code { named.or(imposed) } else { imposed.or(named) };
    let fallback = if sources.definition().is_some() { GENERIC_NAME } else { "BertTokenizer" };
    picked.or_else(|| assumed_name(model_config)).unwrap_or(fallback)
}

/// The class that transformers assumes when the model's files name none.
fn assumed_name(model_config: &Value) -> Option<&'static str> {
    Family::of(model_config)?.tokenizer_class
}

impl Class {
    pub fn named(name: &str) -> Option<Self> {
        let name = name.trim_end_matches("Fast");
        NAMES.iter().find(|(known, _)| *known == name).map(|(_, class)| *class)
    }

    /// Whether the class's steps produce the symbols that this vocabulary is made of. Otherwise they lose text.
    pub fn suits(self, tokenizer: &tokenizers::Tokenizer) -> bool {
        let steps = json!([tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()]);
        let is_byte_level = steps.to_string().contains("\"ByteLevel\"");
        let model = tokenizer.get_model();
        match self {
            Self::Generic => true,
            Self::Llama | Self::CodeLlama | Self::Gemma => {
                matches!(model, ModelWrapper::BPE(_)) && !is_byte_level
            }
            Self::Qwen2 | Self::Qwen3_5 | Self::Gpt2 | Self::GptNeoX | Self::Roberta => {
                matches!(model, ModelWrapper::BPE(_)) && is_byte_level
            }
            Self::XlmRoberta => matches!(model, ModelWrapper::Unigram(_)),
            Self::Bert => matches!(model, ModelWrapper::WordPiece(_)),
        }
    }

    /// The special tokens that the class has unless the model's files say otherwise.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Generic => &[],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::CodeLlama => &[
                ("bos_token", "<s>"),
                ("eos_token", "</s>"),
                ("unk_token", "<unk>"),
                ("prefix_token", "\u{2581}<PRE>"),
                ("middle_token", "\u{2581}<MID>"),
                ("suffix_token", "\u{2581}<SUF>"),
                ("eot_token", "\u{2581}<EOT>"),
                ("fill_token", "<FILL_ME>"),
            ],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Qwen2 | Self::Qwen3_5 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::GptNeoX => {
                &[("bos_token", END), ("eos_token", END), ("unk_token", END), ("pad_token", "<|padding|>")]
            }
            Self::Roberta | Self::XlmRoberta => &[
                ("bos_token", "<s>"),
                ("eos_token", "</s>"),
                ("unk_token", "<unk>"),
                ("sep_token", "</s>"),
                ("pad_token", "<pad>"),
                ("cls_token", "<s>"),
                ("mask_token", "<mask>"),
            ],
            Self::Bert => &[
                ("unk_token", "[UNK]"),
                ("sep_token", "[SEP]"),
                ("pad_token", "[PAD]"),
                ("cls_token", "[CLS]"),
                ("mask_token", "[MASK]"),
            ],
        }
    }
}
