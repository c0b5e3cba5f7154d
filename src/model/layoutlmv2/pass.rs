//! A batch of pages on its way through the model. Each segment is a page's words, and then its visual tokens.

use std::ops::Range;
use std::path::Path;

use candle_core::{DType, Device::Cpu, Tensor};

use super::encoder::{PageEncoder, embed_boxes};
use super::shape::PageShape;
use crate::error::{Error, Result};
use crate::model::input::Input;
use crate::ops::{self, Tape, Value, Var};
use peft_kernels::random::Key;
use peft_kernels::{Dropout, Segment};

impl PageShape {
    /// The classifier sees a page's first token, and the mean of its visual tokens before and after the blocks.
    pub const SUMMARY_PARTS: usize = 3;

    /// Makes a page of the last segment, whose words have `boxes`. `dropout` is its row's key.
    pub fn complete(&self, input: &mut Input, image: &Path, boxes: &[[u16; 4]], dropout: Option<Key>) {
        let cells = 0..self.cells();
        let end = input.tokens.len() + self.cells();
        // Their embeddings are replaced, so any token will do.
        input.tokens.resize(end, 0);
        input.token_types.resize(end, 0);
        input.row_lengths.resize(end, boxes.len() as u32);
        input.positions.extend(cells.clone().map(|cell| cell as u32));
        input.boxes.extend(boxes.iter().copied().chain(self.cell_boxes()));
        input.images.push(image.to_owned());
        if let Some(key) = dropout {
            input.dropout_keys.extend(cells.map(|cell| key.with((boxes.len() + cell) as u64).bits() as u32));
        }
        if let Some(segment) = input.segments.last_mut() {
            segment.queries.end = end;
            segment.keys.end = end;
        }
    }
}

pub struct PagePass<'a> {
    pages: &'a PageEncoder,
    input: &'a Input,
    /// [tokens, hidden], with zeros for the words.
    visual: Tensor,
    /// Each page has one, if the model has relative biases.
    pub attention_bias: Option<Vec<Vec<f32>>>,
}

impl<'a> PagePass<'a> {
    pub fn new(pages: &'a PageEncoder, input: &'a Input) -> Result<Self> {
        if input.images.len() != input.segments.len() || input.boxes.len() != input.tokens.len() {
            return Err(Error::failure("a row is not a page"));
        }
        let mut parts = Vec::new();
        for (segment, image) in input.segments.iter().zip(&input.images) {
            let words = segment.queries.len() - pages.shape.cells();
            parts.push(Tensor::zeros((words, pages.shape.hidden), DType::F32, &Cpu)?);
            parts.push(pages.visual_tokens(image)?);
        }
        let bias = |Segment { keys, .. }: &Segment| {
            pages.attention_bias(&input.positions[keys.clone()], &input.boxes[keys.clone()])
        };
        let attention_bias = (!pages.biases.is_empty()).then(|| input.segments.iter().map(bias).collect());
        Ok(Self { pages, input, visual: Tensor::cat(&parts, 0)?, attention_bias })
    }

    /// The positions of each page's visual tokens.
    fn cells(&self) -> impl Iterator<Item = Range<usize>> {
        let ends = self.input.segments.iter().map(|segment| segment.queries.end);
        ends.map(|end| end - self.pages.shape.cells()..end)
    }

    /// [tokens, hidden], to add to the words' embeddings before their norm.
    pub fn box_embeddings(&self) -> Result<Tensor> {
        embed_boxes(&self.pages.tables, &self.input.boxes)
    }

    /// Puts the visual tokens in their places among the `words`.
    pub fn insert_visual_tokens(&self, tape: &mut Tape, words: &Var) -> Result<Var> {
        let mut is_word = vec![true; self.input.tokens.len()];
        for cells in self.cells() {
            is_word[cells].fill(false);
        }
        let visual = Var::constant(Value::activations(words.value.device(), &self.visual)?);
        let words = ops::mask_rows(tape, words, &is_word)?;
        ops::add(tape, &words, &visual)
    }

    /// The classifier's input, [pages, 3 × hidden], from the last block's `output`. `dropout` is the embeddings'.
    pub fn summarize<'t>(
        &self,
        tape: &mut Tape<'t>,
        output: &Var,
        dropout: Option<Dropout<'t>>,
    ) -> Result<Var> {
        let visual = Var::constant(Value::activations(output.value.device(), &self.visual)?);
        let initial = ops::dropout(tape, visual, dropout)?;
        let firsts =
            self.input.segments.iter().map(|segment| segment.queries.start..segment.queries.start + 1);
        let of_output: Vec<_> =
            firsts.zip(self.cells()).flat_map(|(first, cells)| [first, 0..0, cells]).collect();
        let of_initial: Vec<_> = self.cells().flat_map(|cells| [0..0, cells, 0..0]).collect();
        let parts = [ops::mean_rows(tape, output, &of_output)?, ops::mean_rows(tape, &initial, &of_initial)?];
        let summary = ops::add(tape, &parts[0], &parts[1])?;
        ops::reshape(
            tape,
            &summary,
            [self.input.images.len(), PageShape::SUMMARY_PARTS * self.pages.shape.hidden],
        )
    }
}
