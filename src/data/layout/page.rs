//! Pages: words with their boxes, checked and scaled as LayoutLMv2 takes them.

use std::path::PathBuf;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::fields::{as_text, text, unwrapped, wrong_value};
use crate::config::BoxUnits;
use crate::data::example::Page;
use crate::data::source::{Columns, Row};
use crate::error::{Error, Result};

/// A page's width and height in the model's units.
const EXTENT: u16 = 1000;

pub struct Words {
    image: PathBuf,
    pub words: Vec<String>,
    boxes: Vec<[u16; 4]>,
    /// The words whose boxes reached over the page's edge, for a message.
    pub clamped: Vec<String>,
}

impl Words {
    pub fn read(row: &Row, units: Option<BoxUnits>) -> Result<Self> {
        let columns = &row.columns;
        let listed = list::<Value>(columns, "words", "a list of words")?;
        let word = |(index, word)| as_text(&format!("words[{index}]"), Some(word));
        let words = listed.iter().enumerate().map(word).collect::<Result<Vec<_>>>()?;
        let given = list::<[f64; 4]>(columns, "boxes", "a list of [left, top, right, bottom]")?;
        if given.len() != words.len() {
            let cause = format!("there are {} `words` and {} `boxes`", words.len(), given.len());
            return Err(Error::input(cause, "give one box for each word"));
        }
        let (image, size) = image_of(row)?;
        let scale = |value: f64, axis: usize| match units {
            // This is the order of transformers' `normalize_box`, whose rounding decides a few positions.
            Some(BoxUnits::Pixels) => f64::from(EXTENT) * (value / f64::from(size[axis % 2])),
            _ => value,
        };
        let mut boxes = Vec::new();
        let mut clamped = Vec::new();
        for (index, (word, edges)) in words.iter().zip(given).enumerate() {
            let named = || format!("word {} ({word:?}) with the box {edges:?}", index + 1);
            if edges[2] < edges[0] || edges[3] < edges[1] {
                let hint = "a box is [left, top, right, bottom], counted from the page's top left corner";
                return Err(Error::input(format!("{} ends before it starts", named()), hint));
            }
            let scaled: [f64; 4] = std::array::from_fn(|axis| scale(edges[axis], axis));
            if !scaled.iter().all(|edge| (0.0..=f64::from(EXTENT)).contains(edge)) {
                clamped.push(named());
            }
            boxes.push(scaled.map(|edge| (edge as u16).min(EXTENT)));
        }
        Ok(Self { image, words, boxes, clamped })
    }

    /// Gives each token its word's box. Of the two that have no word, CLS is first and SEP last.
    pub fn spread(&self, word_of_token: &[Option<u32>]) -> Page {
        let boxes = word_of_token.iter().enumerate().map(|(at, word)| match word {
            Some(word) => self.boxes[*word as usize],
            None if at == 0 => [0; 4],
            None => [EXTENT; 4],
        });
        Page { image: self.image.clone(), boxes: boxes.collect() }
    }
}

fn list<T: DeserializeOwned>(columns: &Columns, name: &str, wanted: &str) -> Result<Vec<T>> {
    let given = columns.get(name);
    given
        .and_then(|given| Vec::deserialize(&*unwrapped(given)).ok())
        .ok_or_else(|| wrong_value(name, given, wanted))
}

/// The image's path, and its width and height.
pub fn image_of(row: &Row) -> Result<(PathBuf, [u32; 2])> {
    let path = row.location.folder().join(text(&row.columns, "image")?);
    let size = || image::ImageReader::open(&path)?.with_guessed_format()?.into_dimensions();
    let (width, height) = size().map_err(|cause| {
        let hint = "give a PNG or JPEG file; a relative path counts from the data file's folder";
        Error::input(format!("cannot read the image {}: {cause}", path.display()), hint)
    })?;
    Ok((path, [width, height]))
}

/// The boxes of a tokenized row.
pub fn token_boxes(columns: &Columns, tokens: usize) -> Result<Vec<[u16; 4]>> {
    let boxes = list::<[u16; 4]>(columns, "bbox", "a list of boxes from 0 to 1000")?;
    let is_valid = |[left, top, right, bottom]: &[u16; 4]| {
        left <= right && top <= bottom && *right.max(bottom) <= EXTENT
    };
    let cause = match boxes.iter().position(|edges| !is_valid(edges)) {
        Some(at) => format!("token {} has the box {:?}", at + 1, boxes[at]),
        None if boxes.len() != tokens => {
            format!("`bbox` has {} entries, and `input_ids` {tokens}", boxes.len())
        }
        None => return Ok(boxes),
    };
    Err(Error::input(cause, "give each token its [left, top, right, bottom], from 0 to 1000"))
}
