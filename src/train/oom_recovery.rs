//! Fits a run into its devices' memory, or says why it cannot be.

use std::cmp::Reverse;

use super::gradients::{Share, StepPlan};
use super::trainer::Trainer;
use crate::config::Bytes;
use crate::data::{Example, Examples, Extra};
use crate::error::{Error, Result};
use crate::model::Checkpointing;
use crate::ops::Device;

/// The first `len` tokens of each side of a row, with as many of them trained as can be.
fn cut_to(row: &Example, len: usize) -> Example {
    let mut cut = row.clone();
    cut.tokens.truncate(len);
    match &mut cut.extra {
        Extra::Nothing => {}
        Extra::Rejected(rejected) => **rejected = cut_to(rejected, len),
        Extra::Class { token_types, page, .. } => {
            token_types.truncate(len);
            page.iter_mut().for_each(|page| page.boxes.truncate(len));
            return cut;
        }
    }
    Example { labels: cut.tokens.clone(), ..cut }
}

impl Trainer<'_> {
    fn devices(&self) -> &[Device] {
        &self.replica.model.placement.devices
    }

    /// Runs the largest batches that the data can make, so that a lack of memory shows before step 1.
    pub(super) fn dry_run_largest_batch(&mut self) -> Result<()> {
        if self.devices().iter().all(|device| device.limit().is_none()) {
            return Ok(());
        }
        let (examples, settings) = (&self.replica.job.train.examples, &self.replica.job.recipe.train);
        let rows = self.replica.job.train.longest_rows(settings.rows_a_step() / self.group.size());
        loop {
            match self.try_out(examples, &self.largest_batches(&rows), self.plan) {
                Err(error) if error.is_out_of_memory() => self.make_room(&rows)?,
                outcome => return outcome,
            }
        }
    }

    /// As many as are under way at once.
    fn largest_batches<'r>(&self, rows: &'r [usize]) -> Vec<&'r [usize]> {
        let mut batches = self.replica.job.split(rows, self.plan);
        batches.sort_by_key(|batch| Reverse(self.replica.job.train.examples.token_count(batch)));
        batches.truncate(self.plan.depth);
        batches
    }

    fn try_out(&self, examples: &Examples, batches: &[&[usize]], plan: StepPlan) -> Result<()> {
        let outcome =
            self.replica.accumulate_gradients(&Share { step: 0, examples, batches, scales: [1.0; 2] }, plan);
        self.optimizer.clear_gradients().and(outcome.map(drop))
    }

    /// After `rows` ran out of memory: takes the next measure, the cheapest first.
    pub(super) fn make_room(&mut self, rows: &[usize]) -> Result<()> {
        let examples = &self.replica.job.train.examples;
        self.optimizer.clear_gradients()?;
        self.replica.model.placement.settle();
        let largest = self.largest_batches(rows)[0];
        let measure = if self.optimizer.page_out()? {
            "the optimizer's state now lives in host memory".to_owned()
        } else if largest.len() > 1 {
            let max_tokens = examples.token_count(largest).div_ceil(2);
            self.plan.max_tokens = Some(max_tokens);
            format!("micro-batches are now split at {max_tokens} tokens")
        } else if self.plan.keep == Checkpointing::On && self.devices().iter().any(Device::can_offload) {
            self.plan.keep = Checkpointing::Offloaded;
            "checkpointed activations now wait in host memory".to_owned()
        } else if self.plan.depth > 1 {
            // A resumed run must find the same groups, whatever its depth.
            self.plan.max_tokens =
                Some(self.plan.max_tokens.unwrap_or(usize::MAX).min(examples.token_count(largest)));
            self.plan.depth -= 1;
            format!("only {} micro-batches at a time are now under way", self.plan.depth)
        } else {
            return Err(self.explain_shortage(&examples.get(largest[0]))?);
        };
        tracing::info!("memory is short: {measure}; the updates stay the same");
        Ok(())
    }

    /// What the first `len` tokens of `row` take on each device, if they fit.
    fn measure(&self, row: &Example, len: usize, keep: Checkpointing) -> Result<Option<Vec<usize>>> {
        self.replica.model.placement.settle();
        match self.try_out(&Examples::of(&[cut_to(row, len)])?, &[&[0]], StepPlan { keep, ..self.plan }) {
            Err(error) if error.is_out_of_memory() => Ok(None),
            outcome => outcome.map(|()| Some(self.devices().iter().map(Device::peak_bytes_in_use).collect())),
        }
    }

    /// Finds by trial a length that fits. Memory is linear in the length, which gives the rest.
    fn explain_shortage(&self, row: &Example) -> Result<Error> {
        let (job, len, keep) =
            (self.replica.job, row.sides().map(|side| side.tokens.len()).max().unwrap_or(0), self.plan.keep);
        let (mut fits_up_to, mut too_long, mut fitting) = (1, len, None);
        while too_long - fits_up_to > (too_long / 8).max(1) {
            let middle = fits_up_to.midpoint(too_long);
            match self.measure(row, middle, keep)? {
                Some(bytes) => (fits_up_to, fitting) = (middle, Some(bytes)),
                None => too_long = middle,
            }
        }
        let mut needs: Vec<usize> = self.devices().iter().map(Device::peak_bytes_in_use).collect();
        let mut remedies = Vec::new();
        if let Some(bytes) = &fitting {
            let shorter = (fits_up_to / 2).max(2);
            let fewer = self.measure(row, shorter, keep)?.unwrap_or(bytes.clone());
            let grown = |(bytes, fewer): (&usize, usize)| {
                bytes + bytes.saturating_sub(fewer) * (len - fits_up_to) / (fits_up_to - shorter).max(1)
            };
            needs = bytes.iter().zip(fewer).map(grown).collect();
            remedies.push(format!("`data.max_length = {fits_up_to}` fits"));
        }
        let limits = self.devices().iter().map(|device| (device, device.limit().unwrap_or(usize::MAX)));
        let fullest = limits.zip(needs).max_by_key(|((_, limit), need)| *need as i128 - *limit as i128);
        let ((device, limit), need) = fullest.ok_or_else(|| Error::failure("there is no device"))?;
        if keep == Checkpointing::Off && self.measure(row, len, Checkpointing::On)?.is_some() {
            remedies.push("`train.gradient_checkpointing = true` fits".to_owned());
        }
        remedies.extend(self.savings(device));
        let missing = fitting
            .map_or(String::new(), |_| format!("about {} ", Bytes(need.saturating_sub(limit).max(1024))));
        let (device, at) = (device.name(), &row.location);
        let cause = format!(
            "{device} has {}, and the row at {at}, of {len} tokens, needs {missing}more",
            Bytes(limit)
        );
        let by_map = (job.placements[0].devices.len() > 1).then(|| format!("or move layers off {device}"));
        Ok(Error::out_of_memory(cause)
            .with_hint(remedies.into_iter().chain(by_map).collect::<Vec<_>>().join("; ")))
    }

    /// The settings that would leave more room on `device`.
    fn savings(&self, device: &Device) -> Vec<String> {
        let (job, placement) = (self.replica.job, &self.replica.model.placement);
        let weights = |quant| job.base.weight_bytes(placement.parts_on(device), quant, device.on_gpu_as());
        let parameters = self.replica.adapter.parameters();
        let trained: usize = parameters
            .iter()
            .filter(|(_, one)| one.value.device().is(device))
            .map(|(_, one)| one.len())
            .sum();
        let optim = job.recipe.train.optim;
        let savings = [
            (
                "`model.quant = \"nf4\"`",
                weights(job.base.quant).saturating_sub(weights(job.base.smallest_quant())),
            ),
            (
                "`train.optim = \"paged_adamw_8bit\"`",
                if optim.is_paged() { 0 } else { trained * optim.bytes_a_weight() },
            ),
            // Each weight has its value and its gradient in f32, at least.
            ("half of `lora.r`", 4 * trained),
        ];
        let worthwhile = savings.into_iter().filter(|(_, bytes)| *bytes > 0);
        worthwhile.map(|(setting, bytes)| format!("{setting} saves {}", Bytes(bytes))).collect()
    }
}
