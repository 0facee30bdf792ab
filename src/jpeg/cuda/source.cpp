#include "jpeg/cuda/source.h"

#include "jit/spelling.h"

namespace keel::jpeg::cuda {

jit::Source decoder_source(const runtime::DeviceInfo& device) {
  const auto kernel = [](const char* name, const char* threads, const char* body) {
    return jit::entry_point(name, threads, "Arguments", body);
  };
  return jit::unit(
      "keel_jpeg", "jpeg/cuda", "decoder",
      kernel(kIndexKernel, "kPiecesPerTask",
             "extern __shared__ SkimTables tables[];\n  Indexer::run(arguments, tables)") +
          kernel(kBlocksKernel, "kBlocksPerTask", "BlockDecoder::run(arguments)") +
          kernel(kTransformKernel, "kBlocksPerTask", "BlockTransformer::run(arguments)") +
          kernel(kColorKernel, "kColorThreads, 4", "Painter::run(arguments)"),
      device);
}

}  // namespace keel::jpeg::cuda
