// An entry is a checksum in hexadecimal, then the key, the log and the cubin, each as a field: its
// length in hexadecimal and its bytes.
#include "jit/cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#include "base/environment.h"
#include "base/error.h"
#include "jit/private_file.h"

namespace keel::jit {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigits = 16;
constexpr std::string_view kExtension = ".kernel";
// Far more than any kernel, so that a damaged length cannot exhaust the memory.
constexpr size_t kMostEntryBytes = size_t{64} << 20;
constexpr std::chrono::minutes kLongestWrite{10};

struct StateWords {
  std::string_view name;
  std::string_view description;
};

constexpr std::array<StateWords, 7> kStateWords{{
    {"ready", "its entry has only just been written"},
    {"stale", "its entry is from another build of torchkeel or of NVRTC"},
    {"untrusted", "another user could have written its entry. Let root or this user own it"},
    {"damaged", "its entry is damaged"},
    {"unreadable", "this user cannot read it. Its owner can run `torchkeel cache share`"},
    {"unfinished", "its entry was never finished"},
    {"absent", "it has no entry for it"},
}};

std::string hexadecimal(uint64_t number) { return fmt::format("{:0{}x}", number, kDigits); }

// Guards against accidents only; file permissions guard against people. A standard library that
// hashes differently gets misses.
std::string checksum(std::string_view bytes) {
  return hexadecimal(std::hash<std::string_view>{}(bytes));
}

std::string field(std::string_view bytes) { return hexadecimal(bytes.size()).append(bytes); }

// Removes the first field from `bytes` and returns it.
std::optional<std::string_view> take_field(std::string_view& bytes) {
  if (bytes.size() < kDigits) return std::nullopt;
  size_t size = 0;
  const std::string_view digits = bytes.substr(0, kDigits);
  const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), size, 16);
  if (parsed.ec != std::errc{} || size > bytes.size() - kDigits) return std::nullopt;
  const std::string_view result = bytes.substr(kDigits, size);
  bytes.remove_prefix(kDigits + size);
  return result;
}

std::string encode(std::string_view key, const Binary& binary) {
  const std::string fields =
      field(key) + field(binary.log) + field({binary.cubin.data(), binary.cubin.size()});
  return checksum(fields) + fields;
}

std::string file_name_of(std::string_view key) { return checksum(key).append(kExtension); }

struct Decoded {
  std::string_view key;
  std::string_view log;
  std::string_view cubin;
};

std::optional<Decoded> decode(std::string_view entry) {
  if (entry.size() < kDigits) return std::nullopt;
  std::string_view fields = entry.substr(kDigits);
  if (!entry.starts_with(checksum(fields))) return std::nullopt;
  const auto key = take_field(fields);
  const auto log = take_field(fields);
  const auto cubin = take_field(fields);
  if (!key || !log || !cubin) return std::nullopt;
  return Decoded{.key = *key, .log = *log, .cubin = *cubin};
}

// The inverse of cache_key.
Recipe recipe_of(std::string_view key) {
  Recipe recipe;
  for (std::string* part : {&recipe.compiler, &recipe.headers_digest, &recipe.source.architecture,
                            &recipe.source.name, &recipe.source.text}) {
    *part = take_field(key).value_or("");
  }
  return recipe;
}

// Entries and their temporary files. The folder may hold other things.
bool belongs_to_cache(const fs::path& path) {
  const std::string name = path.filename();
  return name.find_first_not_of("0123456789abcdef") == kDigits &&
         name.compare(kDigits, kExtension.size(), kExtension) == 0;
}

bool is_temporary(const fs::path& path) { return path.extension() != kExtension; }

// The most recently used first, and not yet inspected. Other processes add and remove files
// meanwhile, so one that has gone is no error.
std::vector<Entry> scan(const fs::path& folder, std::error_code& error) {
  std::vector<Entry> entries;
  for (fs::directory_iterator file(folder, error), end; file != end; file.increment(error)) {
    if (!belongs_to_cache(file->path())) continue;
    std::error_code gone;
    const uintmax_t bytes = file->file_size(gone);
    if (!gone) entries.push_back({file->path(), bytes, file->last_write_time(gone)});
  }
  std::ranges::sort(entries, std::greater{}, &Entry::used);
  return entries;
}

std::pair<EntryState, std::optional<Recipe>> inspect(const fs::path& path) {
  if (is_temporary(path)) return {EntryState::kUnfinished, std::nullopt};
  const auto file = read_plain_file(path, kMostEntryBytes);
  if (!file) {
    std::error_code ignored;
    const bool is_absent = fs::status(path, ignored).type() == fs::file_type::not_found;
    return {is_absent ? EntryState::kAbsent : EntryState::kUnreadable, std::nullopt};
  }
  const auto decoded = decode(file->bytes);
  if (!decoded || file_name_of(decoded->key) != path.filename()) {
    return {EntryState::kDamaged, std::nullopt};
  }
  return {file->is_private ? EntryState::kReady : EntryState::kUntrusted, recipe_of(decoded->key)};
}

void add_permissions(const fs::path& path, fs::perms permissions) {
  std::error_code error;
  fs::permissions(path, permissions, fs::perm_options::add, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    fail("torchkeel: could not share {}: {}", path.string(), error.message());
  }
}

}  // namespace

std::string cache_key(const Source& source, std::span<const std::string> options,
                      std::string_view headers_digest, std::string_view compiler) {
  std::string key = field(compiler) + field(headers_digest) + field(source.architecture) +
                    field(source.name) + field(source.text);
  for (const std::string& option : options) key += field(option);
  return key;
}

std::string_view name_of(EntryState state) {
  return kStateWords.at(static_cast<size_t>(state)).name;
}

std::string_view describe(EntryState state) {
  return kStateWords.at(static_cast<size_t>(state)).description;
}

Cache::Cache(fs::path folder, uintmax_t limit_bytes)
    : folder_(std::move(folder)), limit_bytes_(limit_bytes) {}

fs::path Cache::default_folder() {
  if (fs::path chosen = from_environment("TORCHKEEL_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path caches = from_environment("XDG_CACHE_HOME"); caches.is_absolute()) {
    return caches / "torchkeel";
  }
  const fs::path home = from_environment("HOME");
  return home.is_absolute() ? home / ".cache" / "torchkeel" : fs::path();
}

std::optional<Binary> Cache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const fs::path path = path_of(key);
  const auto file = read_plain_file(path, kMostEntryBytes);
  if (!file || !file->is_private) return std::nullopt;
  const auto entry = decode(file->bytes);
  if (!entry || entry->key != key) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);  // Marks it as in use.
  return Binary{.cubin = {entry->cubin.begin(), entry->cubin.end()},
                .log = std::string(entry->log)};
}

EntryState Cache::state_of(std::string_view key) const {
  return folder_.empty() ? EntryState::kAbsent : inspect(path_of(key)).first;
}

void Cache::store(std::string_view key, const Binary& binary) const {
  const fs::path path = path_of(key);
  if (!folder_.empty() && write_private_file(path, encode(key, binary))) tidy(path);
}

std::vector<Entry> Cache::list() const {
  std::error_code error;
  std::vector<Entry> entries = scan(folder_, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    fail("torchkeel: could not list the kernel cache {}: {}", folder_.string(), error.message());
  }
  for (Entry& entry : entries) std::tie(entry.state, entry.recipe) = inspect(entry.path);
  return entries;
}

void Cache::share() const {
  constexpr fs::perms kRead = fs::perms::group_read | fs::perms::others_read;
  for (const Entry& entry : list()) {
    if (entry.recipe && !fs::is_symlink(entry.path)) add_permissions(entry.path, kRead);
  }
  add_permissions(folder_, kRead | fs::perms::group_exec | fs::perms::others_exec);
}

fs::path Cache::path_of(std::string_view key) const { return folder_ / file_name_of(key); }

// Taking a temporary file from a writer that still lives only makes its rename fail.
void Cache::tidy(const fs::path& written) const {
  const auto long_ago = fs::file_time_type::clock::now() - kLongestWrite;
  uintmax_t kept_bytes = 0;
  std::error_code ignored;
  for (const Entry& entry : scan(folder_, ignored)) {
    const bool is_abandoned = is_temporary(entry.path) &&
                              (entry.path.stem() == written.filename() || entry.used < long_ago);
    if (!is_abandoned) kept_bytes += entry.bytes;
    if (is_abandoned || kept_bytes > limit_bytes_) fs::remove(entry.path, ignored);
  }
}

}  // namespace keel::jit
