// Settings from environment variables.
#pragma once

#include <cstdlib>
#include <string>

namespace keel {

// An empty variable counts as unset.
inline std::string from_environment(const char* variable, const char* fallback = "") {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? value : fallback;
}

}  // namespace keel
