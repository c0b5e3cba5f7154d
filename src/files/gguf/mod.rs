//! Reads a GGUF file, or the parts of one that is split.

mod element;
mod header;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use candle_core::DType;
use serde_json::{Map, Value};

pub use self::element::Element;
pub use self::header::TensorInfo;
use self::header::{Fault, Header};
use super::damaged;
use crate::error::{Error, Result};

/// Only small tensors are read whole here.
const MAX_FLOATS: usize = 1 << 16;

/// The names of all parts of the file `name`. Those of a split one end as in `-00001-of-00003.gguf`.
pub fn part_names(name: &str) -> Vec<String> {
    let number =
        |digits: &str| digits.parse::<usize>().ok().filter(|number| *number > 0 && digits.len() == 5);
    let numbered = || {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, own) = rest.rsplit_once('-')?;
        number(own).and(number(count)).map(|count| (stem, count))
    };
    match numbered() {
        Some((stem, count)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        None => vec![name.to_owned()],
    }
}

pub struct GgufFile {
    /// The first part has the model's keys.
    pub keys: Map<String, Value>,
    parts: Vec<(PathBuf, Mutex<File>)>,
    /// Each with the number of its part.
    tensors: BTreeMap<String, (usize, TensorInfo)>,
}

impl GgufFile {
    /// Reads the headers of the parts, of which there is at least one.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut whole = Self { keys: Map::new(), parts: Vec::new(), tensors: BTreeMap::new() };
        for (index, path) in paths.iter().enumerate() {
            let file = File::open(path).map_err(|cause| Error::unreadable(path, cause))?;
            let size = file.metadata().map_err(|cause| Error::unreadable(path, cause))?.len();
            let Header { keys, tensors } =
                Header::read(BufReader::new(&file), size).map_err(|fault| refusal(path, fault))?;
            check_place(path, &keys, index, paths.len())?;
            for (name, tensor) in tensors {
                if whole.tensors.insert(name.clone(), (index, tensor)).is_some() {
                    return Err(damaged(path, format!("the tensor `{name}` is there twice")));
                }
            }
            if index == 0 {
                whole.keys = keys;
            }
            whole.parts.push((path.clone(), Mutex::new(file)));
        }
        Ok(whole)
    }

    /// The path of the first part.
    pub fn path(&self) -> &Path {
        &self.parts[0].0
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.get(name).map(|(_, tensor)| tensor)
    }

    /// The values of a small tensor, if the file has it.
    pub fn floats(&self, name: &str) -> Result<Option<Vec<f32>>> {
        let Some(tensor) = self.tensor(name) else { return Ok(None) };
        let len = tensor.shape.iter().product();
        if len > MAX_FLOATS {
            return Err(damaged(self.path(), format!("`{name}` has the shape {:?}", tensor.shape)));
        }
        let mut bytes = vec![0; tensor.bytes()];
        self.read(name, 0, &mut bytes)?;
        Ok(Some(tensor.element.decode(&bytes, len, DType::F32)?.flatten_all()?.to_vec1()?))
    }

    /// Fills `bytes` with those of a tensor from `offset` on. The caller knows them to exist.
    pub fn read(&self, name: &str, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let missing = || damaged(self.path(), format!("the tensor `{name}` is missing"));
        let (part, tensor) = self.tensors.get(name).ok_or_else(missing)?;
        let (path, file) = &self.parts[*part];
        let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
        let read =
            file.seek(SeekFrom::Start(tensor.start + offset as u64)).and_then(|_| file.read_exact(bytes));
        read.map_err(|cause| Error::unreadable(path, cause))
    }
}

fn refusal(path: &Path, fault: Fault) -> Error {
    match fault {
        Fault::Damaged(cause) => damaged(path, cause),
        Fault::UnreadType { tensor, name } => Error::input(
            format!("{}: `{tensor}` is stored in {name}, which is not supported", path.display()),
            "use a file in Q4_0 to Q8_0, a K-quant such as Q4_K_M, IQ4_NL, IQ4_XS, MXFP4, F16, BF16 or F32",
        ),
    }
}

/// Refuses a part whose header gives it another place than its name does.
fn check_place(path: &Path, keys: &Map<String, Value>, index: usize, count: usize) -> Result<()> {
    let number = |key: &str| keys.get(key).and_then(Value::as_u64).unwrap_or(0);
    let own_index = number("split.no");
    let own_count = number("split.count").max(1);
    if own_index == index as u64 && own_count == count as u64 {
        return Ok(());
    }
    Err(Error::input(
        format!("{} is part {} of {own_count} of a model", path.display(), own_index.saturating_add(1)),
        "keep all parts in one folder, with names that end as in `-00001-of-00003.gguf`",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::fuzz;
    use crate::testing::{Expected, assert_close, fixture};

    #[test]
    fn every_type_has_the_values_that_llama_cpp_reads() {
        let file = GgufFile::open(&[fixture("gguf/types.gguf")]).unwrap();
        let expected = Expected::load("gguf-types");
        assert_eq!(file.keys["texts"], serde_json::json!(["a", "é"]));
        assert_eq!(file.names().count(), 16);
        for name in file.names() {
            assert_close(&file.floats(name).unwrap().unwrap(), &expected.floats(name), 1e-6);
        }
    }

    #[test]
    fn any_part_names_them_all() {
        let parts = ["q4/a-b-00001-of-00002.gguf", "q4/a-b-00002-of-00002.gguf"];
        assert_eq!(part_names(parts[1]), parts);
        for whole in ["a.gguf", "best-1-of-2.gguf", "a-00001-of-00000.gguf", "sha256-00001"] {
            assert_eq!(part_names(whole), [whole]);
        }
    }

    #[test]
    fn a_file_that_is_cut_anywhere_is_refused() {
        let whole = std::fs::read(fixture("gguf/types.gguf")).unwrap();
        let read = |len: usize| Header::read(&whole[..len], len as u64);
        let (_, last) = read(whole.len()).unwrap().tensors.pop().unwrap();
        for len in 4..last.start as usize + last.bytes() {
            assert!(matches!(read(len), Err(Fault::Damaged(cause)) if cause.contains("cut short")), "{len}");
        }
    }

    #[test]
    fn fuzzed_headers_are_refused_or_list_tensors_inside_the_file() {
        let whole = std::fs::read(fixture("gguf/types.gguf")).unwrap();
        let size = whole.len() as u64;
        let data_start = Header::read(&whole[..], size).unwrap().tensors[0].1.start as usize;
        fuzz(&[&whole[..data_start]], |start| {
            let Ok(header) = Header::read(start.chain(&whole[data_start..]), size) else { return };
            assert!(header.tensors.iter().all(|(_, tensor)| tensor.start + tensor.bytes() as u64 <= size));
        });
    }
}
