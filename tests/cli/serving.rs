//! Wherever a run is served, it gets the prompt that training had, and it stops.
//!
//! `scripts/check_card.py` and `scripts/check_gguf.py` render the saved templates in transformers and in llama.cpp.

use std::fs::{self, File};

use candle_core::quantized::gguf_file::Content;
use minijinja::value::Serde;
use serde_json::{Value, json};

use crate::workspace::Workspace;

const TURNS: &str = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}";
/// It thinks unless it is told not to.
const SWITCH: &str = "{% if add_generation_prompt %}<|im_start|>assistant:\
    {{ '[think]' if enable_thinking is not defined or enable_thinking }}{% endif %}";
const PROMPT: &str = "{{ '<|im_start|>assistant:' if add_generation_prompt }}";

fn turn(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

/// A workspace whose model has `template`, and whose rows are `row`.
fn workspace_with(template: &str, row: &Value) -> Workspace {
    let workspace = Workspace::new();
    workspace.write("llama/chat_template.jinja", template);
    workspace.write("rows.jsonl", row.to_string());
    workspace
}

fn tea() -> Value {
    json!({ "messages": [turn("user", "Tea?"), turn("assistant", "Yes")] })
}

/// The prompt for `variables`, as a server renders it.
fn render(source: &str, mut variables: Value) -> String {
    variables["add_generation_prompt"] = true.into();
    let mut environment = minijinja::Environment::new();
    let syntax = minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.unwrap());
    environment.render_str(source, Serde(variables)).unwrap()
}

fn metadata_text(workspace: &Workspace, file: &str, key: &str) -> String {
    let content = Content::read(&mut File::open(workspace.path(file)).unwrap()).unwrap();
    content.metadata[key].to_string().unwrap().clone()
}

fn first_line(printed: &str) -> Value {
    serde_json::from_str(printed.lines().next().unwrap()).unwrap()
}

fn answer_to(workspace: &Workspace, row: &Value, more: &str) -> Value {
    workspace.write("asked.jsonl", row.to_string());
    first_line(&workspace.run(&format!("generate --input asked.jsonl --max-new-tokens 24 {more}")))
}

/// The number of tokens that the fixture's tokenizer makes of `text`.
fn token_count(workspace: &Workspace, text: &str) -> usize {
    let tokenizer = tokenizers::Tokenizer::from_file(workspace.path("llama/tokenizer.json")).unwrap();
    tokenizer.encode(text, false).unwrap().len()
}

#[test]
fn the_run_its_checkpoints_and_its_merge_stop_at_an_end_of_turn_that_the_base_does_not_list() {
    let workspace = workspace_with(&format!("{TURNS}{PROMPT}"), &tea());
    workspace.edit_json("llama/config.json", "eos_token_id", 1.into());
    fs::remove_file(workspace.path("llama/generation_config.json")).unwrap();
    workspace.train("train.max_steps=1 model.quant=none");
    workspace.run("merge --from run --output merged --no-verify");
    for folder in ["run", "run/checkpoint-1", "merged"] {
        assert_eq!(
            workspace.json(&format!("{folder}/generation_config.json")),
            json!({ "eos_token_id": [1, 3] })
        );
    }
    let card = workspace.text("run/README.md");
    for line in [
        r#"base.generation_config = GenerationConfig.from_pretrained(".")"#,
        "--include generation_config.json",
        "--generation-config .",
        "--override-kv tokenizer.ggml.eot_token_id=int:3\n",
    ] {
        assert!(card.contains(line), "{line}: {card}");
    }
}

#[test]
fn a_closer_of_plain_text_ends_an_answer_and_is_not_shown() {
    let turns = "{% for m in messages %}{{ m.role }}:{{ m.content }}\
        {{ '\\n## END' + eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}";
    let template = format!("{turns}{{{{ 'assistant:' if add_generation_prompt }}}}");
    // The answer has the closer's start in it.
    let row = json!({ "messages": [turn("user", "Tea?"), turn("assistant", "Yes\n## so")] });
    let workspace = workspace_with(&template, &row);
    workspace.train("lora.r=16 train.max_steps=150 data.eval=rows.jsonl");
    let sample = workspace.json("run/sample_answers.json");
    assert_eq!([&sample["expected"], &sample["after"]["text"]], ["Yes\n## so"; 2]);
    assert_eq!(workspace.run("generate --from run --prompt Tea?"), "Yes\n## so\n");
    let answer = answer_to(&workspace, &row, "--from run");
    assert_eq!((&answer["answer"], &answer["stopped"]), (&json!("Yes\n## so"), &json!(true)));
    assert_eq!(answer["tokens"].as_array().unwrap().len(), token_count(&workspace, "Yes\n## so"));

    workspace.run("merge --from run --output a.gguf --no-verify");
    assert!(workspace.text("Modelfile").contains("PARAMETER stop \"\"\"\n## END\"\"\"\n"));

    // Plain text has no closer.
    workspace.write("run/prompting.json", r#"{"chat": false}"#);
    let continued = answer_to(&workspace, &json!({ "prompt": "user:Tea?\nassistant:" }), "--from run");
    assert_eq!(continued["answer"], "Yes\n## so\n## END");
}

#[test]
fn generate_prompts_with_the_runs_arguments_unless_the_user_or_the_row_has_others() {
    let mut row = tea();
    row["chat_template_kwargs"] = json!({ "enable_thinking": false });
    let workspace = workspace_with(&format!("{TURNS}{SWITCH}"), &row);
    workspace.train("lora.r=16 train.max_steps=40");
    let quiet = token_count(&workspace, "<|im_start|>user:Tea?<|im_end|><|im_start|>assistant:");
    let thinking = token_count(&workspace, "<|im_start|>user:Tea?<|im_end|><|im_start|>assistant:[think]");
    let switch_on = "data.chat_template_kwargs.enable_thinking=true";
    for (row, more, want) in [(&tea(), "", quiet), (&tea(), switch_on, thinking), (&row, switch_on, quiet)] {
        let answer = answer_to(&workspace, row, &format!("--from run {more}"));
        assert_eq!(answer["prompt_tokens"], want, "{row} {more}");
    }

    // A sampled answer shows any change of the prompt.
    let sampled = "--from run --temperature 2 --seed 1";
    let typed = |more| workspace.run(&format!("generate {sampled} --max-new-tokens 24 --prompt Tea? {more}"));
    for more in ["", switch_on] {
        let answer = answer_to(&workspace, &tea(), &format!("{sampled} {more}"));
        assert_eq!(typed(more), format!("{}\n", answer["answer"].as_str().unwrap()));
    }
    assert_ne!(typed(""), typed(switch_on));

    let message =
        workspace.refuses("generate --from run --prompt a data.chat_template_kwargs.enable_thinkng=false");
    assert!(message.contains("does not read the argument `enable_thinkng`"), "{message}");
    workspace.write("run/prompting.json", r#"{"chat": false}"#);
    let message = workspace.refuses(&format!("generate --from run --prompt a {switch_on}"));
    assert!(message.contains("needs a chat"), "{message}");
}

#[test]
fn a_row_is_asked_with_its_tools_and_without_the_answers_that_end_it() {
    let workspace = workspace_with(&format!("{TURNS}{PROMPT}"), &tea());
    let call = json!({ "type": "function", "function": { "name": "f", "arguments": {} } });
    let calls = json!({ "role": "assistant", "tool_calls": [call] });
    let reasoned = json!({ "role": "assistant", "content": "Well.", "reasoning_content": "Hm" });
    let tools = json!([{ "type": "function", "function": { "name": "f" } }]);
    let asking = "<|im_start|>user:<tools>\n{\"type\": \"function\", \"function\": {\"name\": \"f\"}}\n</tools>\n\n\
        Tea?<|im_end|><|im_start|>assistant:";
    let answered = format!(
        "{asking}<tool_call>\n{{\"name\": \"f\", \"arguments\": {{}}}}\n</tool_call><|im_end|>\
         <|im_start|>user:<tool_response>\n1\n</tool_response><|im_end|><|im_start|>assistant:"
    );
    let question = turn("user", "Tea?");
    for (messages, want) in [
        (json!([question, calls]), asking),
        (json!([question, reasoned, calls]), asking),
        (json!([question, calls, turn("tool", "1")]), &answered),
        (json!([question, calls, turn("tool", "1"), reasoned]), &answered),
    ] {
        let answer = answer_to(&workspace, &json!({ "messages": messages, "tools": tools }), "--from llama");
        assert_eq!(answer["prompt_tokens"], token_count(&workspace, want), "{messages}");
    }
    let illustrated = json!({ "messages": [question], "tools": tools, "images": ["a.png"] });
    let answer = answer_to(&workspace, &illustrated, "--from llama data.ignored_keys=['images']");
    assert_eq!(answer["prompt_tokens"], token_count(&workspace, asking));

    workspace.write("llama/prompting.json", r#"{"chat": false}"#);
    workspace.write("asked.jsonl", json!({ "prompt": "Tea?", "tools": tools }).to_string());
    assert!(workspace.refuses("generate --from llama --input asked.jsonl").contains("this row has tools"));
}

#[test]
fn every_saved_template_has_the_runs_system_message_and_arguments_as_defaults() {
    let template = format!("{TURNS}{SWITCH}");
    let workspace = workspace_with(&template, &tea());
    workspace.edit_json("llama/tokenizer_config.json", "chat_template", template.into());
    workspace.write("system.toml", "[data]\nsystem = \"Say \\\"```\\\".\\nBriefly.\"");
    workspace.train("--config system.toml data.chat_template_kwargs.enable_thinking=false train.max_steps=1 model.quant=none");
    workspace.run("merge --from run --output merged --no-verify");
    workspace.run("merge --from run --output a.gguf --no-verify");

    let system = "Say \"```\".\nBriefly.";
    let prompt = |system| {
        format!("<|im_start|>system:{system}<|im_end|><|im_start|>user:a<|im_end|><|im_start|>assistant:")
    };
    let plain = json!([turn("user", "a")]);
    let own = json!([turn("system", "Own"), turn("user", "a")]);
    for folder in ["run", "run/checkpoint-1", "merged"] {
        let source = workspace.text(&format!("{folder}/chat_template.jinja"));
        assert_eq!(render(&source, json!({ "messages": plain })), prompt(system));
        let overridden = render(&source, json!({ "messages": own, "enable_thinking": true }));
        assert_eq!(overridden, prompt("Own") + "[think]");
        // llama.cpp's converter prefers the config's template.
        let config = workspace.json(&format!("{folder}/tokenizer_config.json"));
        assert!(config.get("chat_template").is_none_or(|other| *other == source), "{folder}");
    }

    // llama.cpp and Ollama pass `enable_thinking` unasked.
    let source = metadata_text(&workspace, "a.gguf", "tokenizer.chat_template");
    assert_eq!(render(&source, json!({ "messages": plain, "enable_thinking": true })), prompt(system));
    let overridden = json!({ "messages": own, "enable_thinking": true, "override_thinking": true });
    assert_eq!(render(&source, overridden), prompt("Own") + "[think]");

    let modelfile = workspace.text("Modelfile");
    assert!(
        modelfile.contains(&format!("\nSYSTEM \"\"\"{system}\"\"\"\n")) && !modelfile.contains("[think]")
    );
    let card = workspace.text("run/README.md");
    assert!(card.contains(&format!("\n````text\n{system}\n````\n")), "{card}");
    assert!(card.contains(r#"--chat-template-kwargs '{"enable_thinking":false}'"#), "{card}");
}

#[test]
fn the_defaults_of_a_saved_template_neither_stack_nor_change_the_tokens_of_a_later_run() {
    let template = format!("{TURNS}{PROMPT}");
    let workspace = workspace_with(&template, &tea());
    workspace.train("data.system=Obey train.max_steps=1");
    workspace.run("merge --from run --output merged --no-verify");
    let preview = |more: &str| workspace.run(&format!("preview --adapter lora.toml --json {more}"));
    for source in [
        "lora.init_from=run data.system=",
        "model.name_or_path=merged",
        "data.chat_template=run/chat_template.jinja",
    ] {
        assert_eq!(preview(source), preview(""), "{source}");
        workspace.train(&format!("--overwrite train.output_dir=later train.max_steps=1 {source}"));
        assert_eq!(workspace.text("later/chat_template.jinja"), template, "{source}");
    }
    workspace.train("--overwrite train.output_dir=later train.max_steps=1 lora.init_from=run");
    assert_eq!(workspace.text("later/chat_template.jinja"), workspace.text("run/chat_template.jinja"));

    let bare = token_count(&workspace, "<|im_start|>user:Tea?<|im_end|><|im_start|>assistant:");
    assert_eq!(answer_to(&workspace, &tea(), "--from run --system=")["prompt_tokens"], bare);
}

#[test]
fn a_gguf_file_does_not_think_where_the_template_by_itself_does_not() {
    let switch =
        "{% if add_generation_prompt %}<|im_start|>assistant:{{ '[think]' if enable_thinking }}{% endif %}";
    let workspace = workspace_with(&format!("{TURNS}{switch}"), &tea());
    workspace.train("train.max_steps=1");
    workspace.run("merge --from run --output a.gguf --no-verify");
    let source = metadata_text(&workspace, "a.gguf", "tokenizer.chat_template");
    let served = render(&source, json!({ "messages": [turn("user", "a")], "enable_thinking": true }));
    assert_eq!(served, "<|im_start|>user:a<|im_end|><|im_start|>assistant:");
}

#[test]
fn named_templates_reach_the_merge_and_the_gguf_file_with_the_runs_defaults() {
    let workspace = workspace_with("", &tea());
    fs::remove_file(workspace.path("llama/chat_template.jinja")).unwrap();
    let named = json!([
        { "name": "default", "template": format!("{TURNS}{PROMPT}") },
        { "name": "tool_use", "template": format!("TOOLS{TURNS}{PROMPT}") },
    ]);
    workspace.edit_json("llama/tokenizer_config.json", "chat_template", named);
    workspace.train("data.system=Obey train.max_steps=1 model.quant=none");
    workspace.run("merge --from run --output merged --no-verify");
    workspace.run("merge --from run --output a.gguf --no-verify");

    let in_folder = workspace.json("merged/tokenizer_config.json")["chat_template"][1]["template"].clone();
    let in_gguf = metadata_text(&workspace, "a.gguf", "tokenizer.chat_template.tool_use");
    for source in [in_folder.as_str().unwrap(), &in_gguf] {
        assert_eq!(
            render(source, json!({ "messages": [turn("user", "a")] })),
            "TOOLS<|im_start|>system:Obey<|im_end|><|im_start|>user:a<|im_end|><|im_start|>assistant:"
        );
    }
    assert!(!workspace.text("run/README.md").contains("chat_template.jinja"));
}

#[test]
fn a_merge_names_no_python_files_and_the_card_offers_only_what_vllm_has() {
    let workspace = Workspace::new();
    workspace.copy_fixture("families/phi3", "phi3");
    workspace.edit_json(
        "phi3/config.json",
        "auto_map",
        json!({ "AutoConfig": "configuration_phi3.Phi3Config" }),
    );
    workspace.edit_json(
        "phi3/tokenizer_config.json",
        "auto_map",
        json!({ "AutoTokenizer": ["own.Own", null] }),
    );
    workspace.train("model.name_or_path=phi3 train.max_steps=1 model.quant=none");
    workspace.run("merge --from run --output merged --no-verify");
    for name in ["merged/config.json", "merged/tokenizer_config.json", "run/tokenizer_config.json"] {
        assert_eq!(workspace.json(name).get("auto_map"), None, "{name}");
    }
    assert!(workspace.text("run/README.md").contains("--enable-lora"));

    workspace.copy_fixture("families/gpt2", "gpt2");
    workspace.train("--overwrite model.name_or_path=gpt2 train.max_steps=1 model.quant=none");
    let card = workspace.text("run/README.md");
    assert!(!card.contains("--enable-lora") && card.contains("vllm serve served"), "{card}");
}
