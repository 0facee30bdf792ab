// Wrong input that only a kernel can see, such as a length in device memory. The host and the
// kernels share this, so it uses no standard header.
#pragma once

namespace keel::device {

enum class Operator : unsigned char {
  kFlexAttention,
  kVarlenAttention,
  kDecode,
  kCacheAppend,
  kBlockMaskCreation,
  kBlockMask,
  kDocumentIds,
  kScaledLinear,
  kDecompress,
  kRotary,
  kExperts,
};

// Each comment says what Fault::value is.
enum class FaultKind : unsigned char {
  kNone,
  kQueryBoundary,  // A boundary that is not 0 at first, decreases, or lies past the last token.
  kKeyBoundary,    // The same among the keys.
  kLength,         // A length below zero, or above the room that its sequence has.
  kPage,           // A page number that is neither in the pool nor -1.
  kPosition,       // The negative position of a query that a modification would see.
  kTokenBoundary,  // Like kQueryBoundary, among the tokens that are appended to a cache.
  kUnreserved,     // A sequence that has no page for a token that is appended to it.
  kSharedPage,     // A page that a token would be written to, though several sequences hold it.
  kIndex,          // An index outside what a modification reads.
  kDivisor,        // Zero, as an int divisor in a modification.
  kScoreIndex,     // The query whose score gives such an index or such a divisor.
  kBlockCount,     // A row's number of blocks, which its list has no room for.
  kBlockColumn,    // A listed block that no row could have.
  kSelection,      // An index outside a block mask.
  kOffsetStep,     // The negative step from one document's offset to the next.
  kWidth,          // The column of a weight that lies past the input's last.
  kOverflow,       // The magnitude of a scaled key or value, which float8 cannot hold.
  kAngle,          // A token's position, for which the rotary tables have no row.
  kGroupEnd,       // A group's end that decreases, lies past the rows, or is last and falls short.
  kExpert,         // A token's choice that is no expert.
};

struct Fault {
  Operator op;
  FaultKind kind;
  long long value;
  unsigned size = 0;  // Where the value should be below a size.
};

inline constexpr long long kNoSize = -1;

// From an audit's culprit.
constexpr Fault fault_of_program(Operator op, long long index, long long size) {
  if (size == kNoSize) return {op, FaultKind::kDivisor, 0};
  return {op, FaultKind::kIndex, index, size < ~0U ? static_cast<unsigned>(size) : ~0U};
}

// Where a device's first fault waits for the host, in mapped host memory.
struct alignas(16) FaultRecord {
  long long value;
  unsigned code;  // Zero while there is no fault. Otherwise the kind, and the operator times 256.
  unsigned size;
};

// A kernel's argument.
struct FaultLog {
  FaultRecord* record;
  Operator op;
};

}  // namespace keel::device
