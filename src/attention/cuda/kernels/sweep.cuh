// The tiles of a work item, in the order in which it visits them. A sweep has:
//
//   sequence, origin   its Sequence, and its first head and the first of the rows that it holds
//   exists             false past the last item
//   kSumsQueries       whether queries past the end would reach a result
//   count, corner(i)   its tiles
//   run(first, last)   a Run around those tiles, which may lie in heads_in_run() heads
#pragma once

#include "attention/cuda/kernels/program.cuh"
#include "attention/cuda/kernels/schedule.cuh"

namespace keel::attention::cuda {

// The pairs around some tiles. They may overhang the sequence's lengths.
struct Run {
  static constexpr int kSeveralHeads = -1;  // For a run that ends in another head than it starts.

  int batch;
  int head;
  Range<int> queries;
  Range<int> keys;
};

// For an item that holds queries. Late keys go first: they are the nearest, where position biases
// peak, so the softmax finds its reference early.
template <class RenderedProgram, TileShape kTileShape>
struct AcrossKeys {
  using Program = RenderedProgram;
  static constexpr TileShape kShape = kTileShape;
  static constexpr bool kSumsQueries = false;
  static constexpr u32 split = 0;

  Sequence sequence;
  Position origin;
  int count;
  bool exists = true;

  KEEL_DEVICE AcrossKeys(const CallArguments& call, u32 number) {
    const QueryItem<Program::kPacked, kShape.queries> item(call, number,
                                                           u32(call.program.heads) / kShape.heads);
    sequence = item.sequence;
    origin = {sequence.number, item.slice * kShape.heads, item.query(), 0};
    count = kShape.keys.count(max(sequence.keys, 0));
    exists = !Program::kPacked || item.tiles > 0;
  }

  // The tiles in the row of `tile` that have earlier keys.
  KEEL_DEVICE AcrossKeys(const Sequence& sequence, const Position& tile)
      : sequence(sequence), origin(tile), count(kShape.keys.number_of(tile.key)) {}

  KEEL_DEVICE Position corner(int i) const {
    return {origin.batch, origin.head, origin.query, kShape.keys.first_of(count - 1 - i)};
  }

  KEEL_DEVICE int heads_in_run() const { return 1; }

  KEEL_DEVICE Run run(int first, int last) const {
    return {origin.batch,
            origin.head,
            {origin.query, origin.query + kShape.queries.reach() - 1},
            {corner(last).key, corner(first).key + kShape.keys.reach() - 1}};
  }
};

// For an item that holds keys, in all the heads that share them. Early keys go first, since a
// causal mask gives them the most queries.
//
// With `kInStep`, the heads take turns and the last queries come first. A causal mask has work for
// every item there, so items that wait for each other advance together.
template <class RenderedProgram, TileShape kTileShape, bool kInStep = false, bool kMaySplit = false>
struct AcrossQueries {
  using Program = RenderedProgram;
  static constexpr TileShape kShape = kTileShape;
  static constexpr bool kSumsQueries = true;

  const CallArguments& call;
  Sequence sequence;
  Position origin;
  int key_head;
  u32 split;
  u32 per_head;
  int count;
  bool exists;

  KEEL_DEVICE AcrossQueries(const CallArguments& call, u32 number) : call(call) {
    const Item item = locate<Program::kPacked, kShape.keys, true>(
        call, number, call.program.heads / group() * splits());
    sequence = item.sequence;
    key_head = item.slice / splits();
    split = item.slice % splits();
    origin = {sequence.number, key_head * call.group, 0, kShape.keys.first_of(item.rank)};
    per_head = kShape.queries.count(sequence.queries);
    count = (per_head * group() + splits() - 1 - split) / splits();
    exists = !Program::kPacked || item.tiles > 0;
  }

  KEEL_DEVICE u32 group() const { return call.group; }
  KEEL_DEVICE u32 splits() const { return kMaySplit ? call.schedule.splits : 1; }

  KEEL_DEVICE Position corner(u32 own) const {
    const u32 i = own * splits() + split;
    const u32 head = kInStep ? i % group() : i / per_head;
    const u32 tile = kInStep ? per_head - 1 - i / group() : i % per_head;
    return {origin.batch, origin.head + int(head), kShape.queries.first_of(tile), origin.key};
  }

  KEEL_DEVICE int heads_in_run() const { return kInStep ? group() : 1; }

  KEEL_DEVICE Run run(int first, int last) const {
    const Position a = corner(first);
    const Position b = corner(last);
    const int reach = kShape.queries.reach() - 1;
    const Range<int> keys{origin.key, origin.key + kShape.keys.reach() - 1};
    if constexpr (kInStep) return {origin.batch, origin.head, {b.query, a.query + reach}, keys};
    return {origin.batch,
            a.head == b.head ? a.head : Run::kSeveralHeads,
            {a.query, b.query + reach},
            keys};
  }
};

}  // namespace keel::attention::cuda
