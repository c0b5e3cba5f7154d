//! One task of the forward pass.

use super::operand::{Operand, Product, Word};
use super::panel_matrix::PanelMatrix;
use super::softmax::{RunningSoftmax, repeated, scale_queries};
use super::task::{Block, Group, SWEPT_BLOCKS, Scorer, Scratch, Task};
use crate::cpu::{Isa, MatMut};

/// The task's results are the output and the logarithms of the softmaxes' denominators.
pub fn run<T: Word>(Task { group, mut blocks }: Task<2>) {
    let mut scratch = Scratch::<T>::default();
    let mut key_blocks = Vec::from_iter((0..group.key_blocks()).map(|_| None));
    for blocks in blocks.chunks_mut(SWEPT_BLOCKS) {
        let mut all =
            Vec::from_iter(blocks.iter().map(|(block, _)| Queries::new(&group, block, &mut scratch)));
        for (index, keys) in key_blocks.iter_mut().enumerate() {
            for queries in all.iter_mut().filter(|queries| queries.scorer.sees(index)) {
                let keys = keys.get_or_insert_with(|| Keys::new(&group, index, &mut scratch));
                queries.attend(group.isa, index, keys, &mut scratch);
            }
        }
        for (queries, (_, results)) in all.into_iter().zip(blocks) {
            queries.finish(group.isa, results, &mut scratch);
        }
    }
}

struct Keys<T: Word> {
    keys_transposed: Operand<T>,
    values: Operand<T>,
}

impl<T: Word> Keys<T> {
    fn new(group: &Group, index: usize, scratch: &mut Scratch<T>) -> Self {
        group.load_keys(&mut scratch.loaded, group.inputs.k, index);
        let keys_transposed = scratch.pack_loaded_transposed(group.isa);
        group.load_keys(&mut scratch.loaded, group.inputs.v, index);
        Self { keys_transposed, values: scratch.pack_loaded(group.isa) }
    }
}

struct Queries<'a, T: Word> {
    scorer: Scorer<'a, T>,
    softmax: RunningSoftmax,
    /// The weighted sums of the values so far, [channels, queries].
    sums: PanelMatrix,
}

impl<'a, T: Word> Queries<'a, T> {
    fn new(group: &Group<'a>, block: &Block, scratch: &mut Scratch<T>) -> Self {
        Self {
            scorer: Scorer::new(group, block, scratch),
            softmax: match group.spec.sinks {
                Some(sinks) => RunningSoftmax::after_sink(sinks[block.head]),
                None => RunningSoftmax::new(),
            },
            sums: PanelMatrix::zeros(group.spec.head_dim, block.queries.len()),
        }
    }

    fn attend(&mut self, isa: Isa, key_block: usize, keys: &Keys<T>, scratch: &mut Scratch<T>) {
        self.scorer.score(key_block, &keys.keys_transposed, scratch);
        let shrinks = self.softmax.absorb(isa, &mut scratch.scores);
        if shrinks != repeated(1.0) {
            scale_queries(isa, &mut self.sums, &shrinks);
        }
        self.scorer.drop_out(key_block, &mut scratch.scores);
        scratch.packed.pack(isa, &scratch.scores);
        Product { left: &keys.values, right: &scratch.packed }.add_to(isa, &mut self.sums);
    }

    fn finish(mut self, isa: Isa, [out, log_sums]: &mut [MatMut; 2], scratch: &mut Scratch<T>) {
        let count = out.rows();
        scale_queries(isa, &mut self.sums, &self.softmax.normalizers(count));
        scratch.transposed.transpose(isa, &self.sums);
        scratch.transposed.store(isa, out, 1.0);
        for query in 0..count {
            log_sums.row(query)[0] = self.softmax.log_sum(query);
        }
    }
}
