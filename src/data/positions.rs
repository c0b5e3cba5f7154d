//! How many tokens a model can take.

use crate::model::Architecture;

/// A config that states no number is taken to allow the most that the families here are published with.
const UNSTATED_POSITIONS: usize = 131_072;

impl Architecture {
    /// The length at which sentence-transformers cuts the texts of a model of embeddings, if its files name one.
    pub fn served_length(&self) -> Option<usize> {
        self.sentences.as_ref()?.max_length
    }

    /// The most tokens of a sequence that the model was made for, whether its positions are learned or rotary.
    pub fn context_length(&self) -> usize {
        let stated = self.max_positions.unwrap_or(UNSTATED_POSITIONS);
        // Linear scaling and YaRN stretch the stated positions, as in vLLM. Gemma 3 scales only one of its two ropes,
        // and states the stretched number.
        let stretched = self.ropes.iter().map(|rope| rope.stretched(stated as f64));
        let stretched = stretched.reduce(f64::min).unwrap_or(stated as f64);
        // A position is a `u32`.
        stretched.min(f64::from(u32::MAX)) as usize
    }
}
