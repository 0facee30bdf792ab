#include "jpeg/cuda/plan.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/arithmetic.h"
#include "jpeg/cuda/painting.h"

namespace keel::jpeg::cuda {
namespace {

// Positions in a stream are counted in bits, in 32 of them.
constexpr size_t kLargestFile = size_t{1} << 28;

// Hands out a kernel's next tasks, and returns the first.
unsigned take_tasks(unsigned& tasks, int64_t items, int items_per_task) {
  const unsigned first = tasks;
  tasks += static_cast<unsigned>(ceil_div(items, items_per_task));
  return first;
}

// Components with the same pair of tables share a lookup.
unsigned table_of(const Scan& scan, size_t component, unsigned pattern_so_far,
                  std::span<const int> first_slots, unsigned& table_count) {
  const ScanComponent& own = scan.components[component];
  for (size_t other = 0; other < component; ++other) {
    if (scan.components[other].dc == own.dc && scan.components[other].ac == own.ac) {
      return pick(pattern_so_far, first_slots[other]);
    }
  }
  return table_count++;
}

class Planner {
 public:
  Planner(std::span<Job* const> jobs, unsigned piece_bytes) : piece_bytes_(piece_bytes) {
    plan_.arguments.piece_bits = 8 * piece_bytes;
    plan_.scans.reserve(jobs.size());
    plan_.stream_planes.reserve(kMaxComponents * jobs.size());
    plan_.images.reserve(jobs.size());

    size_t stream_planes = 0;
    size_t coefficient_planes = 0;
    for (unsigned image = 0; image < jobs.size(); ++image) {
      const Job& job = *jobs[image];
      plan_.files.push_back({offsets_.end(), plan_.scans.size()});
      for (size_t scan = 0; scan < job.header.scans.size(); ++scan) add_scan(job, scan, image);
      (job.header.progression.empty() ? stream_planes : coefficient_planes) +=
          conversion_of(job).components;
    }
    plan_.files.push_back({offsets_.end(), plan_.scans.size()});
    add_control_block(jobs.size(), stream_planes, coefficient_planes);
    plan_.uploaded_bytes = offsets_.end();

    for (ScanWork& scan : plan_.scans) scan.starts = reserve<BlockStart>(scan.blocks);
    plan_.indexed_bytes = offsets_.end();
    for (unsigned image = 0; image < jobs.size(); ++image) add_image(*jobs[image], image);
    plan_.arena_bytes = offsets_.end();
  }

  Plan take() { return std::move(plan_); }

 private:
  template <class T>
  Offset<T> reserve(int64_t count) {
    return {offsets_.reserve(count * static_cast<int64_t>(sizeof(T)))};
  }

  template <class T>
  List<T> reserve_list(size_t count) {
    return {reserve<T>(static_cast<int64_t>(count)), static_cast<unsigned>(count)};
  }

  void add_scan(const Job& job, size_t index, unsigned image) {
    const Scan& scan = job.header.scans[index];
    ScanWork& work = plan_.scans.emplace_back();
    work.image = image;
    std::array<int, kMaxComponents> first_slots{};
    for (unsigned component = 0; component < scan.components.size(); ++component) {
      first_slots.at(component) = static_cast<int>(work.blocks_per_mcu);
      const unsigned table =
          table_of(scan, component, work.table_pattern, first_slots, work.table_count);
      const Component& sampling = job.header.components[scan.components[component].index];
      for (int block = 0; block < blocks_in_mcu(scan, sampling).area(); ++block) {
        work.table_pattern |= table << (2 * work.blocks_per_mcu);
        work.component_pattern |= component << (2 * work.blocks_per_mcu);
        ++work.blocks_per_mcu;
      }
    }
    work.blocks = static_cast<unsigned>(mcus_of(job.header, scan).area()) * work.blocks_per_mcu;
    work.blocks_per_interval =
        scan.restart_interval == 0 ? work.blocks : scan.restart_interval * work.blocks_per_mcu;
    work.interval_count = static_cast<unsigned>(intervals_of(job.header, scan));

    const auto bytes = static_cast<int64_t>(data_of(job, index).size());
    plan_.most_tables = std::max(plan_.most_tables, work.table_count);
    // First, so that it can be uploaded while it grows.
    work.stream = reserve<unsigned>(ceil_div(bytes + kStreamPadding, sizeof(unsigned)));
    work.tables = reserve<LookupPair>(work.table_count);
    work.intervals = reserve<Interval>(work.interval_count + 1);
    const int64_t most_pieces = bytes / piece_bytes_ + work.interval_count;
    work.hints = reserve<unsigned>(most_pieces);
    work.first_task = take_tasks(plan_.index_tasks, most_pieces, kPiecesPerTask);
  }

  void add_control_block(size_t images, size_t stream_planes, size_t coefficient_planes) {
    Arguments& arguments = plan_.arguments;
    arguments.next_tile = reserve<unsigned>(1);
    arguments.mailboxes = reserve<Mailbox>(plan_.index_tasks);
    arguments.damaged = reserve<unsigned char>(static_cast<int64_t>(images));
    arguments.scans = reserve_list<ScanWork>(plan_.scans.size());
    arguments.stream_planes = reserve_list<StreamWork>(stream_planes);
    arguments.coefficient_planes = reserve_list<CoefficientWork>(coefficient_planes);
    arguments.images = reserve_list<ImageWork>(images);
  }

  void add_image(const Job& job, unsigned image) {
    const Box window = job.window_or_all();
    ImageWork& work = plan_.images.emplace_back();
    work.conversion = conversion_of(job);
    work.left = static_cast<int>(window.left);
    work.top = static_cast<int>(window.top);
    work.width = static_cast<int>(window.width);
    work.height = static_cast<int>(window.height);
    work.first_task = take_tasks(plan_.color_tasks,
                                 ceil_div(window.width, kRunPixels) * window.height, kRunsPerTask);
    for (int index = 0; index < work.conversion.components; ++index) {
      work.upsampling[index] = upsampling_of(job.header, job.header.components[index]);
    }
    if (job.header.progression.empty()) return add_stream_planes(job, image, work);
    add_coefficient_planes(job, image, work);
  }

  BlockWork blocks_of(const Job& job, const Component& component, unsigned& tasks) {
    const Size samples = samples_of(job.header, component);
    const auto [top, left, rows, columns] = blocks_under_window(job, component);
    const int64_t pitch = 8 * columns;
    const auto held = reserve<unsigned char>(rows * columns * kCoefficients);
    BlockWork work{.first_task = take_tasks(tasks, rows * columns, kBlocksPerTask),
                   .plane = {.samples = held + -8 * (top * pitch + left),
                             .width = samples.width,
                             .height = samples.height,
                             .pitch = static_cast<int>(pitch)},
                   .first_row = static_cast<unsigned>(top),
                   .first_column = static_cast<unsigned>(left),
                   .count = static_cast<unsigned>(rows * columns),
                   .quantization = {}};
    std::ranges::copy(component.quantization, work.quantization);
    return work;
  }

  void add_stream_planes(const Job& job, unsigned image, ImageWork& image_work) {
    const ScanWork* scan_work = &plan_.scans[plan_.files[image].first_scan];
    for (const Scan& scan : job.header.scans) {
      int slot = 0;
      for (const ScanComponent& member : scan.components) {
        const Component& component = job.header.components[member.index];
        const Size in_mcu = blocks_in_mcu(scan, component);
        if (member.index < image_work.conversion.components) {
          StreamWork& work = plan_.stream_planes.emplace_back();
          static_cast<BlockWork&>(work) = blocks_of(job, component, plan_.block_tasks);
          work.image = image;
          work.stream = scan_work->stream;
          work.tables = scan_work->tables + pick(scan_work->table_pattern, slot);
          work.starts = scan_work->starts + slot;
          work.mcu_columns = mcus_of(job.header, scan).width;
          work.blocks_per_mcu = static_cast<int>(scan_work->blocks_per_mcu);
          work.horizontal = in_mcu.width;
          work.vertical = in_mcu.height;
          image_work.planes[member.index] = work.plane;
        }
        slot += static_cast<int>(in_mcu.area());
      }
      ++scan_work;
    }
  }

  void add_coefficient_planes(const Job& job, unsigned image, ImageWork& image_work) {
    const int components = image_work.conversion.components;
    for (int index = 0; index < components; ++index) {
      const BlockWork blocks = blocks_of(job, job.header.components[index], plan_.transform_tasks);
      plan_.coefficient_planes.push_back({blocks, {}});
      image_work.planes[index] = blocks.plane;
    }
    const std::span planes = std::span(plan_.coefficient_planes).last(components);
    for (CoefficientWork& work : planes) {
      work.coefficients = reserve<short>(int64_t{work.count} * kCoefficients);
    }
    const int64_t begin = planes.front().coefficients.bytes;
    plan_.progressive_files.push_back({image, begin, offsets_.end() - begin});
  }

  unsigned piece_bytes_;
  Offsets offsets_{64};  // Threads that stage neighbouring files share no cache line.
  Plan plan_;
};

}  // namespace

std::optional<std::string> why_not_cuda(const Job& job) {
  const Header& header = job.header;
  if (header.process == Process::kProgressive && !header.arithmetic) {
    if (header.progression.empty()) return "it is progressive in an irregular way";
  } else if (!header.irregularity.empty()) {
    return header.arithmetic ? "it is arithmetic-coded" : header.irregularity;
  }
  if (header.precision != 8) return fmt::format("it has {}-bit samples", header.precision);
  if (header.color_space == ColorSpace::kUnknown) {
    return fmt::format("it has {} components", header.components.size());
  }
  if (job.file.size() >= kLargestFile) return fmt::format("it has {} bytes or more", kLargestFile);
  const Size finest = finest_sampling(header);
  for (const Component& component : header.components) {
    if (finest.width % component.horizontal != 0 || finest.height % component.vertical != 0) {
      return "its sampling factors do not divide each other";
    }
  }
  for (size_t scan = 0; scan < header.scans.size(); ++scan) {
    // An interval takes a byte and a marker at least. This bounds what a header can have pinned.
    if (3 * intervals_of(header, header.scans[scan]) > std::ssize(data_of(job, scan))) {
      return "it is too short for its size";
    }
  }
  return std::nullopt;
}

File data_of(const Job& job, size_t scan) {
  const std::vector<Scan>& scans = job.header.scans;
  const size_t end = scan + 1 < scans.size() ? scans[scan + 1].data_offset : job.file.size();
  return job.file.first(end).subspan(scans[scan].data_offset);
}

// Short pieces end sooner, but each is skimmed more often before the states agree. So they are only
// as short as it takes to fill the GPU.
unsigned choose_piece_bytes(std::span<Job* const> jobs, int multiprocessors) {
  constexpr size_t kThreadsPerMultiprocessor = 1024;
  constexpr size_t kShortest = 64;
  constexpr size_t kLongest = 256;
  size_t bytes = 0;
  for (const Job* job : jobs) bytes += job->header.scans.empty() ? 0 : job->file.size();
  const size_t share = bytes / (kThreadsPerMultiprocessor * multiprocessors);
  return std::clamp(std::bit_ceil(share), kShortest, kLongest);
}

Plan plan_batch(std::span<Job* const> jobs, unsigned piece_bytes) {
  return Planner(jobs, piece_bytes).take();
}

}  // namespace keel::jpeg::cuda
