//! The `tokenizer.json` that splits text as llama.cpp does with a file's keys, and the files that go with it.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::{Value, json};

use super::keys::Keys;
use super::patterns::PATTERNS;
use crate::error::Result;
use crate::files::gguf::GgufFile;

const SPACE: &str = "▁";
/// Splitting a token in every way takes the square of its length.
const MAX_PIECE_BYTES: usize = 1024;

/// llama.cpp knows these ends of a text or a turn by their text.
const ENDS: [&str; 11] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "</s>",
];

/// The numbers of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenKind {
    Normal = 1,
    Unknown = 2,
    /// Matched whole, and not shown in answers.
    Control = 3,
    /// Matched whole, and shown.
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl TokenKind {
    /// Where a model's name says Phi-3, llama.cpp drops the white space after each added token but these. It
    /// fails unless they and `</s>` are there. There is no key for that.
    pub const PHI3_UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

    fn numbered(number: i32) -> Self {
        let others = [Self::Unknown, Self::Control, Self::UserDefined, Self::Unused, Self::Byte];
        others.into_iter().find(|kind| *kind as i32 == number).unwrap_or(Self::Normal)
    }
}

pub struct TokenizerFiles {
    pub definition: Value,
    pub config: Value,
    /// The ids of the special tokens, as `config.json` and `generation_config.json` have them.
    pub ids: Value,
}

struct Vocabulary<'a> {
    keys: Keys<'a>,
    tokens: Vec<(String, TokenKind)>,
}

pub fn of(file: &GgufFile) -> Result<TokenizerFiles> {
    let keys = Keys { file, prefix: "tokenizer.ggml" };
    let vocabulary = Vocabulary::read(keys)?;
    let mut kind: String = keys.required("model")?;
    if keys.optional::<String>("pre")?.is_some_and(|name| name == "gemma4") {
        kind = "gemma4".to_owned();
    }
    let mut definition = match kind.as_str() {
        "gpt2" => vocabulary.byte_level()?,
        "llama" => {
            let adds_spaces = keys.optional("add_space_prefix")?.unwrap_or(true);
            vocabulary.pieces(vocabulary.merges_by_score()?, adds_spaces)?
        }
        "gemma4" => vocabulary.pieces(vocabulary.listed_merges()?, false)?,
        _ => return Err(keys.unsupported("model")),
    };
    definition["model"]["type"] = "BPE".into();
    definition["model"]["vocab"] = vocabulary.tokens.iter().map(|(text, _)| text.as_str()).zip(0..).collect();
    definition["added_tokens"] = vocabulary.added_tokens()?.into();

    // These are llama.cpp's defaults.
    let usual = |id: u32| (kind == "llama").then_some(id);
    let usually_adds_bos = kind != "gpt2" || definition["model"]["ignore_merges"] == true;
    let bos = vocabulary.special("bos", usual(1))?;
    // Early files of Gemma 4 say no, and llama.cpp overrules them.
    let adds_bos = kind == "gemma4" || keys.optional("add_bos_token")?.unwrap_or(usually_adds_bos);
    let leading = bos.filter(|_| adds_bos);
    if let Some((id, text)) = leading {
        definition["post_processor"] = putting_first(id, text);
    }
    let eos = vocabulary.special("eos", usual(2))?;
    let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast" });
    let unknown = vocabulary.special("unknown", usual(0))?;
    let padding = vocabulary.special("padding", None)?;
    for (name, token) in
        [("bos_token", bos), ("eos_token", eos), ("unk_token", unknown), ("pad_token", padding)]
    {
        if let Some((_, text)) = token {
            config[name] = text.into();
        }
    }
    if let Some(templates) = chat_templates(file, leading.map(|(_, text)| text))? {
        config["chat_template"] = templates;
    }
    let mut ends = vocabulary.other_ends()?;
    ends.extend(eos.map(|(id, _)| id));
    let [bos, padding] = [bos, padding].map(|token| token.map(|(id, _)| id));
    let ids = json!({ "bos_token_id": bos, "eos_token_id": ends, "pad_token_id": padding });
    Ok(TokenizerFiles { definition, config, ids })
}

/// The one template, or the list of the named ones. llama.cpp puts the `leading` BOS before a chat too.
fn chat_templates(file: &GgufFile, leading: Option<&str>) -> Result<Option<Value>> {
    let keys = Keys { file, prefix: "tokenizer" };
    let with_bos = |source: String| {
        let lacks_bos = leading.is_some_and(|text| !source.contains(text) && !source.contains("bos_token"));
        if lacks_bos { format!("{{{{ bos_token }}}}{source}") } else { source }
    };
    let default = keys.optional("chat_template")?.map(with_bos);
    let names: Vec<String> = keys.optional("chat_templates")?.unwrap_or_default();
    if names.is_empty() {
        return Ok(default.map(Value::from));
    }
    let mut all = Vec::from_iter(default.map(|source| json!({ "name": "default", "template": source })));
    for name in names {
        let source = with_bos(keys.required(&format!("chat_template.{name}"))?);
        all.push(json!({ "name": name, "template": source }));
    }
    Ok(Some(all.into()))
}

/// The post-processor that puts a token before each text.
fn putting_first(id: u32, text: &str) -> Value {
    let row = |name: &str, type_id: u32| {
        [
            json!({ "SpecialToken": { "id": text, "type_id": type_id } }),
            json!({ "Sequence": { "id": name, "type_id": type_id } }),
        ]
    };
    let pair = [row("A", 0), row("B", 1)].concat();
    json!({
        "type": "TemplateProcessing",
        "single": row("A", 0),
        "pair": pair,
        "special_tokens": { text: { "id": text, "ids": [id], "tokens": [text] } },
    })
}

impl<'a> Vocabulary<'a> {
    fn read(keys: Keys<'a>) -> Result<Self> {
        let texts: Vec<String> = keys.required("tokens")?;
        let kinds: Vec<i32> = keys.optional("token_type")?.unwrap_or_else(|| vec![1; texts.len()]);
        if kinds.len() != texts.len() {
            return Err(keys.damaged("token_type", "has not one entry for each token"));
        }
        let mut seen = BTreeSet::new();
        if let Some(text) = texts.iter().find(|text| text.is_empty() || !seen.insert(*text)) {
            return Err(
                keys.damaged("tokens", &format!("has the token {text:?}, which is empty or is there twice"))
            );
        }
        let mut tokens = Vec::from_iter(texts.into_iter().zip(kinds.into_iter().map(TokenKind::numbered)));
        // The last tokens only fill up the table.
        while tokens.pop_if(|(_, kind)| *kind == TokenKind::Unused).is_some() {}
        Ok(Self { keys, tokens })
    }

    /// The id and the text of the token that is `name`, such as `bos`.
    fn special(&self, name: &str, usual: Option<u32>) -> Result<Option<(u32, &str)>> {
        let id = self.keys.optional(&format!("{name}_token_id"))?.or(usual);
        // Writers give an id out of range for a token that the model lacks.
        Ok(id.and_then(|id| Some((id, self.tokens.get(id as usize)?.0.as_str()))))
    }

    /// The ids besides EOS at which llama.cpp ends an answer.
    fn other_ends(&self) -> Result<BTreeSet<u32>> {
        let named = [self.special("eot", None)?, self.special("eom", None)?];
        let mut ends = BTreeSet::from_iter(named.into_iter().flatten().map(|(id, _)| id));
        // `peft merge` lists all of them.
        if let Some(listed) = self.keys.optional::<Vec<u32>>("eos_token_ids")? {
            ends.extend(listed.into_iter().filter(|id| (*id as usize) < self.tokens.len()));
            return Ok(ends);
        }
        let is_end =
            |(text, kind): &(String, TokenKind)| *kind == TokenKind::Control && ENDS.contains(&&**text);
        ends.extend((0..).zip(&self.tokens).filter(|(_, token)| is_end(token)).map(|(id, _)| id));
        Ok(ends)
    }

    fn added_tokens(&self) -> Result<Vec<Value>> {
        let name: Option<String> = Keys { prefix: "general", ..self.keys }.optional("name")?;
        let name = name.unwrap_or_default().to_lowercase();
        let is_phi3 = name.contains("phi3") || name.contains("phi-3");
        let is_added =
            |kind| matches!(kind, TokenKind::Unknown | TokenKind::Control | TokenKind::UserDefined);
        let added = self.tokens.iter().enumerate().filter(|(_, (_, kind))| is_added(*kind));
        let describe = |(id, (text, kind)): (usize, &(String, TokenKind))| {
            json!({
                "id": id,
                "content": text,
                "special": *kind != TokenKind::UserDefined,
                "rstrip": is_phi3 && !TokenKind::PHI3_UNSTRIPPED.contains(&text.as_str()),
                "lstrip": false,
                "single_word": false,
                "normalized": false,
            })
        };
        Ok(added.map(describe).collect())
    }

    /// As in llama.cpp, a merge's left part has at least one character, which may be a space.
    fn listed_merges(&self) -> Result<Vec<[String; 2]>> {
        let merges: Vec<String> = self.keys.required("merges")?;
        let known = HashSet::<_>::from_iter(self.tokens.iter().map(|(text, _)| text.as_str()));
        let split = |merge: &String| {
            let (at, _) = merge.match_indices(' ').find(|(at, _)| *at > 0)?;
            let halves = [merge[..at].to_owned(), merge[at + 1..].to_owned()];
            let are_tokens =
                halves.iter().chain([&halves.concat()]).all(|text| known.contains(text.as_str()));
            are_tokens.then_some(halves)
        };
        let merges: Option<Vec<_>> = merges.iter().map(split).collect();
        merges.ok_or_else(|| {
            self.keys.damaged("merges", "has an entry that does not join two tokens into a third")
        })
    }

    /// llama.cpp joins any neighbours that make a token, and first those whose token has the highest score.
    fn merges_by_score(&self) -> Result<Vec<[String; 2]>> {
        let scores: Vec<f32> = self.keys.optional("scores")?.unwrap_or_else(|| vec![0.0; self.tokens.len()]);
        if scores.len() < self.tokens.len() {
            return Err(self.keys.damaged("scores", "has fewer entries than there are tokens"));
        }
        let normal = self.tokens.iter().zip(scores).filter(|((_, kind), _)| *kind == TokenKind::Normal);
        let mut pieces = Vec::from_iter(normal.map(|((text, _), score)| (text.as_str(), score)));
        if pieces.iter().any(|(text, _)| text.len() > MAX_PIECE_BYTES) {
            return Err(self
                .keys
                .damaged("tokens", &format!("has one of more than {MAX_PIECE_BYTES} bytes")));
        }
        let known = HashMap::<_, _>::from_iter(pieces.iter().copied());
        pieces.sort_by(|(_, left), (_, right)| right.total_cmp(left));
        let halves =
            pieces.iter().flat_map(|(text, _)| text.char_indices().skip(1).map(|(at, _)| text.split_at(at)));
        let merges = halves.filter(|(left, right)| known.contains_key(left) && known.contains_key(right));
        Ok(merges.map(|(left, right)| [left.to_owned(), right.to_owned()]).collect())
    }

    fn byte_level(&self) -> Result<Value> {
        let name: String = self.keys.required("pre")?;
        let pattern = PATTERNS.iter().find(|pattern| pattern.names.contains(&name.as_str()));
        let first = match (name.as_str(), pattern) {
            ("gpt-2", _) => None,
            ("smollm", _) => Some(json!({ "type": "Digits", "individual_digits": true })),
            (_, Some(pattern)) => Some(json!({
                "type": "Split",
                "pattern": { "Regex": pattern.regex },
                "behavior": "Isolated",
                "invert": false,
            })),
            _ => return Err(self.keys.unsupported("pre")),
        };
        let bytes = json!({
            "type": "ByteLevel",
            "add_prefix_space": false,
            "trim_offsets": false,
            "use_regex": pattern.is_none(),
        });
        Ok(json!({
            "pre_tokenizer": { "type": "Sequence", "pretokenizers": Vec::from_iter(first.iter().chain([&bytes])) },
            "decoder": bytes,
            "model": {
                "merges": self.listed_merges()?,
                "ignore_merges": pattern.is_some_and(|pattern| pattern.skips_merges),
            },
        }))
    }

    /// `adds_spaces` puts one at the start of a text, and after each added token.
    fn pieces(&self, merges: Vec<[String; 2]>, adds_spaces: bool) -> Result<Value> {
        let replace =
            |old: &str, new: &str| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
        let mut normalizers = vec![replace(" ", SPACE)];
        let mut decoders =
            vec![replace(SPACE, " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        if adds_spaces {
            normalizers.insert(0, json!({ "type": "Prepend", "prepend": SPACE }));
            decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        let unknown = self.special("unknown", Some(0))?.map(|(_, text)| text);
        Ok(json!({
            "normalizer": { "type": "Sequence", "normalizers": normalizers },
            "decoder": { "type": "Sequence", "decoders": decoders },
            "model": { "merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown },
        }))
    }
}
