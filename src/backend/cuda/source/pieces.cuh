// Reads a matrix in any format, 8 values at a time.

// With `peak_codes`, `peaks` are those of the groups of 256 blocks.
INLINE float peak_of(i64 block, const float* peaks, const u8* peak_codes, const float* peak_levels, float offset) {
    return peak_codes ? peak_levels[peak_codes[block]] * peaks[block / 256] + offset : peaks[block];
}

// The code of value i, in the byte that holds it. A byte's high nibble comes first.
INLINE u32 nibble(u32 byte, int i) { return (i % 2 ? byte : byte >> 4) & 15; }

// In the order of `Format` in `launch/piece.rs`.
enum Format { FLOATS, DENSE, INT8, FOUR_BIT, GGML };

// A region of the output, and what fills it. 8 divides `first`, `cols` and `stride`.
struct Piece {
    const void* values;
    const float* peaks;
    const u8* peak_codes;
    const float* levels;
    i64 first;
    int rows, cols, stride, format;
    // FLOATS has `value_cols` columns, which are scaled and go to `first_col` on. The other columns are zeros.
    int first_col, value_cols;
    float scale, peak_offset;
    int ggml_type, block_bytes;
};

// The 8 values of a piece from [row, col] on.
INLINE void read_piece(float (&values)[8], const Piece& piece, i64 row, int col, const float* peak_levels) {
    i64 at = row * piece.cols + col;
    if (piece.format == FOUR_BIT) {
        u32 bytes = ((const u32*)piece.values)[at >> 3];
        float peak = peak_of(at >> 6, piece.peaks, piece.peak_codes, peak_levels, piece.peak_offset);
        UNROLL for (int i = 0; i < 8; i++) values[i] = piece.levels[nibble(bytes >> i / 2 * 8, i)] * peak;
    } else if (piece.format == INT8) {
        Pack<u8, 8> pack = ((const Pack<u8, 8>*)piece.values)[at >> 3];
        float unit = piece.peaks[row] / 127.0f;
        UNROLL for (int i = 0; i < 8; i++) values[i] = (signed char)pack.at[i] * unit;
    } else if (piece.format == GGML) {
        read_ggml(values, (const u8*)piece.values, piece.levels, piece.ggml_type, piece.block_bytes, at);
    } else if (piece.format == DENSE) {
        load(values, (const Stored*)piece.values + at);
    } else {
        UNROLL for (int i = 0; i < 8; i++) {
            int own_col = col + i - piece.first_col;
            bool is_inside = own_col >= 0 && own_col < piece.value_cols;
            values[i] = is_inside ? piece.scale * ((const float*)piece.values)[row * piece.value_cols + own_col] : 0.0f;
        }
    }
}
