#include "direct_source.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <string>
#include <system_error>

namespace v41k::engram {
namespace {

// Twice the NVMe driver's own timeout, after which it resets the controller and tries again.
constexpr std::chrono::seconds kTimeout{60};

// How many reads one system call submits. The kernel holds a batch back until all of it is prepared, so with the whole
// queue as one batch the disk and this thread would take turns.
constexpr size_t kBatch = 8;

}  // namespace

DirectSource::DirectSource(int descriptor, size_t row_bytes, size_t sector_bytes, size_t depth)
    : row_bytes_(row_bytes), sector_bytes_(sector_bytes), reads_(depth), events_(kBatch) {
    const size_t page_bytes = sysconf(_SC_PAGESIZE);
    const size_t stride = round_up(round_up(row_bytes, sector_bytes) + sector_bytes, page_bytes);
    buffers_.reset(static_cast<uint8_t*>(std::aligned_alloc(page_bytes, depth * stride)));
    if (!buffers_) throw std::bad_alloc();
    for (iocb& read : reads_) {
        read.aio_lio_opcode = IOCB_CMD_PREAD;
        read.aio_fildes = descriptor;
        read.aio_buf = reinterpret_cast<uintptr_t>(buffers_.get() + idle_.size() * stride);
        idle_.push_back(&read);
    }
    if (syscall(SYS_io_setup, depth, &context_) != 0) {
        throw std::system_error(errno, std::generic_category(), "io_setup");
    }
}

DirectSource::~DirectSource() {
    if (in_flight() == 0) {
        syscall(SYS_io_destroy, context_);
    } else {
        // The disk has stalled. io_destroy would wait for it, and it may yet write to the buffers.
        static_cast<void>(buffers_.release());
    }
}

void DirectSource::read(const RowRequest& request) {
    drain();  // a stall leaves reads in flight, which must not pass for this request's
    size_t next = 0;
    while (true) {
        for (size_t started = 1; started > 0 && !request.cancelled; next += started) started = submit(request, next);
        if (in_flight() == 0) return;
        const size_t count = await_completions();
        try {
            for (size_t i = 0; i < count; ++i) deliver(request, events_[i]);
        } catch (...) {
            drain();
            throw;
        }
    }
}

// Starts a batch of the wanted rows from `next` on, as far as there is room; returns how many.
size_t DirectSource::submit(const RowRequest& request, size_t next) {
    const size_t count = std::min({kBatch, idle_.size(), request.wanted.size() - next});
    if (count == 0) return 0;
    const auto batch = idle_.end() - count;
    for (size_t i = 0; i < count; ++i) {
        iocb& read = *batch[i];
        read.aio_data = request.wanted[next + i];
        const int64_t offset = request.offsets[read.aio_data];
        read.aio_offset = round_down(offset, sector_bytes_);
        read.aio_nbytes = round_up(offset + row_bytes_, sector_bytes_) - read.aio_offset;
    }
    const long started = syscall(SYS_io_submit, context_, count, &*batch);
    if (started < 0) {
        if (errno == EAGAIN && in_flight() > 0) return 0;  // a completion will make room
        throw std::system_error(errno, std::generic_category(), "io_submit");
    }
    idle_.erase(batch, batch + started);
    return started;
}

// Waits for at least one read. Returns how many of `events_` it filled; their buffers last until the next submit.
size_t DirectSource::await_completions() {
    const auto deadline = std::chrono::steady_clock::now() + kTimeout;
    do {
        timespec limit{kTimeout.count(), 0};
        const long count = syscall(SYS_io_getevents, context_, 1L, events_.size(), events_.data(), &limit);
        if (count < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category(), "io_getevents");
        for (long i = 0; i < count; ++i) idle_.push_back(read_of(events_[i]));
        if (count > 0) return count;
    } while (std::chrono::steady_clock::now() < deadline);
    throw std::runtime_error("the disk has not answered for " + std::to_string(kTimeout.count()) + " s");
}

void DirectSource::deliver(const RowRequest& request, const io_event& event) const {
    if (event.res < 0) throw std::system_error(-event.res, std::generic_category());
    const iocb& read = *read_of(event);
    const size_t lead = request.offsets[event.data] - read.aio_offset;
    // The file's last sector may be partial, so only the row itself has to be there.
    if (static_cast<size_t>(event.res) < lead + row_bytes_) throw CutShort();
    request.deliver(event.data, reinterpret_cast<const uint8_t*>(read.aio_buf) + lead);
}

void DirectSource::drain() {
    while (in_flight() > 0) await_completions();
}

}  // namespace v41k::engram
