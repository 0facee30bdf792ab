#include "attention/cpu/sequences.h"

#include <limits>

#include "attention/cpu/panel.h"
#include "base/cpu/work.h"
#include "base/fault.h"

namespace keel::attention::cpu {
namespace {

using device::FaultKind;

void require_valid(const Problem& problem, bool is_valid, FaultKind kind, int64_t value) {
  if (!is_valid) throw_fault({problem.op, kind, value});
}

void check_boundaries(const Problem& problem, const TensorView& starts, int64_t tokens,
                      FaultKind kind) {
  int64_t previous = index_at(starts, 0);
  require_valid(problem, previous == 0, kind, previous);
  for (int64_t index = 1; index < starts.sizes[0]; ++index) {
    const int64_t boundary = index_at(starts, index);
    require_valid(problem, previous <= boundary && boundary <= tokens, kind, boundary);
    previous = boundary;
  }
}

Range between_boundaries(const TensorView& starts, int64_t number) {
  const int64_t first = index_at(starts, number);
  return {first, index_at(starts, number + 1) - first};
}

int64_t length_of(const KeySource& source, int64_t number, int64_t room) {
  if (source.lengths) return index_at(*source.lengths, number);
  return source.starts ? between_boundaries(*source.starts, number).count : room;
}

void check_pages(const Problem& problem, const TensorView& table, int64_t number, int64_t keys) {
  const auto& pool = problem.inputs.key.sizes;
  for (int64_t index = 0; index * pool[2] < keys; ++index) {
    const int64_t page = index_at(table, number, index);
    require_valid(problem, page >= kEvictedPage && page < pool[0], FaultKind::kPage, page);
  }
}

Sequence sequence_of(const Problem& problem, int64_t number) {
  const auto& packing = problem.inputs.packing;
  const KeySource& source = problem.keys;
  const Range queries =
      packing ? between_boundaries(packing->query_starts, number) : Range{0, problem.shape.queries};
  const Range slots = source.starts && !source.page_table
                          ? between_boundaries(*source.starts, number)
                          : Range{0, problem.shape.keys};
  const int64_t keys = length_of(source, number, slots.count);
  require_valid(problem, keys >= 0 && keys <= slots.count, FaultKind::kLength, keys);
  if (source.page_table) check_pages(problem, *source.page_table, number, keys);
  return {.batch = packing ? 0 : number,
          .first_query = queries.first,
          .queries = queries.count,
          .first_key = slots.first,
          .keys = keys,
          .key_slots = slots.count};
}

Sequence rows_after(const Sequence& last, const Shape& shape) {
  const int64_t first_query = last.first_query + last.queries;
  const int64_t first_key = last.first_key + last.key_slots;
  return {.first_query = first_query,
          .queries = shape.queries - first_query,
          .first_key = first_key,
          .key_slots = shape.keys - first_key};
}

}  // namespace

TensorRows Sequence::query_rows(const TensorView& tensor, const Tile& tile) const {
  return rows_of(tensor, batch, tile.head, first_query + tile.first_query, tile.queries);
}

float* Sequence::query_entries(const TensorView& tensor, const Tile& tile) const {
  return static_cast<float*>(tensor.data) + batch * tensor.strides[0] +
         tile.head * tensor.strides[1] + (first_query + tile.first_query) * tensor.strides[2];
}

std::vector<Sequence> sequences_of(const Problem& problem) {
  const Shape& shape = problem.shape;
  const auto& packing = problem.inputs.packing;
  if (packing) {
    check_boundaries(problem, packing->query_starts, shape.queries, FaultKind::kQueryBoundary);
  }
  if (problem.keys.starts) {
    // With pages they only give the lengths, so they may end anywhere.
    const int64_t end = problem.keys.page_table ? std::numeric_limits<int64_t>::max() : shape.keys;
    check_boundaries(problem, *problem.keys.starts, end, FaultKind::kKeyBoundary);
  }
  std::vector<Sequence> sequences;
  sequences.reserve(problem.sequences() + 1);
  for (int64_t number = 0; number < problem.sequences(); ++number) {
    sequences.push_back(sequence_of(problem, number));
  }
  if (packing)
    sequences.push_back(rows_after(sequences.empty() ? Sequence{} : sequences.back(), shape));
  return sequences;
}

}  // namespace keel::attention::cpu
