//! Fits a step into its devices' memory by trying it, or says why it cannot fit.

use std::cmp::Reverse;

use super::batch_sizes::size_of_batch;
use super::optimizer::Optimizer;
use super::recomputation::Recomputation;
use super::replica::{Replica, Shard};
use crate::config::Bytes;
use crate::data::{Example, Examples, Extra, Target};
use crate::error::{Error, Result};
use crate::memory::{Measure, Pressure, StepPlan};
use crate::model::Checkpointing;
use crate::ops::Device;

/// The parts of a trainer that a lack of memory may change.
pub struct Recovery<'t, 'a> {
    pub replica: Replica<'a>,
    pub optimizer: &'t mut Optimizer<'a>,
    pub plan: &'t mut StepPlan,
    pub recomputation: &'t Recomputation,
}

/// A prefix of a row that was tried, and fits.
struct Fit {
    len: usize,
    /// The peak of each device.
    bytes: Vec<usize>,
}

impl Recovery<'_, '_> {
    /// Runs the largest micro-batches that `batch_size` rows can make, so that a lack of memory shows before
    /// step 1.
    pub fn dry_run_largest_batch(&mut self, batch_size: usize) -> Result<()> {
        if self.devices().iter().all(|device| device.limit().is_none()) {
            return Ok(());
        }
        let examples = &self.replica.job.longest.examples;
        let rows = self.longest_rows(batch_size);
        loop {
            match self.dry_run(examples, &self.largest_batches(examples, &rows), *self.plan) {
                Err(error) if error.is_out_of_memory() => self.make_room(examples, &rows)?,
                outcome => return outcome,
            }
        }
    }

    /// How many blocks the largest micro-batch of `rows_a_step` rows recomputes.
    pub fn most_recomputed_blocks(&self, rows_a_step: usize) -> usize {
        let job = self.replica.job;
        let rows = self.longest_rows(rows_a_step);
        let batches = self.largest_batches(&job.longest.examples, &rows);
        let Some(largest) = batches.first() else { return 0 };
        let plan = StepPlan { depth: batches.len(), ..*self.plan };
        self.recomputation.recomputed_blocks(size_of_batch(job, &job.longest.examples, largest), plan)
    }

    /// Takes the next measure of the ladder, after `rows` have run out of memory.
    pub fn make_room(&mut self, examples: &Examples, rows: &[usize]) -> Result<()> {
        self.optimizer.clear_gradients()?;
        self.replica.model.placement.settle();

        let Some(&largest) = self.largest_batches(examples, rows).first() else {
            return Err(Error::out_of_memory("the memory has run out, though no row was under way"));
        };
        let pressure = Pressure {
            has_kept_blocks: self.recomputation.has_kept(),
            batch_tokens: examples.token_count(largest),
            is_splittable: largest.len() > 1,
            has_pageable_state: self.optimizer.has_pageable_state(),
            can_offload: self.devices().iter().any(Device::can_offload),
        };
        let Some(measure) = self.plan.tighten(pressure) else {
            return Err(self.explain_shortage(&examples.get(largest[0]))?);
        };
        if measure == Measure::PageOutOptimizer {
            self.optimizer.page_out()?;
        }
        tracing::info!("memory is short: {}; no update changes beyond rounding", measure.as_taken());
        Ok(())
    }

    /// The longest rows that a step of `count` can have. Each has the longest answer that it can get.
    fn longest_rows(&self, count: usize) -> Vec<usize> {
        let job = self.replica.job;
        job.with_groups(job.longest.longest_rows(count.div_ceil(job.recipe.train.group_size())))
    }

    fn devices(&self) -> &[Device] {
        &self.replica.model.placement.devices
    }

    /// The largest micro-batches of `rows`, as many as are under way at once.
    fn largest_batches<'r>(&self, examples: &Examples, rows: &'r [usize]) -> Vec<&'r [usize]> {
        let mut batches = self.replica.job.split(examples, rows, *self.plan);
        batches.sort_by_key(|batch| Reverse(examples.token_count(batch)));
        batches.truncate(self.plan.depth);
        batches
    }

    /// Runs the passes of `batches`, and discards their gradients.
    fn dry_run(&self, examples: &Examples, batches: &[&[usize]], plan: StepPlan) -> Result<()> {
        let objective = &*self.replica.job.objective;
        let shard = Shard { step: 0, objective, examples, batches, scales: [1.0; 2], row_scale: 1.0 };
        let outcome = self.replica.accumulate_gradients(&shard, plan, self.recomputation);
        self.optimizer.clear_gradients()?;
        outcome.map(drop)
    }

    fn peaks(&self) -> Vec<usize> {
        self.devices().iter().map(Device::peak_bytes_in_use).collect()
    }

    /// Tries the first `len` tokens of `row`. Returns `None` if they do not fit.
    fn try_length(&self, row: &Example, len: usize, plan: StepPlan) -> Result<Option<Fit>> {
        self.replica.model.placement.settle();
        // The least that it needs is wanted, and not all that it would use.
        let plan = plan.keeping_nothing();
        match self.dry_run(&Examples::of(&[cut_to(row, len)])?, &[&[0]], plan) {
            Ok(()) => Ok(Some(Fit { len, bytes: self.peaks() })),
            Err(error) if error.is_out_of_memory() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Bisects for the longest prefix of `row` that fits, to within an eighth. `len` tokens do not fit.
    fn longest_fit(&self, row: &Example, len: usize) -> Result<Option<Fit>> {
        let mut longest = None;
        let mut fits_up_to = 1;
        let mut too_long = len;
        while too_long - fits_up_to > (too_long / 8).max(1) {
            let middle = fits_up_to.midpoint(too_long);
            match self.try_length(row, middle, *self.plan)? {
                Some(fit) => {
                    fits_up_to = middle;
                    longest = Some(fit);
                }
                None => too_long = middle,
            }
        }
        Ok(longest)
    }

    /// What each device would need for `len` tokens. Memory is linear in the length, so two trials tell.
    fn extrapolate(&self, row: &Example, fit: &Fit, len: usize) -> Result<Vec<usize>> {
        let Some(shorter) = self.try_length(row, (fit.len / 2).max(2), *self.plan)? else {
            return Ok(fit.bytes.clone());
        };
        let at_full_length = |(bytes, fewer): (&usize, &usize)| {
            let growth = bytes.saturating_sub(*fewer);
            bytes + growth * (len - fit.len) / (fit.len - shorter.len).max(1)
        };
        Ok(fit.bytes.iter().zip(&shorter.bytes).map(at_full_length).collect())
    }

    /// The error for a single row that does not fit, with the settings that were tried and do.
    fn explain_shortage(&self, row: &Example) -> Result<Error> {
        let len = row.longest();
        let fit = self.longest_fit(row, len)?;
        let needs = match &fit {
            Some(fit) => self.extrapolate(row, fit, len)?,
            None => self.peaks(),
        };
        let limit_of = |device: &Device| device.limit().unwrap_or(usize::MAX);
        let excess = |(device, need): &(&Device, usize)| *need as i128 - limit_of(device) as i128;
        let fullest = self.devices().iter().zip(needs).max_by_key(excess);
        let (device, need) = fullest.ok_or_else(|| Error::failure("there is no device"))?;
        let limit = limit_of(device);

        let mut remedies = Vec::new();
        let mut missing = String::new();
        if let Some(fit) = fit {
            let job = self.replica.job;
            if fit.len >= job.train.least_useful_length(&job.recipe) {
                remedies.push(format!("`data.max_length = {}` fits", fit.len));
            }
            missing = format!("about {} ", Bytes(need.saturating_sub(limit).max(1024)));
        }
        let with_checkpointing = StepPlan { checkpointing: Checkpointing::On, ..*self.plan };
        if self.plan.checkpointing == Checkpointing::Off
            && self.try_length(row, len, with_checkpointing)?.is_some()
        {
            remedies.push("`train.gradient_checkpointing = \"auto\"` fits".to_owned());
        }
        remedies.extend(self.savings(device));
        if self.devices().len() > 1 {
            remedies.push(format!("or move layers off {}", device.name()));
        }
        let cause = format!(
            "{} has {}, and the row at {}, of {len} tokens, needs {missing}more",
            device.name(),
            Bytes(limit),
            row.location
        );
        Ok(Error::out_of_memory(cause).with_hint(remedies.join("; ")))
    }

    /// The settings that would leave more room on `device`.
    fn savings(&self, device: &Device) -> Vec<String> {
        let Replica { job, model, adapter, .. } = self.replica;
        let weights =
            |quant| job.base.weight_bytes(model.placement.parts_on(device), quant, device.on_gpu_as());
        let parameters = adapter.parameters();
        let on_device = parameters.iter().filter(|(_, parameter)| parameter.value.device().is(device));
        let trained: usize = on_device.map(|(_, parameter)| parameter.len()).sum();
        let optim = job.recipe.train.optim;

        let by_quantizing = weights(job.base.quant).saturating_sub(weights(job.base.smallest_quant()));
        let by_paging = if optim.is_paged() { 0 } else { trained * optim.bytes_a_weight() };
        // Each weight has at least its value and its gradient in f32, and half of them would go.
        let by_rank = 4 * trained;
        let savings = [
            ("`model.quant = \"nf4\"`", by_quantizing),
            ("`train.optim = \"paged_adamw_8bit\"`", by_paging),
            ("half of `lora.r`", by_rank),
        ];
        let worthwhile = savings.into_iter().filter(|(_, bytes)| *bytes > 0);
        worthwhile.map(|(setting, bytes)| format!("{setting} saves {}", Bytes(bytes))).collect()
    }
}

/// The first `len` tokens of each side of a row, with as many of them trained as can be.
fn cut_to(row: &Example, len: usize) -> Example {
    let mut cut = row.clone();
    cut.tokens.truncate(len);
    cut.branches.retain(|branch| branch.end() <= len);
    match &mut cut.extra {
        Extra::Nothing | Extra::Margin(_) | Extra::Verdict(_) => {}
        Extra::Matches(texts) => {
            texts.iter_mut().for_each(|text| text.truncate(len));
            return cut;
        }
        Extra::Rejected(rejected) => **rejected = cut_to(rejected, len),
        Extra::Class { target, token_types, page } => {
            if let Target::Words(words) = target {
                words.truncate(len);
                words.iter_mut().for_each(|word| word.position = word.position.min(len as u32 - 1));
            }
            token_types.truncate(len);
            if let Some(page) = page {
                page.boxes.truncate(len);
            }
            return cut;
        }
    }
    Example { labels: cut.tokens.clone(), ..cut }
}
