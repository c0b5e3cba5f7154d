//! The parts of a page against Pillow, detectron2 and transformers; `scripts/make_page_fixtures.py` runs those.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::relative::{Axis, Buckets};
use super::*;
use crate::files::read_json;
use crate::files::tensors::TensorFiles;
use crate::testing::{Expected, assert_near, fixture, on_threads};

const PAGES: usize = 4;

fn config(model: &str) -> Value {
    read_json(&fixture(&format!("{model}/config.json"))).unwrap()
}

fn load(model: &str) -> PageEncoder {
    let files = TensorFiles::open(&[fixture(&format!("{model}/model.safetensors"))]).unwrap();
    PageEncoder::load(&PageShape::parse(&config(model)).unwrap(), &files).unwrap()
}

fn page(index: usize) -> PathBuf {
    fixture(&format!("pages/{index}.png"))
}

fn features(pages: &PageEncoder, image: &Path) -> Vec<f32> {
    pages.features(image).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[test]
fn resizing_gives_pillows_bytes() {
    for index in 0..PAGES {
        let want = image::open(fixture(&format!("pages/{index}-resized.png"))).unwrap().into_rgb8();
        assert!(page_image::read(&page(index)).unwrap() == want.into_raw(), "page {index}");
    }
}

#[test]
fn every_distance_falls_in_transformers_bucket() {
    for (count, max_distance) in [(32, 128), (64, 256)] {
        let buckets = Buckets { axis: Axis::Order, count, max_distance };
        let got: Vec<f32> = (-1000..=1000).map(|offset| buckets.of(offset) as f32).collect();
        assert_eq!(got, Expected::load("pages").floats(&format!("buckets.{count}")));
    }
}

#[test]
fn the_backbone_matches_detectron2() {
    for model in ["layoutlmv2", "layoutlmv2-plain"] {
        let pages = load(model);
        let got: Vec<f32> = (0..PAGES).flat_map(|index| features(&pages, &page(index))).collect();
        assert_near(&got, &Expected::load(model).floats("features"), 1e-5);
    }
}

#[test]
fn the_backbone_gives_the_same_bytes_on_any_number_of_threads() {
    let [one, three] = [1, 3].map(|count| on_threads(count, || features(&load("layoutlmv2"), &page(0))));
    assert_eq!(one, three);
}

#[test]
fn an_image_is_read_once() {
    let (pages, folder) = (load("layoutlmv2"), tempfile::tempdir().unwrap());
    let image = folder.path().join("page");
    std::fs::copy(page(0), &image).unwrap();
    let first = features(&pages, &image);
    std::fs::remove_file(&image).unwrap();
    assert_eq!(features(&pages, &image), first);
}

#[test]
fn settings_that_are_not_built_or_do_not_fit_are_refused_by_name() {
    let backbone = [
        ("MODEL.RESNETS.DEPTH", json!(18)),
        ("MODEL.RESNETS.NORM", json!("GN")),
        ("MODEL.RESNETS.NUM_GROUPS", json!(0)),
        ("MODEL.FPN.FUSE_TYPE", json!("avg")),
        ("MODEL.PIXEL_STD", json!([1, 0, 1])),
    ];
    let others = [
        ("image_feature_pool_shape", json!([7, 0, 8])),
        ("image_feature_pool_shape", json!([7, 7, 9])),
        ("coordinate_size", json!(7)),
        ("max_2d_position_embeddings", json!(1000)),
        ("rel_pos_bins", json!(2)),
    ];
    for (key, value) in backbone.into_iter().chain(others) {
        let mut config = config("layoutlmv2");
        let table = if key.contains('.') { &mut config["detectron2_config_args"] } else { &mut config };
        table[key] = value;
        let error = PageShape::parse(&config).unwrap_err();
        assert!(error.is_bad_input() && error.cause().contains(key), "{error}");
    }
}
