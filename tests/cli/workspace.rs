//! A scratch folder with a model, data and a recipe, in which to run the binary.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use serde_json::Value;

pub const ADAPTER: &str = "adapter_model.safetensors";

const RECIPE: &str = r#"[model]
name_or_path = "llama"

[lora]
r = 4

[data]
train = "rows.jsonl"

[train]
output_dir = "run"
max_steps = 4
learning_rate = 5e-3
"#;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub struct Workspace(tempfile::TempDir);

impl Workspace {
    pub fn new() -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        workspace.copy_fixture("llama", "llama");
        fs::copy(fixture("rows.jsonl"), workspace.path("rows.jsonl")).unwrap();
        workspace.write("lora.toml", RECIPE);
        workspace
    }

    pub fn copy_fixture(&self, name: &str, to: &str) {
        for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            self.write(&format!("{to}/{}", entry.file_name().display()), fs::read(entry.path()).unwrap());
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn edit_json(&self, name: &str, key: &str, value: Value) {
        let mut contents = self.json(name);
        contents[key] = value;
        self.write(name, contents.to_string());
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// Replaces the first element of a tensor of 16-bit floats in a model's folder.
    pub fn set_weight(&self, model: &str, tensor: &str, bits: u16) {
        let name = format!("{model}/model.safetensors");
        let mut bytes = self.read(&name);
        let data = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
        let header: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
        let start = data + header[tensor]["data_offsets"][0].as_u64().unwrap() as usize;
        bytes[start..start + 2].copy_from_slice(&bits.to_le_bytes());
        self.write(&name, bytes);
    }

    /// Every file under a folder, with its contents.
    pub fn tree(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(self.path(folder)).unwrap().map(Result::unwrap) {
            let name = entry.file_name().into_string().unwrap();
            if entry.file_type().unwrap().is_dir() {
                let inner = self.tree(&format!("{folder}/{name}"));
                files.extend(inner.into_iter().map(|(path, contents)| (format!("{name}/{path}"), contents)));
            } else if entry.file_type().unwrap().is_file() {
                files.insert(name, fs::read(entry.path()).unwrap());
            }
        }
        files
    }

    pub fn copy_folder(&self, from: &str, to: &str) {
        for (name, contents) in self.tree(from) {
            self.write(&format!("{to}/{name}"), contents);
        }
    }

    /// The lines of a run's metrics, without their times.
    pub fn metrics(&self, run: &str) -> Vec<Value> {
        let text = String::from_utf8(self.read(&format!("{run}/metrics.jsonl"))).unwrap();
        let mut lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        lines.iter_mut().for_each(|line| drop(line.as_object_mut().unwrap().remove("seconds")));
        lines
    }

    /// Two runs have the same metrics and the same adapter, but for rounding.
    pub fn assert_same_run(&self, run: &str, reference: &str) {
        let (got, want) = (self.metrics(run), self.metrics(reference));
        assert_eq!(got.len(), want.len());
        for (got, want) in got.iter().zip(&want) {
            for (key, want) in want.as_object().unwrap() {
                assert_close(
                    got[key].as_f64().unwrap(),
                    want.as_f64().unwrap(),
                    1e-5 * want.as_f64().unwrap(),
                );
            }
        }
        let [got, want] = [run, reference].map(|run| {
            let bytes = self.read(&format!("{run}/{ADAPTER}"));
            let data = &bytes[8 + usize::from_le_bytes(bytes[..8].try_into().unwrap())..];
            data.as_chunks().0.iter().map(|value| f64::from(f32::from_le_bytes(*value))).collect::<Vec<_>>()
        });
        assert_eq!(got.len(), want.len());
        got.iter().zip(want).for_each(|(got, want)| assert_close(*got, want, 1e-5));
    }

    pub fn checkpoints(&self, run: &str) -> Vec<usize> {
        let names = fs::read_dir(self.path(run)).unwrap().map(|entry| entry.unwrap().file_name());
        let mut steps: Vec<_> =
            names.filter_map(|name| name.to_str()?.strip_prefix("checkpoint-")?.parse().ok()).collect();
        steps.sort_unstable();
        steps
    }

    /// Words are split at spaces, and one of the form `section.key=value` gets its `--set`.
    pub fn command(&self, line: &str) -> Command {
        self.command_under(&[], line)
    }

    /// `launcher` is a program and its arguments, which come before `peft`.
    pub fn command_under(&self, launcher: &[&str], line: &str) -> Command {
        let words = [launcher, &[env!("CARGO_BIN_EXE_peft")]].concat();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]);
        for word in line.split_whitespace() {
            if word.contains('=') && !word.starts_with('-') {
                command.arg("--set");
            }
            command.arg(word);
        }
        let inherited = |name: &String| {
            ["HF_", "HUGGING", "TRANSFORMERS_", "PEFT_"].iter().any(|prefix| name.starts_with(prefix))
                || name.to_lowercase().ends_with("_proxy")
        };
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(inherited) {
            command.env_remove(name);
        }
        command.env("HF_HOME", self.path("hf")).env("HF_HUB_OFFLINE", "1");
        command.env("PEFT_MODEL__DEVICE_MAP", "cpu").env("PEFT_CACHE", self.path("cache"));
        command.current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    /// The standard output of a command that must succeed.
    pub fn run(&self, line: &str) -> String {
        succeeds(&mut self.command(line))
    }

    pub fn train(&self, more: &str) -> String {
        self.run(&format!("train --adapter lora.toml {more}"))
    }

    pub fn eval_loss(&self, more: &str) -> f64 {
        let printed = self.run(&format!("eval --adapter lora.toml --json data.eval=rows.jsonl {more}"));
        serde_json::from_str::<Value>(&printed).unwrap()["eval_loss"].as_f64().unwrap()
    }

    /// The message of a command that must end with `status` and print no result.
    pub fn fails(&self, status: i32, command: &mut Command) -> String {
        let Output { status: got, stdout, stderr } = command.output().unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert_eq!((got.code(), stdout.len()), (Some(status), 0), "{stderr}");
        let message = &stderr[stderr.find("error: ").unwrap()..];
        message.replace(&format!("{}/", self.0.path().canonicalize().unwrap().display()), "")
    }

    pub fn refuses(&self, line: &str) -> String {
        self.fails(2, &mut self.command(line))
    }
}

pub fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The standard error of a command that must succeed.
pub fn log_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    log
}

#[track_caller]
pub fn assert_close(got: f64, want: f64, tolerance: f64) {
    assert!((got - want).abs() <= tolerance, "got {got}, want {want} ± {tolerance}");
}
