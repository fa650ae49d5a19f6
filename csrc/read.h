// Reads memory and does nothing with it: the ceiling that the benchmarks hold decoding against.
#pragma once

#include "tile.h"

// Returns the XOR of all 32-bit words in the whole stretches of 64 KiB.
inline uint32_t read(Pool& pool, const void* data, int64_t bytes, int64_t ahead) {
  constexpr int64_t kStretch = 1 << 16;
  std::atomic<uint32_t> result{0};
  pool.run(bytes / kStretch, 1, [&](int64_t stretch, int) {
    const char* from = static_cast<const char*>(data) + stretch * kStretch;
    U32 words = {};
    for (int64_t i = 0; i < kStretch; i += 64) {
      prefetch(from + i, ahead);
      for (size_t j = 0; j < 64; j += sizeof words) words ^= load<U32>(from + i + j);
    }
    uint32_t word = 0;
    for (int i = 0; i < kLanes; i++) word ^= words[i];
    result ^= word;
  });
  return result;
}
