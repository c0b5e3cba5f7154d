//! Which modules `target_modules` means, by PEFT's rules.

use super::{Kind, Module};
use crate::config::Targets;
use crate::error::{Error, Result, closest, quoted};

fn is_named(module: &Module, name: &str) -> bool {
    let is_suffix = module.path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    is_suffix && module.kind != Kind::Classifier
}

/// The distinct last parts of the modules' paths.
fn short_names<'a>(modules: impl IntoIterator<Item = &'a Module>) -> Vec<&'a str> {
    let mut names: Vec<_> = modules.into_iter().filter_map(|module| module.path.rsplit('.').next()).collect();
    names.sort_unstable();
    names.dedup();
    names
}

/// Every target must match something: PEFT trains on without a misspelt one.
pub fn select<'a>(targets: &Targets, modules: &'a [Module]) -> Result<Vec<&'a Module>> {
    let adaptable: Vec<_> = modules.iter().filter(|module| module.is_linear()).collect();
    let names = short_names(adaptable.iter().copied());
    let example = adaptable.first().map_or("", |module| &module.path);
    let choices = format!("the model's modules are {}, with paths such as `{example}`", quoted(&names));
    let selected: Vec<_> = match targets {
        Targets::Pattern(_) if *targets == Targets::all_linear() => return Ok(adaptable),
        Targets::Names(given) if given == &["all-linear"] => return Ok(adaptable),
        Targets::Names(given) => {
            if let Some(name) = given.iter().find(|name| !modules.iter().any(|module| is_named(module, name)))
            {
                let guess =
                    closest(name, names).map_or(String::new(), |meant| format!("did you mean `{meant}`? "));
                return Err(Error::input(format!("the target `{name}` matches no module"), guess + &choices));
            }
            modules.iter().filter(|module| given.iter().any(|name| is_named(module, name))).collect()
        }
        Targets::Pattern(pattern) => {
            let hint =
                format!("text is a regular expression for a whole path, and names go in a list; {choices}");
            let regex = fancy_regex::Regex::new(&format!("^(?:{pattern})$")).map_err(|cause| {
                Error::input(format!("`{pattern}` is not a regular expression: {cause}"), &hint)
            })?;
            let matched: Vec<_> = modules
                .iter()
                .filter(|module| {
                    module.kind != Kind::Classifier && regex.is_match(&module.path).unwrap_or(false)
                })
                .collect();
            if matched.is_empty() {
                return Err(Error::input(format!("the target `{pattern}` matches no module"), hint));
            }
            matched
        }
    };
    match selected.iter().find(|module| !module.is_linear()) {
        Some(module) => {
            Err(Error::input(format!("an adapter on `{}` is not supported yet", module.path), choices))
        }
        None if selected.is_empty() => Err(Error::input("the list of targets is empty", choices)),
        None => Ok(selected),
    }
}

/// The shortest list by which PEFT finds exactly `selected`.
pub fn spell(selected: &[&Module], modules: &[Module]) -> Targets {
    let names = short_names(selected.iter().copied());
    let named = modules.iter().filter(|module| names.iter().any(|name| is_named(module, name)));
    Targets::Names(match named.count() == selected.len() {
        true => names.into_iter().map(str::to_owned).collect(),
        false => selected.iter().map(|module| module.path.clone()).collect(),
    })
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
        let spelt = |targets| select(&targets, &modules).map(|selected| spell(&selected, &modules)).ok();

        assert_eq!(spelt(Targets::all_linear()), Some(names(&["q_proj", "up_proj"])));
        assert_eq!(spelt(names(&["1.q_proj"])), Some(names(&["layers.1.q_proj"])));
        assert_eq!(spelt(Targets::Pattern(r"(?!.*up).*_proj".into())), Some(names(&["q_proj"])));
        for refused in [names(&["proj"]), names(&["q_proj", "k_proj"]), names(&[]), names(&["lm_head"])] {
            assert_eq!(spelt(refused), None);
        }
        assert_eq!(spelt(Targets::Pattern("q_proj".into())), None);
    }
}
