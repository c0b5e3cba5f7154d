//! The KV cache's pages.

use candle_core::{Device::Cpu, Result, Tensor};
use peft_kernels::{PAGE_SLOTS, PageLayout};

/// The pages, once each row of the keys and the values is in its slot.
pub fn store_keys(layout: PageLayout, slots: &[u32], [pages, keys, values]: [&Tensor; 3]) -> Result<Tensor> {
    let mut stored = pages.flatten_all()?;
    for (places, rows) in places_of(layout, slots)?.iter().zip([keys, values]) {
        stored = stored.scatter(places, &rows.flatten_all()?, 0)?;
    }
    stored.reshape(pages.shape())
}

/// The keys and the values, with a row for each of `slots`.
pub fn stored_keys(layout: PageLayout, slots: &[u32], pages: &Tensor) -> Result<[Tensor; 2]> {
    let rows_at = |places| pages.flatten_all()?.index_select(places, 0)?.reshape((slots.len(), ()));
    let [keys, values] = &places_of(layout, slots)?;
    Ok([rows_at(keys)?, rows_at(values)?])
}

/// Where each channel of the slots' keys lies, and each of their values.
fn places_of(layout: PageLayout, slots: &[u32]) -> Result<[Tensor; 2]> {
    let mut keys = Vec::new();
    let mut values = Vec::new();
    for slot in slots {
        for head in 0..layout.kv_heads {
            for channel in 0..layout.head_dim {
                keys.push((layout.key_start(*slot, head) + channel * PAGE_SLOTS) as i64);
                values.push((layout.value_start(*slot, head) + channel) as i64);
            }
        }
    }
    Ok([Tensor::new(keys, &Cpu)?, Tensor::new(values, &Cpu)?])
}
