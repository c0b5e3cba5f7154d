// The log-probability of each token's target, a block for each token.
//
// Unless `d_logits` is null, it gets `magnify` times that value's gradient by the logits: in f16, the
// probabilities of a large vocabulary would otherwise underflow. A `cap` of 0 is none.
KERNEL target_log_probs(float* log_probs, Stored* d_logits, const float* logits, const u32* targets, float magnify,
                        float cap, int vocabulary) {
    const float* row = logits + (i64)blockIdx.x * vocabulary;
    int target = targets[blockIdx.x];
    auto capped = [&](int at) { return cap > 0.0f ? cap * tanhf(row[at] / cap) : row[at]; };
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
    float scale = magnify / total;
    for (int at = threadIdx.x; at < vocabulary; at += blockDim.x) {
        float logit = capped(at), weight = at == target ? others : -__expf(logit - peak);
        if (cap > 0.0f) weight *= 1.0f - logit / cap * (logit / cap);
        d_logits[(i64)blockIdx.x * vocabulary + at] = narrow(weight * scale);
    }
}
