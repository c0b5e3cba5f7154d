//! Stored numbers to f32.

use super::Isa;

/// `out[i] = table[nibble first + i of codes] × scale`, where a byte's high nibble comes first.
/// Call it inside [`Isa::vectorize`].
#[inline(always)]
pub fn nibbles(isa: Isa, table: &[f32; 16], scale: f32, codes: &[u8], first: usize, out: &mut [f32]) {
    let mut done = 0;
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(proof) if first.is_multiple_of(2) => {
            let (groups, _) = out.as_chunks_mut::<8>();
            let (codes, _) = codes[first / 2..][..groups.len() * 4].as_chunks::<4>();
            let scaled = table.map(|value| value * scale);
            for (group, codes) in groups.iter_mut().zip(codes) {
                *group = proof.look_up_nibbles(&scaled, *codes);
            }
            done += groups.len() * 8;
        }
        _ => {}
    }
    for (value, index) in out[done..].iter_mut().zip(first + done..) {
        let code = if index % 2 == 0 { codes[index / 2] >> 4 } else { codes[index / 2] & 15 };
        *value = table[usize::from(code)] * scale;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Key;

    #[test]
    fn nibbles_match_a_plain_look_up_at_every_offset() {
        let table: [f32; 16] = std::array::from_fn(|code| code as f32 - 7.5);
        let indices: Vec<usize> = Key::new(0).permutation(64).iter().map(|index| index % 16).collect();
        let codes: Vec<u8> = indices.chunks(2).map(|pair| (pair[0] * 16 + pair[1]) as u8).collect();
        for isa in Isa::available() {
            for (first, len) in (0..10).flat_map(|first| [0, 1, 7, 8, 9, 54].map(|len| (first, len))) {
                let mut got = vec![f32::NAN; len];
                isa.vectorize(|| nibbles(isa, &table, 0.5, &codes, first, &mut got));
                let want: Vec<f32> = indices[first..][..len].iter().map(|&code| table[code] * 0.5).collect();
                assert_eq!(got, want, "{isa:?} from {first}");
            }
        }
    }
}
