// torch's tensors, read through DLPack and made through Python. So the extension needs no libtorch, and one
// build serves every version.
#pragma once

#include <fmt/format.h>
#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <bit>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>

#include "exchange.hpp"
#include "ferry/group.hpp"

namespace ferry::python {

namespace nb = nanobind;

inline Stream stream_at(std::uintptr_t address) { return std::bit_cast<Stream>(address); }

// What is wrong with an argument, in words that follow "rank N".
class Complaint : public std::runtime_error {
 public:
  template <class... Args>
  explicit Complaint(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

inline constexpr std::initializer_list<Type> kSummable{Type::bfloat16, Type::float16, Type::float32};
inline constexpr std::initializer_list<Type> kIntegers{Type::int64, Type::int32};

// The default options, on a torch device.
GroupOptions options_on(nb::handle device);

// What an argument must be.
struct Wanted {
  const char* name;
  int dimensions = 2;                                    // 1: a column
  std::initializer_list<Type> types = {};                // none: any, and `byte` stands for bool
  std::optional<std::int64_t> slab_rows = std::nullopt;  // if set, the rows are two dimensions
};

// The sizes and strides of a tensor to be made, as tuples.
struct Form {
  nb::tuple sizes;
  nb::tuple strides;

  template <class... Sizes>
  static Form dense(Sizes... sizes) {
    std::array<std::int64_t, sizeof...(Sizes)> strides{sizes...};
    std::int64_t stride = 1;
    for (auto size = strides.rbegin(); size != strides.rend(); ++size)
      stride *= std::max<std::int64_t>(std::exchange(*size, stride), 1);
    return {nb::make_tuple(sizes...),
            std::apply([](auto... each) { return nb::make_tuple(each...); }, strides)};
  }
};

class Torch {
 public:
  // What the caller calls the arguments, where it has other words for them.
  using Names = std::map<std::string, std::string, std::less<>>;

  Torch(nb::object device, Names names);

  [[nodiscard]] View view(nb::handle tensor, const Wanted& wanted) const;
  [[nodiscard]] std::optional<View> optional_view(nb::handle tensor, const Wanted& wanted) const;
  [[nodiscard]] std::int64_t integer(nb::handle value, const char* name) const;
  [[nodiscard]] int small_integer(nb::handle value, const char* name) const;

  [[nodiscard]] nb::object empty(const Form& form, nb::handle dtype) const;

  [[nodiscard]] void* data_of(nb::handle tensor) const { return exchange_.describe(tensor).data; }
  [[nodiscard]] nb::object dtype_of(nb::handle tensor) const { return tensor.attr(dtype_); }
  [[nodiscard]] nb::handle dtype_of(Type type) const { return dtypes_.at(static_cast<int>(type)); }
  [[nodiscard]] nb::handle dtype_of(Quantizer quantizer) const {
    return quantizer == Quantizer::nvfp4 ? uint8_ : fp8_;
  }

 private:
  [[nodiscard]] const char* name_of(const char* name) const;
  [[nodiscard]] Description describe(nb::handle tensor, const char* name) const;
  [[nodiscard]] Type type_of(nb::handle tensor, const Wanted& wanted) const;

  nb::object device_;
  nb::dlpack::device place_;
  Names names_;
  nb::module_ torch_ = nb::module_::import_("torch");
  nb::object tensor_ = torch_.attr("Tensor");
  Exchange exchange_{tensor_};
  nb::object empty_strided_ = torch_.attr("empty_strided");  // a third quicker than `empty`
  nb::object fp8_ = torch_.attr("float8_e4m3fn");
  nb::object uint8_ = torch_.attr("uint8");
  std::array<nb::object, 6> dtypes_;  // by `Type`
  nb::object dtype_, keywords_;       // interned
};

}  // namespace ferry::python
