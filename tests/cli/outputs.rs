//! Rows and predictions, for the tests of several tasks.

use std::fs;

use serde_json::Value;

use crate::workspace::{Workspace, assert_close, fixture};

/// With these settings, a merge in f32 computes what its adapter does.
pub const UNROUNDED: &str = "model.quant=none model.compute_dtype=f32";

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in:\n{text}");
}

/// There are some numbers, and they differ only by rounding.
#[track_caller]
pub fn assert_all_close(got: &[f64], want: &[f64]) {
    assert!(!want.is_empty());
    assert_eq!(got.len(), want.len());
    for (got, want) in got.iter().zip(want) {
        assert_close(*got, *want, 1e-4 * want.abs().max(1.0));
    }
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn write_rows(workspace: &Workspace, name: &str, rows: impl IntoIterator<Item = Value>) {
    let lines = Vec::from_iter(rows.into_iter().map(|row| row.to_string()));
    workspace.write(name, lines.join("\n"));
}

/// Copies a file of the tasks' fixtures.
pub fn copy_rows(workspace: &Workspace, name: &str, to: &str) {
    workspace.write(to, fs::read(fixture(&format!("tasks/{name}"))).unwrap());
}

pub fn predict(workspace: &Workspace, folder: &str, input: &str) -> Vec<Value> {
    json_lines(&workspace.run(&format!("predict --from {folder} --input {input} {UNROUNDED}")))
}

pub fn scores(predicted: &[Value]) -> Vec<f64> {
    predicted.iter().map(|one| number(&one["score"])).collect()
}

/// The folder `base` holds BERT.
pub fn workspace_with_bert() -> Workspace {
    let workspace = Workspace::new();
    workspace.copy_fixture("families/bert", "base");
    workspace
}
