// Takes the place of the CUDA back end in a build without nvcc.
#include "backend/backend.hpp"

namespace ferry {

std::unique_ptr<backend::Backend> backend::make_cuda_backend(const GroupOptions& /*options*/) {
  throw SystemError("this build of Ferry has no CUDA; put nvcc on the PATH and build it again");
}

int cuda_devices() { return 0; }

}  // namespace ferry
