// The GPU decoder's own planner, staging and kernels, with host memory for an arena.
#pragma once

#include "device/host_cuda.h"
// The kernels need the above.
#include "jpeg/cuda/kernels/decoder.cuh"
#include "jpeg/cuda/staging.h"

namespace keel::jpeg::cuda {

inline void decode_on_host(std::span<Job* const> jobs, unsigned piece_bytes) {
  Plan plan = plan_batch(jobs, piece_bytes);
  std::vector<uint8_t> arena(plan.arena_bytes, 0xa5);
  Arguments& arguments = plan.arguments;
  arguments.arena = arena.data();
  for (size_t i = 0; i < jobs.size(); ++i) stage_file(plan, i, *jobs[i], arena.data());
  stage_control_block(plan, jobs, arena.data());
  stage_images(plan, jobs, arena.data());
  host_cuda::launch(plan.index_tasks, kPiecesPerTask, [&] { Indexer::run(arguments); });
  host_cuda::launch(plan.block_tasks, kBlocksPerTask, [&] { BlockDecoder::run(arguments); });
  host_cuda::launch(plan.color_tasks, kColorThreads, [&] { Painter::run(arguments); });
  note_damage(plan, jobs, arena.data());
}

}  // namespace keel::jpeg::cuda
