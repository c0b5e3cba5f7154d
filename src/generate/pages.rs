//! Which pages of the KV cache are in use.

use crate::error::Result;
use crate::model::{KvCache, Model};
use crate::ops::Device;

/// The memory that is free on a device now.
pub fn free_bytes(device: &Device) -> usize {
    // A system that does not tell gives 0.
    let of_host = Some(crate::memory::available_bytes()).filter(|bytes| *bytes > 0 && !device.is_gpu());
    device.free_bytes().into_iter().chain(of_host).min().unwrap_or(usize::MAX)
}

/// The cache starts with one page, and grows fourfold when it must, since each growth copies it.
pub struct Pages {
    pub cache: KvCache,
    /// How many texts hold each page.
    holders: Vec<u32>,
    free: Vec<u32>,
    /// The cache has more pages than this only if one text needs them.
    pub budget: usize,
}

impl Pages {
    /// The budget is half of each device's free memory, which leaves the rest to activations and other programs.
    pub fn new(model: &Model) -> Result<Self> {
        let cache = KvCache::new(&model.architecture, &model.placement)?;
        let pages_on = |device| (free_bytes(device) / 2).checked_div(cache.page_bytes_on(device));
        let budget = model.placement.devices.iter().filter_map(pages_on).min().unwrap_or(usize::MAX);
        Ok(Self { cache, holders: vec![0], free: vec![0], budget })
    }

    pub fn take_free(&mut self) -> Option<u32> {
        let page = self.free.pop()?;
        self.hold(page);
        Some(page)
    }

    pub fn hold(&mut self, page: u32) {
        self.holders[page as usize] += 1;
    }

    pub fn release(&mut self, page: u32) {
        self.holders[page as usize] -= 1;
        if self.holders[page as usize] == 0 {
            self.free.push(page);
        }
    }

    pub fn is_within_budget(&self) -> bool {
        self.holders.len() < self.budget
    }

    pub fn grow(&mut self) -> Result<()> {
        let old_count = self.holders.len();
        let count = match self.is_within_budget() {
            true => self.budget.min(4 * old_count),
            // Memory is short.
            false => old_count + old_count.div_ceil(16),
        };
        self.cache.grow_to(count)?;
        self.holders.resize(count, 0);
        self.free.extend((old_count as u32..count as u32).rev());
        Ok(())
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.holders.len()
    }
}
