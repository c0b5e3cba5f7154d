//! What tells one base model from another: its weights, and the architecture that its config describes.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::base::Base;
use super::expected::{BaseIdentity, Expectation, Expected};
use crate::error::{Error, Result};
use crate::files::tensors::Tensors;
use crate::hub::CONFIG;
use crate::model::architecture::{Architecture, Dropouts};

pub const OTHER_BASE_KEY: &str = "model.allow_other_base";

/// All of a config that changes what a trained model computes.
fn architecture_of(config: &Value) -> Option<String> {
    let architecture = Architecture::parse(config, Path::new(CONFIG)).ok()?;
    Some(format!("{:?}", Architecture { dropout: Dropouts::default(), router_loss: None, ..architecture }))
}

impl BaseIdentity {
    /// How the `other` base differs from this one, if it does.
    pub fn difference_from(&self, other: &Self) -> Option<String> {
        if architecture_of(&self.config) != architecture_of(&other.config) {
            return Some(format!("their {CONFIG} files describe different architectures"));
        }
        // A tied head may be stored or left out.
        let differs =
            |(name, hash): &(&String, &String)| other.tensors.get(*name).is_some_and(|own| own != *hash);
        let differing = Vec::from_iter(self.tensors.iter().filter(differs));
        let (first, _) = differing.first()?;
        Some(format!("`{first}` differs ({} of {} tensors do)", differing.len(), self.tensors.len()))
    }
}

impl Base {
    /// This reads the tensors that have not been read yet.
    pub fn identity(&self) -> Result<BaseIdentity> {
        let weights = self.weights()?;
        for table in self.architecture.tables_on_disk() {
            weights.files.hash_table(&table)?;
        }
        let mut tensors = BTreeMap::new();
        for (name, _) in weights.used {
            let hash = weights.files.hash_of(&name)?;
            tensors.insert(name, format!("{hash:016x}"));
        }
        let mut config = self.config.clone();
        if let Value::Object(entries) = &mut config {
            // transformers records where the model lay, which is private.
            entries.retain(|key, _| !key.ends_with("name_or_path"));
        }
        Ok(BaseIdentity { config, tensors })
    }

    /// From now on, this base is refused unless it is the one of the `adapter` in that folder.
    pub fn expect(&mut self, adapter: &Path, expected: Expected) {
        self.expectation = Some(Expectation { adapter: adapter.to_owned(), expected });
    }

    /// Refuses a base that is not the expected one. `fingerprints` gives those of the loaded model.
    pub(in crate::model) fn check_expected(
        &self,
        fingerprints: impl FnOnce() -> Result<[u64; 2]>,
    ) -> Result<()> {
        let Some(Expectation { adapter, expected }) = &self.expectation else { return Ok(()) };
        let difference = match expected {
            Expected::Identity(identity) => self.difference_from(identity)?,
            Expected::Fingerprints(stored) => {
                let found = fingerprints()?.map(|hash| format!("{hash:016x}"));
                (found != *stored).then(|| format!("its weights or its {CONFIG} differ"))
            }
        };
        let Some(difference) = difference else { return Ok(()) };
        let name = self.files.name();
        let adapter = adapter.display();
        Err(Error::input(
            format!("{name} is not the model that the adapter in {adapter} was trained on: {difference}"),
            format!(
                "give that model with --set model.name_or_path=...; if this one is meant, add --set {OTHER_BASE_KEY}=true"
            ),
        ))
    }

    /// How this base differs from the `expected` one, if it does.
    pub fn difference_from(&self, expected: &BaseIdentity) -> Result<Option<String>> {
        if architecture_of(&self.config) != architecture_of(&expected.config) {
            return Ok(Some(format!("its {CONFIG} describes another architecture")));
        }
        let files = self.tensor_files()?;
        for table in self.architecture.tables_on_disk() {
            files.hash_table(&table)?;
        }
        let mut differing = Vec::new();
        for (name, hash) in &expected.tensors {
            // A tied head may be stored or left out.
            let stored = self.stored_name(&files, name);
            if !files.contains(&stored) || format!("{:016x}", files.hash_of(&stored)?) != *hash {
                differing.push(name);
            }
        }
        let count = differing.len();
        let all = expected.tensors.len();
        Ok(differing.first().map(|first| format!("`{first}` differs ({count} of {all} tensors do)")))
    }
}
