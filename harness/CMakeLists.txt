# What the tests, the benchmark and the example share. It sees only Ferry's public headers.
add_library(ferry_harness STATIC dispatch_check.cpp launch.cpp machine.cpp model.cpp trial.cpp)
target_include_directories(ferry_harness PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(ferry_harness PUBLIC fmt::fmt Threads::Threads)
if(FERRY_HAS_CUDA)
  target_sources(ferry_harness PRIVATE cuda_machine.cpp)
  target_compile_definitions(ferry_harness PUBLIC FERRY_HAS_CUDA)
  target_link_libraries(ferry_harness PUBLIC CUDA::cudart_static)
endif()
