// A mock GPU's memory: the host's, with a limit.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

#include "tensorflow/core/framework/allocator.h"

namespace mock {

// Every block starts as zeros, which a dry run relies on. A large one takes no real memory until it
// is written, so a dry run may hold more than the host has.
class GpuMemory : public tensorflow::Allocator {
 public:
  explicit GpuMemory(int64_t limit) : limit_(limit) {}

  std::string Name() override { return "mock_gpu"; }

  // TensorFlow turns a null pointer into the same error as on a card.
  void* AllocateRaw(size_t alignment, size_t bytes) override {
    std::lock_guard lock(mutex_);
    if (in_use_ + static_cast<int64_t>(bytes) > limit_) return nullptr;
    void* block = bytes >= kLarge ? MapZeros(bytes) : AllocateZeros(alignment, bytes);
    if (!block) return nullptr;
    sizes_[block] = bytes;
    in_use_ += bytes;
    peak_ = std::max(peak_, in_use_);
    return block;
  }

  void DeallocateRaw(void* block) override {
    if (!block) return;
    std::lock_guard lock(mutex_);
    size_t bytes = sizes_.extract(block).mapped();
    in_use_ -= bytes;
    if (bytes >= kLarge) {
      munmap(block, bytes);
    } else {
      free(block);
    }
  }

  // The most bytes that were in use since the last call.
  int64_t TakePeak() {
    std::lock_guard lock(mutex_);
    return std::exchange(peak_, in_use_);
  }

 private:
  static constexpr size_t kLarge = 1 << 20;

  static void* MapZeros(size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    return block == MAP_FAILED ? nullptr : block;
  }

  static void* AllocateZeros(size_t alignment, size_t bytes) {
    void* block;
    if (posix_memalign(&block, std::max(alignment, kAllocatorAlignment), bytes)) return nullptr;
    return memset(block, 0, bytes);
  }

  const int64_t limit_;
  std::mutex mutex_;
  std::unordered_map<void*, size_t> sizes_;
  int64_t in_use_ = 0;
  int64_t peak_ = 0;
};

}  // namespace mock
