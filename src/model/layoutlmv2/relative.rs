//! Attention biases that are looked up by the distance between two tokens, in the text or on the page.

/// What a distance is measured along.
#[derive(Debug, Clone, Copy)]
pub enum Axis {
    Order,
    Left,
    Bottom,
}

/// T5's buckets, one half for each direction: near distances have one each, far ones share by logarithm.
#[derive(Debug, Clone, Copy)]
pub struct Buckets {
    pub axis: Axis,
    /// There are at least 4 buckets.
    pub count: usize,
    /// From here on, all distances are alike. It is more than `count / 4`.
    pub max_distance: usize,
}

impl Buckets {
    pub fn tensor(&self) -> String {
        let name = match self.axis {
            Axis::Order => "rel_pos_bias",
            Axis::Left => "rel_pos_x_bias",
            Axis::Bottom => "rel_pos_y_bias",
        };
        format!("layoutlmv2.encoder.{name}.weight")
    }

    /// `offset` is the key's coordinate less the query's.
    pub fn of(&self, offset: isize) -> usize {
        let half = self.count / 2;
        let exact = self.count / 4;
        let distance = offset.unsigned_abs();
        let side = if offset > 0 { half } else { 0 };
        if distance < exact {
            return side + distance;
        }
        // This is computed in f32 and in transformers' order, since some distances fall on a bucket's very edge.
        let span = (self.max_distance as f64 / exact as f64).ln() as f32;
        let far = (distance as f32 / exact as f32).ln() / span * (half - exact) as f32;
        side + (exact + far as usize).min(half - 1)
    }
}

pub struct RelativeBias {
    pub buckets: Buckets,
    /// [heads, buckets]
    pub weights: Vec<f32>,
}

impl RelativeBias {
    /// Adds to one row's `bias`, [heads, queries, keys].
    pub fn add_to(&self, bias: &mut [f32], positions: &[u32], boxes: &[[u16; 4]]) {
        let coordinates: Vec<usize> = match self.buckets.axis {
            Axis::Order => positions.iter().map(|position| *position as usize).collect(),
            Axis::Left => boxes.iter().map(|[left, ..]| usize::from(*left)).collect(),
            Axis::Bottom => boxes.iter().map(|[.., bottom]| usize::from(*bottom)).collect(),
        };
        let Some(&reach) = coordinates.iter().max() else { return };
        let buckets: Vec<_> = (-(reach as isize)..=reach as isize).map(|by| self.buckets.of(by)).collect();
        let heads = bias.chunks_exact_mut(coordinates.len().pow(2));
        for (head, weights) in heads.zip(self.weights.chunks_exact(self.buckets.count)) {
            let by_offset: Vec<f32> = buckets.iter().map(|bucket| weights[*bucket]).collect();
            for (row, query) in head.chunks_exact_mut(coordinates.len()).zip(&coordinates) {
                let by_key = &by_offset[reach - query..];
                row.iter_mut().zip(&coordinates).for_each(|(score, key)| *score += by_key[*key]);
            }
        }
    }
}
