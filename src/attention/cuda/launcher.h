// What every pass does around its own kernel: scratch memory, tables, and aligned copies.
#pragma once

#include <cstdint>
#include <span>

#include "attention/cuda/kernels.h"
#include "base/dtype.h"
#include "keel/attention.h"
#include "runtime/call_stream.h"

namespace keel::attention::cuda {

// In the 16 bytes that copies move whole.
constexpr int chunk_elements(DType dtype) { return 16 / size_of(dtype); }

class Launcher {
 public:
  Launcher(SourceOf source_of, const std::shared_ptr<const Program>& program,
           const Variant& variant, const runtime::CallStream& stream);

  void* allocate(int64_t bytes) const;
  void* allocate_zeros(int64_t bytes) const;

  // `tensor` if its rows are whole, aligned chunks, or else a copy that is padded so.
  TensorView readable(const TensorView& tensor) const;

  // Likewise, but a stand-in is left for `deliver` to copy to `tensor`.
  TensorView writable(const TensorView& tensor) const;
  void deliver(const TensorView& written, const TensorView& tensor) const;

  // Gathers the program's arguments, and queues the kernels that fill its tables. The batch of
  // `pairs` is the number of sequences.
  ProgramArguments bind_program(const Shape& pairs, std::span<const TensorView> captures,
                                const std::optional<BlockMask>& blocks,
                                const SequenceArguments& sequences = {}) const;

  // Also lists the tiles of packed sequences. The call gets the first list's schedule.
  CallArguments bind_call(const Problem& problem, std::span<WorkList> lists) const;

  // For a backward pass: adds the captures' gradients to the arguments, with cleared tables of
  // sums.
  void bind_gradients(std::span<const TensorView> gradients, ProgramArguments& arguments) const;
  // After it: adds those tables to the gradients.
  void scatter_sums(std::span<const TensorView> gradients, const ProgramArguments& arguments) const;

  // Does nothing for a shape of no blocks.
  void launch(const runtime::Kernel& kernel, const runtime::LaunchShape& shape,
              const void* arguments) const;

  // One block of kSupportThreads for each task.
  void launch_blocks(const runtime::Kernel& kernel, int64_t tasks, const void* arguments) const;

  // Enough blocks of kSupportThreads, for a kernel whose warps loop over `tasks`.
  void launch_warps(const runtime::Kernel& kernel, int64_t tasks, const void* arguments) const;

  const ProgramKernels& kernels() const { return *kernels_; }

 private:
  void copy(const TensorView& from, const TensorView& to) const;
  void fill_tables(ProgramArguments& arguments) const;

  runtime::CallStream stream_;
  std::shared_ptr<const ProgramKernels> kernels_;
};

StridedTensor strided(const TensorView& tensor);
Matrices matrices_of(const TensorView& tensor);
Totals totals_of(const Outputs& outputs);

// `output` and `d_output` are those of `saved` and `gradients`, made readable.
Saved saved_of(const Outputs& saved, const Gradients& gradients, const TensorView& output,
               const TensorView& d_output);

}  // namespace keel::attention::cuda
