//! How much of its rank each layer of an adapter uses.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;

use super::axis::Scale;
use super::chart::{COLORS, Chart, Drawing, GREY, Mark, Series};
use super::heat::{Cell, Heat};
use super::numbers::rounded;
use crate::adapter::{self, Spectrum};
use crate::error::{Error, Result};

/// A layer uses as many singular values as hold this share of the sum of their squares.
const ENERGY: f64 = 0.9;
const LISTED_LAYERS: usize = 600;
const LISTED_VALUES: usize = 8;
const MOST_POINTS: usize = 128;

#[derive(Serialize)]
pub struct Ranks {
    /// The median layer and the one that uses the most, of those that are finite.
    pub median: Option<Use>,
    pub fullest: Option<Use>,
    not_finite: usize,
    /// Whether its matrices hold PiSSA's or LoftQ's initialization too.
    has_initialization: bool,
    count: usize,
    layers: Vec<Layer>,
    heat: Option<Heat>,
    charts: Vec<Drawing>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Use {
    pub used: usize,
    pub rank: usize,
}

impl Use {
    fn of(values: &[f64]) -> Self {
        let needed = ENERGY * values.iter().map(|value| value * value).sum::<f64>();
        let sums_before =
            values.iter().scan(0.0, |sum, value| Some(std::mem::replace(sum, *sum + value * value)));
        Self { used: sums_before.take_while(|sum| *sum < needed).count(), rank: values.len() }
    }

    fn share(self) -> f64 {
        self.used as f64 / self.rank as f64
    }
}

#[derive(Serialize)]
struct Layer {
    path: String,
    /// `None` if it is not finite.
    usage: Option<Use>,
    leading: Vec<String>,
}

/// The list of blocks that a path is in, its block's number, and the rest without numbers, such as experts'.
fn place(path: &str) -> (String, Option<usize>, String) {
    let parts: Vec<_> = path.split('.').collect();
    let is_number = |part: &&str| part.parse::<usize>().is_ok();
    let Some(at) = parts.iter().position(is_number) else { return (String::new(), None, path.to_owned()) };
    let rest: Vec<_> = parts[at..].iter().copied().filter(|part| !is_number(part)).collect();
    (parts[..at].join("."), parts[at].parse().ok(), rest.join("."))
}

/// For each kind of module, its layers and their blocks.
type Kinds<'a> = BTreeMap<String, Vec<(Option<usize>, &'a Spectrum)>>;

fn kinds(spectra: &[Spectrum]) -> Kinds<'_> {
    let places: Vec<_> = spectra.iter().map(|layer| place(&layer.path)).collect();
    let lists: BTreeSet<_> = places.iter().filter(|place| place.1.is_some()).map(|place| &place.0).collect();
    let mut kinds = Kinds::new();
    for ((list, block, rest), layer) in places.iter().zip(spectra) {
        let kind = if lists.len() > 1 && block.is_some() { format!("{list}.{rest}") } else { rest.clone() };
        kinds.entry(kind).or_default().push((*block, layer));
    }
    kinds
}

fn heat(kinds: &Kinds) -> Option<Heat> {
    let blocks: BTreeSet<usize> = kinds.values().flatten().filter_map(|(block, _)| *block).collect();
    let cell = |layers: &[(Option<usize>, &Spectrum)], block: usize| {
        let here = layers.iter().filter(|(own, _)| *own == Some(block));
        let uses = here.filter_map(|(_, layer)| Some((&layer.path, Use::of(layer.values.as_ref()?))));
        uses.max_by_key(|(_, usage)| usage.used).map_or_else(Cell::default, |(path, usage)| Cell {
            text: usage.used.to_string(),
            tip: format!("{path}: {} of {}", usage.used, usage.rank),
            shade: Some(usage.share()),
            ..Cell::default()
        })
    };
    let in_blocks = kinds.iter().filter(|(_, layers)| layers.iter().any(|(block, _)| block.is_some()));
    let rows =
        in_blocks.map(|(kind, layers)| (kind.clone(), blocks.iter().map(|at| cell(layers, *at)).collect()));
    (!blocks.is_empty()).then(|| Heat {
        row_title: "module".to_owned(),
        column_title: "block".to_owned(),
        columns: blocks.iter().map(usize::to_string).collect(),
        rows: rows.collect(),
    })
}

/// A line for each kind: the mean of `curve` over its layers. A shorter curve goes on at `beyond`.
fn chart(kinds: &Kinds, title: &str, curve: impl Fn(&[f64]) -> Vec<f64>, beyond: f64) -> Chart {
    let series = kinds.iter().enumerate().map(|(index, (kind, layers))| {
        let changed =
            layers.iter().filter_map(|(_, layer)| layer.values.as_ref()).filter(|values| values[0] > 0.0);
        let curves: Vec<_> = changed.map(|values| curve(values)).collect();
        let mean = |at| {
            curves.iter().map(|curve| curve.get(at).unwrap_or(&beyond)).sum::<f64>() / curves.len() as f64
        };
        let rank = curves.iter().map(Vec::len).max().unwrap_or(0);
        let points: Vec<_> = (0..rank).map(|at| ((at + 1) as f64, mean(at))).collect();
        let color = COLORS.get(index).copied().unwrap_or(GREY);
        Series::new(kind, color, Mark::Line, &points, MOST_POINTS).without_band()
    });
    Chart {
        title: title.to_owned(),
        figure: "mean of the blocks".to_owned(),
        x_name: "singular value",
        y: Scale::FromZero,
        series: series.collect(),
        ..Chart::default()
    }
}

fn percent_held(values: &[f64]) -> Vec<f64> {
    let total: f64 = values.iter().map(|value| value * value).sum();
    let held = values.iter().scan(0.0, |sum, value| {
        *sum += value * value;
        Some(100.0 * *sum / total)
    });
    held.collect()
}

impl Ranks {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut spectra = adapter::spectra(folder)?;
        if spectra.is_empty() {
            let cause = format!("the adapter in {} has no LoRA matrices", folder.display());
            return Err(Error::input(cause, "give an adapter whose `peft_type` is \"LORA\""));
        }
        spectra.sort_by_cached_key(|layer| (place(&layer.path), layer.path.clone()));
        let mut uses: Vec<_> =
            spectra.iter().filter_map(|layer| layer.values.as_deref().map(Use::of)).collect();
        uses.sort_by(|a, b| a.share().total_cmp(&b.share()));
        let layer = |Spectrum { path, values }: &Spectrum| Layer {
            path: path.clone(),
            usage: values.as_deref().map(Use::of),
            leading: values.iter().flatten().take(LISTED_VALUES).copied().map(rounded).collect(),
        };
        let kinds = kinds(&spectra);
        let relative = |values: &[f64]| values.iter().map(|value| value / values[0]).collect();
        let charts = [
            chart(&kinds, "Singular values, relative to the largest", relative, 0.0),
            chart(&kinds, "Percent of the update that they hold", percent_held, 100.0),
        ];
        Ok(Self {
            median: uses.get(uses.len() / 2).copied(),
            fullest: uses.last().copied(),
            not_finite: spectra.len() - uses.len(),
            has_initialization: folder.join(adapter::INIT_FILE).exists(),
            count: spectra.len(),
            layers: spectra.iter().take(LISTED_LAYERS).map(layer).collect(),
            heat: heat(&kinds),
            charts: charts.into_iter().map(Chart::draw).collect::<Result<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_uses_the_values_that_hold_nine_tenths_of_the_squares() {
        // 16 of 17, then 4 of 5, then 3 of 4.
        let spectra = [&[4.0, 1.0, 0.0][..], &[2.0, 1.0, 0.0], &[1.0; 4], &[0.0; 2]];
        assert_eq!(spectra.map(|values| Use::of(values).used), [1, 2, 4, 0]);
    }

    #[test]
    fn experts_share_a_row_and_stacks_do_not() {
        let paths = ["enc.0.experts.0.up", "enc.0.experts.1.up", "dec.10.experts.0.up", "lm_head"];
        let spectra = paths.map(|path| Spectrum { path: path.to_owned(), values: Some(vec![1.0]) });
        let heat = heat(&kinds(&spectra)).unwrap();
        let rows: Vec<_> =
            heat.rows.iter().map(|(kind, cells)| (&**kind, &*cells[0].text, &*cells[1].text)).collect();
        assert_eq!(heat.columns, ["0", "10"]);
        assert_eq!(rows, [("dec.experts.up", "", "1"), ("enc.experts.up", "1", "")]);
    }
}
