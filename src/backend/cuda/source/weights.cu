// The formats of `kernels/src/quant`, to the bit. When quantizing, STORAGE is the type of the source.

// A warp for each block of 64 values. `bounds` are the 15 midpoints between the sorted levels, and
// `by_rank` the codes of those levels.
KERNEL quantize_four_bit(u8* codes, float* peaks, const Stored* source, const float* bounds, const u8* by_rank,
                         i64 len) {
    i64 first = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * 2;
    float values[2];
    for (int i = 0; i < 2; i++) values[i] = first + i < len ? widen(source[first + i]) : 0.0f;
    float peak = across_lanes<32>(fmaxf(fabsf(values[0]), fabsf(values[1])), Max());
    if (first >= len) return;
    float shrink = 1.0f / fmaxf(peak, 1e-38f);
    int ranks[2] = {};
    for (int bound = 0; bound < 15; bound++) {
        for (int i = 0; i < 2; i++) ranks[i] += values[i] * shrink > bounds[bound];
    }
    codes[first / 2] = by_rank[ranks[0]] << 4 | by_rank[ranks[1]];
    if (lane() == 0) peaks[first / 64] = peak;
}

// A block for each row. Values go through f16 first, as in bitsandbytes.
KERNEL quantize_int8(u8* codes, float* peaks, const Stored* source, int cols) {
    i64 start = (i64)blockIdx.x * cols;
    auto value = [&](int col) { return from_f16(to_f16(widen(source[start + col]))); };
    float peak = 0.0f;
    for (int col = threadIdx.x; col < cols; col += blockDim.x) peak = fmaxf(peak, fabsf(value(col)));
    peak = across_block(peak, Max());
    float factor = peak > 0.0f ? 1.0f / peak * 127.0f : 0.0f;
    for (int col = threadIdx.x; col < cols; col += blockDim.x) {
        codes[start + col] = (u8)(int)rintf(value(col) * factor);
    }
    if (threadIdx.x == 0) peaks[blockIdx.x] = peak;
}

// A thread for each 8 values.
KERNEL expand_four_bit(Stored* out, const u8* codes, const float* levels, const float* peaks, const u8* peak_codes,
                       const float* peak_levels, float offset, i64 len) {
    float* table = (float*)shared_memory();
    if (threadIdx.x < 16) table[threadIdx.x] = levels[threadIdx.x];
    __syncthreads();  // The table is whole.
    i64 first = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * 8, block = first / 64;
    if (first >= len) return;
    float peak = peak_of(block, peaks, peak_codes, peak_levels, offset);
    auto value = [&](u32 byte, int i) { return table[nibble(byte, i)] * peak; };
    if (first + 8 > len) {
        for (int i = 0; first + i < len; i++) out[first + i] = narrow(value(codes[(first + i) / 2], i));
        return;
    }
    u32 bytes = *(const u32*)(codes + first / 2);
    float values[8];
    UNROLL for (int i = 0; i < 8; i++) values[i] = value(bytes >> i / 2 * 8, i);
    store(out + first, values);
}

// A block for each row, whose length WIDTH divides.
KERNEL expand_int8(Stored* out, const u8* codes, const float* peaks, int cols) {
    i64 start = (i64)blockIdx.x * cols;
    float unit = peaks[blockIdx.x] / 127.0f;
    for (int col = threadIdx.x * WIDTH; col < cols; col += blockDim.x * WIDTH) {
        Pack<u8, WIDTH> pack = *(const Pack<u8, WIDTH>*)(codes + start + col);
        float values[WIDTH];
        UNROLL for (int i = 0; i < WIDTH; i++) values[i] = (signed char)pack.at[i] * unit;
        store(out + start + col, values);
    }
}

// A thread for each 8 values.
KERNEL expand_ggml(Stored* out, const u8* blocks, const float* levels, int type, int block_bytes, i64 len) {
    i64 first = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * 8;
    if (first >= len) return;
    float values[8];
    read_ggml(values, blocks, levels, type, block_bytes, first);
    store(out + first, values);
}

// A warp for each row of each piece. `rows` is the number of all those rows.
KERNEL assemble(Stored* out, const Piece* pieces, const float* peak_levels, int rows) {
    int row = blockIdx.x * (blockDim.x / 32) + warp();
    if (row >= rows) return;
    for (; row >= pieces->rows; pieces++) row -= pieces->rows;
    Piece piece = *pieces;
    for (int col = 8 * lane(); col < piece.cols; col += 8 * 32) {
        float values[8];
        read_piece(values, piece, row, col, peak_levels);
        store(out + piece.first + (i64)row * piece.stride + col, values);
    }
}
