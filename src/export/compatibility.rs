//! Which adapters can be added up: those of one base, one tokenizer and one head.

use std::path::Path;

use crate::adapter::Module;
use crate::error::{Error, Result};
use crate::model::OTHER_BASE_KEY;
use crate::run::bundle::Bundle;
use crate::run::combined::Source;
use crate::run::origin::{self, Bases};

pub fn check_pair(first: &Source, second: &Source) -> Result<()> {
    let both = format!("{} and {} cannot be combined", first.folder.display(), second.folder.display());
    let check = || {
        if !first.bundle.recipe.model.allow_other_base {
            check_base(first, second)?;
            check_tokenizer(&first.bundle, &second.bundle)?;
        }
        check_head(&first.bundle, &second.bundle)?;
        check_shapes(&first.bundle, &second.bundle)?;
        check_new_rows(&first.bundle, &second.bundle)
    };
    check().map_err(|error| error.at(both))
}

fn check_base(first: &Source, second: &Source) -> Result<()> {
    let anyway = format!("add --set {OTHER_BASE_KEY}=true");
    match origin::compare_bases(&first.folder, &second.folder)? {
        Bases::Same => return Ok(()),
        Bases::Different(difference) => {
            let hint = format!("combine adapters of one base; to use both on the first one's, {anyway}");
            return Err(Error::input(format!("they were trained on different bases: {difference}"), hint));
        }
        Bases::Unrecorded => {}
    }
    let places = [first, second].map(|source| place_of_base(&source.bundle));
    if places[0] != places[1] {
        let cause = format!("one has the base {}, and the other {}", places[0], places[1]);
        return Err(Error::input(cause, "if these are one model, name it with --set model.name_or_path=..."));
    }
    // One `model.name_or_path` serves all adapters, whatever they were trained on.
    if let [Some(one), Some(other)] = [first, second].map(|source| trained_on(&source.bundle))
        && one != other
    {
        let cause = format!("one was trained on a model named `{one}`, and the other on `{other}`");
        return Err(Error::input(cause, format!("if these are one model, {anyway}")));
    }
    Ok(())
}

fn place_of_base(bundle: &Bundle) -> String {
    let files = &bundle.base.files;
    match files.commit() {
        Some(commit) => {
            let file = files.gguf_file().map_or(String::new(), |file| format!(", {file}"));
            format!("{} at {commit}{file}", files.name())
        }
        None => files.name(),
    }
}

/// The base's name in the adapter's config, without its owner or its parent folders.
fn trained_on(bundle: &Bundle) -> Option<String> {
    let (name, _) = bundle.adapter.as_ref()?.settings.base.as_ref()?;
    Some(Path::new(name).file_name()?.to_string_lossy().into_owned())
}

fn check_tokenizer(first: &Bundle, second: &Bundle) -> Result<()> {
    let counts = [first, second].map(|bundle| bundle.tokenizer.token_count());
    let hint = "combine adapters that were trained with the same tokenizer and the same added tokens";
    if counts[0] != counts[1] {
        return Err(Error::input(format!("one has {} tokens, and the other {}", counts[0], counts[1]), hint));
    }
    if first.tokenizer.fingerprint(counts[0])? != second.tokenizer.fingerprint(counts[1])? {
        return Err(Error::input("their tokenizers have different tokens, or split text differently", hint));
    }
    Ok(())
}

fn check_head(first: &Bundle, second: &Bundle) -> Result<()> {
    if first.task != second.task {
        let [one, other] = [first, second].map(|bundle| {
            if bundle.task.writes_text() { "a language model".to_owned() } else { bundle.task.to_string() }
        });
        let cause = format!("one is an adapter for {one}, and the other for {other}");
        return Err(Error::input(cause, "combine adapters that have the same kind of head"));
    }
    if first.classes != second.classes {
        let [one, other] = [first, second].map(|bundle| bundle.classes.join(", "));
        let cause = format!("one has the labels {one:.200}, and the other {other:.200}");
        return Err(Error::input(cause, "train both with the same `data.labels`, in the same order"));
    }
    let pooling = |bundle: &Bundle| {
        let sentences = bundle.base.architecture.sentences.as_ref()?;
        Some((sentences.pooling, sentences.normalizes, sentences.lowercases))
    };
    if pooling(first) != pooling(second) {
        let cause = "they make an embedding of a text in different ways";
        return Err(Error::input(cause, "combine adapters that pool and normalize alike"));
    }
    Ok(())
}

fn check_shapes(first: &Bundle, second: &Bundle) -> Result<()> {
    let rows = [first, second].map(|bundle| bundle.base.architecture.vocabulary);
    if rows[0] != rows[1] {
        let cause = format!("one has an embedding of {} rows, and the other of {}", rows[0], rows[1]);
        return Err(Error::input(cause, "combine adapters whose embeddings were resized alike"));
    }
    let shapes =
        |bundle: &Bundle| Vec::from_iter(bundle.base.architecture.modules().iter().map(Module::tensors));
    if shapes(first) != shapes(second) {
        return Err(Error::input("their bases have different layers", "combine adapters of one base"));
    }
    Ok(())
}

/// The frozen rows of added tokens are a part of the base, which each adapter brings along.
fn check_new_rows(first: &Bundle, second: &Bundle) -> Result<()> {
    for table in first.base.grown_tables() {
        let is_whole =
            |bundle: &&Bundle| bundle.adapter.as_ref().is_some_and(|own| own.saved(&table.path).is_some());
        if [first, second].iter().any(is_whole) {
            continue;
        }
        let values = |bundle: &Bundle| bundle.base.floats(&table.weight_name(), &table.shape);
        if values(first)? != values(second)? {
            let cause = format!("their added tokens began with different rows of `{}`", table.path);
            return Err(Error::input(cause, "combine adapters that were trained on one resized model"));
        }
    }
    Ok(())
}
