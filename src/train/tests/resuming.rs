//! Stopping anywhere, and when checkpoints are written.

use std::cell::Cell;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::run::folder;
use crate::train::distributed::Rendezvous;
use crate::train::trainer::LoopEnd;

struct OnEvent<F>(F);

impl<F: FnMut(Event)> Listener for OnEvent<F> {
    fn on_event(&mut self, event: Event) -> Result<()> {
        self.0(event);
        Ok(())
    }
}

/// Resumes the run in `folder`, and asks it to stop during step `last`.
fn carry_on(settings: &str, folder: &Path, last: usize) {
    let mut recipe = recipe("llama", &[settings]);
    recipe.train.output_dir = folder.to_owned();
    let Claim::Ready(claimed) = prepare(recipe, Existing::Resume, None).unwrap() else { return };
    let models = load_unchecked(&claimed).unwrap();
    let stop = AtomicBool::new(false);
    let mut listener = OnEvent(|event: Event| {
        stop.fetch_or(matches!(event, Event::Stepped(report) if report.step == last), Ordering::Relaxed);
    });
    RunningJob::new(*claimed, &models).unwrap().train(None, &mut listener, &stop).unwrap();
}

/// The adapter's bytes, and the metrics without their times.
fn results(folder: &Path) -> (Vec<u8>, Vec<serde_json::Value>) {
    let untimed = |line: &str| {
        let mut line: serde_json::Value = serde_json::from_str(line).unwrap();
        line["seconds"].take();
        line
    };
    let metrics = std::fs::read_to_string(folder.join("metrics.jsonl")).unwrap();
    (std::fs::read(folder.join(adapter::WEIGHTS_FILE)).unwrap(), metrics.lines().map(untimed).collect())
}

fn any_settings() -> impl Strategy<Value = String> {
    let choices: [&[&str]; 9] = [
        &["train.optim=adamw_torch", "train.optim=paged_adamw_32bit", "train.optim=paged_adamw_8bit"],
        &["", "train.shuffle=true", "train.shuffle=true train.group_by_length=false"],
        &["", "lora.lora_dropout=0.1", "model.dropout=0.1"],
        &[
            "",
            "train.per_device_train_batch_size=1",
            "train.gradient_accumulation_steps=1 train.data_parallel=2",
        ],
        &["", "train.lr_scheduler_type=linear"],
        &["", "train.logging_steps=3"],
        &[
            "",
            "train.save_strategy=no",
            "train.save_strategy=epoch",
            "train.save_steps=3 train.save_total_limit=1",
        ],
        &[
            "",
            "data.eval_fraction=0.2 train.eval_steps=2",
            "data.eval_fraction=0.2 train.eval_steps=2 train.load_best_model_at_end=true",
            "data.eval_fraction=0.2 train.eval_steps=1 train.early_stopping_patience=3",
        ],
        &["", "model.compute_dtype=auto", "model.compute_dtype=f16 model.kernels=portable"],
    ];
    (choices.map(select), any::<u32>())
        .prop_map(|(chosen, seed)| format!("{} train.seed={seed} train.max_steps=7", chosen.join(" ")))
}

proptest! {
    #![proptest_config(Config {
        cases: 16,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_run_that_is_stopped_anywhere_ends_as_an_unbroken_one(
        settings in any_settings(),
        stops in prop::collection::btree_set(1..7usize, 1..4),
    ) {
        let [broken, unbroken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        carry_on(&settings, unbroken.path(), usize::MAX);
        for stop in stops {
            carry_on(&settings, broken.path(), stop);
            prop_assert!(checkpoint::folder_of(broken.path(), stop).exists() || folder::is_finished(broken.path()));
        }
        carry_on(&settings, broken.path(), usize::MAX);
        let (got, want) = (results(broken.path()), results(unbroken.path()));
        prop_assert_eq!(got.1, want.1);
        prop_assert!(got.0 == want.0, "the adapters differ");
    }
}

/// The checkpoints of ten steps, by a clock on which a step takes five minutes and a save four.
fn saved_steps(settings: &str) -> Vec<usize> {
    with_run(recipe("llama", &[settings]), |run| {
        let now = Cell::new(Instant::now());
        let mut time = OnEvent(|event: Event| match event {
            Event::Stepped(_) => now.set(now.get() + Duration::from_secs(5 * 60)),
            Event::Saved(_) => now.set(now.get() + Duration::from_secs(4 * 60)),
            _ => {}
        });
        let rendezvous = Rendezvous::new(1);
        let group = rendezvous.member(0);
        let mut trainer = run.trainer(run.replica(0), &group, Some(&mut time))?;
        assert_eq!(trainer.run(&AtomicBool::new(false), &|| now.get())?, LoopEnd::Finished);
        Ok(checkpoint::list(&run.job.recipe.train.output_dir).into_iter().map(|(step, _)| step).collect())
    })
    .unwrap()
}

#[test]
fn without_save_steps_a_checkpoint_is_written_every_15_minutes() {
    assert_eq!(saved_steps(""), [3, 6, 9, 10]);
    assert_eq!(saved_steps("train.save_steps=8"), [8, 10]);
    assert_eq!(saved_steps("train.save_strategy=no"), [0; 0]);
    // An epoch has five steps.
    assert_eq!(saved_steps("train.save_strategy=epoch train.gradient_accumulation_steps=1"), [3, 5, 8, 10]);
}
