// Reads rows through the page cache, where direct or asynchronous I/O is refused.
//
// Advice starts a read without waiting for it, so advising some rows ahead keeps that many in flight on one thread.
// A page is dropped once its row is copied, or the table would in time push all else out of RAM.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "row_source.h"

namespace v41k::engram {

class BufferedSource final : public RowSource {
public:
    BufferedSource(int descriptor, size_t row_bytes, size_t depth)
        : descriptor_(descriptor), depth_(depth), row_(row_bytes) {}

    void read(const RowRequest& request) override {
        const auto offset = [&](size_t place) { return request.offsets[request.wanted[place]]; };
        size_t advised = 0;
        for (size_t next = 0; next < request.wanted.size() && !request.cancelled; ++next) {
            for (; advised < std::min(next + depth_, request.wanted.size()); ++advised) {
                advise(offset(advised), POSIX_FADV_WILLNEED);
            }
            read_row(offset(next));
            advise(offset(next), POSIX_FADV_DONTNEED);
            request.deliver(request.wanted[next], row_.data());
        }
    }

private:
    // Advises whole pages, as the kernel does not drop a page that the range only touches.
    void advise(int64_t offset, int advice) const {
        const uint64_t start = round_down(offset, page_bytes_);
        posix_fadvise(descriptor_, start, round_up(offset + row_.size(), page_bytes_) - start, advice);
    }

    void read_row(int64_t offset) {
        for (size_t done = 0; done < row_.size();) {
            const ssize_t count = pread(descriptor_, row_.data() + done, row_.size() - done, offset + done);
            if (count == 0) throw CutShort();
            if (count < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
            if (count > 0) done += count;
        }
    }

    const int descriptor_;
    const size_t depth_;
    const size_t page_bytes_ = sysconf(_SC_PAGESIZE);
    std::vector<uint8_t> row_;
};

}  // namespace v41k::engram
