// Scales on the host: what a quantizer makes, and how received ones are stored.
#pragma once

#include "runtime/arguments.hpp"

namespace ferry::runtime {

// Throws an `Objection` unless the quantizer's arguments go together.
core::Quantization quantization_of(const Tokens& tokens);

// The array that holds `columns` scales of `type` for each row of `route`, with no memory yet.
class ScaleLayout {
 public:
  ScaleLayout(const Route& route, ScaleOrder order, Type type, i64 columns);

  [[nodiscard]] const View& array() const { return array_; }
  [[nodiscard]] core::ScaleOutput at(void* data) const;

 private:
  View array_;
  core::ScaleOutput output_;
};

}  // namespace ferry::runtime
