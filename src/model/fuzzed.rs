//! Whatever a model's or an adapter's config, or a device map, holds, it is read or refused.

use std::fs;
use std::path::Path;

use super::Architecture;
use crate::adapter::{self, Adapter};
use crate::config::DeviceMap;
use crate::fuzz::fuzz;
use crate::placement::{Layout, OUTER_PARTS};
use crate::testing::fixture;

fn config_of(model: &str) -> Vec<u8> {
    fs::read(fixture(&format!("{model}/config.json"))).unwrap()
}

fn architecture(config: &[u8]) -> Option<Architecture> {
    let parsed = Architecture::parse(&serde_json::from_slice(config).ok()?, Path::new("config.json"));
    parsed.inspect_err(|error| assert!(error.is_bad_input(), "{error}")).ok()
}

#[test]
fn configs_of_models() {
    let families = "bert distilbert gemma2 gemma3_text gpt2 phi3 qwen2 qwen3 roberta smollm3 lfm2 lfm3 qwen3_moe mixtral \
                    gpt_oss gemma4_text gemma3 gemma4 mistral3 qwen3_5_moe modernbert"
        .split(' ');
    let models = families
        .map(|name| format!("families/{name}"))
        .chain(["llama", "mistral", "layoutlmv2"].map(String::from));
    let configs: Vec<_> = models.map(|model| config_of(&model)).collect();
    assert!(configs.iter().all(|config| architecture(config).is_some()));
    fuzz(&configs.iter().map(Vec::as_slice).collect::<Vec<_>>(), |config| {
        let Some(mut architecture) = architecture(config) else { return };
        if architecture.is_encoder() {
            architecture.head = super::HeadKind::Sequence;
        }
        assert!(architecture.tensors().len() > architecture.blocks());
    });
}

#[test]
fn configs_of_adapters() {
    let modules = architecture(&config_of("llama")).unwrap().modules();
    let folder = tempfile::tempdir().unwrap();
    for start in ["llama-start", "variants/rslora"].map(fixture) {
        fs::copy(start.join(adapter::WEIGHTS_FILE), folder.path().join(adapter::WEIGHTS_FILE)).unwrap();
        let load = |config: &[u8]| {
            fs::write(folder.path().join(adapter::CONFIG_FILE), config).unwrap();
            Adapter::load(folder.path(), &modules).map(drop)
        };
        let config = fs::read(start.join(adapter::CONFIG_FILE)).unwrap();
        load(&config).unwrap();
        fuzz(&[&config], |config| {
            load(config).unwrap_or_else(|error| assert!(error.is_bad_input(), "{error}"))
        });
    }
}

#[test]
fn device_maps() {
    let ours = br#"{ embed = 0, layers.0 = "cuda:0", "layers.1-2" = 1, head = "cpu" }"#;
    let printed =
        br#""{'model.embed_tokens': 0, 'model.layers': 1, 'model.norm': 'cpu', 'lm_head': 'cpu:1'}""#;
    fuzz(&[ours, printed], |written| {
        let value = String::from_utf8_lossy(written).parse::<toml::Value>();
        let Ok(Ok(DeviceMap::Table(table))) = value.map(toml::Value::try_into) else { return };
        match Layout::from_table(&table, 3, &super::Family::containers()) {
            Ok(layout) => assert_eq!(layout.0.len(), 3 + OUTER_PARTS),
            Err(error) => assert!(error.is_bad_input(), "{error}"),
        }
    });
}
