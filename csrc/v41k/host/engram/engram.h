// Gathers rows of one size from a file: each distinct row once, from a cache or with many reads in flight.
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

// `sector_bytes` is the alignment that a descriptor opened with O_DIRECT needs, and 0 for a buffered one. The
// descriptor stays the caller's. All memory is allocated here.
const char* engram_open(int descriptor, uint64_t row_bytes, uint64_t sector_bytes, uint64_t depth,
                        uint64_t cache_bytes, uint64_t max_rows, EngramReader** reader);

// Fills `rows` [count, row_bytes] from `offsets` [count], and adds to `counts`. One call at a time, on any thread.
const char* engram_gather(EngramReader* reader, const int64_t* offsets, uint64_t count, uint8_t* rows,
                          EngramCounts* counts);

// While set, a gather fails as soon as its reads in flight have ended. May be called during one.
void engram_set_cancelled(EngramReader* reader, bool cancelled);

void engram_close(EngramReader* reader);
}
