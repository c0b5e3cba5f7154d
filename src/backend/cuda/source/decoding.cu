// Generation's kernels. Every sum has an order that a row's own data fix, so other rows change nothing.
// `launch/decoding.rs` has the same numbers.

// A block of `decode_matmul` has a tile of 16 x 16 results, and its warps share the depth.
constexpr int WARPS = 8, TILE = 16;

struct Term {
    const Stored* left;
    float scale;
    int rows;
    Piece right;
};

// The 8 values of a row from `col` on. Those past its end stay zeros.
INLINE void read_row(float (&values)[8], const Stored* row, int col, int cols) {
    if (cols % 8 == 0) return load(values, row + col);
    UNROLL for (int i = 0; i < 8; i++) values[i] = col + i < cols ? widen(row[col + i]) : 0.0f;
}

// A dot product may take its terms in any order. So each lane reads 8 neighbours of both factors, and they serve
// as its part of two `mma`s, with no detour through shared memory.
INLINE void add_term(Sums<TILE>& total, const Term& term, const float* peak_levels) {
    const Piece& right = term.right;
    int depth = right.cols;
    Sums<TILE> sums;
    for (int first = 32 * warp(); first < depth; first += 32 * WARPS) {
        int col = first + lane() % 4 * 8;
        float x[2][8] = {}, weights[2][8] = {};
        UNROLL for (int half = 0; half < 2; half++) {
            i64 row = blockIdx.y * TILE + 8 * half + lane() / 4, output = blockIdx.x * TILE + 8 * half + lane() / 4;
            if (col < depth && row < term.rows) read_row(x[half], term.left + row * depth, col, depth);
            if (col >= depth || output >= right.rows) continue;
            if (right.format == DENSE) read_row(weights[half], (const Stored*)right.values + output * depth, col, depth);
            else read_piece(weights[half], right, output, col, peak_levels);
        }
        UNROLL for (int k = 0; k < 8; k += 4) {
            Pair left[4];
            UNROLL for (int i = 0; i < 4; i++) left[i] = pair_of(x[i % 2][k + i / 2 * 2], x[i % 2][k + i / 2 * 2 + 1]);
            UNROLL for (int n = 0; n < 2; n++) {
                multiply(sums.at[n], left, pair_of(weights[n][k], weights[n][k + 1]),
                         pair_of(weights[n][k + 2], weights[n][k + 3]));
            }
        }
    }
    total.each([&](int, int, int n, int i) { total.at[n][i] += term.scale * sums.at[n][i]; });
}

// The grid is [tiles of columns, tiles of rows]. The result goes to `out` or, if that is null, to `wide_out`. The
// bias and the residual may be null.
KERNEL __launch_bounds__(32 * WARPS)
decode_matmul(Stored* out, float* wide_out, const Term* terms, int term_count, const float* peak_levels,
              const float* bias, const Stored* residual, int rows, int cols) {
    Sums<TILE> sums;
    _Pragma("unroll 1") for (int index = 0; index < term_count; index++) {
        Term term = terms[index];
        add_term(sums, term, peak_levels);
    }
    float* of_warps = (float*)shared_memory();
    sums.each([&](int half, int col, int n, int i) { of_warps[row_of(half) * TILE + col] = sums.at[n][i]; });
    __syncthreads();  // Each warp has written its part of the sums.
    int row = blockIdx.y * TILE + threadIdx.x / TILE, col = blockIdx.x * TILE + threadIdx.x % TILE;
    if (row >= rows || col >= cols) return;
    i64 at = (i64)row * cols + col;
    float total = bias ? bias[col] : 0.0f;
    UNROLL for (int part = 0; part < WARPS; part++) total += of_warps[part * TILE * TILE + threadIdx.x];
    if (residual) total += widen(residual[at]);
    if (out) out[at] = narrow(total);
    else wide_out[at] = total;
}

// `PageLayout` in `kernels/src/generation.rs`.
constexpr int PAGE_SLOTS = 16;

struct Layout {
    int kv_heads, dim;

    INLINE i64 head_start(u32 slot, int head) const {
        return ((i64)(slot / PAGE_SLOTS) * kv_heads + head) * 2 * dim * PAGE_SLOTS;
    }
    INLINE i64 key(u32 slot, int head, int channel) const {
        return head_start(slot, head) + channel * PAGE_SLOTS + slot % PAGE_SLOTS;
    }
    INLINE i64 value(u32 slot, int head, int channel) const {
        return head_start(slot, head) + (PAGE_SLOTS + slot % PAGE_SLOTS) * dim + channel;
    }
};

// A block for each token.
KERNEL store_keys(Stored* pages, const Stored* keys, const Stored* values, const u32* slots, int kv_heads, int dim) {
    Layout layout = {kv_heads, dim};
    i64 start = (i64)blockIdx.x * kv_heads * dim;
    for (int col = threadIdx.x; col < kv_heads * dim; col += blockDim.x) {
        pages[layout.key(slots[blockIdx.x], col / dim, col % dim)] = keys[start + col];
        pages[layout.value(slots[blockIdx.x], col / dim, col % dim)] = values[start + col];
    }
}

// The grid is [tokens, heads]. A token sees the slots from `spans[2 * token]` up to the next number. Each turn, a
// thread has one key, and then some channels of the result. `sinks` may be null, and a `cap` of 0 is none.
KERNEL attend_cached(Stored* out, const Stored* queries, const Stored* pages, const u32* slots, const u32* spans,
                     const float* sinks, int heads, int kv_heads, int dim, float scale, float cap) {
    Layout layout = {kv_heads, dim};
    int kv_head = blockIdx.y / (heads / kv_heads), end = spans[2 * blockIdx.x + 1];
    i64 start = ((i64)blockIdx.x * heads + blockIdx.y) * dim;
    // The first floats are those of `across_block`.
    float *weights = (float*)shared_memory() + 32, *query = weights + blockDim.x, *sums = query + dim;
    for (int channel = threadIdx.x; channel < dim; channel += blockDim.x) {
        query[channel] = widen(queries[start + channel]);
        sums[channel] = 0.0f;
    }
    __syncthreads();  // The query is whole.
    float peak = sinks ? sinks[blockIdx.y] : LOWEST, total = sinks ? 1.0f : 0.0f;
    for (int first = spans[2 * blockIdx.x]; first < end; first += blockDim.x) {
        int count = min(end - first, (int)blockDim.x);
        float score = minus_infinity();
        if (threadIdx.x < count) {
            const Stored* key = pages + layout.key(slots[first + threadIdx.x], kv_head, 0);
            score = 0.0f;
            for (int channel = 0; channel < dim; channel++) score += query[channel] * widen(key[channel * PAGE_SLOTS]);
            score = cap > 0.0f ? cap * tanhf(score * scale / cap) : score * scale;
        }
        // The barriers of these two sums also keep the weights' readers and writers apart.
        float new_peak = fmaxf(peak, across_block(score, Max())), shrink = __expf(peak - new_peak);
        weights[threadIdx.x] = __expf(score - new_peak);
        total = total * shrink + across_block(weights[threadIdx.x], Sum());
        peak = new_peak;
        for (int channel = threadIdx.x; channel < dim; channel += blockDim.x) {
            float sum = sums[channel] * shrink;
            for (int key = 0; key < count; key++) {
                sum += weights[key] * widen(pages[layout.value(slots[first + key], kv_head, channel)]);
            }
            sums[channel] = sum;
        }
    }
    for (int channel = threadIdx.x; channel < dim; channel += blockDim.x) out[start + channel] = narrow(sums[channel] / total);
}
