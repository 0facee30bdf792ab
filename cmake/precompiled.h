// The outside headers that most files need. Each file still includes those that it uses.
// Without optimisation fmt switches GCC's options, which a precompiled header fails to switch back.
#ifdef __OPTIMIZE__
#include <fmt/format.h>
#include <fmt/ranges.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>
