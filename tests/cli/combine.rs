//! `peft combine`, against sums that plain loops make from the adapters' files. `scripts/check_combine.py` has PEFT
//! load the results.

use std::collections::BTreeMap;
use std::fs;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::workspace::{ADAPTER, Workspace, assert_close, fixture, log_of};

const ON_LLAMA: &str = "model.name_or_path=llama";

type Matrix = Vec<Vec<f64>>;
/// The update of each module, and of each expert.
type Updates = BTreeMap<String, Matrix>;

/// The tensors of a file, of which a vector is one row.
fn tensors(workspace: &Workspace, file: &str) -> BTreeMap<String, Matrix> {
    let bytes = workspace.read(file);
    let mut all = BTreeMap::new();
    for (name, tensor) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
        let values: Vec<f32> = match tensor.dtype() {
            safetensors::Dtype::BF16 => {
                let widened = |bits: &[u8; 2]| f32::from_le_bytes([0, 0, bits[0], bits[1]]);
                tensor.data().as_chunks().0.iter().map(widened).collect()
            }
            _ => tensor.data().as_chunks().0.iter().map(|bits| f32::from_le_bytes(*bits)).collect(),
        };
        let rows = values.chunks(*tensor.shape().last().unwrap());
        let name = name.trim_start_matches("base_model.model.").to_owned();
        all.insert(name, rows.map(|row| row.iter().copied().map(f64::from).collect()).collect());
    }
    all
}

/// A module's rank or alpha, by PEFT's rule.
fn size_of(config: &Value, patterns: &str, key: &str, module: &str) -> f64 {
    for (pattern, value) in config[patterns].as_object().into_iter().flatten() {
        if fancy_regex::Regex::new(&format!(r"^(.*\.)?({pattern})$")).unwrap().is_match(module).unwrap() {
            return value.as_f64().unwrap();
        }
    }
    config[key].as_f64().unwrap()
}

fn updates(workspace: &Workspace, folder: &str) -> Updates {
    let config = workspace.json(&format!("{folder}/adapter_config.json"));
    let file = tensors(workspace, &format!("{folder}/{ADAPTER}"));
    let mut all = Updates::new();
    for (name, a) in &file {
        let Some(stem) = name.strip_suffix(".lora_A.weight").or(name.strip_suffix(".lora_embedding_A"))
        else {
            continue;
        };
        let b = &file[&name.replace("_A", "_B")];
        let module = match stem.rsplit('.').next().unwrap() {
            "base_layer" => stem.replace("base_layer", "gate_up_proj"),
            "experts" => format!("{stem}.down_proj"),
            "gate" => format!("{stem}.weight"),
            _ => stem.to_owned(),
        };
        let rank = size_of(&config, "rank_pattern", "r", &module);
        let divisor = if config["use_rslora"] == true { rank.sqrt() } else { rank };
        let scale = size_of(&config, "alpha_pattern", "lora_alpha", &module) / divisor;
        let rank = rank as usize;
        let experts = a.len() / rank;
        assert!(experts == 1 || module.contains("experts"), "{module}");
        for expert in 0..experts {
            let mut update = vec![vec![0.0; a[0].len()]; b.len()];
            for (row, b_row) in update.iter_mut().zip(b) {
                for unit in 0..rank {
                    for (value, a_value) in row.iter_mut().zip(&a[expert * rank + unit]) {
                        *value += scale * b_row[unit * experts + expert] * a_value;
                    }
                }
            }
            all.insert(format!("{module} {expert}"), update);
        }
    }
    all
}

fn add(sum: &mut Matrix, term: &Matrix, weight: f64) {
    sum.resize(term.len(), vec![0.0; term[0].len()]);
    for (total, value) in sum.iter_mut().flatten().zip(term.iter().flatten()) {
        *total += weight * value;
    }
}

fn weighted_sum(workspace: &Workspace, terms: &[(&str, f64)]) -> Updates {
    let mut sum = Updates::new();
    for (folder, weight) in terms {
        for (module, update) in updates(workspace, folder) {
            add(sum.entry(module).or_default(), &update, *weight);
        }
    }
    sum
}

fn squares(matrix: &Matrix) -> f64 {
    matrix.iter().flatten().map(|value| value * value).sum()
}

/// f32 leaves about 1e-7 of the size of the terms.
#[track_caller]
fn assert_same(got: &Matrix, want: &Matrix) {
    assert!(squares(want) > 0.0 && got.len() == want.len() && got[0].len() == want[0].len());
    let tolerance = 1e-5 * squares(want).sqrt();
    for (got, want) in got.iter().flatten().zip(want.iter().flatten()) {
        assert_close(*got, *want, tolerance);
    }
}

#[track_caller]
fn assert_is_sum(workspace: &Workspace, folder: &str, terms: &[(&str, f64)]) {
    let got = updates(workspace, folder);
    let want = weighted_sum(workspace, terms);
    assert!(!want.is_empty() && got.keys().eq(want.keys()));
    for (module, want) in &want {
        assert_same(&got[module], want);
    }
}

/// The sum of the `count` largest squared singular values, by power iteration and deflation.
fn leading_squares(matrix: &Matrix, count: usize) -> f64 {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut rest = matrix.clone();
    for _ in 0..count {
        let mut right: Vec<f64> = (0..rest[0].len()).map(|at| (at as f64 + 1.0).sin()).collect();
        for _ in 0..200 {
            let left: Vec<f64> = rest.iter().map(|row| dot(row, &right)).collect();
            let column = |at: usize| rest.iter().zip(&left).map(|(row, factor)| row[at] * factor).sum();
            right = (0..right.len()).map(column).collect();
            let length = dot(&right, &right).sqrt();
            right.iter_mut().for_each(|value| *value /= length);
        }
        for row in &mut rest {
            let along = dot(row, &right);
            row.iter_mut().zip(&right).for_each(|(value, direction)| *value -= along * direction);
        }
    }
    squares(matrix) - squares(&rest)
}

#[test]
fn ranks_scales_targets_and_trainers_may_all_differ() {
    let workspace = Workspace::new();
    workspace.copy_fixture("variants/rslora", "rslora");
    workspace.train(r#"lora.target_modules=["embed_tokens","lm_head"] lora.r=2 train.output_dir=tables"#);
    workspace.train("lora.init_lora_weights=pissa model.quant=nf4 train.max_steps=2");
    let line = format!("combine --from rslora tables run --weights -0.5,2,0.7 --output sum {ON_LLAMA}");
    assert_eq!(workspace.run(&line), "wrote sum\nranks 2 to 13: the exact sum\n");
    assert_is_sum(&workspace, "sum", &[("rslora", -0.5), ("tables", 2.0), ("run", 0.7)]);
    assert_eq!(workspace.json("sum/base.json")["quant"], "none");

    // Our loader reads the patterns as the loops do.
    workspace.run("combine --from sum --weights 2 --output twice");
    assert_is_sum(&workspace, "twice", &[("sum", 2.0)]);
}

#[test]
fn each_expert_gets_its_own_sum() {
    let workspace = Workspace::new();
    workspace.copy_fixture("families/mixtral", "mixtral");
    workspace.copy_fixture("families/mixtral-start", "start");
    workspace.train("model.name_or_path=mixtral lora.r=3 train.max_steps=2");
    let line = "combine --from start run --weights 0.3,-4 model.name_or_path=mixtral";
    workspace.run(&format!("{line} --output sum"));
    assert_is_sum(&workspace, "sum", &[("start", 0.3), ("run", -4.0)]);

    // The sum has twice the rank that it needs, so a cut loses nothing.
    workspace.run("combine --from start start --rank 4 --output cut model.name_or_path=mixtral");
    assert_is_sum(&workspace, "cut", &[("start", 1.0)]);
}

#[test]
fn a_cut_is_the_best_of_its_rank_and_reports_its_true_error() {
    let workspace = Workspace::new();
    workspace.copy_fixture("variants/rslora", "rslora");
    workspace.copy_fixture("foreign/pattern", "pattern");
    let printed = workspace.run(&format!("combine --from rslora pattern --rank 2 --output cut {ON_LLAMA}"));
    let got = updates(&workspace, "cut");
    let mut all_lost = 0.0;
    let mut all_whole = 0.0;
    let mut worst = (0.0, String::new());
    for (module, want) in weighted_sum(&workspace, &[("rslora", 0.5), ("pattern", 0.5)]) {
        let mut error = got[&module].clone();
        add(&mut error, &want, -1.0);
        let lost = squares(&error);
        let whole = squares(&want);
        assert_close(lost, whole - leading_squares(&want, 2), 1e-5 * whole);
        all_lost += lost;
        all_whole += whole;
        if lost / whole > worst.0 {
            worst = (lost / whole, module.trim_end_matches(" 0").to_owned());
        }
    }
    let [overall, in_worst] = [all_lost / all_whole, worst.0].map(|share| 100.0 * share.sqrt());
    let error = format!("{overall:.2}% overall, and {in_worst:.2}% in the worst module, {}", worst.1);
    assert_eq!(printed, format!("wrote cut\nrank 2: relative error {error}\n"));

    let line = format!("combine --from rslora rslora --weights 1,-1 --rank 1 --output none {ON_LLAMA}");
    assert_eq!(workspace.run(&line), "wrote none\nrank 1: the exact sum\n");
    assert!(updates(&workspace, "none").values().all(|update| squares(update) == 0.0));
}

#[test]
fn a_table_that_is_trained_whole_moves_by_its_weighted_change() {
    let workspace = Workspace::new();
    workspace.copy_fixture("families/qwen3", "qwen3");
    workspace.copy_fixture("families/qwen3-start", "plain");
    workspace.copy_fixture("variants/saved", "saved");
    workspace.run("combine --from saved plain --weights -2,1 --output sum model.name_or_path=qwen3");
    assert!(workspace.text("sum/recipe.toml").contains("\nquant = \"none\""));
    let table = "model.embed_tokens.weight";
    let mut want = Matrix::new();
    add(&mut want, &tensors(&workspace, "qwen3/model.safetensors")[table], 3.0);
    add(&mut want, &tensors(&workspace, &format!("saved/{ADAPTER}"))[table], -2.0);
    assert_same(&tensors(&workspace, &format!("sum/{ADAPTER}"))[table], &want);
}

#[test]
fn heads_are_averaged_and_never_added() {
    let workspace = Workspace::new();
    workspace.copy_fixture("families/bert", "bert");
    fs::copy(fixture("classes.jsonl"), workspace.path("rows.jsonl")).unwrap();
    for seed in [1, 2] {
        workspace.train(&format!(
            "model.name_or_path=bert train.task=classify train.max_steps=1 train.seed={seed} train.output_dir={seed}"
        ));
    }
    workspace.run("combine --from 1 2 --weights 0.25,0.75 --output mean");
    for name in ["classifier.weight", "classifier.bias"] {
        let mut want = Matrix::new();
        add(&mut want, &tensors(&workspace, &format!("1/{ADAPTER}"))[name], 0.25);
        add(&mut want, &tensors(&workspace, &format!("2/{ADAPTER}"))[name], 0.75);
        assert_same(&tensors(&workspace, &format!("mean/{ADAPTER}"))[name], &want);
    }
    assert_eq!(workspace.json("mean/labels.json"), workspace.json("1/labels.json"));
    assert!(workspace.run("predict --from mean --input rows.jsonl").contains("\"label\""));

    assert!(workspace.refuses("combine --from 1 2 --weights 1,1 --output sum").contains("only be averaged"));
    let mut labels = workspace.json("2/labels.json");
    labels.as_array_mut().unwrap().reverse();
    workspace.write("2/labels.json", labels.to_string());
    assert!(workspace.refuses("combine --from 1 2 --output sum").contains("one has the labels"));
}

#[test]
fn a_sum_needs_no_base_weights_and_serves_wherever_an_adapter_does() {
    let workspace = Workspace::new();
    workspace.write("a.csv", "question,answer\nTea?,Yes.\n");
    let common = "data.train=a.csv model.quant=nf4 train.max_steps=2";
    workspace.train(&format!("{common} data.system=Brief"));
    workspace.train(&format!("{common} data.system=Long train.output_dir=other"));
    fs::rename(workspace.path("llama/model.safetensors"), workspace.path("weights")).unwrap();
    workspace.run("combine --from run run/checkpoint-2 --output same");
    let log = log_of(&mut workspace.command("combine --from run other --rank 4 --output sum"));
    fs::rename(workspace.path("weights"), workspace.path("llama/model.safetensors")).unwrap();

    assert_close(workspace.eval_loss("--from same"), workspace.eval_loss("--from run"), 1e-5);
    assert_eq!(workspace.json("same/prompting.json"), workspace.json("run/prompting.json"));
    assert_eq!(workspace.json("same/base.json"), workspace.json("run/base.json"));
    assert!(log.contains("the system message of other"), "{log}");
    assert_eq!(workspace.json("sum/prompting.json"), json!({ "chat": true, "system": null }));
    let here = workspace.path("").canonicalize().unwrap().display().to_string();
    for (name, contents) in workspace.tree("sum") {
        assert_eq!(String::from_utf8_lossy(&contents).contains(&here), name == "recipe.toml", "{name}");
    }

    workspace.run("generate --from sum --prompt Tea? --max-new-tokens 2");
    assert!(workspace.run("merge --from sum --output merged --dtype f32").contains("100.0%"));
    workspace.run("export --from sum --output sum.gguf --format gguf");
    workspace.run("report sum");
    assert!(workspace.text("sum/report.html").contains("<li>rank 4</li>"));
    workspace.train("lora.init_from=sum train.output_dir=further train.max_steps=1");
    assert_eq!(workspace.json("further/base.json")["quant"], "nf4");
}

#[test]
fn refusals() {
    let workspace = Workspace::new();
    workspace.train(r#"train.max_steps=1 lora.modules_to_save=["lm_head"]"#);
    // Another model takes the base's name and place.
    workspace.set_weight("llama", "model.norm.weight", 0x4000);
    workspace.train(r#"train.max_steps=1 lora.target_modules=["lm_head"] train.output_dir=later"#);
    workspace.copy_folder("llama", "twin");
    for name in ["variants/dora", "foreign/grown-saved", "foreign/pattern"] {
        workspace.copy_fixture(name, name.split_once('/').unwrap().1);
    }
    workspace.copy_fixture("foreign/pattern", "of-twin");
    workspace.edit_json("of-twin/adapter_config.json", "base_model_name_or_path", json!("twin"));
    let before = workspace.tree("run");
    let lines = [
        "run later --output sum",
        "pattern of-twin --output sum",
        "pattern of-twin --output sum model.name_or_path=llama",
        "pattern grown-saved --output sum",
        "grown-saved --weights 2 --output sum",
        "pattern dora --output sum model.name_or_path=llama",
        "run later --output sum model.allow_other_base=true",
        "pattern llama --output sum",
        "pattern pattern --weights 1 --output sum",
        "pattern pattern --weights 1,nan --output sum",
        "pattern pattern --weights 0,0 --output sum",
        "pattern --weights 1e300 --output sum",
        "run --output run",
        "run --output sum.safetensors",
    ];
    let refusal = |line| format!("$ {line}\n{}", workspace.refuses(&format!("combine --from {line}")));
    insta::assert_snapshot!(lines.map(refusal).join("\n"));
    assert!(!workspace.path("sum").exists() && workspace.tree("run") == before);
}
