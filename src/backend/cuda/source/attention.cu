// Attention over segments, with the meaning that `Attention` in `kernels/src/spec.rs` gives it.
//
// A block owns 16 rows a warp of one head, queries or keys, and sweeps over the other side SWEEP rows at
// a time. Scores exist only in registers. Each result has one owner, so no sum depends on timing.
// A head has HEAD_DIM channels, padded to DIM. EXTRAS compiles in the score cap, the bias and dropout.

constexpr int OWN = 16 * WARPS;
// A stage of shared memory holds two matrices of swept rows.
constexpr int STAGE = 2 * SWEEP * STRIDE;
// The keys' and values' gradients of a wide head do not fit in registers; blockIdx.z picks a slice.
constexpr int SLICE = DIM / SLICES;
// Past 256 channels, neither do the outputs, or the queries' gradients. Each slice computes the scores again.
constexpr int QUERY_SLICE = DIM / QUERY_SLICES;
INLINE int query_slice() { return QUERY_SLICES == 1 ? 0 : blockIdx.z * QUERY_SLICE; }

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

struct Score {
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

    // The positions of the keys that a query sees.
    INLINE Range visible(int query) const {
        if (query >= segment.queries) return {0, 0};
        int position = segment.parent_len + query;
        int end = options.causal ? position + 1 : min(segment.context_len(), position + options.window);
        return {max(0, position + 1 - options.window), end};
    }

    // The queries that see the key at a position.
    INLINE Range seeing(int key) const {
        int nearest = key - segment.parent_len;
        int start = options.causal ? nearest : nearest + 1 - options.window;
        return {max(0, start), min(segment.queries, nearest + options.window)};
    }

    // The score of a hidden key means nothing, and `hide` must replace what is made of it.
    INLINE Score score(int query, int key, float dot) const {
        Score score = {dot * options.scale, options.scale, 1.0f};
        if (!EXTRAS || query >= segment.queries || key >= segment.context_len()) return score;
        if (options.cap > 0.0f) {
            float bounded = tanhf(score.value / options.cap);
            score.value = options.cap * bounded;
            score.slope *= 1.0f - bounded * bounded;
        }
        if (bias) {
            i64 row = (i64)index * segment.queries + query;
            score.value += bias[segment.bias_start + row * segment.context_len() + key];
        }
        if (token_keys) {
            u32 token_key = token_keys[segment.query_start + query], head_key = mix(options.module_key + index);
            score.kept = is_dropped(token_key, head_key, key, options.threshold) ? 0.0f : options.kept;
        }
        return score;
    }
};

// The columns of the sweep that count for each of this lane's two rows.
struct Mask {
    Range rows[2];

    // Only the turns on the diagonal, and at the edge of a window or a segment, hide anything.
    INLINE bool hides_any(int first) const {
        return first < max(rows[0].start, rows[1].start) || first + SWEEP > min(rows[0].end, rows[1].end);
    }

    INLINE void hide(Sums<SWEEP>& sums, int first, float filler) const {
        sums.each([&](int half, int col, int n, int i) {
            if (first + col < rows[half].start || first + col >= rows[half].end) sums.at[n][i] = filler;
        });
    }
};

template <int ROWS>
INLINE void load_queries(Stored* tile, const Stored* all, const Head& head, int first) {
    auto source_of = [&](int row) { return head.segment.query_start + first + row; };
    load_rows<ROWS>(tile, all + head.index * HEAD_DIM, head.width(), head.segment.queries - first, source_of);
}

// Sweeps over the keys and values that a tile of queries sees, and calls work(first, keys, values) on each turn's.
template <class Work>
INLINE void sweep_context(Stored* stages, const Stored* k, const Stored* v, const Head& head, Range queries, Work work) {
    // The compiler would leave this division in the loop.
    int kv_start = head.kv_start();
    auto load_turn = [&](int first, int stage) {
        auto source_of = [&](int row) { return head.segment.key_row(first + row); };
        int count = head.segment.context_len() - first;
        Stored* keys = stages + stage * STAGE;
        load_rows<SWEEP>(keys, k + kv_start, head.kv_width(), count, source_of);
        load_rows<SWEEP>(keys + SWEEP * STRIDE, v + kv_start, head.kv_width(), count, source_of);
    };
    Range seen = {head.visible(queries.start).start, head.visible(queries.end - 1).end};
    sweep(seen, load_turn, [&](int first, int stage) {
        const Stored* keys = stages + stage * STAGE;
        if (queries.start + 16 * warp() < queries.end) work(first, keys, keys + SWEEP * STRIDE);
    });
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

// The grid is [query tiles, heads, query slices]. `log_sums` gets the logarithm of each softmax's denominator.
// `sinks` may be null. A sink's value is zero, so the backward pass needs only that denominator.
KERNEL __launch_bounds__(THREADS)
attend(Stored* out, float* log_sums, const Stored* q, const Stored* k, const Stored* v, const QueryTile* tiles,
       const float* sinks, const Options* options, const Segment* segments, const float* bias, const u32* token_keys) {
    Stored *queries = (Stored*)shared_memory(), *stages = queries + OWN * STRIDE;
    QueryTile tile = tiles[blockIdx.x];
    Head head = {*options, segments[tile.segment], (int)blockIdx.y, bias, token_keys};
    int count = min(OWN, head.segment.queries - tile.first);
    load_queries<OWN>(queries, q, head, tile.first);

    Mask mask = {head.visible(tile.first + row_of(0)), head.visible(tile.first + row_of(1))};
    Sums<QUERY_SLICE> sums;
    // A row's four lanes share its peak; each keeps its own part of the total.
    float peaks[2] = {LOWEST, LOWEST}, totals[2] = {};
    if (sinks) {
        peaks[0] = peaks[1] = sinks[head.index];
        totals[0] = totals[1] = 0.25f;
    }
    Range own = {tile.first, tile.first + count};
    sweep_context(stages, k, v, head, own, [&](int first, const Stored* keys, const Stored* values) {
        Sums<SWEEP> weights = dot_rows<SWEEP, DIM>(queries, keys, STRIDE), kept;
        weights.each([&](int half, int col, int n, int i) {
            Score score = head.score(tile.first + row_of(half), first + col, weights.at[n][i]);
            weights.at[n][i] = score.value;
            kept.at[n][i] = score.kept;
        });
        if (mask.hides_any(first)) mask.hide(weights, first, minus_infinity());
        float risen[2] = {peaks[0], peaks[1]}, shrink[2];
        weights.each([&](int half, int, int n, int i) { risen[half] = fmaxf(risen[half], weights.at[n][i]); });
        UNROLL for (int half = 0; half < 2; half++) {
            risen[half] = across_lanes<4>(risen[half], Max());
            shrink[half] = fast_exp(peaks[half] - risen[half]);
            peaks[half] = risen[half];
            totals[half] *= shrink[half];
        }
        weights.each([&](int half, int, int n, int i) {
            weights.at[n][i] = fast_exp(weights.at[n][i] - peaks[half]);
            totals[half] += weights.at[n][i];
            if (EXTRAS) weights.at[n][i] *= kept.at[n][i];
        });
        sums.each([&](int half, int, int n, int i) { sums.at[n][i] *= shrink[half]; });
        add_weighted(sums, weights, values + query_slice(), STRIDE);
    });
    UNROLL for (int half = 0; half < 2; half++) {
        float total = across_lanes<4>(totals[half], Sum());
        if (row_of(half) < count && lane() % 4 == 0 && query_slice() == 0) {
            log_sums[head.slot(tile.first + row_of(half))] = peaks[half] + logf(total);
        }
        totals[half] = 1.0f / total;
    }
    sums.each([&](int half, int, int n, int i) { sums.at[n][i] *= totals[half]; });
    store_rows(out + head.slot(tile.first) * HEAD_DIM + query_slice(), head.width(), count, HEAD_DIM - query_slice(), sums);
}

// This lane's part of the dot product of two rows, which four lanes share.
INLINE float partial_dot(const Stored* left, const Stored* right) {
    float sum = 0.0f;
    for (int col = lane() % 4 * PACK; col < HEAD_DIM; col += 4 * PACK) {
        float lefts[PACK], rights[PACK];
        load(lefts, left + col);
        load(rights, right + col);
        UNROLL for (int i = 0; i < PACK; i++) sum += lefts[i] * rights[i];
    }
    return sum;
}

// The same grid. `means` gets each query's d_out · out, which the softmax's gradient subtracts.
KERNEL __launch_bounds__(THREADS)
query_gradients(Stored* dq, float* means, const Stored* d_out, const Stored* out, const float* log_sums,
                const Stored* q, const Stored* k, const Stored* v, const QueryTile* tiles, const Options* options,
                const Segment* segments, const float* bias, const u32* token_keys) {
    Stored *queries = (Stored*)shared_memory(), *d_outs = queries + OWN * STRIDE, *stages = d_outs + OWN * STRIDE;
    QueryTile tile = tiles[blockIdx.x];
    Head head = {*options, segments[tile.segment], (int)blockIdx.y, bias, token_keys};
    int count = min(OWN, head.segment.queries - tile.first);
    load_queries<OWN>(queries, q, head, tile.first);
    load_queries<OWN>(d_outs, d_out, head, tile.first);

    float mean[2] = {}, log_sum[2] = {};
    UNROLL for (int half = 0; half < 2; half++) {
        i64 slot = head.slot(tile.first + row_of(half));
        if (row_of(half) < count) {
            log_sum[half] = log_sums[slot];
            mean[half] = partial_dot(d_out + slot * HEAD_DIM, out + slot * HEAD_DIM);
        }
        mean[half] = across_lanes<4>(mean[half], Sum());
        if (row_of(half) < count && lane() % 4 == 0 && query_slice() == 0) means[slot] = mean[half];
    }
    Mask mask = {head.visible(tile.first + row_of(0)), head.visible(tile.first + row_of(1))};
    Sums<QUERY_SLICE> sums;
    Range own = {tile.first, tile.first + count};
    sweep_context(stages, k, v, head, own, [&](int first, const Stored* keys, const Stored* values) {
        Sums<SWEEP> dots = dot_rows<SWEEP, DIM>(queries, keys, STRIDE);
        Sums<SWEEP> d_dots = dot_rows<SWEEP, DIM>(d_outs, values, STRIDE);
        dots.each([&](int half, int col, int n, int i) {
            Score score = head.score(tile.first + row_of(half), first + col, dots.at[n][i]);
            float weight = fast_exp(score.value - log_sum[half]);
            d_dots.at[n][i] = weight * (d_dots.at[n][i] * score.kept - mean[half]) * score.slope;
        });
        if (mask.hides_any(first)) mask.hide(d_dots, first, 0.0f);
        add_weighted(sums, d_dots, keys + query_slice(), STRIDE);
    });
    store_rows(dq + head.slot(tile.first) * HEAD_DIM + query_slice(), head.width(), count, HEAD_DIM - query_slice(), sums);
}

// What the softmax's gradient needs of each query of a turn.
struct alignas(16) Statistics {
    float means[SWEEP], log_sums[SWEEP];
};

// The grid is [key tiles, key heads, slices]. It sums over every segment and head that sees the tile.
KERNEL __launch_bounds__(THREADS)
context_gradients(Stored* dk, Stored* dv, const Stored* d_out, const float* means, const float* log_sums,
                  const Stored* q, const Stored* k, const Stored* v, const KeyTile* tiles, const Viewer* viewers,
                  const Options* options, const Segment* segments, const float* bias, const u32* token_keys) {
    Stored *keys = (Stored*)shared_memory(), *values = keys + OWN * STRIDE, *stages = values + OWN * STRIDE;
    Statistics* statistics = (Statistics*)(stages + STAGES * STAGE);
    KeyTile tile = tiles[blockIdx.x];
    int width = options->kv_heads * HEAD_DIM, group = options->heads / options->kv_heads;
    int slice = SLICES == 1 ? 0 : blockIdx.z * SLICE;
    i64 start = (i64)tile.first_row * width + blockIdx.y * HEAD_DIM;
    auto same_row = [](int row) { return row; };
    load_rows<OWN>(keys, k + start, width, tile.count, same_row);
    load_rows<OWN>(values, v + start, width, tile.count, same_row);

    Sums<SLICE> key_sums, value_sums;
    for (int pass = tile.first_viewer * group; pass < tile.end_viewer * group; pass++) {
        Viewer viewer = viewers[pass / group];
        Head head = {*options, segments[viewer.segment], (int)blockIdx.y * group + pass % group, bias, token_keys};
        auto load_turn = [&](int first, int stage) {
            Stored* queries = stages + stage * STAGE;
            load_queries<SWEEP>(queries, q, head, first);
            load_queries<SWEEP>(queries + SWEEP * STRIDE, d_out, head, first);
            static_assert(SWEEP <= THREADS);
            int row = threadIdx.x;
            if (row >= SWEEP) return;
            bool exists = first + row < head.segment.queries;
            start_copy<1>(statistics[stage].means + row, means + head.slot(first + row), exists);
            start_copy<1>(statistics[stage].log_sums + row, log_sums + head.slot(first + row), exists);
        };
        // Rows are keys here, and columns queries. What the rows past the tile's end sum up is never stored.
        Mask mask = {head.seeing(viewer.position + row_of(0)), head.seeing(viewer.position + row_of(1))};
        Range seeing = {head.seeing(viewer.position).start, head.seeing(viewer.position + tile.count - 1).end};
        sweep(seeing, load_turn, [&](int first, int stage) {
            if (16 * warp() >= tile.count) return;
            const Stored *queries = stages + stage * STAGE, *d_outs = queries + SWEEP * STRIDE;
            const Statistics& of_queries = statistics[stage];
            Sums<SWEEP> weights = dot_rows<SWEEP, DIM>(keys, queries, STRIDE);
            Sums<SWEEP> d_dots = dot_rows<SWEEP, DIM>(values, d_outs, STRIDE);
            weights.each([&](int half, int col, int n, int i) {
                Score score = head.score(first + col, viewer.position + row_of(half), weights.at[n][i]);
                float weight = fast_exp(score.value - of_queries.log_sums[col]);
                d_dots.at[n][i] = weight * (d_dots.at[n][i] * score.kept - of_queries.means[col]) * score.slope;
                weights.at[n][i] = weight * score.kept;
            });
            if (mask.hides_any(first)) {
                mask.hide(weights, first, 0.0f);
                mask.hide(d_dots, first, 0.0f);
            }
            add_weighted(value_sums, weights, d_outs + slice, STRIDE);
            add_weighted(key_sums, d_dots, queries + slice, STRIDE);
        });
    }
    // If no query sees the tile, nothing has waited for its keys yet.
    wait_for_copies();
    store_rows(dk + start + slice, width, tile.count, HEAD_DIM - slice, key_sums);
    store_rows(dv + start + slice, width, tile.count, HEAD_DIM - slice, value_sums);
}
