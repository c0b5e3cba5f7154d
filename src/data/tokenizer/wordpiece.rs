//! The vocabulary of a BERT tokenizer that has a `vocab.txt` and no `tokenizer.json`.

use tokenizers::Tokenizer;
use tokenizers::models::wordpiece::WordPiece;

use super::class::{self, Class};
use super::declared::SpecialTokens;
use super::sources::Sources;
use crate::error::{Error, Result};
use crate::files::damaged;

/// The result has the vocabulary and the added tokens. Its class gives it the other steps.
pub fn read(sources: &Sources) -> Result<Tokenizer> {
    let Sources { path, config, special_map, .. } = sources;
    let class = class::picked_name(sources);
    // Other classes keep a `vocab.txt` too, and split text in other ways.
    if Class::named(class) != Some(Class::Bert) || config["do_basic_tokenize"] == false {
        let cause = format!("{}: this {class} does not split text as BERT's does", path.display());
        return Err(Error::input(cause, "use a model that has a tokenizer.json"));
    }
    let broken = |cause| damaged(path, cause);
    let model = WordPiece::from_file(&path.to_string_lossy()).build().map_err(broken)?;
    let mut tokenizer = Tokenizer::new(model);

    let specials = SpecialTokens::read(Class::Bert, config, special_map);
    for name in ["unk_token", "cls_token", "sep_token"] {
        let text = specials.text_of(name).unwrap_or(name);
        if tokenizer.token_to_id(text).is_none() {
            return Err(damaged(path, format!("it lacks the token {text}")));
        }
    }
    let listed = specials.listed(sources, &tokenizer);
    tokenizer.add_tokens(listed.values().cloned()).map_err(broken)?;
    for (id, token) in listed {
        if tokenizer.token_to_id(&token.content) != Some(id) {
            return Err(damaged(path, format!("the added token {} cannot have the id {id}", token.content)));
        }
    }
    Ok(tokenizer)
}
