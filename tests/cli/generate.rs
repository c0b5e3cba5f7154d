//! `peft generate`: files of prompts, sampling, comparing and conversations.

use serde_json::{Value, json};

use crate::workspace::Workspace;

fn lines(printed: &str) -> Vec<Value> {
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn answers(workspace: &Workspace, more: &str) -> Vec<Value> {
    lines(&workspace.run(&format!("generate --max-new-tokens 6 {more}")))
}

fn turns(turns: &[[&str; 2]]) -> Value {
    turns.iter().map(|[role, content]| json!({ "role": role, "content": content })).collect()
}

#[test]
fn rows_are_prompted_with_the_tokens_that_training_gives() {
    let workspace = Workspace::new();
    let chat = turns(&[["user", "Hi"], ["assistant", "Yes?"], ["user", "Tea"], ["assistant", "Here"]]);
    for (row, settings) in [
        (json!({ "messages": chat }), "data.train_on=last data.system=Obey"),
        (json!({ "instruction": "Add", "input": "1 and 2", "output": "3", "system": "Count" }), ""),
        (json!({ "prompt": "Tea or water: ", "completion": "tea" }), ""),
        (json!({ "a": "Hi", "b": "Yes" }), "data.user=Say:{{a}} data.assistant={{b}} data.system={{a}}!"),
    ] {
        workspace.write("asked.jsonl", row.to_string());
        let recipe = format!("--adapter lora.toml data.train=asked.jsonl {settings}");
        let labels = lines(&workspace.run(&format!("preview --json {recipe}")))[0]["labels"].clone();
        workspace.run(&format!("train --overwrite {recipe} train.max_steps=1"));
        let masked = labels.as_array().unwrap().iter().take_while(|label| **label == -100).count();
        assert_eq!(
            answers(&workspace, "--from run --input asked.jsonl")[0]["prompt_tokens"],
            masked,
            "{row}"
        );
    }
}

#[test]
fn every_format_and_column_gives_the_answer_of_a_single_prompt() {
    let workspace = Workspace::new();
    // With this adapter, the random model does not stop at once.
    workspace.write("taught.json", json!([{ "question": "Hi", "answer": "tea ".repeat(20) }]).to_string());
    workspace.train("data.train=taught.json train.max_steps=10");
    let single = workspace.run("generate --from run --max-new-tokens 6 --system Obey --prompt Hi");
    let asked = turns(&[["user", "Hi"]]);
    let rows = [json!({ "prompt": asked }), json!({ "messages": asked }), json!({ "Question": "Hi" })];
    for (name, contents, count) in [
        ("asked.json", &*json!(rows).to_string(), 3),
        ("asked.csv", "id,prompt\n1,Hi\n", 1),
        ("asked.txt", "Hi\n\nHi\n", 2),
    ] {
        workspace.write(name, contents);
        let rows = answers(&workspace, &format!("--from run --system Obey --input {name}"));
        assert_eq!(rows.len(), count);
        for row in rows {
            assert_eq!((&row["prompt"], &row["stopped"]), (&json!("Hi"), &json!(false)));
            assert_eq!(format!("{}\n", row["answer"].as_str().unwrap()), single);
            assert_eq!(row["tokens"].as_array().unwrap().len(), 6);
        }
    }
    let count = |more| {
        answers(&workspace, &format!("--from llama --input asked.csv {more}"))[0]["prompt_tokens"].as_u64()
    };
    assert!(count("--system Obey") > count(""));
}

#[test]
fn a_seed_repeats_its_answers_and_each_row_has_its_own() {
    let workspace = Workspace::new();
    workspace.write("asked.txt", "Hi\nHi\n");
    let with = |more: &str| answers(&workspace, &format!("--from llama --input asked.txt {more}"));
    let sampled = with("--temperature 2 --seed 1");
    assert_eq!(sampled, with("--temperature 2 --seed 1"));
    assert_ne!(sampled, with("--temperature 2 --seed 2"));
    assert_ne!(sampled[0]["tokens"], sampled[1]["tokens"]);
    assert_eq!(with("--temperature 2 --top-p 1e-6"), with(""));
}

/// Rows of many lengths, of which some are equal and some start alike.
fn write_varied_rows(workspace: &Workspace, count: usize) {
    let row = |row: usize| format!("{}{}\n", "tea ".repeat(row * 7 % 11), row % 9);
    workspace.write("asked.txt", (0..count).map(row).collect::<String>());
}

#[test]
fn a_rows_answer_depends_on_neither_the_batch_size_nor_the_other_rows() {
    let workspace = Workspace::new();
    workspace.train("");
    write_varied_rows(&workspace, 21);
    for sampling in
        ["", "--temperature 1.5 --top-k 50 --top-p 0.95 --min-p 0.01 --repetition-penalty 1.2 --seed 3"]
    {
        let with = |more: &str| {
            answers(&workspace, &format!("--from run --compare --input asked.txt {sampling} {more}"))
        };
        let alone = with("--batch-size 1");
        assert!(alone.iter().map(|line| &line["row"]).eq(&Vec::from_iter((1..=21).map(Value::from))));
        assert_eq!(with("--batch-size 5"), alone);
        assert_eq!(with("--limit 13"), alone[..13]);
    }
}

#[test]
fn each_way_to_narrow_the_choice_and_each_stop_string_acts() {
    let workspace = Workspace::new();
    workspace.write("taught.json", json!([{ "question": "Hi", "answer": "one, two; one, two" }]).to_string());
    workspace.train("data.train=taught.json lora.r=16 train.max_steps=100");
    let answer =
        |more: &str| workspace.run(&format!("generate --from run --prompt Hi --max-new-tokens 40 {more}"));
    let greedy = "one, two; one, two\n";
    assert_eq!(answer(""), greedy);
    assert_ne!(answer("--temperature 9 --seed 1"), greedy);
    assert_eq!(answer("--temperature 9 --seed 1 --top-k 1"), greedy);
    assert_eq!(answer("--temperature 9 --seed 1 --min-p 1"), greedy);
    assert_ne!(answer("--repetition-penalty 100"), greedy);
    assert_eq!(answer("--stop wo; --stop never"), "one, t\n");
    assert_eq!(workspace.run("generate --from run --prompt Hi --max-new-tokens 0"), "\n");
}

#[cfg(unix)]
#[test]
fn an_output_file_keeps_the_finished_rows_when_it_is_interrupted() {
    let workspace = Workspace::new();
    write_varied_rows(&workspace, 5000);
    let command = "generate --from llama --input asked.txt --temperature 2 --seed 1 --max-new-tokens 30";
    let mut child = workspace.command(&format!("{command} --output cut.jsonl")).spawn().unwrap();
    while std::fs::metadata(workspace.path("cut.jsonl")).map_or(true, |file| file.len() == 0) {
        assert_eq!(child.try_wait().unwrap(), None);
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    crate::workspace::succeeds(
        std::process::Command::new("sh").args(["-c", &format!("kill -s INT {}", child.id())]),
    );
    assert_eq!(child.wait().unwrap().code(), Some(130));

    let kept = lines(&workspace.text("cut.jsonl"));
    let last = kept[kept.len() - 1]["row"].as_u64().unwrap();
    assert_eq!(workspace.run(&format!("{command} --limit {last} --output whole.jsonl")), "");
    let whole = lines(&workspace.text("whole.jsonl"));
    kept.iter().for_each(|line| assert_eq!(*line, whole[line["row"].as_u64().unwrap() as usize - 1]));
    assert!(workspace.refuses(&format!("{command} --output cut.jsonl")).contains("cut.jsonl exists"));
    assert!(workspace.refuses(&format!("{command} --output a.CSV")).contains("JSON Lines"));
    assert!(workspace.refuses(&format!("{command} --output none/a.jsonl")).contains("cannot make a file"));
}

#[test]
fn the_base_that_is_compared_is_the_model_without_any_of_the_adapter() {
    let workspace = Workspace::new();
    workspace.write("asked.txt", "Hi\nTwo teas\n");
    // As the run on tokenized rows is prompted.
    workspace.write("llama/prompting.json", r#"{"chat": false}"#);
    for (start, quant) in [("true", "nf4"), ("pissa", "none"), ("loftq", "nf4")] {
        workspace.train(&format!(
            "--overwrite lora.init_lora_weights={start} model.quant={quant} train.learning_rate=0.05"
        ));
        let [both, base, adapted] = ["run --compare", &format!("llama model.quant={quant}"), "run"]
            .map(|from| answers(&workspace, &format!("--input asked.txt --from {from}")));
        assert_ne!(base, adapted);
        for (both, (base, adapted)) in both.iter().zip(base.iter().zip(adapted)) {
            assert_eq!(
                (&both["base_tokens"], &both["tokens"]),
                (&base["tokens"], &adapted["tokens"]),
                "{start}"
            );
        }
    }
}

/// `script`, of util-linux, lends it a terminal.
#[cfg(target_os = "linux")]
#[test]
fn a_conversation_keeps_its_history_until_it_is_cleared() {
    let workspace = Workspace::new();
    let long = turns(&[["user", "Hi"], ["assistant", "café"], ["user", "And"], ["assistant", "more"]]);
    let short = turns(&[["user", "And"], ["assistant", "what"]]);
    workspace.write("taught.json", json!([{ "messages": long }, { "messages": short }]).to_string());
    workspace.train("data.train=taught.json lora.r=16 train.max_steps=150");
    workspace.write("typed", "Hi\nAnd\n/clear\nAnd\n");
    let launcher = ["sh", "-c", r#"script -qec "'$0' $* > said" /dev/null < typed"#];
    crate::workspace::succeeds(&mut workspace.command_under(&launcher, "generate --from run"));
    assert_eq!(String::from_utf8(workspace.read("said")).unwrap(), "café\nmore\nwhat\n");
}

#[test]
fn refusals() {
    let workspace = Workspace::new();
    workspace.copy_fixture("families/gpt2", "gpt2");
    workspace.write("plain/prompting.json", r#"{"chat": false}"#);
    workspace.copy_fixture("llama", "plain");
    workspace.write("unnamed.jsonl", "{\"prompt\": \"Hi\"}\n{\"topic\": \"Hi\"}\n");
    workspace.write("answered.jsonl", json!({ "messages": turns(&[["assistant", "Hi"]]) }).to_string());
    workspace.write("long.txt", format!("Hi\n{}", "x".repeat(3000)));
    let messages = [
        "llama --prompt Hi --compare",
        "llama --prompt Hi --temperature -1",
        "llama --prompt Hi --temperature nan",
        "llama --prompt Hi --top-p 0",
        "llama --prompt Hi --min-p 2",
        "llama --prompt Hi --repetition-penalty 0",
        "plain --prompt Hi --system Obey",
        "llama --input unnamed.jsonl",
        "llama --input answered.jsonl",
        "llama --input long.txt data.max_length=9",
        "gpt2 --input long.txt",
    ];
    let refusal = |line| format!("$ {line}\n{}", workspace.refuses(&format!("generate --from {line}")));
    insta::assert_snapshot!(messages.map(refusal).join("\n"));
}
