include(GoogleTest)

# One suite for both back ends, through the public interface alone.
add_executable(ferry-tests
  fixture.cpp
  adapters_test.cpp
  chaos_test.cpp
  columns_test.cpp
  determinism_test.cpp
  failures_test.cpp
  graphs_test.cpp
  held_rows_test.cpp
  lanes_test.cpp
  lifetime_test.cpp
  losses.cpp
  masking_test.cpp
  nodes_test.cpp
  permute_test.cpp
  proxy_test.cpp
  quantizers_test.cpp
  refusals_test.cpp
  rejoin_test.cpp
  relay_test.cpp
  scale_test.cpp
  shapes_test.cpp
  traffic_test.cpp)
target_link_libraries(ferry-tests PRIVATE ferry_harness ferry::ferry GTest::gmock GTest::gtest_main)
gtest_discover_tests(ferry-tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 900)

# Parts that the interface does not show.
add_executable(ferry-unit-tests
  unit/copy_test.cpp
  unit/courier_test.cpp
  unit/divisor_test.cpp
  unit/format_test.cpp
  unit/heap_test.cpp
  unit/idler_test.cpp
  unit/meter_test.cpp
  unit/queues_test.cpp
  unit/reference_test.cpp
  unit/rendezvous_test.cpp
  unit/setup_test.cpp
  unit/sum_test.cpp
  unit/wire_test.cpp)
if(FERRY_HAS_CUDA)
  target_sources(ferry-unit-tests PRIVATE unit/geometry_test.cpp unit/lean_test.cpp)
endif()
target_link_libraries(ferry-unit-tests PRIVATE ferry_objects ferry_harness GTest::gmock GTest::gtest_main)
gtest_discover_tests(ferry-unit-tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 900)

if(FERRY_BUILD_PROGRAMS)
  add_test(NAME Programs.Example COMMAND moe-layer)
  add_test(NAME Programs.Benchmark
           COMMAND ${CMAKE_COMMAND} -DBENCH=$<TARGET_FILE:ferry-bench> -DMPI=${MPI_CXX_FOUND} -P ${CMAKE_CURRENT_SOURCE_DIR}/bench_test.cmake)
  add_test(NAME Programs.InstalledPackage
           COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/package
                   -DCOMPILER=${CMAKE_CXX_COMPILER} -P ${CMAKE_CURRENT_SOURCE_DIR}/package/run.cmake)
endif()
