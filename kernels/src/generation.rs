//! The descriptions of generation's work, which every back end shares.

/// The tokens that a page of the KV cache holds. A token's slot is `page × PAGE_SLOTS + its place in the page`.
pub const PAGE_SLOTS: usize = 16;

/// One block's pages lie end to end. For each KV head in turn, a page has the keys as [head_dim, slots], and then
/// the values as [slots, head_dim].
#[derive(Debug, Clone, Copy)]
pub struct PageLayout {
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl PageLayout {
    pub fn page_len(self) -> usize {
        2 * self.kv_heads * self.head_dim * PAGE_SLOTS
    }

    /// Where the first channel of a key lies. The others follow [`PAGE_SLOTS`] apart.
    #[inline(always)]
    pub fn key_start(self, slot: u32, head: usize) -> usize {
        self.head_start(slot, head) + slot as usize % PAGE_SLOTS
    }

    #[inline(always)]
    pub fn value_start(self, slot: u32, head: usize) -> usize {
        self.head_start(slot, head) + (PAGE_SLOTS + slot as usize % PAGE_SLOTS) * self.head_dim
    }

    #[inline(always)]
    fn head_start(self, slot: u32, head: usize) -> usize {
        (slot as usize / PAGE_SLOTS * self.kv_heads + head) * 2 * self.head_dim * PAGE_SLOTS
    }
}

/// How one row of logits becomes a token. The steps are transformers', in the order of these fields.
#[derive(Debug, Clone, Copy)]
pub struct Draw<'a> {
    /// It divides the positive logits of the `seen` tokens, and multiplies their negative ones.
    pub repetition_penalty: f32,
    /// No token is here twice.
    pub seen: &'a [u32],
    /// At 0, the likeliest token is taken; of equals, the first.
    pub temperature: f32,
    /// Only so many of the likeliest tokens are kept, and those that tie with the last. 0 keeps all.
    pub top_k: usize,
    /// Of those, the fewest are kept that have this share of the probability, and those that tie with the last.
    pub top_p: f32,
    /// Of those, the ones are kept that have this share of the likeliest token's probability.
    pub min_p: f32,
    /// It is in [0, 1), and picks among the tokens that are left, in the order of their ids.
    pub fraction: f32,
}

impl Draw<'_> {
    pub const GREEDY: Self = Self {
        repetition_penalty: 1.0,
        seen: &[],
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        fraction: 0.0,
    };
}
