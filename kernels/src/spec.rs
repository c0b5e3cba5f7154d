//! Plain descriptions of a kernel's work, which every back end shares.

use std::ops::Range;

/// Dropout whose mask is a hash, so that recomputing a block or splitting a batch leaves it unchanged.
#[derive(Debug, Clone, Copy)]
pub struct Dropout<'a> {
    pub rate: f32,
    /// For each token, a hash of the seed, the step, its row and its position.
    pub token_keys: &'a [u32],
    pub module_key: u32,
}

impl Dropout<'_> {
    /// What a token's channel is multiplied by: 0, or 1 / (1 - rate).
    #[inline(always)]
    pub fn factors(&self, token: usize) -> impl Fn(usize) -> f32 + use<> {
        let (key, factor) = (self.key(token), self.factor_by_key());
        move |channel| factor(key, channel)
    }

    #[inline(always)]
    pub(crate) fn key(&self, token: usize) -> u32 {
        mix(self.token_keys[token] ^ self.module_key)
    }

    /// [`Self::factors`], for any token's [`Self::key`].
    #[inline(always)]
    pub(crate) fn factor_by_key(&self) -> impl Fn(u32, usize) -> f32 + use<> {
        let (threshold, kept) = (self.threshold(), self.kept());
        move |key, channel| if mix(mix(channel as u32) ^ key) < threshold { 0.0 } else { kept }
    }

    /// A channel whose hash is below this is dropped.
    pub fn threshold(&self) -> u32 {
        (f64::from(self.rate) * 2f64.powi(32)) as u32
    }

    /// What a channel that is kept is multiplied by.
    pub fn kept(&self) -> f32 {
        1.0 / (1.0 - self.rate)
    }

    /// Attention draws a mask for each head.
    pub fn for_head(self, head: usize) -> Self {
        Self { module_key: mix(self.module_key.wrapping_add(head as u32)), ..self }
    }
}

/// MurmurHash3's finalizer: 32-bit, so that it vectorizes.
#[inline(always)]
fn mix(mut bits: u32) -> u32 {
    bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b);
    bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    bits ^ (bits >> 16)
}

/// LayerNorm if `centred`, else RMSNorm.
#[derive(Debug, Clone, Copy)]
pub struct Norm {
    pub centred: bool,
    pub epsilon: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    /// GELU's approximation by tanh.
    GeluTanh,
    Sigmoid,
    /// With an `up`, it gives the plain product.
    Identity,
    /// gpt-oss's: `gate × sigmoid(SLOPE × gate) × (up + 1)`. The gate is at most `LIMIT`, and `up` within `±LIMIT`.
    ClampedSwiglu,
}

impl Activation {
    pub const SLOPE: f32 = 1.702;
    pub const LIMIT: f32 = 7.0;
}

/// A sparse matrix, row by row: row `r` has the entries `starts[r]..starts[r + 1]`.
#[derive(Debug)]
pub struct SparseRows {
    pub starts: Vec<u32>,
    /// Each entry's column.
    pub sources: Vec<u32>,
    /// Each entry's value. Without these, all entries are 1.
    pub weights: Option<Vec<f32>>,
}

impl SparseRows {
    /// A matrix of ones that has `per_row` of the `sources` in each row.
    pub fn even(sources: Vec<u32>, per_row: usize) -> Self {
        Self { starts: (0..=sources.len() as u32).step_by(per_row).collect(), sources, weights: None }
    }

    pub fn rows(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn entries_of(&self, row: usize) -> Range<usize> {
        self.starts[row] as usize..self.starts[row + 1] as usize
    }
}

/// How a token's logits choose its experts, and weigh them. Of equal logits, the first is chosen.
#[derive(Debug, Clone, Copy)]
pub struct Router<'a> {
    pub experts: usize,
    /// The number of experts that a token goes to.
    pub chosen: usize,
    /// Whether the weights are the softmax of the chosen logits. Otherwise they are those of all logits' softmax.
    pub renormalizes: bool,
    /// What each expert's weight is then multiplied by.
    pub scales: Option<&'a [f32]>,
}

/// A run of tokens that attend to each other. Segments lie end to end and cover the queries.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Segment {
    /// Its rows of the queries.
    pub queries: Range<usize>,
    /// Its rows of the keys and values; as many as `queries`.
    pub keys: Range<usize>,
    /// The keys of the tokens before it: a shared prompt, or a cache. May be empty.
    pub parent: Range<usize>,
}

impl Segment {
    /// The rows of the keys that it may see, in order of position.
    pub fn context(&self) -> impl Iterator<Item = usize> + use<> {
        self.parent.clone().chain(self.keys.clone())
    }

    pub fn context_len(&self) -> usize {
        self.parent.len() + self.keys.len()
    }
}

/// Queries are [tokens, heads × head_dim]; keys and values are [tokens, kv_heads × head_dim].
#[derive(Debug, Clone, Copy)]
pub struct Attention<'a> {
    pub segments: &'a [Segment],
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    pub causal: bool,
    /// A key is seen only from less than this many positions away.
    pub window: Option<usize>,
    /// Scores become `cap × tanh(score / cap)`.
    pub score_cap: Option<f32>,
    /// For each segment, [heads, queries, context], added to the scores. It has no gradient.
    pub bias: Option<&'a [Vec<f32>]>,
    /// For each head, the score of a key that every query sees, and whose value is zero.
    pub sinks: Option<&'a [f32]>,
    pub dropout: Option<Dropout<'a>>,
}

impl Attention<'_> {
    /// The positions that the query at `position` sees, in a context of `len` tokens.
    pub fn visible(&self, position: usize, len: usize) -> Range<usize> {
        let reach = self.window.unwrap_or(len);
        let end = if self.causal { position + 1 } else { len.min(position + reach) };
        (position + 1).saturating_sub(reach)..end
    }
}

/// The constants of one AdamW step.
#[derive(Debug, Clone, Copy)]
pub struct AdamStep {
    /// What clipping multiplies the gradient by.
    pub gradient_scale: f32,
    pub betas: [f32; 2],
    /// `1 - beta`, rounded once: the difference of a rounded 0.999 is off by 1e-5.
    pub beta_complements: [f32; 2],
    pub epsilon: f32,
    /// `1 - learning_rate × weight_decay`
    pub decay: f32,
    /// `learning_rate / (1 - beta1^t)`
    pub step_size: f32,
    /// `sqrt(1 - beta2^t)`
    pub variance_correction: f32,
}

/// The generalized Jensen-Shannon divergence between a student's and a teacher's softmax, as TRL defines it.
#[derive(Debug, Clone, Copy)]
pub struct Divergence {
    /// Only this many columns count. Either side's table may have spare rows.
    pub vocabulary: usize,
    /// The student's and the teacher's logits become `cap × tanh(logit / cap)`, and are then divided by `temperature`.
    pub caps: [Option<f32>; 2],
    pub temperature: f32,
    /// At 0 it is KL(teacher ‖ student), and at 1 it is KL(student ‖ teacher).
    pub beta: f32,
    /// The gradient is multiplied by this.
    pub scale: f32,
}

impl Divergence {
    /// What the student's and the teacher's KL terms are multiplied by.
    pub fn weights(self) -> [f32; 2] {
        let beta = self.beta;
        if beta == 0.0 || beta == 1.0 { [beta, 1.0 - beta] } else { [1.0 - beta, beta] }
    }
}
