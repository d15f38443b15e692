// Where rows that are not in RAM come from.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

namespace v41k::engram {

struct CutShort : std::runtime_error {
    CutShort() : std::runtime_error("it was cut short after it was opened") {}
};

struct RowRequest {
    const int64_t* offsets;               // where rows start in the file
    const std::vector<uint32_t>& wanted;  // the indices into `offsets` to read
    const std::atomic<bool>& cancelled;
    std::function<void(uint32_t index, const uint8_t* row)> deliver;  // `row` lasts for the call
};

class RowSource {
public:
    virtual ~RowSource() = default;

    // Delivers each wanted row once, in any order, or throws. Once cancelled it starts no more reads.
    virtual void read(const RowRequest& request) = 0;
};

inline uint64_t round_down(uint64_t value, uint64_t unit) { return value - value % unit; }
inline uint64_t round_up(uint64_t value, uint64_t unit) { return round_down(value + unit - 1, unit); }

}  // namespace v41k::engram
