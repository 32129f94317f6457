#include "net/library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <rdma/fi_errno.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <mutex>
#include <set>
#include <span>

#include "ferry/error.hpp"

namespace ferry::net {
namespace {

// The others either do not leave a machine, or are for testing libfabric.
constexpr std::array<std::string_view, 3> kProviders{"efa", "verbs", "tcp"};

// Some providers' libraries take these over as they load, Ctrl-C among them.
class KeptSignals {
 public:
  KeptSignals() {
    for (std::size_t i = 0; i < kSignals.size(); ++i) ::sigaction(kSignals.at(i), nullptr, &actions_.at(i));
  }
  KeptSignals(const KeptSignals&) = delete;
  KeptSignals& operator=(const KeptSignals&) = delete;
  ~KeptSignals() {
    for (std::size_t i = 0; i < kSignals.size(); ++i) ::sigaction(kSignals.at(i), &actions_.at(i), nullptr);
  }

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT};
  std::array<struct sigaction, kSignals.size()> actions_{};
};

Library load() {
  const KeptSignals kept;
  void* const handle = ::dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text by thread
    throw SystemError(fmt::format("cannot load libfabric ({}); install it", ::dlerror()));
  }
  Library library;
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(::dlsym(handle, name));
    if (function == nullptr) throw SystemError(fmt::format("libfabric has no {}", name));
  };
  find(library.getinfo, "fi_getinfo");
  find(library.dupinfo, "fi_dupinfo");
  find(library.freeinfo, "fi_freeinfo");
  find(library.fabric, "fi_fabric");
  find(library.strerror, "fi_strerror");
  return library;
}

std::shared_ptr<fi_info> own(fi_info* info) {
  if (info == nullptr) throw std::bad_alloc();
  return {info, Library::get().freeinfo};
}

// It asks for no order between writes, and lists every mode that a provider may insist on.
std::shared_ptr<fi_info> hints(bool for_gpus) {
  std::shared_ptr<fi_info> hints = own(Library::get().dupinfo(nullptr));
  hints->caps = FI_MSG | FI_RMA | FI_WRITE | FI_REMOTE_WRITE | FI_REMOTE_COMM;
  hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;  // the proxy polls, and needs no second thread
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->cq_data_size = sizeof(std::uint32_t);
  hints->domain_attr->mr_mode =
      FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
  if (!for_gpus) return hints;
  hints->caps |= FI_HMEM;
  hints->domain_attr->mr_mode |= FI_MR_HMEM;
  return hints;
}

Card card_of(const fi_info& info) {
  const std::string_view layers = info.fabric_attr->prov_name;  // as in "verbs;ofi_rxm"
  Card card{std::string(layers.substr(0, layers.find(';'))),
            info.domain_attr->name,
            {},
            own(Library::get().dupinfo(&info))};
  if (card.provider == "net") card.provider = "tcp";  // its name in 1.17
  if (info.nic != nullptr && info.nic->bus_attr != nullptr && info.nic->bus_attr->bus_type == FI_BUS_PCI) {
    const fi_pci_attr& pci = info.nic->bus_attr->attr.pci;
    card.pci =
        fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain_id, pci.bus_id, pci.device_id, pci.function_id);
  }
  return card;
}

// An interface comes once for each of its addresses, and each stack of providers. A layer on top brings tens
// of MiB of buffers for messages, and an address of IPv4 is the likeliest to be routed.
auto drawbacks_of(const Card& card) {
  const std::string_view layers = card.info->fabric_attr->prov_name;
  return std::tuple(std::ranges::find(kProviders, card.provider), layers.find(';') != std::string_view::npos,
                    card.info->addr_format == FI_SOCKADDR_IN6, card.listed);
}

std::vector<Card> list_cards(bool for_gpus) {
  const Library& library = Library::get();
  fi_info* found = nullptr;
  const int result = library.getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, hints(for_gpus).get(), &found);
  if (result == -FI_ENODATA || (result < 0 && for_gpus)) return {};
  library.check(result, "list the network cards with libfabric 1.17 or later");
  const std::shared_ptr<fi_info> list = own(found);

  std::vector<Card> all;
  for (const fi_info* info = list.get(); info != nullptr; info = info->next) {
    all.push_back(card_of(*info));
    all.back().listed = all.size();
  }
  std::erase_if(all, [](const Card& card) {
    // Datagrams under rxd only stand in for RDMA, and an endpoint with no address would listen everywhere.
    const bool emulated = std::string_view(card.info->fabric_attr->prov_name).ends_with("rxd");
    const bool unbound =
        card.provider == "tcp" && (card.info->src_addr == nullptr || card.interface == "net");
    return emulated || unbound || std::ranges::count(kProviders, card.provider) == 0;
  });
  std::ranges::sort(all, {}, drawbacks_of);
  std::set<std::pair<std::string, std::string>> seen;
  std::erase_if(all, [&](const Card& card) { return !seen.emplace(card.provider, card.interface).second; });
  return all;
}

// The bridges that a card shares with a device, as sysfs nests them.
std::ptrdiff_t nearness(const Card& card, const std::string& device) {
  std::error_code missing;
  const auto place = [&](const std::string& path) { return std::filesystem::canonical(path, missing); };
  const std::filesystem::path ours = place("/sys/bus/pci/devices/" + device);
  const std::filesystem::path theirs =
      place(card.pci.empty() ? "/sys/class/net/" + card.interface : "/sys/bus/pci/devices/" + card.pci);
  return std::distance(ours.begin(), std::ranges::mismatch(ours, theirs).in1);
}

template <class Name>
[[noreturn]] void throw_absent(const std::string& what, const std::vector<Card>& choices, Name name) {
  std::set<std::string> names;
  for (const Card& card : choices) names.insert(card.*name);
  throw SystemError(fmt::format("libfabric has no {}; it has {}", what,
                                names.empty() ? "none" : fmt::format("{}", fmt::join(names, ", "))));
}

}  // namespace

const Library& Library::get() {
  static const Library library = load();
  return library;
}

void Library::check(ssize_t result, std::string_view action) const {
  if (result < 0)
    throw SystemError(fmt::format("cannot {}: {}", action, strerror(static_cast<int>(-result))));
}

std::vector<Card> cards() {
  static std::mutex first_call;  // which sets the providers up, and is not safe beside another
  const std::lock_guard lock(first_call);
  std::vector<Card> all = list_cards(false);
  // A socket cannot reach a GPU's memory, whatever a layer on top of it claims.
  const std::span rdma(all.begin(), std::ranges::find(all, "tcp", &Card::provider));  // tcp is listed last
  if (rdma.empty()) return all;
  for (const Card& direct : list_cards(true)) {
    for (Card& card : rdma) {
      if (card.provider == direct.provider && card.interface == direct.interface)
        card.info_for_gpus = direct.info;
    }
  }
  return all;
}

Card choose(const std::vector<Card>& all, const Wishes& wishes) {
  std::vector<Card> left = all;
  std::erase_if(
      left, [&](const Card& card) { return !wishes.provider.empty() && card.provider != wishes.provider; });
  if (left.empty())
    throw_absent(wishes.provider.empty() ? "usable provider" : "provider " + wishes.provider, all,
                 &Card::provider);

  const std::vector<Card> offered = left;
  std::erase_if(left, [&](const Card& card) {
    if (!wishes.interface.empty()) return card.interface != wishes.interface;
    return card.provider == "tcp" && (card.interface == "lo") != wishes.one_machine;
  });
  if (left.empty()) {
    throw_absent(
        wishes.interface.empty() ? "interface that reaches the other nodes" : "interface " + wishes.interface,
        offered, &Card::interface);
  }

  const std::string provider = left.front().provider;
  std::erase_if(left, [&](const Card& card) { return card.provider != provider; });
  // Without a GPU there is nothing to be near, and any further interface may be a bridge of the host's own.
  if (wishes.device.empty() && provider == "tcp") return left.front();
  std::ptrdiff_t nearest = 0;
  for (const Card& card : left) nearest = std::max(nearest, nearness(card, wishes.device));
  std::erase_if(left, [&](const Card& card) { return nearness(card, wishes.device) < nearest; });
  return left[provider == "tcp" ? 0 : wishes.turn % left.size()];
}

}  // namespace ferry::net
