#include "engram.h"

#include <algorithm>
#include <string>

#include "buffered_source.h"
#include "direct_source.h"
#include "row_cache.h"

using namespace v41k::engram;

struct EngramReader {
public:
    EngramReader(std::unique_ptr<RowSource> source, size_t row_bytes, size_t cache_bytes, size_t max_rows)
        : source_(std::move(source)), row_bytes_(row_bytes), cache_(row_bytes, cache_bytes), first_use_(max_rows) {
        seen_.reserve(kBucketsPerRow * max_rows);
        missing_.reserve(max_rows);
    }

    void gather(const int64_t* offsets, size_t count, uint8_t* rows, EngramCounts& counts) {
        if (count > first_use_.size()) throw std::length_error("more rows were asked for than it was opened for");
        const auto place = [&](uint32_t index, const uint8_t* row) {
            std::memcpy(rows + index * row_bytes_, row, row_bytes_);
        };

        find_first_uses(offsets, count);
        missing_.clear();
        for (uint32_t index = 0; index < count; ++index) {
            throw_if_cancelled();
            if (first_use_[index] != index) continue;
            if (const uint8_t* row = find_in_ram(offsets[index])) {
                place(index, row);
                ++counts.cache_hits;
            } else {
                missing_.push_back(index);
            }
        }

        size_t delivered = 0;
        const auto deliver = [&](uint32_t index, const uint8_t* row) {
            place(index, row);
            cache_.insert(offsets[index], row);
            ++counts.disk_reads;
            ++delivered;
        };
        source_->read({offsets, missing_, cancelled, deliver});
        if (delivered < missing_.size()) throw Cancelled();

        for (uint32_t index = 0; index < count; ++index) {
            if (first_use_[index] != index) place(index, rows + first_use_[index] * row_bytes_);
        }
    }

    std::atomic<bool> cancelled{false};
    std::vector<EngramHeldRun> held;

private:
    static constexpr size_t kBucketsPerRow = 2;
    static constexpr uint32_t kUnused = UINT32_MAX;

    struct Cancelled : std::runtime_error {
        Cancelled() : std::runtime_error("the read was cancelled") {}
    };

    void throw_if_cancelled() const {
        if (cancelled) throw Cancelled();
    }

    const uint8_t* find_in_ram(int64_t offset) {
        const auto run = std::partition_point(held.begin(), held.end(), [&](auto& run) { return run.stop <= offset; });
        return run != held.end() && run->start <= offset ? run->rows + (offset - run->start) : cache_.find(offset);
    }

    void find_first_uses(const int64_t* offsets, size_t count) {
        seen_.assign(kBucketsPerRow * count, kUnused);
        for (uint32_t index = 0; index < count; ++index) {
            size_t bucket = bucket_of(offsets[index], seen_.size());
            while (seen_[bucket] != kUnused && offsets[seen_[bucket]] != offsets[index]) {
                bucket = (bucket + 1) % seen_.size();
            }
            if (seen_[bucket] == kUnused) seen_[bucket] = index;
            first_use_[index] = seen_[bucket];
        }
    }

    const std::unique_ptr<RowSource> source_;
    const size_t row_bytes_;
    RowCache cache_;
    std::vector<uint32_t> first_use_;  // for each index of a gather, the first with the same offset
    std::vector<uint32_t> seen_;       // an open-addressed table of first uses
    std::vector<uint32_t> missing_;    // the first uses that the cache lacks
};

namespace {

template <typename Action>
const char* failure_of(Action action) {
    thread_local std::string message;
    try {
        action();
        return nullptr;
    } catch (const std::exception& error) {
        message = error.what();
        return message.c_str();
    }
}

}  // namespace

const char* engram_open(int descriptor, uint64_t row_bytes, uint64_t sector_bytes, uint64_t depth,
                        uint64_t cache_bytes, uint64_t max_rows, EngramReader** reader) {
    return failure_of([&] {
        std::unique_ptr<RowSource> source;
        if (sector_bytes > 0) {
            source = std::make_unique<DirectSource>(descriptor, row_bytes, sector_bytes, depth);
        } else {
            source = std::make_unique<BufferedSource>(descriptor, row_bytes, depth);
        }
        *reader = new EngramReader(std::move(source), row_bytes, cache_bytes, max_rows);
    });
}

const char* engram_hold(EngramReader* reader, const EngramHeldRun* runs, uint64_t count) {
    return failure_of([&] { reader->held.assign(runs, runs + count); });
}

const char* engram_gather(EngramReader* reader, const int64_t* offsets, uint64_t count, uint8_t* rows,
                          EngramCounts* counts) {
    return failure_of([&] { reader->gather(offsets, count, rows, *counts); });
}

void engram_set_cancelled(EngramReader* reader, bool cancelled) { reader->cancelled = cancelled; }

void engram_close(EngramReader* reader) { delete reader; }
