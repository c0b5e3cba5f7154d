//! One text, and its share of the cache.

use std::ops::Range;

use peft_kernels::PAGE_SLOTS;

use super::pages::Pages;
use crate::adapter::Adapter;
use crate::model::{Architecture, States};

pub struct Sequence<'a> {
    pub adapter: Option<&'a Adapter>,
    /// The prompt, and what has followed.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The slot of each token that is in the cache, or that the coming pass puts there.
    pub slots: Vec<u32>,
    pub states: States,
    /// The pages that it holds.
    pages: Vec<u32>,
    /// The slots that are left in its own last page.
    spare_slots: Range<u32>,
}

impl<'a> Sequence<'a> {
    pub fn new(architecture: &Architecture, adapter: Option<&'a Adapter>, prompt: Vec<u32>) -> Self {
        Self {
            adapter,
            prompt_len: prompt.len(),
            tokens: prompt,
            slots: Vec::new(),
            states: States::new(architecture),
            pages: Vec::new(),
            spare_slots: 0..0,
        }
    }

    pub fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_len]
    }

    pub fn has_adapter(&self, adapter: Option<&Adapter>) -> bool {
        self.adapter.map(std::ptr::from_ref) == adapter.map(std::ptr::from_ref)
    }

    /// Whether the two give the same keys for the same tokens. Where LongRoPE changes its frequencies, all keys change.
    pub fn computes_like(&self, other: &Self, architecture: &Architecture) -> bool {
        let mut switches = architecture.ropes.iter().filter_map(|rope| rope.long_from());
        self.has_adapter(other.adapter)
            && switches.all(|from| (self.tokens.len() < from) == (other.tokens.len() < from))
    }

    /// The slots of `other` that hold this text's start. Its last token is left out, whose logits are wanted.
    pub fn start_in<'o>(&self, other: &'o Self) -> &'o [u32] {
        let pairs = self.tokens[..self.tokens.len() - 1].iter().zip(&other.tokens[..other.slots.len()]);
        let common = &other.slots[..pairs.take_while(|(own, others)| own == others).count()];
        let in_last_page = common.last().map_or(0, |slot| *slot as usize % PAGE_SLOTS + 1);
        let before_last_page = &common[..common.len() - in_last_page];
        // The rest of a shared page stays empty. With more than one such gap, texts that each extend the last would
        // take a page for each token.
        let has_gap = !before_last_page.len().is_multiple_of(PAGE_SLOTS);
        if has_gap && in_last_page < PAGE_SLOTS { before_last_page } else { common }
    }

    /// Starts with another text's `slots`. Its own tokens then go to a new page.
    pub fn adopt(&mut self, slots: Vec<u32>, pages: &mut Pages) {
        self.pages = slots.iter().map(|slot| slot / PAGE_SLOTS as u32).collect();
        self.pages.dedup();
        self.pages.iter().for_each(|page| pages.hold(*page));
        self.slots = slots;
    }

    /// The new pages that `count` more tokens need.
    pub fn pages_for(&self, count: usize) -> usize {
        count.saturating_sub(self.spare_slots.len()).div_ceil(PAGE_SLOTS)
    }

    /// Gives `count` more tokens their slots. It takes over the pages that [`Self::pages_for`] asks for.
    pub fn add_slots(&mut self, count: usize, new_pages: Vec<u32>) {
        let end = self.slots.len() + count;
        self.slots.extend(self.spare_slots.by_ref().take(count));
        for page in new_pages {
            self.pages.push(page);
            self.spare_slots = page * PAGE_SLOTS as u32..(page + 1) * PAGE_SLOTS as u32;
            self.slots.extend(self.spare_slots.by_ref().take(end - self.slots.len()));
        }
    }

    /// Gives up all that is cached of it.
    pub fn forget(&mut self, architecture: &Architecture, pages: &mut Pages) {
        self.pages.drain(..).rev().for_each(|page| pages.release(page));
        self.slots.clear();
        self.spare_slots = 0..0;
        self.states = States::new(architecture);
    }
}
