//! Takes many texts through the model together, and decides which tokens each pass has.
//!
//! A token's logits depend on neither its neighbours nor the passes. So a text may start from another's cache, wait
//! for room, or lose its cache and be computed again, and its answer stays the same.

use std::collections::VecDeque;

use peft_kernels::Segment;
use peft_kernels::cpu::delta_rule::CHUNK;

use super::pages::{Pages, free_bytes};
use super::sequence::Sequence;
use crate::adapter::Adapter;
use crate::error::Result;
use crate::model::{Cache, Input, Model, Pass, States};
use crate::ops::{Decoding, Device, Value};

/// The default number of rows, and the prompts' tokens in a pass. On a CPU, more of those would overflow its caches.
const ON_A_CPU: Sizes = Sizes { rows: 16, pass_tokens: 128 };
const ON_GPUS: Sizes = Sizes { rows: 64, pass_tokens: 512 };
/// No pass of the default batch has more tokens than this.
pub const MOST_PASS_TOKENS: usize = ON_GPUS.pass_tokens + ON_GPUS.rows;
/// The delta rule rounds by where its input is cut, so a recurrent model's prompt is always cut at multiples of this.
const RECURRENT_PIECE: usize = 2 * CHUNK;

#[derive(Clone, Copy)]
struct Sizes {
    rows: usize,
    pass_tokens: usize,
}

/// A later row has a larger one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowId(u64);

/// What comes after the last token of some rows.
pub struct Logits {
    pub rows: Vec<RowId>,
    /// A row for each, before any cap.
    pub values: Value,
}

pub struct Engine<'a> {
    model: &'a Model,
    sizes: Sizes,
    is_recurrent: bool,
    decoding: Decoding,
    pub pages: Pages,
    /// The oldest comes first.
    rows: Vec<(RowId, Sequence<'a>)>,
    /// Finished texts, from which new ones may start until their pages are needed.
    finished: VecDeque<Sequence<'a>>,
    /// Whether the cache has run out since a row last ended. No row begins then.
    is_short_of_pages: bool,
    started: u64,
    /// The tokens that have gone through the model.
    #[cfg(test)]
    pub computed_tokens: usize,
}

impl<'a> Engine<'a> {
    /// It has up to `batch_size` rows at once, or fewer if their recurrent states would take a quarter of a device.
    pub fn new(model: &'a Model, batch_size: Option<usize>) -> Result<Self> {
        let Model { architecture, placement, .. } = model;
        let usual = if placement.devices.iter().all(Device::is_gpu) { ON_GPUS } else { ON_A_CPU };
        let rows_on =
            |device| (free_bytes(device) / 4).checked_div(States::bytes_on(architecture, placement, device));
        let rows =
            placement.devices.iter().filter_map(rows_on).fold(batch_size.unwrap_or(usual.rows), usize::min);
        Ok(Self {
            model,
            sizes: Sizes { rows: rows.max(1), ..usual },
            is_recurrent: architecture.layers.iter().any(|layer| layer.attention().is_none()),
            decoding: Decoding::default(),
            pages: Pages::new(model)?,
            rows: Vec::new(),
            finished: VecDeque::new(),
            is_short_of_pages: false,
            started: 0,
            #[cfg(test)]
            computed_tokens: 0,
        })
    }

    pub fn has_room(&self) -> bool {
        self.rows.len() < self.sizes.rows
    }

    /// The prompt has passed `Architecture::check_prompt`.
    pub fn start(&mut self, adapter: Option<&'a Adapter>, prompt: Vec<u32>) -> RowId {
        let id = RowId(self.started);
        self.started += 1;
        self.rows.push((id, Sequence::new(&self.model.architecture, adapter, prompt)));
        id
    }

    /// Goes on with `token`, once the row has had its logits.
    pub fn push(&mut self, id: RowId, token: u32) {
        let architecture = &self.model.architecture;
        let Some((_, row)) = self.rows.iter_mut().find(|(other, _)| *other == id) else { return };
        row.tokens.push(token);
        // Where LongRoPE changes its frequencies, all keys change.
        if architecture.ropes.iter().any(|rope| rope.long_from() == Some(row.tokens.len())) {
            row.forget(architecture, &mut self.pages);
        }
    }

    pub fn end(&mut self, id: RowId) {
        let Some(index) = self.rows.iter().position(|(other, _)| *other == id) else { return };
        self.finished.push_back(self.rows.remove(index).1);
        self.is_short_of_pages = false;
        if self.is_recurrent || self.finished.len() > self.sizes.rows {
            self.forget_finished();
        }
    }

    /// Runs one pass for each adapter that has rows. After an error, the engine is of no more use.
    pub fn step(&mut self) -> Result<Vec<Logits>> {
        let mut adapters = Vec::new();
        for (_, row) in &self.rows {
            if !adapters.iter().any(|adapter| row.has_adapter(*adapter)) {
                adapters.push(row.adapter);
            }
        }
        if self.is_recurrent {
            self.copy_states_to_twins()?;
        }
        let mut results = Vec::new();
        for adapter in adapters {
            let pieces = self.schedule(adapter)?;
            results.extend(self.run(adapter, &pieces)?);
        }
        self.model.placement.devices.iter().for_each(Device::trim);
        Ok(results)
    }

    /// Returns each row's index with its number of tokens, which have their slots.
    fn schedule(&mut self, adapter: Option<&Adapter>) -> Result<Vec<(usize, usize)>> {
        let mut tokens_left = self.sizes.pass_tokens;
        let mut pieces = Vec::new();
        for index in 0..self.rows.len() {
            if !self.rows[index].1.has_adapter(adapter) {
                continue;
            }
            if self.rows[index].1.slots.is_empty() && (tokens_left == 0 || !self.begin(index)) {
                continue;
            }
            let count = self.piece_len(&self.rows[index].1, tokens_left);
            if count > 0 && self.find_slots(index, count)? {
                pieces.push((index, count));
                // Rows that take one token never wait for prompts.
                if count > 1 {
                    tokens_left = tokens_left.saturating_sub(count);
                }
            }
        }
        Ok(pieces)
    }

    fn piece_len(&self, row: &Sequence, tokens_left: usize) -> usize {
        let missing = row.tokens.len() - row.slots.len();
        if !self.is_recurrent {
            return if missing == 1 { 1 } else { missing.min(tokens_left) };
        }
        match (row.prompt_len - 1).saturating_sub(row.slots.len()) {
            0 => missing.min(1),
            _ if tokens_left == 0 => 0,
            before_last => before_last.min(RECURRENT_PIECE),
        }
    }

    /// Gives a row that has nothing in the cache the longest start that is there. It is false if the row must wait.
    fn begin(&mut self, index: usize) -> bool {
        if self.is_short_of_pages && index > 0 {
            return false;
        }
        let row = &self.rows[index].1;
        let is_alike = |other: &&Sequence| other.computes_like(row, &self.model.architecture);
        if self.is_recurrent {
            let mut earlier = self.rows[..index].iter().map(|(_, other)| other).filter(is_alike);
            return !earlier
                .any(|other| other.prompt() == row.prompt() && other.slots.len() < other.prompt_len);
        }
        let others = self.rows.iter().map(|(_, other)| other).chain(&self.finished).filter(is_alike);
        let longest = others.map(|other| row.start_in(other)).max_by_key(|slots| slots.len());
        let slots = longest.unwrap_or_default().to_vec();
        self.rows[index].1.adopt(slots, &mut self.pages);
        true
    }

    /// A recurrent state exists only at its text's end. So only whole prompts are shared, just before their last token.
    fn copy_states_to_twins(&mut self) -> Result<()> {
        for index in 0..self.rows.len() {
            let row = &self.rows[index].1;
            let is_ready = |other: &&Sequence| {
                other.slots.len() + 1 == other.prompt_len
                    && other.prompt() == row.prompt()
                    && other.computes_like(row, &self.model.architecture)
            };
            if row.slots.is_empty()
                && let Some(twin) = self.rows[..index].iter().map(|(_, other)| other).find(is_ready)
            {
                let states = twin.states.copied()?;
                let slots = twin.slots.clone();
                let row = &mut self.rows[index].1;
                row.states = states;
                row.adopt(slots, &mut self.pages);
            }
        }
        Ok(())
    }

    /// Gives a row slots for `count` more tokens. It is false if the row must wait, which the oldest never does.
    fn find_slots(&mut self, index: usize, count: usize) -> Result<bool> {
        let mut taken = Vec::new();
        while taken.len() < self.rows[index].1.pages_for(count) {
            if let Some(page) = self.pages.take_free() {
                taken.push(page);
            } else if !self.free_a_page_for(index)? {
                taken.into_iter().for_each(|page| self.pages.release(page));
                return Ok(false);
            }
        }
        self.rows[index].1.add_slots(count, taken);
        Ok(true)
    }

    /// Takes the next step towards a free page, if the row at `index` has the right to one.
    fn free_a_page_for(&mut self, index: usize) -> Result<bool> {
        if self.forget_finished() {
            return Ok(true);
        }
        if !self.pages.is_within_budget() {
            self.is_short_of_pages = true;
            if let Some((_, newest)) =
                self.rows[index + 1..].iter_mut().rfind(|(_, row)| !row.slots.is_empty())
            {
                newest.forget(&self.model.architecture, &mut self.pages);
                return Ok(true);
            }
            if index > 0 {
                return Ok(false);
            }
        }
        self.pages.grow().map_err(|error| error.at("the KV cache cannot grow"))?;
        Ok(true)
    }

    fn forget_finished(&mut self) -> bool {
        let Some(mut oldest) = self.finished.pop_front() else { return false };
        oldest.forget(&self.model.architecture, &mut self.pages);
        true
    }

    fn run(&mut self, adapter: Option<&Adapter>, pieces: &[(usize, usize)]) -> Result<Option<Logits>> {
        if pieces.is_empty() {
            return Ok(None);
        }
        let mut input = Input::default();
        let mut slots = Vec::new();
        let mut ready = Vec::new();
        for &(index, count) in pieces {
            let (id, row) = &self.rows[index];
            let end = row.slots.len();
            let first_query = input.tokens.len();
            let first_key = slots.len() + end - count;
            input.segments.push(Segment {
                queries: first_query..first_query + count,
                keys: first_key..first_key + count,
                parent: slots.len()..first_key,
            });
            slots.extend(&row.slots);
            input.tokens.extend(&row.tokens[end - count..end]);
            input.positions.extend((end - count) as u32..end as u32);
            input.row_lengths.resize(input.tokens.len(), row.tokens.len() as u32);
            if end == row.tokens.len() {
                input.outputs.push(input.tokens.len() as u32 - 1);
                ready.push(*id);
            }
        }
        if ready.is_empty() {
            // The last block needs some token to keep.
            input.outputs.push(0);
        }
        let states = pieces.iter().map(|(index, _)| &self.rows[*index].1.states).collect();
        let cache = Cache { decoding: &self.decoding, keys: &self.pages.cache, slots: &slots, states };
        let values = Pass::new(self.model, adapter, &input)?.decode(&cache)?;
        #[cfg(test)]
        {
            self.computed_tokens += input.tokens.len();
        }
        Ok(Some(Logits { rows: ready, values }).filter(|logits| !logits.rows.is_empty()))
    }
}
