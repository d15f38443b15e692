// Drives the Engram reader for the sanitizers: engram_stress FILE, which it writes.
//
// Linked with --wrap=syscall, so that it sees the queue's depth and can play a kernel that takes part of a batch, is
// interrupted or fails a read. Asynchronous reads work on a buffered descriptor too, so any file system will do.

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "engram.h"

#define CHECK(condition) \
    if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::exit(1)

namespace {

constexpr size_t kRowBytes = 144, kFileRows = 2001, kSectorBytes = 512, kDepth = 8, kMaxRows = 300;
constexpr size_t kCacheBytes = 200 * kRowBytes;

std::mt19937 dice;
std::vector<uint8_t> contents(kFileRows * kRowBytes);
size_t in_flight = 0, most_in_flight = 0;
bool fail_a_read = false;
std::atomic<bool> gate_closed{false}, at_gate{false};

// Returns the failure, or nothing after checking every row.
std::string gather(EngramReader* reader, size_t count) {
    std::vector<int64_t> offsets(count);
    for (int64_t& offset : offsets) offset = dice() % kFileRows * kRowBytes;
    if (count > 0) offsets.back() = (kFileRows - 1) * kRowBytes;  // in a partial sector
    std::vector<uint8_t> rows(count * kRowBytes);
    EngramCounts counts{};
    if (const char* failure = engram_gather(reader, offsets.data(), count, rows.data(), &counts)) return failure;
    for (size_t i = 0; i < count; ++i) CHECK(!std::memcmp(&rows[i * kRowBytes], &contents[offsets[i]], kRowBytes));
    return "";
}

void check_rows_with_racing_cancels(EngramReader* reader) {
    for (size_t count = 0; count <= kMaxRows; count += 10) {
        std::string failure;
        std::thread background([&] { failure = gather(reader, kMaxRows); });
        std::this_thread::sleep_for(std::chrono::microseconds(count));
        engram_set_cancelled(reader, true);
        background.join();
        engram_set_cancelled(reader, false);
        CHECK(failure == "" || failure == "the read was cancelled");
        CHECK(gather(reader, count) == "");
    }
    CHECK(gather(reader, kMaxRows + 1) != "");
}

void check_cancel_between_batches(EngramReader* reader) {
    gate_closed = true;
    std::thread background([&] { CHECK(gather(reader, kMaxRows) == "the read was cancelled"); });
    while (!at_gate) std::this_thread::yield();
    engram_set_cancelled(reader, true);
    gate_closed = false;
    background.join();
    engram_set_cancelled(reader, false);
    CHECK(in_flight == 0);
}

void check_failed_read(EngramReader* reader) {
    fail_a_read = true;
    CHECK(gather(reader, kMaxRows) == std::strerror(EIO));
    CHECK(in_flight == 0);
    CHECK(gather(reader, kMaxRows) == "");
}

}  // namespace

extern "C" long __real_syscall(long number, ...);

extern "C" long __wrap_syscall(long number, long first, long second, long third, long fourth, long fifth) {
    const bool awkward = dice() % 4 == 0;
    if (number == SYS_io_submit && awkward) {
        if (in_flight > 0) return errno = EAGAIN, -1;
        second = (second + 1) / 2;
    }
    if (number == SYS_io_getevents) {
        if (awkward) return errno = EINTR, -1;
        while (gate_closed) at_gate = true, std::this_thread::yield();
        third = 1 + dice() % third;
    }
    const long result = __real_syscall(number, first, second, third, fourth, fifth);
    if (number == SYS_io_submit && result > 0) most_in_flight = std::max(most_in_flight, in_flight += result);
    if (number == SYS_io_getevents && result > 0) {
        in_flight -= result;
        if (fail_a_read) reinterpret_cast<io_event*>(fourth)->res = -EIO;
        fail_a_read = false;
    }
    return result;
}

int main(int, char** arguments) {
    for (uint8_t& byte : contents) byte = dice();
    const int descriptor = open(arguments[1], O_RDWR | O_CREAT, 0600);
    CHECK(write(descriptor, contents.data(), contents.size()) == static_cast<ssize_t>(contents.size()));

    for (const size_t sector_bytes : {size_t{0}, kSectorBytes}) {
        EngramReader* reader = nullptr;
        CHECK(!engram_open(descriptor, kRowBytes, sector_bytes, kDepth, kCacheBytes, kMaxRows, &reader));
        check_rows_with_racing_cancels(reader);
        if (sector_bytes > 0) {
            CHECK(most_in_flight == kDepth);
            check_cancel_between_batches(reader);
            check_failed_read(reader);
        }
        engram_close(reader);
    }
}
