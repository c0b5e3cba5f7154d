//! What `gradient_checkpointing = "auto"` recomputes, and that no bit of the result shows it.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::deep::DeepModel;
use super::*;
use crate::model::probe::Size;
use crate::train::distributed::Rendezvous;
use crate::train::trainer::Trainer;

const BLOCKS: usize = 8;
const PIPELINE: &str =
    r#"model.device_map={embed="cpu:0",layers.0-3="cpu:0",layers.4-7="cpu:1",head="cpu:1"}"#;

/// The model's folder also has rows, from 20 to 90 tokens.
fn deep_model() -> DeepModel {
    let model = DeepModel::new(BLOCKS);
    let row = |length: usize| {
        let tokens: Vec<usize> = (0..length).map(|at| 3 + (length + at * at) % 300).collect();
        format!("{}\n", json!({ "input_ids": tokens, "labels": tokens }))
    };
    let rows = [90, 88, 85, 80, 50, 48, 45, 44, 24, 22, 21, 20, 75, 70, 66, 60].map(row);
    std::fs::write(model.0.path().join("rows.jsonl"), rows.concat()).unwrap();
    model
}

struct Trained {
    weights: Vec<f32>,
    plan: StepPlan,
    /// The most of any micro-batch.
    recomputed: usize,
    /// Each device's peak, without the buffers that were idle.
    needs: Vec<usize>,
    /// The same, less what each held before the first step.
    growths: Vec<usize>,
}

/// Four steps of a long, a middling, a short and a long micro-batch, with dropout. `prepare` may change the trainer.
fn train<T>(model: &DeepModel, settings: &str, prepare: impl FnOnce(&mut Trainer) -> T) -> Trained {
    let steps = "train.max_steps=4 train.warmup_steps=0 train.save_strategy=no train.group_by_length=false \
                 train.per_device_train_batch_size=4 train.gradient_accumulation_steps=1 model.compute_dtype=auto";
    let mut recipe = model.recipe(&[steps, DROPOUT[0], DROPOUT[1], settings]);
    recipe.data.train = model.0.path().join("rows.jsonl").into();
    let run = |run: &RunningJob| {
        let replica = run.replica(0);
        let devices = &replica.model.placement.devices;
        let rendezvous = Rendezvous::new(1);
        let group = rendezvous.member(0);
        let mut trainer = run.trainer(replica, &group, None)?;
        let _held = prepare(&mut trainer);
        replica.model.placement.settle();
        let before: Vec<_> = devices.iter().map(ops::Device::peak_bytes_in_use).collect();
        trainer.run(&AtomicBool::new(false), &std::time::Instant::now)?;
        Ok(Trained {
            weights: weights(&replica),
            plan: trainer.plan,
            recomputed: trainer.recomputation.most_recomputed(),
            needs: devices.iter().map(ops::Device::peak_bytes_in_use).collect(),
            growths: devices
                .iter()
                .zip(before)
                .map(|(device, held)| device.peak_bytes_in_use() - held)
                .collect(),
        })
    };
    with_run(recipe, run).unwrap()
}

/// The runs under `true` and under `false`.
fn extremes(model: &DeepModel, settings: &str) -> [Trained; 2] {
    let [all, none] = [true, false]
        .map(|value| train(model, &format!("{settings} train.gradient_checkpointing={value}"), |_| ()));
    assert_eq!([all.recomputed, none.recomputed], [BLOCKS - 1, 0]);
    assert_close(&all.weights, &none.weights, 0.0);
    [all, none]
}

/// A limit for one device, so many tenths of the way from what `true` needs to what `false` does.
fn limit_between([all, none]: &[Trained; 2], device: usize, tenths: usize) -> usize {
    all.needs[device] + (none.needs[device] - all.needs[device]) * tenths / 10
}

fn on_host(trainer: &mut Trainer, sharers: usize, available_bytes: fn() -> usize) {
    let Replica { job, model, adapter, .. } = trainer.replica;
    let mut placement = model.placement.clone();
    placement.memory_sharers = sharers;
    trainer.recomputation = Recomputation::on_host(job, adapter, &placement, available_bytes);
}

#[test]
fn a_tighter_limit_recomputes_more_and_changes_no_bit() {
    let model = deep_model();
    let extremes = extremes(&model, "");
    let free = train(&model, "", |_| ());
    assert_eq!(free.recomputed, 0);
    assert_close(&free.weights, &extremes[0].weights, 0.0);

    let counts = [14, 9, 6, 3, 0].map(|tenths| {
        let limit = limit_between(&extremes, 0, tenths);
        let limited = train(&model, &format!("model.max_memory={{cpu={limit}}}"), |_| ());
        assert_close(&limited.weights, &extremes[0].weights, 0.0);
        // Any allocation over the limit would have failed, and changed the plan.
        assert_eq!(limited.plan, free.plan, "at {tenths} tenths");
        limited.recomputed
    });
    assert!(counts.is_sorted_by(|fewer, more| fewer < more), "{counts:?}");
    assert_eq!([counts[0], counts[4]], [0, BLOCKS - 1]);
}

#[test]
fn a_short_micro_batch_recomputes_less_than_the_longest() {
    let model = deep_model();
    let limit = limit_between(&extremes(&model, ""), 0, 3);
    train(&model, &format!("model.max_memory={{cpu={limit}}}"), |trainer| {
        let counts = [340, 260, 85].map(|tokens| {
            let size = Size { tokens, outputs: tokens, ..Size::default() };
            let mut checkpointing_of = trainer.recomputation.choose(size, trainer.plan);
            (0..BLOCKS - 1).filter(|block| checkpointing_of(*block) == Checkpointing::On).count()
        });
        assert!(counts[0] > counts[1] && counts[1] > 0 && counts[2] == 0, "{counts:?}");
    });
}

#[test]
fn with_ample_memory_a_short_micro_batch_makes_the_buffers_for_the_longest() {
    let model = deep_model();
    // The first four rows have 343 tokens, and the next four 187.
    let growth = |settings: &str, first_row: usize| {
        let settings = format!("{settings} train.max_steps=1");
        train(&model, &settings, |trainer| trainer.progress.cursor.row = first_row).growths[0]
    };
    let longest = growth("", 0);
    assert!((longest * 8 / 10..=longest).contains(&growth("", 4)));
    assert!(growth("train.gradient_checkpointing=false", 4) < longest * 6 / 10);
}

#[test]
fn a_model_with_no_block_to_recompute_is_split_as_under_true() {
    let model = deep_model();
    let last_only = format!("lora.target_modules=['layers.{}.mlp.up_proj']", BLOCKS - 1);
    let free = train(&model, &format!("{last_only} train.gradient_checkpointing=true"), |_| ());
    let limit = free.needs[0] - free.growths[0] / 3;
    let [automatic, all] = ["auto", "true"].map(|value| {
        let settings =
            format!("{last_only} model.max_memory={{cpu={limit}}} train.gradient_checkpointing={value}");
        train(&model, &settings, |_| ())
    });
    assert!(all.plan.max_tokens.is_some());
    assert_close(&automatic.weights, &all.weights, 0.0);
}

#[test]
fn each_device_of_a_pipeline_keeps_what_its_own_limit_allows() {
    let model = deep_model();
    let extremes = extremes(&model, PIPELINE);
    let free = train(&model, PIPELINE, |_| ());
    for device in 0..2 {
        let limit = limit_between(&extremes, device, 6);
        let limited =
            train(&model, &format!(r#"{PIPELINE} model.max_memory={{"cpu:{device}"={limit}}}"#), |_| ());
        assert_close(&limited.weights, &extremes[0].weights, 0.0);
        assert_eq!((limited.plan.max_tokens, limited.plan.depth), (None, 2), "cpu:{device}");
        if device == 0 {
            assert_eq!(
                limited.plan, free.plan,
                "the estimate counts both micro-batches that are in flight here"
            );
        }
        assert!((1..=3).contains(&limited.recomputed), "{} on cpu:{device}", limited.recomputed);
        let other = 1 - device;
        assert!(limited.needs[other] > limit_between(&extremes, other, 9), "cpu:{other} has no limit");
    }
}

#[test]
fn a_lack_of_memory_first_recomputes_more_and_so_changes_no_bit() {
    let model = deep_model();
    let extremes = extremes(&model, "");
    let limit = limit_between(&extremes, 0, 8);
    let settings = format!("model.max_memory={{cpu={limit}}}");
    let undisturbed = train(&model, &settings, |_| ());
    for tenths_left in [4, 0] {
        // The estimate knows nothing of this memory.
        let taken = limit - limit_between(&extremes, 0, tenths_left);
        let disturbed =
            train(&model, &settings, |trainer| trainer.replica.model.placement.head().charge(taken).unwrap());
        assert!(disturbed.recomputed > undisturbed.recomputed && disturbed.plan.max_tokens.is_none());
        assert_close(&disturbed.weights, &extremes[0].weights, 0.0);
    }
}

#[test]
fn a_cpu_takes_half_of_its_share_of_the_available_memory_whatever_its_limit() {
    const AVAILABLE: usize = 20 << 20;
    let model = deep_model();
    for settings in ["", "model.max_memory={cpu='1TiB'}"] {
        let counts = [1, 2].map(|sharers| {
            let trained = train(&model, settings, |trainer| on_host(trainer, sharers, || AVAILABLE));
            assert!(trained.growths[0] <= AVAILABLE / 2 / sharers, "{:?}", trained.growths);
            trained.recomputed
        });
        assert!(0 < counts[0] && counts[0] < counts[1], "{counts:?}");
    }
}

#[test]
fn all_blocks_are_recomputed_once_other_programs_have_taken_the_memory() {
    static AVAILABLE: AtomicUsize = AtomicUsize::new(1 << 30);
    let crowded = train(&deep_model(), "", |trainer| {
        on_host(trainer, 1, || AVAILABLE.load(Ordering::Relaxed));
        AVAILABLE.store(1 << 28, Ordering::Relaxed);
    });
    assert_eq!(crowded.recomputed, BLOCKS - 1);
}

#[test]
#[ignore = "needs the emulator"]
fn a_gpu_keeps_activations_unless_it_is_to_offload_them() {
    let step = |settings: &str| {
        with_replica(
            recipe("llama", &[&on_gpu(0), "model.compute_dtype=auto", DROPOUT[0], settings]),
            |replica| {
                let Replica { job, model, adapter, .. } = *replica;
                // A GPU does not depend on the host's memory.
                let recomputation = Recomputation::on_host(job, adapter, &model.placement, || 0);
                let shard = Shard {
                    step: 1,
                    objective: &*replica.job.objective,
                    examples: &job.train.examples,
                    batches: &[&[0]],
                    scales: [0.1; 2],
                    row_scale: 1.0,
                };
                replica.accumulate_gradients(&shard, replica.step_plan(), &recomputation).unwrap();
                (recomputation.most_recomputed(), gradients(replica))
            },
        )
    };
    let (kept, kept_gradients) = step("");
    let (offloaded, offloaded_gradients) = step("train.activation_offloading=true");
    assert_eq!([kept, offloaded], [0, 1]);
    assert_eq!(kept_gradients, offloaded_gradients);
}
