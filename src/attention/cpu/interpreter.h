// Runs a routine on one tile after another. Each thread has its own.
#pragma once

#include <array>
#include <span>

#include "attention/cpu/routine.h"
#include "base/cpu/buffer.h"

namespace keel::attention::cpu {

struct Bounds {
  Scalar lower;
  Scalar upper;
};

// The bounds of one of Program::bounded over each of kTile tiles.
using TileBounds = std::array<Bounds, kTile>;

class Interpreter {
 public:
  explicit Interpreter(const Routine& routine);

  // Computes all that does not need the scores, except what the last tile left and is still right.
  // `bounds` serves the routines that have kLower and kUpper leaves.
  void move_to(const Tile& tile, std::span<const TileBounds> bounds = {});

  // The caller writes the tile's scores here. The results that need them are valid after `finish`,
  // which may overwrite them.
  float* scores() const { return reinterpret_cast<float*>(memory_.data()); }
  void finish();

  // The routine's roots are numbered in the order that `lower` got them.
  Operand result(int root) const { return operand(routine_.results[root]); }
  Lane lane_of(int root) const { return routine_.steps[routine_.results[root]].lane; }
  // Makes the result of a root inside a loop that of one element of its row, after `finish`.
  void compute_element(int root, int element) const;
  Scalar result_at(int root, int row, int column) const;

 private:
  Operand operand(int step) const;
  Call call_of(const Step& step) const;
  void run(const Step& step, std::span<const TileBounds> bounds) const;
  void run_body(std::span<const int> body, int element) const;
  void run_loop(const Step& step, Call call) const;
  void run_elementwise(const Step& step, const Call& call) const;
  void evaluate_by_lane(const Step& step, const Call& call) const;

  template <typename T>
  void write_leaf(const Step& step, const Call& call, std::span<const TileBounds> bounds) const;
  template <typename T>
  void write_block_states(const Step& step, T* states) const;

  const Routine& routine_;
  Buffer<uint8_t> memory_;
  Tile tile_;
  bool has_run_ = false;
};

}  // namespace keel::attention::cpu
