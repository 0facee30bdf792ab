// The GPU decoder's own planner, staging and kernels, with host memory for an arena.
#pragma once

#include "device/host_cuda.h"
// The kernels need the above.
#include "jpeg/cuda/kernels/decoder.cuh"
#include "jpeg/cuda/staging.h"
#include "jpeg/header/examples.h"

namespace keel::jpeg::cuda {

// `inspect` sees the arena once it is staged, and may change it.
inline void decode_on_host(std::span<Job* const> jobs, unsigned piece_bytes,
                           const std::function<void(const Plan&)>& inspect = {}) {
  Plan plan = plan_batch(jobs, piece_bytes);
  std::vector<uint8_t> arena(plan.arena_bytes, 0xa5);
  Arguments& arguments = plan.arguments;
  arguments.arena = arena.data();
  for (size_t i = 0; i < jobs.size(); ++i) stage_file(plan, i, *jobs[i], arena.data());
  stage_control_block(plan, jobs, arena.data());
  stage_images(plan, jobs, arena.data());
  if (inspect) inspect(plan);
  std::vector<SkimTables> tables(plan.most_tables);
  host_cuda::launch(plan.index_tasks, kPiecesPerTask,
                    [&] { Indexer::run(arguments, tables.data()); });
  host_cuda::launch(plan.block_tasks, kBlocksPerTask, [&] { BlockDecoder::run(arguments); });
  for (const auto& slot : plan.progressive_files) {
    stage_coefficients(*jobs[slot.file], &arena[slot.begin]);
  }
  host_cuda::launch(plan.transform_tasks, kBlocksPerTask,
                    [&] { BlockTransformer::run(arguments); });
  host_cuda::launch(plan.color_tasks, kColorThreads, [&] { Painter::run(arguments); });
  note_damage(plan, jobs, arena.data());
}

using Pixels = std::vector<uint8_t>;

inline Job job_of(const std::string& file, Mode mode = Mode::kRgb) {
  Job job;
  job.file = examples::bytes_of(file);
  job.header = parse_header(job.file, {});
  const int channels = mode == Mode::kUnchanged ? static_cast<int>(job.header.components.size())
                       : mode == Mode::kGray    ? 1
                                                : 3;
  job.shape = {channels, job.header.height, job.header.width};
  job.orientation = job.header.orientation;
  return job;
}

// What the kernels are held to. A bad file has no pixels.
inline std::optional<Pixels> decode_on_cpu(const std::string& file, Mode mode) {
  Pixels pixels;
  const auto allocate = [&](size_t, const Shape& shape) {
    pixels.resize(shape.bytes());
    return pixels.data();
  };
  Options options;
  options.mode = mode;
  options.apply_exif_orientation = true;
  if (decode(std::array{examples::bytes_of(file)}, options, allocate, {}).front().error) return {};
  return pixels;
}

}  // namespace keel::jpeg::cuda
