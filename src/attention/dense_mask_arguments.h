// A dense mask, as the CPU and the GPU read it. NVRTC compiles this too, so it uses no standard
// header.
#pragma once

namespace keel::attention {

// What a part of a block holds.
struct Findings {
  bool has_kept = false;
  bool has_dropped = false;
};

// Elements are compared by their bits, as unsigned integers of their size.
struct DenseMaskArguments {
  const void* mask;
  long long sizes[4];    // NOLINT(*-avoid-c-arrays)
  long long strides[4];  // NOLINT(*-avoid-c-arrays)
  unsigned dropped;      // The bits of false or of -inf.
  bool is_bias;
  int query_block;
  int key_block;
  long long rows;  // Of blocks.
  long long columns;
  unsigned char* states;

  struct Block {
    long long first;  // The offset of its first element.
    int queries;
    int keys;
  };

  constexpr long long blocks() const { return sizes[0] * sizes[1] * rows * columns; }

  constexpr Block block_at(long long index) const {
    const long long key = index % columns * key_block;
    const long long query = index / columns % rows * query_block;
    const long long slice = index / columns / rows;
    const auto at_most = [](long long rest, int side) { return rest < side ? int(rest) : side; };
    return {slice / sizes[1] * strides[0] + slice % sizes[1] * strides[1] + query * strides[2] +
                key * strides[3],
            at_most(sizes[2] - query, query_block), at_most(sizes[3] - key, key_block)};
  }

  template <class Bits>
  constexpr void look(const Block& block, int query, int key, Findings& findings) const {
    const long long offset = block.first + query * strides[2] + key * strides[3];
    const bool is_kept = static_cast<const Bits*>(mask)[offset] != dropped;
    findings = {findings.has_kept || is_kept, findings.has_dropped || !is_kept};
  }

  // Whether the rest of the block cannot change its state.
  constexpr bool is_settled(Findings findings) const {
    return findings.has_kept && (is_bias || findings.has_dropped);
  }

  // A BlockState. As in create_block_mask, a block of bools that a length cuts off is never full.
  constexpr unsigned char state_of(const Block& block, Findings findings) const {
    const bool is_whole = block.queries == query_block && block.keys == key_block;
    return !findings.has_kept ? 0 : is_bias || (is_whole && !findings.has_dropped) ? 2 : 1;
  }
};

}  // namespace keel::attention
