// Reads rows past the page cache, with Linux's native asynchronous I/O.
//
// One thread keeps the whole queue full, at two system calls for a batch, where a pool of threads would switch context
// for each row. io_uring does the same, but container runtimes forbid it by default.
#pragma once

#include <linux/aio_abi.h>

#include <cstdlib>
#include <memory>

#include "row_source.h"

namespace v41k::engram {

class DirectSource final : public RowSource {
public:
    // `descriptor` was opened with O_DIRECT. Throws if the kernel refuses asynchronous I/O.
    DirectSource(int descriptor, size_t row_bytes, size_t sector_bytes, size_t depth);
    ~DirectSource() override;

    void read(const RowRequest& request) override;

private:
    size_t submit(const RowRequest& request, size_t next);
    size_t await_completions();
    void deliver(const RowRequest& request, const io_event& event) const;
    void drain();
    iocb* read_of(const io_event& event) const { return reinterpret_cast<iocb*>(event.obj); }
    size_t in_flight() const { return reads_.size() - idle_.size(); }

    const size_t row_bytes_;
    const size_t sector_bytes_;
    // The kernel writes only here, never to a caller's memory, so a read that we gave up on can harm nothing.
    std::unique_ptr<uint8_t, decltype(&std::free)> buffers_{nullptr, &std::free};
    std::vector<iocb> reads_;
    std::vector<iocb*> idle_;
    std::vector<io_event> events_;
    aio_context_t context_ = 0;
};

}  // namespace v41k::engram
