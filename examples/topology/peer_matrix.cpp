// Prints which GPUs can reach each other. It links only the core: no torch, no CUDA toolkit.
//
//   peer_matrix [--verify]
#include <cstdio>
#include <exception>
#include <set>
#include <string>
#include <string_view>

#include "keel/topology.h"

int main(int argc, char** argv) try {
  const bool verify = argc == 2 && std::string_view(argv[1]) == "--verify";
  if (argc > 1 && !verify) {
    std::fprintf(stderr, "usage: %s [--verify]\n", argv[0]);
    return 2;
  }
  const int count = keel::topology::device_count();
  if (count == 0) {
    std::puts("There is no GPU.");
    return 0;
  }

  std::set<std::string> reasons;
  std::printf("    ");
  for (int peer = 0; peer < count; ++peer) std::printf("%4d", peer);
  for (int device = 0; device < count; ++device) {
    std::printf("\n%4d", device);
    for (int peer = 0; peer < count; ++peer) {
      const keel::topology::Answer answer = keel::topology::can_access_peer(device, peer, verify);
      std::printf("%4s", answer ? "yes" : "no");
      if (!answer) reasons.emplace(answer.why_not);
    }
  }
  std::puts("");
  for (const std::string& reason : reasons) std::printf("no: %s\n", reason.c_str());
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
