//! Finds a slot's rows in a file, which may join the matrices that have one input into one tensor.

use std::collections::BTreeMap;

use super::layout::Slot;
use crate::error::Result;
use crate::files::damaged;
use crate::files::gguf::{Element, GgufFile};

/// Each tensor that llama.cpp's converter may join, with its parts from the top down.
const JOINED: [(&str, &[&str]); 3] = [
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
];

#[derive(Clone)]
pub struct Place {
    /// The name of the file's tensor.
    pub tensor: String,
    pub element: Element,
    /// How many of that tensor's rows lie above the slot's, and how many below.
    pub rows_around: [usize; 2],
}

/// `heights` has the length of the first axis of each of the model's slots, by their names.
pub fn find(file: &GgufFile, slot: &Slot, heights: &BTreeMap<String, usize>) -> Result<Place> {
    let missing = || damaged(file.path(), format!("the tensor `{}` is missing", slot.name));
    let name_of = |part: &str| slot.name.replace(slot.part, part);
    let height = |parts: &[&str]| parts.iter().filter_map(|part| heights.get(&name_of(part))).sum::<usize>();
    let joined = JOINED.iter().filter_map(|(whole, parts)| {
        let at = parts.iter().position(|part| *part == slot.part)?;
        Some((name_of(whole), [height(&parts[..at]), height(&parts[at + 1..])]))
    });
    let mut candidates = [(slot.name.clone(), [0, 0])].into_iter().chain(joined);
    let (stored, name, rows_around) = candidates
        .find_map(|(name, rows_around)| Some((file.tensor(&name)?, name, rows_around)))
        .ok_or_else(missing)?;

    let mut shape = slot.shape.clone();
    shape[0] += rows_around[0] + rows_around[1];
    // Writers differ in whether they list an axis of one element.
    let long_axes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|len| *len > 1));
    let has_whole_rows = slot.grid[2].is_multiple_of(stored.element.block_len());
    if long_axes(&stored.shape) != long_axes(&shape) || !has_whole_rows {
        let cause = format!("`{name}` has the shape {:?}, and its keys describe {shape:?}", stored.shape);
        return Err(damaged(file.path(), cause));
    }
    Ok(Place { tensor: name, element: stored.element, rows_around })
}
