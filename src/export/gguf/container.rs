//! GGUF's container, version 3, a tensor at a time. candle's writer wants all of them in memory at once.

use std::path::Path;

use candle_core::Tensor;
use candle_core::quantized::GgmlDType;

use super::encoding::{self, bytes_of};
use crate::error::{Error, Result};
use crate::export::file_names::file_extension;
use crate::files;

const VERSION: u32 = 3;
const ALIGNMENT: usize = 32;

/// What a key can hold. Numbers are little-endian.
pub trait Encode {
    /// The format's number for the type.
    const KIND: u32;

    fn encode(&self, bytes: &mut Vec<u8>);
}

macro_rules! encode_numbers {
    ($($number:ty => $kind:literal),*) => {$(
        impl Encode for $number {
            const KIND: u32 = $kind;

            fn encode(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }
    )*};
}

encode_numbers!(u32 => 4, i32 => 5, f32 => 6, u64 => 10);

impl Encode for bool {
    const KIND: u32 = 7;

    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }
}

impl Encode for &str {
    const KIND: u32 = 8;

    fn encode(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).encode(bytes);
        bytes.extend(self.as_bytes());
    }
}

impl<T: Encode> Encode for Vec<T> {
    const KIND: u32 = 9;

    fn encode(&self, bytes: &mut Vec<u8>) {
        T::KIND.encode(bytes);
        (self.len() as u64).encode(bytes);
        self.iter().for_each(|item| item.encode(bytes));
    }
}

/// Keys and values, as the file has them.
#[derive(Default)]
pub struct Metadata {
    count: u64,
    bytes: Vec<u8>,
}

impl Metadata {
    pub fn set<T: Encode>(&mut self, key: impl AsRef<str>, value: T) {
        self.count += 1;
        key.as_ref().encode(&mut self.bytes);
        T::KIND.encode(&mut self.bytes);
        value.encode(&mut self.bytes);
    }
}

pub struct Entry {
    pub name: String,
    /// Rows first, as everywhere here. The file lists it in reverse.
    pub shape: Vec<usize>,
    pub dtype: GgmlDType,
}

impl Entry {
    /// A tensor that is stored in f32.
    pub fn exact(name: String, tensor: &Tensor) -> Self {
        Self { name, shape: tensor.dims().to_vec(), dtype: GgmlDType::F32 }
    }

    fn bytes(&self) -> usize {
        bytes_of(self.dtype, self.shape.iter().product())
    }
}

fn header(metadata: &Metadata, entries: &[Entry]) -> Result<Vec<u8>> {
    let mut bytes = b"GGUF".to_vec();
    VERSION.encode(&mut bytes);
    (entries.len() as u64).encode(&mut bytes);
    metadata.count.encode(&mut bytes);
    bytes.extend(&metadata.bytes);
    let mut offset = 0;
    for entry in entries {
        entry.name.as_str().encode(&mut bytes);
        (entry.shape.len() as u32).encode(&mut bytes);
        entry.shape.iter().rev().for_each(|len| (*len as u64).encode(&mut bytes));
        encoding::code(entry.dtype)?.encode(&mut bytes);
        (offset as u64).encode(&mut bytes);
        offset += entry.bytes().next_multiple_of(ALIGNMENT);
    }
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    Ok(bytes)
}

/// Asks `produce` for each tensor by its number in turn. The file appears whole or not at all.
pub fn write(
    path: &Path,
    metadata: &Metadata,
    entries: &[Entry],
    mut produce: impl FnMut(usize) -> Result<Tensor>,
) -> Result<()> {
    let header = header(metadata, entries)?;
    path.parent().map_or(Ok(()), files::create_folder)?;
    files::write_with(path, |file| {
        let mut put = |bytes: &[u8]| file.write_all(bytes).map_err(|cause| Error::unwritable(path, cause));
        put(&header)?;
        for (index, entry) in entries.iter().enumerate() {
            let tensor = produce(index)?.reshape(entry.shape.as_slice())?;
            encoding::encode(&entry.name, &tensor, entry.dtype, &mut put)?;
            put(&[0; ALIGNMENT][..entry.bytes().next_multiple_of(ALIGNMENT) - entry.bytes()])?;
        }
        // Something may have taken the name meanwhile.
        check_free(path)
    })
}

pub fn check_free(path: &Path) -> Result<()> {
    let (cause, hint) = match files::obstacle(path) {
        _ if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) => {
            ("is a folder, but GGUF is one file".to_owned(), "give --output a name such as model.gguf")
        }
        Some(file) if file == path => ("exists already".to_owned(), "remove it, or give another --output"),
        Some(file) => (format!("is inside the file {}", file.display()), "give another --output"),
        // llama.cpp's own files were long named `.bin`.
        None => match file_extension(path).filter(|extension| !["gguf", "bin"].contains(&extension.as_str()))
        {
            Some(other) => (
                format!("names a .{other} file, but this writes GGUF"),
                "give --output a name such as model.gguf",
            ),
            None => return Ok(()),
        },
    };
    Err(Error::input(format!("{} {cause}", path.display()), hint))
}
