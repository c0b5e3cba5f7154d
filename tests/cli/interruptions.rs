//! Signals, kills, a second run and a full disk.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use crate::resume::{DEMANDING, assert_same_bytes};
use crate::workspace::{ADAPTER, Workspace, succeeds};

const ENDLESS: &str = "train.max_steps=100000";

/// A run that has made a step. It cannot get far ahead of what is read of its log, since the pipe fills.
struct Running {
    child: Child,
    log: Lines<BufReader<ChildStderr>>,
}

impl Running {
    fn start(workspace: &Workspace, launcher: &[&str], settings: &str) -> Self {
        let mut command =
            workspace.command_under(launcher, &format!("train --adapter lora.toml {settings} --resume"));
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let log = BufReader::new(child.stderr.take().unwrap()).lines();
        let mut running = Self { child, log };
        running.wait_for("step ");
        running
    }

    fn wait_for(&mut self, start: &str) {
        self.log.find(|line| line.as_ref().unwrap().starts_with(start)).unwrap().unwrap();
    }

    fn signal(&self, signals: &[&str]) {
        let kills: Vec<_> =
            signals.iter().map(|name| format!("kill -s {name} {}", self.child.id())).collect();
        succeeds(Command::new("sh").args(["-c", &kills.join(";")]));
    }

    fn status_after(mut self, signals: &[&str]) -> Option<i32> {
        self.signal(signals);
        self.log.by_ref().for_each(drop);
        self.child.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

fn names_in(workspace: &Workspace, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(workspace.path(folder)).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_stopped_and_resumed_run_equals_an_unbroken_one() {
    let workspace = Workspace::new();
    let settings = format!("{DEMANDING} train.max_steps=120");
    workspace.train(&format!("{settings} train.output_dir=unbroken"));
    // `timeout` sends its signal twice.
    for signals in [&["INT"][..], &["TERM", "TERM"]] {
        assert_eq!(Running::start(&workspace, &[], &settings).status_after(signals), Some(130));
        assert!(!workspace.path("run").join(ADAPTER).exists());
    }
    assert_eq!(workspace.checkpoints("run").len(), 2);
    workspace.train(&format!("{settings} --resume"));
    assert_same_bytes(&workspace, "run", "unbroken");
}

#[cfg(target_os = "linux")]
#[test]
fn a_hangup_saves_and_stops_unless_it_is_ignored() {
    let workspace = Workspace::new();
    // The tests themselves may run under `nohup`.
    let running = Running::start(&workspace, &["env", "--default-signal=HUP"], ENDLESS);
    assert_eq!(running.status_after(&["HUP", "HUP"]), Some(130));
    assert_eq!(workspace.checkpoints("run").len(), 1);

    let steps = workspace.checkpoints("run")[0] + 60;
    let running = Running::start(&workspace, &["nohup"], &format!("train.max_steps={steps}"));
    assert_eq!(running.status_after(&["HUP"]), Some(0));
}

#[test]
fn a_signal_before_the_first_step_ends_the_command_as_stopped() {
    let workspace = Workspace::new();
    succeeds(Command::new("mkfifo").arg(workspace.path("pipe.jsonl")));
    for line in ["train", "sweep --ranks 2,4"] {
        let mut child =
            workspace.command(&format!("{line} --adapter lora.toml data.train=pipe.jsonl")).spawn().unwrap();
        // This returns once the command is reading its data.
        let _pipe = fs::File::create(workspace.path("pipe.jsonl")).unwrap();
        succeeds(Command::new("sh").args(["-c", &format!("kill -s TERM {}", child.id())]));
        assert_eq!(child.wait().unwrap().code(), Some(130));
    }
}

#[test]
fn what_was_loaded_is_saved_though_the_base_has_moved_and_its_tokenizer_has_changed() {
    let workspace = Workspace::new();
    let loaded = workspace.read("llama/tokenizer.json");
    let running = Running::start(&workspace, &[], ENDLESS);
    fs::rename(workspace.path("llama"), workspace.path("moved")).unwrap();
    workspace.write("llama/tokenizer.json", "{}");
    assert_eq!(running.status_after(&["TERM"]), Some(130));
    let checkpoint = format!("run/checkpoint-{}", workspace.checkpoints("run")[0]);
    assert!(workspace.read(&format!("{checkpoint}/tokenizer.json")) == loaded);
    workspace.eval_loss(&format!("--from {checkpoint} model.name_or_path=moved"));
}

#[test]
fn a_run_killed_before_a_checkpoint_resumes_and_an_extended_one_keeps_its_adapter_but_no_summary() {
    let workspace = Workspace::new();
    assert_eq!(Running::start(&workspace, &[], ENDLESS).status_after(&["KILL"]), None);
    assert!(workspace.refuses("train --adapter lora.toml").contains("holds a run already"));
    workspace.train("--resume");
    assert_eq!(
        (workspace.metrics("run").len(), &workspace.json("run/summary.json")["steps"]),
        (4, &4.into())
    );
    assert_eq!(Running::start(&workspace, &[], ENDLESS).status_after(&["INT"]), Some(130));
    assert!(!workspace.path("run/summary.json").exists());
    assert!(
        workspace.read(&format!("run/{ADAPTER}")) == workspace.read(&format!("run/checkpoint-4/{ADAPTER}"))
    );
}

#[test]
fn a_second_run_in_a_folder_is_refused_before_it_reads_the_model() {
    let workspace = Workspace::new();
    let first = Running::start(&workspace, &[], ENDLESS);
    for flag in ["", "--resume", "--overwrite"] {
        let message =
            workspace.refuses(&format!("train --adapter lora.toml model.name_or_path=./absent {flag}"));
        assert!(message.starts_with("error: another run is training in run"), "{message}");
    }
    assert_eq!(first.status_after(&["TERM"]), Some(130));
    let steps: Vec<_> = workspace.metrics("run").iter().map(|line| line["step"].as_u64().unwrap()).collect();
    assert_eq!(steps, (1..=workspace.checkpoints("run")[0] as u64).collect::<Vec<_>>());
}

/// The seeded choice number `what` of `attempt`, below `bound`.
fn draw(attempt: u64, what: u64, bound: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&attempt.to_le_bytes(), what) % bound
}

/// Kills a run while it starts, or up to 10 ms after it has logged one of its next steps, which it then saves.
/// Returns whether it was still running.
fn kill_at_random(mut command: Command, attempt: u64) -> bool {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut log = log.inspect(|line| assert!(!line.contains("damaged") && !line.contains("error"), "{line}"));
    let start = ["data: ", "step ", "step ", "step ", "saved "][draw(attempt, 0, 5) as usize];
    let skipped = if start == "data: " { 0 } else { draw(attempt, 1, 3) };
    log.by_ref().filter(|line| line.starts_with(start)).nth(skipped as usize);
    std::thread::sleep(Duration::from_micros(draw(attempt, 2, 10_000)));
    child.kill().unwrap();
    log.for_each(drop);
    child.wait().unwrap().code().is_none()
}

#[test]
fn fifty_kills_at_random_moments_change_no_byte() {
    let workspace = Workspace::new();
    let settings = format!(
        "{DEMANDING} train.logging_steps=1 train.max_steps=8 train.save_steps=1 train.save_total_limit=2"
    );
    workspace.train(&format!("{settings} train.output_dir=unbroken"));
    let whole = names_in(&workspace, "unbroken/checkpoint-8");
    let (mut kills, mut in_saves, mut finished) = (0, 0, 0);
    for attempt in 0.. {
        assert!(attempt < 500, "of {kills} kills, only {in_saves} came in the middle of a save");
        if kills >= 50 && in_saves >= 5 {
            break;
        }
        let flag = if workspace.path("run/summary.json").exists() { "--overwrite" } else { "--resume" };
        let before = names_in(&workspace, "run");
        let command = workspace.command(&format!("train --adapter lora.toml {settings} {flag}"));
        kills += usize::from(kill_at_random(command, attempt));

        let is_half_saved = |name: &String| name.starts_with(".partial-") && !name.contains("checkpoint");
        in_saves += usize::from(
            names_in(&workspace, "run").iter().any(|name| is_half_saved(name) && !before.contains(name)),
        );
        for step in workspace.checkpoints("run") {
            assert_eq!(names_in(&workspace, &format!("run/checkpoint-{step}")), whole);
        }
        if workspace.path("run/adapter_config.json").exists() {
            assert!(
                workspace.read(&format!("run/{ADAPTER}")) == workspace.read(&format!("unbroken/{ADAPTER}"))
            );
        }
        if workspace.path("run/summary.json").exists() {
            assert_same_bytes(&workspace, "run", "unbroken");
            finished += 1;
        }
    }
    eprintln!("{kills} kills, {in_saves} in the middle of a save; {finished} finished runs");
    workspace.train(&format!("{settings} --resume"));
    assert_same_bytes(&workspace, "run", "unbroken");
    assert_eq!(names_in(&workspace, "run"), names_in(&workspace, "unbroken"));
}

/// The message of a resumed run that cannot write a file of over 32 KiB, or 64 where `sh` counts in KiB.
fn out_of_space(workspace: &Workspace, settings: &str) -> String {
    let limited = ["sh", "-c", r#"ulimit -f 64; exec "$@""#, "sh"];
    workspace.fails(
        1,
        &mut workspace.command_under(&limited, &format!("train --adapter lora.toml --resume {settings}")),
    )
}

#[test]
fn a_resume_with_no_space_stops_before_its_first_step_and_changes_nothing() {
    for (settings, start) in [
        ("train.optim=adamw_torch", "error: run has no room for the adapter and a checkpoint"),
        ("train.optim=paged_adamw_32bit", "error: the optimizer's state: cannot write run: "),
    ] {
        let workspace = Workspace::new();
        let settings = format!("{settings} lora.r=64");
        workspace.train(&format!("{settings} train.max_steps=2"));
        let before = workspace.tree("run");
        let message = out_of_space(&workspace, &settings);
        assert!(message.starts_with(start) && message.contains("File too large"), "{message}");
        assert_eq!(workspace.tree("run"), before);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_disk_that_fills_during_the_run_stops_it_and_leaves_the_last_checkpoint_and_adapter() {
    let workspace = Workspace::new();
    let settings =
        "train.optim=adamw_torch lora.r=64 train.lr_scheduler_type=constant train.save_total_limit=1";
    workspace.train(&format!("{settings} train.output_dir=unbroken"));
    workspace.train(&format!("{settings} train.max_steps=2"));
    let mut before = names_in(&workspace, "run");
    before.retain(|name| !["summary.json", "report.html"].contains(&&**name));

    let mut running = Running::start(&workspace, &[], &format!("{settings} {ENDLESS} train.logging_steps=1"));
    succeeds(Command::new("prlimit").args(["--fsize=262144", "--pid", &running.child.id().to_string()]));
    running.signal(&["TERM"]);
    running.wait_for("error: run/checkpoint-");
    assert_eq!(running.status_after(&[]), Some(1));
    assert_eq!(names_in(&workspace, "run"), before);
    assert!(
        workspace.read(&format!("run/{ADAPTER}")) == workspace.read(&format!("run/checkpoint-2/{ADAPTER}"))
    );
    workspace.train(&format!("{settings} --resume"));
    assert_same_bytes(&workspace, "run", "unbroken");
}

#[cfg(target_os = "linux")]
#[test]
fn metrics_that_find_no_space_stop_the_run_before_a_checkpoint_covers_them() {
    let workspace = Workspace::new();
    workspace.train("");
    fs::remove_file(workspace.path("run/metrics.jsonl")).unwrap();
    std::os::unix::fs::symlink("/dev/full", workspace.path("run/metrics.jsonl")).unwrap();
    let message =
        workspace.fails(1, &mut workspace.command("train --adapter lora.toml --resume train.max_steps=5"));
    assert!(
        message.starts_with("error: cannot write run/metrics.jsonl: No space left on device"),
        "{message}"
    );
    assert_eq!(workspace.checkpoints("run"), [4]);
}
