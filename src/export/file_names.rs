//! The file names that promise a format.

use std::path::Path;

/// Any other ending may be part of a folder's name, as in `Qwen2.5-0.5B` or `model.final`.
const EXTENSIONS: [&str; 31] = [
    "7z",
    "bin",
    "ckpt",
    "engine",
    "ggml",
    "gguf",
    "gz",
    "h5",
    "json",
    "keras",
    "llamafile",
    "mlmodel",
    "mlpackage",
    "msgpack",
    "npz",
    "onnx",
    "ort",
    "ot",
    "pb",
    "pickle",
    "pkl",
    "pt",
    "pt2",
    "pte",
    "pth",
    "safetensors",
    "tar",
    "tflite",
    "tgz",
    "zip",
    "zst",
];

/// The extension of `path` in lower case, if it is that of a model's format or of an archive.
pub fn file_extension(path: &Path) -> Option<String> {
    let extension = path.extension()?.to_string_lossy().to_lowercase();
    EXTENSIONS.contains(&extension.as_str()).then_some(extension)
}
