//! An adapter's model card. Its lines give the model that was evaluated, and it holds no row and no private path.

use serde_json::json;

use super::names::{BASE_FILE, HTML_FILE, MODEL_CARD_FILE, PROMPTING_FILE, RECIPE_FILE, SAMPLE_ANSWERS_FILE};
use super::origin::public_name;
use super::provenance::Provenance;
use crate::adapter::{self, Adapter, Kind};
use crate::config::Quant;
use crate::files::shell_word;

/// The values that vLLM takes for `--max-lora-rank`.
const VLLM_RANKS: [usize; 9] = [1, 8, 16, 32, 64, 128, 256, 320, 512];

/// `text_files` are the names of the files that say how the adapter reads and writes text.
pub fn model_card(run: Provenance, adapter: &Adapter, text_files: &[&str]) -> String {
    let is_classifier = !run.train.classes.is_empty();
    // The Hub rejects a card whose `base_model` is not one of its ids.
    let base_model = match run.base.files.commit() {
        Some(_) => format!("base_model: {}\n", json!(public_name(run.base))),
        None => String::new(),
    };
    let pipeline = if is_classifier { "text-classification" } else { "text-generation" };
    let command = if is_classifier {
        "predict --from . --input rows.jsonl"
    } else {
        r#"generate --from . --prompt "Hello""#
    };
    let servers = if is_classifier { String::new() } else { servers(run, adapter) };
    format!(
        "---
{base_model}library_name: peft
pipeline_tag: {pipeline}
tags:
- lora
---

# A LoRA adapter

Rank {rank}, alpha {alpha}, {weights} weights. It was trained on {rows} rows, with the base model {held}.
{local_base}Run these from this folder.

```sh
peft {command}
```

## transformers

{transformers}{servers}
## Publishing

{publishing}",
        rank = run.recipe.lora.r,
        alpha = run.recipe.lora.lora_alpha,
        weights = adapter.trained_weights(),
        rows = run.train.examples.len(),
        held = run.recipe.model.quant.as_held(),
        local_base = local_base(run),
        transformers = transformers(run, adapter),
        publishing = publishing(adapter, text_files),
    )
}

fn local_base(run: Provenance) -> String {
    if run.base.files.commit().is_some() {
        return String::new();
    }
    format!(
        "The base model is a folder named {}. Where a line has that name, give its path. `peft` finds it through\n\
         `{RECIPE_FILE}`, or else takes `--set model.name_or_path=PATH`.\n",
        json!(public_name(run.base))
    )
}

/// Whether training saw other weights than the base's files hold.
fn has_rounded_base(run: Provenance) -> bool {
    run.recipe.model.quant != Quant::None && !run.base.is_prequantized
}

fn transformers(run: Provenance, adapter: &Adapter) -> String {
    let class = if run.train.classes.is_empty() { "CausalLM" } else { "SequenceClassification" };
    if !has_rounded_base(run) {
        return with_peft(run, class, None);
    }
    let merged = format!(
        r#"The adapter belongs to the base as it was quantized, and answers otherwise on the published weights. A merge has the
weights that training saw; `--dtype bf16` halves its size, and rounds them.

```sh
peft merge --from . --output merged --dtype f32
```

```python
from transformers import AutoModelFor{class}, AutoTokenizer

model = AutoModelFor{class}.from_pretrained("merged")
tokenizer = AutoTokenizer.from_pretrained("merged")
```
"#
    );
    // bitsandbytes rounds a language model's own weights to 4 bits as we do. Its int8 also rounds the activations.
    let is_plain = run.train.classes.is_empty() && !adapter.settings.init.decomposes();
    match run.recipe.model.quant {
        quant @ (Quant::Nf4 | Quant::Fp4) if is_plain => {
            format!("{merged}\nOr in 4 bits, with bitsandbytes:\n\n{}", with_peft(run, class, Some(quant)))
        }
        _ => merged,
    }
}

/// The lines that put the adapter on its base, which bitsandbytes brings to `four_bits` if that is given.
fn with_peft(run: Provenance, class: &str, four_bits: Option<Quant>) -> String {
    // As JSON, a name is a literal in Python, whatever it holds.
    let mut arguments = vec![json!(public_name(run.base)).to_string()];
    arguments.extend(run.base.files.commit().map(|commit| format!("revision={}", json!(commit))));
    arguments.push(r#"dtype="float32""#.to_owned());
    if !run.train.classes.is_empty() {
        arguments.push(format!("id2label=dict(enumerate({}))", json!(run.train.classes)));
        // A base that is a classifier may have another number of labels.
        arguments.extend(run.base.classes().map(|_| "ignore_mismatched_sizes=True".to_owned()));
    }
    let mut imports = format!("AutoModelFor{class}, AutoTokenizer");
    let mut lines = Vec::new();
    if let Some(quant) = four_bits {
        let double = if run.recipe.model.double_quant { "True" } else { "False" };
        imports += ", BitsAndBytesConfig";
        lines.push(format!(
            "four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type={}, bnb_4bit_use_double_quant={double})",
            json!(quant)
        ));
        arguments.push("quantization_config=four_bits".to_owned());
    }
    lines.push(format!("base = AutoModelFor{class}.from_pretrained({})", arguments.join(", ")));
    if let Some(table) = run.base.grown_tables().first() {
        lines.push(format!("base.resize_token_embeddings({})", table.shape[0]));
    }
    format!(
        r#"```python
from peft import PeftModel
from transformers import {imports}

{}
model = PeftModel.from_pretrained(base, ".")
tokenizer = AutoTokenizer.from_pretrained(".")
```
"#,
        lines.join("\n")
    )
}

/// What keeps a server from taking the adapter as it is.
fn obstacle(run: Provenance, adapter: &Adapter) -> Option<&'static str> {
    let modules = run.base.architecture.modules();
    let is_table = |kind| matches!(kind, Kind::Embedding | Kind::LanguageHead);
    if adapter.settings.dora {
        Some("is DoRA")
    } else if modules.iter().any(|module| is_table(module.kind) && adapter.trains(&module.path)) {
        Some("changes the embedding or the head")
    } else if run.recipe.model.quant != Quant::None {
        Some("was trained on quantized weights")
    } else {
        None
    }
}

/// The `--max-lora-rank` that the adapter needs, or else why vLLM cannot take it.
fn vllm_rank(run: Provenance, adapter: &Adapter) -> Result<usize, &'static str> {
    if let Some(obstacle) = obstacle(run, adapter) {
        return Err(obstacle);
    }
    let lora = &run.recipe.lora;
    if !lora.rank_pattern.0.is_empty() || !lora.alpha_pattern.0.is_empty() {
        return Err("has more than one scale");
    }
    let layers = run.base.architecture.modules().into_iter().filter_map(|module| adapter.layer(&module.path));
    let mut rank = layers.map(|layer| layer.a.value.shape()[0]).max().unwrap_or(1);
    // An initialization that came from the base's weights is stored with the adapter, at twice the rank.
    if adapter.settings.init.decomposes() {
        rank *= 2;
    }
    VLLM_RANKS.into_iter().find(|allowed| *allowed >= rank).ok_or("has a higher rank than vLLM takes")
}

fn servers(run: Provenance, adapter: &Adapter) -> String {
    let merge_first = |obstacle| format!("This adapter {obstacle}, so it must be merged first.\n\n");
    let template = if run.train.prompting.chat { " --chat-template chat_template.jinja" } else { "" };
    let revision = run.base.files.commit().map_or(String::new(), |commit| format!(" --revision {commit}"));
    let vllm = match vllm_rank(run, adapter) {
        Ok(rank) => format!(
            "```sh\nvllm serve {}{revision} --enable-lora --max-lora-rank {rank} --lora-modules adapter=.{template}\n```",
            shell_word(public_name(run.base))
        ),
        Err(obstacle) => {
            merge_first(obstacle) + "```sh\npeft merge --from . --output served\nvllm serve served\n```"
        }
    };
    let alone = match obstacle(run, adapter) {
        Some(obstacle) => merge_first(obstacle),
        None => format!(
            "The adapter alone, on a GGUF file of the base model:\n\n```sh\npeft export --from . --output adapter.gguf --format gguf\n\
             llama-server -m base.gguf --lora adapter.gguf{}\n```\n\nOr merged:\n\n",
            template.replace("--chat-template", "--jinja --chat-template-file")
        ),
    };
    format!(
        "
## vLLM

{vllm}

## llama.cpp and Ollama

{alone}```sh
peft merge --from . --output gguf/model.gguf --format gguf --dtype q8_0
llama-server -m gguf/model.gguf --jinja
ollama create my-model -f gguf/Modelfile
```
"
    )
}

fn publishing(adapter: &Adapter, text_files: &[&str]) -> String {
    let mut names = vec![MODEL_CARD_FILE, adapter::CONFIG_FILE, adapter::WEIGHTS_FILE, BASE_FILE];
    if adapter.settings.init.decomposes() {
        names.push(adapter::INIT_FILE);
    }
    names.extend(text_files);
    let included: Vec<String> = names.iter().map(|name| format!("  --include {name}")).collect();
    format!(
        "Publish these files, and no others. `{SAMPLE_ANSWERS_FILE}` and `{HTML_FILE}` quote a held-out row, and
`{RECIPE_FILE}`, also in each checkpoint, has every setting and path. `{PROMPTING_FILE}` has the rows' system message.

```sh
hf upload OWNER/NAME . . \\
{}
```
",
        included.join(" \\\n")
    )
}
