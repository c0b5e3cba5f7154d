//! A GGUF file that was written here, read back under the names and in the layouts of transformers.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use candle_core::quantized::ggml_file::qtensor_from_ggml;
use candle_core::quantized::gguf_file::{Content, TensorInfo};
use candle_core::{Device::Cpu, Tensor};
use xxhash_rust::xxh3::Xxh3;

use super::dialect::Dialect;
use super::encoding::{band_rows, bytes_of};
use super::layout::Slot;
use crate::error::{Error, Result};
use crate::files::tensors::Tensors;
use crate::run::bundle::Bundle;

pub struct Written {
    path: PathBuf,
    file: Mutex<File>,
    data_start: u64,
    /// By the names of transformers.
    tensors: HashMap<String, (Slot, TensorInfo)>,
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::failure(format!("cannot read {} back: {cause}", path.display()))
}

impl Written {
    /// `path` has the merged model of `bundle`.
    pub fn open(bundle: &Bundle, path: &Path) -> Result<Self> {
        let dialect = Dialect::of(&bundle.base.architecture)?;
        let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
        let mut content =
            Content::read(&mut BufReader::new(&file)).map_err(|cause| unreadable(path, cause))?;
        let mut tensors = HashMap::new();
        for (name, shape) in dialect.model.tensors() {
            let slot = Slot::new(&dialect, &name, &shape)?;
            let Some(info) = content.tensor_infos.remove(&slot.name) else { continue };
            if info.shape.dims() != slot.shape {
                return Err(unreadable(path, format!("`{}` has the shape {:?}", slot.name, info.shape)));
            }
            tensors.insert(name, (slot, info));
        }
        Ok(Self {
            path: path.to_owned(),
            file: Mutex::new(file),
            data_start: content.tensor_data_offset,
            tensors,
        })
    }

    fn find(&self, name: &str) -> Result<&(Slot, TensorInfo)> {
        self.tensors.get(name).ok_or_else(|| unreadable(&self.path, format!("it has nothing for `{name}`")))
    }

    /// Some of the file's rows; those of a vector are its elements.
    fn band(&self, (slot, info): &(Slot, TensorInfo), rows: Range<usize>, hash: &mut Xxh3) -> Result<Tensor> {
        let row_bytes = bytes_of(info.ggml_dtype, slot.shape[1..].iter().product());
        let (start, mut bytes) = (
            self.data_start + info.offset + (rows.start * row_bytes) as u64,
            vec![0; rows.len() * row_bytes],
        );
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let read = file.seek(SeekFrom::Start(start)).and_then(|_| file.read_exact(&mut bytes));
        read.map_err(|cause| unreadable(&self.path, cause))?;
        hash.update(&bytes);
        let shape = [&[rows.len()], &slot.shape[1..]].concat();
        let values = qtensor_from_ggml(info.ggml_dtype, &bytes, shape, &Cpu)?.dequantize(&Cpu)?;
        Ok(values.to_dtype(slot.held_as(info.ggml_dtype))?)
    }
}

impl Tensors for Written {
    fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    fn read_hashed(&self, name: &str) -> Result<(Tensor, u64)> {
        let stored @ (slot, info) = self.find(name)?;
        let (rows, step) = (slot.shape[0], band_rows(slot.shape[1..].iter().product()));
        let whole = Tensor::zeros(slot.shape.as_slice(), slot.held_as(info.ggml_dtype), &Cpu)?;
        let mut hash = Xxh3::new();
        for first in (0..rows).step_by(step) {
            whole.slice_set(&self.band(stored, first..rows.min(first + step), &mut hash)?, 0, first)?;
        }
        Ok((slot.restore(whole)?, hash.digest()))
    }

    fn read_rows(&self, name: &str, rows: &[u32]) -> Result<Tensor> {
        let stored @ (slot, _) = self.find(name)?;
        if !slot.is_verbatim() || rows.is_empty() {
            return Ok(self.read_hashed(name)?.0.index_select(&Tensor::new(rows, &Cpu)?, 0)?);
        }
        let row = |row: &u32| self.band(stored, *row as usize..*row as usize + 1, &mut Xxh3::new());
        Ok(Tensor::cat(&rows.iter().map(row).collect::<Result<Vec<_>>>()?, 0)?)
    }
}
