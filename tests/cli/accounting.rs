//! Each file, row and token is trained, held out, or left out because the user said so.

use serde_json::{Value, json};

use crate::workspace::{ADAPTER, Workspace, log_of, succeeds};

const PREVIEW: &str = "preview --adapter lora.toml";
const POSITIONS: usize = 64;

/// Its model has few positions, and its rows are `rows`.
fn workspace(rows: &[Value]) -> Workspace {
    let workspace = Workspace::new();
    workspace.edit_json("llama/config.json", "max_position_embeddings", POSITIONS.into());
    workspace.write("rows.jsonl", rows.iter().map(|row| format!("{row}\n")).collect::<String>());
    workspace
}

fn lines(printed: &str) -> Vec<Value> {
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn sequences(workspace: &Workspace, more: &str) -> Vec<Value> {
    lines(&workspace.run(&format!("{PREVIEW} --json --rows 99 {more}")))
}

fn ids(sequence: &Value, key: &str) -> Vec<i64> {
    serde_json::from_value(sequence[key].clone()).unwrap()
}

fn log(workspace: &Workspace, more: &str) -> String {
    log_of(&mut workspace.command(&format!("{PREVIEW} {more}")))
}

fn chat(question: &str, answer: &str) -> Value {
    json!({ "messages": [{ "role": "user", "content": question }, { "role": "assistant", "content": answer }] })
}

fn documents() -> [Value; 3] {
    [70, 3, 41]
        .map(|count| json!({ "text": (0..count).map(|at| format!("{at} teas. ")).collect::<String>() }))
}

#[test]
fn long_text_is_split_and_every_token_is_a_target_once() {
    let workspace = workspace(&documents());
    let tokenizer = tokenizers::Tokenizer::from_file(workspace.path("llama/tokenizer.json")).unwrap();
    let mut want = Vec::new();
    for document in documents() {
        let text = format!("{}</s>", document["text"].as_str().unwrap());
        want.extend(tokenizer.encode(text, false).unwrap().get_ids().iter().map(|id| i64::from(*id)));
    }
    for (more, limit) in
        [("", POSITIONS), ("data.max_length=17", 17), ("data.max_length=2 data.overlong=split", 2)]
    {
        let mut targets = Vec::new();
        for sequence in sequences(&workspace, more) {
            assert!(ids(&sequence, "input_ids").len() <= limit);
            targets.extend(ids(&sequence, "labels").into_iter().skip(1).filter(|label| *label != -100));
        }
        assert_eq!(targets, want, "{more}");
    }
    assert!(log(&workspace, "").contains("2 of 3 rows are longer than 64 tokens, and are split into"));
    let longest = tokenizer.encode(documents()[0]["text"].as_str().unwrap(), true).unwrap().len() + 1;
    let refusal = workspace.refuses(&format!("{PREVIEW} data.max_length=65"));
    assert!(refusal.contains(&format!("the longest has {longest} tokens")), "{refusal}");
}

#[test]
fn a_run_records_its_lengths_and_repeats_from_them() {
    let workspace = workspace(&documents());
    workspace.train("train.packing=true");
    let recipe = String::from_utf8(workspace.read("run/recipe.toml")).unwrap();
    for line in ["max_length = 64", "overlong = \"split\"", "hold_out_by = \"prompt\""] {
        assert!(recipe.lines().any(|written| written == line), "{line} in {recipe}");
    }
    workspace.run("train --adapter run/recipe.toml train.output_dir=again");
    assert!(workspace.read(&format!("run/{ADAPTER}")) == workspace.read(&format!("again/{ADAPTER}")));
}

#[test]
fn the_default_limit_is_the_models_but_not_for_packs() {
    let long = "tea ".repeat(600);
    let pair = |answer: &str| json!({ "prompt": "Say", "chosen": answer, "rejected": "no" });
    let workspace = workspace(&[pair(&long.repeat(4)), pair("a"), pair(&long), pair("b")]);
    workspace.edit_json("llama/config.json", "max_position_embeddings", 8192.into());
    let pairs = sequences(&workspace, "train.task=dpo");
    assert!(pairs.len() == 4 && ids(&pairs[0]["chosen"], "input_ids").len() > 2400);
    let log = log(&workspace, "train.task=dpo train.packing=true");
    assert!(log.contains("4 rows into 2 packs of up to 2048 tokens") && !log.contains("warning"), "{log}");
}

#[test]
fn a_chat_or_a_pair_that_cannot_fit_stops_the_run_unless_a_cut_is_asked_for() {
    let [long, longer] = [70, 90].map(|count| "tea ".repeat(count));
    let workspace = workspace(&[chat("a", "b"), chat("c", &long), chat("d", "e"), chat("f", &longer)]);
    workspace.write("pairs.json", json!({ "prompt": "Say", "chosen": "a", "rejected": long }).to_string());
    workspace.write("classes.csv", format!("text,label\n{long},0\ntea,1\n"));
    let refusals = [
        "",
        "data.skip_bad_rows=true data.max_prompt_length=8",
        "data.max_length=48 data.overlong=split",
        "train.task=dpo data.train=pairs.json",
        "train.task=classify data.train=classes.csv",
        "data.max_length=4096",
        "data.max_length=4096 data.overlong=truncate",
    ]
    .map(|more| format!("$ {more}\n{}", workspace.refuses(&format!("train --adapter lora.toml {more}"))));
    insta::assert_snapshot!(refusals.join("\n"));
    assert!(!workspace.path("run").exists());

    for more in ["data.overlong=truncate", "data.max_length=48", "data.max_completion_length=9"] {
        let log = log(&workspace, more);
        assert!(log.contains("2 of 4 rows cut") && log.contains("more lost to the length limits"), "{log}");
    }
}

#[test]
fn a_small_loss_is_never_shown_as_all_trained() {
    let rows: Vec<Value> =
        (1..60).map(|id| json!({ "input_ids": vec![id; 64 + usize::from(id == 7)] })).collect();
    let log = log(&workspace(&rows), "data.overlong=truncate");
    assert!(
        log.contains("59 rows, 3,776 tokens, and 1 more lost to the length limits; 98% of all trained"),
        "{log}"
    );
}

#[test]
fn the_positions_bound_a_prompt_and_its_answer_and_linear_scaling_stretches_them() {
    let workspace = workspace(&[chat("a", &"tea ".repeat(70))]);
    workspace.write("llama/prompting.json", r#"{"chat": false}"#);
    workspace.write("long.txt", "tea ".repeat(70));
    assert!(
        workspace.refuses("generate --from llama --input long.txt").contains("and the model 64 positions")
    );
    workspace.write("asked.txt", "x".repeat(60));
    let answer =
        &lines(&workspace.run("generate --from llama --input asked.txt --temperature 9 --seed 1"))[0];
    // The last token is only predicted, so it needs no position.
    assert_eq!(
        answer["prompt_tokens"].as_u64().unwrap() as usize + ids(answer, "tokens").len(),
        POSITIONS + 1
    );

    workspace.edit_json("llama/config.json", "rope_parameters", Value::Null);
    workspace.edit_json("llama/config.json", "rope_scaling", json!({ "type": "linear", "factor": 4.0 }));
    assert!(ids(&sequences(&workspace, "")[0], "input_ids").len() > POSITIONS);
    workspace.run("generate --from llama --input long.txt --max-new-tokens 1");
}

#[test]
fn evaluation_rows_whose_prompt_is_trained_are_counted() {
    let workspace = workspace(&[chat("Tea?", "Yes"), chat("Milk?", "No")]);
    workspace.write("eval.csv", "question,answer\nSugar?,Yes\nTea?,Please\nMilk?,No\n");
    let log = log(&workspace, "data.eval=eval.csv");
    assert!(log.contains("2 of 3 evaluation rows have a prompt that is trained on"), "{log}");
}

#[test]
fn messages_in_a_tables_cells_are_a_chat() {
    let workspace = workspace(&[chat("It's", "Hello")]);
    let want = sequences(&workspace, "");
    let cell = |text: &str| format!("\"{}\"", text.replace('"', "\"\""));
    let json_turns =
        [r#"{"role": "user", "content": "It's"}"#, r#"{"role": "assistant", "content": "Hello"}"#];
    let python_turns =
        [r#"{'role': 'user', 'content': "It's"}"#, "{'content': 'Hello', 'role': 'assistant'}"];
    for (turns, separator) in [(json_turns, ", "), (python_turns, ", "), (python_turns, "\n ")] {
        let [asked, said, both] =
            [turns[0], turns[1], &turns.join(separator)].map(|list| cell(&format!("[{list}]")));
        for table in [
            format!("prompt,completion\n{asked},{said}\n"),
            format!("prompt,completion\n{asked},Hello\n"),
            format!("prompt,completion\nIt's,{said}\n"),
            format!("prompt,response\n{asked},{said}\n"),
            format!("messages\n{both}\n"),
            format!("text\n{both}\n"),
        ] {
            workspace.write("a.csv", &table);
            assert_eq!(sequences(&workspace, "data.train=a.csv"), want, "{table}");
        }
        workspace.write(
            "a.csv",
            format!("prompt,chosen,rejected\n{asked},{said},{}\n", said.replace("Hello", "No")),
        );
        assert_eq!(sequences(&workspace, "data.train=a.csv train.task=dpo")[0]["chosen"], want[0]);
    }
    workspace.write("a.csv", "prompt,completion\nList,\"[{'name': 'tea'}]\"\n");
    assert!(workspace.run(&format!("{PREVIEW} data.train=a.csv")).contains("List⟦[{'name': 'tea'}]"));
    workspace.write("a.csv", "prompt,completion\n\"[{'role': 'user', 'content': 'Cut sh\",Hello\n");
    assert!(
        workspace.refuses(&format!("{PREVIEW} data.train=a.csv")).contains("a.csv:2: `prompt` starts like")
    );
}

#[test]
fn the_classes_are_the_labels_that_occur_and_numbers_stay_numbers() {
    let rows = [60311, 9, 10115, 9].map(|label| json!({ "text": format!("Office {label}"), "label": label }));
    let workspace = workspace(&rows);
    workspace.train("train.task=classify");
    assert_eq!(workspace.json("run/labels.json"), json!(["9", "10115", "60311"]));
    for line in lines(&workspace.run("predict --from run --input rows.jsonl")) {
        assert!([9, 10115, 60311].contains(&line["label"].as_u64().unwrap()));
    }
    workspace.write("tokens.jsonl", workspace.run(&format!("{PREVIEW} --json --rows 9 train.task=classify")));
    workspace.train("train.task=classify data.train=tokens.jsonl train.output_dir=again");
    assert_eq!(workspace.json("again/labels.json"), workspace.json("run/labels.json"));
    assert!(workspace.read(&format!("run/{ADAPTER}")) == workspace.read(&format!("again/{ADAPTER}")));
}

#[test]
fn each_output_line_has_its_rows_number_and_columns() {
    let workspace = workspace(&[json!({ "text": "a", "label": "x" }), json!({ "text": "b", "label": "y" })]);
    workspace.train("train.task=classify");
    let cells = |id: &str, text: &str| json!({ "id": id, "Text": text });
    let nested = json!({ "id": 7, "text": "First", "label": [null, 1.5] });
    let files = [
        (
            "a.csv",
            "id,Text\n007,\"First\nticket\"\n\n,\n8,Fourth\n".to_owned(),
            json!([
                [1, cells("007", "First\nticket")],
                [2, cells("", "")],
                [3, cells("", "")],
                [4, cells("8", "Fourth")]
            ]),
        ),
        ("a.jsonl", format!("\n{nested}\n"), json!([[1, nested]])),
        ("a.txt", "First\n\nThird\n".to_owned(), json!([[1, { "text": "First" }], [3, { "text": "Third" }]])),
    ];
    for (name, contents, want) in files {
        workspace.write(name, contents);
        for (command, result) in
            [("predict --from run", "label"), ("generate --from llama --max-new-tokens 1", "answer")]
        {
            let printed = lines(&workspace.run(&format!("{command} --input {name}")));
            assert_eq!(
                printed.iter().map(|line| json!([line["row"], line["input"]])).collect::<Value>(),
                want
            );
            for line in printed {
                assert_eq!(line[result].is_null(), line["input"]["id"] == "", "{line}");
            }
        }
    }
}

#[test]
fn control_codes_are_shown_as_text_and_json_keeps_them() {
    const CODES: &str = "\u{1b}]0;x\u{7}\r\u{8}\u{9b}\u{7f}";
    let row = |at: usize| json!({ "prompt": format!("{at}{CODES}"), "completion": CODES, CODES: 1 });
    let workspace = workspace(&[row(1), row(2)]);
    workspace.write(
        "classes.json",
        json!([{ "text": "a", "label": CODES }, { "text": "b", "label": "c" }]).to_string(),
    );
    workspace.write(&format!("broken/{CODES}.jsonl"), "{");
    for line in [
        PREVIEW.to_owned(),
        format!("{PREVIEW} train.task=classify data.train=classes.json"),
        format!("{PREVIEW} data.train=broken"),
        "train --adapter lora.toml data.eval_fraction=0.5".to_owned(),
        "generate --from run --input rows.jsonl --max-new-tokens 2".to_owned(),
    ] {
        let output = workspace.command(&line).output().unwrap();
        let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            shown.contains("]0;x") && !shown.contains(|c: char| c.is_control() && c != '\n'),
            "{shown:?}"
        );
    }
    let answers = lines(&workspace.run("generate --from run --input rows.jsonl --max-new-tokens 2"));
    assert_eq!(answers[0]["prompt"], row(1)["prompt"]);
}

/// `script`, of util-linux, lends it a terminal.
#[cfg(target_os = "linux")]
#[test]
fn an_answers_control_codes_reach_a_pipe_but_not_a_terminal() {
    let workspace = workspace(&[json!({ "prompt": "Hi", "completion": "\u{1b}c" })]);
    workspace.train("lora.r=16 train.max_steps=60");
    let generate = "generate --from run --prompt Hi";
    assert_eq!(workspace.run(generate), "\u{1b}c\n");
    let launcher = ["sh", "-c", r#"script -qec "'$0' $*" /dev/null"#];
    let shown = succeeds(&mut workspace.command_under(&launcher, generate));
    assert!(shown.contains("\\u001bc") && !shown.contains('\u{1b}'), "{shown:?}");
}

/// Tokenized whole, this row takes over twice the memory that is allowed here.
#[cfg(target_os = "linux")]
#[test]
fn a_large_row_is_tokenized_in_little_memory() {
    let workspace = workspace(&[json!({ "text": "1 2 3 4 ".repeat(100_000) })]);
    let launcher = ["sh", "-c", r#"ulimit -d 100000 && exec "$0" "$@""#];
    let mut command = workspace.command_under(&launcher, &format!("{PREVIEW} --rows 0"));
    succeeds(command.env("RAYON_NUM_THREADS", "1"));
}
