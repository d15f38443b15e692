// Keeps frequent rows in a fixed number of bytes.
//
// Each set is a segmented LRU list: first the protected rows, which were asked for again, then those on probation. A
// new row replaces only one on probation, so a sweep of rows seen once cannot flush the frequent ones.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

namespace v41k::engram {

// Spreads file offsets, which share a stride, over [0, buckets).
inline size_t bucket_of(int64_t offset, size_t buckets) {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    uint64_t hash = offset * kGoldenRatio;
    hash = (hash ^ hash >> 32) * kGoldenRatio;
    return static_cast<unsigned __int128>(hash) * buckets >> 64;
}

class RowCache {
public:
    // `budget_bytes` covers the rows and their index.
    RowCache(size_t row_bytes, size_t budget_bytes)
        : row_bytes_(row_bytes),
          sets_(budget_bytes / (sizeof(Set) + kWays * row_bytes)),
          rows_(new uint8_t[sets_.size() * kWays * row_bytes]) {}

    // Returns the cached row, which lasts until the next insert, or null.
    const uint8_t* find(int64_t offset) {
        if (sets_.empty()) return nullptr;
        Set& set = sets_[bucket_of(offset, sets_.size())];
        auto& ways = set.ways;
        const auto hit = std::find_if(ways.begin(), ways.end(), [&](Way way) { return way.offset == offset; });
        if (hit == ways.end()) return nullptr;
        // When the protected part is full, the move to the front pushes its last row back on probation.
        if (hit >= ways.begin() + set.protected_ways && set.protected_ways < kMostProtected) ++set.protected_ways;
        std::rotate(ways.begin(), hit, hit + 1);
        return row_of(set, ways.front());
    }

    // Caches a row that `find` did not have.
    void insert(int64_t offset, const uint8_t* row) {
        if (sets_.empty()) return;
        Set& set = sets_[bucket_of(offset, sets_.size())];
        auto& ways = set.ways;
        ways.back().offset = offset;
        std::memcpy(row_of(set, ways.back()), row, row_bytes_);
        std::rotate(ways.begin() + set.protected_ways, ways.end() - 1, ways.end());
    }

private:
    static constexpr int kWays = 16;
    static constexpr int kMostProtected = 12;
    static constexpr int64_t kNoRow = -1;

    struct Way {
        int64_t offset : 56;
        uint64_t slot : 8;  // where the row lies among its set's: reordering a set moves no row
    };

    struct Set {
        Set() {
            for (uint8_t slot = 0; slot < kWays; ++slot) ways[slot] = {kNoRow, slot};
        }
        std::array<Way, kWays> ways;
        int protected_ways = 0;
    };

    uint8_t* row_of(const Set& set, Way way) {
        return rows_.get() + ((&set - sets_.data()) * kWays + way.slot) * row_bytes_;
    }

    const size_t row_bytes_;
    std::vector<Set> sets_;
    std::unique_ptr<uint8_t[]> rows_;
};

}  // namespace v41k::engram
