// The CPU's scan on every instruction set. The Python tests see only the best one.
#include "base/each_target.h"
#include "rnn/advantages/cpu/backend.h"
#include "rnn/advantages/example.h"

namespace keel::rnn::advantages {
namespace {

KEEL_ON_EACH_TARGET(AdvantageScan);

TEST_P(AdvantageScan, MatchesALoopInEveryLayout) {
  check_every_geometry<float>([](const Scan& scan) { cpu::run(scan, DType::kFloat32, {}); });
  check_every_geometry<double>([](const Scan& scan) { cpu::run(scan, DType::kFloat64, {}); });
}

}  // namespace
}  // namespace keel::rnn::advantages
