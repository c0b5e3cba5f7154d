//! Finds a template's markup in what a model wrote. Models are careless with white space, so it does not count.

/// What follows `markup`, if `text` starts with it.
pub fn after<'t>(text: &'t str, markup: &str) -> Option<&'t str> {
    let mut wanted = markup.chars().filter(|c| !c.is_whitespace());
    wanted.try_fold(text, |rest, c| rest.trim_start().strip_prefix(c))
}

/// Whether more text could make `text` start with `markup`.
pub fn may_become(text: &str, markup: &str) -> bool {
    after(markup, text).is_some()
}

/// Each place at which `markup` starts in `text`.
pub fn places<'a>(text: &'a str, markup: &'a str) -> impl Iterator<Item = usize> + 'a {
    starts_like(text, markup).filter(move |at| after(&text[*at..], markup).is_some())
}

/// `text` without an end that may be the start of `markup`, or white space before it.
pub fn settled<'t>(text: &'t str, markup: &str) -> &'t str {
    let held = starts_like(text, markup).find(|at| may_become(&text[*at..], markup));
    text[..held.unwrap_or(text.len())].trim_end()
}

fn starts_like<'a>(text: &'a str, markup: &str) -> impl Iterator<Item = usize> + use<'a> {
    let first = markup.trim_start().chars().next();
    text.char_indices().filter(move |(_, c)| Some(*c) == first).map(|(at, _)| at)
}

/// What lies between the first `start` and the next `end`.
pub fn between<'t>(text: &'t str, start: &str, end: &str) -> Option<&'t str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// What ends a call: the markup before the next call, or that after the last.
pub struct Joints {
    /// There is none where the template takes only one call.
    pub next: Option<String>,
    pub end: String,
}

pub enum Joint<'t> {
    /// The text goes on with a call.
    Next(&'t str),
    /// The text after all calls.
    End(&'t str),
}

impl Joints {
    pub fn read<'t>(&self, text: &'t str) -> Option<Joint<'t>> {
        if let Some(rest) = self.next.as_ref().and_then(|next| after(text, next))
            && !rest.trim().is_empty()
        {
            return Some(Joint::Next(rest.trim_start()));
        }
        if text.trim().is_empty() {
            return Some(Joint::End(""));
        }
        after(text, &self.end).map(Joint::End)
    }
}
