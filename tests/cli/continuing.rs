//! A run that starts from another's adapter carries on as that run did, and is evaluated as it was trained.

use std::fs;

use serde_json::{Value, json};

use crate::server::{Answer, Hub, Request, refusal};
use crate::workspace::{Workspace, log_of, succeeds};

/// It shows its date and two arguments.
const TEMPLATE: &str = "{{ strftime_now('%Y') }} {{ tone }} {{ pace }}\n{% for m in messages %}\
    <|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {{ '<|im_start|>assistant\n' if add_generation_prompt }}";
/// Jinja would evaluate it, if it became a template as it is.
const SYSTEM: &str = "Fill in {{ name }} \"à la\" {% raw %}\r\n";
const FIRST: &str = "data.train=chats.jsonl data.chat_template=template.jinja data.template_date=1999-01-02 \
    data.chat_template_kwargs.tone=dry model.quant=nf4 model.double_quant=false train.max_steps=1";
const NEXT: &str = "lora.init_from=run train.output_dir=next train.max_steps=2";

fn write_rows(workspace: &Workspace, name: &str, row: impl Fn(usize) -> Value) {
    workspace.write(name, (0..4).map(|number| format!("{}\n", row(number))).collect::<String>());
}

fn question(number: usize) -> Value {
    json!([{ "role": "system", "content": SYSTEM }, { "role": "user", "content": format!("{number}+2?") }])
}

fn answer(text: &str) -> Value {
    json!([{ "role": "assistant", "content": text }])
}

/// A workspace whose `run` has trained on chats, with plain rows and the same rows as chats.
fn after_chats() -> Workspace {
    let workspace = Workspace::new();
    workspace.write("template.jinja", TEMPLATE);
    let prompt = |number: usize| format!("{number}+2?");
    write_rows(&workspace, "chats.jsonl", |n| json!({ "prompt": question(n), "completion": answer("Yes") }));
    write_rows(&workspace, "plain.jsonl", |n| json!({ "prompt": prompt(n), "completion": "Yes" }));
    write_rows(
        &workspace,
        "pairs.jsonl",
        |n| json!({ "prompt": prompt(n), "chosen": "Yes", "rejected": "No" }),
    );
    write_rows(
        &workspace,
        "chat-pairs.jsonl",
        |n| json!({ "prompt": question(n), "chosen": answer("Yes"), "rejected": answer("No") }),
    );
    workspace.train(FIRST);
    workspace
}

fn fingerprint(workspace: &Workspace, run: &str) -> String {
    workspace.json(&format!("{run}/summary.json"))["data_fingerprint"].as_str().unwrap().to_owned()
}

fn recipe(workspace: &Workspace, run: &str) -> Value {
    json!(workspace.text(&format!("{run}/recipe.toml")).parse::<toml::Table>().unwrap())
}

fn eval_loss(workspace: &Workspace, line: &str) -> f64 {
    let found: Value = serde_json::from_str(&workspace.run(&format!("eval --json {line}"))).unwrap();
    found["eval_loss"].as_f64().unwrap()
}

#[test]
fn plain_pairs_after_chats_get_that_runs_template_system_arguments_date_and_quantization() {
    let workspace = after_chats();
    let next = format!("{NEXT} train.task=dpo data.train=pairs.jsonl data.eval=pairs.jsonl");
    let log = log_of(&mut workspace.command(&format!("train --adapter lora.toml {next}")));
    let inherited = "carrying on as run did, with its `data.as_chat`, `data.system`, `data.chat_template_kwargs`, \
                     `data.template_date`, `model.double_quant`";
    assert!(log.contains(inherited) && log.contains("`model.quant` is \"nf4\""), "{log}");

    workspace
        .train(&format!("{FIRST} train.task=dpo data.train=chat-pairs.jsonl train.output_dir=spelt-out"));
    assert_eq!(fingerprint(&workspace, "next"), fingerprint(&workspace, "spelt-out"));
    assert_eq!(workspace.json("next/prompting.json"), workspace.json("run/prompting.json"));
    assert_eq!(workspace.json("next/prompting.json")["system"], SYSTEM);
    assert_eq!(workspace.text("next/chat_template.jinja"), workspace.text("run/chat_template.jinja"));
    assert_eq!(workspace.json("next/base.json"), workspace.json("run/base.json"));
    let stored = recipe(&workspace, "next");
    assert_eq!(stored["data"]["chat_template_kwargs"], json!({ "tone": "dry" }));
    assert_eq!(
        (&stored["data"]["as_chat"], &stored["data"]["template_date"]),
        (&json!(true), &json!("1999-01-02"))
    );

    let trained = workspace.json("next/summary.json")["eval_loss"].as_f64().unwrap();
    assert_eq!(eval_loss(&workspace, &format!("--adapter lora.toml --from next {next}")), trained);
    assert_eq!(eval_loss(&workspace, "--adapter next/recipe.toml --from next"), trained);
}

#[test]
fn the_recipe_may_say_otherwise() {
    let workspace = after_chats();
    let train = |more: &str| workspace.train(&format!("--overwrite {NEXT} data.train=plain.jsonl {more}"));
    train("");
    assert_eq!(fingerprint(&workspace, "next"), fingerprint(&workspace, "run"));

    train("data.system= data.chat_template_kwargs.pace=slow model.double_quant=true");
    let stored = recipe(&workspace, "next");
    assert_eq!(stored["data"]["chat_template_kwargs"], json!({ "tone": "dry", "pace": "slow" }));
    assert_eq!(stored["model"]["double_quant"], true);
    assert_eq!(workspace.json("next/prompting.json")["system"], Value::Null);

    workspace.train("data.train=plain.jsonl train.output_dir=plain train.max_steps=1");
    for plain in ["data.as_chat=false", "data.prompt={{prompt}} data.completion={{completion}}"] {
        train(plain);
        assert_eq!(fingerprint(&workspace, "next"), fingerprint(&workspace, "plain"), "{plain}");
        assert_eq!(workspace.json("next/prompting.json")["chat"], false);
    }
}

#[test]
fn text_and_prompts_that_have_the_template_already_stay_as_they_are_and_the_run_is_still_a_chat() {
    let workspace = after_chats();
    write_rows(&workspace, "text.jsonl", |n| json!({ "text": format!("Chapter {n}") }));
    write_rows(
        &workspace,
        "framed.jsonl",
        |n| json!({ "prompt": format!("<|im_start|>user\n{n}<|im_end|>\n<|im_start|>assistant\n"), "completion": "Yes" }),
    );
    for rows in
        ["data.train=text.jsonl", "data.train=text.jsonl data.text={{text}}", "data.train=framed.jsonl"]
    {
        workspace.train(&format!("--overwrite {rows} train.output_dir=plain train.max_steps=1"));
        workspace.train(&format!("--overwrite {rows} {NEXT}"));
        assert_eq!(fingerprint(&workspace, "next"), fingerprint(&workspace, "plain"), "{rows}");
        let prompting = json!({ "chat": true, "system": SYSTEM, "chat_template_kwargs": { "tone": "dry" } });
        assert_eq!(workspace.json("next/prompting.json"), prompting);
        workspace.run("plan --adapter next/recipe.toml");
    }
    write_rows(
        &workspace,
        "bare.jsonl",
        |n| json!({ "chosen": format!("{n} is"), "rejected": format!("{n} was") }),
    );
    let message = workspace.refuses(&format!(
        "train --adapter lora.toml --overwrite {NEXT} train.task=dpo data.train=bare.jsonl"
    ));
    assert!(message.contains("has no `prompt`") && message.contains("data.as_chat = false"), "{message}");
}

#[test]
fn a_run_or_a_sweep_resumes_as_it_began() {
    let workspace = after_chats();
    let next =
        format!("{NEXT} data.train=plain.jsonl data.chat_template_kwargs.pace=slow train.save_steps=1");
    workspace.train(&next);
    let sweep = format!("sweep --adapter lora.toml --grid=train.seed=1,2 {next} train.output_dir=sweep");
    workspace.run(&sweep);
    // Without this file nothing says that the first run was a chat, and earlier releases did not look.
    let prompting = workspace.read("run/prompting.json");
    fs::remove_file(workspace.path("run/prompting.json")).unwrap();
    let old = format!(
        "{NEXT} data.train=plain.jsonl data.eval=plain.jsonl train.save_steps=1 train.output_dir=old"
    );
    workspace.train(&old);

    let begun = fingerprint(&workspace, "next");
    workspace.train(&format!("--resume {next} train.max_steps=3"));
    assert_eq!((fingerprint(&workspace, "next"), workspace.checkpoints("next").pop()), (begun, Some(3)));
    workspace.run(&format!("{sweep} --resume"));

    workspace.write("run/prompting.json", prompting);
    workspace.train(&format!("--resume {old} train.max_steps=3"));
    assert_eq!(workspace.json("old/prompting.json")["chat"], false);
    let trained = workspace.json("old/summary.json")["eval_loss"].as_f64().unwrap();
    assert_eq!(eval_loss(&workspace, &format!("--adapter lora.toml --from old {old}")), trained);
}

#[test]
fn an_evaluation_has_the_runs_template_arguments() {
    let workspace = after_chats();
    let evaluate = |more: &str| eval_loss(&workspace, &format!("--from run data.eval=chats.jsonl {more}"));
    let as_trained = evaluate("--adapter run/recipe.toml");
    assert_eq!(evaluate("--adapter lora.toml"), as_trained);
    assert!((evaluate("--adapter lora.toml data.chat_template_kwargs.tone=warm") - as_trained).abs() > 1e-6);

    let unused =
        "train --adapter lora.toml --overwrite data.train=plain.jsonl data.chat_template_kwargs.tone=dry";
    assert!(workspace.refuses(unused).contains("no row is a chat"));
}

fn data_set(request: &Request) -> Answer {
    let rows: String = (0..8).map(|number| format!("{{\"text\": \"tea {number}\"}}\n")).collect();
    let found = request.data_set("owner/set", &Value::Null, &[("train.jsonl", &rows)]);
    found.unwrap_or_else(|| refusal(401, "RepoNotFound"))
}

#[test]
fn trained_rows_are_not_held_out_under_another_name_of_their_data() {
    let workspace = Workspace::new();
    let hub = Hub::start(data_set);
    let held_out = "data.train=owner/set data.eval_fraction=0.25";
    succeeds(&mut hub.train(&workspace, &format!("{held_out} train.max_steps=1")));
    let evaluate = |more: &str| {
        hub.command(&workspace, &format!("eval --adapter lora.toml --from run {held_out} {more}"))
    };
    succeeds(&mut evaluate(""));
    for other in ["train.seed=8", "data.eval_fraction=0.5", r#"data.train=["rows.jsonl","owner/set"]"#] {
        let message = workspace.fails(2, &mut evaluate(other));
        assert!(message.contains("rows that the run has trained on"), "{other}: {message}");
    }
    succeeds(&mut evaluate("data.train=rows.jsonl"));
}

#[test]
fn a_sweep_goes_on_with_other_weights_if_they_are_meant() {
    let workspace = Workspace::new();
    let sweep = "sweep --adapter lora.toml --ranks 2,4 train.max_steps=1";
    workspace.run(sweep);
    fs::remove_dir_all(workspace.path("run/2-r_4")).unwrap();
    workspace.set_weight("llama", "model.layers.1.mlp.up_proj.weight", 0x4000);
    assert!(workspace.refuses(&format!("{sweep} --resume")).contains("model.allow_other_base"));
    workspace.run(&format!("{sweep} --resume model.allow_other_base=true"));
    assert_ne!(workspace.json("run/2-r_4/base.json"), workspace.json("run/1-r_2/base.json"));
}
