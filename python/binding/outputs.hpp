// Makes a tensor for each array that a dispatch asks for.
#pragma once

#include "group.hpp"
#include "waiting.hpp"

namespace ferry::python {

class OutputMaker {
 public:
  OutputMaker(const Torch& torch, const TokenArguments& arguments, const Tokens& tokens,
              const OutputArguments& outputs, bool expects_rows)
      : torch_(torch),
        arguments_(arguments),
        tokens_(tokens),
        outputs_(outputs),
        expects_rows_(expects_rows) {
    made_.fill(nb::none());
  }

  // The tensors own the memory, and whoever makes the call keeps them.
  Allocator allocator() {
    return [this](std::size_t bytes, Part part, const Route& route) {
      void* const data = part == Part::table && joined_table_ != nullptr ? joined_table_ : with_gil([&] {
        if (part == Part::origins) start_over();
        try {
          return supply(bytes, part, route);
        } catch (const nb::python_error& error) {
          if (!guessed_ || !error.matches(PyExc_RuntimeError)) throw;
          start_over();  // The call may need less.
          throw std::bad_alloc();
        }
      });
      return std::shared_ptr<void>(std::shared_ptr<void>(), data);
    };
  }

  // Cuts the outputs that were made for `Outputs::expected_rows` down to the route's.
  void trim(const Route& route) {
    if (!guessed_) return;
    for (const Part part : kSizedByCounts) {
      if (at(part).is_none()) continue;
      const Form form = form_of(part, route.origins.rows, route);
      if (part == Part::scales && outputs_.scale_order == ScaleOrder::column_major) {
        at(part).attr("as_strided_")(form.sizes, form.strides);
      } else {
        at(part).attr("resize_")(*form.sizes);  // which is quicker
      }
    }
  }

  [[nodiscard]] nb::object operator[](Part part) { return at(part); }

 private:
  static constexpr std::array kSizedByCounts{Part::origins, Part::rows, Part::scales, Part::experts,
                                             Part::weights};

  static int origin_words(const Route& route) { return route.picks + 2; }

  nb::object& at(Part part) { return made_.at(static_cast<int>(part)); }

  // The origins come first. If they come again, the expected outputs have not suited.
  void start_over() {
    guessed_ = std::exchange(expects_rows_, false);
    for (const Part part : kSizedByCounts) at(part) = nb::none();
    if (raised_in_callback()) std::rethrow_exception(raised_in_callback());
  }

  void* supply(std::size_t bytes, Part part, const Route& route) {
    if (part == Part::origins && outputs_.joined_route && route.table.data == nullptr)
      return join(bytes, route);
    if (part == Part::origins && joined_table_ != nullptr)
      at(Part::table).attr("resize_")(route.table_words());
    const auto tokens = static_cast<std::int64_t>(bytes / sizeof(std::int32_t)) / origin_words(route);
    return keep(part, make(part, form_of(part, tokens, route), dtype_of(part, route)));
  }

  void* keep(Part part, const nb::object& tensor) {
    at(part) = tensor;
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

  [[nodiscard]] nb::object make(Part part, const Form& form, nb::handle dtype) const {
    const bool ordinary = part != Part::rows || outputs_.make_rows.is_none();
    return ordinary ? torch_.empty(form, dtype) : outputs_.make_rows(form.sizes, form.strides, dtype);
  }

  [[nodiscard]] nb::object dtype_of(Part part, const Route& route) const {
    if (part == Part::rows)
      return casts() ? nb::borrow(torch_.dtype_of(tokens_.quantizer)) : torch_.dtype_of(arguments_.x);
    if (part == Part::scales && !casts()) return torch_.dtype_of(arguments_.scales);
    const bool packed = tokens_.quantizer == Quantizer::fp8_ue8m0 || tokens_.quantizer == Quantizer::nvfp4;
    Type type = Type::int32;
    if (part == Part::weights || (part == Part::scales && !packed)) type = Type::float32;
    if (part == Part::experts && route.layout == Layout::compact) type = route.id_type;
    return nb::borrow(torch_.dtype_of(type));
  }

  [[nodiscard]] Form form_of(Part part, std::int64_t tokens_received, const Route& route) const {
    switch (part) {
      case Part::table:
        return Form::dense(route.table_words());
      case Part::origins:
        return Form::dense(tokens_received, origin_words(route));
      case Part::rows:
        return by_row(route, tokens_.received_columns());
      case Part::scales:
        return form_of_scales(route);
      case Part::experts:
      case Part::weights:
        break;
    }
    return route.layout == Layout::compact ? by_row(route, route.picks) : by_row(route);
  }

  [[nodiscard]] Form form_of_scales(const Route& route) const {
    const std::int64_t columns = tokens_.received_scale_columns();
    const bool slabs = route.layout == Layout::slabs;
    const std::int64_t rows = slabs ? route.slab_rows : route.rows;
    if (outputs_.scale_order == ScaleOrder::tiled) {
      const std::int64_t tiles = (rows + 127) / 128;
      return slabs ? Form::dense(route.local_experts, tiles, columns, 32, 4)
                   : Form::dense(tiles, columns, 32, 4);
    }
    Form form = by_row(route, columns);
    if (const std::int64_t stride = (rows + 3) / 4 * 4; outputs_.scale_order == ScaleOrder::column_major)
      form.strides = slabs ? nb::make_tuple(columns * stride, 1, stride) : nb::make_tuple(1, stride);
    return form;
  }

  [[nodiscard]] bool casts() const { return tokens_.quantizer != Quantizer::none; }

  static Form by_row(const Route& route, auto... columns) {
    return route.layout == Layout::slabs ? Form::dense(route.local_experts, route.slab_rows, columns...)
                                         : Form::dense(route.rows, columns...);
  }

  const Torch& torch_;
  const TokenArguments& arguments_;
  const Tokens& tokens_;
  const OutputArguments& outputs_;
  bool expects_rows_;     // and has yet to make the outputs for them
  bool guessed_ = false;  // the outputs are those
  std::array<nb::object, static_cast<std::size_t>(Part::weights) + 1> made_;
  void* joined_table_ = nullptr;
};

}  // namespace ferry::python
