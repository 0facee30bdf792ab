#include "jpeg/cuda/source.h"

#include <utility>

#include "jit/spelling.h"

namespace keel::jpeg::cuda {

jit::Source decoder_source(std::string architecture) {
  const auto kernel = [](const char* name, const char* threads, const char* worker) {
    return jit::entry_point(name, threads, "Arguments", fmt::format("{}::run(arguments)", worker));
  };
  return {.name = "keel_jpeg",
          .text = fmt::format("#include \"jpeg/cuda/kernels/blocks.cuh\"\n"
                              "#include \"jpeg/cuda/kernels/color.cuh\"\n"
                              "#include \"jpeg/cuda/kernels/index.cuh\"\n\n"
                              "namespace keel::jpeg::cuda {{\n{}{}{}\n}}\n",
                              kernel(kIndexKernel, "kPiecesPerTask", "Indexer"),
                              kernel(kBlocksKernel, "kBlocksPerTask", "BlockDecoder"),
                              kernel(kColorKernel, "kColorThreads, 5", "Painter")),
          .architecture = std::move(architecture)};
}

}  // namespace keel::jpeg::cuda
