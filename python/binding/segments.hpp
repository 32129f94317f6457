// The pool as the source of a `torch.cuda.MemPool`'s segments. torch calls these two through C pointers.
#pragma once

#include <map>
#include <mutex>

#include "ferry/group.hpp"

namespace ferry::python {

class Segments {
 public:
  // Names the group that this thread's next segments come from, since torch passes no context.
  static void take_from(const std::shared_ptr<Group>& group) { source() = group; }

  static void* allocate(std::size_t bytes, int /*device*/, Stream stream) noexcept {
    try {
      Group* const group = source().lock().get();  // the caller of torch holds it
      if (group == nullptr) return nullptr;
      Array array = group->allocate(Type::byte, 1, static_cast<std::int64_t>(bytes), stream);
      const std::lock_guard lock(lent().mutex);
      return lent().arrays.emplace(array.data, std::move(array.storage)).first->first;
    } catch (const std::exception&) {
      return nullptr;  // torch raises its own error
    }
  }

  static void free(void* data, std::size_t /*bytes*/, int /*device*/, Stream /*stream*/) noexcept {
    const std::lock_guard lock(lent().mutex);
    lent().arrays.erase(data);
  }

 private:
  struct Lent {
    std::mutex mutex;
    std::map<void*, std::shared_ptr<void>> arrays;
  };

  static std::weak_ptr<Group>& source() {
    thread_local std::weak_ptr<Group> group;
    return group;
  }

  // Never destroyed: torch may free a segment while the process exits.
  static Lent& lent() {
    static Lent& lent = *new Lent;
    return lent;
  }
};

}  // namespace ferry::python
