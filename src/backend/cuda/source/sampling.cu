// From logits to tokens, a block for each row. Nothing is sorted: each bound is found by bisection.

// `Draw` in `kernels/src/generation.rs`. Its seen tokens are a range of one table.
struct Draw {
    int first_seen, end_seen, top_k;
    float repetition_penalty, temperature, top_p, min_p, fraction;
};

// The floats, numbered in their order from minus infinity on.
INLINE u32 rank_of(float value) {
    u32 bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}
INLINE float with_rank(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

// The largest number from `low` to `high` that `holds` is true of. It is true of `low`, and of no number above one
// that it is false of.
template <class Holds>
INLINE u32 last_that(u32 low, u32 high, Holds holds) {
    while (low < high) {
        u32 middle = high - (high - low) / 2;
        if (holds(middle)) low = middle;
        else high = middle - 1;
    }
    return low;
}

// The sum of term(token) over the tokens below `end`.
template <class Term>
INLINE float sum_below(int end, Term term) {
    float sum = 0.0f;
    for (int token = threadIdx.x; token < end; token += blockDim.x) sum += term(token);
    return across_block(sum, Sum());
}

// The logits are in `stored_logits` or, if that is null, in `wide_logits`. A `cap` of 0 is none.
KERNEL __launch_bounds__(1024)
sample(u32* tokens, float* scratch, const Stored* stored_logits, const float* wide_logits, const Draw* draws,
       const u32* seen, float cap, int vocabulary) {
    Draw draw = draws[blockIdx.x];
    i64 start = (i64)blockIdx.x * vocabulary;
    float* logits = scratch + start;
    // The barriers of this sum and of the next also let each thread see what the others have written.
    float not_finite = sum_below(vocabulary, [&](int token) {
        float logit = stored_logits ? widen(stored_logits[start + token]) : wide_logits[start + token];
        logits[token] = cap > 0.0f ? cap * tanhf(logit / cap) : logit;
        return fabsf(logit) <= -LOWEST ? 0.0f : 1.0f;
    });
    if (not_finite > 0.0f) {
        if (threadIdx.x == 0) tokens[blockIdx.x] = 0xffffffff;
        return;
    }
    sum_below(draw.end_seen - draw.first_seen, [&](int index) {
        float& logit = logits[seen[draw.first_seen + index]];
        logit = logit < 0.0f ? fmaxf(logit * draw.repetition_penalty, LOWEST) : fminf(logit / draw.repetition_penalty, -LOWEST);
        return 0.0f;
    });

    float peak = LOWEST, first = LOWEST;
    for (int token = threadIdx.x; token < vocabulary; token += blockDim.x) {
        if (logits[token] > peak || first == LOWEST) peak = logits[token], first = -(float)token;
    }
    float own_peak = peak;
    peak = across_block(own_peak, Max());
    if (draw.temperature == 0.0f) {
        first = across_block(own_peak == peak ? first : LOWEST, Max());
        if (threadIdx.x == 0) tokens[blockIdx.x] = (u32)-first;
        return;
    }

    float floor = LOWEST;
    auto weight_from = [&](float floor, int token) {
        return logits[token] < floor ? 0.0f : __expf((logits[token] - peak) / draw.temperature);
    };
    if (draw.top_k > 0 && draw.top_k < vocabulary) {
        floor = with_rank(last_that(rank_of(floor), rank_of(peak), [&](u32 rank) {
            return sum_below(vocabulary, [&](int token) { return logits[token] < with_rank(rank) ? 0.0f : 1.0f; }) >= draw.top_k;
        }));
    }
    if (draw.top_p < 1.0f) {
        auto total_from = [&](float floor) { return sum_below(vocabulary, [&](int token) { return weight_from(floor, token); }); };
        float wanted = draw.top_p * total_from(floor);
        floor = with_rank(last_that(rank_of(floor), rank_of(peak), [&](u32 rank) { return total_from(with_rank(rank)) >= wanted; }));
    }
    auto weight = [&](int token) { return weight_from(floor, token) < draw.min_p ? 0.0f : weight_from(floor, token); };
    // A sum in a fixed order never falls as it gets more terms, and grows only at a token that has a weight.
    float target = draw.fraction * sum_below(vocabulary, weight);
    u32 token = last_that(0, vocabulary - 1, [&](u32 end) { return sum_below(end, weight) <= target; });
    if (threadIdx.x == 0) tokens[blockIdx.x] = token;
}
