//! The patterns by which byte-level tokenizers split a text into words, and llama.cpp's names for them.

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const QWEN3_5: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub struct Pattern {
    pub regex: &'static str,
    /// Whether a word that is a token skips the merges.
    pub skips_merges: bool,
    /// The values of `tokenizer.ggml.pre` that mean this. The first is the one that is written.
    pub names: &'static [&'static str],
}

pub const PATTERNS: [Pattern; 6] = [
    Pattern {
        regex: LLAMA3,
        skips_merges: true,
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"],
    },
    Pattern { regex: LLAMA3, skips_merges: false, names: &["smaug-bpe", "dbrx"] },
    Pattern { regex: QWEN2, skips_merges: false, names: &["qwen2", "deepseek-r1-qwen", "megrez"] },
    Pattern { regex: QWEN3_5, skips_merges: false, names: &["qwen35"] },
    Pattern { regex: TEKKEN, skips_merges: true, names: &["tekken", "pixtral"] },
    Pattern { regex: GPT4O, skips_merges: false, names: &["gpt-4o", "llama4"] },
];
