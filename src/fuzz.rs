//! A seeded mutation fuzzer for the parsers' tests.
//!
//! `FUZZ_CASES` raises the number of cases, and `FUZZ_SECONDS` runs each call of [`fuzz`] for that long instead.
//! `FUZZ_FIRST_CASE` starts elsewhere than at case 0, to repeat a failure or to try new cases.

use std::io::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use peft_kernels::random::Key;

const CASES: u64 = 300;
/// A case takes milliseconds, so one that takes this long hangs.
const HANG: Duration = Duration::from_secs(20);

/// What stands in for a number or a word: the edges of the number types, and values of other types.
const WORDS: &str = "0 1 -1 3 255 4097 65536 2147483648 4294967295 4294967296 9223372036854775807 \
                     18446744073709551615 0.5 1e-320 1e39 1e999 nan null true [] {} [[0]] \"\" \"é\"";
const BYTES: &[u8] = b"\0\x01\x7f\x80\xc3\xff\n\r\t \"'\\,;.:=-[]{}";

/// Gives `check` each seed, and then changed copies of them. It fails with the input on which `check` panics or hangs.
pub fn fuzz(seeds: &[&[u8]], check: impl Fn(&[u8])) {
    let duration = variable("FUZZ_SECONDS").map(Duration::from_secs);
    let count = if duration.is_some() { u64::MAX } else { variable("FUZZ_CASES").unwrap_or(CASES) };
    let first = variable("FUZZ_FIRST_CASE").unwrap_or(0);
    seeds.iter().for_each(|seed| check(seed));

    let (started_cases, watched_cases) = mpsc::channel::<(u64, Vec<u8>)>();
    std::thread::spawn(move || {
        if let Some((case, input)) = find_hang(&watched_cases, HANG) {
            // A thread that hangs cannot be stopped, and what the harness has captured is lost with the process.
            writeln!(std::io::stderr(), "a hang in {}", describe(case, &input)).ok();
            std::process::exit(101);
        }
    });
    let start = Instant::now();
    for case in first..first.saturating_add(count) {
        if duration.is_some_and(|duration| start.elapsed() > duration) {
            eprintln!("{} cases in {:.0?}", case - first, start.elapsed());
            break;
        }
        let mut dice = Dice(Key::new(case));
        let mut input = dice.pick(seeds).to_vec();
        // Most cases have one change, so that they get past the first checks.
        for _ in 0..dice.pick(&[1, 1, 1, 2, 3, 8]) {
            mutate(&mut input, seeds, &mut dice);
        }
        started_cases.send((case, input.clone())).unwrap();
        let outcome = catch_unwind(AssertUnwindSafe(|| check(&input)));
        assert!(outcome.is_ok(), "{}", describe(case, &input));
    }
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|number| number.parse().unwrap())
}

fn describe(case: u64, input: &[u8]) -> String {
    format!("case {case}: b\"{:.4000}\"", input.escape_ascii().to_string())
}

/// The case that is not followed by another, or by the end of the run, within `limit`.
fn find_hang<T>(cases: &Receiver<T>, limit: Duration) -> Option<T> {
    // Waiting in steps keeps a process that was suspended for a while from looking hung.
    const STEPS: u32 = 20;
    let mut case = cases.recv().ok()?;
    let mut steps_waited = 0;
    while steps_waited < STEPS {
        match cases.recv_timeout(limit / STEPS) {
            Ok(next) => (case, steps_waited) = (next, 0),
            Err(RecvTimeoutError::Timeout) => steps_waited += 1,
            Err(RecvTimeoutError::Disconnected) => return None,
        }
    }
    Some(case)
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

#[test]
fn a_case_that_never_ends_is_found() {
    let (started, watched) = mpsc::channel();
    (1..=3).for_each(|case| started.send(case).unwrap());
    assert_eq!(find_hang(&watched, Duration::from_millis(20)), Some(3));
    started.send(4).unwrap();
    drop(started);
    assert_eq!(find_hang(&watched, HANG), None);
}
