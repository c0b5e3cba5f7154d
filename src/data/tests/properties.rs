//! Seeded property tests of masking and of batching.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::super::{Batch, Cursor, Order, micro_batches};
use super::{chat, load, load_file};
use crate::config::Train;
use crate::testing::Expected;

/// Text that a template's own could be mistaken for. A header's newline would join a leading space's token.
fn text() -> impl Strategy<Value = String> {
    let pieces =
        prop::sample::select(&["yes", " ", "\n", "assistant\n", "user", "é", "{{ 1 }}", "yes yes"][..]);
    prop::collection::vec(pieces, 0..4).prop_map(|pieces| pieces.concat().trim().to_owned())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn exactly_the_answers_with_weight_and_their_ends_are_trained(
        rounds in prop::collection::vec((text(), text(), any::<bool>()), 0..4),
        last in (text(), text()),
    ) {
        let rounds = [rounds, vec![(last.0, last.1, true)]].concat();
        let mut row = chat(&rounds.iter().flat_map(|(asked, answered, _)| [&**asked, answered]).collect::<Vec<_>>());
        for (round, (.., counts)) in rounds.iter().enumerate() {
            row["messages"][2 * round + 1]["weight"] = u8::from(*counts).into();
        }
        let want: Vec<_> = rounds.iter().filter(|round| round.2).map(|round| format!("{}<|im_end|>", round.1)).collect();
        prop_assert_eq!(load(&[row], &[]).trained(0), want);
    }

    #[test]
    fn under_any_template_no_question_is_trained_and_every_answer_is(
        case in any::<prop::sample::Index>(),
        rounds in prop::collection::vec((text(), text()), 1..4),
    ) {
        let turns: Vec<String> = rounds.iter().flat_map(|(q, a)| [format!("¿{q}?"), format!("¡{a}!")]).collect();
        let (cases, row) = (Expected::json("chats"), chat(&turns.iter().map(String::as_str).collect::<Vec<_>>()));
        let template = case.get(cases.as_array().unwrap())["template"].as_str();
        let trained = load_file(row.to_string().as_bytes(), template, &[]).unwrap().trained(0);
        prop_assert_eq!(trained.len(), rounds.len());
        for (trained, answer) in trained.iter().zip(turns.iter().skip(1).step_by(2)) {
            prop_assert!(trained.contains(answer) && !trained.contains('¿') && trained.ends_with('>'), "{trained}");
        }
    }

    #[test]
    fn an_epoch_trains_each_target_once_however_it_is_batched(
        lengths in prop::collection::vec(2..40usize, 1..60),
        (size, accumulation) in (1..5usize, 1..4usize),
        (shuffle, group_by_length, packing) in any::<(bool, bool, bool)>(),
        max_tokens in prop::option::of(1..100usize),
    ) {
        let rows: Vec<Value> = lengths.iter().zip(0..).map(|(len, id): (_, u32)| json!({ "input_ids": vec![id; *len] })).collect();
        let more = [format!("train.packing={packing}"), format!("train.shuffle={shuffle}")];
        let train = load(&rows, &["data.max_length=40", &more[0], &more[1]]).train;
        let settings = Train {
            per_device_train_batch_size: size,
            gradient_accumulation_steps: accumulation,
            shuffle,
            group_by_length,
            ..Train::default()
        };
        let (mut order, mut cursor, mut targets) = (Order::new(&train, &settings), Cursor::default(), Vec::new());
        for _ in 0..train.units().div_ceil(size * accumulation) {
            // A run that is resumed here takes the same rows.
            let resumed = Order::new(&train, &settings).take(&mut cursor.clone());
            let step = order.take(&mut cursor);
            prop_assert_eq!(&step, &resumed);
            prop_assert!(train.examples.token_count(&step) <= 40 * size * accumulation);
            for rows in micro_batches(&train.examples, &step, size, max_tokens) {
                prop_assert!(rows.len() == 1 || train.examples.token_count(rows) <= max_tokens.unwrap_or(usize::MAX));
                let Batch { input, targets: own, .. } = Batch::of_texts(&train.examples, rows, None, true);
                for segment in &input.segments {
                    let seen = segment.parent.clone().chain(segment.keys.clone());
                    prop_assert!(seen.into_iter().all(|key| input.tokens[key] == input.tokens[segment.queries.start]));
                }
                targets.extend(own);
            }
        }
        prop_assert_eq!(cursor, Cursor { epoch: 1, row: 0 });
        if shuffle {
            targets.sort_unstable();
        }
        prop_assert_eq!(targets, lengths.iter().zip(0..).flat_map(|(len, id)| vec![id; len - 1]).collect::<Vec<u32>>());
        // No two packs would fit in one.
        prop_assert!(!packing || (train.units() - 1) * 20 <= lengths.iter().sum());
    }
}
