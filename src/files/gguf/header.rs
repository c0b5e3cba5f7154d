//! The start of a GGUF file: its keys, and the list of its tensors. candle's reader fails on IQ4 and MXFP4.

use std::io::Read;

use serde_json::{Map, Value};

use super::element::Element;

/// These are several times what the largest tokenizers take.
const MAX_BYTES: u64 = 128 << 20;
const MAX_VALUES: u64 = 1 << 22;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_AXES: u32 = 4;
const USUAL_ALIGNMENT: u64 = 32;
const ARRAY: u32 = 9;

#[derive(Debug)]
pub struct TensorInfo {
    /// Rows first, as everywhere here. The file lists it in reverse.
    pub shape: Vec<usize>,
    pub element: Element,
    /// From the start of the file.
    pub start: u64,
}

impl TensorInfo {
    pub fn bytes(&self) -> usize {
        self.element.bytes(self.shape.iter().product())
    }
}

#[derive(Debug)]
pub enum Fault {
    Damaged(String),
    UnreadType { tensor: String, name: String },
}

type Parsed<T> = Result<T, Fault>;

fn damaged<T>(cause: impl Into<String>) -> Parsed<T> {
    Err(Fault::Damaged(cause.into()))
}

pub struct Header {
    pub keys: Map<String, Value>,
    pub tensors: Vec<(String, TensorInfo)>,
}

impl Header {
    /// `size` is that of the whole file, in which every tensor must lie.
    pub fn read(source: impl Read, size: u64) -> Parsed<Self> {
        let mut reader = Reader { source, size, position: 0, values: 0 };
        if size < 4 || reader.fixed()? != *b"GGUF" {
            return damaged("this is not a GGUF file (a Git LFS pointer, perhaps)");
        }
        match reader.u32()? {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 => return damaged("it is for big-endian machines"),
            version => return damaged(format!("it is of GGUF's version {version}, and not of 2 or 3")),
        }
        let tensor_count = reader.u64()?;
        if tensor_count > MAX_TENSORS {
            return damaged(format!("it lists {tensor_count} tensors, and the limit is {MAX_TENSORS}"));
        }
        let mut keys = Map::new();
        for _ in 0..reader.count()? {
            let key = reader.text()?;
            let kind = reader.u32()?;
            let value = if kind == ARRAY { reader.array()? } else { reader.value(kind)? };
            if keys.insert(key.clone(), value).is_some() {
                return damaged(format!("it has the key `{key}` twice"));
            }
        }
        let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Parsed<Vec<_>>>()?;

        let alignment = keys.get("general.alignment").map_or(Some(USUAL_ALIGNMENT), Value::as_u64);
        let Some(alignment) = alignment.filter(|bytes| bytes.is_power_of_two()) else {
            return damaged("`general.alignment` is no power of two");
        };
        let data_start = reader.position.next_multiple_of(alignment);
        let mut end = data_start;
        // As in llama.cpp, each tensor follows the one before, so that a damaged offset or shape is noticed.
        for (name, tensor) in &mut tensors {
            let start = end.next_multiple_of(alignment);
            if tensor.start != start - data_start {
                return damaged(format!("`{name}` does not start where the tensor before it ends"));
            }
            tensor.start = start;
            end = start.saturating_add(tensor.bytes() as u64);
            if end > size {
                return damaged(format!("it is cut short: it has {size} bytes, and `{name}` ends at {end}"));
            }
        }
        Ok(Self { keys, tensors })
    }
}

struct Reader<R> {
    source: R,
    size: u64,
    position: u64,
    /// How many keys and items of arrays the file has announced so far.
    values: u64,
}

impl<R: Read> Reader<R> {
    fn bytes(&mut self, len: u64) -> Parsed<Vec<u8>> {
        self.position = self.position.saturating_add(len);
        if self.position > self.size {
            return damaged(format!("it is cut short: its header goes on past its {} bytes", self.size));
        }
        if self.position > MAX_BYTES {
            return damaged(format!("its header passes the limit of {} MiB", MAX_BYTES >> 20));
        }
        let mut bytes = vec![0; len as usize];
        self.source.read_exact(&mut bytes).map_err(|cause| Fault::Damaged(cause.to_string()))?;
        Ok(bytes)
    }

    fn fixed<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let bytes = self.bytes(N as u64)?;
        Ok(std::array::from_fn(|at| bytes[at]))
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    fn count(&mut self) -> Parsed<u64> {
        let count = self.u64()?;
        self.values = self.values.saturating_add(count);
        if self.values > MAX_VALUES {
            return damaged(format!("its header passes the limit of {MAX_VALUES} values"));
        }
        Ok(count)
    }

    fn text(&mut self) -> Parsed<String> {
        let len = self.u64()?;
        let start = self.position;
        String::from_utf8(self.bytes(len)?).or(damaged(format!("the text at byte {start} is not UTF-8")))
    }

    fn value(&mut self, kind: u32) -> Parsed<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.fixed()?).into(),
            1 => i8::from_le_bytes(self.fixed()?).into(),
            2 => u16::from_le_bytes(self.fixed()?).into(),
            3 => i16::from_le_bytes(self.fixed()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.fixed()?).into(),
            6 => f32::from_le_bytes(self.fixed()?).into(),
            7 => (self.fixed()? != [0]).into(),
            8 => self.text()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.fixed()?).into(),
            12 => f64::from_le_bytes(self.fixed()?).into(),
            _ => return damaged(format!("a value before byte {} has the type {kind}", self.position)),
        })
    }

    fn array(&mut self) -> Parsed<Value> {
        let kind = self.u32()?;
        (0..self.count()?).map(|_| self.value(kind)).collect()
    }

    /// Its `start` counts from the first tensor's as yet.
    fn tensor(&mut self) -> Parsed<(String, TensorInfo)> {
        let name = self.text()?;
        let axes = self.u32()?;
        if !(1..=MAX_AXES).contains(&axes) {
            return damaged(format!("`{name}` has {axes} axes"));
        }
        let mut shape = (0..axes).map(|_| Ok(self.u64()? as usize)).collect::<Parsed<Vec<_>>>()?;
        let number = self.u32()?;
        let Some(element) = Element::numbered(number) else {
            return Err(Fault::UnreadType { tensor: name, name: Element::name_of_unread(number) });
        };
        let has_whole_blocks = shape[0].is_multiple_of(element.block_len());
        shape.reverse();
        let bytes_in_f32 = shape.iter().try_fold(4, |all: usize, len| all.checked_mul(*len));
        if !has_whole_blocks || bytes_in_f32.is_none_or(|bytes| bytes == 0) {
            return damaged(format!("`{name}` cannot have the shape {shape:?}"));
        }
        Ok((name, TensorInfo { shape, element, start: self.u64()? }))
    }
}
