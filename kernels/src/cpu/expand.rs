//! Stored numbers to f32.

use super::Simd;
use super::lanes::LANES;

/// `out[i] = table[nibble first + i of codes] × scale`, where a byte's high nibble comes first.
#[inline(always)]
pub fn nibbles(simd: impl Simd, table: &[f32; 16], scale: f32, codes: &[u8], first: usize, out: &mut [f32]) {
    let done = if first.is_multiple_of(2) { out.len() / LANES * LANES } else { 0 };
    let mut scaled = *table;
    for value in &mut scaled {
        *value *= scale;
    }
    for (group, codes) in
        out[..done].as_chunks_mut().0.iter_mut().zip(codes[first / 2..][..done / 2].as_chunks().0)
    {
        *group = simd.to_array(simd.look_up_nibbles(simd.floats(scaled), *codes));
    }
    for (value, index) in out[done..].iter_mut().zip(first + done..) {
        let code = if index % 2 == 0 { codes[index / 2] >> 4 } else { codes[index / 2] & 15 };
        *value = table[usize::from(code)] * scale;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::{Isa, with_simd};
    use crate::random::Key;

    #[test]
    fn nibbles_match_a_plain_look_up_at_every_offset() {
        let table: [f32; 16] = std::array::from_fn(|code| code as f32 - 7.5);
        let indices: Vec<usize> = Key::new(0).permutation(64).iter().map(|index| index % 16).collect();
        let codes: Vec<u8> = indices.chunks(2).map(|pair| (pair[0] * 16 + pair[1]) as u8).collect();
        for isa in Isa::available() {
            for (first, len) in
                (0..10).flat_map(|first| [0, 1, LANES - 1, LANES, LANES + 1, 54].map(|len| (first, len)))
            {
                let mut got = vec![f32::NAN; len];
                with_simd!(isa, |simd| nibbles(simd, &table, 0.5, &codes, first, &mut got));
                let want: Vec<f32> = indices[first..][..len].iter().map(|&code| table[code] * 0.5).collect();
                assert_eq!(got, want, "{isa:?} from {first}");
            }
        }
    }
}
