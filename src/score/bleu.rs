//! BLEU as sacreBLEU gives it by default: its `13a` tokenizer, case kept, and exponential smoothing. It runs to 100.

use std::collections::HashMap;
use std::ops::AddAssign;

const ORDERS: usize = 4;

/// What an answer adds to a corpus's score.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    len: usize,
    /// The length of the reference that is nearest to the answer's.
    reference_len: usize,
    /// For each length of n-gram, how many the answer has, and how many of those a reference has.
    all: [usize; ORDERS],
    matching: [usize; ORDERS],
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.len += other.len;
        self.reference_len += other.reference_len;
        for order in 0..ORDERS {
            self.all[order] += other.all[order];
            self.matching[order] += other.matching[order];
        }
    }
}

impl Counts {
    pub fn of(answer: &str, references: &[String]) -> Self {
        let answer = tokens(answer);
        let references = Vec::from_iter(references.iter().map(|reference| tokens(reference)));
        let nearest = references.iter().map(Vec::len).min_by_key(|len| (len.abs_diff(answer.len()), *len));
        let mut counts = Self { len: answer.len(), reference_len: nearest.unwrap_or(0), ..Self::default() };
        for order in 0..ORDERS {
            let allowed = Vec::from_iter(references.iter().map(|reference| n_grams(reference, order + 1)));
            for (n_gram, count) in n_grams(&answer, order + 1) {
                let most = allowed.iter().filter_map(|reference| reference.get(n_gram)).max();
                counts.all[order] += count;
                counts.matching[order] += count.min(most.copied().unwrap_or(0));
            }
        }
        counts
    }

    pub fn corpus_score(&self) -> f64 {
        self.score_up_to(ORDERS)
    }

    /// As `sentence_bleu`, it leaves out the n-grams that are longer than the answer.
    pub fn sentence_score(&self) -> f64 {
        self.score_up_to(self.len.min(ORDERS))
    }

    fn score_up_to(&self, orders: usize) -> f64 {
        if self.matching[0] == 0 || self.all[orders - 1] == 0 {
            return 0.0;
        }
        let mut smoothed = 1.0;
        let mut log_precisions = 0.0;
        for (matching, all) in self.matching.into_iter().zip(self.all).take(orders) {
            if matching == 0 {
                smoothed /= 2.0;
            }
            log_precisions += (f64::max(matching as f64, smoothed) / all as f64).ln();
        }
        let log_brevity = (1.0 - self.reference_len as f64 / self.len as f64).min(0.0);
        100.0 * (log_brevity + log_precisions / orders as f64).exp()
    }
}

fn n_grams(tokens: &[String], len: usize) -> HashMap<&[String], usize> {
    let mut counts = HashMap::new();
    for n_gram in tokens.windows(len) {
        *counts.entry(n_gram).or_default() += 1;
    }
    counts
}

/// The rules are those of WMT's `mteval-v13a`.
fn tokens(text: &str) -> Vec<String> {
    // Python also counts the four separators of ASCII as white space.
    let is_space = |c: char| c.is_whitespace() || ('\x1c'..='\x1f').contains(&c);
    let mut text = text.trim_end_matches(is_space).to_owned();
    for (old, new) in
        [("<skipped>", ""), ("-\n", ""), ("&quot;", "\""), ("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">")]
    {
        text = text.replace(old, new);
    }
    let mut spaced = vec![' '];
    for c in text.chars().chain([' ']) {
        match c.is_ascii_punctuation() && !"',-.".contains(c) {
            true => spaced.extend([' ', c, ' ']),
            false => spaced.push(c),
        }
    }
    // A period or a comma stays only between digits, and a dash is split off only after one.
    let is_mark = |c: char| c == '.' || c == ',';
    spaced = respaced(&spaced, |a, b| (!a.is_ascii_digit() && is_mark(b)).then_some([a, ' ', b, ' ']));
    spaced = respaced(&spaced, |a, b| (is_mark(a) && !b.is_ascii_digit()).then_some([' ', a, ' ', b]));
    spaced = respaced(&spaced, |a, b| (a.is_ascii_digit() && b == '-').then_some([a, ' ', b, ' ']));
    spaced.split(|c| is_space(*c)).filter(|word| !word.is_empty()).map(String::from_iter).collect()
}

/// Replaces pairs of characters from left to right. No character is part of two pairs.
fn respaced(mut rest: &[char], replacement: impl Fn(char, char) -> Option<[char; 4]>) -> Vec<char> {
    let mut result = Vec::new();
    while let [first, others @ ..] = rest {
        if let Some(replaced) = others.first().and_then(|second| replacement(*first, *second)) {
            result.extend(replaced);
            rest = &others[1..];
        } else {
            result.push(*first);
            rest = others;
        }
    }
    result
}
