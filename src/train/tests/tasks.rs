//! Ten steps of each task against TRL, transformers and sentence-transformers.
//! `scripts/fixtures/make_task_fixtures.py` writes what they give.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::*;
use crate::run::metrics::Evaluation;
use crate::run::rollout::{Reward, Rollout, SampledAnswer};
use crate::train::distributed::Rendezvous;
use crate::train::sampler::Sampler;
use crate::train::trainer::LoopEnd;

const TOLERANCE: f32 = 1e-4;

#[derive(Deserialize)]
struct Case {
    name: String,
    /// The recipe's keys whose values are paths among the fixtures.
    paths: BTreeMap<String, String>,
    settings: BTreeMap<String, Value>,
    /// Each metric's value at each step, where the peer logged one.
    logs: BTreeMap<String, Vec<Option<f64>>>,
    /// The metrics of the held-out rows after the last step.
    #[serde(default)]
    evaluation: BTreeMap<String, f64>,
    /// The file of the answers and rewards that the peer was given in place of sampling.
    rollouts: Option<String>,
    /// The peer's tokens of each row's prompt, in a case that has rollouts.
    #[serde(default)]
    prompt_ids: Vec<Vec<u32>>,
}

#[derive(Deserialize)]
struct StoredRollout {
    rows: Vec<usize>,
    answers: Vec<StoredAnswer>,
    rewards: Vec<StoredReward>,
}

#[derive(Deserialize)]
struct StoredAnswer {
    tokens: Vec<u32>,
    is_cut: bool,
}

#[derive(Deserialize)]
struct StoredReward {
    name: String,
    weight: f64,
    values: Vec<f64>,
}

/// Gives the answers and rewards that the peer had.
struct Replay(Vec<StoredRollout>);

impl Sampler for Replay {
    fn rollout(&mut self, round: usize, rows: &[usize], _stop: &AtomicBool) -> Result<Option<Rollout>> {
        let stored = &self.0[round];
        assert_eq!(rows, stored.rows, "round {round} has other prompts than the peer's");
        let answers = stored.answers.iter().map(|answer| SampledAnswer {
            tokens: answer.tokens.clone(),
            is_cut: answer.is_cut,
            text: String::new(),
        });
        let rewards = stored.rewards.iter().map(|reward| Reward {
            name: reward.name.clone(),
            weight: reward.weight,
            values: reward.values.clone(),
        });
        Ok(Some(Rollout {
            rows: rows.to_vec(),
            answers: answers.collect(),
            rewards: rewards.collect(),
            ..Rollout::default()
        }))
    }
}

fn read_json<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap()
}

type Weights = BTreeMap<String, Vec<f32>>;

fn named_weights(replica: &Replica) -> Weights {
    replica.adapter.parameters().into_iter().map(|(name, one)| (name, one.value.to_vec().unwrap())).collect()
}

struct Trained {
    start: Weights,
    end: Weights,
    reports: Vec<StepReport>,
    evaluation: Option<Evaluation>,
}

impl Case {
    fn recipe(&self, device: &str) -> Recipe {
        let mut layers = Layers::default();
        for (key, name) in &self.paths {
            let path = fixture(name);
            layers.imply(key, &path, path.to_str().unwrap());
        }
        let fixed = "model.quant=none model.compute_dtype=f32 model.dropout=0 train.shuffle=false train.save_strategy=no";
        for setting in fixed.split_whitespace().chain([device]) {
            layers.set(setting).unwrap();
        }
        for (key, value) in &self.settings {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            layers.set(&format!("{key}={text}")).unwrap();
        }
        layers.resolve().unwrap()
    }

    fn train(&self, recipe: Recipe) -> Trained {
        with_run(recipe, |run| {
            let replica = run.replica(0);
            for (row, want) in self.prompt_ids.iter().enumerate() {
                let got = replica.job.train.examples.get(row).tokens;
                assert!(got.starts_with(want), "row {row}: got the prompt {got:?}, want {want:?}");
            }
            let start = named_weights(&replica);
            let mut reports = Reports::default();
            let rendezvous = Rendezvous::new(1);
            let group = rendezvous.member(0);
            let mut trainer = run.trainer(replica, &group, Some(&mut reports))?;
            if let Some(name) = &self.rollouts {
                trainer.feed.sampler = Box::new(Replay(read_json(name)));
            }
            assert_eq!(trainer.run(&AtomicBool::new(false), &Instant::now)?, LoopEnd::Finished);
            let evaluation = trainer.progress.evaluation.take();
            drop(trainer);
            Ok(Trained { start, end: named_weights(&replica), reports: reports.0, evaluation })
        })
        .unwrap()
    }

    /// The gradients of the loop's own first step, which the update clears. Where epsilon dwarfs a gradient,
    /// Adam moves its weight by the gradient times the learning rate over epsilon, so they are read from there.
    fn first_gradients(&self, device: &str) -> Weights {
        // The smallest gradients would otherwise be lost in the last bits of their weights.
        const GAIN: f32 = 64.0;
        let mut recipe = self.recipe(device);
        recipe.data.eval.0.clear();
        recipe.train.max_steps = 1;
        recipe.train.max_grad_norm = 1e9;
        recipe.train.adam_epsilon = 1e9;
        recipe.train.learning_rate = 1e9 * f64::from(GAIN);
        let Trained { mut start, end, .. } = self.train(recipe);
        for (name, values) in &mut start {
            values.iter_mut().zip(&end[name]).for_each(|(value, after)| *value = (*value - after) / GAIN);
        }
        start
    }

    /// The peer's tensors of one kind, `grad.` or `trained.`, by their names in the adapter.
    fn tensors(&self, prefix: &str) -> Weights {
        let file = TensorFiles::open(&[fixture(&format!("tasks/{}.safetensors", self.name))]).unwrap();
        let read = |name: &str| {
            let parameter = name.strip_prefix(prefix)?.to_owned();
            Some((parameter, file.read_floats(name, file.shape(name).unwrap()).unwrap()))
        };
        file.names().filter_map(read).collect()
    }

    fn check(&self, device: &str) {
        eprintln!("{}, {device}", self.name);
        let got = self.first_gradients(device);
        let want = self.tensors("grad.");
        assert_eq!(Vec::from_iter(got.keys()), Vec::from_iter(want.keys()));
        for (name, got) in &got {
            eprintln!("  the gradient of {name}");
            assert_near(got, &want[name], TOLERANCE);
        }

        // The emulator is slow, and the later steps use no other kernels than the first.
        if is_emulated() {
            return;
        }
        let trained = self.train(self.recipe(device));
        let lines = json!(trained.reports);
        for (key, column) in &self.logs {
            assert_eq!(trained.reports.len(), column.len());
            for (index, want) in column.iter().enumerate() {
                if let Some(want) = want {
                    assert_metric(&format!("{key} at step {}", index + 1), lines[index][key].as_f64(), *want);
                }
            }
        }
        for (key, want) in &self.evaluation {
            assert_metric(key, trained.evaluation.as_ref().unwrap().get(key), *want);
        }
        for (name, want) in self.tensors("trained.") {
            eprintln!("  the trained {name}");
            assert_close(&trained.end[&name], &want, TOLERANCE);
        }
    }
}

/// The tolerance is relative above 1. A metric that is missing or NaN fails.
#[track_caller]
fn assert_metric(what: &str, got: Option<f64>, want: f64) {
    let tolerance = f64::from(TOLERANCE) * want.abs().max(1.0);
    assert!(got.is_some_and(|got| (got - want).abs() <= tolerance), "{what}: got {got:?}, want {want}");
}

fn check_task(task: &str) {
    let mut cases: Vec<Case> = read_json("tasks/cases.json");
    cases.retain(|case| case.settings["train.task"] == task);
    assert!(!cases.is_empty(), "no case has the task {task}");
    let mut devices: Vec<String> = gpus().take(1).map(on_gpu).collect();
    if is_emulated() {
        // The emulator is slow, and the other tasks have no kernels of their own.
        cases.truncate(usize::from(["grpo", "distill", "embed"].contains(&task)));
    } else {
        devices.push("model.device_map=cpu".to_owned());
    }
    for case in &cases {
        devices.iter().for_each(|device| case.check(device));
    }
}

#[test]
fn grpo_matches_trl_on_the_same_answers_and_rewards() {
    check_task("grpo");
}

#[test]
fn distillation_matches_trl_on_given_answers_and_its_own() {
    check_task("distill");
}

#[test]
fn kto_matches_trl() {
    check_task("kto");
}

#[test]
fn a_reward_model_matches_trl() {
    check_task("reward");
}

#[test]
fn token_classification_matches_transformers() {
    check_task("token_classify");
}

#[test]
fn regression_matches_transformers_and_scipy() {
    check_task("regress");
}

#[test]
fn multi_label_classification_matches_transformers() {
    check_task("multi_label");
}

#[test]
fn embeddings_match_sentence_transformers_however_the_step_is_split() {
    check_task("embed");
}

#[test]
fn a_groups_prompt_is_computed_once_and_gives_each_answer_its_own_tempered_log_probs() {
    const TEMPERATURE: f32 = 0.7;
    // These have a cap on the logits, a convolution, a recurrence and experts.
    for family in ["gemma2", "lfm2", "qwen3_5_text", "mixtral"].into_iter().filter(|_| !is_emulated()) {
        let mut recipe = recipe(&format!("families/{family}"), &["model.quant=none"]);
        recipe.lora.init_from = None;
        with_replica(recipe, |Replica { job, model, .. }| {
            let asked = job.train.examples.get(0);
            let prompt = asked.prompt().len();
            let answers = [&[5, 6, 7][..], &[8], &[5, 9]].map(|answer| asked.with_answer(answer));
            let examples = crate::data::Examples::of(&answers).unwrap();
            let batch = Batch::of_groups(&examples, &[0, 1, 2], true);
            assert_eq!(batch.input.tokens.len(), prompt + 3);
            let pass = Pass::new(model, None, &batch.input).unwrap();
            let hidden = pass.infer().unwrap();
            let got = pass.tempered_log_probs(&hidden, &batch.targets, TEMPERATURE, false).unwrap();

            let mut want = Vec::new();
            for row in 0..answers.len() {
                let alone = Batch::of_texts(&examples, &[row], None, false);
                let pass = Pass::new(model, None, &alone.input).unwrap();
                let logits = pass.logits(&pass.infer().unwrap()).unwrap();
                for (logits, target) in logits.chunks(model.architecture.vocabulary).zip(&alone.targets) {
                    let tempered = Vec::from_iter(logits.iter().map(|logit| logit / TEMPERATURE));
                    want.push(probabilities(&tempered).1[*target as usize].ln() as f32);
                }
            }
            assert_close(&got.values.to_vec().unwrap(), &want, TOLERANCE);
        });
    }
}
