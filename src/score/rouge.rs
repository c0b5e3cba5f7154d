//! ROUGE-L as Google's `rouge-score` gives it without a stemmer: the F1 of the longest common subsequence of words.

pub fn rouge_l(answer: &str, reference: &str) -> f64 {
    let answer = words(answer);
    let reference = words(reference);
    2.0 * common_len(&answer, &reference) as f64 / (answer.len() + reference.len()).max(1) as f64
}

/// Only ASCII letters and digits count.
fn words(text: &str) -> Vec<String> {
    let text = text.to_lowercase();
    text.split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}

fn common_len(first: &[String], second: &[String]) -> usize {
    // Entry `i` is the length for the words of `first` so far, and the first `i` of `second`.
    let mut lengths = vec![0; second.len() + 1];
    for word in first {
        let mut diagonal = 0;
        for (at, other) in second.iter().enumerate() {
            let longest = if word == other { diagonal + 1 } else { lengths[at].max(lengths[at + 1]) };
            diagonal = std::mem::replace(&mut lengths[at + 1], longest);
        }
    }
    lengths[second.len()]
}
