// Prints the bytes a second that all of OpenMP's threads together read from memory, as the best of five passes.
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(void) {
    const size_t count = (size_t)1 << 27;
    uint64_t* words = malloc(count * sizeof *words);
    if (!words) return 1;
    memset(words, 1, count * sizeof *words);
    double best = 0;
    for (int pass = 0; pass < 5; pass++) {
        uint64_t sum = 0;
        double began = omp_get_wtime();
        // Four streams keep more reads under way than one does.
#pragma omp parallel for reduction(+ : sum)
        for (size_t at = 0; at < count / 4; at++) {
            sum += words[at] + words[at + count / 4] + words[at + count / 2] + words[at + 3 * (count / 4)];
        }
        double rate = count * sizeof *words / (omp_get_wtime() - began);
        if (sum != 0 && rate > best) best = rate;
    }
    printf("%.0f\n", best);
    return 0;
}
