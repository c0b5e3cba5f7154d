//! Where the tensors lie in a file that `torch.save` wrote. Its pickles are parsed as data; nothing in them runs.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};

use candle_core::pickle::{Object, Stack};
use safetensors::tensor::{Dtype, TensorInfo};

use super::stored::Stored;

type Parsed<T> = Result<T, Box<dyn std::error::Error>>;

/// How files began before PyTorch 1.6: a pickle of one long number.
pub(super) const LEGACY_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";

/// Limits that no file of weights comes near. A pickle can double its size, or deepen, with a few bytes.
const MAX_TEXT_BYTES: u32 = 1 << 20;
const MAX_DEPTH: usize = 64;
const MAX_AXES: usize = 16;
/// Of the results of all its operations together: enough for some 10,000 tensors.
const MAX_BUILT_BYTES: usize = 256 << 20;

/// A tensor as a view of a storage, in elements.
struct View {
    name: String,
    storage: String,
    dtype: Dtype,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// The start and the length in bytes of each storage, by its key.
type Storages = HashMap<String, (u64, u64)>;

/// The tensors by their names, with offsets that count from the file's start.
pub fn index(file: &File) -> Parsed<Vec<(String, Stored)>> {
    let (size, mut reader) = (file.metadata()?.len(), BufReader::new(file));
    let (views, storages) = match reader.fill_buf()? {
        start if start.starts_with(b"PK") => zipped(reader)?,
        start if start.starts_with(LEGACY_MAGIC) => legacy(reader)?,
        _ => return Err("this is not a file of PyTorch's (a Git LFS pointer, perhaps)".into()),
    };
    let place = |view: View| {
        let storage = storages.get(&view.storage).filter(|(start, len)| start.saturating_add(*len) <= size);
        let stored = storage.and_then(|storage| view.within(*storage));
        let stored = stored.ok_or_else(|| format!("the data of `{}` is missing or too short", view.name))?;
        Ok((view.name, stored))
    };
    views.into_iter().map(place).collect()
}

/// A zip archive with the pickle in `data.pkl`, and each storage uncompressed in `data/`.
fn zipped(reader: BufReader<&File>) -> Parsed<(Vec<View>, Storages)> {
    let mut archive = zip::ZipArchive::new(reader)?;
    let (mut found, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let path = entry.name()?.into_owned();
        match path.split('/').collect::<Vec<_>>()[..] {
            [_, "data.pkl"] => found = Some(views(unpickle(&mut BufReader::new(entry))?)?),
            [_, "byteorder"] if std::io::read_to_string((&mut entry).take(16))? != "little" => {
                return Err("its numbers are big-endian".into());
            }
            [_, "data", key] if entry.compression() == zip::CompressionMethod::Stored => {
                storages.extend(entry.data_start().map(|start| (key.to_owned(), (start, entry.size()))));
            }
            _ => {}
        }
    }
    Ok((found.ok_or("it has no data.pkl")?, storages))
}

/// Pickles of a version, of the system, of the tensors and of the storages' keys; then each storage after its length.
fn legacy(mut reader: BufReader<&File>) -> Parsed<(Vec<View>, Storages)> {
    reader.consume(LEGACY_MAGIC.len());
    let [_version, _system, tensors, keys] = [(); 4].map(|()| unpickle(&mut reader));
    let (views, Object::List(keys)) = (views(tensors?)?, keys?) else {
        return Err("it does not list its storages".into());
    };
    let mut storages = Storages::new();
    let users: HashMap<&String, &View> = views.iter().rev().map(|view| (&view.storage, view)).collect();
    for key in keys {
        let user = if let Object::Unicode(key) = &key { users.get(key) } else { None };
        let user = user.ok_or("it holds more than named tensors")?;
        let len = u64::from_le_bytes(bytes(&mut reader)?).saturating_mul(user.width() as u64);
        storages.insert(user.storage.clone(), (reader.stream_position()?, len));
        reader.seek_relative(len.try_into()?)?;
    }
    Ok((views, storages))
}

fn bytes<const N: usize>(reader: &mut impl Read) -> Parsed<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// candle's parser, with the two habits of Python 2 that it lacks: strings of bytes, and an `OrderedDict`
/// that gets its items as an argument.
fn unpickle(reader: &mut impl BufRead) -> Parsed<Object> {
    let (mut stack, mut items, mut built) = (Stack::empty(), Vec::new(), 0);
    loop {
        let [code] = bytes(reader)?;
        let operation = match (code, stack.stack()) {
            (b'U', _) => vec![b'X', bytes::<1>(reader)?[0], 0, 0, 0],
            (b'T' | b'X', _) => match bytes(reader)? {
                len if u32::from_le_bytes(len) < MAX_TEXT_BYTES => [&b"X"[..], &len].concat(),
                _ => return Err("it holds a text that is too long".into()),
            },
            // candle would shift a longer number out of its 64 bits.
            (0x8a, _) => match bytes(reader)? {
                [len @ ..=8] => vec![code, len],
                _ => return Err("it holds a number that is too long".into()),
            },
            (b'R', [.., Object::Class { class_name, .. }, Object::Tuple(arguments)])
                if class_name == "OrderedDict" =>
            {
                items.extend(listed_items(arguments));
                vec![code]
            }
            _ => vec![code],
        };
        // Without its backtrace, candle's error is one line, which may quote a whole object.
        let first_line = |cause: candle_core::Error| {
            format!("{:.200}", cause.to_string().lines().next().unwrap_or_default())
        };
        if stack
            .read(&mut operation.as_slice().chain(reader.take(MAX_TEXT_BYTES.into())))
            .map_err(first_line)?
        {
            return Ok(match stack.finalize().map_err(first_line)? {
                Object::Dict(set) => Object::Dict([items, set].concat()),
                other => other,
            });
        }
        // An operation that builds nothing counts too, so that their number has a limit.
        let top = stack.stack().last().unwrap_or(&Object::None);
        built += memory_of(top, MAX_DEPTH).ok_or("it is nested too deeply")?;
        if built > MAX_BUILT_BYTES {
            return Err("its description of the tensors is too large".into());
        }
    }
}

/// In bytes. `None` if it is deeper than `depth`.
fn memory_of(object: &Object, depth: usize) -> Option<usize> {
    let inner = |object| memory_of(object, depth.checked_sub(1)?);
    let held = match object {
        Object::Unicode(text) => text.len(),
        Object::Class { module_name, class_name } => module_name.len() + class_name.len(),
        Object::Tuple(items) | Object::List(items) => items.iter().map(inner).sum::<Option<_>>()?,
        Object::Dict(items) => {
            items.iter().flat_map(|(key, value)| [key, value]).map(inner).sum::<Option<_>>()?
        }
        Object::Reduce { callable, args } | Object::Build { callable, args } => {
            inner(callable)? + inner(args)?
        }
        Object::PersistentLoad(id) => inner(id)?,
        _ => 0,
    };
    Some(size_of::<Object>() + held)
}

fn listed_items(arguments: &[Object]) -> Vec<(Object, Object)> {
    let [Object::List(items)] = arguments else { return Vec::new() };
    let item = |item: &Object| match item {
        Object::List(item) if item.len() == 2 => Some((item[0].clone(), item[1].clone())),
        _ => None,
    };
    items.iter().filter_map(item).collect()
}

/// Entries that are not calls, such as `_metadata`, hold no weights.
fn views(state: Object) -> Parsed<Vec<View>> {
    let Object::Dict(entries) = state else { return Err("it is not a dictionary of tensors".into()) };
    let views = entries.iter().filter_map(|entry| match entry {
        (Object::Unicode(name), call @ Object::Reduce { .. }) => {
            Some(View::parse(name, call).ok_or_else(|| format!("`{name}` is not a plain tensor")))
        }
        _ => None,
    });
    let views = views.collect::<Result<Vec<_>, _>>()?;
    if views.is_empty() { Err("it has no tensors at its top level".into()) } else { Ok(views) }
}

fn class_name(object: &Object) -> Option<&str> {
    if let Object::Class { class_name, .. } = object { Some(class_name) } else { None }
}

fn tuple(object: &Object) -> Option<&[Object]> {
    if let Object::Tuple(items) = object { Some(items) } else { None }
}

fn count(object: &Object) -> Option<usize> {
    object.clone().int_or_long().ok()?.try_into().ok()
}

impl View {
    fn parse(name: &str, call: &Object) -> Option<Self> {
        let Object::Reduce { callable, args } = call else { return None };
        let (storage, offset, shape, strides) = match (class_name(callable)?, tuple(args)?) {
            ("_rebuild_parameter", [tensor, ..]) => return Self::parse(name, tensor),
            (
                "_rebuild_tensor" | "_rebuild_tensor_v2",
                [Object::PersistentLoad(id), offset, shape, strides, ..],
            ) => (tuple(id)?, offset, shape, strides),
            _ => return None,
        };
        let ([_, kind, Object::Unicode(key), _, _] | [_, kind, Object::Unicode(key), _, _, Object::None]) =
            storage
        else {
            return None;
        };
        let [shape, strides] =
            [shape, strides].map(|list| tuple(list)?.iter().map(count).collect::<Option<Vec<_>>>());
        let (shape, strides) = shape.zip(strides).filter(|(shape, strides)| shape.len() == strides.len())?;
        if shape.len() > MAX_AXES {
            return None;
        }
        let dtype = dtype_of(class_name(kind)?)?;
        Some(Self {
            name: name.to_owned(),
            storage: key.clone(),
            dtype,
            offset: count(offset)?,
            shape,
            strides,
        })
    }

    fn width(&self) -> usize {
        self.dtype.bitsize() / 8
    }

    /// `None` if it reaches beyond its storage.
    fn within(&self, (start, len): (u64, u64)) -> Option<Stored> {
        let (mut elements, mut span, mut is_dense) = (1_usize, 1_usize, true);
        for (size, stride) in self.shape.iter().zip(&self.strides).rev() {
            is_dense &= *size == 1 || *stride == elements;
            elements = elements.checked_mul(*size)?;
            span = span.checked_add(size.saturating_sub(1).checked_mul(*stride)?)?;
        }
        let end = self.offset.checked_add(if elements == 0 { 0 } else { span })?.checked_mul(self.width())?;
        (end as u64 <= len).then(|| {
            let data_offsets = (start as usize + self.offset * self.width(), start as usize + end);
            let info = TensorInfo { dtype: self.dtype, shape: self.shape.clone(), data_offsets };
            Stored { info, strides: (!is_dense).then(|| self.strides.clone()) }
        })
    }
}

fn dtype_of(storage: &str) -> Option<Dtype> {
    Some(match storage.strip_suffix("Storage")? {
        "Float" => Dtype::F32,
        "Half" => Dtype::F16,
        "BFloat16" => Dtype::BF16,
        "Double" => Dtype::F64,
        "Long" => Dtype::I64,
        "Int" => Dtype::I32,
        "Short" => Dtype::I16,
        "Char" => Dtype::I8,
        "Byte" => Dtype::U8,
        "Bool" => Dtype::BOOL,
        _ => return None,
    })
}
