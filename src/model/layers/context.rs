//! What a layer needs to know of the batch that passes through it.

use std::sync::OnceLock;

use peft_kernels::random::Key;
use peft_kernels::{Dropout, Runs};

use super::balance::Balance;
use super::cache::Cache;
use crate::adapter::Adapter;
use crate::files::tensors::Tensors;
use crate::model::architecture::Architecture;
use crate::model::input::Input;
use crate::model::layoutlmv2::PagePass;
use crate::ops::{RopeTables, Shared};
use crate::placement::Placement;

/// The tokens that a matrix has rows for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tokens {
    All,
    /// The input's `outputs`.
    Outputs,
}

pub struct Context<'a> {
    pub architecture: &'a Architecture,
    pub placement: &'a Placement,
    pub adapter: Option<&'a Adapter>,
    pub input: &'a Input,
    pub cache: Option<&'a Cache<'a>>,
    /// The model's files, for the tables that stay on disk.
    pub files: &'a dyn Tensors,
    /// The keys and values of each block that lends them to later ones.
    pub lent_keys: Vec<[Shared; 2]>,
    /// Each block's per-layer input.
    pub per_layer_inputs: Vec<Shared>,
    /// It is there if the routers' loss is wanted.
    pub balance: Option<Balance>,
    pub pages: Option<PagePass<'a>>,
    /// Each device has tables for each of the model's RoPEs.
    pub rope_tables: Vec<Vec<RopeTables>>,
    /// The dropout keys of the input's `outputs`.
    pub output_keys: Vec<u32>,
    /// The first recurrent layer fills this.
    pub runs: OnceLock<Runs>,
}

impl Context<'_> {
    pub fn rope_tables_of(&self, block: usize) -> Option<&RopeTables> {
        let index = self.architecture.layers[block].attention()?.rope?;
        Some(&self.rope_tables[self.placement.stages()[block]][index])
    }

    /// How a recurrent layer's state passes through the input.
    pub fn runs(&self) -> &Runs {
        self.runs.get_or_init(|| Runs::of(&self.input.segments))
    }

    /// The tokens whose states are needed after `block`.
    pub fn tokens_after(&self, block: usize) -> Tokens {
        let is_last = block + 1 == self.architecture.blocks();
        let needs_all = self.architecture.summarizes_rows() || self.balance.is_some();
        if is_last && !needs_all { Tokens::Outputs } else { Tokens::All }
    }

    /// The module's path and the `role` of the dropout there decide its mask.
    pub fn dropout(
        &self,
        rate: Option<f32>,
        module: &str,
        role: &str,
        tokens: Tokens,
    ) -> Option<Dropout<'_>> {
        let token_keys = match tokens {
            Tokens::All => &self.input.dropout_keys,
            Tokens::Outputs => &self.output_keys,
        };
        let rate = rate.filter(|rate| *rate > 0.0 && !token_keys.is_empty())?;
        let module_key = Key::new(0).named(&[module, role].concat()).bits() as u32;
        Some(Dropout { rate, token_keys, module_key })
    }
}
