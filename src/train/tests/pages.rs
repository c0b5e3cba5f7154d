//! LayoutLMv2 against transformers and PEFT, from the rows' words, boxes and image files on.

use std::path::Path;

use super::*;

const ROWS: [usize; 4] = [0, 1, 2, 3];

/// `root` holds what `scripts/make_page_fixtures.py` writes.
fn check(root: &Path, model: &str, settings: &str, slack: f32) {
    let mut recipe = recipe(
        root.join(model).to_str().unwrap(),
        &["train.task=classify data.box_units=normalized model.quant=none model.dropout=0", settings],
    );
    recipe.data.train = serde_json::from_value(root.join("pages/rows.jsonl").to_str().into()).unwrap();
    let expected = TensorFiles::open(&[root.join(format!("expected/{model}.safetensors"))]).unwrap();
    let compare = |name: &str, got: &[f32], share: f32| {
        let want = expected.read_floats(name, expected.shape(name).unwrap()).unwrap();
        let peak = |values: &mut dyn Iterator<Item = f32>| values.fold(0.0, |peak, one| one.abs().max(peak));
        let error = peak(&mut got.iter().zip(&want).map(|(got, want)| got - want));
        eprintln!("{model} {settings}: {:.1e} in {name}", error / peak(&mut want.iter().copied()));
        assert_near(got, &want, share * slack);
    };
    with_replica(recipe, |replica| {
        let Replica { job, model, adapter, .. } = replica;
        let input = Batch::for_head(&model.architecture, &job.train.examples, &ROWS, None).input;
        let logits = Pass::new(model, Some(adapter), &input).unwrap().infer().unwrap();
        compare("logits", &logits.to_vec().unwrap(), 1e-5);
        compare("loss", &[accumulate(replica, &ROWS) as f32], 1e-5);
        let gradients = gradients(replica);
        assert_eq!(gradients.len(), expected.names().filter(|name| name.starts_with("base_model.")).count());
        gradients.iter().for_each(|(name, got)| compare(name, got, 2e-5));
    });
}

#[test]
fn logits_and_every_gradient_match_transformers() {
    for model in ["layoutlmv2", "layoutlmv2-plain"] {
        forms().iter().for_each(|(form, slack)| check(&fixture(""), model, form, *slack));
    }
}

#[test]
#[ignore = "needs PAGE_FIXTURES=DIR, from `scripts/make_page_fixtures.py --full DIR`"]
fn a_model_of_the_published_size_matches_transformers() {
    check(Path::new(&std::env::var("PAGE_FIXTURES").unwrap()), "layoutlmv2", "", 1.0);
}
