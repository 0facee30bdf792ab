#include "jpeg/cuda/staging.h"

#include <algorithm>
#include <new>
#include <vector>

#include "jpeg/cuda/hints.h"
#include "jpeg/cuda/painting.h"
#include "jpeg/huffman/lookup.h"
#include "jpeg/huffman/progressive.h"
#include "jpeg/orientation.h"

namespace keel::jpeg::cuda {
namespace {

void stage_tables(const Scan& scan, const ScanWork& work, uint8_t* arena) {
  unsigned built = 0;
  for (unsigned slot = 0; slot < work.blocks_per_mcu; ++slot) {
    if (pick(work.table_pattern, slot) < built) continue;
    build_lookups(scan.components[pick(work.component_pattern, slot)],
                  work.tables.in(arena)[built++]);
  }
}

}  // namespace

void stage_file(Plan& plan, size_t index, Job& job, uint8_t* arena, const Progress& progress) {
  const std::vector<Scan>& scans = job.header.scans;
  try {
    for (size_t scan = 0; scan < scans.size(); ++scan) {
      ScanWork& work = plan.scans[plan.files[index].first_scan + scan];
      const std::span intervals(work.intervals.in(arena), work.interval_count + 1);
      const Samples samples = unstuff(scans[scan], data_of(job, scan), arena + work.stream.bytes,
                                      intervals, plan.arguments.piece_bits, progress);
      stage_tables(scans[scan], work, arena);
      work.piece_count = intervals.back().first_piece;
      stage_hints(work, samples, plan.arguments.piece_bits, arena);
    }
  } catch (const BadFile& error) {
    job.failure = error.what();
  }
}

void stage_control_block(const Plan& plan, std::span<Job* const> jobs, uint8_t* arena) {
  const Arguments& arguments = plan.arguments;
  std::fill(arena + plan.control_begin(), arena + arguments.scans.items.bytes, 0);
  std::ranges::transform(jobs, arguments.damaged.in(arena),
                         [](const Job* job) { return job->failure ? 1 : 0; });
  std::ranges::copy(plan.scans, arguments.scans.items.in(arena));
  std::ranges::copy(plan.stream_planes, arguments.stream_planes.items.in(arena));
  std::ranges::copy(plan.coefficient_planes, arguments.coefficient_planes.items.in(arena));
}

void stage_coefficients(Job& job, uint8_t* target) {
  try {
    std::vector<WantedBlocks> wanted(job.header.components.size());
    auto* next = reinterpret_cast<int16_t*>(target);
    for (int index = 0; index < conversion_of(job).components; ++index) {
      const Box window = blocks_under_window(job, job.header.components[index]);
      wanted[index] = {window, next};
      next += window.height * window.width * kCoefficients;
    }
    decode_progression(job.file, job.header, wanted);
  } catch (const BadFile& error) {
    job.failure = error.what();
  } catch (const std::bad_alloc&) {
    fail_to_decode_for_memory(job.header);
  }
}

void stage_images(const Plan& plan, std::span<Job* const> jobs, uint8_t* arena) {
  std::ranges::transform(
      plan.images, jobs, plan.arguments.images.items.in(arena), [](ImageWork work, const Job* job) {
        const Placement placement = placement_of(job->orientation, work.width, work.height);
        work.origin = job->image + placement.origin;
        work.x_step = placement.x_step;
        work.y_step = placement.y_step;
        return work;
      });
}

void note_damage(const Plan& plan, std::span<Job* const> jobs, uint8_t* arena) {
  const uint8_t* damaged = plan.arguments.damaged.in(arena);
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (damaged[i] != 0 && !jobs[i]->failure) jobs[i]->failure = "its data is damaged";
  }
}

}  // namespace keel::jpeg::cuda
