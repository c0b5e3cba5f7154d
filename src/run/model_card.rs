//! An adapter's model card. Its lines give the model that was evaluated, and it holds no row and no private path.

use serde_json::json;

use super::names::{
    BASE_FILE, HTML_FILE, MODEL_CARD_FILE, PROMPTING_FILE, RECIPE_FILE, SAMPLE_ANSWERS_FILE,
    SAMPLED_GROUPS_FILE, SCORES_FILE,
};
use super::origin::public_name;
use super::provenance::Provenance;
use crate::adapter::{self, Adapter};
use crate::config::{Quant, Task};
use crate::data::Prompting;
use crate::data::tokenizer::TEMPLATE_FILE;
use crate::files::shell_word;
use crate::model::gguf::GgufTensors;
use crate::model::{HeadKind, PerLayerInputs};

/// `peft push` knows a card and its parts by these lines, also in the runs of earlier releases.
pub const TITLE: &str = "# A LoRA adapter";
pub const WHERE_TO_RUN: &str = "Run these from this folder.";
pub const PUBLISHING_HEADING: &str = "## Publishing";

/// The values that vLLM takes for `--max-lora-rank`.
const VLLM_RANKS: [usize; 9] = [1, 8, 16, 32, 64, 128, 256, 320, 512];
/// vLLM serves these model types, but takes no adapters for them.
const VLLM_WITHOUT_LORA: [&str; 1] = ["gpt2"];
/// Besides EOS, llama.cpp stops at the tokens of these keys.
const LLAMA_CPP_STOP_KEYS: [&str; 5] = ["eot", "eom", "fim_pad", "fim_rep", "fim_sep"];

/// `text_files` are the names of the files that say how the adapter reads and writes text.
pub fn model_card(run: Provenance, adapter: &Adapter, text_files: &[&str]) -> String {
    let writes_text = run.base.architecture.writes_text();
    // The Hub rejects a card whose `base_model` is not one of its ids.
    let base_model = match run.base.files.commit() {
        Some(_) => format!("base_model: {}\n", json!(public_name(run.base))),
        None => String::new(),
    };
    let pipeline = match run.base.architecture.head {
        HeadKind::Language => "text-generation",
        HeadKind::Sequence => "text-classification",
        HeadKind::Token => "token-classification",
        HeadKind::Embedding => "sentence-similarity",
    };
    let command = if writes_text {
        r#"generate --from . --prompt "Hello""#
    } else {
        "predict --from . --input rows.jsonl"
    };
    let has_template_file = text_files.contains(&TEMPLATE_FILE);
    let servers = if writes_text { servers(run, adapter, has_template_file) } else { String::new() };
    format!(
        "---
{base_model}library_name: peft
pipeline_tag: {pipeline}
tags:
- lora
---

{TITLE}

Rank {rank}, alpha {alpha}, {weights} weights. It was trained on {rows} rows, with the base model {held}.
{local_base}{WHERE_TO_RUN}

```sh
peft {command}
```
{prompts}
## transformers

{transformers}{servers}
{PUBLISHING_HEADING}

{publishing}",
        rank = run.recipe.lora.r,
        alpha = run.recipe.lora.lora_alpha,
        weights = adapter.trained_weights(),
        rows = run.train.examples.len(),
        held = run.base.as_held(),
        local_base = local_base(run),
        prompts = prompts(&run.train.prompting),
        transformers = transformers(run, adapter),
        publishing = publishing(run, adapter, text_files),
    )
}

fn local_base(run: Provenance) -> String {
    if run.base.files.commit().is_some() {
        return String::new();
    }
    let kind = if run.base.gguf().is_some() { "file" } else { "folder" };
    format!(
        "The base model is a {kind} named {}. Where a line has that name, give its path. `peft` finds it through\n\
         `{RECIPE_FILE}`, or else takes `--set model.name_or_path=PATH`.\n",
        json!(public_name(run.base))
    )
}

/// What the saved chat template adds to a client's messages.
fn prompts(prompting: &Prompting) -> String {
    let mut parts = String::new();
    if let Some(system) = prompting.system.as_deref().filter(|system| !system.is_empty()) {
        parts += &format!("\nThe system message, unless a chat has its own:\n\n{}", fenced("text", system));
    }
    if !prompting.chat_template_kwargs.is_empty() {
        let arguments = fenced("json", &json!(prompting.chat_template_kwargs).to_string());
        parts += &format!("\nThe template's arguments, unless a request has its own:\n\n{arguments}");
    }
    if prompting.tools_as_text {
        parts += "\n`tools`, calls and their results are written as text, and the model calls a tool with\n\
            `<tool_call>{\"name\": ..., \"arguments\": ...}</tool_call>`.\n";
    }
    if parts.is_empty() {
        return parts;
    }
    format!(
        "\n## Prompts\n\nThe chat template in this folder, and that of a merge, prompt as training did.\n{parts}"
    )
}

/// A block of code whose fence is longer than any run of backticks in `text`.
pub(super) fn fenced(language: &str, text: &str) -> String {
    let longest = text.split(|one| one != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat((longest + 1).max(3));
    format!("{fence}{language}\n{text}\n{fence}\n")
}

/// Whether training saw other weights than transformers would load from the base's files.
fn has_rounded_base(run: Provenance) -> bool {
    let is_rounded_here = !run.base.is_prequantized || has_experts(run);
    run.base.gguf().is_some() || (run.recipe.model.quant != Quant::None && is_rounded_here)
}

/// bitsandbytes leaves experts unquantized.
fn has_experts(run: Provenance) -> bool {
    run.base.architecture.layers.iter().any(|layer| layer.mixture().is_some())
}

const SENTENCE_TRANSFORMERS: &str = r#"A merge has the weights that training saw, and pools as training did.

```sh
peft merge --from . --output merged --dtype f32
```

```python
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("merged")
```
"#;

fn transformers(run: Provenance, adapter: &Adapter) -> String {
    let shape = &run.base.architecture;
    let class = match shape.head {
        HeadKind::Embedding => return SENTENCE_TRANSFORMERS.to_owned(),
        HeadKind::Sequence => "SequenceClassification",
        HeadKind::Token => "TokenClassification",
        HeadKind::Language if shape.wrapper.is_some() => "ImageTextToText",
        HeadKind::Language => "CausalLM",
    };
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
    let is_plain = shape.writes_text() && !adapter.settings.init.decomposes() && !has_experts(run);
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
    let generates = run.base.architecture.writes_text();
    if !generates {
        arguments.push(match &run.train.classes[..] {
            [] => "num_labels=1".to_owned(),
            classes => format!("id2label=dict(enumerate({}))", json!(classes)),
        });
        if run.recipe.train.task == Task::MultiLabel {
            arguments.push(r#"problem_type="multi_label_classification""#.to_owned());
        }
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
    // PEFT would keep the base's settings, which may lack the token that ends an answer.
    if generates {
        imports += ", GenerationConfig";
        lines.push(r#"base.generation_config = GenerationConfig.from_pretrained(".")"#.to_owned());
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
    if adapter.settings.dora {
        Some("is DoRA")
    } else if modules.iter().any(|module| module.is_table() && adapter.trains(&module.path)) {
        Some("changes the embedding or the head")
    } else if modules.iter().any(|module| adapter.saved(&module.path).is_some()) {
        Some("has modules that were trained whole")
    } else if adapter.trains(&run.base.architecture.path(PerLayerInputs::PROJECTION)) {
        Some("changes the projection of the per-layer embeddings")
    } else if !run.tokenizer.recipes_tokens().is_empty() || !run.base.grown_tables().is_empty() {
        Some("has added tokens")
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
    if run.base.gguf().is_some() {
        return Err("was trained on a GGUF file");
    }
    if VLLM_WITHOUT_LORA.contains(&run.base.architecture.family.model_type) {
        return Err("is of a model for which vLLM takes no adapters");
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

fn merge_first(obstacle: &str) -> String {
    format!("This adapter {obstacle}, so it must be merged first.\n\n")
}

fn vllm(run: Provenance, adapter: &Adapter, has_template_file: bool) -> String {
    let prompting = &run.train.prompting;
    let parser =
        if prompting.tools_as_text { " --enable-auto-tool-choice --tool-call-parser hermes" } else { "" };
    let rank = match vllm_rank(run, adapter) {
        Ok(rank) => rank,
        Err(obstacle) => {
            let advice = merge_first(obstacle);
            return format!(
                "{advice}```sh\npeft merge --from . --output served\nvllm serve served{parser}\n```"
            );
        }
    };
    let mut line = format!("vllm serve {}", shell_word(public_name(run.base)));
    if let Some(commit) = run.base.files.commit() {
        line += &format!(" --revision {commit}");
    }
    line += &format!(" --enable-lora --max-lora-rank {rank} --lora-modules adapter=.");
    if prompting.chat && has_template_file {
        line += &format!(" --chat-template {TEMPLATE_FILE}");
    }
    format!("```sh\n{line} \\\n  --tokenizer . --generation-config .{parser}\n```")
}

/// The options that give the base's GGUF file the run's prompts and stop tokens.
fn llama_cpp_options(Provenance { tokenizer, train, .. }: Provenance) -> String {
    if !train.prompting.chat {
        return String::new();
    }
    let mut options = format!(" --jinja --chat-template-file {TEMPLATE_FILE}");
    if let Some(thinks) = tokenizer.trained_thinking(&train.prompting) {
        options += &format!(" \\\n  --chat-template-kwargs '{}'", json!({ "enable_thinking": thinks }));
    }
    let stops = tokenizer.stop_tokens().into_iter().filter(|id| Some(*id) != tokenizer.special("eos_token"));
    let assign = |(key, id)| format!("tokenizer.ggml.{key}_token_id=int:{id}");
    let assignments: Vec<_> = LLAMA_CPP_STOP_KEYS.into_iter().zip(stops).map(assign).collect();
    if !assignments.is_empty() {
        options += &format!(" \\\n  --override-kv {}", assignments.join(","));
    }
    options
}

fn servers(run: Provenance, adapter: &Adapter, has_template_file: bool) -> String {
    let vllm = vllm(run, adapter, has_template_file);
    let alone = match obstacle(run, adapter) {
        Some(obstacle) => merge_first(obstacle),
        // llama-server can be given only one.
        None if run.train.prompting.chat && !has_template_file => merge_first("has several chat templates"),
        None => format!(
            "The adapter alone, on a GGUF file of the base model:\n\n```sh\npeft export --from . --output adapter.gguf --format gguf\n\
             llama-server -m {} --lora adapter.gguf{}\n```\n\nOr merged:\n\n",
            shell_word(run.base.gguf().map_or("base.gguf".to_owned(), GgufTensors::file_name)),
            llama_cpp_options(run)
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

fn publishing(run: Provenance, adapter: &Adapter, text_files: &[&str]) -> String {
    let mut names = vec![MODEL_CARD_FILE, adapter::CONFIG_FILE, adapter::WEIGHTS_FILE, BASE_FILE];
    if adapter.settings.init.decomposes() {
        names.push(adapter::INIT_FILE);
    }
    names.extend(text_files);
    let mut sampled = String::new();
    if run.recipe.train.task == Task::Grpo {
        sampled = format!(" `{SAMPLED_GROUPS_FILE}`, the report and the checkpoints quote training rows.");
    }
    let included: Vec<String> = names.iter().map(|name| format!("  --include {name}")).collect();
    format!(
        "`peft push --from . OWNER/NAME` uploads the adapter to a private repository. With another tool,
publish these files, and no others. `{SAMPLE_ANSWERS_FILE}`, `{SCORES_FILE}` and `{HTML_FILE}` quote held-out rows, and
`{RECIPE_FILE}`, also in each checkpoint, has every setting and path. The rows' system message is in this card,
in `{PROMPTING_FILE}` and in the chat template.{sampled}

```sh
hf upload OWNER/NAME . . \\
{}
```
",
        included.join(" \\\n")
    )
}
