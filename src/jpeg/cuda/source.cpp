#include "jpeg/cuda/source.h"

#include "jit/spelling.h"

namespace keel::jpeg::cuda {

jit::Source decoder_source(const runtime::DeviceInfo& device) {
  const auto kernel = [](const char* name, const char* threads, const char* worker) {
    return jit::entry_point(name, threads, "Arguments", fmt::format("{}::run(arguments)", worker));
  };
  return jit::unit("keel_jpeg", "jpeg/cuda", "decoder",
                   kernel(kIndexKernel, "kPiecesPerTask", "Indexer") +
                       kernel(kBlocksKernel, "kBlocksPerTask", "BlockDecoder") +
                       kernel(kColorKernel, "kColorThreads, 5", "Painter"),
                   device);
}

}  // namespace keel::jpeg::cuda
