// Runs each family on the fake GPU, and lets each of its allocations and loads fail in turn.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "base/scoped_variable.h"
#include "base/temporary_folder.h"
#include "fake_driver.h"
#include "fake_gpu.h"
#include "jit/nvrtc.h"
#include "keel/attention.h"
#include "keel/decode.h"
#include "keel/jpeg.h"
#include "keel/resize.h"
#include "keel/rnn.h"
#include "keel/sparse.h"

namespace keel {
namespace {

using fake_driver::Gpu;
using fake_driver::state;
using ::testing::StartsWith;
using enum DType;

void attend(Gpu& gpu, bool backward) {
  const auto rows = [&] { return gpu.tensor(kBFloat16, {1, 2, 200, 64}, /*misaligned=*/true); };
  const auto sums = [&] { return gpu.tensor(kFloat32, {1, 2, 200}); };
  const attention::Inputs inputs{rows(), rows(), rows(), 1, {}, {}};
  const attention::Outputs outputs{rows(), sums(), sums()};
  if (backward) {
    attention::backward(inputs, outputs, {rows(), {}, rows(), rows(), rows()}, gpu.context);
  } else {
    attention::forward(inputs, outputs, gpu.context);
  }
}

void generate(Gpu& gpu) {
  attention::DecodeInputs inputs;
  inputs.query = gpu.tensor(kBFloat16, {1, 2, 1, 64});
  inputs.key = inputs.value = gpu.tensor(kBFloat16, {1, 2, 1024, 64});
  inputs.lengths = gpu.tensor(kInt32, {1});
  inputs.splits = 2;
  attention::decode(inputs, {gpu.tensor(kBFloat16, {1, 2, 1, 64}), gpu.tensor(kFloat32, {1, 2, 1})},
                    gpu.context);
}

void multiply(Gpu& gpu) {
  sparse::Linear linear;
  linear.input = gpu.tensor(kFloat8E4M3, {16, 128}, /*misaligned=*/true);
  linear.input_scale = gpu.tensor(kFloat32, {16});
  linear.weight = {gpu.tensor(kFloat8E4M3, {64, 64}, /*misaligned=*/true),
                   gpu.tensor(kUInt8, {64, 16})};
  linear.weight_scale = gpu.tensor(kFloat32, {64});
  sparse::scaled_linear(linear, gpu.tensor(kBFloat16, {16, 64}), gpu.context);
}

void recur(Gpu& gpu, bool backward) {
  const auto floats = [&](const std::vector<int64_t>& sizes) {
    return gpu.tensor(kFloat32, sizes);
  };
  rnn::Layer layer;
  layer.precision = rnn::Precision::kTf32x3;  // The one that needs no cuBLASLt.
  layer.input = floats({3, 4, 32});
  layer.input_weight = layer.hidden_weight = floats({128, 32});
  const rnn::Trace trace{floats({3, 4, 32}), floats({3, 4, 32}), floats({3, 4, 128})};
  if (backward) {
    rnn::Gradients gradients;
    gradients.input = floats({3, 4, 32});
    gradients.hidden_weight = floats({128, 32});
    rnn::backward(layer, trace, {}, gradients, gpu.context);
  } else {
    rnn::forward(layer, trace, {}, gpu.context);
  }
}

// One grey block.
std::vector<uint8_t> smallest_jpeg() {
  std::vector<uint8_t> file{0xFF, 0xD8};
  const auto segment = [&](uint8_t marker, std::vector<uint8_t> body, size_t size, uint8_t rest) {
    body.resize(size, rest);
    file.insert(file.end(), {0xFF, marker, 0, static_cast<uint8_t>(size + 2)});
    file.insert(file.end(), body.begin(), body.end());
  };
  segment(0xDB, {0}, 65, 1);
  segment(0xC0, {8, 0, 8, 0, 8, 1, 1, 0x11}, 9, 0);
  segment(0xC4, {0x00, 1}, 18, 0);
  segment(0xC4, {0x10, 1}, 18, 0);
  segment(0xDA, {1, 1, 0, 0, 63}, 6, 0);
  file.insert(file.end(), {0x3F, 0xFF, 0xD9});
  return file;
}

void decode_jpeg(Gpu& gpu) {
  const std::vector<uint8_t> file = smallest_jpeg();
  jpeg::Options options;
  options.device = gpu.device;
  const auto pixels = [&](size_t /*index*/, const jpeg::Shape& shape) {
    return static_cast<uint8_t*>(gpu.context.allocate(shape.bytes()));
  };
  jpeg::decode(std::array{jpeg::File(file)}, options, pixels, gpu.context);
}

// Not float32, whose kernel `decode_resized` may have loaded already.
void resize(Gpu& gpu) {
  const std::array crops{jpeg::Crop{gpu.tensor(kUInt8, {3, 8, 8}), 0, 0, 8, 8}};
  jpeg::resize(crops, {}, gpu.tensor(kBFloat16, {1, 3, 4, 4}), gpu.context);
}

void decode_resized(Gpu& gpu) {
  const std::vector<uint8_t> file = smallest_jpeg();
  const std::array files{jpeg::File(file), jpeg::File()};
  const std::array crops{jpeg::FileCrop{.box = {1, 1, 6, 6}}, jpeg::FileCrop{}};
  jpeg::Options options;
  options.mode = jpeg::Mode::kRgb;
  options.device = gpu.device;
  jpeg::decode_resized(files, crops, options, {}, gpu.tensor(kFloat32, {2, 3, 4, 4}), gpu.context);
}

struct Operation {
  const char* name;
  void (*run)(Gpu&);
};

constexpr std::array kOperations{
    Operation{"attention", [](Gpu& gpu) { attend(gpu, false); }},
    Operation{"attention_backward", [](Gpu& gpu) { attend(gpu, true); }},
    Operation{"decode", generate},
    Operation{"scaled_linear", multiply},
    Operation{"rnn", [](Gpu& gpu) { recur(gpu, false); }},
    Operation{"rnn_backward", [](Gpu& gpu) { recur(gpu, true); }},
    Operation{"decode_jpeg", decode_jpeg},
    Operation{"decode_resized", decode_resized},
    Operation{"resize", resize},
};

class OutOfMemory : public testing::TestWithParam<Operation> {
 protected:
  static constexpr int kPlenty = -1;

  OutOfMemory() {
    jit::prefer_nvrtc(KEEL_FAKE_NVRTC);
    state().unused_modules = 0;
  }
  ~OutOfMemory() override { state().loads_left.reset(); }

  // Counts the kernels that it launches.
  static int run(int device, int scratch_blocks) {
    Gpu gpu(device, scratch_blocks);
    state().launches = 0;
    GetParam().run(gpu);
    return state().launches;
  }

  // Gives `attempt` room for 0, 1, 2 and so on, until it has enough.
  static void expect_recovery(int device, const std::function<int(int room)>& attempt) {
    for (int room = 0; room < 100; ++room) {
      try {
        const int launches = attempt(room);
        EXPECT_GT(room, 0) << "nothing failed";
        EXPECT_GT(launches, 0);
        state().loads_left = 0;
        EXPECT_EQ(run(device, kPlenty), launches);
        return;
      } catch (const std::runtime_error& error) {
        ASSERT_THAT(error.what(), StartsWith("torchkeel: out of memory: "));
        EXPECT_EQ(fake_driver::current_device(), -1);
      }
    }
    FAIL() << "it never recovered";
  }

  TemporaryFolder folder;
  ScopedVariable cache_folder{"TORCHKEEL_CACHE_DIR", folder.path().c_str()};
};

TEST_P(OutOfMemory, ForScratchLeaksNothingAndTheNextCallWorks) {
  run(0, kPlenty);
  const std::pair held(state().pinned_blocks, state().events);
  expect_recovery(0, [](int room) { return run(0, room); });
  EXPECT_EQ(std::pair(state().pinned_blocks, state().events), held);
}

// On the other GPU, where no kernel is loaded yet.
TEST_P(OutOfMemory, ForKernelsLeaksNoModuleAndTheNextCallWorks) {
  expect_recovery(1, [](int room) {
    state().loads_left = room;
    return run(1, kPlenty);
  });
  EXPECT_EQ(state().unused_modules, 0);
}

INSTANTIATE_TEST_SUITE_P(, OutOfMemory, testing::ValuesIn(kOperations),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace keel
