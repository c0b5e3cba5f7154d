//! Each family and task against transformers and TRL; `scripts/fixtures/make_family_fixtures.py` writes what they give.

use super::maps::{STEPS, assert_same, outcome, random_map};
use super::*;

const DECODERS: [&str; 6] = ["phi3", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt2"];
const CLASSIFIERS: [&str; 6] = ["bert", "roberta", "xlm-roberta", "distilbert", "llama", "modernbert"];
pub const ROWS: [usize; 6] = [0, 1, 2, 3, 4, 5];

fn decoder(family: &str, more: &[&str]) -> Recipe {
    let quant = if family == "gpt2" { "model.quant=nf4" } else { "model.quant=none" };
    recipe(&format!("families/{family}"), &[&[quant, "model.dropout=0"], more].concat())
}

fn classifier(family: &str, more: &[&str]) -> Recipe {
    let task = "train.task=classify model.quant=none model.dropout=0 train.class_weights=[0.5,2,1] train.l1_coef=1e-3";
    let mut recipe = recipe(
        &if family == "llama" { family.to_owned() } else { format!("families/{family}") },
        &[&[task], more].concat(),
    );
    recipe.lora.init_from = Some(fixture(&format!("families/{family}-classify-start")));
    recipe.data.train = fixture("classes.jsonl").into();
    recipe
}

fn preference(task: Task, more: &[&str]) -> Recipe {
    let train = "model.quant=none train.gradient_accumulation_steps=1 train.max_steps=5 train.learning_rate=2e-3 \
                 train.lr_scheduler_type=linear train.warmup_steps=0 train.weight_decay=0 train.max_grad_norm=1 train.beta=0.3";
    let mut recipe = recipe("llama", &[&[train], more].concat());
    (recipe.train.task, recipe.data.train) = (task, fixture("pairs.jsonl").into());
    recipe
}

/// In f32, each tensor is held to its own size. Rounded activations leave an error that follows the size of
/// the terms, which cancel in some tensors, so there all are held to the largest gradient.
pub fn assert_gradients(replica: &Replica, expected: &Expected, slack: f32) {
    let pair = |(name, got)| (got, expected.floats(&format!("grad.{name}")));
    let (got, want): (Vec<_>, Vec<_>) = gradients(replica).into_iter().map(pair).unzip();
    assert_eq!(got.len(), expected.names().filter(|name| name.starts_with("grad.")).count());
    assert_near(&got.concat(), &want.concat(), 2e-5 * slack);
    if slack == 1.0 {
        got.iter().zip(&want).for_each(|(got, want)| assert_near(got, want, 2e-5));
    }
}

#[test]
fn decoders_match_transformers_in_loss_gradients_and_generation() {
    for (family, (form, slack)) in
        DECODERS.into_iter().flat_map(|family| forms().into_iter().map(move |form| (family, form)))
    {
        eprintln!("{family}, {form}");
        let expected = Expected::load(family);
        with_replica(decoder(family, &[&form]), |replica| {
            assert_near(&[accumulate(replica, &ROWS) as f32], &expected.floats("loss"), 2e-6 * slack);
            assert_gradients(replica, &expected, slack);
            let prompt = &replica.job.train.examples.get(0).tokens;
            let mut generation = Generation::new(replica.model, Some(replica.adapter), prompt);
            for want in expected.floats("next_logits").chunks(replica.model.architecture.vocabulary) {
                assert_near(&generation.next_logits(), want, 1e-5 * slack);
                generation.push(probabilities(want).0 as u32);
            }
        });
    }
}

#[test]
fn classifiers_match_transformers_in_logits_loss_and_gradients() {
    for (family, (form, slack)) in
        CLASSIFIERS.into_iter().flat_map(|family| forms().into_iter().map(move |form| (family, form)))
    {
        eprintln!("{family}, {form}");
        let expected = Expected::load(&format!("{family}-classify"));
        with_replica(classifier(family, &[&form]), |replica| {
            let Replica { job, model, adapter, .. } = replica;
            let batch = Batch::for_head(&model.architecture, &job.train.examples, &ROWS, None);
            let logits = Pass::new(model, Some(adapter), &batch.input).unwrap().infer().unwrap();
            assert_near(&logits.to_vec().unwrap(), &expected.floats("logits"), 1e-5 * slack);
            let loss = accumulate(replica, &ROWS) + replica.penalize(1.0).unwrap();
            assert_near(&[loss as f32], &expected.floats("loss"), 2e-6 * slack);
            assert_gradients(replica, &expected, slack);
        });
    }
}

#[test]
fn running_an_encoders_block_again_skips_its_last_matmul_and_changes_no_bit() {
    for dropout in ["model.dropout=0", "model.dropout=0.1"] {
        let [recomputed, kept] = [true, false].map(|checkpointing| {
            let setting = format!("train.gradient_checkpointing={checkpointing}");
            let mut recipe = classifier("roberta", &[dropout, &setting, "lora.target_modules=['query']"]);
            recipe.lora.init_from = None;
            with_replica(recipe, |replica| {
                let device = replica.model.placement.head();
                device.take_profile();
                accumulate(replica, &ROWS);
                let operations = device.take_profile().of(ops::Work::Frozen).operations as usize;

                // The first of the two blocks runs its four layers of attention again, and one of the MLP.
                let shape = &replica.model.architecture;
                let widths = 4 * shape.hidden
                    + shape.layers[0].mlp().unwrap().width
                    + replica.adapter.settings.sizes.r;
                let again = 2 * replica.job.train.examples.token_count(&ROWS) * shape.hidden * widths;
                (operations - if checkpointing { again } else { 0 }, gradients(replica))
            })
        });
        assert_eq!(recomputed, kept, "{dropout}");
    }
}

#[test]
fn orpo_and_dpo_log_what_trl_logs() {
    for (task, name, metrics) in [(Task::Orpo, "orpo", 9), (Task::Dpo, "dpo", 6)] {
        let reports = with_run(preference(task, &[]), |run| Ok(train_to_end(run))).unwrap();
        let (got, want) = (json!(reports), Expected::json(name));
        assert_eq!(reports[0].metrics.len(), metrics);
        for key in reports[0].metrics.keys().map(String::as_str).chain(["loss", "grad_norm"]) {
            eprintln!("{name}: {key}");
            let column = |lines: &serde_json::Value| -> Vec<f32> {
                lines.as_array().unwrap().iter().map(|line| line[key].as_f64().unwrap() as f32).collect()
            };
            assert_near(&column(&got), &column(&want), 1e-4);
        }
        if task == Task::Dpo {
            assert_close(&[reports[0].loss as f32], &[2f32.ln()], 1e-7);
        }
    }
}

#[test]
fn a_pairs_common_prefix_is_computed_once() {
    with_replica(preference(Task::Dpo, &[]), |replica| {
        let examples = &replica.job.train.examples;
        let prompt =
            examples.get(3).labels.iter().filter(|label| **label == crate::data::Example::UNTRAINED).count();
        // Its answers start with five equal tokens, and no side's last token is needed.
        assert_eq!(
            Batch::of_pairs(examples, &[3], false).input.tokens.len(),
            examples.tokens(3) - prompt - 5 - 2
        );
    });
}

#[test]
fn every_family_and_task_gives_its_results_under_any_map_and_with_replicas() {
    type Case<'a> = Box<dyn Fn(&[&str]) -> Recipe + 'a>;
    let mut cases: Vec<Case> = Vec::new();
    cases.extend(DECODERS.map(|family| -> Case { Box::new(move |more| decoder(family, more)) }));
    cases.extend(CLASSIFIERS.map(|family| -> Case { Box::new(move |more| classifier(family, more)) }));
    cases
        .extend([Task::Orpo, Task::Dpo].map(|task| -> Case { Box::new(move |more| preference(task, more)) }));
    for (index, case) in cases.iter().enumerate() {
        let settings = [STEPS, "model.quant=nf4 model.dropout=0.1 train.learning_rate=1e-3"].join(" ");
        let want = outcome(case(&[&settings]));
        let map = random_map(Key::new(100 + index as u64));
        eprintln!("case {index}, {map}");
        assert_same(&outcome(case(&[&settings, &map, "train.gradient_checkpointing=false"])), &want);
        assert_same(
            &outcome(case(&[&settings, "train.data_parallel=2 train.gradient_accumulation_steps=2"])),
            &want,
        );
    }
}
