//! What `config.json` says about LayoutLMv2 beyond BERT, and the tensors that follow from it.

use serde::Deserialize;
use serde_json::Value;

use super::page_image::SIDE;
use super::relative::{Axis, Buckets};
use super::resnet::{ConvShape, ResNet};
use crate::error::Result;
use crate::model::config_json::invalid;

pub const POSITIONS: &str = "layoutlmv2.embeddings.position_embeddings.weight";
pub const PROJECTION: &str = "layoutlmv2.visual_proj";
pub const NORM: &str = "layoutlmv2.visual_LayerNorm";
pub const SEGMENT: &str = "layoutlmv2.visual_segment_embedding";
/// A box's edges run from 0 to this.
const PAGE_UNITS: usize = 1000;

/// The tables of x, y, height and width.
pub fn table_names() -> [String; 4] {
    ["x", "y", "h", "w"].map(|name| format!("layoutlmv2.embeddings.{name}_position_embeddings.weight"))
}

/// The fused layer has no bias of its own. These are the names of the queries' and the values' biases beside it.
pub fn fused_biases(path: &str) -> Option<[String; 2]> {
    let parent = path.strip_suffix("qkv_linear")?;
    Some([format!("{parent}q_bias"), format!("{parent}v_bias")])
}

#[derive(Deserialize)]
#[serde(default)]
struct Stored {
    hidden_size: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    layer_norm_eps: f64,
    max_2d_position_embeddings: usize,
    coordinate_size: u16,
    shape_size: u16,
    image_feature_pool_shape: Vec<u16>,
    has_visual_segment_embedding: bool,
    has_relative_attention_bias: bool,
    rel_pos_bins: usize,
    max_rel_pos: usize,
    has_spatial_attention_bias: bool,
    rel_2d_pos_bins: usize,
    max_rel_2d_pos: usize,
}

impl Default for Stored {
    fn default() -> Self {
        Self {
            hidden_size: 768,
            num_attention_heads: 12,
            max_position_embeddings: 512,
            layer_norm_eps: 1e-12,
            max_2d_position_embeddings: 1024,
            coordinate_size: 128,
            shape_size: 128,
            image_feature_pool_shape: vec![7, 7, 256],
            has_visual_segment_embedding: false,
            has_relative_attention_bias: true,
            rel_pos_bins: 32,
            max_rel_pos: 128,
            has_spatial_attention_bias: true,
            rel_2d_pos_bins: 64,
            max_rel_2d_pos: 256,
        }
    }
}

impl Stored {
    fn grid(&self, channels: usize) -> Result<[usize; 2]> {
        let given: Vec<usize> = self.image_feature_pool_shape.iter().map(|size| usize::from(*size)).collect();
        match given[..] {
            [rows, columns, ref rest @ ..]
                if (rest.is_empty() || rest == [channels])
                    && rows.max(columns) <= SIDE
                    && (1..=self.max_position_embeddings).contains(&(rows * columns)) =>
            {
                Ok([rows, columns])
            }
            _ => Err(invalid(format!("`image_feature_pool_shape` = {given:?} does not fit the model"))),
        }
    }

    fn biases(&self) -> Result<Vec<Buckets>> {
        let in_text = Buckets { axis: Axis::Order, count: self.rel_pos_bins, max_distance: self.max_rel_pos };
        let on_page = |axis| Buckets { axis, count: self.rel_2d_pos_bins, max_distance: self.max_rel_2d_pos };
        let mut biases = Vec::from_iter(self.has_relative_attention_bias.then_some(in_text));
        if self.has_spatial_attention_bias {
            biases.extend([Axis::Left, Axis::Bottom].map(on_page));
        }
        if biases.iter().any(|buckets| !(1..buckets.max_distance).contains(&(buckets.count / 4))) {
            return Err(invalid("`rel_pos_bins` or `rel_2d_pos_bins` does not fit its greatest distance"));
        }
        Ok(biases)
    }
}

#[derive(Debug, Clone)]
pub struct PageShape {
    pub(super) hidden: usize,
    pub(super) heads: usize,
    pub(super) norm_epsilon: f64,
    pub(super) backbone: ResNet<ConvShape>,
    /// The rows and columns of cells, each of which becomes a visual token.
    pub(super) grid: [usize; 2],
    pub(super) biases: Vec<Buckets>,
    pub(super) has_segment: bool,
    table_rows: usize,
    /// They are in the order of [`table_names`].
    table_widths: [usize; 4],
}

impl PageShape {
    pub fn parse(config: &Value) -> Result<Self> {
        let stored = Stored::deserialize(config).map_err(invalid)?;
        let backbone = ResNet::parse(config)?;
        let [edge, extent] = [stored.coordinate_size, stored.shape_size].map(usize::from);
        if 4 * edge + 2 * extent != stored.hidden_size {
            return Err(invalid("4 × `coordinate_size` + 2 × `shape_size` is not `hidden_size`"));
        }
        if stored.max_2d_position_embeddings <= PAGE_UNITS {
            return Err(invalid(format!("`max_2d_position_embeddings` leaves no room for {PAGE_UNITS}")));
        }
        Ok(Self {
            hidden: stored.hidden_size,
            heads: stored.num_attention_heads,
            norm_epsilon: stored.layer_norm_eps,
            grid: stored.grid(backbone.channels())?,
            backbone,
            biases: stored.biases()?,
            has_segment: stored.has_visual_segment_embedding,
            table_rows: stored.max_2d_position_embeddings,
            table_widths: [edge, edge, extent, extent],
        })
    }

    /// How many visual tokens follow a page's words.
    pub fn cells(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// The visual tokens' boxes, row by row.
    pub(super) fn cell_boxes(&self) -> impl Iterator<Item = [u16; 4]> {
        let [rows, columns] = self.grid;
        let edge = |index: usize, count: usize| (PAGE_UNITS * index / count) as u16;
        (0..self.cells()).map(move |cell| (cell / columns, cell % columns)).map(move |(row, column)| {
            [edge(column, columns), edge(row, rows), edge(column + 1, columns), edge(row + 1, rows)]
        })
    }

    /// The name and shape of every tensor that BERT lacks.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let tables =
            table_names().into_iter().zip(self.table_widths.map(|width| vec![self.table_rows, width]));
        let biases = self.biases.iter().map(|buckets| (buckets.tensor(), vec![self.heads, buckets.count]));
        let vectors = [format!("{PROJECTION}.bias"), format!("{NORM}.weight"), format!("{NORM}.bias")];
        let vectors = vectors.into_iter().chain(self.has_segment.then(|| SEGMENT.to_owned()));
        (tables.chain(biases).chain(vectors.map(|name| (name, vec![self.hidden]))))
            .chain([(format!("{PROJECTION}.weight"), vec![self.hidden, self.backbone.channels()])])
            .chain(self.backbone.tensors())
            .collect()
    }
}
