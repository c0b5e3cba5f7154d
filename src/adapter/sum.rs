//! One adapter whose update is the weighted sum of other adapters' updates.
//!
//! `Σ wᵢ·sᵢ·BᵢAᵢ` is `[w₁s₁B₁, w₂s₂B₂, …]·[A₁; A₂; …]`, so the ranks add up, and every scale becomes 1.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{Device::Cpu, Tensor};
use rayon::prelude::*;

use super::module::{BaseTensors, Kind, Module};
use super::part::Part;
use super::settings::{Settings, Sizes};
use super::truncation::{Residual, truncate};
use super::weights::Adapter;
use super::{experts, targets};
use crate::config::{self, MAX_RANK, Patterns};
use crate::error::{Error, Result};
use crate::ops::Parameter;

/// Weights such as three thirds add up to 1 only this closely.
const MEAN_TOLERANCE: f64 = 1e-6;

#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub adapter: &'a Adapter,
    pub weight: f64,
    /// Errors name it.
    pub folder: &'a Path,
}

pub struct Sum {
    pub adapter: Adapter,
    /// The rank of each module that has an adapter.
    pub ranks: Vec<usize>,
    /// What the lower rank has cost each of them, if one was asked for.
    pub residuals: Vec<(String, Residual)>,
}

/// A layer's factors, with a matrix for each expert. Other layers have one.
struct Stack {
    /// [experts, rank, inputs]
    a: Tensor,
    /// [experts, outputs, rank]
    b: Tensor,
}

impl Sum {
    /// All `terms` are adapters on `modules`. The tables that are `grown` have other rows than the base's files.
    pub fn of(
        terms: &[Term],
        rank: Option<usize>,
        modules: &[Module],
        grown: &[Module],
        base: BaseTensors,
    ) -> Result<Self> {
        if let Some(term) = terms.iter().find(|term| term.adapter.settings.dora) {
            let folder = term.folder.display();
            return Err(Error::input(
                format!("{folder} is DoRA, which rescales the base's rows, so its update is of no low rank"),
                "combine adapters that were trained without `lora.use_dora`",
            ));
        }
        let mut stacks = BTreeMap::new();
        let mut adapted = Vec::new();
        let mut residuals = Vec::new();
        for module in modules {
            let Some(mut stack) = concatenated(terms, module)? else { continue };
            if let Some(rank) = rank {
                let (cut, residual) = stack.cut_to(rank)?;
                stack = cut;
                residuals.push((module.path.clone(), residual));
            }
            adapted.push((module, stack.a.dim(1)?));
            stacks.insert(module.path.as_str(), stack);
        }
        let settings = settings_of(terms, &adapted, modules)?;
        let adapter =
            Adapter::build(settings, modules, &|path, part, shape| match (stacks.get(path), part) {
                (Some(stack), Part::A | Part::EmbeddingA) => Ok(stack.a.flatten_all()?.to_vec1()?),
                (Some(stack), _) => Ok(stack.b.flatten_all()?.to_vec1()?),
                (None, _) => {
                    check_start_is_known(terms, path, modules, grown)?;
                    trained_whole(terms, path, part, shape, base)
                }
            })?;
        Ok(Self { adapter, ranks: adapted.iter().map(|(_, rank)| *rank).collect(), residuals })
    }
}

impl Stack {
    fn cut_to(&self, rank: usize) -> Result<(Self, Residual)> {
        let cut = |expert: usize| truncate(&self.b.get(expert)?, &self.a.get(expert)?, rank);
        let experts = (0..self.a.dim(0)?).into_par_iter().map(cut).collect::<Result<Vec<_>>>()?;
        let a = Tensor::stack(&Vec::from_iter(experts.iter().map(|(factors, _)| &factors.a)), 0)?;
        let b = Tensor::stack(&Vec::from_iter(experts.iter().map(|(factors, _)| &factors.b)), 0)?;
        Ok((Self { a, b }, Residual::total(experts.iter().map(|(_, residual)| *residual))))
    }
}

/// The factors of the weighted sum on `module`, if any term has an adapter there.
fn concatenated(terms: &[Term], module: &Module) -> Result<Option<Stack>> {
    let path = &module.path;
    let count = module.count();
    let stacked = |side: &Parameter| -> Result<Tensor> {
        let [rows, cols] = side.value.shape();
        Ok(Tensor::from_vec(side.value.to_vec()?, (count, rows / count, cols), &Cpu)?)
    };
    let mut all_a = Vec::new();
    let mut all_b = Vec::new();
    for term in terms {
        let Some(lora) = term.adapter.layer(path) else { continue };
        if let Some(whole) = terms.iter().find(|other| other.adapter.saved(path).is_some()) {
            let folders = [term, whole].map(|term| term.folder.display());
            return Err(Error::input(
                format!("{} has an adapter on `{path}`, and {} trains it whole", folders[0], folders[1]),
                "combine adapters that train it in the same way",
            ));
        }
        let mut a = stacked(&lora.a)?;
        let mut b = stacked(&lora.b)?;
        // PiSSA's and LoftQ's initial weights came from the base, and are no part of the update.
        if let Some(initial) = term.adapter.init_deltas.of(path) {
            a = Tensor::cat(&[a, initial.a.unsqueeze(0)?], 1)?;
            b = Tensor::cat(&[b, initial.b.neg()?.unsqueeze(0)?], 2)?;
        }
        b = (b * (term.weight * f64::from(lora.scale)))?;
        for side in [&a, &b] {
            check_finite(&side.flatten_all()?.to_vec1()?, term, path)?;
        }
        all_a.push(a);
        all_b.push(b);
    }
    if all_a.is_empty() {
        return Ok(None);
    }
    Ok(Some(Stack { a: Tensor::cat(&all_a, 1)?.contiguous()?, b: Tensor::cat(&all_b, 2)?.contiguous()? }))
}

fn check_finite(values: &[f32], term: &Term, path: &str) -> Result<()> {
    if values.iter().all(|value| value.is_finite()) {
        return Ok(());
    }
    let cause =
        format!("`{path}` of {} is not finite with the weight {:?}", term.folder.display(), term.weight);
    Err(Error::input(cause, "give a weight near 1; if that fails too, the adapter is damaged"))
}

/// How much of its start a module that is trained whole keeps: `W + Σ wᵢ(Wᵢ − W)` has `1 − Σ wᵢ` of `W`.
fn share_of_start(terms: &[Term], path: &str) -> Option<f64> {
    let training = terms.iter().filter(|term| term.adapter.saved(path).is_some());
    let share = 1.0 - training.map(|term| term.weight).sum::<f64>();
    (share.abs() > MEAN_TOLERANCE).then_some(share)
}

/// A new head and the rows of added tokens are not in the base, so only their weighted mean is defined.
fn check_start_is_known(terms: &[Term], path: &str, modules: &[Module], grown: &[Module]) -> Result<()> {
    let Some(share) = share_of_start(terms, path) else { return Ok(()) };
    let what = if modules.iter().any(|module| module.path == path && module.kind == Kind::Classifier) {
        "is a trained head"
    } else if grown.iter().any(|table| table.path == path) {
        "is trained whole, with other tokens than the base's"
    } else {
        return Ok(());
    };
    let total = (1.0 - share) as f32;
    Err(Error::input(
        format!("`{path}` {what}, so it can only be averaged, but its weights add up to {total}"),
        "give the adapters that train it --weights that add up to 1",
    ))
}

/// The weight or the bias of a module that is trained whole. Only this may read a tensor of the base.
fn trained_whole(
    terms: &[Term],
    path: &str,
    part: Part,
    shape: [usize; 2],
    base: BaseTensors,
) -> Result<Vec<f32>> {
    let mut sum = vec![0.0; shape[0] * shape[1]];
    if let Some(share) = share_of_start(terms, path) {
        let name = format!("{path}.{}", part.suffix());
        let Some(start) = base(&name, part.stored_shape(&shape))? else {
            let cause = format!("the model has no `{name}` of the shape {shape:?}");
            return Err(Error::input(cause, "check that its weights belong to its config.json"));
        };
        add_scaled(&mut sum, &start, share);
    }
    for term in terms {
        let Some(dense) = term.adapter.saved(path) else { continue };
        let trained = dense.bias.as_ref().filter(|_| part == Part::Bias).unwrap_or(&dense.weight);
        add_scaled(&mut sum, &trained.value.to_vec()?, term.weight);
        check_finite(&sum, term, path)?;
    }
    Ok(sum)
}

fn add_scaled(sum: &mut [f32], values: &[f32], weight: f64) {
    for (total, value) in sum.iter_mut().zip(values) {
        *total += weight as f32 * value;
    }
}

/// Settings that give each of the `adapted` modules its rank, and the scale 1.
fn settings_of(terms: &[Term], adapted: &[(&Module, usize)], modules: &[Module]) -> Result<Settings> {
    if let Some((module, rank)) = adapted.iter().find(|(_, rank)| *rank > MAX_RANK) {
        let cause = format!("the ranks on `{}` add up to {rank}, and the limit is {MAX_RANK}", module.path);
        return Err(Error::input(cause, "cut the sum with --rank"));
    }
    let ranks = || adapted.iter().map(|(_, rank)| *rank);
    let commonest = ranks().max_by_key(|rank| ranks().filter(|other| other == rank).count()).unwrap_or(1);
    let mut rank_pattern = Vec::new();
    let mut alpha_pattern = Vec::new();
    for (module, rank) in adapted.iter().filter(|(_, rank)| *rank != commonest) {
        let name = if module.is_parameter() { module.weight_name() } else { module.path.clone() };
        rank_pattern.push((name.clone(), *rank));
        alpha_pattern.push((name, *rank as f64));
    }
    let (parameters, others): (Vec<&Module>, Vec<&Module>) =
        adapted.iter().map(|(module, _)| *module).partition(|module| module.is_parameter());
    let mut settings = Settings::from_recipe(&config::Lora {
        target_modules: targets::spell(&others, modules),
        target_parameters: experts::spell(&parameters, modules)?,
        modules_to_save: terms.iter().flat_map(|term| term.adapter.settings.saved.clone()).collect(),
        lora_dropout: 0.0,
        ..Default::default()
    });
    settings.sizes = Sizes {
        r: commonest,
        lora_alpha: commonest as f64,
        rank_pattern: Patterns(rank_pattern),
        alpha_pattern: Patterns(alpha_pattern),
    };
    Ok(settings)
}
