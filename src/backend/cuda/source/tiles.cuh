// Matmuls of small matrices by one warp, in the register layout of `mma.m16n8k16`.
//
// Lane 4g + t holds, of the 16 x 16 left factor, columns 2t and 2t + 1 of
//     a[0]: row g      a[2]: row g,     8 columns on
//     a[1]: row g + 8  a[3]: row g + 8, 8 columns on;
// of the 16 x 8 right factor, column g of rows 2t and 2t + 1 (b0) and of those 8 rows on (b1);
// and of the 16 x 8 result, columns 2t and 2t + 1 of row g (c[0], c[1]) and of row g + 8 (c[2], c[3]).
//
// Without tensor cores for the type, shuffles do the same work in the same layout.

#if (STORAGE == F16 && CAPABILITY >= 75) || (STORAGE == BF16 && CAPABILITY >= 80)
typedef u32 Pair;

INLINE Pair pair_of(float first, float second) { return narrow(first) | (u32)narrow(second) << 16; }

// A 16 x 16 tile of shared memory as a left factor; TRANSPOSED transposes each of its quarters.
template <bool TRANSPOSED>
INLINE void load_tile(Pair (&out)[4], const Stored* tile, int stride) {
    load_matrices<TRANSPOSED>(out, tile + lane() % 16 * stride + lane() / 16 * 8);
}

INLINE void multiply(float (&c)[4], const Pair (&a)[4], Pair b0, Pair b1) { multiply_on_tensor_cores(c, a, b0, b1); }
#else
struct Pair {
    float first, second;
};

INLINE Pair pair_of(float first, float second) { return {first, second}; }

template <bool TRANSPOSED>
INLINE void load_tile(Pair (&out)[4], const Stored* tile, int stride) {
    int g = lane() / 4, t = lane() % 4;
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
        const Stored* at = tile + quarter % 2 * 8 * stride + quarter / 2 * 8;
        at += TRANSPOSED ? 2 * t * stride + g : g * stride + 2 * t;
        out[quarter] = {widen(at[0]), widen(at[TRANSPOSED ? stride : 1])};
    }
}

INLINE void multiply(float (&c)[4], const Pair (&a)[4], Pair b0, Pair b1) {
    int g = lane() / 4, t = lane() % 4;
    // Unrolled into every caller, these loops would take minutes to compile.
    _Pragma("unroll 1") for (int k = 0; k < 4; k++) {
        UNROLL for (int half = 0; half < 2; half++) {
            Pair rows[2], cols[2];
            UNROLL for (int i = 0; i < 2; i++) {
                rows[i] = pair_from_lane(a[2 * half + i], 4 * g + k);
                cols[i] = pair_from_lane(half ? b1 : b0, 4 * (2 * t + i) + k);
            }
            UNROLL for (int i = 0; i < 4; i++) {
                c[i] += rows[i / 2].first * cols[i % 2].first + rows[i / 2].second * cols[i % 2].second;
            }
        }
    }
}
#endif

// A warp's 16 x COLS matrix.
template <int COLS>
struct Sums {
    float at[COLS / 8][4] = {};

    // Calls visit(half, col, n, i) for each of this lane's elements at[n][i], which is in row row_of(half).
    template <class Visit>
    INLINE void each(Visit visit) const {
        UNROLL for (int n = 0; n < COLS / 8; n++) {
            UNROLL for (int i = 0; i < 4; i++) visit(i / 2, 8 * n + lane() % 4 * 2 + i % 2, n, i);
        }
    }
};

// The row, among the block's, that this lane holds in the upper or lower half of its warp's 16.
INLINE int row_of(int half) { return 16 * warp() + 8 * half + lane() / 4; }

// The dot products of this warp's rows of `own` with COLS rows of `other`.
template <int COLS, int DEPTH>
INLINE Sums<COLS> dot_rows(const Stored* own, const Stored* other, int stride) {
    Sums<COLS> dots;
    UNROLL for (int k = 0; k < DEPTH; k += 16) {
        Pair left[4], right[4];
        load_tile<false>(left, own + 16 * warp() * stride + k, stride);
        UNROLL for (int n = 0; n < COLS / 8; n += 2) {
            load_tile<false>(right, other + 8 * n * stride + k, stride);
            multiply(dots.at[n], left, right[0], right[2]);
            multiply(dots.at[n + 1], left, right[1], right[3]);
        }
    }
    return dots;
}

// sums += weights · other. Two results side by side have the layout of a left factor.
template <int COLS, int DEPTH>
INLINE void add_weighted(Sums<COLS>& sums, const Sums<DEPTH>& weights, const Stored* other, int stride) {
    UNROLL for (int k = 0; k < DEPTH; k += 16) {
        Pair left[4], right[4];
        UNROLL for (int i = 0; i < 4; i++) {
            left[i] = pair_of(weights.at[k / 8 + i / 2][i % 2 * 2], weights.at[k / 8 + i / 2][i % 2 * 2 + 1]);
        }
        UNROLL for (int n = 0; n < COLS / 8; n += 2) {
            load_tile<true>(right, other + k * stride + 8 * n, stride);
            multiply(sums.at[n], left, right[0], right[1]);
            multiply(sums.at[n + 1], left, right[2], right[3]);
        }
    }
}
