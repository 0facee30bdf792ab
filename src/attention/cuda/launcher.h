// What every pass does around its own kernel: scratch memory, tables, and aligned copies.
#pragma once

#include <cstdint>
#include <span>

#include "attention/cuda/kernels.h"
#include "keel/attention.h"
#include "runtime/call_stream.h"

namespace keel::attention::cuda {

class Launcher {
 public:
  Launcher(SourceOf source_of, const std::shared_ptr<const Program>& program,
           const Variant& variant, int device, const Context& context);

  void* allocate(int64_t bytes) const;
  void* allocate_zeros(int64_t bytes) const;

  // `tensor`, or a contiguous copy unless its rows are dense and 16-byte aligned.
  TensorView readable(const TensorView& tensor) const;

  // `tensor`, or a contiguous stand-in that `deliver` copies to it.
  TensorView writable(const TensorView& tensor) const;
  void deliver(const TensorView& written, const TensorView& tensor) const;

  // Gathers the program's arguments, and queues the kernel that fills its tables.
  ProgramArguments bind_program(const Shape& shape, std::span<const TensorView> captures,
                                const std::optional<BlockMask>& blocks) const;

  // For a backward pass: adds the captures' gradients to the arguments, with cleared tables of
  // sums.
  void bind_gradients(const Shape& shape, std::span<const TensorView> gradients,
                      ProgramArguments& arguments) const;
  // After it: adds those tables to the gradients.
  void scatter_sums(const Shape& shape, std::span<const TensorView> gradients,
                    const ProgramArguments& arguments) const;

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

  runtime::CallStream stream_;
  std::shared_ptr<const ProgramKernels> kernels_;
};

DropoutArguments dropout_of(const Problem& problem);

StridedTensor strided(const TensorView& tensor);

}  // namespace keel::attention::cuda
