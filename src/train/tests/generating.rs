//! Batched generation: what a row gets alone, it gets in any company.

use super::*;
use crate::generate::{Engine, RowId};

/// One text, whose tokens a test chooses.
pub struct Generation<'a> {
    engine: Engine<'a>,
    row: RowId,
    cap: Option<f32>,
}

impl<'a> Generation<'a> {
    pub fn new(model: &'a Model, adapter: Option<&'a Adapter>, prompt: &[u32]) -> Self {
        let mut engine = Engine::new(model, None).unwrap();
        let row = engine.start(adapter, prompt.to_vec());
        Self { engine, row, cap: model.architecture.logit_cap }
    }

    pub fn next_logits(&mut self) -> Vec<f32> {
        let logits = std::iter::repeat_with(|| self.engine.step().unwrap().pop()).flatten().next().unwrap();
        let capped = |logit: f32| self.cap.map_or(logit, |cap| cap * (logit / cap).tanh());
        logits.values.to_vec().unwrap().into_iter().map(capped).collect()
    }

    pub fn push(&mut self, token: u32) {
        self.engine.push(self.row, token);
    }

    pub fn greedy(&mut self) -> u32 {
        let token = crate::generate::likeliest(&self.next_logits()) as u32;
        self.push(token);
        token
    }
}

struct Text<'a> {
    adapter: Option<&'a Adapter>,
    prompt: Vec<u32>,
    steps: usize,
}

/// The bits of each text's logits, along its greedy answer. A text starts as soon as there is room.
fn logits_of<'a>(engine: &mut Engine<'a>, texts: &[Text<'a>]) -> Vec<Vec<Vec<u32>>> {
    let mut results = vec![Vec::new(); texts.len()];
    let mut ids = Vec::new();
    while results.iter().zip(texts).any(|(result, text)| result.len() < text.steps) {
        while let Some(text) = texts.get(ids.len()).filter(|_| engine.has_room()) {
            ids.push(engine.start(text.adapter, text.prompt.clone()));
        }
        for logits in engine.step().unwrap() {
            let values = logits.values.to_vec().unwrap();
            assert!(values.iter().all(|value| value.is_finite()));
            for (id, values) in logits.rows.iter().zip(values.chunks(logits.values.shape()[1])) {
                let index = ids.binary_search(id).unwrap();
                results[index].push(values.iter().map(|value| value.to_bits()).collect());
                if results[index].len() == texts[index].steps {
                    engine.end(*id);
                } else {
                    engine.push(*id, crate::generate::likeliest(values) as u32);
                }
            }
        }
    }
    results
}

fn random_prompt(seed: u64, len: usize) -> Vec<u32> {
    (0..len).map(|at| 3 + (Key::new(seed).with(at as u64).bits() % 200) as u32).collect()
}

/// Twins, shared starts, a prompt within another, the base, a lone token, and a prompt of `longest` tokens.
fn mixed_texts<'a>(adapter: &'a Adapter, longest: usize) -> Vec<Text<'a>> {
    let start = random_prompt(1, 21);
    let adapted = |prompt: Vec<u32>, steps| Text { adapter: Some(adapter), prompt, steps };
    vec![
        adapted(start.clone(), 14),
        adapted(start.clone(), 3),
        Text { adapter: None, prompt: start.clone(), steps: 2 },
        adapted([&start[..19], &random_prompt(2, longest - 19)].concat(), 4),
        adapted(start[..7].to_vec(), 5),
        adapted(vec![5], 2),
    ]
}

fn assert_invariant(recipe: Recipe, longest: usize) {
    with_replica(recipe, |replica| {
        let texts = mixed_texts(replica.adapter, longest);
        let alone = |text| {
            logits_of(&mut Engine::new(replica.model, None).unwrap(), std::slice::from_ref(text)).remove(0)
        };
        let want = Vec::from_iter(texts.iter().map(alone));
        assert!(want[0][0] != want[2][0], "the adapter changes nothing");
        // With a budget of three pages, rows wait, and lose their cache.
        for (batch_size, budget) in [(16, usize::MAX), (2, usize::MAX), (16, 3)] {
            let mut engine = Engine::new(replica.model, Some(batch_size)).unwrap();
            engine.pages.budget = budget;
            assert!(logits_of(&mut engine, &texts) == want, "{batch_size} rows, {budget} pages");
        }
    });
}

#[test]
fn a_row_has_the_same_logits_to_the_bit_in_any_batch() {
    if is_emulated() {
        return;
    }
    for name in layers::DENSE.into_iter().chain(layers::SPARSE) {
        eprintln!("{name}");
        assert_invariant(layers::model(name, &["model.quant=int8 model.compute_dtype=auto"]), 150);
    }
    for form in ["model.quant=nf4 model.compute_dtype=auto", "model.quant=none", maps::TWO_CPUS] {
        assert_invariant(recipe("llama", &[form]), 150);
    }
    assert_invariant(recipe("families/phi3", &[]), 40);
}

#[test]
fn a_row_has_the_same_logits_to_the_bit_in_any_batch_on_a_gpu() {
    for gpu in gpus().take(1) {
        assert_invariant(recipe("llama", &[&on_gpu(gpu), "model.compute_dtype=auto"]), 24);
        // The emulator would take minutes over these.
        if !is_emulated() {
            for name in layers::DENSE.into_iter().chain(layers::SPARSE) {
                assert_invariant(layers::model(name, &[&on_gpu(gpu), "model.compute_dtype=auto"]), 150);
            }
        }
    }
}

#[test]
fn a_shared_prompt_is_computed_once_and_pages_are_used_again() {
    for name in ["smollm3", "qwen3_5_text"] {
        with_replica(layers::model(name, &[]), |replica| {
            let group = |seed| {
                Vec::from_iter((0..8).map(|_| Text {
                    adapter: None,
                    prompt: random_prompt(seed, 140),
                    steps: 3,
                }))
            };
            let mut engine = Engine::new(replica.model, None).unwrap();
            logits_of(&mut engine, &group(0));
            assert_eq!(engine.computed_tokens, 139 + 8 * 3, "{name}");
            let pages = engine.pages.count();
            (1..5).for_each(|seed| drop(logits_of(&mut engine, &group(seed))));
            assert_eq!(engine.pages.count(), pages, "{name}");
        });
    }
}

#[test]
fn prompts_that_each_extend_the_last_take_few_pages() {
    with_replica(layers::model("smollm3", &[]), |replica| {
        let longest = random_prompt(1, 60);
        let texts = Vec::from_iter((2..=60).map(|len| Text {
            adapter: None,
            prompt: longest[..len].to_vec(),
            steps: 1,
        }));
        let mut engine = Engine::new(replica.model, Some(1)).unwrap();
        let shared = logits_of(&mut engine, &texts);
        assert!(engine.pages.count() <= 16, "{}", engine.pages.count());
        let alone = logits_of(&mut Engine::new(replica.model, None).unwrap(), &texts[58..]);
        assert!(shared[58..] == alone);
    });
}
