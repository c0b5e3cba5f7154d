//! Which modules `target_modules`, `modules_to_save` and the patterns mean, by PEFT's rules.

use super::module::{Kind, Module};
use crate::config::{Patterns, Targets};
use crate::error::{Error, Result, closest, quoted};

/// What PEFT adds to `modules_to_save` for a classifier.
pub const CLASSIFIERS: [&str; 3] = ["classifier", "pre_classifier", "score"];

/// Where the text model lies in a model of several towers.
pub const TEXT_TOWER: &str = "model.language_model.";

pub(super) fn ends_with(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether `expression`, which is made of `pattern`, matches a path.
fn matcher(pattern: &str, expression: &str, hint: &str) -> Result<impl Fn(&str) -> Result<bool> + use<>> {
    let regex = fancy_regex::Regex::new(expression);
    let regex = regex
        .map_err(|cause| Error::input(format!("`{pattern}` is not a regular expression: {cause}"), hint))?;
    let pattern = pattern.to_owned();
    Ok(move |path: &str| {
        let failed =
            |cause| Error::input(format!("`{pattern}` cannot be tried on `{path}`: {cause}"), "simplify it");
        regex.is_match(path).map_err(failed)
    })
}

/// For each of `paths`, whether a regular expression matches all of it.
pub(super) fn whole_matches<'a>(
    pattern: &str,
    hint: &str,
    paths: impl Iterator<Item = &'a str>,
) -> Result<Vec<bool>> {
    paths.map(matcher(pattern, &format!("^(?:{pattern})$"), hint)?).collect()
}

pub(super) fn paths_of<'a>(modules: &'a [&Module]) -> impl Iterator<Item = &'a str> {
    modules.iter().map(|module| module.path.as_str())
}

pub(super) fn is_all_linear(targets: &Targets) -> bool {
    *targets == Targets::all_linear() || matches!(targets, Targets::Names(given) if given == &["all-linear"])
}

/// Whether `name` means a module in `target_modules`.
fn exists(name: &str, modules: &[Module]) -> bool {
    let is_meant = |module: &Module| {
        if module.is_parameter() {
            return module.aliases().iter().any(|alias| ends_with(alias, name));
        }
        ends_with(&module.path, name)
    };
    modules.iter().any(is_meant)
}

/// Drops the names that the model lacks, as long as one remains: people give PEFT one list for all models.
pub(super) fn without_absent(targets: Targets, modules: &[Module]) -> Targets {
    let exists = |name: &String| exists(name, modules);
    match targets {
        Targets::Names(names) if names.iter().any(exists) => {
            Targets::Names(names.into_iter().filter(exists).collect())
        }
        other => other,
    }
}

fn is_named(module: &Module, name: &str) -> bool {
    ends_with(&module.path, name) && is_adaptable(module)
}

/// Routers and experts are targeted in a way of their own.
fn is_adaptable(module: &Module) -> bool {
    module.kind != Kind::Classifier && !module.is_parameter()
}

/// The distinct last parts of the modules' paths.
fn short_names<'a>(modules: impl IntoIterator<Item = &'a Module>) -> Vec<&'a str> {
    let mut names: Vec<_> = modules.into_iter().filter_map(|module| module.path.rsplit('.').next()).collect();
    names.sort_unstable();
    names.dedup();
    names
}

/// Every target must match something: PEFT trains on without a misspelt one. If the adapter `has_parameters` to
/// target, it needs no module.
pub fn select<'a>(targets: &Targets, modules: &'a [Module], has_parameters: bool) -> Result<Vec<&'a Module>> {
    let adaptable: Vec<_> = modules.iter().filter(|module| module.is_linear()).collect();
    let names = short_names(adaptable.iter().copied());
    let example = adaptable.first().map_or("", |module| &module.path);
    let mut choices = format!("the model's modules are {}, with paths such as `{example}`", quoted(&names));
    if modules.iter().any(Module::is_parameter) {
        choices += "; `target_parameters` takes its routers and experts";
    }
    let selected: Vec<_> = match targets {
        _ if is_all_linear(targets) => return Ok(adaptable),
        Targets::Names(given) => {
            // PEFT's `all-linear` lists a classifier's inner layer, and then trains that whole.
            if let Some(name) = given.iter().find(|name| !exists(name, modules)) {
                let guess =
                    closest(name, names).map_or(String::new(), |meant| format!("did you mean `{meant}`? "));
                return Err(Error::input(format!("the target `{name}` matches no module"), guess + &choices));
            }
            modules.iter().filter(|module| given.iter().any(|name| is_named(module, name))).collect()
        }
        Targets::Pattern(pattern) => {
            let hint =
                format!("text is a regular expression for a whole path, and names go in a list; {choices}");
            let mut matched: Vec<_> = modules.iter().filter(|module| is_adaptable(module)).collect();
            let mut is_match = whole_matches(pattern, &hint, paths_of(&matched))?.into_iter();
            matched.retain(|_| is_match.next() == Some(true));
            if matched.is_empty() && !has_parameters {
                return Err(Error::input(format!("the target `{pattern}` matches no module"), hint));
            }
            matched
        }
    };
    if selected.is_empty() && !has_parameters {
        return Err(Error::input("the list of targets is empty", choices));
    }
    Ok(selected)
}

/// The name by which a module is trained whole. BERT's pooler is its one layer.
fn whole_path(module: &Module) -> &str {
    module.path.strip_suffix(".dense").filter(|parent| ends_with(parent, "pooler")).unwrap_or(&module.path)
}

/// The modules of `modules_to_save`, and a classifier's head.
pub fn trained_whole<'a>(names: &[String], modules: &'a [Module]) -> Result<Vec<&'a Module>> {
    let means =
        |name: &str, module: &Module| ends_with(&module.path, name) || ends_with(whole_path(module), name);
    let can_be_saved = |module: &Module| module.is_table() || whole_path(module) != module.path;
    for name in names {
        let meant: Vec<_> = modules.iter().filter(|module| means(name, module)).collect();
        if meant.is_empty() || !meant.into_iter().all(can_be_saved) {
            let possible = modules.iter().filter(|module| can_be_saved(module));
            let possible: Vec<_> =
                possible.filter_map(|module| whole_path(module).rsplit('.').next()).collect();
            return Err(Error::input(
                format!("`{name}` is not a module that can be trained whole"),
                format!("`modules_to_save` can have {}", quoted(&possible)),
            ));
        }
    }
    let is_whole =
        |module: &&Module| module.kind == Kind::Classifier || names.iter().any(|name| means(name, module));
    Ok(modules.iter().filter(is_whole).collect())
}

/// For each of `modules`, the index of the first of `patterns` that means it.
pub fn first_matches<T>(patterns: &Patterns<T>, modules: &[&Module]) -> Result<Vec<Option<usize>>> {
    let hint = "a pattern stands for a module's path, or for its ending after a dot";
    let mut firsts = vec![None; modules.len()];
    for (index, (pattern, _)) in patterns.0.iter().enumerate() {
        let is_match = matcher(pattern, &format!(r"^(?:.*\.)?(?:{pattern})$"), hint)?;
        for (first, module) in firsts.iter_mut().zip(modules) {
            let name = if module.is_parameter() { module.weight_name() } else { module.path.clone() };
            if first.is_none() && is_match(&name)? {
                *first = Some(index);
            }
        }
    }
    Ok(firsts)
}

/// Every pattern must decide something.
pub fn check_patterns<T>(patterns: &Patterns<T>, modules: &[&Module]) -> Result<()> {
    let used = first_matches(patterns, modules)?;
    let Some(idle) = (0..patterns.0.len()).find(|index| !used.contains(&Some(*index))) else { return Ok(()) };
    let names = quoted(short_names(modules.iter().copied()));
    Err(Error::input(
        format!("the pattern `{}` applies to no target", patterns.0[idle].0),
        format!("the targets are {names}; put narrow patterns before wide ones"),
    ))
}

pub(super) fn lacks_head(modules: &[Module]) -> bool {
    !modules.iter().any(|module| matches!(module.kind, Kind::LanguageHead | Kind::Classifier))
}

/// The shortest targets by which PEFT finds exactly `selected`, which are no routers or experts.
pub fn spell(selected: &[&Module], modules: &[Module]) -> Targets {
    let names = short_names(selected.iter().copied());
    let named = modules.iter().filter(|module| names.iter().any(|name| is_named(module, name)));
    let reaches_experts = modules
        .iter()
        .flat_map(Module::aliases)
        .any(|alias| names.iter().any(|name| ends_with(&alias, name)));
    let reaches_pooler = lacks_head(modules) && names.contains(&"dense");
    if named.count() != selected.len() || reaches_experts || reaches_pooler {
        return Targets::Names(paths_of(selected).map(str::to_owned).collect());
    }
    // A wrapper's other towers have modules of the same short names.
    if !names.is_empty() && modules.iter().any(|module| module.path.starts_with(TEXT_TOWER)) {
        let tower = TEXT_TOWER.replace('.', r"\.");
        return Targets::Pattern(format!(r"({tower}(.*\.)?)?({})", names.join("|")));
    }
    Targets::Names(names.into_iter().map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_select_by_dotted_ending_or_whole_pattern() {
        let paths =
            ["layers.1.q_proj", "layers.1.up_proj", "layers.11.q_proj", "layers.11.up_proj", "lm_head"];
        let modules = paths.map(|path| Module {
            path: path.into(),
            shape: [1, 1],
            kind: if path == "lm_head" { Kind::LanguageHead } else { Kind::Quantized },
            has_bias: false,
            transposed: false,
        });
        let names = |names: &[&str]| Targets::Names(names.iter().map(|name| name.to_string()).collect());
        let spelt =
            |targets| select(&targets, &modules, false).map(|selected| spell(&selected, &modules)).ok();

        assert_eq!(spelt(Targets::all_linear()), Some(names(&["q_proj", "up_proj"])));
        assert_eq!(spelt(names(&["1.q_proj"])), Some(names(&["layers.1.q_proj"])));
        assert_eq!(spelt(Targets::Pattern(r"(?!.*up).*_proj".into())), Some(names(&["q_proj"])));
        for refused in [names(&["proj"]), names(&["q_proj", "k_proj"]), names(&[])] {
            assert_eq!(spelt(refused), None);
        }
        assert_eq!(spelt(Targets::Pattern("q_proj".into())), None);
    }
}
