//! `peft push`

use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::HumanBytes;

use super::console::print;
use super::table::aligned;
use crate::config::Layers;
use crate::error::{Error, Result};
use crate::hub::{Destination, Upload, check_destination_id};
use crate::run::bundle::Bundle;
use crate::run::origin::Origin;
use crate::run::publish::{Kind, PublicBase, Publication, is_unedited};
use crate::run::recipe::has_stored_recipe;
use crate::sweep::winner_or_self;

#[derive(Args)]
pub struct PushArgs {
    /// A run, a sweep, a checkpoint, a PEFT adapter, a merged model or a GGUF file
    #[arg(long, value_name = "DIR")]
    from: PathBuf,
    /// The repository, as OWNER/NAME; it is created if there is none
    repo: String,
    /// Let everyone see it; without this, only a private repository is written to
    #[arg(long)]
    public: bool,
    /// List the files that would be sent, and make no request
    #[arg(long)]
    dry_run: bool,
}

pub fn run(PushArgs { from, repo, public, dry_run }: &PushArgs) -> Result<()> {
    check_destination_id(repo)?;
    let publication = choose_files(&winner_or_self(from.clone()), repo)?;
    check_base(&publication, repo)?;
    let (message, noun) = match publication.kind {
        Kind::Adapter => ("Upload an adapter", "the adapter"),
        Kind::Model => ("Upload a merged model", "the model"),
        Kind::Gguf => ("Upload a GGUF file", "the GGUF file"),
    };
    let visibility = if *public { "public" } else { "private" };
    let mut files = publication.files.clone();
    if *dry_run {
        files.insert(0, publication.card);
        print_files(&files)?;
        return print(format_args!("would push {noun} to the {visibility} repository {repo}\n"));
    }

    let destination = Destination::open(repo, *public)?;
    if takes_card(&destination, &publication)? {
        files.insert(0, publication.card.clone());
    }
    let stale = publication.stale_among(&destination.files);
    destination.commit(message, &files, &stale)?;

    print_files(&files)?;
    if !stale.is_empty() {
        let names = stale.join(", ");
        let parent = &destination.parent;
        print(format_args!("removed an earlier model's {names}; the commit {parent} still has them\n"))?;
    }
    print(format_args!("pushed {noun} to the {visibility} repository {}\n", destination.address()))
}

fn choose_files(from: &Path, repo: &str) -> Result<Publication> {
    let mut publication = Publication::of(from, repo)?;
    // Release 0.1.0 kept the base's quantization in the recipe alone, which is not sent.
    if publication.kind == Kind::Adapter && has_stored_recipe(from) && Origin::read(from)?.is_none() {
        let bundle = Bundle::open(from, Layers::default(), Layers::default())?;
        publication.add_origin(&Origin::of(&bundle.recipe, &bundle.base, &bundle.tokenizer)?)?;
    }
    Ok(publication)
}

fn check_base(publication: &Publication, repo: &str) -> Result<()> {
    match &publication.base {
        Some(PublicBase::Hub { id, .. }) if id.eq_ignore_ascii_case(repo) => {
            let cause = format!("{repo} is the adapter's own base model, which the adapter would replace");
            return Err(Error::input(cause, "give another repository"));
        }
        Some(PublicBase::Local(name)) => tracing::warn!(
            "the base model `{name}` is a local one, so whoever loads the adapter must have it too; \
             the result of `peft merge` needs no base"
        ),
        _ => {}
    }
    Ok(())
}

/// A card that someone has written or edited on the Hub stays. A GGUF file is added beside whatever a card describes.
fn takes_card(destination: &Destination, publication: &Publication) -> Result<bool> {
    let name = &publication.card.name;
    if !destination.files.contains(name) {
        return Ok(true);
    }
    if publication.kind == Kind::Gguf {
        return Ok(false);
    }
    if destination.read(name)?.is_some_and(|contents| is_unedited(&contents)) {
        return Ok(true);
    }
    tracing::warn!("the repository keeps its own {name}; to get a new card, delete that one and push again");
    Ok(false)
}

fn print_files(files: &[Upload]) -> Result<()> {
    let rows: Vec<_> =
        files.iter().map(|file| [file.name.clone(), HumanBytes(file.size()).to_string()]).collect();
    print(format_args!("{}\n", aligned(&rows, 1..2).join("\n")))
}
