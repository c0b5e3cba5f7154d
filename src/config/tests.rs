//! Recipes as people save them, and as a fuzzer does.

use serde_json::json;

use super::{Layers, Recipe};
use crate::error::Result;
use crate::fuzz::fuzz;

const CLEAN: &str = r#"[model]
name_or_path = "models/llama"
quant = "nf4"
device_map = { embed = "cpu", "layers.0-1" = 0, head = "cpu:1" }
max_memory = { cpu = "1.5GiB", 0 = 4096 }

[lora]
r = 16
rank_pattern = { q_proj = 4 }

[data]
train = ["new/train.jsonl", { path = "owner/set", name = "en", split = "train" }]
eval = { path = "owner/set", revision = "v1" }
system = """Café
orders"""

[train]
learning_rate = 2e-4
warmup_steps = 0.5
max_steps = 1000
shuffle = false
eval_strategy = "epoch"
"#;

fn read(saved: impl AsRef<[u8]>) -> Result<Recipe> {
    let (file, mut layers) = (tempfile::NamedTempFile::new().unwrap(), Layers::default());
    std::fs::write(&file, saved).unwrap();
    layers.file(file.path(), "")?;
    let recipe = layers.resolve()?;
    recipe.check().map(|()| recipe)
}

fn edited(from: &str, to: &str) -> String {
    assert!(CLEAN.contains(from), "{from}");
    CLEAN.replace(from, to)
}

#[track_caller]
fn assert_is_clean(saved: &[u8]) {
    let want: Recipe = toml::from_str(CLEAN).unwrap();
    assert_eq!(read(saved).unwrap().entries(), want.entries(), "{}", saved.escape_ascii());
}

#[test]
fn encodings_and_line_ends_give_the_clean_recipe() {
    let marked = format!("\u{feff}{}", edited("\n", "\r\n"));
    assert_is_clean(marked.as_bytes());
    assert_is_clean(edited("\n", "\r").as_bytes());
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_is_clean(&marked.encode_utf16().flat_map(order).collect::<Vec<_>>());
    }
}

#[test]
fn other_spellings_give_the_clean_recipe() {
    for (from, to) in [
        ("2e-4", "\"2e-4\""),
        ("2e-4", "' 2E-4 '"),
        ("0.5", "\".5\""),
        ("1000", "1e3"),
        ("1000", "\"1e3\""),
        ("r = 16", "R = 16.0"),
        ("false", "\"False\""),
        ("nf4", "NF4"),
        ("[train]", "[Train]"),
        ("learning_rate", "Learning-Rate"),
        ("eval_strategy = \"epoch\"", "Evaluation_Strategy = \"Epoch\""),
        ("warmup_steps", "warmup_ratio"),
        ("name_or_path", "model_name_or_path"),
        ("train = [", "train_file = ["),
        ("\"new/train.jsonl\"", r"'new\train.jsonl'"),
        ("models/llama", r"models\\llama"),
    ] {
        assert_is_clean(edited(from, to).as_bytes());
    }
}

#[test]
fn what_could_be_misread_is_refused_by_its_cause() {
    for (from, to, line, cause) in [
        ("new/train.jsonl", r"C:\new\train.jsonl", 12, r"`\n` is a line break"),
        ("new/train.jsonl", r"data\train.jsonl", 12, r"`\t` a tab"),
        ("new/train.jsonl", r"data\sample.jsonl", 12, "a backslash starts an escape"),
        ("models/llama", r"C:\Users\me", 2, "a backslash starts an escape"),
        ("shuffle = false", r"output_dir = 'C:\runs'", 21, "no Windows drives"),
        ("\"nf4\"", "“nf4”", 3, "curly quote “"),
        ("\"nf4\"", "\"nf4”", 3, "curly quote ”"),
        ("r = 16", "r\u{a0}= 16", 8, "U+00A0"),
        ("[model]", "```toml\n[model]", 1, "Markdown"),
        ("r = 16", "r: 16", 8, "YAML"),
        ("r = 16", "r = 16\nR = 8", 9, "`lora.r` is 8 here, and 16"),
        ("\"nf4\"", "1", 3, "or one of `nf4`"),
        ("\"nf4\"", "true", 3, "or one of `nf4`"),
        ("r = 16", "r = 16\nr = 8 # it’s small", 9, "a key stands once"),
        ("r = 16", "r = 16.5", 8, "a whole number"),
        ("false", "False", 21, "write `true` or `false`"),
        ("1000", "None", 20, "delete the line"),
        ("2e-4", "\"0,0002\"", 18, "give a number"),
        ("revision", "config", 13, "`name` in place of `config`"),
    ] {
        let message = read(edited(from, to)).unwrap_err().to_string();
        assert!(message.contains(&format!(":{line}: ")) && message.contains(cause), "{to}: {message}");
    }
}

#[test]
fn a_later_table_replaces_an_earlier_one_and_keeps_its_order() {
    let mut layers = Layers::default();
    for assignment in [
        "lora.rank_pattern={k_proj=1}",
        "lora.rank_pattern={v_proj=2,'layers.0.*'=4,'.*'=8}",
        "lora.alpha_pattern={v_proj=2,'.*'=8}",
        "lora.r=many",
    ] {
        layers.set(assignment).unwrap();
    }
    layers.push_text("lora.r".to_owned(), "later".to_owned(), "3");
    let recipe = layers.resolve().unwrap();
    assert_eq!(json!(recipe.lora.rank_pattern).to_string(), r#"{"v_proj":2,"layers.0.*":4,".*":8}"#);
    assert_eq!(json!(recipe.lora.alpha_pattern).to_string(), r#"{"v_proj":2.0,".*":8.0}"#);
    assert_eq!(recipe.lora.r, 3);
    assert_eq!(recipe.place_of("lora.r"), "later: `lora.r`");
    assert_eq!(recipe.place_of("lora.rank_pattern"), "--set: `lora.rank_pattern`");
}

#[test]
fn a_date_needs_no_quotes() {
    let recipe = read(edited("[data]", "[data]\ntemplate_date = 2026-07-26")).unwrap();
    assert_eq!(recipe.data.template_date.as_deref(), Some("2026-07-26"));
}

#[test]
fn a_fuzzed_recipe_is_refused_or_reads_back_as_it_is_written() {
    let printed_map = edited("{ embed = \"cpu\", \"layers.0-1\" = 0, head = \"cpu:1\" }", "\"{'model': 0}\"");
    let resolved = read(CLEAN).unwrap().to_toml().unwrap();
    fuzz(&[CLEAN, &printed_map, &resolved].map(str::as_bytes), |saved| match read(saved) {
        Ok(recipe) => assert_eq!(read(recipe.to_toml().unwrap()).unwrap().entries(), recipe.entries()),
        Err(error) => assert!(error.is_bad_input(), "{error}"),
    });
}

#[test]
fn trackers_are_named_as_people_paste_them() {
    let report_to = |value: &str| read(format!("{CLEAN}report_to = {value}"));
    for (spellings, want) in [
        (&["'none'", "'None'", "[]", "['none']", "''", "'[]'"][..], json!([])),
        (&["'all'", "['all']"], json!("all")),
        (&["'wandb'", "['WandB']", "['wandb', 'wandb']"], json!(["wandb"])),
        (
            &[
                "['wandb', 'tensorboard']",
                "'tensorboard, wandb'",
                "'[tensorboard,wandb]'",
                "\"['wandb', 'tensorboard']\"",
            ],
            json!(["tensorboard", "wandb"]),
        ),
    ] {
        for spelling in spellings {
            let written = report_to(spelling).unwrap().to_toml().unwrap();
            assert_eq!(read(written).unwrap().entries()["train.report_to"], want, "{spelling}");
        }
    }
    for wrong in ["'comet_ml'", "['none', 'wandb']", "['all', 'mlflow']", "true", "[1]"] {
        let message = report_to(wrong).unwrap_err().to_string();
        assert!(message.contains(":23: `train.report_to` cannot be"), "{message}");
    }
}

#[test]
fn template_arguments_keep_their_case_and_order_from_any_source() {
    let table = "[data.chat_template_kwargs]\nTone = 'dry'\nlimits = { z = 1, a = [0.5] }\n";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{CLEAN}{table}")).unwrap();
    let with = |settings: &[&str]| {
        let mut layers = Layers::default();
        layers.file(file.path(), "")?;
        settings.iter().try_for_each(|setting| layers.set(setting))?;
        let recipe = layers.resolve()?;
        recipe.check().map(|()| recipe)
    };
    let arguments = |recipe: &Recipe| json!(recipe.data.chat_template_kwargs).to_string();
    for (settings, want) in [
        (&[][..], r#"{"Tone":"dry","limits":{"z":1,"a":[0.5]}}"#),
        (
            &["data.chat_template_kwargs.Tone=warm", "data.chat_template_kwargs.enableThinking=False"],
            r#"{"Tone":"warm","limits":{"z":1,"a":[0.5]},"enableThinking":false}"#,
        ),
        (&["data.chat_template_kwargs={ enable_thinking = false }"], r#"{"enable_thinking":false}"#),
        (&[r#"data.chat_template_kwargs={"enable_thinking": false}"#], r#"{"enable_thinking":false}"#),
        (&["data.chat_template_kwargs={}"], "{}"),
    ] {
        let recipe = with(settings).unwrap();
        assert_eq!(arguments(&recipe), want);
        let stored = read(recipe.to_toml().unwrap()).unwrap();
        assert_eq!(stored.data.chat_template_kwargs, recipe.data.chat_template_kwargs);
        assert!(stored.is_set("data.chat_template_kwargs"));
    }
    for (settings, cause) in [
        (&["data.chat_template_kwargs.messages=[]"][..], "is given to the chat template already"),
        (
            &["data.chat_template_kwargs={ add_generation_prompt = true }"],
            "is given to the chat template already",
        ),
        (&["data.chat_template_kwargs=false"], "cannot be false"),
        (&["data.chat_template_kwargs.x=nan"], "cannot be nan"),
    ] {
        let error = with(settings).unwrap_err();
        assert!(error.is_bad_input() && error.cause().contains(cause), "{error}");
    }
    let no_system = edited("system = \"\"\"Café\norders\"\"\"", "");
    let classifier = format!("{no_system}task = 'classify'\n{table}");
    assert!(read(classifier).unwrap_err().cause().contains("`data.chat_template_kwargs` has no meaning"));
}
