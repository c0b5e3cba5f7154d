//! The model card that is published.

use xxhash_rust::xxh3::xxh3_64;

use super::clean::{PublicBase, without_local_paths};
use crate::files::shell_word;
use crate::run::model_card::{PUBLISHING_HEADING, TITLE, WHERE_TO_RUN};

const SEAL_START: &str = "\n<!-- `peft push` replaces this card until it is edited: ";

/// Ends a card with its checksum, by which a later push knows that nobody has edited it.
pub fn sealed(card: &str) -> String {
    format!("{card}{SEAL_START}{:016x} -->\n", xxh3_64(card.as_bytes()))
}

pub fn is_unedited(contents: &[u8]) -> bool {
    let text = String::from_utf8_lossy(contents);
    text.rsplit_once(SEAL_START).is_some_and(|(card, _)| sealed(card) == text)
}

/// A run's own card, without its advice on publishing. Other trainers' cards quote their settings, paths and rows.
pub fn of_run(card: &str, id: &str) -> Option<String> {
    let card = card.replace("\r\n", "\n");
    // The system message comes earlier, and may have the same heading.
    let (before, advice) = card.rsplit_once(&format!("\n{PUBLISHING_HEADING}\n"))?;
    if !before.contains(WHERE_TO_RUN) {
        return None;
    }
    let added_sections = advice.find("\n## ").map_or("", |start| &advice[start..]);
    let download = format!("Run these in a folder that has its files: `hf download {id} --local-dir .`");
    let card = format!("{}{added_sections}", before.replacen(WHERE_TO_RUN, &download, 1));
    Some(without_local_paths(&card))
}

pub fn of_adapter(base: Option<&PublicBase>, id: &str) -> String {
    let (base_model, sentence) = match base {
        Some(PublicBase::Hub { id, .. }) => {
            (format!("base_model: \"{id}\"\n"), format!("Its base model is `{id}`."))
        }
        // The Hub rejects a card whose `base_model` is not one of its ids.
        _ => (String::new(), "Its base model is not on the Hub.".to_owned()),
    };
    format!(
        "---
{base_model}library_name: peft
tags:
- lora
---

{TITLE}

{sentence} Put the adapter on that model with PEFT:

```python
from peft import PeftModel

model = PeftModel.from_pretrained(base, \"{id}\")
```
"
    )
}

pub fn of_model(is_sentence_encoder: bool, id: &str) -> String {
    let library = if is_sentence_encoder { "sentence-transformers" } else { "transformers" };
    format!(
        "---
library_name: {library}
---

# A merged model

It needs no adapter, and loads in {library} as `{id}`.
"
    )
}

pub fn of_gguf(name: &str, id: &str) -> String {
    format!(
        "---
tags:
- gguf
---

# A GGUF file

It is for llama.cpp and Ollama.

```sh
hf download {id} --local-dir . --include {}
```
",
        shell_word(name)
    )
}
