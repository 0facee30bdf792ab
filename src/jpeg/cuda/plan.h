// Lays a batch out in the arena, from its headers alone.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "jpeg/cuda/arguments.h"
#include "jpeg/decoder.h"

namespace keel::jpeg::cuda {

std::optional<std::string> why_not_cuda(const Job& job);

// The arena holds, in this order:
//   each file's tables, intervals and streams   uploaded as they are staged
//   the control block                           uploaded next: work lists, flags and mailboxes
//   the list of images                          uploaded last, once they have addresses
//   block starts and planes                     only on the GPU
struct Plan {
  struct FileSlot {
    int64_t begin;
    size_t first_scan;
  };

  std::vector<FileSlot> files;  // And one more, where the control block begins.
  int64_t uploaded_bytes = 0;
  int64_t arena_bytes = 0;

  Arguments arguments{};
  std::vector<ScanWork> scans;
  std::vector<PlaneWork> planes;
  std::vector<ImageWork> images;
  unsigned index_tasks = 0;
  unsigned block_tasks = 0;
  unsigned color_tasks = 0;

  int64_t control_begin() const { return files.back().begin; }
};

// A scan's data, with whatever follows it up to the next scan's.
File data_of(const Job& job, size_t scan);

unsigned choose_piece_bytes(std::span<Job* const> jobs, int multiprocessors);

Plan plan_batch(std::span<Job* const> jobs, unsigned piece_bytes);

}  // namespace keel::jpeg::cuda
