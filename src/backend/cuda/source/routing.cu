// Chooses each token's experts and weighs them, as `kernels/src/cpu/routing.rs` does.
// All kernels but `place_choices` have a thread for each token.

struct Router {
    int tokens, experts, chosen, renormalizes;
};

INLINE i64 own_token() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// Each choice is the best of the logits that rank after the last choice. With a NaN among them, it is some expert.
KERNEL choose_experts(u32* experts, const Stored* logits, const Router* router) {
    if (own_token() >= router->tokens) return;
    logits += own_token() * router->experts;
    int last = -1;
    for (int rank = 0; rank < router->chosen; rank++) {
        int best = -1;
        for (int expert = 0; expert < router->experts; expert++) {
            float logit = widen(logits[expert]);
            bool is_left = last < 0 || logit < widen(logits[last]) || (logit == widen(logits[last]) && expert > last);
            if (is_left && (best < 0 || logit > widen(logits[best]))) best = expert;
        }
        last = best < 0 ? rank : best;
        experts[own_token() * router->chosen + rank] = last;
    }
}

// The sum of `count` over the lanes before `end`. Its halves pass as floats, which hold them exactly.
INLINE u32 sum_before(u32 count, int end) {
    u32 sum = 0;
    for (int other = 0; other < 32; other++) {
        u32 low = (u32)__shfl_sync(ALL_LANES, (float)(count & 0xffff), other);
        u32 high = (u32)__shfl_sync(ALL_LANES, (float)(count >> 16), other);
        if (other < end) sum += high << 16 | low;
    }
    return sum;
}

// A warp for each expert, whose lanes each take a stretch of the choices.
KERNEL place_choices(u32* places, u32* tokens, u32* starts, const u32* experts, const Router* router) {
    int len = router->tokens * router->chosen, stretch = (len + 31) / 32;
    int first = lane() * stretch, end = min(len, first + stretch);
    u32 before = 0, own = 0;
    for (int choice = first; choice < end; choice++) {
        before += experts[choice] < blockIdx.x;
        own += experts[choice] == blockIdx.x;
    }
    u32 place = sum_before(before, 32) + sum_before(own, lane());
    if (lane() == 0) starts[blockIdx.x] = place;
    if (lane() == 0 && blockIdx.x == 0) starts[router->experts] = len;
    for (int choice = first; choice < end; choice++) {
        if (experts[choice] != blockIdx.x) continue;
        places[choice] = place;
        tokens[place++] = choice / router->chosen;
    }
}

// One token's softmax, and its choices.
struct Choosing {
    const Stored* logits;
    const u32 *experts, *places;
    float peak, total, divisor;

    INLINE float probability(int expert) const { return expf(widen(logits[expert]) - peak) / total; }
    INLINE float weight(int rank) const { return probability(experts[rank]) / divisor; }
};

INLINE Choosing choosing_of(const Router& router, const Stored* logits, const u32* experts, const u32* places) {
    i64 first = own_token() * router.chosen;
    Choosing own = {logits + own_token() * router.experts, experts + first, places + first, 0.0f, 0.0f, 0.0f};
    own.peak = widen(own.logits[own.experts[0]]);
    for (int expert = 0; expert < router.experts; expert++) own.total += expf(widen(own.logits[expert]) - own.peak);
    for (int rank = 0; rank < router.chosen; rank++) own.divisor += own.probability(own.experts[rank]);
    if (!router.renormalizes) own.divisor = 1.0f;
    return own;
}

// `scales` may be null.
KERNEL weigh_choices(Stored* weights, Stored* shares, const Stored* logits, const u32* experts, const u32* places,
                     const float* scales, const Router* router) {
    if (own_token() >= router->tokens) return;
    Choosing own = choosing_of(*router, logits, experts, places);
    Stored *probabilities = shares + own_token() * 2 * router->experts, *marks = probabilities + router->experts;
    for (int expert = 0; expert < router->experts; expert++) {
        probabilities[expert] = narrow(own.probability(expert));
        marks[expert] = narrow(0.0f);
    }
    for (int rank = 0; rank < router->chosen; rank++) {
        marks[own.experts[rank]] = narrow(1.0f);
        weights[own.places[rank]] = narrow(own.weight(rank) * (scales ? scales[own.experts[rank]] : 1.0f));
    }
}

// `d_shares` and `scales` may be null.
KERNEL weigh_choices_backward(Stored* d_logits, const Stored* d_weights, const Stored* d_shares, const Stored* logits,
                              const u32* experts, const u32* places, const float* scales, const Router* router) {
    if (own_token() >= router->tokens) return;
    Choosing own = choosing_of(*router, logits, experts, places);
    auto d_weight = [&](int rank) {
        return widen(d_weights[own.places[rank]]) * (scales ? scales[own.experts[rank]] : 1.0f);
    };
    auto d_share = [&](int expert) {
        return d_shares ? widen(d_shares[own_token() * 2 * router->experts + expert]) : 0.0f;
    };
    float of_weights = 0.0f, of_shares = 0.0f;
    for (int rank = 0; rank < router->chosen; rank++) of_weights += own.weight(rank) * d_weight(rank);
    for (int expert = 0; expert < router->experts; expert++) of_shares += own.probability(expert) * d_share(expert);

    d_logits += own_token() * router->experts;
    auto through_shares = [&](int expert) { return own.probability(expert) * (d_share(expert) - of_shares); };
    for (int expert = 0; expert < router->experts; expert++) {
        float through_weights = router->renormalizes ? 0.0f : -own.probability(expert) * of_weights;
        d_logits[expert] = narrow(through_weights + through_shares(expert));
    }
    for (int rank = 0; rank < router->chosen; rank++) {
        int expert = own.experts[rank];
        d_logits[expert] = narrow(own.weight(rank) * (d_weight(rank) - of_weights) + through_shares(expert));
    }
}
