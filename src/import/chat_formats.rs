//! The chat formats that other trainers know by name.

use super::draft::Draft;
use super::jinja::from_own_format;
use super::keys::Keys;
use super::model;

/// A chat format that is simple enough to write out. Its parts are format strings over `content` and `eos`.
#[derive(Clone, Copy)]
pub struct Format {
    pub starts_with_bos: bool,
    /// Whether the white space around a message is dropped.
    pub trims: bool,
    pub system: Option<&'static str>,
    pub user: &'static str,
    pub generation_prompt: &'static str,
    pub answer: &'static str,
}

pub const CHATML: Format = Format {
    starts_with_bos: false,
    trims: false,
    system: Some("<|im_start|>system\n{content}<|im_end|>\n"),
    user: "<|im_start|>user\n{content}<|im_end|>\n",
    generation_prompt: "<|im_start|>assistant\n",
    answer: "{content}<|im_end|>\n",
};

pub const LLAMA3: Format = Format {
    starts_with_bos: true,
    trims: false,
    system: Some("<|start_header_id|>system<|end_header_id|>\n\n{content}<|eot_id|>"),
    user: "<|start_header_id|>user<|end_header_id|>\n\n{content}<|eot_id|>",
    generation_prompt: "<|start_header_id|>assistant<|end_header_id|>\n\n",
    answer: "{content}<|eot_id|>",
};

pub const ALPACA: Format = Format {
    starts_with_bos: true,
    trims: false,
    system: Some("{content}\n\n"),
    user: "### Instruction:\n{content}\n\n",
    generation_prompt: "### Response:\n",
    answer: "{content}{eos}\n\n",
};

/// Words that tell a model's family. `tral` ends Mistral, Mixtral and the names of their kin.
const FAMILIES: [&str; 8] = ["llama", "tral", "qwen", "gemma", "phi", "lfm", "gpt", "smollm"];

/// What a template's name stands for.
#[derive(Clone, Copy)]
pub enum Named {
    Written(Format),
    /// The format of the models that have this word in their names, whose own template is used.
    OwnOf(&'static str),
}

impl Format {
    fn template(&self) -> String {
        let content = if self.trims { "(message.content | trim)" } else { "message.content" };
        let part = |format: &str| from_own_format(format, &[("content", content), ("eos", "eos_token")]);
        let answer = format!("{}{}", self.generation_prompt, self.answer);
        let mut lines = Vec::new();
        if self.starts_with_bos {
            lines.push("{{ bos_token or \"\" }}".to_owned());
        }
        lines.push("{%- for message in messages -%}".to_owned());
        for (role, format) in
            [("system", self.system), ("user", Some(self.user)), ("assistant", Some(&answer))]
        {
            if let Some(format) = format {
                lines.push(format!(
                    "  {{%- if message.role == \"{role}\" -%}}{}{{%- endif -%}}",
                    part(format)
                ));
            }
        }
        lines.push("{%- endfor -%}".to_owned());
        lines.push(format!(
            "{{%- if add_generation_prompt -%}}{}{{%- endif -%}}",
            part(self.generation_prompt)
        ));
        lines.join("\n") + "\n"
    }
}

/// A fine-tuned model's name often says nothing of its family.
fn may_be_of(family: &str, words: &str) -> bool {
    words.contains(family) || !FAMILIES.iter().any(|other| words.contains(other))
}

/// Applies the template that `key` names. `remedy` says what to do about one that cannot be had.
pub fn apply(keys: &mut Keys, draft: &mut Draft, key: &str, name: &str, named: Option<Named>, remedy: &str) {
    match named {
        Some(Named::Written(format)) => draft.chat_template = Some((format.template(), key.to_owned())),
        Some(Named::OwnOf(family)) if may_be_of(family, &model::family_words(draft)) => {
            let difference = format!(
                "the model's own chat template is used in place of `{name}`; `peft preview` shows what it writes"
            );
            keys.differs(key, difference);
        }
        Some(Named::OwnOf(_)) => {
            keys.refuse(
                key,
                format!("is `{name}`, which does not seem to be this model's own format; {remedy}"),
            );
        }
        None => keys.refuse(key, format!("is `{name}`, a format that `peft` does not have; {remedy}")),
    }
}
