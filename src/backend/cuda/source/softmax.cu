// The log-probability of each token's target, a block for each token.
//
// The logits are in `stored_logits` or, if that is null, in `wide_logits`. Their rows have `cols` elements, of which
// those past the vocabulary are padding. Unless `d_logits` is null, it gets each value's gradient by the logits,
// times the token's factor. A `cap` of 0 is none.
KERNEL target_log_probs(float* log_probs, Stored* d_logits, const Stored* stored_logits, const float* wide_logits,
                        const u32* targets, const float* factors, float cap, int vocabulary, int cols) {
    i64 start = (i64)blockIdx.x * cols;
    int target = targets[blockIdx.x];
    auto capped = [&](int at) {
        float logit = stored_logits ? widen(stored_logits[start + at]) : wide_logits[start + at];
        return cap > 0.0f ? cap * tanhf(logit / cap) : logit;
    };
    // `others` leaves the target out, so that 1 - p stays exact as p nears 1.
    float own_peak = LOWEST, others = 0.0f;
    for (int at = threadIdx.x; at < vocabulary; at += blockDim.x) {
        float logit = capped(at);
        if (logit > own_peak) others *= __expf(own_peak - logit), own_peak = logit;
        if (at != target) others += __expf(logit - own_peak);
    }
    float peak = across_block(own_peak, Max());
    others = across_block(others * __expf(own_peak - peak), Sum());
    float total = others + expf(capped(target) - peak);
    if (threadIdx.x == 0) log_probs[blockIdx.x] = capped(target) - peak - logf(total);
    if (!d_logits) return;
    float scale = factors[blockIdx.x] / total;
    for (int at = threadIdx.x; at < vocabulary; at += blockDim.x) {
        float logit = capped(at), weight = at == target ? others : -__expf(logit - peak);
        if (cap > 0.0f) weight *= 1.0f - logit / cap * (logit / cap);
        d_logits[start + at] = narrow(weight * scale);
    }
    for (int at = vocabulary + threadIdx.x; at < cols; at += blockDim.x) d_logits[start + at] = narrow(0.0f);
}
