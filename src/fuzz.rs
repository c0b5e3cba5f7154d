//! A seeded mutation fuzzer for the parsers' tests. `FUZZ_CASES` raises the number of cases.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use peft_kernels::random::Key;

const CASES: u64 = 300;

/// What stands in for a number or a word: the edges of the number types, and values of other types.
const WORDS: &str = "0 1 -1 3 255 4097 65536 2147483648 4294967295 4294967296 9223372036854775807 \
                     18446744073709551615 0.5 1e-320 1e39 1e999 nan null true [] {} [[0]] \"\" \"é\"";
const BYTES: &[u8] = b"\0\x01\x7f\x80\xc3\xff\n\r\t \"'\\,;.:=-[]{}";

/// Gives `check` each seed, and then changed copies of them. It fails with the input on which `check` panics.
pub fn fuzz(seeds: &[&[u8]], check: impl Fn(&[u8])) {
    let cases = std::env::var("FUZZ_CASES").map_or(CASES, |count| count.parse().unwrap());
    seeds.iter().for_each(|seed| check(seed));
    for case in 0..cases {
        let mut dice = Dice(Key::new(case));
        let mut input = dice.pick(seeds).to_vec();
        // Most cases have one change, so that they get past the first checks.
        for _ in 0..dice.pick(&[1, 1, 1, 2, 3, 8]) {
            mutate(&mut input, seeds, &mut dice);
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| check(&input)));
        assert!(outcome.is_ok(), "case {case}: b\"{:.4000}\"", input.escape_ascii().to_string());
    }
}

struct Dice(Key);

impl Dice {
    /// From 0 to `most`, both included.
    fn up_to(&mut self, most: usize) -> usize {
        self.0 = self.0.with(0);
        (self.0.bits() % (most as u64 + 1)) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.up_to(choices.len() - 1)]
    }

    fn span(&mut self, len: usize) -> Range<usize> {
        let (start, longest) = (self.up_to(len), self.pick(&[1, 4, 32, 256]));
        start..len.min(start + 1 + self.up_to(longest - 1))
    }
}

fn mutate(input: &mut Vec<u8>, seeds: &[&[u8]], dice: &mut Dice) {
    let span = dice.span(input.len());
    let (byte, before) = (span.start..span.end.min(span.start + 1), span.start..span.start);
    let word = dice.pick(&WORDS.split(' ').collect::<Vec<_>>()).as_bytes().to_vec();
    let (replaced, new) = match dice.up_to(11) {
        0 => (byte.clone(), input[byte].iter().map(|old| old ^ (1 << dice.up_to(7))).collect()),
        1 => (byte, vec![dice.up_to(255) as u8]),
        2 => (byte, vec![dice.pick(BYTES)]),
        3 => (before, vec![dice.pick(BYTES)]),
        4 => (span.clone(), vec![dice.pick(&[0, 0xff]); span.len()]),
        5 => (span, Vec::new()),
        6 => (span.start..input.len(), Vec::new()),
        7 => (before, input[span].repeat(dice.pick(&[1, 2, 40, 400]))),
        8 => {
            let other = dice.pick(seeds);
            (span, other[dice.span(other.len())].to_vec())
        }
        9 => (next_run(input, span.start, u8::is_ascii_alphanumeric), word),
        _ => (next_run(input, span.start, u8::is_ascii_digit), word),
    };
    input.splice(replaced, new);
}

/// The first bytes in a row, from `from` on, that are all of one kind.
fn next_run(input: &[u8], from: usize, is_of_kind: fn(&u8) -> bool) -> Range<usize> {
    let start = from + input[from..].iter().take_while(|byte| !is_of_kind(byte)).count();
    start..start + input[start..].iter().take_while(|byte| is_of_kind(byte)).count()
}

#[test]
#[should_panic(expected = "case ")]
fn a_fault_at_the_edge_of_a_number_type_is_found() {
    fuzz(&[b"7"], |input| {
        let number = str::from_utf8(input).ok().and_then(|text| text.parse::<u64>().ok());
        assert!(number.is_none_or(|number| i32::try_from(number).is_ok()));
    });
}
