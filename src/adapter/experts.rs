//! Adapters on routers and experts, which PEFT targets as bare parameters.
//!
//! Here, the experts' A and B each lie one below the other. PEFT's file has A so too, but B as
//! [outputs, rank × experts], and it names both by the module around them.

use candle_core::Tensor;

use super::module::{Experts, Kind, Module};
use super::targets::{ends_with, is_all_linear, whole_matches};
use crate::config::Targets;
use crate::error::{Error, Result, quoted};

/// The pattern with which PEFT doubles the rank and the alpha of a gate and an `up` that are targeted together.
pub(super) const FUSED_PATTERN: &str = r".*\.gate_up_proj";

impl Module {
    /// The paths by which `target_modules` reach a router or experts.
    pub(super) fn aliases(&self) -> Vec<String> {
        match self.kind {
            Kind::Router { is_target: true } => vec![self.path.clone()],
            Kind::Experts(Experts { is_target: true, parts, .. }) => {
                parts.iter().map(|part| format!("{}.{part}", self.parent())).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// The routers and experts that `targets` reach.
pub(super) fn reached_by<'a>(targets: &Targets, modules: &'a [Module]) -> Result<Vec<&'a Module>> {
    let aliases: Vec<String> = modules.iter().flat_map(Module::aliases).collect();
    let matches = match targets {
        _ if is_all_linear(targets) => vec![true; aliases.len()],
        Targets::Names(names) => {
            aliases.iter().map(|alias| names.iter().any(|name| ends_with(alias, name))).collect()
        }
        Targets::Pattern(pattern) => {
            whole_matches(pattern, "fix `target_modules`", aliases.iter().map(String::as_str))?
        }
    };
    let mut matches = matches.into_iter();
    let mut reached = Vec::new();
    for module in modules {
        let own = Vec::from_iter(matches.by_ref().take(module.aliases().len()));
        if !own.contains(&true) {
            continue;
        }
        if own.contains(&false) {
            let parts = quoted(module.experts().into_iter().flat_map(|experts| experts.parts));
            let cause = format!(
                "the experts' {parts} are one matrix, `{}`, and only one of them is a target",
                module.path
            );
            return Err(Error::input(cause, "target both, or neither"));
        }
        reached.push(module);
    }
    Ok(reached)
}

/// The routers and experts that `target_parameters` names. Every name must match something.
pub(super) fn named<'a>(names: &[String], modules: &'a [Module]) -> Result<Vec<&'a Module>> {
    let parameters = Vec::from_iter(modules.iter().filter(|module| module.is_parameter()));
    let means = |name: &str, module: &Module| ends_with(&module.weight_name(), name);
    if let Some(name) = names.iter().find(|name| !parameters.iter().any(|module| means(name, module))) {
        let hint = match &short_names(&parameters)[..] {
            [] => "the model has no experts, so use `target_modules`".to_owned(),
            known => format!("`target_parameters` can have {}", quoted(known)),
        };
        return Err(Error::input(format!("`{name}` is no parameter of a router or of experts"), hint));
    }
    Ok(parameters.into_iter().filter(|module| names.iter().any(|name| means(name, module))).collect())
}

/// The distinct last two parts of the parameters' names.
fn short_names(parameters: &[&Module]) -> Vec<String> {
    let short_name = |module: &&Module| {
        let name = module.weight_name();
        let start = name.rmatch_indices('.').nth(1).map_or(0, |(dot, _)| dot + 1);
        name[start..].to_owned()
    };
    let mut names = Vec::from_iter(parameters.iter().map(short_name));
    names.sort_unstable();
    names.dedup();
    names
}

/// The shortest `target_parameters` by which PEFT finds exactly the `selected` routers and experts.
pub(super) fn spell(selected: &[&Module], modules: &[Module]) -> Result<Vec<String>> {
    let names = short_names(selected);
    if named(&names, modules)?.len() == selected.len() {
        return Ok(names);
    }
    Ok(selected.iter().map(|module| module.weight_name()).collect())
}

/// How one layer of experts lies in PEFT's file.
#[derive(Debug, Clone)]
pub(super) struct StoredStack {
    /// The path that its tensors' names have.
    pub path: String,
    pub experts: Experts,
}

impl StoredStack {
    /// PEFT wraps the experts' module once for each of the `adapted` parameters, the first innermost.
    pub fn of(module: &Module, adapted: &[&Module]) -> Option<Self> {
        let experts = module.experts()?;
        let later = adapted.iter().skip_while(|other| other.path != module.path).skip(1);
        let wrappers =
            later.filter(|other| other.experts().is_some() && other.parent() == module.parent()).count();
        Some(Self { path: module.parent().to_owned() + &".base_layer".repeat(wrappers), experts })
    }

    /// The shape in the file of a B that is [experts × outputs, rank] here.
    pub fn stored_shape(&self, [rows, rank]: [usize; 2]) -> [usize; 2] {
        [rows / self.experts.count, rank * self.experts.count]
    }

    pub fn store_b(&self, b: &Tensor) -> Result<Tensor> {
        let shape = self.stored_shape(b.dims2()?.into());
        let by_output = b.reshape((self.experts.count, shape[0], ()))?.permute((1, 2, 0))?.contiguous()?;
        self.experts.interleave(&by_output.reshape(&shape)?)
    }

    pub fn restore_b(&self, stored: &Tensor) -> Result<Tensor> {
        let outputs = stored.dim(0)?;
        let by_output = self.experts.deinterleave(stored)?.reshape((outputs, (), self.experts.count))?;
        Ok(by_output.permute((2, 0, 1))?.contiguous()?.reshape((self.experts.count * outputs, ()))?)
    }
}

impl Experts {
    /// Takes a matrix with a row for each output from the order of files to ours, in which each part is whole.
    pub fn deinterleave(&self, stored: &Tensor) -> Result<Tensor> {
        self.regroup(stored, [stored.dim(0)? / self.parts.len(), self.parts.len()])
    }

    pub fn interleave(&self, own: &Tensor) -> Result<Tensor> {
        self.regroup(own, [self.parts.len(), own.dim(0)? / self.parts.len()])
    }

    /// Takes the rows as a grid, and transposes that.
    fn regroup(&self, matrix: &Tensor, [rows, cols]: [usize; 2]) -> Result<Tensor> {
        if !self.is_interleaved {
            return Ok(matrix.clone());
        }
        Ok(matrix.reshape((rows, cols, ()))?.transpose(0, 1)?.contiguous()?.reshape(matrix.shape())?)
    }
}
