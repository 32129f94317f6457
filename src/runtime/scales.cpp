#include "runtime/scales.hpp"

#include "runtime/messages.hpp"

namespace ferry {
namespace {

core::Quantization unchecked_quantization(const Tokens& tokens) {
  const int usual = tokens.quantizer == Quantizer::nvfp4 ? 16 : 128;
  const int group = tokens.scale_group == 0 ? usual : std::max(tokens.scale_group, 0);
  return {tokens.quantizer, static_cast<u8>(tokens.quantizer == Quantizer::none ? 0 : group)};
}

}  // namespace

i64 Tokens::received_columns() const {
  return ceil_div<i64>(rows.columns, unchecked_quantization(*this).elements_a_byte());
}

i64 Tokens::received_scale_columns() const {
  if (quantizer == Quantizer::none) return scales ? scales->columns : 0;
  return unchecked_quantization(*this).words_for(static_cast<i32>(rows.columns));
}

namespace runtime {

core::Quantization quantization_of(const Tokens& tokens) {
  check_range("quantizer", static_cast<i64>(tokens.quantizer), 0, static_cast<i64>(Quantizer::nvfp4));
  const bool fp4 = tokens.quantizer == Quantizer::nvfp4;
  const int group = tokens.scale_group;
  if (tokens.global_scale && !fp4) throw Objection("passed a global scale, which only NVFP4 takes");
  if (tokens.quantizer == Quantizer::none) {
    if (group != 0) throw Objection("passed a scale_group, and no quantizer");
  } else if (tokens.scales) {
    throw Objection("passed scales, and a quantizer that makes its own");
  } else if (group != 0 && (fp4 ? group != 16 : group != 128 && group != 32 && group != kWholeRow)) {
    throw Objection("passed {} for scale_group; expected {}", group, fp4 ? "16" : "128, 32 or the whole row");
  }
  return unchecked_quantization(tokens);
}

ScaleLayout::ScaleLayout(const Route& route, ScaleOrder order, Type type, i64 columns) {
  check_range("scale_order", static_cast<i64>(order), 0, static_cast<i64>(ScaleOrder::tiled));
  const i64 size = size_of(type);
  if (order == ScaleOrder::row_major) {
    array_ = {nullptr, type, route.rows, columns};
    output_ = {strided(array_)};
    return;
  }
  output_.order = order;
  const bool slabs = route.layout == Layout::slabs;
  const i64 runs = slabs ? route.local_experts : 1;
  const i64 rows = slabs ? route.slab_rows : route.rows;
  if (slabs) output_.slab_rows = core::Divisor(route.slab_rows);
  if (order == ScaleOrder::column_major) {
    const i64 stride = core::ScaleOutput::column_length(rows);
    array_ = {nullptr, type, runs * columns, rows, stride};
    output_.scales = {nullptr, size, stride * size};
    output_.slab_stride = columns * stride * size;
    return;
  }
  if (size != 4)
    throw Objection("asked for tiled scales of type {}; pack them four to an int32", name_of(type));
  constexpr i64 kTile = core::ScaleOutput::kTileRows;
  const i64 tiles = ceil_div(rows, kTile);
  array_ = {nullptr, type, runs * tiles * columns, kTile};
  output_.scales = {nullptr, columns * kTile * size, kTile * size};
  output_.slab_stride = tiles * output_.scales.row_stride;
}

core::ScaleOutput ScaleLayout::at(void* data) const {
  core::ScaleOutput output = output_;
  output.scales.data = static_cast<byte*>(data);
  return output;
}

}  // namespace runtime
}  // namespace ferry
