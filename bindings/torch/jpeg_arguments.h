// What the operators of python/torchkeel/image share.
//
// Files come as the addresses of two arrays, of their own addresses and of their sizes: a tensor
// for each would cost more than decoding it on a GPU.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "convert.h"
#include "json.h"
#include "keel/jpeg.h"

namespace keel::torch_binding {

template <typename T>
std::span<T> array_at(int64_t address, int64_t count) {
  return {std::bit_cast<T*>(address), static_cast<size_t>(count)};
}

inline std::vector<jpeg::File> files_at(int64_t addresses, int64_t sizes, int64_t count) {
  std::vector<jpeg::File> files(count);
  for (int64_t i = 0; i < count; ++i) {
    files[i] = {array_at<const uint8_t*>(addresses, count)[i], array_at<uint64_t>(sizes, count)[i]};
  }
  return files;
}

// `gpu` is -1 for the CPU.
inline jpeg::Options options_of(int64_t mode, int64_t gpu, bool oriented, int64_t backend,
                                int64_t max_pixels, int64_t max_scans, bool partial) {
  return {.mode = static_cast<jpeg::Mode>(mode),
          .device = gpu < 0 ? Device{} : Device{Device::Kind::kCuda, static_cast<int>(gpu)},
          .apply_exif_orientation = oriented,
          .backend = static_cast<jpeg::Backend>(backend),
          .limits = {max_pixels, static_cast<int>(max_scans)},
          .partial = partial};
}

// Images are decoded beside other work. Each of torch's loops waits for all of its threads, so one
// busy core would hold every call up for a time slice. With no `threads`, the context's count
// stays.
inline Context on_own_threads(Context context, int64_t threads = 0) {
  context.run_workers = nullptr;
  if (threads > 0) context.threads = static_cast<int>(threads);
  return context;
}

inline Json json_of(const jpeg::Outcome& outcome) {
  return {outcome.backend, unless_empty(outcome.declined), unless_empty(outcome.error)};
}

// The back end of the files that have nothing more to tell, and [index, outcome] for the others.
inline std::tuple<int64_t, MaybeTensor> report_of(const std::vector<jpeg::Outcome>& outcomes) {
  jpeg::Backend usual = jpeg::Backend::kCpu;
  Json notes = Json::array();
  for (size_t i = 0; i < outcomes.size(); ++i) {
    const jpeg::Outcome& outcome = outcomes[i];
    if (outcome.error || !outcome.declined.empty()) {
      notes.push_back({i, json_of(outcome)});
    } else {
      usual = outcome.backend;
    }
  }
  MaybeTensor report;
  if (!notes.empty()) report = json_tensor(notes);
  return {static_cast<int64_t>(usual), std::move(report)};
}

}  // namespace keel::torch_binding
