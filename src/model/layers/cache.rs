//! What the blocks keep of earlier tokens while text is generated.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use peft_kernels::{PageLayout, Segment};

use crate::error::Result;
use crate::model::architecture::Architecture;
use crate::model::parts::{Layer, Mixer};
use crate::ops::{Decoding, Device, KvPages, Value};
use crate::placement::Placement;

/// The keys and values of all texts. A token has the same slot in every block.
pub struct KvCache {
    /// A block that has no attention, or that reads the pages of its lender, has none.
    blocks: Vec<Option<KvPages>>,
}

impl KvCache {
    /// It has one page.
    pub fn new(architecture: &Architecture, placement: &Placement) -> Result<Self> {
        let mut blocks = Vec::new();
        for (block, layer) in architecture.layers.iter().enumerate() {
            let device = placement.stage(block);
            let mut pages = None;
            if let Some(attention) = layer.attention()
                && !attention.lender().is_some_and(|lender| placement.stage(lender).is(device))
            {
                let layout = PageLayout { kv_heads: attention.kv_heads, head_dim: attention.head_dim };
                pages = Some(KvPages::new(device, layout)?);
            }
            blocks.push(pages);
        }
        Ok(Self { blocks })
    }

    /// What one more page takes on `device`.
    pub fn page_bytes_on(&self, device: &Device) -> usize {
        self.blocks.iter().flatten().filter(|pages| pages.device().is(device)).map(KvPages::page_bytes).sum()
    }

    pub fn grow_to(&mut self, pages: usize) -> Result<()> {
        self.blocks.iter_mut().flatten().try_for_each(|block| block.grow_to(pages))
    }

    pub(super) fn pages_of(&self, block: usize) -> Option<&KvPages> {
        self.blocks[block].as_ref()
    }
}

/// What the convolutions and recurrences have kept of one text. Each block's list is empty before the first token.
pub struct States(Vec<Mutex<Vec<Value>>>);

impl States {
    pub fn new(architecture: &Architecture) -> Self {
        Self((0..architecture.blocks()).map(|_| Mutex::default()).collect())
    }

    /// What one text's states take on `device`. The convolutions' few rows do not count.
    pub fn bytes_on(architecture: &Architecture, placement: &Placement, device: &Device) -> usize {
        let bytes_of = |(block, layer): (usize, &Layer)| match &layer.mixer {
            Mixer::DeltaNet(net) if placement.stage(block).is(device) => 4 * net.value_width() * net.key_dim,
            _ => 0,
        };
        architecture.layers.iter().enumerate().map(bytes_of).sum()
    }

    pub fn copied(&self) -> Result<Self> {
        let copy_of = |block| self.of(block).iter().map(Value::copied).collect::<Result<_>>().map(Mutex::new);
        (0..self.0.len()).map(copy_of).collect::<Result<_>>().map(Self)
    }

    fn of(&self, block: usize) -> MutexGuard<'_, Vec<Value>> {
        self.0[block].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Each segment of a pass continues one text, and is added to what is kept of it.
pub struct Cache<'a> {
    pub decoding: &'a Decoding,
    pub keys: &'a KvCache,
    /// The segments' parents and keys are ranges of these.
    pub slots: &'a [u32],
    /// Those of each segment's text.
    pub states: Vec<&'a States>,
}

impl Cache<'_> {
    /// Joins the results of `advance`, which gets each segment's rows and what `block` has kept of its text.
    pub(super) fn continue_each(
        &self,
        block: usize,
        segments: &[Segment],
        mut advance: impl FnMut(Range<usize>, &mut Vec<Value>) -> Result<Value>,
    ) -> Result<Value> {
        let mut parts = Vec::new();
        for (segment, states) in segments.iter().zip(&self.states) {
            parts.push(advance(segment.queries.clone(), &mut states.of(block))?);
        }
        Value::concatenated(&Vec::from_iter(&parts))
    }
}
