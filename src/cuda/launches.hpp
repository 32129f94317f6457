// Which kernel runs a call, and on what grid.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/backend.hpp"

namespace ferry::gpu {

class Launcher {
 public:
  // Loads every kernel on the current device. Loaded lazily, one would wait for the running ones, which may
  // be waiting for it.
  Launcher(const cudaDeviceProp& properties, bool force_vector_copies);

  void launch(backend::AnyCall call, const backend::Target& target) const;
  void launch(backend::LocalCall call, Stream stream) const;

 private:
  void scatter(const core::ScatterCall& call, Stream stream) const;

  i32 sms_;
  i32 shared_bytes_;
  bool has_clusters_ = false;
  bool hopper_ = false;  // the code has bulk copies, and kernels that start before the last has ended
};

}  // namespace ferry::gpu
