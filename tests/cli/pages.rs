//! LayoutLMv2, on pages that the tests draw.

use std::fs;
use std::path::Path;

use image::{GrayImage, Luma};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::parallel::MAP;
use crate::workspace::{Workspace, assert_close};

const WORDS: [&str; 6] = ["invoice", "total", "date", "dear", "memo", "note"];
const CLASSES: [&str; 2] = ["first", "second"];
const RECIPE: &str = r#"[model]
name_or_path = "model"
dropout = 0.0

[lora]
r = 4
lora_alpha = 8

[data]
train = "train.jsonl"
eval = "eval.jsonl"
box_units = "normalized"

[train]
task = "classify"
output_dir = "run"
per_device_train_batch_size = 8
max_steps = 60
shuffle = false
learning_rate = 1e-2
"#;

/// The only thing in a page that depends on its class.
#[derive(Clone, Copy, PartialEq)]
enum Clue {
    /// The words stand in the left column or in the right one. The image is blank.
    Layout,
    /// The image has a thin band across its top, or a thick one.
    Image,
    Nothing,
}

/// Pages come in pairs, one of each class, that differ in the clue alone.
fn draw(workspace: &Workspace, index: u64, clue: Clue) -> Value {
    let (class, mut draws) = (index % 2, 0u64..);
    let mut below = |limit: u64| xxh3_64_with_seed(&draws.next().unwrap().to_le_bytes(), index / 2) % limit;
    let column = if clue == Clue::Layout { class } else { below(2) };
    let word = |_| {
        let (left, top) = (100 + 500 * column, 100 * below(9));
        (WORDS[below(6) as usize], [left, top, left + 100 + 50 * below(3), top + 30])
    };
    let (words, boxes): (Vec<_>, Vec<_>) = (0..24).map(word).unzip();
    let (size, top, ink) = (20 + below(15) as u32, below(10) as u32, below(80) as u8);
    let band = top..top + [size / 5, size + 20][class as usize];
    let is_inked = |y| clue == Clue::Image && band.contains(&y);
    let image = GrayImage::from_fn(90, 90, |_, y| Luma([if is_inked(y) { ink } else { 255 }]));
    let name = match clue {
        Clue::Image => format!("{index}.{}", ["png", "jpg"][below(2) as usize]),
        _ => "blank.png".to_owned(),
    };
    image.save(workspace.path(&name)).unwrap();
    json!({ "image": name, "words": words, "boxes": boxes, "label": CLASSES[class as usize] })
}

fn workspace(clue: Clue) -> Workspace {
    let workspace = Workspace::new();
    workspace.copy_fixture("layoutlmv2", "model");
    workspace.write("lora.toml", RECIPE);
    for (name, pages) in [("train.jsonl", 0..48), ("eval.jsonl", 48..68)] {
        let rows = pages.map(|index| format!("{}\n", draw(&workspace, index, clue)));
        workspace.write(name, rows.collect::<String>());
    }
    workspace
}

/// Of the held-out pages, as a new process predicts them.
fn accuracy(workspace: &Workspace) -> f64 {
    let printed = workspace.run("predict --from run --input eval.jsonl");
    let lines = printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let right = lines.zip(CLASSES.iter().cycle()).filter(|(line, class)| line["label"] == **class).count();
    assert_eq!(printed.lines().count(), 20);
    let accuracy = right as f64 / 20.0;
    assert_close(workspace.json("run/summary.json")["eval_accuracy"].as_f64().unwrap(), accuracy, 1e-9);
    accuracy
}

fn accuracy_after_training(clue: Clue) -> f64 {
    let workspace = workspace(clue);
    workspace.train("model.quant=nf4");
    accuracy(&workspace)
}

#[test]
fn a_class_that_shows_only_in_the_layout_is_learned() {
    assert_close(accuracy_after_training(Clue::Layout), 1.0, 0.051);
}

#[test]
fn a_class_that_shows_only_in_the_image_is_learned() {
    assert_close(accuracy_after_training(Clue::Image), 1.0, 0.051);
}

#[test]
fn the_pages_hold_no_other_clue() {
    assert_eq!(accuracy_after_training(Clue::Nothing), 0.5);
}

#[test]
fn maps_and_replicas_give_the_same_run_with_dropout() {
    let workspace = workspace(Clue::Image);
    let exact = "model.compute_dtype=f32 train.optim=adamw_torch train.adam_epsilon=1e-4 train.max_steps=3 \
                 model.dropout=0.1 data.eval=[]";
    workspace.train(&format!("{exact} train.output_dir=plain train.gradient_checkpointing=false"));
    workspace.train(&format!("{exact} {MAP} train.data_parallel=2 train.per_device_train_batch_size=4"));
    workspace.assert_same_run("run", "plain");
}

#[test]
fn a_merged_model_keeps_the_pooler_that_transformers_expects() {
    let workspace = workspace(Clue::Layout);
    workspace.train("train.max_steps=1 data.eval=[]");
    workspace.run("merge --from run --output merged --no-verify");
    let [base, merged] = ["model", "merged"].map(|name| workspace.read(&format!("{name}/model.safetensors")));
    let [base, merged] = [&base, &merged].map(|bytes| safetensors::SafeTensors::deserialize(bytes).unwrap());
    for name in ["layoutlmv2.pooler.dense.weight", "layoutlmv2.pooler.dense.bias"] {
        assert_eq!(merged.tensor(name).unwrap(), base.tensor(name).unwrap());
    }
}

#[test]
fn a_damaged_image_is_named() {
    let workspace = workspace(Clue::Layout);
    let image = workspace.read("blank.png");
    workspace.write("blank.png", &image[..image.len() - 30]);
    let message = workspace.refuses("train --adapter lora.toml");
    assert!(message.contains("blank.png"), "{message}");
}

#[test]
fn the_recipe_runs_on_the_sample_pages_with_only_the_model_swapped() {
    let (workspace, root) = (Workspace::new(), Path::new(env!("CARGO_MANIFEST_DIR")));
    workspace.copy_fixture("layoutlmv2", "model");
    for entry in fs::read_dir(root.join("data/pages")).unwrap().map(Result::unwrap) {
        workspace
            .write(&format!("data/pages/{}", entry.file_name().display()), fs::read(entry.path()).unwrap());
    }
    workspace.write("pages.toml", fs::read(root.join("adapters/layoutlmv2-classify.toml")).unwrap());
    workspace.run("train --adapter pages.toml model.name_or_path=model");
    let metrics = workspace.metrics("runs/layoutlmv2-classify");
    let losses: Vec<f64> = metrics.iter().filter_map(|line| line["eval_loss"].as_f64()).collect();
    assert!(losses.len() == 5 && losses.iter().all(|loss| loss.is_finite()), "{losses:?}");
    let printed = workspace.run("predict --from runs/layoutlmv2-classify --input data/pages/eval.jsonl");
    assert_eq!(printed.lines().filter(|line| line.contains("invoice")).count(), 9);
}
