//! A run's inputs, read and checked.

use std::sync::Arc;

use super::schedule::Schedule;
use super::task::OwnedObjective;
use crate::adapter::Adapter;
use crate::config::{Recipe, Strategy, Task};
use crate::data::{Dataset, Examples, Tokenizer, micro_batches};
use crate::memory::{Needs, StepPlan};
use crate::model::Base;
use crate::model::Wrapper;
use crate::run::Provenance;
use crate::score::Graders;

/// With this many micro-batches for each device of a pipeline, filling and draining it costs under a fifth.
const BATCHES_A_DEVICE: usize = 4;
/// A pipeline does not split below this: each pass has to expand all the weights.
const MIN_PIPELINED_TOKENS: usize = 128;

/// What every stage of a run works from. No weight of the base is loaded.
pub struct Job {
    /// The recipe is resolved: the base is pinned, and the adapter's shape is that of `lora.init_from`.
    pub recipe: Recipe,
    pub base: Base,
    /// Why the base has its quantization, where the recipe has left that open.
    pub quant_reason: Option<&'static str>,
    pub tokenizer: Arc<Tokenizer>,
    pub train: Dataset,
    pub eval: Dataset,
    /// The training rows as memory and time must allow for them: with the longest answers that sampling can give.
    pub longest: Dataset,
    pub objective: OwnedObjective,
    pub graders: Graders,
    /// The memory of the program, the tokenizer and the data, before any adapter was made.
    pub process_bytes: usize,
}

impl Job {
    /// What the routers' loss is multiplied by. As in TRL, only some tasks take the config's coefficient unasked.
    pub fn router_loss_coefficient(&self) -> f64 {
        let train = &self.recipe.train;
        let is_usual = match train.task {
            Task::Sft | Task::Dpo | Task::Kto | Task::Grpo => true,
            Task::Orpo => {
                let configs = [&self.base.config, &self.base.config[Wrapper::CONFIG_KEY]];
                configs.iter().any(|config| config["output_router_logits"] == true)
            }
            _ => false,
        };
        let of_config = self.base.architecture.router_loss.filter(|_| is_usual);
        train.router_aux_loss_coef.or(of_config.map(f64::from)).unwrap_or(0.0)
    }

    /// Whether its evaluations generate answers, and grade them.
    pub fn is_scored(&self) -> bool {
        !self.eval.questions.is_empty() && self.recipe.train.eval_strategy != Strategy::No
    }

    pub fn schedule(&self) -> Schedule<'_> {
        Schedule::new(&self.recipe.train, self.train.units())
    }

    /// A sentence on the quantization that was chosen, if one was.
    pub fn quant_choice(&self) -> Option<String> {
        let quant = serde_json::json!(self.base.quant);
        self.quant_reason.map(|reason| format!("`model.quant` is {quant}: {reason}"))
    }

    pub fn provenance(&self) -> Provenance<'_> {
        let Self { recipe, base, tokenizer, train, eval, .. } = self;
        Provenance { recipe, base, tokenizer, train, eval }
    }

    /// What decides the memory of training `adapter`.
    pub fn needs<'a>(&'a self, adapter: &'a Adapter) -> Needs<'a> {
        let Self { recipe, base, longest, eval, .. } = self;
        Needs { recipe, base, train: longest, eval, adapter, process_bytes: self.process_bytes }
    }

    /// Each of `rows` of [`Self::longest`], as often as a step has an answer to it.
    pub(super) fn with_groups(&self, rows: Vec<usize>) -> Vec<usize> {
        rows.into_iter().flat_map(|row| std::iter::repeat_n(row, self.recipe.train.group_size())).collect()
    }

    /// Splits one replica's `rows` of a step into micro-batches.
    pub(super) fn split<'r>(
        &self,
        examples: &Examples,
        rows: &'r [usize],
        plan: StepPlan,
    ) -> Vec<&'r [usize]> {
        let mut batch_size = self.recipe.train.per_device_train_batch_size;
        let mut max_tokens = plan.max_tokens.unwrap_or(usize::MAX);
        // The routers' loss is over a micro-batch, so smaller ones would change it.
        if plan.depth > 1 && self.router_loss_coefficient() == 0.0 {
            let even = examples.token_count(rows).div_ceil(BATCHES_A_DEVICE * plan.depth);
            max_tokens = max_tokens.min(even.max(MIN_PIPELINED_TOKENS));
        }
        // Under packing, the batch size counts packs, and so limits the tokens instead of the rows.
        if let Some(packs) = &self.train.packs {
            max_tokens = max_tokens.min(packs.capacity.saturating_mul(batch_size));
            batch_size = usize::MAX;
        }
        micro_batches(examples, rows, batch_size, Some(max_tokens))
    }
}
