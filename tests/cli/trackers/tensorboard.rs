//! Event files, read as TensorBoard reads them.

use std::fs;
use std::path::{Path, PathBuf};

use prost::Message;

use super::{DIVERGING, EVALUATED, Point, assert_warns_once, expected, lose_checkpoint, train};
use crate::workspace::{Workspace, log_of};

#[derive(Message)]
struct Event {
    #[prost(int64, tag = 2)]
    step: i64,
    #[prost(message, optional, tag = 5)]
    summary: Option<Summary>,
    #[prost(bytes, optional, tag = 7)]
    session_log: Option<Vec<u8>>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = 1)]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = 1)]
    tag: String,
    #[prost(float, optional, tag = 2)]
    scalar: Option<f32>,
    #[prost(message, optional, tag = 8)]
    tensor: Option<Tensor>,
}

#[derive(Message)]
struct Tensor {
    #[prost(string, tag = 8)]
    text: String,
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

#[derive(Default)]
struct Shown {
    points: Vec<Point>,
    /// How many more were written, and taken back.
    dropped: usize,
    statuses: Vec<String>,
}

impl Shown {
    /// Of the one run in `root`.
    fn read(root: &Path) -> Self {
        let [run] = &entries(root)[..] else { panic!("not one run in {root:?}") };
        let bytes: Vec<u8> = entries(run).iter().flat_map(|file| fs::read(file).unwrap()).collect();
        let (mut shown, mut rest) = (Self::default(), &bytes[..]);
        while let Some(length) = rest.first_chunk().map(|length| u64::from_le_bytes(*length) as usize) {
            let Event { step, summary, session_log } = Event::decode(&rest[12..][..length]).unwrap();
            rest = &rest[length + 16..];
            if session_log.is_some() {
                shown.dropped += shown.points.extract_if(.., |point| point.0 >= step).count();
            }
            for Value { tag, scalar, tensor } in summary.unwrap_or_default().values {
                shown.statuses.extend(tensor.filter(|_| tag == "status").map(|tensor| tensor.text));
                shown.points.extend(scalar.map(|scalar| (step, tag, scalar.into())));
            }
        }
        shown
    }

    #[track_caller]
    fn matching(workspace: &Workspace, root: &str) -> Self {
        let shown = Self::read(&workspace.path(root));
        let rounded = |(step, name, value): Point| (step, name, f64::from(value as f32));
        assert_eq!(shown.points, expected(workspace).into_iter().map(rounded).collect::<Vec<_>>());
        shown
    }
}

#[test]
fn a_resumed_run_replaces_the_steps_that_it_makes_again() {
    let workspace = Workspace::new();
    let settings = format!("{EVALUATED} train.report_to=tensorboard train.logging_dir=logs --resume");
    log_of(&mut train(&workspace, &format!("{settings} train.run_name=../a/b")));
    assert_eq!(Shown::matching(&workspace, "logs").statuses, ["finished"]);
    assert!(entries(&workspace.path("logs"))[0].file_name().unwrap().to_str().unwrap().starts_with("a-b-"));

    // Other rates make other losses.
    lose_checkpoint(&workspace, 4);
    log_of(&mut train(&workspace, &format!("{settings} train.max_steps=6 train.run_name=renamed")));
    assert_eq!(Shown::matching(&workspace, "logs").dropped, 2 * 7 + 2);

    // Other rows make another evaluation of the last step.
    let rows = String::from_utf8(workspace.read("rows.jsonl")).unwrap();
    workspace.write("fewer.jsonl", rows.split_once('\n').unwrap().1);
    log_of(&mut train(&workspace, &format!("{settings} train.max_steps=6 data.eval=fewer.jsonl")));
    Shown::matching(&workspace, "logs");

    log_of(&mut train(&workspace, &settings.replace("--resume", "--overwrite")));
    assert_eq!(entries(&workspace.path("logs")).len(), 2);
}

#[test]
fn a_run_that_goes_on_several_times_in_one_process_writes_each_step_once() {
    let workspace = Workspace::new();
    for steps in [1, 3, 3, 5] {
        let paths =
            [("model.name_or_path", "llama"), ("data.train", "rows.jsonl"), ("train.output_dir", "run")];
        let paths = paths.into_iter().chain([("train.logging_dir", "logs")]);
        let training = paths.fold(peft::Training::default(), |training, (key, name)| {
            training.set(key, workspace.path(name).display())
        });
        let training = training.set("model.device_map", "cpu").set("train.report_to", "tensorboard");
        training.set("train.max_steps", steps).resume().run(drop).unwrap();
    }
    let shown = Shown::matching(&workspace, "logs");
    assert_eq!((shown.points.len(), shown.dropped), (5 * 7, 0));
}

#[test]
fn only_the_leader_reports_and_a_failure_is_marked() {
    let workspace = Workspace::new();
    let mut two = train(&workspace, "train.report_to=tensorboard train.data_parallel=2");
    log_of(two.env("TENSORBOARD_LOGGING_DIR", "board"));
    assert_eq!(Shown::matching(&workspace, "board").statuses, ["finished"]);

    workspace
        .fails(1, &mut train(&workspace, &format!("--overwrite train.report_to=tensorboard {DIVERGING}")));
    assert_eq!(Shown::matching(&workspace, "run/tensorboard").statuses, ["failed"]);
}

#[test]
fn a_folder_that_cannot_be_written_only_warns() {
    let workspace = Workspace::new();
    let log = log_of(&mut train(&workspace, "train.report_to=tensorboard train.logging_dir=rows.jsonl"));
    assert_warns_once(&log, "tensorboard: cannot write rows.jsonl/run-");
}
