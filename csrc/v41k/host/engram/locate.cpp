#include <algorithm>

#include "engram.h"

bool engram_locate(const EngramColumns* columns, const int64_t* tokens, int64_t start, int64_t stop,
                   int64_t* offsets) {
    const EngramColumns& c = *columns;
    if (!std::all_of(tokens, tokens + stop, [&](int64_t token) { return 0 <= token && token < c.vocab_size; })) {
        return false;
    }
    for (int64_t layer = 0; layer < c.layers; ++layer) {
        const int64_t* multipliers = c.multipliers + layer * c.max_ngram;
        for (int64_t position = start; position < stop; ++position) {
            uint64_t hash = 0;
            int64_t hashed = 0;  // how many tokens, going back from `position`
            for (int64_t column = 0; column < c.count; ++column) {
                for (; hashed < c.lengths[column]; ++hashed) {
                    const int64_t token = hashed <= position ? tokens[position - hashed] : c.pad_token;
                    hash ^= static_cast<uint64_t>(c.token_map[token]) * multipliers[hashed];
                }
                const int64_t entry = layer * c.count + column;
                *offsets++ = c.starts[entry] + hash % c.primes[entry] * c.row_bytes;
            }
        }
    }
    return true;
}
