// Attention over segments, with the meaning that `Attention` in `kernels/src/spec.rs` gives it.
//
// A block owns 16 rows a warp of one head, queries or keys, and sweeps over the other side SWEEP rows at
// a time. Scores exist only in registers. Each result has one owner, so no sum depends on timing.
// A head has HEAD_DIM channels, padded to DIM. EXTRAS compiles in the score cap, the bias and dropout.

constexpr int OWN = 16 * WARPS;
// The padding puts the rows that a warp reads together into different banks.
constexpr int STRIDE = DIM + 8;
// The keys' and values' gradients of a wide head do not fit in registers; blockIdx.z picks a slice.
constexpr int SLICE = DIM / SLICES;

struct Options {
    int heads, kv_heads, causal, window;
    float scale, cap, kept;
    u32 module_key, threshold;
};

struct Segment {
    int query_start, queries, key_start, parent_start, parent_len, bias_start;

    INLINE int context_len() const { return parent_len + queries; }
    INLINE int key_row(int position) const {
        return position < parent_len ? parent_start + position : key_start + position - parent_len;
    }
};

struct QueryTile {
    int segment, first;
};

struct KeyTile {
    int first_row, count, first_viewer, end_viewer;
};

// A segment that attends to a tile of keys, and the position that the first of them has there.
struct Viewer {
    int segment, position;
};

struct Range {
    int start, end;
};

struct Score {
    // Minus infinity where the key is hidden.
    float value;
    // The value's derivative by the dot product, and the factor of dropout.
    float slope, kept;
};

// One head of one segment.
struct Head {
    Options options;
    Segment segment;
    int index;
    const float* bias;
    const u32* token_keys;

    INLINE int width() const { return options.heads * HEAD_DIM; }
    INLINE int kv_width() const { return options.kv_heads * HEAD_DIM; }
    INLINE int kv_start() const { return index / (options.heads / options.kv_heads) * HEAD_DIM; }
    // Where a query stands in [tokens, heads].
    INLINE i64 slot(int query) const { return (i64)(segment.query_start + query) * options.heads + index; }

    INLINE Range visible(int query) const {
        if (query >= segment.queries) return {0, 0};
        int position = segment.parent_len + query;
        int end = options.causal ? position + 1 : min(segment.context_len(), position + options.window);
        return {max(0, position + 1 - options.window), end};
    }

    INLINE Score score(int query, int key, float dot) const {
        Range seen = visible(query);
        if (key < seen.start || key >= seen.end) return {minus_infinity(), 0.0f, 0.0f};
        Score score = {dot * options.scale, options.scale, 1.0f};
        if (EXTRAS && options.cap > 0.0f) {
            float bounded = tanhf(score.value / options.cap);
            score.value = options.cap * bounded;
            score.slope *= 1.0f - bounded * bounded;
        }
        if (EXTRAS && bias) {
            i64 row = (i64)index * segment.queries + query;
            score.value += bias[segment.bias_start + row * segment.context_len() + key];
        }
        if (EXTRAS && token_keys) {
            u32 token_key = token_keys[segment.query_start + query], head_key = mix(options.module_key + index);
            score.kept = is_dropped(token_key, head_key, key, options.threshold) ? 0.0f : options.kept;
        }
        return score;
    }
};

// Fills ROWS rows of shared memory: `count` from start_of(row), the rest and the padding with zeros.
template <int ROWS, class StartOf>
INLINE void load_rows(Stored* tile, int count, StartOf start_of) {
    constexpr int COUNT = HEAD_DIM % 8 == 0 ? 8 : 1, PACKS = DIM / COUNT;
    UNROLL for (int done = 0; done < ROWS * PACKS; done += 32 * WARPS) {
        int row = (done + threadIdx.x) / PACKS, col = (done + threadIdx.x) % PACKS * COUNT;
        Pack<Stored, COUNT> pack = {};
        if (row < count && row < ROWS && col < HEAD_DIM) pack = *(const Pack<Stored, COUNT>*)(start_of(row) + col);
        if (row < ROWS) *(Pack<Stored, COUNT>*)(tile + row * STRIDE + col) = pack;
    }
}

template <int ROWS>
INLINE void load_queries(Stored* tile, const Stored* all, const Head& head, int first) {
    load_rows<ROWS>(tile, head.segment.queries - first, [&](int row) { return all + head.slot(first + row) * HEAD_DIM; });
}

// The next keys and values of the sweep.
INLINE void load_context(Stored* keys, Stored* values, const Stored* k, const Stored* v, const Head& head, int first) {
    auto start = [&](int row) { return (i64)head.segment.key_row(first + row) * head.kv_width() + head.kv_start(); };
    int count = head.segment.context_len() - first;
    __syncthreads();  // All warps are done with the last ones.
    load_rows<SWEEP>(keys, count, [&](int row) { return k + start(row); });
    load_rows<SWEEP>(values, count, [&](int row) { return v + start(row); });
    __syncthreads();  // These are whole.
}

// Writes the first `count` of the block's rows, `width` apart, up to the column `cols`.
template <int COLS>
INLINE void store_rows(Stored* out, int width, int count, int cols, const Sums<COLS>& sums) {
    sums.each([&](int half, int col, int n, int i) {
        if (row_of(half) >= count || col >= cols) return;
        Stored* to = out + (i64)row_of(half) * width + col;
        if (HEAD_DIM % 2 == 1) *to = narrow(sums.at[n][i]);
        else if (i % 2 == 0) store<2>(to, {sums.at[n][i], sums.at[n][i + 1]});
    });
}

// The grid is [query tiles, heads]. `log_sums` gets the logarithm of each softmax's denominator.
KERNEL __launch_bounds__(32 * WARPS)
attend(Stored* out, float* log_sums, const Stored* q, const Stored* k, const Stored* v, const QueryTile* tiles,
       const Options* options, const Segment* segments, const float* bias, const u32* token_keys) {
    Stored *queries = (Stored*)shared_memory(), *keys = queries + OWN * STRIDE, *values = keys + SWEEP * STRIDE;
    QueryTile tile = tiles[blockIdx.x];
    Head head = {*options, segments[tile.segment], (int)blockIdx.y, bias, token_keys};
    int count = min(OWN, head.segment.queries - tile.first), end = head.visible(tile.first + count - 1).end;
    load_queries<OWN>(queries, q, head, tile.first);

    Sums<DIM> sums;
    // A row's four lanes share its peak; each keeps its own part of the total.
    float peaks[2] = {LOWEST, LOWEST}, totals[2] = {};
    for (int first = head.visible(tile.first).start; first < end; first += SWEEP) {
        load_context(keys, values, k, v, head, first);
        if (16 * warp() >= count) continue;
        Sums<SWEEP> weights = dot_rows<SWEEP, DIM>(queries, keys, STRIDE), kept;
        float risen[2] = {peaks[0], peaks[1]}, shrink[2];
        weights.each([&](int half, int col, int n, int i) {
            Score score = head.score(tile.first + row_of(half), first + col, weights.at[n][i]);
            weights.at[n][i] = score.value, kept.at[n][i] = score.kept;
            risen[half] = fmaxf(risen[half], score.value);
        });
        UNROLL for (int half = 0; half < 2; half++) {
            risen[half] = across_lanes<4>(risen[half], Max());
            shrink[half] = __expf(peaks[half] - risen[half]);
            peaks[half] = risen[half], totals[half] *= shrink[half];
        }
        weights.each([&](int half, int, int n, int i) {
            weights.at[n][i] = __expf(weights.at[n][i] - peaks[half]);
            totals[half] += weights.at[n][i];
            if (EXTRAS) weights.at[n][i] *= kept.at[n][i];
        });
        sums.each([&](int half, int, int n, int i) { sums.at[n][i] *= shrink[half]; });
        add_weighted(sums, weights, values, STRIDE);
    }
    UNROLL for (int half = 0; half < 2; half++) {
        float total = across_lanes<4>(totals[half], Sum());
        if (row_of(half) < count && lane() % 4 == 0) {
            log_sums[head.slot(tile.first + row_of(half))] = peaks[half] + logf(total);
        }
        totals[half] = 1.0f / total;
    }
    sums.each([&](int half, int, int n, int i) { sums.at[n][i] *= totals[half]; });
    store_rows(out + head.slot(tile.first) * HEAD_DIM, head.width(), count, HEAD_DIM, sums);
}

// The same grid. `means` gets each query's d_out · out, which the softmax's gradient subtracts.
KERNEL __launch_bounds__(32 * WARPS)
query_gradients(Stored* dq, float* means, const Stored* d_out, const Stored* out, const float* log_sums,
                const Stored* q, const Stored* k, const Stored* v, const QueryTile* tiles, const Options* options,
                const Segment* segments, const float* bias, const u32* token_keys) {
    Stored *queries = (Stored*)shared_memory(), *d_outs = queries + OWN * STRIDE;
    Stored *keys = d_outs + OWN * STRIDE, *values = keys + SWEEP * STRIDE;
    QueryTile tile = tiles[blockIdx.x];
    Head head = {*options, segments[tile.segment], (int)blockIdx.y, bias, token_keys};
    int count = min(OWN, head.segment.queries - tile.first), end = head.visible(tile.first + count - 1).end;
    load_queries<OWN>(queries, q, head, tile.first);
    load_queries<OWN>(d_outs, d_out, head, tile.first);

    float mean[2] = {}, log_sum[2] = {};
    UNROLL for (int half = 0; half < 2; half++) {
        i64 slot = head.slot(tile.first + row_of(half));
        if (row_of(half) < count) {
            log_sum[half] = log_sums[slot];
            for (int col = lane() % 4; col < HEAD_DIM; col += 4) {
                mean[half] += widen(d_out[slot * HEAD_DIM + col]) * widen(out[slot * HEAD_DIM + col]);
            }
        }
        mean[half] = across_lanes<4>(mean[half], Sum());
        if (row_of(half) < count && lane() % 4 == 0) means[slot] = mean[half];
    }
    Sums<DIM> sums;
    for (int first = head.visible(tile.first).start; first < end; first += SWEEP) {
        load_context(keys, values, k, v, head, first);
        if (16 * warp() >= count) continue;
        Sums<SWEEP> dots = dot_rows<SWEEP, DIM>(queries, keys, STRIDE);
        Sums<SWEEP> d_dots = dot_rows<SWEEP, DIM>(d_outs, values, STRIDE);
        dots.each([&](int half, int col, int n, int i) {
            Score score = head.score(tile.first + row_of(half), first + col, dots.at[n][i]);
            float weight = __expf(score.value - log_sum[half]);
            d_dots.at[n][i] = weight * (d_dots.at[n][i] * score.kept - mean[half]) * score.slope;
        });
        add_weighted(sums, d_dots, keys, STRIDE);
    }
    store_rows(dq + head.slot(tile.first) * HEAD_DIM, head.width(), count, HEAD_DIM, sums);
}

// The grid is [key tiles, key heads, slices]. It sums over every segment and head that sees the tile.
KERNEL __launch_bounds__(32 * WARPS)
context_gradients(Stored* dk, Stored* dv, const Stored* d_out, const float* means, const float* log_sums,
                  const Stored* q, const Stored* k, const Stored* v, const KeyTile* tiles, const Viewer* viewers,
                  const Options* options, const Segment* segments, const float* bias, const u32* token_keys) {
    Stored *keys = (Stored*)shared_memory(), *values = keys + OWN * STRIDE;
    Stored *queries = values + OWN * STRIDE, *d_outs = queries + SWEEP * STRIDE;
    float *mean = (float*)(d_outs + SWEEP * STRIDE), *log_sum = mean + SWEEP;
    KeyTile tile = tiles[blockIdx.x];
    int width = options->kv_heads * HEAD_DIM, group = options->heads / options->kv_heads, slice = blockIdx.z * SLICE;
    i64 start = (i64)tile.first_row * width + blockIdx.y * HEAD_DIM;
    load_rows<OWN>(keys, tile.count, [&](int row) { return k + start + row * width; });
    load_rows<OWN>(values, tile.count, [&](int row) { return v + start + row * width; });

    Sums<SLICE> key_sums, value_sums;
    for (int turn = tile.first_viewer * group; turn < tile.end_viewer * group; turn++) {
        Viewer viewer = viewers[turn / group];
        Head head = {*options, segments[viewer.segment], (int)blockIdx.y * group + turn % group, bias, token_keys};
        int nearest = viewer.position - head.segment.parent_len, window = head.options.window;
        int end = min(head.segment.queries, nearest + tile.count - 1 + window);
        for (int first = max(0, head.options.causal ? nearest : nearest + 1 - window); first < end; first += SWEEP) {
            __syncthreads();  // All warps are done with the last queries.
            load_queries<SWEEP>(queries, q, head, first);
            load_queries<SWEEP>(d_outs, d_out, head, first);
            for (int row = threadIdx.x; row < SWEEP; row += 32 * WARPS) {
                bool exists = first + row < head.segment.queries;
                mean[row] = exists ? means[head.slot(first + row)] : 0.0f;
                log_sum[row] = exists ? log_sums[head.slot(first + row)] : 0.0f;
            }
            __syncthreads();  // These queries are whole.
            if (16 * warp() >= tile.count) continue;
            // Rows are keys here, and columns queries.
            Sums<SWEEP> weights = dot_rows<SWEEP, DIM>(keys, queries, STRIDE);
            Sums<SWEEP> d_dots = dot_rows<SWEEP, DIM>(values, d_outs, STRIDE);
            weights.each([&](int half, int col, int n, int i) {
                Score score = head.score(first + col, viewer.position + row_of(half), weights.at[n][i]);
                float weight = __expf(score.value - log_sum[col]);
                d_dots.at[n][i] = weight * (d_dots.at[n][i] * score.kept - mean[col]) * score.slope;
                weights.at[n][i] = weight * score.kept;
            });
            add_weighted(value_sums, weights, d_outs + slice, STRIDE);
            add_weighted(key_sums, d_dots, queries + slice, STRIDE);
        }
    }
    store_rows(dk + start + slice, width, tile.count, HEAD_DIM - slice, key_sums);
    store_rows(dv + start + slice, width, tile.count, HEAD_DIM - slice, value_sums);
}
