//! Continues a text with a merged Llama model in candle-transformers, with no use of `peft`:
//! `cargo run --release --example candle -- FOLDER TEXT`. For a chat, the text has the template's tokens.

use std::fs;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use serde_json::Value;

const MOST_TOKENS: usize = 64;

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [folder, text] = &arguments[..] else { return Err("give a merged model's folder and a text".into()) };
    let (folder, device) = (Path::new(folder), &Device::Cpu);

    let mut weights = std::collections::HashMap::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            weights.extend(candle_core::safetensors::load(path, device)?);
        }
    }
    let config =
        serde_json::from_slice::<LlamaConfig>(&fs::read(folder.join("config.json"))?)?.into_config(false);
    let model = Llama::load(VarBuilder::from_tensors(weights, DType::F32, device), &config)?;
    let tokenizer = tokenizers::Tokenizer::from_file(folder.join("tokenizer.json"))?;
    let generation: Value = serde_json::from_slice(&fs::read(folder.join("generation_config.json"))?)?;
    let stops: Vec<u32> = serde_json::from_value(generation["eos_token_id"].clone())?;

    let mut tokens = tokenizer.encode(text.as_str(), false)?.get_ids().to_vec();
    let (prompt, mut cache, mut cached) = (tokens.len(), Cache::new(true, DType::F32, &config, device)?, 0);
    for _ in 0..MOST_TOKENS {
        let input = Tensor::new(&tokens[cached..], device)?.unsqueeze(0)?;
        let token = model.forward(&input, cached, &mut cache)?.squeeze(0)?.argmax(0)?.to_scalar()?;
        if stops.contains(&token) {
            break;
        }
        cached = tokens.len();
        tokens.push(token);
    }
    println!("{}", tokenizer.decode(&tokens[prompt..], false)?);
    Ok(())
}
