//! Each variant of LoRA against PEFT; `scripts/fixtures/make_variant_fixtures.py` writes what it gives.

use std::path::Path;

use candle_core::DType;

use super::maps::{STEPS, TWO_CPUS, assert_same, outcome, random_map};
use super::optimizer::Optimizer;
use super::*;
use crate::data::Example;
use crate::export::{MergeBase, merge};
use crate::run::bundle::Bundle;
use crate::run::save;

const CASES: [(&str, &str); 6] = [
    ("rslora", "llama"),
    ("dora", "llama"),
    ("dora-gpt2", "families/gpt2"),
    ("tables", "families/gemma2"),
    ("saved", "families/qwen3"),
    ("bert", "families/bert"),
];
const ROWS: [usize; 9] = [0, 1, 2, 3, 4, 5, 6, 7, 8];
const DOWN: &str = "model.layers.1.mlp.down_proj";

fn variant((name, family): (&str, &str), more: &[&str]) -> Recipe {
    let quant = if name == "dora" { "model.quant=nf4" } else { "model.quant=none" };
    let mut recipe = recipe(family, &[&[quant, "model.dropout=0"], more].concat());
    recipe.lora.init_from = Some(fixture(&format!("variants/{name}")));
    if name == "bert" {
        recipe.train.task = Task::Classify;
        recipe.data.train = fixture("classes.jsonl").into();
    }
    recipe
}

fn fresh(family: &str, settings: &[&str]) -> Recipe {
    let mut recipe = recipe(family, &[&["lora.r=2 lora.lora_alpha=4 model.dropout=0"], settings].concat());
    recipe.lora.init_from = None;
    recipe
}

/// After the last token of `example`, or of its classes.
fn logits(model: &Model, adapter: Option<&Adapter>, example: &Example) -> Vec<f32> {
    if model.architecture.writes_text() {
        return Generation::new(model, adapter, &example.tokens).next_logits();
    }
    let batch = Batch::for_head(
        &model.architecture,
        &crate::data::Examples::of(std::slice::from_ref(example)).unwrap(),
        &[0],
        None,
    );
    Pass::new(model, adapter, &batch.input).unwrap().infer().unwrap().to_vec().unwrap()
}

fn first_logits(replica: &Replica) -> Vec<f32> {
    logits(replica.model, Some(replica.adapter), &replica.job.train.examples.get(0))
}

/// As `--from` opens it.
fn open(folder: &Path, settings: &[&str]) -> Bundle {
    let mut overrides = Layers::default();
    let all = ["model.compute_dtype=f32", "model.device_map=cpu"].iter().chain(settings);
    all.for_each(|setting| overrides.set(setting).unwrap());
    Bundle::open(folder, Layers::default(), overrides).unwrap()
}

fn logits_from(folder: &Path, settings: &[&str], example: &Example) -> Vec<f32> {
    let Bundle { recipe, base, adapter, .. } = open(folder, settings);
    let (model, adapter) = Model::for_inference(&recipe, &base, adapter.as_ref(), 64).unwrap();
    logits(&model, adapter.as_ref(), example)
}

/// Saves the replica's adapter, and merges it. Both must give its logits again.
fn assert_exports(replica: &Replica, example: &Example) -> [std::path::PathBuf; 2] {
    let run = &replica.job.recipe.train.output_dir;
    let (merged, want) = (run.join("merged"), logits(replica.model, Some(replica.adapter), example));
    save::write_bundle(replica.job.provenance(), replica.adapter, run).unwrap();
    merge(&open(run, &[]), &merged, Some(DType::F32), MergeBase::Dequantized).unwrap();
    assert_near(&logits_from(run, &[], example), &want, 1e-5);
    assert_near(&logits_from(&merged, &[], example), &want, 1e-5);
    [run.clone(), merged]
}

fn with_trained_replica(recipe: Recipe, check: impl FnOnce(&Replica)) {
    with_run(recipe, |run| {
        train_to_end(run);
        check(&run.replica(0));
        Ok(())
    })
    .unwrap();
}

#[test]
fn logits_and_every_gradient_match_peft() {
    let forms = [forms(), vec![(TWO_CPUS.to_owned(), 1.0)]].concat();
    for (case, (form, slack)) in CASES.into_iter().flat_map(|case| forms.iter().map(move |form| (case, form)))
    {
        eprintln!("{}, {form}", case.0);
        let expected = Expected::load(&format!("variant-{}", case.0));
        with_replica(variant(case, &[form, "train.per_device_train_batch_size=9"]), |replica| {
            assert_near(&first_logits(replica), &expected.floats("logits"), 1e-5 * slack);
            assert_near(&[accumulate(replica, &ROWS) as f32], &expected.floats("loss"), 2e-6 * slack);
            let found = gradients(replica);
            assert_eq!(found.len(), expected.names().filter(|name| name.starts_with("grad.")).count());
            for (name, got) in found {
                assert_near(&got, &expected.floats(&format!("grad.{name}")), 2e-5 * slack);
            }
        });
    }
}

#[test]
fn merged_weights_match_peft_and_load_as_the_same_model() {
    for case in CASES {
        eprintln!("{}", case.0);
        let expected = Expected::load(&format!("variant-{}", case.0));
        with_replica(variant(case, &[]), |replica| {
            let [_, merged] = assert_exports(replica, &replica.job.train.examples.get(0));
            let file = TensorFiles::open(&[merged.join(crate::model::WEIGHTS_FILE)]).unwrap();
            for key in expected.names() {
                let Some(name) = key.strip_prefix("merged.") else { continue };
                let got = file.read_floats(name, expected.tensor(key).dims()).unwrap();
                assert_near(&got, &expected.floats(key), 1e-6);
            }
            let config = open(&merged, &[]).base.config;
            if case.0 == "bert" {
                assert_eq!(config["architectures"], json!(["BertForSequenceClassification"]));
                assert_eq!(config["id2label"], json!({ "0": "0", "1": "1", "2": "2" }));
            } else {
                assert_eq!(config["tie_word_embeddings"], case.1 == "llama");
            }
        });
    }
}

#[test]
fn any_map_and_checkpointing_give_the_results_of_one_device_with_dropout() {
    for (index, case) in CASES.into_iter().enumerate() {
        let settings = [STEPS, "lora.lora_dropout=0.2 model.dropout=0.1 train.learning_rate=1e-3"].join(" ");
        let want = outcome(variant(case, &[&settings]));
        for map in [TWO_CPUS.to_owned(), random_map(Key::new(200 + index as u64))] {
            eprintln!("{}, {map}", case.0);
            assert_same(
                &outcome(variant(case, &[&settings, &map, "train.gradient_checkpointing=false"])),
                &want,
            );
        }
    }
}

#[test]
fn loraplus_steps_as_pefts_optimizer_does() {
    let settings = "lora.loraplus_lr_ratio=4 train.adam_epsilon=1e-3 train.max_grad_norm=0";
    with_replica(variant(CASES[1], &[settings]), |replica| {
        let (recipe, expected) = (&replica.job.recipe, Expected::load("variant-dora"));
        let mut optimizer = Optimizer::new(recipe, replica.adapter, &recipe.train.output_dir).unwrap();
        accumulate(replica, &ROWS);
        optimizer.update(1, 5e-3, 1.0, 1.0).unwrap();
        for (name, parameter) in replica.adapter.parameters() {
            assert_close(
                &parameter.value.to_vec().unwrap(),
                &expected.floats(&format!("loraplus.{name}")),
                1e-5,
            );
        }
    });
}

#[test]
fn doras_lengths_start_from_the_quantized_weights() {
    let settings = r#"lora.use_dora=true lora.target_modules=["k_proj","v_proj","down_proj"]"#;
    with_replica(fresh("llama", &[settings]), |replica| {
        let (mut lengths, expected) = (replica.adapter.parameters(), Expected::load("variant-dora"));
        lengths.retain(|(name, _)| name.ends_with("magnitude_vector"));
        assert_eq!(lengths.len(), 6);
        for (name, parameter) in lengths {
            assert_near(&parameter.value.to_vec().unwrap(), &expected.floats(&format!("new.{name}")), 1e-6);
        }
    });
}

#[test]
fn a_gaussian_start_has_the_spread_and_the_tails_of_a_normal_distribution() {
    with_replica(fresh("llama", &["lora.init_lora_weights=gaussian lora.r=32"]), |replica| {
        let sides = replica.adapter.parameters().into_iter().filter(|(name, _)| name.contains("lora_A"));
        let values: Vec<f32> = sides.flat_map(|(_, a)| a.value.to_vec().unwrap()).collect();
        let moment =
            |power| values.iter().map(|one| (one * 32.0).powi(power)).sum::<f32>() / values.len() as f32;
        assert_close(&[moment(1), moment(2), moment(4) / 3.0], &[0.0, 1.0, 1.0], 0.05);
    });
}

#[test]
fn pissa_and_loftq_start_from_the_largest_singular_vectors() {
    let expected = Expected::load("variant-starts");
    for init in ["pissa", "loftq"] {
        with_replica(fresh("llama", &[&format!("lora.init_lora_weights={init}")]), |replica| {
            let lora = replica.adapter.layer(DOWN).unwrap();
            let delta = lora.added_to(&expected.tensor(init).zeros_like().unwrap()).unwrap();
            assert_near(&delta.flatten_all().unwrap().to_vec1().unwrap(), &expected.floats(init), 1e-4);
            if init == "pissa" {
                let sizes: Vec<_> = lora.a.value.to_vec().unwrap().into_iter().map(f32::abs).collect();
                assert_near(&sizes, &expected.floats("pissa.a"), 1e-4);
            }
        });
    }
}

#[test]
fn a_new_adapter_leaves_the_model_as_it_is_and_says_whether_exactly() {
    for (family, settings, is_exact) in [
        ("llama", r#"lora.target_modules=["embed_tokens","lm_head","q_proj"] lora.use_rslora=true"#, true),
        ("llama", r#"lora.modules_to_save=["embed_tokens","lm_head"]"#, false),
        ("families/gpt2", "lora.use_dora=true", false),
        ("families/gpt2", "lora.init_lora_weights=pissa lora.use_dora=true", false),
    ] {
        let want = with_replica(fresh(family, &["model.quant=none"]), first_logits);
        with_replica(fresh(family, &["model.quant=none", settings]), |replica| {
            assert_eq!(replica.adapter.changes_nothing().unwrap(), is_exact);
            assert_near(&first_logits(replica), &want, if is_exact { 0.0 } else { 1e-5 });
        });
    }
}

#[test]
fn a_start_from_the_weights_is_exported_for_the_untouched_base() {
    let all =
        "lora.use_rslora=true lora.use_dora=true lora.rank_pattern={v_proj=3} lora.alpha_pattern={up_proj=7}";
    for (family, init, quant, more) in [
        ("llama", "pissa", "none", all),
        ("families/gpt2", "pissa", "nf4", ""),
        ("llama", "loftq", "nf4", r#"lora.target_modules=["embed_tokens","lm_head","up_proj"]"#),
    ] {
        let start = format!("lora.init_lora_weights={init} model.quant={quant}");
        with_trained_replica(fresh(family, &[STEPS, &start, more]), |replica| {
            let (example, unquantized) = (&replica.job.train.examples.get(0), ["model.quant=none"]);
            let [run, _] = assert_exports(replica, example);
            let want = logits_from(&run, &unquantized, example);
            merge(&open(&run, &[]), &run.join("original"), Some(DType::F32), MergeBase::Original).unwrap();
            assert_near(&logits_from(&run.join("original"), &[], example), &want, 1e-5);
            // Without this file, it is what PEFT sees: an ordinary adapter of twice the rank.
            std::fs::remove_file(run.join(adapter::INIT_FILE)).unwrap();
            assert_near(&logits_from(&run, &unquantized, example), &want, 1e-5);
        });
    }
}

const TOKENS: &str = r#"model.additional_tokens=["<x>","<y>"]"#;

#[test]
fn a_resumed_run_gives_the_bytes_of_an_unbroken_one() {
    for settings in [
        "lora.init_lora_weights=pissa lora.use_dora=true lora.use_rslora=true lora.loraplus_lr_ratio=2",
        "lora.init_lora_weights=loftq lora.rank_pattern={v_proj=3,k_proj=1}",
        &format!(r#"{TOKENS} lora.modules_to_save=["embed_tokens"] lora.target_modules=["lm_head"]"#),
    ] {
        let run = |steps: &[usize]| {
            let out = tempfile::tempdir().unwrap();
            for steps in steps {
                let train = format!(
                    "train.max_steps={steps} train.save_steps=2 train.lr_scheduler_type=constant \
                     train.optim=adamw_8bit lora.lora_dropout=0.1"
                );
                let mut recipe = fresh("llama", &[settings, &train]);
                recipe.train.output_dir = out.path().to_owned();
                let Claim::Ready(claimed) = prepare(recipe, Existing::Resume, None).unwrap() else {
                    panic!("a run with a checkpoint can go on")
                };
                assert_eq!(claimed.resumed.is_some(), out.path().join("checkpoint-2").exists());
                let models = claimed.load_models().unwrap();
                train_to_end(&RunningJob::new(*claimed, &models).unwrap());
            }
            std::fs::read(out.path().join(adapter::WEIGHTS_FILE)).unwrap()
        };
        assert!(run(&[2, 4]) == run(&[4]), "{settings}");
    }
}

#[test]
fn added_tokens_are_learned_and_travel_with_the_adapter_and_the_merged_model() {
    let folder = tempfile::tempdir().unwrap();
    let rows = folder.path().join("rows.jsonl");
    std::fs::write(&rows, "{\"text\": \"tea<x><y>\"}\n".repeat(6)).unwrap();
    for (family, tables) in
        [("llama", "modules_to_save"), ("llama", "target_modules"), ("mistral", "target_modules")]
    {
        let tables = format!(
            r#"lora.{tables}=["embed_tokens","lm_head"] train.learning_rate=5e-2 train.max_steps=20"#
        );
        let mut recipe = fresh(family, &[TOKENS, &tables, "train.weight_decay=0"]);
        recipe.data.train = rows.clone().into();
        with_trained_replica(recipe, |replica| {
            let mut prompt = replica.job.train.examples.get(0);
            assert!(prompt.tokens.ends_with(&[320, 321, 1]));
            prompt.tokens.truncate(prompt.tokens.len() - 2);
            assert_eq!(probabilities(&logits(replica.model, Some(replica.adapter), &prompt)).0, 321);
            for folder in assert_exports(replica, &prompt) {
                let tokenizer = tokenizers::Tokenizer::from_file(folder.join("tokenizer.json")).unwrap();
                assert_eq!(tokenizer.encode("<y><x>", false).unwrap().get_ids(), [321, 320]);
            }
        });
    }
}
