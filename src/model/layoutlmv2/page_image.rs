//! A page's image as the backbone takes it: decoded, and resized to the byte as Pillow resizes.

use std::path::Path;

use image::{ImageReader, RgbImage};
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::files::read_json;
use crate::hub::ModelFiles;
use crate::model::config_json::unsupported;

/// Every page is squeezed to a square of this many pixels a side.
pub const SIDE: usize = 224;
/// Pillow's weights are fixed-point numbers with this many bits of fraction.
const FRACTION_BITS: u32 = 22;
const PILLOW_BILINEAR: u8 = 2;

/// Refuses a model whose images are to be prepared in another way.
pub fn check_preprocessor(files: &ModelFiles) -> Result<()> {
    let Some(path) = files.optional("preprocessor_config.json")? else { return Ok(()) };
    let given: Value = read_json(&path)?;
    for (key, built) in [
        ("do_resize", &[json!(true)][..]),
        ("resample", &[json!(PILLOW_BILINEAR)]),
        ("size", &[json!(SIDE), json!({ "height": SIDE, "width": SIDE })]),
    ] {
        if !given[key].is_null() && !built.contains(&given[key]) {
            return Err(unsupported(key, &given[key]).at(path.display()));
        }
    }
    Ok(())
}

/// [SIDE, SIDE, 3]: red, green and blue.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let reader = ImageReader::open(path).and_then(ImageReader::with_guessed_format);
    let image = reader.map_err(|cause| Error::unreadable(path, cause))?.decode().map_err(|cause| {
        Error::input(format!("cannot decode {}: {cause}", path.display()), "save it again, as PNG or JPEG")
    })?;
    Ok(resize(&image.into_rgb8()))
}

/// Resizes along the rows first, with a rounding to bytes between the passes.
fn resize(image: &RgbImage) -> Vec<u8> {
    let width = image.width() as usize;
    let height = image.height() as usize;
    resample(&resample(image.as_raw(), width, 3), height, 3 * SIDE)
}

/// [outer, len, inner] to [outer, SIDE, inner].
fn resample(bytes: &[u8], len: usize, inner: usize) -> Vec<u8> {
    let filters: Vec<_> = (0..SIDE).map(|at| filter(len, at)).collect();
    let mut out = Vec::with_capacity(bytes.len() / len * SIDE);
    for line in bytes.chunks_exact(len * inner) {
        for (first, weights) in &filters {
            out.extend((0..inner).map(|offset| {
                let sources = line[first * inner + offset..].iter().step_by(inner);
                let sum: u32 = sources.zip(weights).map(|(byte, weight)| u32::from(*byte) * weight).sum();
                ((sum + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS).min(255) as u8
            }));
        }
    }
    out
}

/// The first source pixel of the output pixel `at`, and the weights from there on: a triangle, widened
/// when shrinking so that no pixel is skipped.
fn filter(len: usize, at: usize) -> (usize, Vec<u32>) {
    let scale = len as f64 / SIDE as f64;
    let centre = (at as f64 + 0.5) * scale;
    let reach = scale.max(1.0);
    let sources = (centre - reach + 0.5) as usize..len.min((centre + reach + 0.5) as usize);
    let height = |source: usize| (1.0 - ((source as f64 - centre + 0.5) * reach.recip()).abs()).max(0.0);
    let total: f64 = sources.clone().map(height).sum();
    let weight = |source| (height(source) / total * f64::from(1 << FRACTION_BITS) + 0.5) as u32;
    (sources.start, sources.map(weight).collect())
}
