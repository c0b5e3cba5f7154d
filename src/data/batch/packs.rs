//! Packing: rows gathered into packs of at most so many tokens. A batch then counts packs, not rows.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::data::store::Examples;

#[derive(Debug, Clone)]
pub struct Packs {
    /// The most tokens of a pack. A row that is longer than the size asked for is a pack by itself.
    pub capacity: usize,
    /// The rows of all packs, one pack after another.
    rows: Vec<u32>,
    ends: Vec<u32>,
}

impl Packs {
    /// Packs by best fit, the longest rows first, as TRL does.
    pub fn tightest(examples: &Examples, capacity: usize) -> Self {
        let mut rows: Vec<u32> = (0..examples.len() as u32).collect();
        rows.sort_by_key(|row| Reverse(examples.tokens(*row as usize)));
        // The packs that are not full, each as its room and its number.
        let mut open = BTreeSet::<(u32, u32)>::new();
        let mut pack_of = vec![0; rows.len()];
        let mut count = 0;
        for row in rows {
            let tokens = examples.tokens(row as usize) as u32;
            let (room, pack) = open.range((tokens, 0)..).next().copied().unwrap_or((capacity as u32, count));
            open.remove(&(room, pack));
            if room > tokens {
                open.insert((room - tokens, pack));
            }
            pack_of[row as usize] = pack;
            count = count.max(pack + 1);
        }
        Self::of(&pack_of, capacity.max(examples.longest()))
    }

    /// A pack ends where the next row does not fit.
    pub fn in_order(examples: &Examples, capacity: usize) -> Self {
        let mut pack_of = Vec::new();
        let mut pack = 0;
        let mut filled = 0;
        for row in 0..examples.len() {
            let tokens = examples.tokens(row);
            if filled + tokens > capacity && row > 0 {
                pack += 1;
                filled = 0;
            }
            filled += tokens;
            pack_of.push(pack);
        }
        Self::of(&pack_of, capacity.max(examples.longest()))
    }

    fn of(pack_of: &[u32], capacity: usize) -> Self {
        let mut rows: Vec<u32> = (0..pack_of.len() as u32).collect();
        rows.sort_by_key(|row| pack_of[*row as usize]);
        let packs = rows.chunk_by(|a, b| pack_of[*a as usize] == pack_of[*b as usize]);
        let ends = packs.scan(0, |end, pack| {
            *end += pack.len() as u32;
            Some(*end)
        });
        Self { capacity, ends: ends.collect(), rows }
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn rows(&self, pack: usize) -> impl Iterator<Item = usize> {
        let start = pack.checked_sub(1).map_or(0, |before| self.ends[before]);
        self.rows[start as usize..self.ends[pack] as usize].iter().map(|row| *row as usize)
    }
}
