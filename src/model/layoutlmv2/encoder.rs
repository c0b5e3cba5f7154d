//! LayoutLMv2's frozen weights, which turn boxes and images into embeddings and attention biases.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use candle_core::{D, Device::Cpu, Tensor};

use super::backbone::Conv;
use super::page_image;
use super::reader::Reader;
use super::relative::RelativeBias;
use super::resnet::ResNet;
use super::shape::{NORM, POSITIONS, PROJECTION, PageShape, SEGMENT, table_names};
use crate::error::Result;
use crate::files::tensors::TensorFiles;
use peft_kernels::random::Key;

pub struct PageEncoder {
    pub(super) shape: PageShape,
    /// A hash of the weights.
    pub fingerprint: u64,
    /// They are in the order of [`table_names`].
    pub(super) tables: Vec<Tensor>,
    pub(super) biases: Vec<RelativeBias>,
    backbone: ResNet<Conv>,
    /// [hidden, channels]
    projection: Tensor,
    /// [cells, hidden]: what is the same in the visual tokens of every page.
    cell_embeddings: Tensor,
    norm: [Tensor; 2],
    /// The backbone's output for each image so far. It is a third the size of the tokens.
    features: Mutex<HashMap<PathBuf, Tensor>>,
}

impl PageEncoder {
    /// `files` have been checked against `shape`.
    pub fn load(shape: &PageShape, files: &TensorFiles) -> Result<Self> {
        let mut reader = Reader { files, fingerprint: Key::new(0) };
        let tables = table_names().iter().map(|name| reader.read(name)).collect::<Result<Vec<_>>>()?;
        let mut biases = Vec::new();
        for &buckets in &shape.biases {
            let weights = reader.read(&buckets.tensor())?.flatten_all()?.to_vec1()?;
            biases.push(RelativeBias { buckets, weights });
        }
        let [projection, mut offset] = reader.weight_and_bias(PROJECTION)?;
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
            norm: reader.weight_and_bias(NORM)?,
            features: Mutex::default(),
            fingerprint: reader.fingerprint.bits(),
        })
    }

    /// [cells, channels]
    pub(super) fn features(&self, image: &Path) -> Result<Tensor> {
        let kept = || self.features.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(features) = kept().get(image) {
            return Ok(features.clone());
        }
        let features = self.backbone.features(page_image::read(image)?, self.shape.grid)?;
        kept().insert(image.to_owned(), features.clone());
        Ok(features)
    }

    /// [cells, hidden], before dropout.
    pub(super) fn visual_tokens(&self, image: &Path) -> Result<Tensor> {
        let x = (self.features(image)?.matmul(&self.projection.t()?)? + &self.cell_embeddings)?;
        let x = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        let spread = (x.sqr()?.mean_keepdim(D::Minus1)? + self.shape.norm_epsilon)?.sqrt()?;
        Ok(x.broadcast_div(&spread)?.broadcast_mul(&self.norm[0])?.broadcast_add(&self.norm[1])?)
    }

    /// One row's [heads, queries, keys].
    pub(super) fn attention_bias(&self, positions: &[u32], boxes: &[[u16; 4]]) -> Vec<f32> {
        let mut bias = vec![0.0; self.shape.heads * positions.len().pow(2)];
        for relative in &self.biases {
            relative.add_to(&mut bias, positions, boxes);
        }
        bias
    }
}

/// [boxes, hidden]: each box's four edges, its height and its width, side by side.
pub(super) fn embed_boxes(tables: &[Tensor], boxes: &[[u16; 4]]) -> Result<Tensor> {
    let measures = |&[left, top, right, bottom]: &[u16; 4]| {
        [left, top, right, bottom, bottom.saturating_sub(top), right.saturating_sub(left)]
    };
    let parts = [0, 1, 0, 1, 2, 3].into_iter().enumerate().map(|(measure, table)| {
        let rows = boxes.iter().map(|edges| u32::from(measures(edges)[measure]));
        tables[table].index_select(&Tensor::from_iter(rows, &Cpu)?, 0)
    });
    Ok(Tensor::cat(&parts.collect::<candle_core::Result<Vec<_>>>()?, 1)?)
}
