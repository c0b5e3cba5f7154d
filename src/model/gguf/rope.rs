//! The `rope_parameters` that turn each head as llama.cpp does with a file's keys and tables.

use std::f32::consts::TAU;

use serde_json::{Value, json};

use super::keys::Keys;
use crate::error::Result;
use crate::model::rope::Rope;

/// Each has a divisor for each frequency: at any length, for short texts, and for long ones.
pub const TABLES: [&str; 3] = ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];
/// A pair with this divisor stands still.
pub const STILL: f32 = 1e30;
const USUAL_THETA: f32 = 10_000.0;

/// `context` is the model's whole one.
pub fn parameters(keys: Keys, head_dim: u32, context: u32) -> Result<Value> {
    let theta = keys.optional("rope.freq_base")?.unwrap_or(USUAL_THETA);
    let paired = keys.optional("rope.dimension_count")?.unwrap_or(head_dim);
    let original = keys.optional("rope.scaling.original_context_length")?.unwrap_or(context);
    let amplitude: f32 = keys.optional("rope.scaling.attn_factor")?.unwrap_or(1.0);
    let factor = keys.optional("rope.scaling.factor")?.or(keys.optional("rope.scale_linear")?);
    let factor: f32 = factor.filter(|factor| *factor != 0.0).unwrap_or(1.0);
    let kind: String = keys.optional("rope.scaling.type")?.unwrap_or_else(|| "linear".to_owned());
    let [any, short, long] = TABLES.map(|name| keys.file.floats(name));

    let is_plain = factor == 1.0 || kind == "none";
    let mut parameters = match (any?, short?.zip(long?), kind.as_str()) {
        (None, Some((short, long)), _) if is_plain => long_rope([&short, &long], original, amplitude),
        (None, None, "yarn") => yarn(keys, factor, original, amplitude)?,
        _ if amplitude != 1.0 => return Err(keys.unsupported("rope.scaling.attn_factor")),
        (Some(divisors), None, _) if is_plain => of_divisors(&divisors, theta, context),
        (None, None, _) if is_plain => json!({ "rope_type": "default" }),
        (None, None, "linear") => json!({ "rope_type": "linear", "factor": factor }),
        _ => return Err(keys.unsupported("rope.scaling.type")),
    };
    parameters["rope_theta"] = theta.into();
    if paired != head_dim {
        parameters["partial_rotary_factor"] = share(paired as usize, head_dim as usize).into();
    }
    Ok(parameters)
}

/// The share whose product with `whole` is cut off to `part`.
fn share(part: usize, whole: usize) -> f64 {
    let share = part as f64 / whole as f64;
    if (share * whole as f64) as usize == part { share } else { share.next_up() }
}

fn long_rope([short, long]: [&[f32]; 2], original: u32, amplitude: f32) -> Value {
    json!({
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
        "attention_factor": amplitude,
    })
}

/// llama.cpp reads the blend's ends and the multiplier for `mistral3` alone.
fn yarn(keys: Keys, factor: f32, original: u32, amplitude: f32) -> Result<Value> {
    let own = |key: &str| -> Result<Option<f32>> {
        Ok(keys.optional(&format!("rope.scaling.yarn_{key}"))?.filter(|_| keys.prefix == "mistral3"))
    };
    let growth = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    Ok(json!({
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": own("beta_fast")?.unwrap_or(32.0),
        "beta_slow": own("beta_slow")?.unwrap_or(1.0),
        "attention_factor": amplitude * growth(1.0) / growth(own("log_multiplier")?.unwrap_or(0.0)),
    }))
}

/// The file has only the divisors. They are Gemma 4's or Llama 3's, or else LongRoPE can list them.
fn of_divisors(divisors: &[f32], theta: f32, context: u32) -> Value {
    let turning = divisors.iter().take_while(|divisor| **divisor == 1.0).count();
    if divisors[turning..].iter().all(|divisor| *divisor >= STILL) {
        return json!({ "rope_type": "proportional", "partial_rotary_factor": share(turning, divisors.len()) });
    }
    let factor = divisors.iter().copied().fold(1.0, f32::max);
    // The first pair that is blended tells the original length.
    let kept = (divisors[turning].recip() - factor.recip()) / (1.0 - factor.recip());
    let frequency = theta.powf(turning as f32 / divisors.len() as f32).recip();
    let llama3 = json!({
        "rope_type": "llama3",
        "rope_theta": theta,
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": ((1.0 + 3.0 * kept) * TAU / frequency).round() as u32,
    });
    let is_close = |(ours, theirs): (&f32, &f32)| (ours / theirs - 1.0).abs() < 1e-5;
    match Rope::parse(&json!({ "rope_parameters": llama3 }), 2 * divisors.len()) {
        Ok(rope) if rope.divisors(false).iter().zip(divisors).all(is_close) => llama3,
        _ => long_rope([divisors; 2], context, 1.0),
    }
}
