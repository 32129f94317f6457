#include "runtime/register.hpp"

#include <cstring>
#include <fstream>
#include <sstream>

#include "os/files.hpp"

namespace ferry {
namespace {

struct Entry {
  // Changes whenever this struct or the window does.
  static constexpr u64 kMagic = 0x0400'7279'7272'6566;

  u64 magic;
  i32 ranks;
  runtime::Registration registration;
};

std::string key_of(int rank) { return fmt::format("ferry-rank-{}", rank); }

Entry entry_of(const Store& store, int rank) {
  if (!store.get || !store.set) throw InvalidArgument("ferry: a replacement needs the store of its group");
  const std::optional<std::string> text = store.get(key_of(rank));
  if (!text) {
    throw InvalidArgument(fmt::format(
        "ferry: the store knows no rank {}; build the group with this store, and have it mask", rank));
  }
  Entry entry{};
  if (text->size() == sizeof entry) std::memcpy(static_cast<void*>(&entry), text->data(), sizeof entry);
  if (entry.magic != Entry::kMagic)
    throw InvalidArgument(fmt::format("ferry: the store's rank {} is not of this release of Ferry", rank));
  return entry;
}

}  // namespace

Store directory_store(const std::filesystem::path& directory) {
  const std::filesystem::path folder = std::filesystem::absolute(directory);
  return {
      .set = [folder](const std::string& key,
                      const std::string& value) { os::write_file(folder / key, value, os::Readers::owner); },
      .get = [folder](const std::string& key) -> std::optional<std::string> {
        const std::ifstream file(folder / key, std::ios::binary);
        if (!file) return std::nullopt;
        std::ostringstream text;
        text << file.rdbuf();
        return text.str();
      }};
}

Membership replacement(Store store, int rank) {
  const int ranks = entry_of(store, rank).ranks;
  return {.rank = rank, .ranks = ranks, .store = std::move(store), .replaces = true};
}

namespace runtime {

void register_rank(const Membership& membership, const Registration& registration) {
  const Entry entry{Entry::kMagic, membership.ranks, registration};
  membership.store.set(key_of(membership.rank), {reinterpret_cast<const char*>(&entry), sizeof entry});
}

std::vector<Registration> registrations(const Membership& membership) {
  std::vector<Registration> all;
  all.reserve(membership.ranks);
  for (i32 rank = 0; rank < membership.ranks; ++rank)
    all.push_back(entry_of(membership.store, rank).registration);
  return all;
}

}  // namespace runtime
}  // namespace ferry
