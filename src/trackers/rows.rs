//! The lines of `metrics.jsonl` as they appear, under transformers' names.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Map, Value};

use crate::run::METRICS_FILE;

/// A logged step, or an evaluation.
pub struct Row {
    pub step: i64,
    /// In seconds since 1970.
    pub time: f64,
    pub values: Vec<(String, f64)>,
}

pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

pub struct Rows {
    file: BufReader<File>,
}

impl Rows {
    pub fn open(run: &Path) -> io::Result<Self> {
        Ok(Self { file: BufReader::new(File::open(run.join(METRICS_FILE))?) })
    }

    /// The rows that were written since the last call.
    pub fn fresh(&mut self) -> io::Result<Vec<Row>> {
        let (mut rows, mut line, mut seconds) = (Vec::new(), Vec::new(), None);
        while self.file.read_until(b'\n', &mut line)? > 0 {
            if !line.ends_with(b"\n") {
                // The loop is in the middle of writing it.
                self.file.seek_relative(-(line.len() as i64))?;
                break;
            }
            let fields: Map<String, Value> = serde_json::from_slice(&line)?;
            seconds = fields.get("seconds").and_then(Value::as_f64).or(seconds);
            rows.extend(
                fields.get("step").and_then(Value::as_i64).map(|step| (step, seconds, values(&fields))),
            );
            line.clear();
        }
        // The file has no dates, so earlier rows are dated back by the training time since.
        let (now, first) = (now(), rows.iter().find_map(|(_, seconds, _)| *seconds));
        let age = |then: Option<f64>| seconds.zip(then.or(first)).map_or(0.0, |(last, then)| last - then);
        Ok(rows.into_iter().map(|(step, then, values)| Row { step, time: now - age(then), values }).collect())
    }
}

/// A number that is not finite is null in the file, and is left out.
fn values(fields: &Map<String, Value>) -> Vec<(String, f64)> {
    let number = |key: &str| fields.get(key)?.as_f64();
    let name = |key: &str| match (key, key.strip_prefix("eval_")) {
        (_, Some(metric)) => format!("eval/{metric}"),
        ("tokens", _) => "train/num_input_tokens_seen".to_owned(),
        ("seconds", _) => "train/train_runtime".to_owned(),
        _ => format!("train/{key}"),
    };
    let speed = number("tokens").zip(number("seconds")).map(|(tokens, seconds)| tokens / seconds);
    let speed = speed.filter(|speed| speed.is_finite()).map(|speed| (name("train_tokens_per_second"), speed));
    let keys = fields.keys().filter(|key| *key != "step");
    keys.filter_map(|key| Some((name(key), number(key)?))).chain(speed).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_line_is_read_once_and_only_when_it_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let mut file = File::create(folder.path().join(METRICS_FILE)).unwrap();
        let mut rows = Rows::open(folder.path()).unwrap();
        let mut after = |text: &str| {
            file.write_all(text.as_bytes()).unwrap();
            rows.fresh().unwrap()
        };
        let first = after("{\"step\":1,\"seconds\":2}\n{\"step\":2,\"seconds\":62}\n{\"step\":2,\"eval_lo");
        assert_eq!(first.iter().map(|row| row.step).collect::<Vec<_>>(), [1, 2]);
        assert!((first[1].time - first[0].time - 60.0).abs() < 1e-3);
        assert!(after("ss\":0.5").is_empty());
        let [row] = &after(",\"eval_f1\":null}\n")[..] else { panic!("not one row") };
        assert_eq!((row.step, &row.values[..]), (2, &[("eval/loss".to_owned(), 0.5)][..]));
        assert!(after("").is_empty());
    }
}
