# The tests of the parts link these objects. Everything else links the shared library.
add_library(ferry_objects OBJECT
  cpu/backend.cpp
  cpu/copy.cpp
  cpu/sum.cpp
  net/channel.cpp
  net/endpoint.cpp
  net/library.cpp
  net/line.cpp
  net/proxy.cpp
  os/socket.cpp
  runtime/arguments.cpp
  runtime/combine.cpp
  runtime/count.cpp
  runtime/courier.cpp
  runtime/dispatch.cpp
  runtime/door.cpp
  runtime/engine.cpp
  runtime/fabric.cpp
  runtime/group.cpp
  runtime/heap.cpp
  runtime/messages.cpp
  runtime/network.cpp
  runtime/permute.cpp
  runtime/pool.cpp
  runtime/recorder.cpp
  runtime/register.cpp
  runtime/rejoin.cpp
  runtime/rendezvous.cpp
  runtime/roll.cpp
  runtime/roster.cpp
  runtime/routes.cpp
  runtime/scales.cpp
  runtime/timeouts.cpp
  runtime/turn.cpp
  runtime/watchdog.cpp)
# Highway includes these again for each instruction set.
set_source_files_properties(cpu/copy.cpp cpu/sum.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(ferry_objects PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferry_objects PUBLIC fmt::fmt hwy::hwy nlohmann_json::nlohmann_json Threads::Threads
                                           fabric_headers ${CMAKE_DL_LIBS})
set_target_properties(ferry_objects PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden
                                               VISIBILITY_INLINES_HIDDEN ON)

if(FERRY_HAS_CUDA)
  target_sources(ferry_objects PRIVATE
    cuda/backend.cpp
    cuda/combine.cu
    cuda/dispatch.cu
    cuda/driver.cpp
    cuda/geometry.cpp
    cuda/launches.cpp
    cuda/lean.cu
    cuda/permute.cu
    cuda/regions.cpp
    cuda/rowless.cu
    cuda/streams.cpp
    cuda/thrifty.cu
    cuda/unmasked.cu)
  # The static runtime loads the driver when it is first used, so the library also runs where there is none.
  target_link_libraries(ferry_objects PUBLIC CUDA::cudart_static)
  target_compile_options(ferry_objects PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr;-lineinfo;$<$<BOOL:${FERRY_WERROR}>:-Werror=all-warnings>>")
else()
  target_sources(ferry_objects PRIVATE cuda/absent.cpp)
endif()

add_library(ferry SHARED)
add_library(ferry::ferry ALIAS ferry)
target_link_libraries(ferry PRIVATE ferry_objects)
target_include_directories(ferry PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(ferry INTERFACE cxx_std_20)
target_link_options(ferry PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(ferry PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
