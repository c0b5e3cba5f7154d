//! `peft report`, as text. `scripts/check_report.py` opens the pages in a browser.

use std::fs;

use serde_json::{Value, json};

use crate::workspace::{ADAPTER, Workspace, fixture, log_of};

const MARKUP: &str = r#"<script>alert("&")</script>"#;

/// The page in `folder`, with the escaped `/`, which means nothing in text, put back.
fn page(workspace: &Workspace, folder: &str) -> String {
    String::from_utf8(workspace.read(&format!("{folder}/report.html"))).unwrap().replace("&#x2f;", "/")
}

fn report(workspace: &Workspace, folder: &str) -> String {
    assert_eq!(workspace.run(&format!("report {folder}")), format!("{folder}/report.html\n"));
    page(workspace, folder)
}

#[track_caller]
fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let (_, rest) = text.split_once(start).unwrap_or_else(|| panic!("no `{start}` in:\n{text}"));
    rest.split_once(end).unwrap().0
}

/// The value of a headline figure.
fn tile<'a>(page: &'a str, label: &str) -> &'a str {
    between(page, &format!("<dt>{label}</dt><dd class=\"value\">"), "<")
}

/// The points of each line of a chart, in the order in which they are drawn.
fn lines_of(page: &str, title: &str) -> Vec<Vec<(f64, f64)>> {
    let point = |pair: &str| pair.split_once(',').map(|(x, y)| (x.parse().unwrap(), y.parse().unwrap()));
    let chart = between(page, &format!("aria-label=\"{title}, by "), "</svg>");
    let lines = chart.split("<polyline").skip(1).filter(|line| !line.contains("#949CAB"));
    lines
        .map(|line| between(line, "points=\"", "\"").split_whitespace().filter_map(point).collect())
        .collect()
}

/// Up to whole units, the heights of `line` are `values` on an axis that rises.
#[track_caller]
fn assert_draws(line: &[(f64, f64)], values: &[f64]) {
    assert_eq!(line.len(), values.len());
    let ends = |all: Vec<f64>| (all.iter().copied().reduce(f64::min), all.into_iter().reduce(f64::max));
    let (Some(top), Some(bottom)) = ends(line.iter().map(|point| point.1).collect()) else { panic!() };
    let (Some(low), Some(high)) = ends(values.to_vec()) else { panic!() };
    assert!(bottom - top > 50.0 && line.is_sorted_by(|a, b| a.0 < b.0), "{line:?}");
    for ((_, y), value) in line.iter().zip(values) {
        let want = bottom - (value - low) / (high - low) * (bottom - top);
        assert!((y - want).abs() <= 1.0, "{line:?} is not {values:?}");
    }
}

fn logged(workspace: &Workspace, run: &str, name: &str) -> Vec<f64> {
    workspace.metrics(run).iter().filter_map(|line| line[name].as_f64()).collect()
}

#[test]
fn a_run_ends_with_a_page_of_its_metrics_answers_data_and_recipe() {
    let workspace = Workspace::new();
    let line = "train --adapter lora.toml data.eval=rows.jsonl train.eval_steps=2 train.max_steps=6";
    assert!(log_of(&mut workspace.command(line)).contains("report: run/report.html"));
    let html = page(&workspace, "run");
    for (title, name) in [
        ("Loss", "loss"),
        ("Evaluation loss", "eval_loss"),
        ("Gradient norm, before clipping", "grad_norm"),
        ("Learning rate", "learning_rate"),
    ] {
        assert_draws(&lines_of(&html, title)[0], &logged(&workspace, "run", name));
    }
    assert_eq!(lines_of(&html, "Speed, in tokens a second")[0].len(), 6);
    let loss = workspace.json("run/summary.json")["eval_loss"].as_f64().unwrap();
    assert_eq!(tile(&html, "Evaluation loss"), format!("{loss:.3}"));
    let rows = String::from_utf8(workspace.read("rows.jsonl")).unwrap().lines().count();
    assert_eq!(between(&html, "<dt>Training rows</dt><dd>", "<"), rows.to_string());
    for part in ["Finished at step 6", "After, with the adapter", "<dt>max_steps</dt><dd>6</dd>"] {
        assert!(html.contains(part), "{part}");
    }

    fs::remove_file(workspace.path("run/report.html")).unwrap();
    assert!(report(&workspace, "run") == html);
}

#[test]
fn users_text_stays_text() {
    let workspace = Workspace::new();
    workspace.write("qa.jsonl", format!("{}\n", json!({ "q": MARKUP, "a": MARKUP })).repeat(4));
    let recipe = format!(
        "[data]\ntrain = 'qa.jsonl'\neval = 'qa.jsonl'\ncompletion = '{{{{ a }}}}'\n\
         [sweep.grid]\ndata.prompt = ['{{{{ q }}}}', '</pre>{MARKUP}']\n"
    );
    workspace.write("markup.toml", recipe);
    workspace.run("sweep --adapter lora.toml --config markup.toml train.output_dir=<script>");
    for folder in ["<script>", "<script>/best"] {
        let html = page(&workspace, folder);
        assert!(!html.contains("<script"), "{html}");
        let expected = between(&html, "The data's answer</h3><pre dir=\"auto\">", "</pre>");
        assert_eq!(expected.trim(), "&lt;script&gt;alert(&quot;&amp;&quot;)&lt;/script&gt;");
    }
}

#[test]
fn a_sweep_ends_with_a_page_that_compares_and_links_its_trials() {
    let workspace = Workspace::new();
    let grid = "--ranks 2,4 --grid=train.learning_rate=1e-3,5e-3,1e30 --prune train.max_steps=9";
    let log =
        log_of(&mut workspace.command(&format!("sweep --adapter lora.toml data.eval=rows.jsonl {grid}")));
    assert!(log.contains("report: run/report.html") && !log.contains("no report"), "{log}");
    let (html, results) = (page(&workspace, "run"), workspace.json("run/results.json"));
    let trials = results["trials"].as_array().unwrap();
    let score = |trial: &Value| format!("{:.3}", trial["metrics"]["eval_loss"].as_f64().unwrap());
    assert_eq!(tile(&html, "Best eval_loss"), score(&trials[0]));

    let heat = between(&html, "class=\"heat trials\"", "</table>");
    for trial in trials {
        let (name, values) = (trial["name"].as_str().unwrap(), &trial["values"]);
        let row = between(heat, &format!("<th scope=\"row\">{}</th>", values["lora.r"]), "</tr>");
        let column = [1e-3, 5e-3, 1e30].iter().position(|rate| values["train.learning_rate"] == *rate);
        let cell = row.split("<td").nth(1 + column.unwrap()).unwrap();
        let want = if trial["status"] == "failed" { "failed".to_owned() } else { score(trial) };
        assert!(cell.contains(&format!(">{want}<")), "{name}: {cell}");
        assert!(html.contains(&format!("href=\"./{name}/report.html\"")), "{name}");
        assert!(page(&workspace, &format!("run/{name}")).contains(&format!("<h1>{name}</h1>")));
    }
    // The winner's is drawn last, on top.
    let curves = lines_of(&html, "Training loss");
    assert_eq!(curves.iter().rev().take(4).map(Vec::len).collect::<Vec<_>>(), [9, 9, 3, 3]);
    assert_eq!(between(&html, "aria-label=\"Quality against size", "</svg>").matches("<circle").count(), 4);
    assert!(report(&workspace, "run") == html);
}

#[test]
fn a_trials_sample_answers_are_those_of_its_lone_run() {
    let workspace = Workspace::new();
    workspace.run("sweep --adapter lora.toml data.eval=rows.jsonl --ranks 4");
    let printed = workspace.train("data.eval=rows.jsonl train.output_dir=alone");
    let answers = workspace.json("run/best/sample_answers.json");
    assert_eq!(answers, workspace.json("alone/sample_answers.json"));
    for (heading, side) in [("the base model", "before"), ("with the adapter", "after")] {
        let shown = |c: char| match c {
            '\n' | '\t' => c.to_string(),
            _ if c.is_control() => format!("\\u{:04x}", u32::from(c)),
            _ => c.to_string(),
        };
        let answer: String = answers[side]["text"].as_str().unwrap().chars().map(shown).collect();
        assert!(printed.contains(&format!("{heading}:\n{answer}\n")));
    }
}

#[test]
fn an_adapter_from_peft_shows_its_singular_values() {
    let workspace = Workspace::new();
    workspace.copy_fixture("llama-start", "adapter");
    let html = report(&workspace, "adapter");
    // By `numpy.linalg.svd(B @ A)`. The first three hold 83% of the squares.
    assert_eq!(
        between(&html, "<td class=\"text\">model.layers.1.mlp.down_proj</td>", "</tr>"),
        "<td>4 of 4</td><td>0.2713</td><td>0.2158</td><td>0.1889</td><td>0.1775</td>"
    );
}

#[test]
fn a_classifier_shows_its_confusion_matrix() {
    let workspace = Workspace::new();
    workspace.copy_fixture("families/bert", "bert");
    fs::copy(fixture("classes.jsonl"), workspace.path("rows.jsonl")).unwrap();
    workspace.train("model.name_or_path=bert train.task=classify data.eval=rows.jsonl");
    let html = page(&workspace, "run");
    let rows = between(between(&html, "class=\"heat labels\"", "</table>"), "<tbody>", "</tbody>");
    let counts = |row: &str| -> Vec<u64> {
        row.split("<td").skip(1).map(|cell| between(cell, ">", "<").parse().unwrap()).collect()
    };
    let matrix: Vec<_> = rows.split("<tr>").skip(1).map(counts).collect();
    assert_eq!(json!(matrix), workspace.json("run/summary.json")["eval_confusion_matrix"]);
}

#[test]
fn checkpoints_and_unfinished_or_damaged_runs_show_what_there_is() {
    let workspace = Workspace::new();
    workspace.train("train.max_steps=6 train.save_steps=3");
    let html = report(&workspace, "run/checkpoint-3");
    assert!(html.contains("Checkpoint at step 3") && html.contains("There has been no evaluation"));
    assert_draws(&lines_of(&html, "Loss")[0], &logged(&workspace, "run", "loss")[..3]);

    fs::remove_file(workspace.path("run/summary.json")).unwrap();
    let more = b"no JSON\n{\"step\":7,\"loss\":null}\n{\"step\":8,\"lo";
    workspace.write("run/metrics.jsonl", [&workspace.read("run/metrics.jsonl"), &more[..]].concat());
    workspace.write(&format!("run/checkpoint-6/{ADAPTER}"), "cut short");
    workspace.edit_json("run/data_check.json", "format_version", json!(2));
    let log = log_of(&mut workspace.command("report run"));
    assert_eq!(log.matches("a part of the report is left out").count(), 2, "{log}");
    let html = page(&workspace, "run");
    for part in ["logged to step 7", "cannot be read: 1.", "step 7 is not finite", "has the format 2"] {
        assert!(html.contains(part), "{part}");
    }
    assert_eq!(lines_of(&html, "Loss")[0].len(), 6);
}

/// The page that compares `folders`.
fn comparison(workspace: &Workspace, folders: &str) -> String {
    assert_eq!(workspace.run(&format!("report {folders}")), "comparison.html\n");
    workspace.text("comparison.html").replace("&#x2f;", "/")
}

fn text_of(html: &str) -> String {
    let text = fancy_regex::Regex::new("<[^>]*>").unwrap().replace_all(html, " ");
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// The text of each cell of a comparison's results, row by row, with the heading first.
fn results_of(page: &str) -> Vec<Vec<String>> {
    let row = |row: &str| row.replace("</th>", "</td>").split("</td>").map(text_of).collect();
    between(page, "<table class=\"list runs\">", "</table>").split("<tr>").skip(1).map(row).collect()
}

#[test]
fn several_runs_are_ranked_and_overlaid_with_the_settings_that_differ() {
    let workspace = Workspace::new();
    let common = "data.eval=rows.jsonl train.eval_steps=2 train.save_strategy=no";
    workspace.train(&format!("{common} train.output_dir=a/run train.learning_rate=1e-4"));
    workspace.train(&format!("{common} train.output_dir=<script>/run train.max_steps=6"));
    let html = comparison(&workspace, "a/run <script>/run ./a/run rows.jsonl");
    assert!(!html.contains("<script") && html.contains("are left out: rows.jsonl"));
    assert!(!html.contains("only within a group") && html.contains("best eval_loss"));
    let results = results_of(&html);
    assert_eq!(results.len(), 3);
    for (row, run) in results[1..].iter().zip(["<script>/run", "a/run"]) {
        let loss = workspace.json(&format!("{run}/summary.json"))["eval_loss"].as_f64().unwrap();
        assert_eq!(row[..2], [run.replace('<', "&lt;").replace('>', "&gt;"), format!("{loss:.3}")]);
    }
    assert_eq!(between(&html, "<td class=\"best\">", "<"), results[1][1]);
    let settings = between(&html, "<dl class=\"card differences\">", "</dl>");
    let [best, other] = ["&lt;script&gt;/run", "a/run"];
    let rates = format!("train.learning_rate 5e-3 {best} 1e-4 {other}");
    assert_eq!(text_of(settings), format!("{rates} train.max_steps 6 {best} 4 {other}"));

    // The best run's is drawn last, on top.
    let curves = lines_of(&html, "Training loss");
    assert_eq!(curves.iter().map(Vec::len).collect::<Vec<_>>(), [4, 6]);
    assert_draws(&curves[1], &logged(&workspace, "<script>/run", "loss"));
    assert_draws(&lines_of(&html, "eval_loss")[1], &logged(&workspace, "<script>/run", "eval_loss"));

    workspace.write("comparison.html", "mine");
    assert!(workspace.refuses("report a/run <script>/run").contains("was not written by `peft`"));
    assert_eq!(workspace.text("comparison.html"), "mine");
    assert!(workspace.refuses("report a/run absent --output b.html").contains("absent"));
    assert!(workspace.refuses("report llama rows.jsonl --output b.html").contains("nothing to compare"));
    workspace.run("report a/run --output pages/one.html");
    assert_eq!(workspace.read("pages/one.html"), workspace.read("a/run/report.html"));
}

#[test]
fn runs_whose_evaluations_do_not_compare_are_ranked_apart() {
    let workspace = Workspace::new();
    workspace.write("few.jsonl", workspace.text("rows.jsonl").lines().next().unwrap());
    workspace
        .write("pairs.jsonl", json!({ "prompt": "Tea?", "chosen": "Yes", "rejected": "No" }).to_string());
    workspace.run("sweep --adapter lora.toml data.eval=rows.jsonl --ranks 4 train.output_dir=sweep");
    workspace.train("data.eval=few.jsonl train.eval_steps=2 train.save_steps=2");
    workspace.train("data.train=pairs.jsonl data.eval=pairs.jsonl train.task=orpo train.max_steps=1 train.output_dir=orpo");
    fs::remove_file(workspace.path("run/summary.json")).unwrap();
    workspace.write("orpo/scores.json", "cut short");
    let html = comparison(&workspace, "run/checkpoint-2 sweep orpo run");
    let results = results_of(&html);
    let column = |heading: &str| {
        let at = results[0].iter().position(|cell| cell == heading).unwrap();
        Vec::from_iter(results[1..].iter().map(|row| row[at].as_str()))
    };
    let winner =
        format!("sweep/{}", workspace.json("sweep/results.json")["trials"][0]["name"].as_str().unwrap());
    assert_eq!(column("Run"), ["run unfinished", "run/checkpoint-2", &winner, "orpo"]);
    assert_eq!(column("Group"), ["A", "A", "B", "C"]);
    assert_eq!(column("Steps"), ["4", "2", "4", "1"]);
    for part in [
        "B differs from A: it is evaluated on other rows",
        "C differs from A: its task is orpo, not sft",
        "Groups A, B do not compare",
        "<h3>Training loss, orpo</h3>",
        "scores.json",
    ] {
        assert!(html.contains(part), "{part}");
    }
    assert!(!html.contains("best eval_loss"));
}

#[test]
fn refusals() {
    let workspace = Workspace::new();
    workspace.copy_fixture("llama-start", "mine");
    workspace.write("mine/report.html", "mine");
    workspace.copy_fixture("llama-start", "cut");
    workspace.write(&format!("cut/{ADAPTER}"), "cut short");
    workspace.write("other/results.json", "[]");
    let refusal = |folder| format!("$ {folder}\n{}", workspace.refuses(&format!("report {folder}")));
    insta::assert_snapshot!(["absent", "llama", "lora.toml", "mine", "cut", "other"].map(refusal).join("\n"));
    assert_eq!(workspace.read("mine/report.html"), b"mine");
}

#[test]
fn the_answers_and_the_report_are_written_even_if_nobody_reads_the_output() {
    let workspace = Workspace::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    log_of(workspace.command("train --adapter lora.toml data.eval=rows.jsonl").stdout(writer));
    workspace.train("data.eval=rows.jsonl train.output_dir=watched");
    assert_eq!(workspace.json("run/sample_answers.json"), workspace.json("watched/sample_answers.json"));
    assert!(workspace.path("run/report.html").exists());
}
