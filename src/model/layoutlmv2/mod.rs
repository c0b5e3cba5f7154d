//! What LayoutLMv2 adds to BERT: where each word lies, and tokens made of the page's image.
//!
//! All of it is frozen and comes before the first block, so it is computed on the host.

mod backbone;
mod pass;
mod picture;
mod relative;
mod resnet;
mod shape;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use candle_core::{D, DType, Device::Cpu, Tensor};

use self::backbone::Conv;
pub use self::pass::PagePass;
pub use self::picture::check_preprocessor;
use self::relative::RelativeBias;
use self::resnet::ResNet;
pub use self::shape::PageShape;
use self::shape::{NORM, POSITIONS, PROJECTION, SEGMENT, table_names};
use crate::error::Result;
use crate::files::tensors::{TensorFiles, Tensors};
use peft_kernels::random::Key;

struct Reader<'a> {
    files: &'a TensorFiles,
    fingerprint: Key,
}

impl Reader<'_> {
    fn read(&mut self, name: &str) -> Result<Tensor> {
        let (tensor, hash) = self.files.read_hashed(name)?;
        self.fingerprint = self.fingerprint.with(hash);
        Ok(tensor.to_dtype(DType::F32)?)
    }

    /// The weight and the bias of the module at `path`.
    fn pair(&mut self, path: &str) -> Result<[Tensor; 2]> {
        Ok([self.read(&format!("{path}.weight"))?, self.read(&format!("{path}.bias"))?])
    }
}

pub struct Pages {
    shape: PageShape,
    /// A hash of the weights.
    pub fingerprint: u64,
    /// In the order of [`table_names`].
    tables: Vec<Tensor>,
    biases: Vec<RelativeBias>,
    backbone: ResNet<Conv>,
    /// [hidden, channels]
    projection: Tensor,
    /// [cells, hidden]: what is the same in the visual tokens of every page.
    cell_embeddings: Tensor,
    norm: [Tensor; 2],
    /// The backbone's output for each image so far. It is a third the size of the tokens.
    features: Mutex<HashMap<PathBuf, Tensor>>,
}

impl Pages {
    /// `files` have been checked against `shape`.
    pub fn load(shape: &PageShape, files: &TensorFiles) -> Result<Self> {
        let mut reader = Reader { files, fingerprint: Key::new(0) };
        let tables = table_names().iter().map(|name| reader.read(name)).collect::<Result<Vec<_>>>()?;
        let mut biases = Vec::new();
        for &buckets in &shape.biases {
            let weights = reader.read(&buckets.tensor())?.flatten_all()?.to_vec1()?;
            biases.push(RelativeBias { buckets, weights });
        }
        let [projection, mut offset] = reader.pair(PROJECTION)?;
        if shape.has_segment {
            offset = (offset + reader.read(SEGMENT)?)?;
        }
        let places = embed_boxes(&tables, &shape.cell_boxes().collect::<Vec<_>>())?;
        let positions = reader.read(POSITIONS)?.narrow(0, 0, shape.cells())?;
        Ok(Self {
            shape: shape.clone(),
            tables,
            biases,
            backbone: shape.backbone.map(&mut |conv| Conv::load(&mut reader, conv))?,
            projection,
            cell_embeddings: (places + positions)?.broadcast_add(&offset)?,
            norm: reader.pair(NORM)?,
            features: Mutex::default(),
            fingerprint: reader.fingerprint.bits(),
        })
    }

    /// [cells, channels]
    fn features(&self, image: &Path) -> Result<Tensor> {
        let kept = || self.features.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(features) = kept().get(image) {
            return Ok(features.clone());
        }
        let features = self.backbone.features(picture::read(image)?, self.shape.grid)?;
        kept().insert(image.to_owned(), features.clone());
        Ok(features)
    }

    /// [cells, hidden], before dropout.
    fn visual_tokens(&self, image: &Path) -> Result<Tensor> {
        let x = (self.features(image)?.matmul(&self.projection.t()?)? + &self.cell_embeddings)?;
        let x = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        let spread = (x.sqr()?.mean_keepdim(D::Minus1)? + self.shape.norm_epsilon)?.sqrt()?;
        Ok(x.broadcast_div(&spread)?.broadcast_mul(&self.norm[0])?.broadcast_add(&self.norm[1])?)
    }

    /// One row's [heads, queries, keys].
    fn attention_bias(&self, positions: &[u32], boxes: &[[u16; 4]]) -> Vec<f32> {
        let mut bias = vec![0.0; self.shape.heads * positions.len().pow(2)];
        self.biases.iter().for_each(|relative| relative.add_to(&mut bias, positions, boxes));
        bias
    }
}

/// [boxes, hidden]: each box's four edges, its height and its width, side by side.
fn embed_boxes(tables: &[Tensor], boxes: &[[u16; 4]]) -> Result<Tensor> {
    let measures = |&[left, top, right, bottom]: &[u16; 4]| {
        [left, top, right, bottom, bottom.saturating_sub(top), right.saturating_sub(left)]
    };
    let parts = [0, 1, 0, 1, 2, 3].into_iter().enumerate().map(|(measure, table)| {
        let rows = boxes.iter().map(|edges| u32::from(measures(edges)[measure]));
        tables[table].index_select(&Tensor::from_iter(rows, &Cpu)?, 0)
    });
    Ok(Tensor::cat(&parts.collect::<candle_core::Result<Vec<_>>>()?, 1)?)
}
