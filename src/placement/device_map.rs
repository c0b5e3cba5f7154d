//! Which device each part of a model is on, and reading that from `model.device_map`'s table.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::config::DeviceName;
use crate::error::{Error, Result};

/// A device for each part, in the order of use: the embedding, the blocks, the final norm, the head.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout(pub Vec<DeviceName>);

/// The embedding, the final norm and the head are the parts besides the blocks.
pub const OUTER_PARTS: usize = 3;

/// Describes neighbouring parts as a table's keys name them: `embed, layers.0-15`.
fn describe(parts: Range<usize>, blocks: usize) -> String {
    let first = parts.start.max(1) - 1;
    let last = parts.end.min(blocks + 1).saturating_sub(1);
    let layers = if last == first + 1 {
        format!("layers.{first}")
    } else {
        format!("layers.{first}-{}", last.max(1) - 1)
    };
    let has_norm = parts.contains(&(blocks + 1));
    let has_head = parts.contains(&(blocks + 2));
    let end = if has_norm && has_head {
        "head"
    } else if has_norm {
        "model.norm"
    } else {
        "lm_head"
    };
    let names = [(parts.start == 0, "embed"), (first < last, &layers), (has_norm || has_head, end)];
    names.into_iter().filter(|(has, _)| *has).map(|(_, name)| name).collect::<Vec<_>>().join(", ")
}

/// Describes any `parts`, which are in rising order.
pub fn describe_all(parts: &[usize], blocks: usize) -> String {
    let runs = parts.chunk_by(|a, b| a + 1 == *b).map(|run| describe(run[0]..run[0] + run.len(), blocks));
    runs.collect::<Vec<_>>().join(", ")
}

/// The parts that a key names.
fn parts_of(key: &str, blocks: usize, containers: &[&str]) -> Result<Range<usize>> {
    let hint = format!(
        "the keys are `embed`, `head`, and layers from 0 to {}, such as `layers.0-{}`",
        blocks - 1,
        blocks / 2
    );
    let unknown = || Error::input(format!("`{key}` names no part of the model"), &hint);
    let name = containers.iter().fold(key, |key, prefix| key.strip_prefix(prefix).unwrap_or(key));
    let layers = match name {
        "" => return Ok(0..blocks + OUTER_PARTS),
        "model" | "transformer" => return Ok(0..blocks + 2),
        "embed" | "embed_tokens" | "wte" | "embeddings" => return Ok(0..1),
        // These have no weights of their own, or lie with the embedding.
        "rotary_emb" | "rotary_emb_local" | "embed_dropout" | "drop" | "wpe" => return Ok(0..0),
        // And these lie with the classifier.
        "pooler" | "pre_classifier" | "dropout" => return Ok(0..0),
        "layers" | "h" | "layer" | "encoder" => return Ok(1..blocks + 1),
        "norm" | "ln_f" => return Ok(blocks + 1..blocks + 2),
        "lm_head" | "score" => return Ok(blocks + 2..blocks + 3),
        "head" | "classifier" => return Ok(blocks + 1..blocks + 3),
        _ => ["layers.", "h.", "layer."]
            .iter()
            .find_map(|prefix| name.strip_prefix(prefix))
            .ok_or_else(unknown)?,
    };
    if let Some((layer, _)) = layers.split_once('.') {
        let hint = format!("a layer stays whole: put `layers.{layer}` on one device");
        return Err(Error::input(format!("`{key}` is a part of a layer"), hint));
    }
    let (first, last) = layers.split_once('-').unwrap_or((layers, layers));
    match [first, last].map(|number| number.trim().parse::<usize>()) {
        [Ok(first), Ok(last)] if first <= last && last < blocks => Ok(first + 1..last + 2),
        _ => Err(unknown()),
    }
}

/// For each part of a model of so many `blocks`, the part at the same depth of one of `other_blocks`.
pub fn matching_parts(blocks: usize, other_blocks: usize) -> impl Iterator<Item = usize> {
    let of_blocks = (0..blocks).map(move |block| 1 + block * other_blocks / blocks);
    [0].into_iter().chain(of_blocks).chain([other_blocks + 1, other_blocks + 2])
}

impl Layout {
    pub fn all_on(device: DeviceName, blocks: usize) -> Self {
        Self(vec![device; blocks + OUTER_PARTS])
    }

    /// A key may start with any of the `containers`, as those of a printed `hf_device_map` do.
    pub fn from_table(
        table: &BTreeMap<String, DeviceName>,
        blocks: usize,
        containers: &[&str],
    ) -> Result<Self> {
        let mut owners: Vec<Option<(&str, DeviceName)>> = vec![None; blocks + OUTER_PARTS];
        for (key, device) in table {
            for part in parts_of(key, blocks, containers)? {
                if let Some((other, _)) = owners[part].replace((key, *device)) {
                    let cause =
                        format!("`{other}` and `{key}` both hold {}", describe(part..part + 1, blocks));
                    return Err(Error::input(cause, "name each part once; a range includes its last layer"));
                }
            }
        }
        if let Some(first) = owners.iter().position(Option::is_none) {
            let end = first + owners[first..].iter().take_while(|owner| owner.is_none()).count();
            let neighbour = owners[..first].iter().rev().chain(&owners[end..]).flatten().next();
            let gap = describe(first..end, blocks);
            let device = neighbour.map_or(DeviceName::Cpu(0), |owner| owner.1);
            let entries: Vec<_> = gap.split(", ").map(|key| format!("\"{key}\" = \"{device}\"")).collect();
            return Err(Error::input(
                format!("no device is given for {gap}"),
                format!("add {}", entries.join(", ")),
            ));
        }
        Ok(Self(owners.into_iter().flatten().map(|(_, device)| device).collect()))
    }

    /// Lists the devices in the order of first use.
    pub fn devices(&self) -> Vec<DeviceName> {
        let is_first = |(at, device): &(usize, &DeviceName)| !self.0[..*at].contains(device);
        self.0.iter().enumerate().filter(is_first).map(|(_, device)| *device).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::DeviceMap;
    use crate::model::Family;

    fn read(written: &str) -> Vec<String> {
        let DeviceMap::Table(table) = written.parse::<toml::Value>().unwrap().try_into().unwrap() else {
            unreachable!()
        };
        Layout::from_table(&table, 3, &Family::containers())
            .unwrap()
            .0
            .into_iter()
            .map(String::from)
            .collect()
    }

    #[test]
    fn our_keys_and_a_printed_hf_device_map_mean_the_same() {
        let want = ["cuda:0", "cuda:0", "cuda:1", "cuda:1", "cpu:0", "cpu:0"];
        assert_eq!(read(r#"{ embed = 0, layers.0 = "cuda:0", "layers.1-2" = 1, head = "cpu" }"#), want);
        let printed = "{'model.embed_tokens': 0, 'model.layers.0': 0, 'model.layers.1': 1, 'model.layers.2': 1, \
                       'model.norm': 'cpu', 'model.rotary_emb': 'cpu', 'lm_head': 'cpu'}";
        assert_eq!(read(&format!("\"{printed}\"")), want);
        assert_eq!(read("\"{'': 2}\""), ["cuda:2"; 6]);
    }

    #[test]
    fn a_layer_is_found_under_each_familys_path() {
        for key in [
            "model.layers.1",
            "transformer.h.1",
            "bert.encoder.layer.1",
            "roberta.encoder.layer.1",
            "distilbert.transformer.layer.1",
            "layoutlmv2.encoder.layer.1",
        ] {
            assert_eq!(parts_of(key, 3, &Family::containers()).unwrap(), 2..3, "{key}");
        }
    }

    #[test]
    fn the_shipped_maps_cover_32_layers() {
        for text in
            [include_str!("../../configs/2-gpus.toml"), include_str!("../../configs/4-gpus-pipeline.toml")]
        {
            let recipe: crate::config::Recipe = toml::from_str(text).unwrap();
            let DeviceMap::Table(table) = recipe.model.device_map else { unreachable!() };
            assert_eq!(
                Layout::from_table(&table, 32, &Family::containers()).unwrap().devices(),
                [0, 1].map(DeviceName::cuda)
            );
        }
    }

    #[test]
    fn a_description_names_exactly_its_parts() {
        for (start, end) in (0..6).flat_map(|start| (start + 1..=6).map(move |end| (start, end))) {
            let named: Vec<_> = describe(start..end, 3)
                .split(", ")
                .flat_map(|key| parts_of(key, 3, &Family::containers()).unwrap())
                .collect();
            assert_eq!(named, (start..end).collect::<Vec<_>>());
        }
    }
}
