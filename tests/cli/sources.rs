//! Sources with their own templates, weights and limits.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::workspace::{Workspace, log_of};

const QUIZ: &str = r#"path = "quiz.jsonl", user = "{{ q }}", assistant = "{{ a }}""#;

/// `quiz.jsonl` has no known layout, and `chats.jsonl` has one. `data` is the recipe's section.
fn workspace_with(data: &str) -> Workspace {
    let workspace = Workspace::new();
    let lines = |row: &dyn Fn(usize) -> Value| String::from_iter((0..20).map(|n| format!("{}\n", row(n))));
    workspace.write("quiz.jsonl", lines(&|n| json!({ "q": format!("quiz {n}"), "a": format!("is {n}") })));
    workspace.write("chats.jsonl", lines(&|n| json!({ "question": format!("chat {n}"), "answer": "yes" })));
    set_data(&workspace, data);
    workspace
}

fn set_data(workspace: &Workspace, data: &str) {
    let rest = "[model]\nname_or_path = 'llama'\n[lora]\nr = 2\n[train]\noutput_dir = 'run'\nmax_steps = 1";
    workspace.write("lora.toml", format!("[data]\n{data}\n{rest}\n"));
}

fn tokens(workspace: &Workspace, more: &str) -> Vec<String> {
    workspace.run(&format!("preview --json --rows 1000 {more}")).lines().map(str::to_owned).collect()
}

/// How many rows come once, how many twice, and so on.
fn repeats(rows: &[String]) -> BTreeMap<usize, usize> {
    let mut counts = BTreeMap::new();
    for row in rows {
        *counts.entry(row).or_insert(0) += 1;
    }
    let mut repeats = BTreeMap::new();
    for count in counts.into_values() {
        *repeats.entry(count).or_insert(0) += 1;
    }
    repeats
}

#[test]
fn each_source_reads_as_it_would_alone() {
    let workspace = workspace_with("train = 'quiz.jsonl'\nuser = '{{ q }}'\nassistant = '{{ a }}'");
    let mut alone = tokens(&workspace, "");
    set_data(&workspace, "train = 'chats.jsonl'");
    alone.extend(tokens(&workspace, ""));
    set_data(&workspace, &format!("train = [{{ {QUIZ} }}, 'chats.jsonl']"));
    assert_eq!(tokens(&workspace, ""), alone);
    assert_eq!(alone.len(), 40);
}

#[test]
fn plain_text_mixes_with_chats_that_have_a_system_message() {
    let workspace = workspace_with(
        "train = ['chats.jsonl', { path = 'quiz.jsonl', text = '{{ q }} {{ a }}' }]\nsystem = 'Be brief.'",
    );
    let shown = workspace.run("preview --rows 40");
    assert_eq!(shown.matches("Be brief.").count(), 20, "{shown}");
    assert!(shown.contains("19 is 19"), "{shown}");
}

#[test]
fn a_limit_takes_the_first_rows_of_each_source() {
    let workspace = workspace_with(&format!("train = [{{ {QUIZ} }}, 'chats.jsonl']"));
    let all = tokens(&workspace, "");
    set_data(&workspace, &format!("train = [{{ {QUIZ}, max_rows = 3 }}, 'chats.jsonl']\nmax_rows = 5"));
    assert_eq!(tokens(&workspace, ""), [&all[..3], &all[20..25]].concat());

    // The limit counts through a source's files, and what lies beyond it is not read.
    workspace.write("parts/1.jsonl", workspace.read("chats.jsonl"));
    workspace.write("parts/2.jsonl", workspace.read("chats.jsonl"));
    workspace.write("parts/3.jsonl", "broken");
    set_data(&workspace, "train = { path = 'parts', max_rows = 22 }");
    assert_eq!(tokens(&workspace, ""), [&all[20..], &all[20..22]].concat());
}

#[test]
fn a_cached_set_follows_its_sources_settings() {
    let workspace = workspace_with("");
    let row = json!({ "q": "why", "a": "so", "padding": "x".repeat(100_000) });
    workspace.write("quiz.jsonl", format!("{row}\n").repeat(3));
    let mut seen = Vec::new();
    for own in [QUIZ.to_owned(), format!("{QUIZ}, max_rows = 2"), QUIZ.replace("{{ a }}", "{{ q }}")] {
        set_data(&workspace, &format!("train = {{ {own} }}"));
        let rows = tokens(&workspace, "");
        assert!(!seen.contains(&rows), "{own}");
        seen.push(rows);
    }
    assert!(!workspace.tree("cache").is_empty());
}

#[test]
fn a_weight_says_how_often_a_row_comes() {
    let workspace = workspace_with(&format!(
        "train = [{{ {QUIZ}, weight = 0.3 }}, {{ path = 'chats.jsonl', weight = 2.25 }}]"
    ));
    let rows = tokens(&workspace, "");
    assert_eq!(repeats(&rows[..6]), BTreeMap::from([(1, 6)]));
    assert_eq!(repeats(&rows[6..]), BTreeMap::from([(2, 15), (3, 5)]));
    assert_eq!(tokens(&workspace, ""), rows);
    assert_ne!(tokens(&workspace, "train.seed=1"), rows);
}

#[test]
fn no_copy_of_a_held_out_row_is_trained() {
    let workspace = workspace_with(&format!("train = {{ {QUIZ}, weight = 3 }}\neval_fraction = 0.25"));
    assert_eq!(repeats(&tokens(&workspace, "")), BTreeMap::from([(3, 15)]));
    let log = log_of(&mut workspace.command("preview"));
    assert!(log.contains("holding out 5 rows") && !log.contains("warning"), "{log}");
}

#[test]
fn one_file_is_scored_under_each_of_its_layouts() {
    let reversed = r#"path = "quiz.jsonl", user = "{{ a }}", assistant = "{{ q }}""#;
    let workspace = workspace_with(&format!(
        "train = 'chats.jsonl'\neval = [{{ {QUIZ}, max_rows = 2 }}, {{ {reversed}, max_rows = 2 }}]"
    ));
    let log = log_of(&mut workspace.command(r#"eval score.metrics=["exact_match"] score.max_new_tokens=1"#));
    assert!(log.contains("answers to 4 prompts"), "{log}");
}

#[test]
fn a_run_keeps_its_sources_templates() {
    let workspace = workspace_with(&format!("train = {{ {QUIZ}, weight = 2 }}\neval_fraction = 0.2"));
    workspace.train("");
    workspace.write("new.jsonl", r#"{"q": "quiz 99", "a": "is 99"}"#);
    let answered = workspace.run("generate --from run --input new.jsonl --max-new-tokens 1");
    assert_eq!(serde_json::from_str::<Value>(&answered).unwrap()["prompt"], "quiz 99");
    assert_eq!(
        workspace.run("eval --from run --data new.jsonl"),
        workspace.run("eval lora.toml --from run --data new.jsonl")
    );

    let own_rows = tokens(&workspace, "");
    let mut from_elsewhere = workspace.command("preview ../run/recipe.toml --json --rows 1000");
    let printed = crate::workspace::succeeds(from_elsewhere.current_dir(workspace.path("llama")));
    assert_eq!(Vec::from_iter(printed.lines()), own_rows);
}

#[test]
fn a_wrong_source_is_refused() {
    let workspace = workspace_with("");
    let mut messages = String::new();
    for data in [
        "train = { path = 'quiz.jsonl', wieght = 2 }",
        "train = { path = 'quiz.jsonl', type = 'alpaca' }",
        "train = { path = 'quiz.jsonl', weight = 0 }",
        "train = { path = 'quiz.jsonl', weight = nan }",
        "train = { path = 'quiz.jsonl', max_rows = 0 }",
        "train = { weight = 2 }",
        "train = { path = 'quiz.jsonl', user = '{{ q }}' }",
        "train = { path = 'quiz.jsonl', user = '{{ x }}', assistant = '{{ a }}' }",
        "train = { path = 'quiz.jsonl', anchor = '{{ q }}' }",
        "train = { path = 'quiz.jsonl', split = 'train' }",
        "train = { path = 'missing.jsonl', weight = 2 }",
        "train = { path = 'quiz.jsonl', text = '{{ q }}' }\ntext = '{{ a }}'",
        "train = ['chats.jsonl', { path = 'chats.jsonl', text = '{{ question }}' }]\neval_fraction = 0.1",
        "train = 'chats.jsonl'\neval = { path = 'chats.jsonl', weight = 2 }",
    ] {
        set_data(&workspace, data);
        messages += &format!("{data}\n{}\n", workspace.refuses("preview"));
    }
    insta::assert_snapshot!(messages);
}

#[test]
fn no_text_to_embed_is_repeated() {
    let workspace = workspace_with("train = { path = 'chats.jsonl', weight = 2 }");
    assert!(workspace.refuses("preview train.task=embed").contains("its own negative"));
}
