//! Gives a record to folders that have none: those of release 0.1.0, and copies that lost theirs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use fancy_regex::Regex;
use xxhash_rust::xxh3::xxh3_64;

use super::checkpoint::{self, hex};
use super::names::{
    CHECKSUMS_FILE, DATA_CHECK_FILE, HTML_FILE, LABELS_FILE, MODEL_CARD_FILE, OPTIMIZER_FILE, PROMPTING_FILE,
    SAMPLE_ANSWERS_FILE, STATE_FILE, SUMMARY_FILE, bundle_files,
};
use super::provenance::Provenance;
use super::recipe::has_stored_recipe;
use super::save;
use crate::adapter;
use crate::data::tokenizer::TOKENIZER_FILE;
use crate::error::Result;
use crate::files::owned::checksum_of;
use crate::files::{Owned, read_json};

/// Nobody edits these, so in a run's folder their names are proof enough.
const KNOWN_BY_NAME: [&str; 8] = [
    adapter::WEIGHTS_FILE,
    adapter::INIT_FILE,
    SUMMARY_FILE,
    DATA_CHECK_FILE,
    SAMPLE_ANSWERS_FILE,
    STATE_FILE,
    CHECKSUMS_FILE,
    OPTIMIZER_FILE,
];

/// People seldom edit these, so a twin in another of the run's folders is proof enough. A template or a config may
/// have had the same edit in every copy.
const KNOWN_BY_TWIN: [&str; 4] = [TOKENIZER_FILE, "vocab.txt", PROMPTING_FILE, LABELS_FILE];

/// The pages of every release have this, so that they can be told from a user's own.
const REPORT_SIGNATURE: &str = r#"<meta name="generator" content="peft "#;

/// Every model card of release 0.1.0, and no other text.
const FIRST_CARD: &str = r#"\A---
(base_model: "[^"]*"\n)?library_name: peft
pipeline_tag: text-(generation|classification)
tags:
- lora
---

# A LoRA adapter

Rank \d+, alpha \S+, \d+ weights\. It was trained on \d+ rows, with the base model (unquantized|in \w+)\.
`recipe\.toml` has every setting\. Run these from this folder\.

```sh
peft (generate --from \. --prompt "Hello"|predict --from \. --input rows\.jsonl)
peft merge --from \. --output merged
```

## transformers

```python
from peft import PeftModel
from transformers import AutoModelFor\w+, AutoTokenizer

base = AutoModelFor\w+\.from_pretrained\("[^"]*"(, id2label=dict\(enumerate\(\[.*\]\)\))?\)
(base\.resize_token_embeddings\(\d+\)\n)?model = PeftModel\.from_pretrained\(base, "\."\)
tokenizer = AutoTokenizer\.from_pretrained\("\."\)
```
(
## vLLM

(This adapter [\w ]+, so it must be merged first\.\n\n)?```sh
(vllm serve .+ --enable-lora --max-lora-rank \d+ --lora-modules adapter=\.( --chat-template chat_template\.jinja)?|peft merge --from \. --output merged\nvllm serve merged)
```

## llama\.cpp and Ollama

(This adapter [\w ]+, so it must be merged first\.|The adapter alone, on a GGUF file of the base model:

```sh
peft export --from \. --output adapter\.gguf --format gguf
llama-server -m base\.gguf --lora adapter\.gguf( --jinja --chat-template-file chat_template\.jinja)?
```

Or merged:)

```sh
peft merge --from \. --output gguf/model\.gguf --format gguf --dtype q8_0
llama-server -m gguf/model\.gguf --jinja
ollama create my-model -f gguf/Modelfile
```
)?\z"#;

/// Names with the checksums of contents that `peft` is known to write.
pub type KnownFiles = BTreeSet<(String, String)>;

/// The tokenizer's files and their like, as a run on these inputs writes them, and as release 0.1.0 did.
pub fn written_by(provenance: Provenance) -> Result<KnownFiles> {
    let mut texts = save::text_files(provenance)?;
    texts.extend(provenance.tokenizer.files(provenance.train.prompting.chat)?);
    texts.extend(provenance.tokenizer.source_files());
    Ok(texts.iter().map(|(name, contents)| ((*name).to_owned(), hex(xxh3_64(contents)))).collect())
}

pub fn has_report(folder: &Path) -> bool {
    is_report(&folder.join(HTML_FILE))
}

/// Whether `peft` wrote the page at `path`.
pub fn is_report(path: &Path) -> bool {
    // Reading a pipe or a device might never end.
    path.is_file() && fs::read_to_string(path).is_ok_and(|page| page.contains(REPORT_SIGNATURE))
}

fn has_first_card(folder: &Path) -> bool {
    let card = fs::read_to_string(folder.join(MODEL_CARD_FILE)).unwrap_or_default();
    Regex::new(FIRST_CARD).and_then(|pattern| pattern.is_match(&card)).unwrap_or(false)
}

/// Records the files of `runs` and of their checkpoints that are provably as `peft` wrote them. Besides the `known`
/// files, the checkpoints' checksums show that.
pub fn adopt(runs: &[&Path], mut known: KnownFiles) -> Result<()> {
    let mut folders: Vec<PathBuf> = Vec::new();
    for run in runs {
        if has_stored_recipe(run) {
            folders.push(run.to_path_buf());
        }
        folders.extend(checkpoint::list(run).into_iter().map(|(_, folder)| folder));
    }
    let mut unrecorded = Vec::new();
    for folder in &folders {
        let owned = Owned::open(folder)?;
        if !owned.is_recorded() && !folder.is_symlink() {
            unrecorded.push((folder, owned));
        }
    }
    if unrecorded.is_empty() {
        return Ok(());
    }

    let mut seen = KnownFiles::new();
    for folder in &folders {
        known.extend(read_json::<BTreeMap<String, String>>(&folder.join(CHECKSUMS_FILE)).unwrap_or_default());
        for name in KNOWN_BY_TWIN {
            let Some(checksum) = checksum_of(&folder.join(name)) else { continue };
            known.extend(seen.replace((name.to_owned(), checksum)));
        }
    }

    for (folder, mut owned) in unrecorded {
        let is_known = |name: &&str| {
            checksum_of(&folder.join(name))
                .is_some_and(|checksum| known.contains(&((*name).to_owned(), checksum)))
        };
        let mut names = KNOWN_BY_NAME.to_vec();
        names.extend(bundle_files().into_iter().filter(is_known));
        if has_report(folder) {
            names.push(HTML_FILE);
        }
        if has_first_card(folder) {
            names.push(MODEL_CARD_FILE);
        }
        owned.adopt(&names)?;
    }
    Ok(())
}
