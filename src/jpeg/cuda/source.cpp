#include "jpeg/cuda/source.h"

#include "base/memo.h"
#include "jit/modules.h"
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

Kernels kernels_on(int device) {
  static Memo<int, Kernels> kernels;
  return kernels.get(device, [&] {
    const runtime::Module module =
        jit::module_of(decoder_source(runtime::device_info(device)), device);
    return Kernels{module.kernel(kIndexKernel), module.kernel(kBlocksKernel),
                   module.kernel(kTransformKernel), module.kernel(kColorKernel)};
  });
}

}  // namespace keel::jpeg::cuda
