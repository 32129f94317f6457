// Makes a tensor for each array that a dispatch asks for.
#pragma once

#include "group.hpp"
#include "waiting.hpp"

namespace ferry::python {

class OutputMaker {
 public:
  OutputMaker(const Torch& torch, const TokenArguments& arguments, const Tokens& tokens,
              const OutputArguments& outputs)
      : torch_(torch), arguments_(arguments), tokens_(tokens), outputs_(outputs) {}

  // The tensors own the memory, and whoever makes the call keeps them.
  Allocator allocator() {
    return [this](std::size_t bytes, Part part, const Route& route) {
      void* const data = part == Part::table && joined_table_ != nullptr ? joined_table_ : with_gil([&] {
        const bool joins = outputs_.joined_route && part == Part::origins && route.table.data == nullptr;
        return joins ? join(bytes, route) : keep(part, make(bytes, part, route));
      });
      return std::shared_ptr<void>(std::shared_ptr<void>(), data);
    };
  }

  [[nodiscard]] nb::object operator[](Part part) const {
    const nb::object& tensor = made_.at(static_cast<int>(part));
    return tensor.is_valid() ? tensor : nb::none();
  }

 private:
  void* keep(Part part, const nb::object& tensor) {
    made_.at(static_cast<int>(part)) = tensor;
    if (outputs_.zeroed && (part == Part::rows || part == Part::scales || part == Part::weights))
      tensor.attr("zero_")();
    return torch_.data_of(tensor);
  }

  // Makes one tensor for the table and the origins, and returns where those start.
  void* join(std::size_t origin_bytes, const Route& route) {
    const std::int64_t words = route.table_words();
    const Form both = Form::dense(words + static_cast<std::int64_t>(origin_bytes / sizeof(std::int32_t)));
    joined_table_ = keep(Part::table, torch_.empty(both, torch_.dtype_of(Type::int32)));
    return static_cast<std::int32_t*>(joined_table_) + words;
  }

  [[nodiscard]] nb::object make(std::size_t bytes, Part part, const Route& route) const {
    const nb::handle int32 = torch_.dtype_of(Type::int32);
    const bool compact = route.layout == Layout::compact;
    const auto labels = [&] { return compact ? form_of(route, route.picks) : form_of(route); };
    switch (part) {
      case Part::table:
        return torch_.empty(Form::dense(route.table_words()), int32);
      case Part::origins:
        return torch_.empty(
            Form::dense(static_cast<std::int64_t>(bytes / sizeof(std::int32_t)) / (route.picks + 2),
                        route.picks + 2),
            int32);
      case Part::rows:
        return make_rows(route);
      case Part::scales:
        return make_scales(route);
      case Part::experts:
        return torch_.empty(labels(), compact ? torch_.dtype_of(route.id_type) : int32);
      case Part::weights:
        break;
    }
    return torch_.empty(labels(), torch_.dtype_of(Type::float32));
  }

  [[nodiscard]] nb::object make_rows(const Route& route) const {
    const nb::object dtype =
        casts() ? nb::borrow(torch_.dtype_of(tokens_.quantizer)) : torch_.dtype_of(arguments_.x);
    const Form form = form_of(route, tokens_.received_columns());
    return outputs_.make_rows.is_none() ? torch_.empty(form, dtype)
                                        : outputs_.make_rows(form.sizes, form.strides, dtype);
  }

  [[nodiscard]] nb::object make_scales(const Route& route) const {
    const bool packed = tokens_.quantizer == Quantizer::fp8_ue8m0 || tokens_.quantizer == Quantizer::nvfp4;
    const nb::object dtype = casts() ? nb::borrow(torch_.dtype_of(packed ? Type::int32 : Type::float32))
                                     : torch_.dtype_of(arguments_.scales);
    const std::int64_t columns = tokens_.received_scale_columns();
    const bool slabs = route.layout == Layout::slabs;
    const std::int64_t rows = slabs ? route.slab_rows : route.rows;
    if (outputs_.scale_order == ScaleOrder::tiled) {
      const std::int64_t tiles = (rows + 127) / 128;
      return torch_.empty(slabs ? Form::dense(route.local_experts, tiles, columns, 32, 4)
                                : Form::dense(tiles, columns, 32, 4),
                          dtype);
    }
    Form form = form_of(route, columns);
    if (const std::int64_t stride = (rows + 3) / 4 * 4; outputs_.scale_order == ScaleOrder::column_major)
      form.strides = slabs ? nb::make_tuple(columns * stride, 1, stride) : nb::make_tuple(1, stride);
    return torch_.empty(form, dtype);
  }

  [[nodiscard]] bool casts() const { return tokens_.quantizer != Quantizer::none; }

  static Form form_of(const Route& route, auto... columns) {
    return route.layout == Layout::slabs ? Form::dense(route.local_experts, route.slab_rows, columns...)
                                         : Form::dense(route.rows, columns...);
  }

  const Torch& torch_;
  const TokenArguments& arguments_;
  const Tokens& tokens_;
  const OutputArguments& outputs_;
  std::array<nb::object, static_cast<int>(Part::weights) + 1> made_;
  void* joined_table_ = nullptr;
};

}  // namespace ferry::python
