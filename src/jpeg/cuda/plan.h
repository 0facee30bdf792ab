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
//   each file's streams, tables and hints       uploaded as they are staged
//   the control block                           uploaded next: work lists, flags and mailboxes
//   the list of images                          uploaded last, once they have addresses
//   each progressive file's coefficients        uploaded from a buffer of the file's own
//   block starts and planes                     only on the GPU
struct Plan {
  struct FileSlot {
    int64_t begin;
    size_t first_scan;
  };

  // A progressive file's coefficients. Those of each plane follow the last one's.
  struct CoefficientSlot {
    size_t file;
    int64_t begin;
    int64_t bytes;
  };

  std::vector<FileSlot> files;  // And one more, where the control block begins.
  std::vector<CoefficientSlot> progressive_files;
  int64_t uploaded_bytes = 0;
  int64_t indexed_bytes = 0;  // Up to the end of the block starts.
  int64_t arena_bytes = 0;

  Arguments arguments{};
  std::vector<ScanWork> scans;
  std::vector<StreamWork> stream_planes;
  std::vector<CoefficientWork> coefficient_planes;
  std::vector<ImageWork> images;
  unsigned most_tables = 0;  // Of any scan.
  unsigned index_tasks = 0;
  unsigned block_tasks = 0;
  unsigned transform_tasks = 0;
  unsigned color_tasks = 0;

  int64_t control_begin() const { return files.back().begin; }
};

// A scan's data, with whatever follows it up to the next scan's.
File data_of(const Job& job, size_t scan);

unsigned choose_piece_bytes(std::span<Job* const> jobs, int multiprocessors);

// `piece_bytes` is a power of two.
Plan plan_batch(std::span<Job* const> jobs, unsigned piece_bytes);

}  // namespace keel::jpeg::cuda
