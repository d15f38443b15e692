// Decode's collectives, through memory that the ranks share. A rank pushes to its peers and reads only its own memory.
//
// A message is cut into chunks, and chunk c always travels on channel c. A rank's mailbox has a slot for each channel
// and sender. One block serves one channel: it writes its chunk into its slot in every mailbox, stamps those slots with
// the channel's next sequence number, and waits for the same stamp on the channel's slots at home.
//
// A slot has two halves, used in turn. A sender can be only one exchange ahead: to start n + 2, which overwrites n, it
// needs the receiver's stamp n + 1, and the receiver sets that in a later launch than the one that read n. Channels
// count separately, so messages of any sizes may follow each other.
#include "clock.cuh"

constexpr int THREADS = 256;
constexpr int CHUNK_BYTES = 4096;  // a 16-byte piece for each thread
constexpr int HEADER_BYTES = 128;
constexpr int SLOT_BYTES = 8320;
constexpr int PIECE_HALVES = 8;
constexpr int SENDER_BATCH = 4;    // senders whose pieces are read in one trip to memory
constexpr int EAGER_POLLS = 4096;  // about a millisecond; after these a wait watches the clock

struct alignas(HEADER_BYTES) Header {
  uint32_t next_channel;
  volatile int failed;
};

struct alignas(HEADER_BYTES) Slot {
  volatile int64_t stamp;
  alignas(HEADER_BYTES) uint4 halves[2][THREADS];
};

static_assert(sizeof(Header) == HEADER_BYTES && sizeof(Slot) == SLOT_BYTES && sizeof(uint4) * THREADS == CHUNK_BYTES);

union Piece {
  uint4 whole;
  float floats[4];
  uint16_t halves[PIECE_HALVES];
};

// One block's part in a collective. All its threads make every call.
struct Exchange {
  const int64_t* mailboxes;  // [ranks] addresses, as this process sees them
  int rank, ranks;
  int64_t home;  // this rank's mailbox. A fence empties L1, so reading the table after one would cost a trip to L2
  int channel;
  int64_t sequence;

  DEVICE Header& header() const { return *reinterpret_cast<Header*>(home); }

  DEVICE Slot& slot(int64_t mailbox, int sender) const {
    return reinterpret_cast<Slot*>(mailbox + HEADER_BYTES)[channel * ranks + sender];
  }

  // Where this thread's piece lies in the message, in 2-byte units.
  DEVICE int offset() const { return (channel * THREADS + threadIdx.x) * PIECE_HALVES; }

  // Channels are dealt in the order in which blocks start. Every rank thus serves its lowest unfinished channel,
  // however few blocks fit on the GPU; by blockIdx, two ranks could each wait for a block that the other has yet to
  // start. Returns false if an earlier wait timed out.
  DEVICE bool open() {
    __shared__ int dealt;
    bool failed = false;
    if (threadIdx.x == 0) {
      failed = header().failed;
      dealt = atomicAdd(&header().next_channel, 1u);
      if (dealt == gridDim.x - 1) atomicExch(&header().next_channel, 0u);
    }
    if (__syncthreads_or(failed)) return false;
    channel = dealt;
    sequence = slot(home, rank).stamp + 1;
    return true;
  }

  // Sends this block's chunk, and waits for the peers'. If one does not come within `timeout` nanoseconds, it returns
  // false, and sets the host's `*fault` to 1 + that peer.
  DEVICE bool swap(Piece piece, bool has_piece, int64_t timeout, volatile int* fault) const {
    const int peer = threadIdx.x;
    const int64_t peers_mailbox = peer < ranks ? mailboxes[peer] : 0;
    if (has_piece) {
      for (int step = 1; step <= ranks; ++step) {
        const int receiver = rank + step < ranks ? rank + step : rank + step - ranks;  // staggered, to use all links
        slot(mailboxes[receiver], rank).halves[sequence & 1][threadIdx.x] = piece.whole;
      }
    }
    __syncthreads();
    // Fences are cumulative: after the barrier, one thread's fence orders the whole block's stores before its stamp.
    if (peer < ranks) {
      __threadfence_system();
      slot(peers_mailbox, rank).stamp = sequence;
    }
    __syncwarp();  // no lane may spin before its neighbours have stamped
    bool late = false;
    if (peer < ranks) {
      late = !arrives(slot(home, peer), timeout);
      if (late) {
        header().failed = 1;
        *fault = 1 + peer;
      }
      __threadfence_system();
    }
    return !__syncthreads_or(late);
  }

  DEVICE bool arrives(const Slot& from, int64_t timeout) const {
#pragma unroll 1
    for (int polls = 0; polls < EAGER_POLLS; ++polls) {
      if (from.stamp >= sequence) return true;
    }
    const int64_t deadline = nanoseconds() + timeout;
    while (from.stamp < sequence) {
      if (nanoseconds() > deadline) return from.stamp >= sequence;  // this process may have been off the GPU
    }
    return true;
  }

  // Reads this thread's piece from `sender`. It is volatile, since a peer's stores reach L2 and leave L1 as it was.
  DEVICE Piece received(int sender) const {
    const volatile uint64_t* words =
        reinterpret_cast<const volatile uint64_t*>(&slot(home, sender).halves[sequence & 1][threadIdx.x]);
    const uint64_t low = words[0], high = words[1];
    return {make_uint4(uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32))};
  }

  // Calls `use(sender, piece)` in rank order.
  template <class Use>
  DEVICE void for_each_received(Use use) const {
#pragma unroll 1
    for (int first = 0; first < ranks; first += SENDER_BATCH) {
      Piece pieces[SENDER_BATCH];
#pragma unroll
      for (int i = 0; i < SENDER_BATCH; ++i) pieces[i] = received(min(first + i, ranks - 1));
#pragma unroll
      for (int i = 0; i < SENDER_BATCH; ++i) {
        if (first + i < ranks) use(first + i, pieces[i]);
      }
    }
  }
};

DEVICE bool is_aligned(const void* address) { return reinterpret_cast<uint64_t>(address) % sizeof(Piece) == 0; }

// Loads a piece of `message`, with zeros for what lies past its end.
DEVICE Piece load_piece(const uint16_t* message, int offset, int length) {
  Piece piece{zero_vector()};
  if (is_aligned(message) && offset + PIECE_HALVES <= length) {
    piece.whole = *reinterpret_cast<const uint4*>(message + offset);
  } else {
#pragma unroll
    for (int i = 0; i < PIECE_HALVES; ++i) {
      if (offset + i < length) piece.halves[i] = message[offset + i];
    }
  }
  return piece;
}

// Stores a piece of a message [length / width, width] into rows that are `stride` apart.
DEVICE void store_piece(uint16_t* rows, Piece piece, int offset, int length, int width, int stride) {
  int row = offset / width, column = offset % width;
  uint16_t* first = rows + row * stride + column;
  if (is_aligned(first) && column + PIECE_HALVES <= width) {
    *reinterpret_cast<uint4*>(first) = piece.whole;
    return;
  }
#pragma unroll
  for (int i = 0; i < PIECE_HALVES; ++i) {
    if (offset + i < length) rows[row * stride + column] = piece.halves[i];
    if (++column == width) column = 0, ++row;
  }
}

// Grid: the chunks of `x` [count]. Every rank adds in rank order, so all get the same bits.
KERNEL(peer_all_reduce, THREADS, 4)(float* x, int count, const int64_t* mailboxes, int rank, int ranks,
                                    int64_t timeout, int64_t fault_address) {
  Exchange exchange{mailboxes, rank, ranks, mailboxes[rank]};
  if (!exchange.open()) return;
  uint16_t* message = reinterpret_cast<uint16_t*>(x);
  const int offset = exchange.offset(), length = count * (sizeof(float) / sizeof(uint16_t));
  const Piece own = load_piece(message, offset, length);
  if (!exchange.swap(own, offset < length, timeout, reinterpret_cast<int*>(fault_address)) || offset >= length) return;

  Piece sum{zero_vector()};
  exchange.for_each_received([&](int sender, Piece term) {
#pragma unroll
    for (int i = 0; i < sizeof(Piece) / sizeof(float); ++i) {
      sum.floats[i] = sender == 0 ? term.floats[i] : sum.floats[i] + term.floats[i];
    }
  });
  store_piece(message, sum, offset, length, length, length);
}

// Grid: the chunks of `x` [rows, width]; `joined` is [rows, ranks, width]. `width` is in 2-byte units.
KERNEL(peer_gather, THREADS, 4)(const void* x, void* joined, int rows, int width, const int64_t* mailboxes, int rank,
                                int ranks, int64_t timeout, int64_t fault_address) {
  Exchange exchange{mailboxes, rank, ranks, mailboxes[rank]};
  if (!exchange.open()) return;
  const int offset = exchange.offset(), length = rows * width;
  const Piece own = load_piece(static_cast<const uint16_t*>(x), offset, length);
  if (!exchange.swap(own, offset < length, timeout, reinterpret_cast<int*>(fault_address)) || offset >= length) return;

  exchange.for_each_received([&](int sender, Piece piece) {
    store_piece(static_cast<uint16_t*>(joined) + sender * width, piece, offset, length, width, ranks * width);
  });
}

// Grid: the chunks to copy. It proves a pair of GPUs with the same stores that the collectives use.
KERNEL(peer_copy, THREADS, 4)(int64_t to_address, int64_t from_address) {
  const int piece = blockIdx.x * THREADS + threadIdx.x;
  reinterpret_cast<uint4*>(to_address)[piece] = reinterpret_cast<const uint4*>(from_address)[piece];
}
