// The cached queries. A known answer costs one atomic load; finding one out takes the one lock.
#include <atomic>
#include <mutex>
#include <set>
#include <stdexcept>
#include <utility>

#include "base/error.h"
#include "keel/topology.h"
#include "topology/copies.h"
#include "topology/driver.h"

namespace keel::topology {
namespace {

// Why not, which is empty for yes. Null until it is known.
using Slot = std::atomic<const std::string*>;

using Gpus = std::vector<std::unique_ptr<Gpu>>;

class Queries {
 public:
  int count() const { return count_; }

  int checked(const char* op, const char* name, int64_t index) const {
    if (index < 0 || index >= count_) [[unlikely]] {
      require(false, "{}: {} must be in [0, {}), got {}{}{}", op, name, count_, index,
              count_ == 0 ? ": " : "", enumeration_.why_empty);
    }
    return static_cast<int>(index);
  }

  Answer peer_access(const char* op, int device, int peer, bool verify) {
    return cached(op, slot(verify ? verified_ : claimed_, device, peer),
                  [&] { return verify ? verified(device, peer) : claimed(device, peer); });
  }

  Answer fabric(const char* op, int device) {
    return cached(op, fabric_[device], [&] {
      return settle(fabric_[device], [&] { return driver_.try_fabric(device); });
    });
  }

  void enable(const char* op, int device, int peer) {
    locked(op, [&] {
      if (const Answer answer = claimed(device, peer); !answer) {
        fail("GPU {} cannot access GPU {}: {}", device, peer, answer.why_not);
      }
      if (device == peer) return;
      // Peer access lasts only as long as both contexts.
      hold_both(kept_, device, peer);
      kept_[device]->enable_peer_access(*kept_[peer]);
    });
  }

  // Holds every context meanwhile, since making two for each pair would take far longer.
  void verify_all(const char* op) {
    locked(op, [&] {
      Gpus held(count_);
      for (int device = 0; device < count_; ++device) {
        for (int peer = 0; peer < count_; ++peer) {
          if (slot(verified_, device, peer).load() != nullptr) continue;
          hold_both(held, device, peer);
          verified(device, peer);
        }
      }
    });
  }

  std::vector<Transfer> time_all(const char* op) {
    return locked(op, [&] {
      Gpus gpus(count_);
      for (int device = 0; device < count_; ++device) gpus[device] = driver_.open(device);
      std::vector<Transfer> transfers;
      for (int source = kHost; source < count_; ++source) {
        for (int destination = source == kHost ? 0 : kHost; destination < count_; ++destination) {
          transfers.push_back(time_one(gpus, source, destination));
        }
      }
      return transfers;
    });
  }

 private:
  template <class Work>
  auto locked(const char* op, Work work) -> decltype(work()) {
    const std::scoped_lock lock(mutex_);
    try {
      return work();
    } catch (const std::runtime_error& error) {
      fail("{}: {}", op, error.what());
    }
  }

  template <class Find>
  Answer cached(const char* op, const Slot& known, Find find) {
    if (const std::string* why_not = known.load(std::memory_order_acquire)) return {*why_not};
    return locked(op, find);
  }

  Slot& slot(std::vector<Slot>& table, int device, int peer) const {
    return table[device * count_ + peer];
  }

  // The rest need the lock. What throws leaves its slot empty, to be tried again.

  void hold_both(Gpus& held, int device, int peer) {
    for (const int index : {device, peer}) {
      if (!held[index]) held[index] = driver_.open(index);
    }
  }

  template <class Judge>
  Answer settle(Slot& known, Judge judge) {
    if (const std::string* why_not = known.load()) return {*why_not};
    const Verdict verdict = judge();
    const std::string& why_not = *reasons_.insert(verdict.why_not).first;
    if (!verdict.may_change) known = &why_not;
    return {why_not};
  }

  Answer claimed(int device, int peer) {
    return settle(slot(claimed_, device, peer), [&] {
      return device == peer ? Verdict{} : driver_.claims_peer_access(device, peer);
    });
  }

  Answer verified(int device, int peer) {
    return settle(slot(verified_, device, peer), [&] {
      const Answer claim = claimed(device, peer);
      if (!claim) return Verdict{std::string(claim.why_not)};
      // The copies go both ways, so they answer for the reverse pair too.
      const bool is_mutual = static_cast<bool>(claimed(peer, device));
      const Verdict verdict = copy_both_ways(device, peer);
      const std::string* why_not = &*reasons_.insert(verdict.why_not).first;
      slot(claimed_, device, peer) = why_not;
      if (is_mutual) slot(claimed_, peer, device) = slot(verified_, peer, device) = why_not;
      return verdict;
    });
  }

  Verdict copy_both_ways(int device, int peer) {
    const std::unique_ptr<Gpu> near = driver_.open(device);
    const std::unique_ptr<Gpu> far = driver_.open(peer);
    const BorrowedAccess forward(*near, *far, device != peer);
    const BorrowedAccess backward(*far, *near, device != peer && claimed(peer, device));
    const auto damaged = [](int source, int destination, const std::string& damage) {
      return Verdict{fmt::format(
          "a copy from GPU {} to GPU {} was damaged: {}{}", source, destination, damage,
          source == destination ? "" : ". The usual cause is an IOMMU, or ACS on a PCIe switch")};
    };
    if (const auto damage = find_damage(*near, *far)) return damaged(device, peer, *damage);
    if (const auto damage = find_damage(*far, *near)) return damaged(peer, device, *damage);
    return {};
  }

  Transfer time_one(const Gpus& gpus, int source, int destination) {
    Transfer transfer{source, destination};
    Gpu* from = source == kHost ? nullptr : gpus[source].get();
    Gpu* to = destination == kHost ? nullptr : gpus[destination].get();
    std::optional<BorrowedAccess> forward;
    std::optional<BorrowedAccess> backward;
    if (from != nullptr && to != nullptr && from != to) {
      transfer.through_host = !claimed(source, destination);
      forward.emplace(*from, *to, !transfer.through_host);
      backward.emplace(*to, *from, static_cast<bool>(claimed(destination, source)));
    }
    time_copies(from, to, transfer);
    return transfer;
  }

  Driver& driver_ = driver();
  const Enumeration& enumeration_ = driver_.start();
  const int count_ = std::ssize(enumeration_.devices);
  std::vector<Slot> claimed_ = std::vector<Slot>(count_ * count_);
  std::vector<Slot> verified_ = std::vector<Slot>(count_ * count_);
  std::vector<Slot> fabric_ = std::vector<Slot>(count_);

  std::mutex mutex_;
  std::set<std::string> reasons_;
  Gpus kept_ = Gpus(count_);
};

// Never destroyed: answers point into it, and at exit the driver may have gone before its contexts.
Queries& queries() {
  static auto* const instance = new Queries;
  return *instance;
}

}  // namespace

int device_count() { return queries().count(); }

Answer can_access_peer(int64_t device, int64_t peer, bool verify) {
  constexpr const char* kOp = "can_access_peer";
  Queries& known = queries();
  const int from = known.checked(kOp, "device", device);
  return known.peer_access(kOp, from, known.checked(kOp, "peer", peer), verify);
}

std::vector<std::vector<Answer>> peer_matrix(bool verify) {
  constexpr const char* kOp = "peer_matrix";
  Queries& known = queries();
  if (verify) known.verify_all(kOp);
  std::vector<std::vector<Answer>> matrix(known.count());
  for (int device = 0; device < known.count(); ++device) {
    for (int peer = 0; peer < known.count(); ++peer) {
      matrix[device].push_back(known.peer_access(kOp, device, peer, verify));
    }
  }
  return matrix;
}

void enable_peer_access(int64_t device, int64_t peer) {
  constexpr const char* kOp = "enable_peer_access";
  Queries& known = queries();
  const int from = known.checked(kOp, "device", device);
  known.enable(kOp, from, known.checked(kOp, "peer", peer));
}

Answer fabric_supported(int64_t device) {
  constexpr const char* kOp = "fabric_supported";
  Queries& known = queries();
  return known.fabric(kOp, known.checked(kOp, "device", device));
}

std::vector<Transfer> measure() { return queries().time_all("measure"); }

}  // namespace keel::topology
