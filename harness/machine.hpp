// One rank's device as a program sees it: ordinary memory, a stream, graphs and a clock. The same code then
// drives a CPU group and a GPU group.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ferry/ferry.hpp"

namespace ferry::harness {

class Machine {
 public:
  // Ranks take the GPUs in turn.
  static std::unique_ptr<Machine> open(Device device, int rank);

  Machine() = default;
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  virtual ~Machine() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  // Options for a group on this device.
  [[nodiscard]] virtual GroupOptions options() const = 0;
  [[nodiscard]] virtual Stream stream() const = 0;

  // What is in use on the GPU by any process. On a CPU, the shared memory that this process has mapped.
  [[nodiscard]] virtual std::size_t memory_in_use() const = 0;

  // Memory outside any pool, to be freed before the machine is.
  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  // These wait for the stream first.
  virtual void write(void* to, std::span<const std::byte> from) = 0;
  // The result is good until the next read.
  [[nodiscard]] virtual std::span<const std::byte> read(const void* from, std::size_t bytes) = 0;
  // These go in the stream.
  virtual void fill(void* to, std::byte value, std::size_t bytes) = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void synchronize() = 0;

  // Captures `work` as a graph, and returns what replays it. A CPU just does the work again.
  [[nodiscard]] virtual std::function<void()> capture(const std::function<void()>& work) = 0;
  // The seconds that the device takes over `work`.
  [[nodiscard]] virtual double time(const std::function<void()>& work) = 0;

  Array array(Type type, std::int64_t rows, std::int64_t columns) {
    const std::shared_ptr<void> storage =
        rows * columns == 0 ? nullptr : allocate(rows * columns * size_of(type));
    return {{storage.get(), type, rows, columns}, storage};
  }

  template <class T>
  Array upload(const std::vector<T>& values, Type type, std::int64_t rows, std::int64_t columns) {
    Array result = array(type, rows, columns);
    if (!values.empty()) write(result.data, std::as_bytes(std::span(values)));
    return result;
  }

  // All of a dense array.
  template <class T>
  std::vector<T> download(const ConstView& view) {
    std::vector<T> values(view.rows * view.row_stride * size_of(view.type) / sizeof(T));
    if (!values.empty())
      std::memcpy(values.data(), read(view.data, values.size() * sizeof(T)).data(),
                  values.size() * sizeof(T));
    return values;
  }
};

std::unique_ptr<Machine> open_cuda_machine(int rank);

}  // namespace ferry::harness
