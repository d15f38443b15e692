// Finds a rank's Engram rows, and gathers them from the file: each distinct row once, from RAM or with many reads in
// flight.
//
// A function that can fail returns null, or a message that lasts until its thread's next failure.
#pragma once

#include <cstdint>

extern "C" {

struct EngramReader;

struct EngramCounts {
    uint64_t disk_reads;
    uint64_t cache_hits;
};

// A run of whole rows of the file, of which the caller keeps a copy in RAM.
struct EngramHeldRun {
    int64_t start, stop;  // in the file
    const uint8_t* rows;
};

// A rank's columns of the hash. Products of a compressed id and a multiplier are from 0 to below 2^63.
struct EngramColumns {
    int64_t layers, count, max_ngram, vocab_size, pad_token, row_bytes;
    const int64_t* token_map;    // [vocab_size]: compressed ids
    const int64_t* multipliers;  // [layers, max_ngram], by distance back
    const int64_t* lengths;      // [count]: each column's n-gram length, in rising order
    const int64_t* primes;       // [layers, count]: each column's number of rows
    const int64_t* starts;       // [layers, count]: where its first row starts in the file
};

// Fills `offsets` [layers, stop - start, count] from `tokens` [stop]. False if one is not in the vocabulary.
bool engram_locate(const EngramColumns* columns, const int64_t* tokens, int64_t start, int64_t stop, int64_t* offsets);

// `sector_bytes` is the alignment that a descriptor opened with O_DIRECT needs, and 0 for a buffered one. The
// descriptor stays the caller's. All memory is allocated here.
const char* engram_open(int descriptor, uint64_t row_bytes, uint64_t sector_bytes, uint64_t depth,
                        uint64_t cache_bytes, uint64_t max_rows, EngramReader** reader);

// Later gathers take the rows of `runs` [count] from RAM. The runs are in rising order, and their rows must outlast
// the reader. Not during a gather.
const char* engram_hold(EngramReader* reader, const EngramHeldRun* runs, uint64_t count);

// Fills `rows` [count, row_bytes] from `offsets` [count], and adds to `counts`. One call at a time, on any thread.
const char* engram_gather(EngramReader* reader, const int64_t* offsets, uint64_t count, uint8_t* rows,
                          EngramCounts* counts);

// While `cancelled` is set, a gather fails once its reads in flight have ended. It may be set during a gather.
void engram_set_cancelled(EngramReader* reader, bool cancelled);

void engram_close(EngramReader* reader);
}
