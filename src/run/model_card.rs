//! An adapter's model card, with the lines that serve it.

use serde_json::json;

use super::names::RECIPE_FILE;
use super::provenance::Provenance;
use crate::adapter::{Adapter, Kind};
use crate::config::Quant;
use crate::files::shell_word;

/// The values that vLLM takes for `--max-lora-rank`.
const VLLM_RANKS: [usize; 9] = [1, 8, 16, 32, 64, 128, 256, 320, 512];

/// The parts of the model card that differ between a language model and a classifier.
struct Usage {
    pipeline: &'static str,
    command: &'static str,
    /// The end of the name of transformers' `AutoModelFor` class.
    class: &'static str,
    /// Further arguments of `from_pretrained`.
    labels: String,
    servers: String,
}

impl Usage {
    fn of(run: Provenance, adapter: &Adapter) -> Self {
        if run.train.classes.is_empty() {
            return Self {
                pipeline: "text-generation",
                command: r#"generate --from . --prompt "Hello""#,
                class: "CausalLM",
                labels: String::new(),
                servers: servers(run, adapter),
            };
        }
        Self {
            pipeline: "text-classification",
            command: "predict --from . --input rows.jsonl",
            class: "SequenceClassification",
            labels: format!(", id2label=dict(enumerate({}))", json!(run.train.classes)),
            servers: String::new(),
        }
    }
}

pub fn model_card(run: Provenance, adapter: &Adapter) -> String {
    // As JSON, the name is a literal in YAML and in Python, whatever it holds.
    let base = json!(run.base.files.name());
    let lora = &run.recipe.lora;
    let held = match run.recipe.model.quant {
        Quant::None => "unquantized",
        Quant::Nf4 => "in NF4",
        Quant::Fp4 => "in FP4",
        Quant::Int8 => "in int8",
    };
    // The Hub rejects a card whose `base_model` is not one of its ids.
    let base_model = run.base.files.commit().map_or(String::new(), |_| format!("base_model: {base}\n"));
    let Usage { pipeline, command, class, labels, servers } = Usage::of(run, adapter);
    let grown = run.base.grown_tables();
    let resize = grown
        .first()
        .map_or(String::new(), |table| format!("\nbase.resize_token_embeddings({})", table.shape[0]));
    format!(
        r#"---
{base_model}library_name: peft
pipeline_tag: {pipeline}
tags:
- lora
---

# A LoRA adapter

Rank {rank}, alpha {alpha}, {weights} weights. It was trained on {rows} rows, with the base model {held}.
`{RECIPE_FILE}` has every setting. Run these from this folder.

```sh
peft {command}
peft merge --from . --output merged
```

## transformers

```python
from peft import PeftModel
from transformers import AutoModelFor{class}, AutoTokenizer

base = AutoModelFor{class}.from_pretrained({base}{labels}){resize}
model = PeftModel.from_pretrained(base, ".")
tokenizer = AutoTokenizer.from_pretrained(".")
```
{servers}"#,
        rank = lora.r,
        alpha = lora.lora_alpha,
        weights = adapter.trained_weights(),
        rows = run.train.examples.len(),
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
    let vllm = match vllm_rank(run, adapter) {
        Ok(rank) => format!(
            "```sh\nvllm serve {} --enable-lora --max-lora-rank {rank} --lora-modules adapter=.{template}\n```",
            shell_word(run.base.files.name())
        ),
        Err(obstacle) => {
            merge_first(obstacle) + "```sh\npeft merge --from . --output merged\nvllm serve merged\n```"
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
