//! The files as a whole are tested in `tests/cli/gguf.rs`, and in the real programs by `scripts/check_gguf.py`.

use candle_core::quantized::GgmlDType::{self, *};
use candle_core::quantized::gguf_file::Content;
use candle_core::{Device::Cpu, Tensor};

use super::container::{self, Entry, Metadata};
use super::template::{Frame, Turn};
use crate::testing::{assert_close, noise};

#[test]
fn candle_reads_back_every_type() {
    // With the share of the largest value that each may be off by.
    let types: [(GgmlDType, f32); 8] = [
        (F32, 0.0),
        (F16, 5e-4),
        (BF16, 4e-3),
        (Q8_0, 5e-3),
        (Q6K, 0.04),
        (Q5K, 0.08),
        (Q4K, 0.14),
        (Q4_0, 0.14),
    ];
    // More than one thread's piece, and some blocks of zeros.
    let (shape, mut values) = (vec![259, 256], noise(1, 259 * 256));
    values[..512].fill(0.0);
    let entry = |(dtype, _)| Entry { name: format!("{dtype:?}"), shape: shape.clone(), dtype };
    let (folder, mut metadata) = (tempfile::tempdir().unwrap(), Metadata::default());
    metadata.set("texts", vec!["a", "é"]);
    let path = folder.path().join("a.gguf");
    container::write(&path, &metadata, &types.map(entry), |_| Ok(Tensor::new(&values[..], &Cpu)?)).unwrap();

    let mut file = std::fs::File::open(path).unwrap();
    let content = Content::read(&mut file).unwrap();
    assert_eq!(content.metadata["texts"].to_vec().unwrap()[1].to_string().unwrap(), "é");
    let largest = values.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    for (dtype, share) in types {
        let stored = content.tensor(&mut file, &format!("{dtype:?}"), &Cpu).unwrap();
        assert_eq!((stored.dtype(), stored.shape().dims()), (dtype, &shape[..]));
        let got = stored.dequantize(&Cpu).unwrap().flatten_all().unwrap().to_vec1().unwrap();
        assert_close(&got, &values, share * largest);
    }
}

#[test]
fn a_value_that_does_not_fit_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    for (dtype, value) in [(F16, 7e4), (Q8_0, f32::INFINITY), (F32, f32::NAN)] {
        let entries = [Entry { name: "a".to_owned(), shape: vec![1, 32], dtype }];
        let produce = |_| Ok(Tensor::new(&[value; 32], &Cpu)?);
        let error = container::write(&folder.path().join("a.gguf"), &Metadata::default(), &entries, produce);
        assert!(error.is_err_and(|error| error.cause().contains("not finite")));
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_template_that_does_more_than_frame_its_turns_is_noticed() {
    let difference = |write: fn(usize, &Turn) -> String| {
        let render =
            |turns: &[Turn]| Ok(turns.iter().enumerate().map(|(at, turn)| write(at, turn)).collect());
        Frame::derive(&render).unwrap().first_difference(&render)
    };
    assert_eq!(difference(|_, (role, text)| format!("<{role}>{text};")), None);
    assert_eq!(difference(|_, (role, text)| format!("<{role}>{};", text.trim())), None);
    assert_eq!(difference(|at, (role, text)| format!("<{role}{at}>{text};")), Some("several turns"));
    let escaping = difference(|_, (role, text)| format!("<{role}>{};", text.replace('&', "&amp;")));
    assert_eq!(escaping, Some("messages with white space or markup"));
}
