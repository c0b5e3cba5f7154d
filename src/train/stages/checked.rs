//! The first stage: a job's inputs are read and checked.

use crate::adapter::Adapter;
use crate::config::{Recipe, Targets};
use crate::data::{Dataset, Loader};
use crate::error::Result;
use crate::memory::host;
use crate::model::{Base, Workload};
use crate::run::{head, origin};
use crate::train::corpus::{Corpora, Corpus};
use crate::train::job::Job;
use crate::train::{scoring, start, task};

/// Making one reads no weight of the base, opens no device, and leaves `output_dir` alone.
pub struct CheckedJob {
    pub job: Job,
    /// The adapter's shapes. A new adapter has no weights yet.
    pub outline: Adapter,
    /// The devices are chosen for rows of at most this many tokens, to which longer ones are yet to be split.
    pub(super) planned_tokens: usize,
}

impl CheckedJob {
    /// `recipe` must have passed its own checks.
    pub fn new(mut recipe: Recipe, corpora: &Corpora) -> Result<Self> {
        Loader::check_paths(&recipe)?;
        recipe.pin_data_sets()?;
        Self::of_pinned(recipe, corpora)
    }

    /// The same, for a recipe whose data sets are pinned already, such as that of an earlier [`Job`].
    pub fn of_pinned(mut recipe: Recipe, corpora: &Corpora) -> Result<Self> {
        let mut base = Base::open(&recipe)?;
        base.check_task(&recipe)?;
        head::check_start(&recipe, &base)?;
        base.settle(&mut recipe.model);
        recipe.model.name_or_path = base.files.name();
        match base.files.commit() {
            Some(commit) => recipe.model.revision = commit.to_owned(),
            // The name of a local file is its whole path.
            None => recipe.model.gguf_file = None,
        }
        if recipe.lora.target_modules == Targets::all_linear() {
            recipe.lora.target_modules = base.all_linear();
        }
        recipe.data.max_length = Loader::length_limit(&recipe, &base.architecture)?.try_into().ok();

        let Corpus { tokenizer, train, eval, .. } = corpora.read(&mut recipe, &mut base)?;
        recipe.settle_epochs(train.examples.len());
        if let Some(folder) = &recipe.lora.init_from {
            let checked = origin::require_same(folder, &recipe, &mut base, &tokenizer);
            checked.map_err(|error| error.at(recipe.place_of("lora.init_from")))?;
        }
        base.architecture.labels = train.classes.len().max(1);
        base.open_teacher(&mut recipe)?;
        task::distill::check(&recipe, &base, &tokenizer, &[&train, &eval])?;
        task::check_rows(&recipe, &train)?;
        let objective = task::objective_of(&recipe, &base, &train)?;
        let graders = scoring::graders_of(&recipe, &*objective, &[&train, &eval])?;
        let longest = with_longest_answers(&recipe, &base, &train);
        // An estimate counts the adapter by itself, and the outline makes an unknown part of one resident.
        let process_bytes = host::resident_bytes().unwrap_or(0);
        let outline = start::outline(&mut recipe, &base)?;
        let job = Job {
            recipe,
            base,
            quant_reason: None,
            tokenizer,
            train,
            eval,
            longest,
            objective,
            graders,
            process_bytes,
        };
        scoring::check(&job)?;
        Ok(Self { job, outline, planned_tokens: usize::MAX })
    }

    /// The workload that decides which devices a replica gets.
    pub fn workload(&self) -> Workload<'_> {
        let work = self.job.needs(&self.outline).longest_row();
        let tokens = work.tokens.min(self.planned_tokens);
        Workload { tokens, outputs: tokens, ..work }
    }
}

/// The training rows as sampling can make them. It warns of prompts that leave less room than an answer may need.
fn with_longest_answers(recipe: &Recipe, base: &Base, train: &Dataset) -> Dataset {
    if !recipe.train.samples_answers() {
        return train.clone();
    }
    let answer = recipe.sampled_length();
    let limit = recipe.data.length_limit().min(base.architecture.context_length());
    let mut cramped = train.examples.iter().filter(|row| limit - row.prompt().len() < answer);
    if let Some(first) = cramped.next() {
        tracing::warn!(
            "{} of {} prompts leave less than {answer} tokens for an answer, the first at {}: a whole row may have \
             {limit}, by `data.max_length` and the model's positions",
            1 + cramped.count(),
            train.examples.len(),
            first.location
        );
    }
    Dataset { examples: train.examples.with_longest_answers(answer, limit), ..train.clone() }
}
