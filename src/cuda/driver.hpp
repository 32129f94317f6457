// Calls into CUDA: errors as exceptions, and the driver's virtual-memory functions, looked up at run time.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>

namespace ferry::gpu {

void check(cudaError_t error, std::string_view action);

struct Driver {
  Driver();
  void check(CUresult result, std::string_view action) const;

  decltype(&cuGetErrorString) error_string = nullptr;
  decltype(&cuMemAddressReserve) reserve = nullptr;
  decltype(&cuMemAddressFree) unreserve = nullptr;
  decltype(&cuMemCreate) create = nullptr;
  decltype(&cuMemRelease) release = nullptr;
  decltype(&cuMemMap) map = nullptr;
  decltype(&cuMemUnmap) unmap = nullptr;
  decltype(&cuMemSetAccess) set_access = nullptr;
  decltype(&cuMemExportToShareableHandle) export_handle = nullptr;
  decltype(&cuMemImportFromShareableHandle) import_handle = nullptr;
};

// For its lifetime, makes a device current and lets this thread manage memory while a stream is captured.
class OnDevice {
 public:
  enum class Capture : bool { strict, relaxed };

  explicit OnDevice(int ordinal, Capture capture = Capture::relaxed) noexcept;
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  int ordinal_;
  int previous_ = 0;
  cudaStreamCaptureMode mode_;
};

}  // namespace ferry::gpu
