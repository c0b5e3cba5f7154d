//! The frequencies of rotary position embeddings.

use std::collections::HashMap;
use std::f32::consts::TAU;

use serde_json::Value as Json;

use super::config_json::{as_positive, invalid, unsupported};
use super::input::Input;
use crate::error::{Error, Result};
use crate::ops::{Device, RopeTables, Value};

#[derive(Debug, Clone)]
pub struct Rope {
    pub theta: f32,
    pub scaling: Scaling,
    pub head_dim: usize,
    /// So many of a head's first channels are paired and turned.
    pub paired: usize,
}

#[derive(Debug, Clone)]
pub enum Scaling {
    Linear {
        factor: f32,
    },
    /// Slow frequencies are divided by `factor`, fast ones kept, and those between blended.
    Llama3 {
        factor: f32,
        low: f32,
        high: f32,
        original_length: f32,
    },
    /// Only the first pairs turn, and their frequencies are divided by `factor`.
    Proportional {
        turning_pairs: usize,
        factor: f32,
    },
    /// Like Llama 3's, but blended by the pair's number.
    Yarn {
        factor: f32,
        original_length: f32,
        /// The numbers of turns, within the original length, at which the blend starts and ends.
        turns: [f32; 2],
        /// Whether the blend starts and ends at whole pairs.
        truncates: bool,
        amplitude: f32,
    },
    /// Each frequency has a divisor for rows of up to `original_length` tokens, and one for longer rows.
    Long {
        divisors: [Vec<f32>; 2],
        original_length: usize,
        /// What the cosines and sines are multiplied by.
        amplitude: f32,
    },
}

impl Rope {
    /// transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5, `rope_parameters`.
    pub fn parse(config: &Json, head_dim: usize) -> Result<Self> {
        let groups = [&config["rope_scaling"], &config["rope_parameters"]];
        let group = groups.into_iter().find(|group| !group.is_null()).unwrap_or(&Json::Null);
        let field = |key: &str| [&group[key], &config[key]].into_iter().find(|value| !value.is_null());
        let number = |key: &str| {
            let cause = || format!("RoPE's `{key}` must be a number above 0 that fits 32 bits");
            field(key).and_then(as_positive).ok_or_else(|| Error::input(cause(), "get the file again"))
        };
        let optional = |key: &str| {
            field(key).filter(|value| value.as_f64() != Some(0.0)).map(|_| number(key)).transpose()
        };
        let share = match field("partial_rotary_factor") {
            Some(share) => share
                .as_f64()
                .filter(|share| *share > 0.0 && *share <= 1.0)
                .ok_or_else(|| unsupported("partial_rotary_factor", share))?,
            None => 1.0,
        };
        let mut paired = (head_dim as f64 * share) as usize;
        // The model's own value comes first, as in transformers.
        let original_length = || {
            let key = "original_max_position_embeddings";
            let stated = [&config[key], &group[key], &config["max_position_embeddings"]];
            let length = stated.into_iter().find(|value| !value.is_null()).and_then(as_positive);
            let length = length.filter(|length| (2.0..=u32::MAX as f32).contains(length));
            length.ok_or_else(|| invalid(format!("RoPE's `{key}` is out of range")))
        };
        let stretch = |original: f32| match field("factor") {
            Some(_) => number("factor"),
            None => Ok(number("max_position_embeddings")? / original),
        };
        let scaling = match group.get("rope_type").or(group.get("type")).filter(|kind| *kind != "default") {
            None => Scaling::Linear { factor: 1.0 },
            Some(kind) if kind == "linear" => Scaling::Linear { factor: number("factor")? },
            Some(kind) if kind == "llama3" => Scaling::Llama3 {
                factor: number("factor")?,
                low: number("low_freq_factor")?,
                high: number("high_freq_factor")?,
                original_length: number("original_max_position_embeddings")?,
            },
            Some(kind) if kind == "longrope" => {
                let list =
                    |key: &str| serde_json::from_value::<Vec<f32>>(group[key].clone()).unwrap_or_default();
                let original = original_length()?;
                let factor = stretch(original)?;
                let amplitude = match field("attention_factor") {
                    Some(_) => number("attention_factor")?,
                    None => (1.0 + factor.max(1.0).ln() / original.ln()).sqrt(),
                };
                Scaling::Long {
                    divisors: ["short_factor", "long_factor"].map(list),
                    original_length: original as usize,
                    amplitude,
                }
            }
            Some(kind) if kind == "proportional" => {
                let turning_pairs = std::mem::replace(&mut paired, head_dim) / 2;
                Scaling::Proportional { turning_pairs, factor: optional("factor")?.unwrap_or(1.0) }
            }
            Some(kind) if kind == "yarn" => {
                let original_length = original_length()?;
                let factor = stretch(original_length)?;
                let growth = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
                let amplitude =
                    match (field("attention_factor"), optional("mscale")?.zip(optional("mscale_all_dim")?)) {
                        (Some(_), _) => number("attention_factor")?,
                        (None, Some((weight, divisor_weight))) => growth(weight) / growth(divisor_weight),
                        (None, None) => growth(1.0),
                    };
                let turns = [optional("beta_fast")?.unwrap_or(32.0), optional("beta_slow")?.unwrap_or(1.0)];
                Scaling::Yarn {
                    factor,
                    original_length,
                    turns,
                    truncates: group["truncate"] != false,
                    amplitude,
                }
            }
            Some(kind) => return Err(unsupported("rope_type", kind)),
        };
        let theta = if field("rope_theta").is_some() { number("rope_theta")? } else { 10_000.0 };
        Ok(Self { theta, scaling, head_dim, paired })
    }

    pub fn fits(&self) -> bool {
        let has_all = |divisors: &Vec<f32>| {
            2 * divisors.len() == self.paired && divisors.iter().all(|one| one.is_normal() && *one > 0.0)
        };
        if matches!(&self.scaling, Scaling::Long { divisors, .. } if !divisors.iter().all(has_all)) {
            return false;
        }
        let is_finite =
            self.frequencies(false).iter().all(|one| one.is_finite()) && self.amplitude().is_finite();
        self.paired > 0 && self.paired.is_multiple_of(2) && is_finite
    }

    pub fn is_partial(&self) -> bool {
        self.paired < self.head_dim
    }

    /// The positions that it is meant for, in a model whose config states so many.
    pub fn stretched(&self, stated: f64) -> f64 {
        let stretched = match self.scaling {
            Scaling::Linear { factor } => stated * f64::from(factor),
            Scaling::Yarn { factor, original_length, .. } => f64::from(original_length) * f64::from(factor),
            _ => stated,
        };
        stretched.max(stated)
    }

    /// What the cosines and sines are multiplied by.
    pub fn amplitude(&self) -> f32 {
        match self.scaling {
            Scaling::Long { amplitude, .. } | Scaling::Yarn { amplitude, .. } => amplitude,
            _ => 1.0,
        }
    }

    /// The length from which a whole row has other frequencies.
    pub fn long_from(&self) -> Option<usize> {
        if let Scaling::Long { original_length, .. } = self.scaling {
            Some(original_length + 1)
        } else {
            None
        }
    }

    fn frequencies(&self, is_long: bool) -> Vec<f32> {
        let scaled = |frequency: f32, index: usize| match self.scaling {
            Scaling::Long { ref divisors, .. } => frequency / divisors[usize::from(is_long)][index],
            Scaling::Linear { factor } => frequency / factor,
            Scaling::Llama3 { factor, low, high, original_length } => {
                let kept = ((original_length * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
            Scaling::Proportional { turning_pairs, factor } => {
                if index < turning_pairs {
                    frequency / factor
                } else {
                    0.0
                }
            }
            Scaling::Yarn { factor, original_length, turns, truncates, .. } => {
                let [first, last] = self.blended_pairs(original_length, turns, truncates);
                let stretched = ((index as f32 - first) / (last - first)).clamp(0.0, 1.0);
                frequency / factor * stretched + frequency * (1.0 - stretched)
            }
        };
        (0..self.paired / 2).map(|index| scaled(self.plain_frequency(index), index)).collect()
    }

    fn plain_frequency(&self, pair: usize) -> f32 {
        self.theta.powf((2 * pair) as f32 / self.paired as f32).recip()
    }

    /// The pairs at which YaRN's blend starts and ends.
    fn blended_pairs(&self, original_length: f32, turns: [f32; 2], truncates: bool) -> [f32; 2] {
        let channels = self.paired as f64;
        let [first, last] = turns.map(|turns| {
            let wavelength = f64::from(original_length) / f64::from(turns);
            channels * (wavelength / std::f64::consts::TAU).ln() / (2.0 * f64::from(self.theta).ln())
        });
        let [first, last] = if truncates { [first.floor(), last.ceil()] } else { [first, last] };
        let [first, last] = [first.max(0.0) as f32, last.min(channels - 1.0) as f32];
        [first, if first == last { last + 0.001 } else { last }]
    }

    /// What the scaling divides each frequency by.
    pub fn divisors(&self, is_long: bool) -> Vec<f32> {
        let frequencies = self.frequencies(is_long).into_iter().enumerate();
        frequencies.map(|(pair, scaled)| self.plain_frequency(pair) / scaled).collect()
    }

    /// The angles are rounded to f32, as in transformers.
    pub fn tables(&self, device: &Device, input: &Input) -> Result<RopeTables> {
        let frequencies = [false, true].map(|is_long| self.frequencies(is_long));
        let amplitude = self.amplitude();
        let half = self.paired / 2;
        let mut cos = Vec::with_capacity(input.positions.len() * half);
        let mut sin = Vec::with_capacity(input.positions.len() * half);
        // The rows of a batch repeat their positions, and a GPU waits for these tables, so each is computed once.
        let mut computed = HashMap::new();
        for (position, length) in input.positions.iter().zip(&input.row_lengths) {
            let is_long = self.long_from().is_some_and(|from| *length as usize >= from);
            if let Some(&start) = computed.get(&(*position, is_long)) {
                cos.extend_from_within(start..start + half);
                sin.extend_from_within(start..start + half);
                continue;
            }
            computed.insert((*position, is_long), cos.len());
            for frequency in &frequencies[usize::from(is_long)] {
                let (sine, cosine) = (*position as f32 * frequency).sin_cos();
                cos.push(cosine * amplitude);
                sin.push(sine * amplitude);
            }
        }
        let shape = [input.positions.len(), half];
        Ok(RopeTables {
            cos: Value::from_vec(device, cos, shape)?,
            sin: Value::from_vec(device, sin, shape)?,
            head_dim: self.head_dim,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Expected, assert_close};

    #[test]
    fn frequencies_match_transformers_in_both_spellings() {
        let cases = Expected::json("rope");
        assert!(cases.as_array().unwrap().len() >= 6);
        for case in cases.as_array().unwrap() {
            let want: Vec<f32> = serde_json::from_value(case["inv_freq"].clone()).unwrap();
            let got = Rope::parse(&case["config"], 2 * want.len()).unwrap().frequencies(false);
            let ratios: Vec<f32> = got.iter().zip(&want).map(|(got, want)| got / want).collect();
            assert_close(&ratios, &vec![1.0; want.len()], 1e-6);
        }
    }
}
