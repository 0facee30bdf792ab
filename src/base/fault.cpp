#include "base/fault.h"

#include <fmt/format.h>

#include <stdexcept>
#include <string_view>

#include "base/error.h"

namespace keel {
namespace {

using device::FaultKind;
using device::Operator;

std::string_view public_name(Operator op) {
  switch (op) {
    case Operator::kFlexAttention:
      return "flex_attention";
    case Operator::kVarlenAttention:
      return "varlen_attn";
    case Operator::kDecode:
      return "decode";
    case Operator::kCacheAppend:
      return "PagedCache.append";
    case Operator::kBlockMaskCreation:
      return "create_block_mask";
    case Operator::kBlockMask:
      return "BlockMask";
    case Operator::kDocumentIds:
      return "document_ids";
    case Operator::kScaledLinear:
      return "scaled_linear";
    case Operator::kDecompress:
      return "decompress";
    case Operator::kRotary:
      return "apply_rotary";
    case Operator::kExperts:
      return "SparseExperts";
  }
  fail("torchkeel: a fault names the unknown operator {}", static_cast<int>(op));
}

// The value follows each of these.
std::string requirement_of(const device::Fault& fault) {
  switch (fault.kind) {
    case FaultKind::kQueryBoundary:
      return "cu_seq_q must start at 0, never decrease and stay within the queries, got";
    case FaultKind::kKeyBoundary:
      return "cu_seq_k must start at 0, never decrease and stay within the keys, got";
    case FaultKind::kLength:
      return "a length must be from 0 to the number of keys that its sequence has room for, got";
    case FaultKind::kPage:
      return "a page number must be in the pool, or -1 for no page, got";
    case FaultKind::kPosition:
      return "a query's position must not be negative when a modification reads it, so a sequence "
             "needs at least as many keys as queries, got position";
    case FaultKind::kTokenBoundary:
      return "cu_seq must start at 0, never decrease and stay within the tokens, got";
    case FaultKind::kUnreserved:
      return "each new token must have a reserved page, got too few pages for sequence";
    case FaultKind::kSharedPage:
      return "a new token must not be written to a page that sequences share, got page";
    case FaultKind::kIndex:
      return fmt::format("an index in a modification must be in [-{0}, {0}), got", fault.size);
    case FaultKind::kDivisor:
      return "an integer divisor must not be zero, got";
    case FaultKind::kScoreIndex:
      return "an index that is computed from the score must be inside its tensor, and a divisor "
             "must not be zero, got a wrong one for query";
    case FaultKind::kBlockCount:
      return fmt::format("a row's count of blocks must be in [0, {}), got", fault.size);
    case FaultKind::kBlockColumn:
      return fmt::format("a listed block must be in [-1, {}), got", fault.size);
    case FaultKind::kSelection:
      return fmt::format("an index must be in [-{0}, {0}), got", fault.size);
    case FaultKind::kOffsetStep:
      return "offsets must not decrease, got a step of";
    case FaultKind::kWidth:
      return fmt::format("the weight must have {} input features, got a value in column",
                         fault.size);
    case FaultKind::kOverflow:
      return fmt::format(
          "a key or value divided by its scale must be at most {} to fit in float8, got",
          fault.size);
    case FaultKind::kAngle:
      return fmt::format("a position must be within the {} rows of cos and sin, got", fault.size);
    case FaultKind::kGroupEnd:
      return fmt::format("offsets must rise from 0 or more to the {} rows of the input, got",
                         fault.size);
    case FaultKind::kExpert:
      return fmt::format("top_k_index must be in [0, {}), got", fault.size);
    case FaultKind::kNone:
      break;
  }
  fail("torchkeel: a fault has the unknown kind {}", static_cast<int>(fault.kind));
}

}  // namespace

std::string describe(const device::Fault& fault) {
  return fmt::format("{}: {} {}", public_name(fault.op), requirement_of(fault), fault.value);
}

void throw_fault(const device::Fault& fault, std::string_view remark) {
  const std::string message = describe(fault).append(remark);
  if (fault.kind == FaultKind::kIndex || fault.kind == FaultKind::kScoreIndex ||
      fault.kind == FaultKind::kSelection) {
    throw BadIndex(message);
  }
  throw std::invalid_argument(message);
}

}  // namespace keel
