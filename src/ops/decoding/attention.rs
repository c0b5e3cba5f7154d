//! One block's part of the KV cache, and attention over it.

use candle_core::Tensor;
use peft_kernels::cpu::{MatMut, cached_attention as cpu};
use peft_kernels::{Attention, PAGE_SLOTS, PageLayout, Segment};

use crate::backend::calls::{AttendCached, StoreKeys};
use crate::backend::cpu::Locked;
use crate::backend::{Operation, portable};
use crate::error::{Error, Result};
use crate::ops::device::{Backend, Device};
use crate::ops::host;
use crate::ops::value::{Value, expect_below};

pub struct KvPages {
    layout: PageLayout,
    /// A row for each page. A slot that was never stored to has any contents.
    pages: Value,
}

impl KvPages {
    /// It has one page.
    pub fn new(device: &Device, layout: PageLayout) -> Result<Self> {
        Ok(Self { layout, pages: Value::exact(device, [1, layout.page_len()], device.dtype())? })
    }

    pub fn device(&self) -> &Device {
        self.pages.device()
    }

    pub fn page_bytes(&self) -> usize {
        self.layout.page_len() * self.pages.dtype().size_in_bytes()
    }

    /// Makes room for at least `count` pages, and keeps what is stored.
    pub fn grow_to(&mut self, count: usize) -> Result<()> {
        let [old_count, page_len] = self.pages.shape();
        if count <= old_count {
            return Ok(());
        }
        let pages = Value::exact(self.device(), [count, page_len], self.pages.dtype())?;
        pages.rows_in(0..old_count)?.copy_from(&self.pages)?;
        self.pages = pages;
        Ok(())
    }

    /// Writes the keys and values of the segments' own tokens. `slots` is as in [`Self::attend`].
    pub fn store(&self, segments: &[Segment], slots: &[u32], [keys, values]: [&Value; 2]) -> Result<()> {
        self.check(segments, slots, keys, self.layout.kv_heads)?;
        self.check(segments, slots, values, self.layout.kv_heads)?;
        let slots =
            &Vec::from_iter(segments.iter().flat_map(|segment| &slots[segment.keys.clone()]).copied());
        let layout = self.layout;
        match self.device().backend_for(Operation::Decoding) {
            Backend::Portable => {
                let inputs = [&self.pages.widened()?, &keys.widened()?, &values.widened()?];
                self.pages.assign(&portable::store_keys(layout, slots, inputs)?)
            }
            Backend::Cpu { .. } => host::with_mats([keys, values], |[keys, values]| {
                self.pages.write(|pages| cpu::store(layout, pages, slots, keys, values))
            }),
            Backend::Gpu(gpu) => gpu.store_keys(StoreKeys {
                layout,
                pages: self.pages.buffer()?,
                slots,
                keys: keys.buffer()?,
                values: values.buffer()?,
            }),
        }
    }

    /// Causal attention. The segments' parents and keys are ranges of `slots`, and each one's keys follow its parent.
    pub fn attend(&self, spec: &Attention, slots: &[u32], queries: &Value) -> Result<Value> {
        self.check(spec.segments, slots, queries, spec.heads)?;
        let fits = [spec.kv_heads, spec.head_dim] == [self.layout.kv_heads, self.layout.head_dim]
            && spec.sinks.is_none_or(|sinks| sinks.len() == spec.heads);
        if !fits || !spec.causal || spec.bias.is_some() || spec.dropout.is_some() {
            return Err(Error::failure("attention over the KV cache got settings that it cannot take"));
        }
        match self.device().backend_for(Operation::Decoding) {
            Backend::Portable => host::forward([queries, &self.pages], |[queries, pages]: [&Tensor; 2]| {
                let [keys, values] = portable::stored_keys(self.layout, slots, pages)?;
                portable::attention(spec, [queries, &keys, &values])
            }),
            Backend::Cpu { isa, .. } => {
                let locked = Locked::new(self.pages.tensor()?)?;
                let pages = locked.slice()?;
                host::compute([queries], |out, [queries]| {
                    let out = MatMut::new(out, queries.rows(), queries.cols());
                    cpu::attend(*isa, spec, out, queries, pages, slots);
                })
            }
            Backend::Gpu(gpu) => Value::launched(self.device(), queries.shape(), |out| {
                gpu.attend_cached(AttendCached {
                    spec,
                    out,
                    queries: queries.buffer()?,
                    pages: self.pages.buffer()?,
                    slots,
                })
            }),
        }
    }

    /// `x` must have a row of so many `heads` for each of the segments' tokens.
    fn check(&self, segments: &[Segment], slots: &[u32], x: &Value, heads: usize) -> Result<()> {
        let mut covered = 0;
        for segment @ Segment { queries, keys, parent } in segments {
            if queries.start != covered
                || keys.len() != queries.len()
                || parent.end != keys.start
                || keys.end > slots.len()
            {
                return Err(Error::failure(format!(
                    "the KV cache got {segment:?}, which does not fit its slots"
                )));
            }
            covered = queries.end;
        }
        expect_below("the KV cache", slots, self.pages.shape()[0] * PAGE_SLOTS)?;
        self.pages.expect_beside("the KV cache", x, [covered, heads * self.layout.head_dim])
    }
}
