//! Safetensors and PyTorch files, a tensor at a time. They are read, not mapped: mapped pages count as
//! resident memory.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use candle_core::{DType, Device::Cpu, Tensor, WithDType};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::stored::Stored;
use super::{damaged, torch, write_with};
use crate::error::{Error, Result};

/// Room for 100,000 tensors. The format allows 100 MB, which would take gigabytes to parse.
const MAX_HEADER_BYTES: u64 = 16 << 20;
/// In elements. Their bytes are a copy, which of a whole tensor would double the memory.
const WRITTEN_AT_ONCE: usize = 1 << 20;

struct Shard {
    path: PathBuf,
    file: Mutex<File>,
    data_start: u64,
}

impl Shard {
    fn open(path: &Path) -> Result<(Self, Vec<(String, Stored)>)> {
        let file = File::open(path).map_err(|cause| Error::unreadable(path, cause))?;
        let (data_start, tensors) = match path.extension().is_some_and(|extension| extension == "bin") {
            true => (0, torch::index(&file).map_err(|cause| damaged(path, cause))?),
            false => Self::read_header(path, &file)?,
        };
        let size = file.metadata().map_err(|cause| Error::unreadable(path, cause))?.len();
        if let Some((name, _)) = tensors.iter().find(|(_, stored)| !stored.fits_in(size)) {
            return Err(damaged(path, format!("the shape of `{name}` is larger than the file")));
        }
        Ok((Self { path: path.to_owned(), file: Mutex::new(file), data_start }, tensors))
    }

    /// Where a safetensors file's data starts, and its tensors.
    fn read_header(path: &Path, mut file: &File) -> Result<(u64, Vec<(String, Stored)>)> {
        let size = file.metadata().map_err(|cause| Error::unreadable(path, cause))?.len();
        let mut length = [0; 8];
        file.read_exact(&mut length).map_err(|cause| damaged(path, cause))?;
        let length = u64::from_le_bytes(length);
        if length > size {
            return Err(damaged(path, "this is not a safetensors file (a Git LFS pointer, perhaps)"));
        }
        if length > MAX_HEADER_BYTES {
            let cause = format!(
                "{}: its header has {length} bytes, and the limit is {MAX_HEADER_BYTES}",
                path.display()
            );
            return Err(Error::input(cause, "get the file again, or save the tensors in more shards"));
        }
        let mut header = vec![0; length as usize];
        file.read_exact(&mut header).map_err(|cause| damaged(path, cause))?;
        // Deserializing checks that the offsets fit the shapes and leave no gaps.
        let header: Metadata = serde_json::from_slice(&header).map_err(|cause| damaged(path, cause))?;
        let (data_start, promised) = (8 + length, (8 + length).saturating_add(header.data_len() as u64));
        if size != promised {
            return Err(damaged(path, format!("it has {size} bytes, but its header describes {promised}")));
        }
        let stored =
            |(name, info): (String, &TensorInfo)| (name, Stored { info: info.clone(), strides: None });
        Ok((data_start, header.tensors().into_iter().map(stored).collect()))
    }

    /// Fills `bytes` with a tensor, row by row.
    fn read_whole(&self, Stored { info, strides }: &Stored, bytes: &mut [u8]) -> Result<()> {
        let (start, end) = info.data_offsets;
        let Some(strides) = strides else { return self.read_at(start, bytes) };
        let (mut span, width) = (vec![0; end - start], info.dtype.bitsize() / 8);
        self.read_at(start, &mut span)?;
        let place = |index: usize| {
            let axes = info.shape.iter().zip(strides).rev();
            axes.fold((index, 0), |(rest, at), (size, stride)| (rest / size, at + rest % size * stride)).1
        };
        for (index, element) in bytes.chunks_exact_mut(width).enumerate() {
            element.copy_from_slice(&span[place(index) * width..][..width]);
        }
        Ok(())
    }

    fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let read =
            file.seek(SeekFrom::Start(self.data_start + offset as u64)).and_then(|_| file.read_exact(bytes));
        read.map_err(|cause| Error::unreadable(&self.path, cause))
    }
}

/// A model's tensors, with the names and the layouts of transformers.
pub trait Tensors: Send + Sync {
    fn contains(&self, name: &str) -> bool;

    /// A tensor, and a hash of its bytes.
    fn read_hashed(&self, name: &str) -> Result<(Tensor, u64)>;

    /// Some rows of a matrix; the caller knows them to exist.
    fn read_rows(&self, name: &str, rows: &[u32]) -> Result<Tensor>;
}

/// The tensors of one file, or of the shards of one model.
pub struct TensorFiles {
    shards: Vec<Shard>,
    tensors: BTreeMap<String, (usize, Stored)>,
}

impl TensorFiles {
    /// Reads the headers of one or more files.
    pub fn open(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut files = Self { shards: Vec::new(), tensors: BTreeMap::new() };
        for (index, path) in paths.iter().enumerate() {
            let (shard, tensors) = Shard::open(path.as_ref())?;
            files.tensors.extend(tensors.into_iter().map(|(name, stored)| (name, (index, stored))));
            files.shards.push(shard);
        }
        Ok(files)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|(_, stored)| &stored.info.shape[..])
    }

    /// Gives each tensor the name that `rename` makes of its own.
    pub fn renamed(mut self, rename: impl Fn(&str) -> String) -> Self {
        self.tensors = self.tensors.into_iter().map(|(name, tensor)| (rename(&name), tensor)).collect();
        self
    }

    fn locate(&self, name: &str) -> Result<(&Shard, &Stored)> {
        let missing = || damaged(&self.shards[0].path, format!("the tensor `{name}` is missing"));
        self.tensors.get(name).map(|(index, stored)| (&self.shards[*index], stored)).ok_or_else(missing)
    }

    /// An error in the contents of a tensor.
    pub fn damaged(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        let of_shard = |(shard, _): (&Shard, _)| damaged(&shard.path, format!("`{name}`: {cause}"));
        self.locate(name).map_or_else(|missing| missing, of_shard)
    }

    pub fn holds(&self, name: &str, dtype: Dtype) -> bool {
        self.locate(name).is_ok_and(|(_, stored)| stored.info.dtype == dtype)
    }

    /// A tensor of any type, row by row.
    pub fn read_bytes(&self, name: &str) -> Result<Vec<u8>> {
        let (shard, stored) = self.locate(name)?;
        let mut bytes =
            vec![0; stored.info.shape.iter().product::<usize>() * stored.info.dtype.bitsize() / 8];
        shard.read_whole(stored, &mut bytes).map(|()| bytes)
    }

    fn find(&self, name: &str) -> Result<(&Shard, &Stored, DType)> {
        let (shard, stored) = self.locate(name)?;
        let dtype = match stored.info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => {
                let cause = format!("{}: `{name}` is stored as {other}", shard.path.display());
                return Err(Error::input(cause, "use weights in f32, f16 or bf16"));
            }
        };
        Ok((shard, stored, dtype))
    }

    /// Checks that a tensor is there with the right shape, and returns its type.
    pub fn expect(&self, name: &str, shape: &[usize]) -> Result<DType> {
        let (_, stored, dtype) = self.find(name)?;
        self.check_shape(name, &stored.info.shape, shape).map(|()| dtype)
    }

    /// `found` is the shape that the tensor stands for.
    pub fn check_shape(&self, name: &str, found: &[usize], wanted: &[usize]) -> Result<()> {
        if found == wanted {
            return Ok(());
        }
        let file = self.locate(name)?.0.path.display();
        let cause = format!("{file}: `{name}` has the shape {found:?}, not {wanted:?}");
        Err(Error::input(cause, "the file was made for another model or configuration"))
    }

    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.read_hashed(name).map(|(tensor, _)| tensor)
    }

    pub fn read_floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.expect(name, shape)?;
        Ok(self.read(name)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
    }
}

impl Tensors for TensorFiles {
    fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    fn read_hashed(&self, name: &str) -> Result<(Tensor, u64)> {
        let (shard, stored, dtype) = self.find(name)?;
        let mut hash = 0;
        let tensor = filled(dtype, &stored.info.shape, |bytes| {
            shard.read_whole(stored, bytes)?;
            hash = xxhash_rust::xxh3::xxh3_64(bytes);
            Ok(())
        })?;
        Ok((tensor, hash))
    }

    fn read_rows(&self, name: &str, rows: &[u32]) -> Result<Tensor> {
        let (shard, Stored { info, strides }, dtype) = self.find(name)?;
        if strides.is_some() {
            return Ok(self.read(name)?.index_select(&Tensor::new(rows, &Cpu)?, 0)?);
        }
        let row_bytes = info.shape[1] * dtype.size_in_bytes();
        filled(dtype, &[rows.len(), info.shape[1]], |bytes| {
            let mut rows = bytes.chunks_mut(row_bytes).zip(rows);
            rows.try_for_each(|(bytes, row)| {
                shard.read_at(info.data_offsets.0 + *row as usize * row_bytes, bytes)
            })
        })
    }
}

/// A tensor whose bytes are read straight into its memory.
fn filled(dtype: DType, shape: &[usize], fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Tensor> {
    fn typed<T: WithDType + bytemuck::Pod>(
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Tensor> {
        let mut values: Vec<T> = bytemuck::zeroed_vec(shape.iter().product());
        fill(bytemuck::cast_slice_mut(&mut values))?;
        Ok(Tensor::from_vec(values, shape, &Cpu)?)
    }
    match dtype {
        DType::F16 => typed::<half::f16>(shape, fill),
        DType::BF16 => typed::<half::bf16>(shape, fill),
        _ => typed::<f32>(shape, fill),
    }
}

/// Writes tensors of one type, asking `produce` for each by its number in turn, so that only one is in memory.
pub fn write(
    path: &Path,
    dtype: DType,
    shapes: &[(String, Vec<usize>)],
    mut produce: impl FnMut(usize) -> Result<Tensor>,
) -> Result<()> {
    let mut end = 0;
    let described = shapes.iter().map(|(name, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.size_in_bytes();
        (name.clone(), TensorInfo { dtype: dtype.into(), shape: shape.clone(), data_offsets: (start, end) })
    });
    let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let header =
        Metadata::new(Some(format), described.collect()).map_err(|cause| Error::unwritable(path, cause))?;
    let mut header = serde_json::to_vec(&header).map_err(|cause| Error::unwritable(path, cause))?;
    header.resize(header.len().next_multiple_of(8), b' ');
    write_with(path, |file| {
        let mut put = |bytes: &[u8]| file.write_all(bytes).map_err(|cause| Error::unwritable(path, cause));
        put(&(header.len() as u64).to_le_bytes())?;
        put(&header)?;
        (0..shapes.len()).try_for_each(|index| {
            let values = produce(index)?.flatten_all()?;
            (0..values.elem_count()).step_by(WRITTEN_AT_ONCE).try_for_each(|first| {
                let part = values.narrow(0, first, WRITTEN_AT_ONCE.min(values.elem_count() - first))?;
                put(&safetensors::View::data(&part.to_dtype(dtype)?))
            })
        })
    })
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use super::*;
    use crate::fuzz::fuzz;
    use crate::testing::{assert_close, fixture};

    const FORMATS: [&str; 3] = ["zip", "legacy", "python2"];

    #[test]
    fn pytorchs_files_hold_what_safetensors_does() {
        let reference = TensorFiles::open(&[fixture("expected/pickled.safetensors")]).unwrap();
        for format in FORMATS {
            let file = TensorFiles::open(&[fixture(&format!("pickled/{format}.bin"))]).unwrap();
            assert!(file.names().eq(reference.names()), "{format}");
            for name in file.names().filter(|name| !["ids", "mask"].contains(name)) {
                let floats =
                    |file: &TensorFiles| file.read_floats(name, reference.shape(name).unwrap()).unwrap();
                assert_close(&floats(&file), &floats(&reference), 0.0);
                assert_eq!(file.read_hashed(name).unwrap().1, reference.read_hashed(name).unwrap().1);
            }
            for name in ["transposed", "lower_rows"] {
                let rows =
                    |file: &TensorFiles| file.read_rows(name, &[2, 0]).unwrap().to_vec2::<f32>().unwrap();
                assert_eq!(rows(&file), rows(&reference));
            }
            assert!(file.read("ids").is_err_and(|error| error.cause().contains("I64")));
        }
    }

    #[test]
    fn a_tensor_that_is_written_in_parts_is_whole() {
        let (folder, shape) = (tempfile::tempdir().unwrap(), [WRITTEN_AT_ONCE / 2 + 1, 3]);
        let (path, count) = (folder.path().join("a.safetensors"), shape[0] * shape[1]);
        let ramp = Tensor::arange(0.0, count as f32, &Cpu).unwrap().reshape(&shape).unwrap();
        write(&path, DType::F32, &[("a".to_owned(), shape.into())], |_| Ok(ramp.clone())).unwrap();
        let stored = &candle_core::safetensors::load(path, &Cpu).unwrap()["a"];
        assert!(stored.to_vec2::<f32>().unwrap() == ramp.to_vec2::<f32>().unwrap());
    }

    #[test]
    fn a_pytorch_file_that_is_cut_short_is_bad_input() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pytorch_model.bin");
        for format in FORMATS {
            let whole = std::fs::read(fixture(&format!("pickled/{format}.bin"))).unwrap();
            for len in (0..whole.len() - 1).step_by(41) {
                std::fs::write(&path, &whole[..len]).unwrap();
                assert!(
                    TensorFiles::open(&[&path]).is_err_and(|error| error.is_bad_input()),
                    "{format}: {len}"
                );
            }
        }
    }

    /// Opens a file of these contents, and reads each of its tensors of floats.
    fn opened(name: &str, contents: &[u8]) -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), contents).unwrap();
        let file = TensorFiles::open(&[folder.path().join(name)])?;
        for (name, (_, stored)) in &file.tensors {
            if matches!(stored.info.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) {
                file.read(name)?;
            }
        }
        Ok(())
    }

    fn safetensors(header: &[u8], data: usize) -> Vec<u8> {
        [&(header.len() as u64).to_le_bytes(), header, &vec![0; data]].concat()
    }

    #[track_caller]
    fn assert_refused(name: &str, contents: &[u8], cause: &str) {
        let error = opened(name, contents).unwrap_err();
        assert!(error.is_bad_input() && error.cause().contains(cause), "{error}");
    }

    #[test]
    fn a_header_has_a_limit() {
        let mut header = b"{}".to_vec();
        header.resize(MAX_HEADER_BYTES as usize, b' ');
        opened("a.safetensors", &safetensors(&header, 0)).unwrap();
        header.push(b' ');
        assert_refused("a.safetensors", &safetensors(&header, 0), "the limit is 16777216");
    }

    #[test]
    fn a_few_bytes_cannot_ask_for_much_memory() {
        let empty = br#"{"a":{"dtype":"F32","shape":[0,4294967296,4294967296],"data_offsets":[0,0]}}"#;
        assert_refused("a.safetensors", &safetensors(empty, 0), "larger than the file");
        let pickle = |codes: &[u8]| [torch::LEGACY_MAGIC, b"N.N.", codes, b".]."].concat();
        assert_refused("a.bin", &pickle(b"X\xff\xff\xff\xff"), "too long");
        // A pair of pairs of pairs, and so on, each built from the one before.
        assert_refused("a.bin", &pickle(&[b"N", &b"q\0h\0\x86".repeat(30)[..]].concat()), "too large");
        assert_refused("a.bin", &pickle(&[b"N", &[0x85; 100_000][..]].concat()), "too deeply");
        // One number, a billion times over by a stride of 0.
        let repeated =
            b"}U\x01actorch._utils\n_rebuild_tensor_v2\n((U\x01sctorch\nFloatStorage\nU\x010U\x03cpuK\x01tQ\
                         K\0J\0\0\0\x40\x85K\0\x85tRs.]U\x010a.\x01\0\0\0\0\0\0\0\0\0\0\0";
        assert_refused("a.bin", &pickle(repeated), "larger than the file");
        // Each element of a tensor with strides costs a step for each axis.
        let axes = [b"(", &b"K\x01".repeat(17)[..], b"t"].concat();
        let (start, _) = repeated.split_at(repeated.iter().position(|code| *code == b'J').unwrap());
        assert_refused("a.bin", &pickle(&[start, &axes, &axes, b"tRs"].concat()), "not a plain tensor");
    }

    fn check_outcome(outcome: Result<()>) {
        assert!(outcome.as_ref().err().is_none_or(Error::is_bad_input), "{outcome:?}");
    }

    #[test]
    fn fuzzed_safetensors_are_read_or_refused() {
        let header = br#"{"__metadata__":{"format":"pt"},"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},
            "b":{"dtype":"BF16","shape":[4],"data_offsets":[24,32]},"c":{"dtype":"F16","shape":[0,2,2],"data_offsets":[32,32]}}"#;
        opened("a.safetensors", &safetensors(header, 32)).unwrap();
        fuzz(&[header], |header| check_outcome(opened("a.safetensors", &safetensors(header, 32))));
        fuzz(&[&safetensors(header, 32)], |file| check_outcome(opened("a.safetensors", file)));
    }

    /// The archive `original` with another pickle, and with checksums that are right.
    fn with_pickle(original: &[u8], pickle: &[u8]) -> Vec<u8> {
        let mut archive = zip::ZipArchive::new(Cursor::new(original)).unwrap();
        let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
        let stored =
            zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index).unwrap();
            let name = entry.name().unwrap().into_owned();
            writer.start_file(&name, stored).unwrap();
            if name.ends_with("/data.pkl") {
                writer.write_all(pickle).unwrap();
            } else {
                std::io::copy(&mut entry, &mut writer).unwrap();
            }
        }
        writer.finish().unwrap().into_inner()
    }

    #[test]
    fn fuzzed_pickles_are_read_or_refused() {
        let original = std::fs::read(fixture("pickled/zip.bin")).unwrap();
        let mut archive = zip::ZipArchive::new(Cursor::new(&original)).unwrap();
        let mut pickle = Vec::new();
        archive.by_index(0).unwrap().read_to_end(&mut pickle).unwrap();
        opened("a.bin", &with_pickle(&original, &pickle)).unwrap();
        assert_refused("a.bin", &with_pickle(&original, b"N."), "not a dictionary of tensors");
        // This one has the operations that PyTorch's own pickles seldom use.
        let rare = b"\x80\x02(X\x01\0\0\0a]r\x01\0\0\0(G\x3f\xf0\0\0\0\0\0\0\x88\x89eT\x01\0\0\0b\
                     ccollections\nOrderedDict\n)\x81U\x01cj\x01\0\0\0\x8a\x02\x01\x01M\x01\x01\x87d}b.";
        fuzz(&[&pickle, &pickle, rare], |pickle| {
            check_outcome(opened("a.bin", &with_pickle(&original, pickle)))
        });
    }

    #[test]
    fn fuzzed_pytorch_files_are_read_or_refused() {
        let files = FORMATS.map(|format| std::fs::read(fixture(&format!("pickled/{format}.bin"))).unwrap());
        fuzz(&files.each_ref().map(Vec::as_slice), |file| check_outcome(opened("a.bin", file)));
    }
}
