//! Fits a run into its device's memory, or says why it cannot be.

use std::cmp::Reverse;

use super::gradients::Method;
use super::trainer::Trainer;
use crate::config::{Bytes, Quant};
use crate::data::{Example, micro_batches, token_count};
use crate::error::{Error, Result};
use crate::model::Keep;

impl Trainer<'_> {
    /// Runs the largest batch that the data can make, so that a lack of memory shows before step 1.
    pub(super) fn rehearse(&mut self) -> Result<()> {
        if self.model.place.limit().is_none() {
            return Ok(());
        }
        let (examples, settings) = (&self.job.train.examples, &self.job.recipe.train);
        let mut rows: Vec<usize> = (0..examples.len()).collect();
        rows.sort_by_key(|row| Reverse(examples[*row].tokens.len()));
        rows.truncate(settings.rows_a_step());
        loop {
            let largest = self.largest_batch(&rows);
            match self.try_out(examples, largest, self.method()) {
                Err(error) if error.is_out_of_memory() => self.make_room(&rows)?,
                outcome => return outcome,
            }
        }
    }

    fn largest_batch<'r>(&self, rows: &'r [usize]) -> &'r [usize] {
        let (examples, size) = (&self.job.train.examples, self.job.recipe.train.per_device_train_batch_size);
        let batches = micro_batches(examples, rows, size, self.progress.max_tokens);
        batches.into_iter().min_by_key(|batch| Reverse(token_count(examples, batch))).unwrap_or(rows)
    }

    fn try_out(&self, examples: &[Example], rows: &[usize], method: Method) -> Result<()> {
        let outcome = self.job.accumulate_gradients(self.model, 0, (examples, rows), method).map(drop);
        self.optimizer.clear_gradients().and(outcome)
    }

    /// After `rows` ran out of memory: takes the next measure, the cheapest first.
    pub(super) fn make_room(&mut self, rows: &[usize]) -> Result<()> {
        let (examples, place) = (&self.job.train.examples, &self.model.place);
        self.optimizer.clear_gradients()?;
        place.settle();
        let largest = self.largest_batch(rows);
        let measure = if self.optimizer.page_out()? {
            "the optimizer's state now lives in host memory".to_owned()
        } else if largest.len() > 1 {
            let max_tokens = token_count(examples, largest).div_ceil(2);
            self.progress.max_tokens = Some(max_tokens);
            format!("micro-batches are now split at {max_tokens} tokens")
        } else if self.keep == Keep::Inputs && place.can_offload() {
            self.keep = Keep::InputsOnHost;
            "checkpointed activations now wait in host memory".to_owned()
        } else {
            return Err(self.explain_shortage(&examples[largest[0]])?);
        };
        tracing::info!("{} is short of memory: {measure}; the updates stay the same", place.name());
        Ok(())
    }

    /// What the first `len` tokens of `row` take, if they fit with all of them trained.
    fn measure(&self, row: &Example, len: usize, keep: Keep) -> Result<Option<usize>> {
        let (tokens, place) = (row.tokens[..len].to_vec(), &self.model.place);
        place.settle();
        let cut = Example { location: row.location.clone(), labels: tokens.clone(), tokens };
        match self.try_out(&[cut], &[0], Method { keep, ..self.method() }) {
            Err(error) if error.is_out_of_memory() => Ok(None),
            outcome => outcome.map(|()| Some(place.peak_bytes_in_use())),
        }
    }

    /// Finds by trial a length that fits. Memory is linear in the length, which gives the rest.
    fn explain_shortage(&self, row: &Example) -> Result<Error> {
        let (place, recipe, len) = (&self.model.place, &self.job.recipe, row.tokens.len());
        let (limit, mut fitting, mut too_long) = (place.limit().unwrap_or(0), None, len);
        let mut fits_up_to = 1;
        while too_long - fits_up_to > (too_long / 8).max(1) {
            let middle = fits_up_to.midpoint(too_long);
            match self.measure(row, middle, self.keep)? {
                Some(bytes) => (fits_up_to, fitting) = (middle, Some(bytes)),
                None => too_long = middle,
            }
        }
        let mut remedies = Vec::new();
        let mut missing = "more".to_owned();
        if let Some(bytes) = fitting {
            let shorter = (fits_up_to / 2).max(2);
            let growth = bytes.saturating_sub(self.measure(row, shorter, self.keep)?.unwrap_or(bytes));
            let needed = bytes + growth * (len - fits_up_to) / (fits_up_to - shorter).max(1);
            missing = format!("about {} more", Bytes(needed.saturating_sub(limit).max(1024)));
            remedies.push(format!("`data.max_length = {fits_up_to}` fits"));
        }
        if self.keep == Keep::Everything && self.measure(row, len, Keep::Inputs)?.is_some() {
            remedies.push("`train.gradient_checkpointing = true` fits".to_owned());
        }
        let saved = self
            .job
            .base
            .weight_bytes(recipe.model.quant)
            .saturating_sub(self.job.base.weight_bytes(Quant::Nf4));
        remedies.extend((saved > 0).then(|| format!("`model.quant = \"nf4\"` saves {}", Bytes(saved))));
        if !recipe.train.optim.is_paged() {
            remedies.push(format!(
                "`train.optim = \"paged_adamw_8bit\"` saves {}",
                Bytes(self.optimizer.state_bytes())
            ));
        }
        // Each weight has its value and its gradient in f32, at least.
        remedies.push(format!("half of `lora.r` saves {}", Bytes(4 * self.job.adapter.trained_weights())));
        let cause = format!(
            "{} has {}, and the row at {}, of {len} tokens, needs {missing}",
            place.name(),
            Bytes(limit),
            row.location
        );
        Ok(Error::out_of_memory(cause).with_hint(remedies.join("; ")))
    }
}
