// Real copies, to check a path or to time it.
#pragma once

#include <optional>
#include <string>

#include "keel/topology.h"
#include "topology/driver.h"

namespace keel::topology {

// Peer access for a scope, since without it a copy goes through the host and says nothing of the
// direct path. Access that someone else had enabled stays.
class BorrowedAccess {
 public:
  BorrowedAccess(Gpu& gpu, Gpu& peer, bool wanted)
      : gpu_(gpu), peer_(peer), is_ours_(wanted && gpu.enable_peer_access(peer)) {}
  BorrowedAccess(const BorrowedAccess&) = delete;
  BorrowedAccess& operator=(const BorrowedAccess&) = delete;
  ~BorrowedAccess() {
    if (is_ours_) gpu_.disable_peer_access(peer_);
  }

 private:
  Gpu& gpu_;
  Gpu& peer_;
  bool is_ours_;
};

// Has the source write a pattern to the destination, and the destination read another from it.
// Says what arrived wrong.
std::optional<std::string> find_damage(Gpu& source, Gpu& destination);

// Sets the transfer's figures. A null GPU is the host.
void time_copies(Gpu* source, Gpu* destination, Transfer& transfer);

}  // namespace keel::topology
