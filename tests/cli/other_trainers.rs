//! `peft import`

use serde_json::{Value, json};

use crate::workspace::Workspace;

const AXOLOTL: &str = "\
base_model: llama
adapter: lora
lora_r: 4
lora_alpha: 8
lora_target_linear: true
learning_rate: 1e-2
datasets:
  - path: alpaca.jsonl
    type: alpaca
";

const LLAMA_FACTORY: &str = "\
model_name_or_path: llama
stage: sft
do_train: true
dataset: sums
";

const TRL: &str = "\
model_name_or_path: llama
dataset_name: rows
use_peft: true
";

fn lines(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

fn workspace() -> Workspace {
    let workspace = Workspace::new();
    std::fs::remove_file(workspace.path("lora.toml")).unwrap();
    let rows = lines(&[
        json!({"instruction": "Add.", "input": "1 2", "output": "3"}),
        json!({"instruction": "Say {hi}.", "input": "", "output": "hi"}),
    ]);
    workspace.write("alpaca.jsonl", &rows);
    workspace.write("data/sums.jsonl", &rows);
    workspace.write("data/dataset_info.json", r#"{"sums": {"file_name": "sums.jsonl"}}"#);
    workspace.write("rows/train.jsonl", lines(&[json!({"prompt": "1 2", "completion": " 3"})]));
    workspace
}

/// Imports `config` in place of any earlier one, and returns the recipe.
fn import(workspace: &Workspace, config: &str, flags: &str) -> toml::Table {
    for name in ["lora.toml", "lora.chat.jinja"] {
        std::fs::remove_file(workspace.path(name)).ok();
    }
    workspace.write("config.yaml", config);
    workspace.run(&format!("import config.yaml {flags}"));
    workspace.text("lora.toml").parse().unwrap()
}

fn refusal(workspace: &Workspace, config: &str, flags: &str) -> String {
    workspace.write("config.yaml", config);
    let message = workspace.refuses(&format!("import config.yaml {flags}"));
    assert!(!workspace.path("lora.toml").exists());
    message.replace('\\', "/")
}

/// The recipe, as every system would write it.
fn recipe_text(workspace: &Workspace) -> String {
    let text = workspace.text("lora.toml");
    text.replace(r"'data\sums.jsonl'", r#""data/sums.jsonl""#)
}

#[track_caller]
fn assert_previews(workspace: &Workspace, config: &str, flags: &str, texts: &[&str]) {
    import(workspace, config, flags);
    let shown = workspace.run("preview");
    for text in texts {
        assert!(shown.contains(text), "{text:?} is not in {shown:?}");
    }
}

#[test]
fn an_axolotl_config_becomes_a_recipe_that_trains() {
    let workspace = workspace();
    let more = "num_epochs: 4\nmicro_batch_size: 2\nflash_attention: true\nwandb_project:\noutput_dir: run\n";
    workspace.write("config.yaml", format!("{AXOLOTL}{more}"));
    let printed = workspace.run("import config.yaml");
    insta::assert_snapshot!(format!("{printed}\n{}", recipe_text(&workspace)));

    workspace.run("train");
    let losses: Vec<f64> = workspace.metrics("run").iter().filter_map(|line| line["loss"].as_f64()).collect();
    assert_eq!(losses.len(), 4);
    assert!(losses[3] < losses[0], "{losses:?}");
    assert_eq!(workspace.json("run/adapter_config.json")["r"], 4);
}

#[test]
fn a_llama_factory_config_gets_its_defaults() {
    let workspace = workspace();
    import(
        &workspace,
        &format!("{LLAMA_FACTORY}template: qwen\nlora_rank: 2\nmax_samples: 9\nplot_loss: true\n"),
        "",
    );
    insta::assert_snapshot!(recipe_text(&workspace));
}

#[test]
fn a_trl_config_gets_its_defaults() {
    let workspace = workspace();
    let config = "model_name_or_path: owner/model\ndataset_name: owner/pairs\nuse_peft: true\nload_in_4bit: true\n\
                  eval_strategy: steps\nreport_to: [wandb, tensorboard]\n";
    import(&workspace, config, "--task dpo");
    insta::assert_snapshot!(recipe_text(&workspace));
}

/// The expected texts are Axolotl's format strings, filled in.
#[test]
fn axolotls_prompts_have_its_text() {
    let workspace = workspace();
    let with_input = "Below is an instruction that describes a task, paired with an input that provides further context. \
                      Write a response that appropriately completes the request.\n\n\
                      ### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n⟦3";
    let without_input = "Below is an instruction that describes a task. Write a response that appropriately completes \
                         the request.\n\n### Instruction:\nSay {hi}.\n\n### Response:\n⟦hi";
    assert_previews(&workspace, AXOLOTL, "", &[with_input, without_input]);

    let own = r#"type: {system_prompt: "S {{ 1 }}", system_format: "{system}\n", format: "{{{instruction}}}%}} {input}\n", no_input_format: "\n {instruction}\n"}"#;
    let texts = ["S {{ 1 }}\n{Add.}%} 1 2\n⟦3", "S {{ 1 }}\n\n Say {hi}.\n⟦hi"];
    assert_previews(&workspace, &AXOLOTL.replace("type: alpaca", own), "", &texts);

    workspace.write(
        "alpaca.jsonl",
        lines(&[json!({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"})]),
    );
    let pairs = AXOLOTL.replace("type: alpaca", "type: chatml.intel") + "rl: dpo\n";
    let prompt = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n";
    assert_previews(&workspace, &pairs, "", &[&format!("{prompt}⟦A<|im_end|>"), "⟦B<|im_end|>"]);
}

#[test]
fn a_named_chat_template_is_written_out() {
    let workspace = workspace();
    let turns = json!([{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]);
    workspace.write("alpaca.jsonl", lines(&[json!({"talk": turns})]));
    let chats = AXOLOTL.replace("type: alpaca", "type: chat_template\n    field_messages: talk");
    assert_previews(
        &workspace,
        &(chats + "chat_template: alpaca\n"),
        "",
        &["### Instruction:\nQ\n\n### Response:\n⟦A"],
    );

    // LLaMA-Factory has one line break before the input, and a system message of its own.
    let text = "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>\n\
                <|im_start|>user\nAdd.\n1 2<|im_end|>\n<|im_start|>assistant\n⟦3";
    assert_previews(
        &workspace,
        &format!("{LLAMA_FACTORY}template: qwen\n"),
        "",
        &[text, "user\nSay {hi}.<|im_end|>"],
    );
}

#[test]
fn a_pair_keeps_its_prompt_or_is_refused() {
    let workspace = workspace();
    let config = |column: &str| {
        let kind = format!("type: chat_template.default\n    field_messages: {column}");
        AXOLOTL.replace("type: alpaca", &kind) + "rl: dpo\n"
    };
    assert!(refusal(&workspace, &config("talk"), "").contains("rename it in the data"));
    for column in ["messages", "conversations", "conversation"] {
        let [chosen, rejected] = ["A", "B"].map(|text| json!({"role": "assistant", "content": text}));
        let row = json!({column: [{"role": "user", "content": "Q"}], "chosen": chosen, "rejected": rejected});
        workspace.write("alpaca.jsonl", lines(&[row]));
        assert_previews(&workspace, &config(column), "", &["user\nQ<|im_end|>\n<|im_start|>assistant\n⟦B"]);
    }
}

#[test]
fn llama_factorys_v1_has_defaults_of_its_own() {
    let workspace = workspace();
    workspace.write("sets.yaml", "sums:\n  path: alpaca.jsonl\n  source: local\n  converter: alpaca\n");
    let config = "model: llama\ntrain_dataset: sets.yaml\npeft_config:\n  name: lora\n";
    assert_previews(&workspace, config, "", &["user\nAdd.1 2<|im_end|>"]);
    let recipe: toml::Table = workspace.text("lora.toml").parse().unwrap();
    assert_eq!(recipe["train"]["lr_scheduler_type"].as_str(), Some("constant"));
    assert_eq!(recipe["train"]["weight_decay"].as_float(), Some(0.01));
    assert_eq!(recipe["lora"]["lora_dropout"].as_float(), Some(0.05));
}

#[test]
fn trls_trained_tokens_follow_the_rows() {
    let workspace = workspace();
    let train_on =
        |more: &str| import(&workspace, &format!("{TRL}{more}"), "--task sft")["data"]["train_on"].clone();
    assert_eq!(train_on(""), "assistant".into());
    assert_eq!(train_on("completion_only_loss: false\n"), "all".into());
    workspace.write("rows/train.jsonl", lines(&[json!({"messages": []})]));
    assert_eq!(train_on(""), "all".into());
    assert_eq!(train_on("assistant_only_loss: true\n"), "assistant".into());

    // TRL reads `text` even beside columns that make a layout here.
    workspace.write("rows/train.jsonl", lines(&[json!({"question": "Q", "answer": "A", "text": "both"})]));
    assert_previews(&workspace, TRL, "--task sft", &["both"]);
}

#[test]
fn all_refusals_come_at_once_with_their_lines() {
    let workspace = workspace();
    let axolotl = AXOLOTL
        .replace("type: alpaca", "type: jeopardy\n    splt: train")
        .replace("lora_r: 4", "lora_r: four")
        + "optimizer: lion_8bit\nrelora: true\nneftune_noise_alpha: 5\nsequence_length: 9\nspecial_tokens:\n  odd: x\n";
    workspace.write(
        "data/dataset_info.json",
        "{\n\t\"sums\": {\n\t\t\"file_name\": \"gone.json\",\n\t\t\"ranking\": true\n\t}\n}",
    );
    let messages = [
        refusal(&workspace, &axolotl, ""),
        refusal(&workspace, &AXOLOTL.replace("adapter: lora\n", ""), ""),
        refusal(&workspace, &AXOLOTL.replace("lora_r: 4", "lora_r: 0"), ""),
        refusal(&workspace, &AXOLOTL.replace("alpaca.jsonl", "gone.jsonl"), ""),
        refusal(&workspace, &format!("{LLAMA_FACTORY}finetuning_type: full\ntemplate: gemma3\n"), ""),
        refusal(&workspace, &TRL.replace("use_peft: true", "loss_type: ipo"), "--task dpo"),
        refusal(&workspace, &format!("{TRL}reward_funcs: [accuracy_reward]\n"), "--task grpo"),
        refusal(&workspace, TRL, ""),
        refusal(&workspace, "learning_rate: 1e-4\n", ""),
        refusal(&workspace, "base_model: llama\nstage: sft\n", ""),
        refusal(&workspace, "- a list\n", ""),
    ];
    insta::assert_snapshot!(messages.join("\n"));
}

#[test]
fn trls_task_comes_from_a_key_or_from_the_flag() {
    let workspace = workspace();
    for (more, flags, task, rate) in [
        ("packing: true", "", "sft", 2e-5),
        ("desirable_weight: 2", "", "kto", 1e-6),
        ("teacher_model_name_or_path: llama", "", "distill", 1e-6),
        ("", "--task reward", "reward", 1e-4),
        ("reward_funcs: [mine.reward]", "--task grpo --reward number", "grpo", 1e-6),
    ] {
        let recipe = import(&workspace, &format!("{TRL}{more}\n"), flags);
        assert_eq!(recipe["train"]["task"].as_str(), Some(task));
        assert_eq!(recipe["train"]["learning_rate"].as_float(), Some(rate));
        assert_eq!(recipe["train"]["shuffle"].as_bool(), Some(true));
    }
}

#[test]
fn no_secret_is_copied_and_nothing_is_uploaded() {
    let workspace = workspace();
    let secrets = "hub_token: SECRET\npush_to_hub: true\nreport_to: wandb\nenv:\n  WANDB_API_KEY: SECRET\n";
    workspace.write("config.yaml", format!("{TRL}{secrets}"));
    let printed = workspace.run("import config.yaml --task sft");
    let recipe = workspace.text("lora.toml");
    assert!(printed.contains("hub_token") && recipe.contains("report_to = \"none\""));
    std::fs::remove_file(workspace.path("lora.toml")).unwrap();
    let refusals =
        ["my_token: SECRET\n", "hub_token: SECRET: [\n", "datasets:\n- path: https://a:SECRET@host/x.json\n"]
            .map(|more| refusal(&workspace, &format!("{TRL}{more}"), "--task sft"));
    for text in [printed, recipe].iter().chain(&refusals) {
        assert!(!text.contains("SECRET"), "{text}");
    }
}

#[test]
fn yaml_is_read_as_python_reads_it() {
    let workspace = workspace();
    let plain = AXOLOTL.replace("1e-2", "0.01").replace("lora_alpha: 8", "lora_alpha: 4")
        + "    split: train\ntest_datasets:\n  - path: alpaca.jsonl\n    type: alpaca\nsample_packing: true\n\
           save_strategy: 'no'\n";
    let typed = "\u{feff}---\nbase_model: llama\nadapter: lora\nlora_r: 1\nlora_r: &rank 4\nlora_alpha: *rank\n\
                 lora_target_linear: yes\nlearning_rate: 1e-2\nlora_dropout:\nseed: ~\nsample_packing: True\n\
                 save_strategy: no\ndatasets:\n- &set {path: alpaca.jsonl, type: alpaca}\ntest_datasets:\n- <<: *set\n"
        .replace('\n', "\r\n");
    assert_eq!(import(&workspace, &typed, ""), import(&workspace, &plain, ""));
}

#[test]
fn alias_bombs_and_huge_files_are_refused() {
    let workspace = workspace();
    let mut bomb = "a0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        bomb += &format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(8));
    }
    let message = refusal(&workspace, &bomb, "--trainer trl");
    assert!(message.contains("too large or too complex"), "{message}");
    let message = refusal(&workspace, &"# padding\n".repeat(110_000), "");
    assert!(message.contains("the limit is 1048576"), "{message}");
}

#[test]
fn nothing_is_overwritten() {
    let workspace = workspace();
    workspace.write("config.yaml", format!("{LLAMA_FACTORY}template: chatml\noutput_dir: data\n"));
    for name in ["lora.toml", "lora.chat.jinja"] {
        workspace.write(name, "mine");
        assert!(workspace.refuses("import config.yaml").contains(&format!("{name} exists already")));
        assert_eq!(workspace.text(name), "mine");
        std::fs::remove_file(workspace.path(name)).unwrap();
    }
    let printed = workspace.run("import config.yaml --output new/other.toml");
    assert!(printed.contains("peft train new/other.toml"), "{printed}");
    assert!(workspace.text("new/other.toml").contains("output_dir = \"data-peft\""));
}

#[test]
fn paths_are_found_from_the_configs_own_folder() {
    let workspace = workspace();
    workspace.write("project/sets/a.jsonl", workspace.read("alpaca.jsonl"));
    let config = AXOLOTL.replace("alpaca.jsonl", "sets/a.jsonl") + "    split: train[:1]\n";
    workspace.write("project/configs/a.yaml", config);
    workspace.run("import project/configs/a.yaml");
    let shown = workspace.run("preview");
    assert!(shown.contains("Add.") && !shown.contains("Say"), "{shown}");
}

#[test]
fn what_the_other_trainer_does_not_read_is_not_trained() {
    let workspace = workspace();
    let turn = |role: &str, text: &str| json!({"role": role, "content": text});
    let pair = json!({"prompt": "STRAY", "system": "STRAY", "messages": [turn("user", "Q")],
        "chosen": turn("assistant", "A"), "rejected": turn("assistant", "B")});
    workspace.write("alpaca.jsonl", lines(&[pair]));
    import(&workspace, &(AXOLOTL.replace("type: alpaca", "type: chat_template.default") + "rl: dpo\n"), "");
    let shown = workspace.run("preview");
    assert!(shown.contains("user\nQ") && !shown.contains("STRAY"), "{shown}");

    let unweighted = json!({"role": "assistant", "content": "A", "weight": 0});
    let chat = json!({"system": "STRAY", "messages": [turn("user", "Q"), unweighted]});
    workspace.write("alpaca.jsonl", lines(std::slice::from_ref(&chat)));
    assert_previews(&workspace, &AXOLOTL.replace("type: alpaca", "type: chat_template"), "", &["⟦A"]);

    workspace.write(
        "rows/train.jsonl",
        lines(&[json!({"system": "STRAY", "messages": [turn("user", "Q"), turn("assistant", "A")]})]),
    );
    import(&workspace, TRL, "--task sft");
    assert!(!workspace.run("preview").contains("STRAY"));
}

#[test]
fn axolotls_grpo_keeps_its_template_its_prompts_and_its_defaults() {
    let workspace = workspace();
    let config = AXOLOTL.replace("    type: alpaca\n", "")
        + "rl: grpo\nchat_template: llama3\nmicro_batch_size: 8\nmax_steps: 0\n\
           trl: {reward_funcs: [r.f], chat_template_kwargs: {enable_thinking: no}}\n";
    let recipe = import(&workspace, &config, "--reward number");
    assert!(workspace.text("lora.chat.jinja").contains("<|eot_id|>"));
    assert_eq!(recipe["data"]["chat_template_kwargs"]["enable_thinking"].as_bool(), Some(false));
    assert_eq!(recipe["train"]["use_bias_correction_kl"].as_bool(), Some(false));
    assert_eq!(recipe["data"].get("overlong"), None);
}

#[test]
fn values_are_read_as_python_reads_them() {
    let workspace = workspace();
    assert!(refusal(&workspace, &format!("{AXOLOTL}revision_of_model: 1234e56\n"), "").contains("in quotes"));
    let recipe = import(&workspace, &format!("{TRL}lora_target_modules: q_proj\n"), "--task sft");
    assert_eq!(recipe["lora"]["target_modules"], toml::Value::from(vec!["q_proj"]));
}
