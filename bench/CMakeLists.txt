add_library(ferry_workload STATIC recording.cpp workload.cpp)
target_link_libraries(ferry_workload PUBLIC ferry_harness ferry::ferry CLI11::CLI11 nlohmann_json::nlohmann_json)

add_executable(ferry-bench main.cpp baseline.cpp measure.cpp report.cpp)
target_link_libraries(ferry-bench PRIVATE ferry_workload)

# It reaches below the interface.
add_executable(ferry-bench-wire wire_main.cpp)
target_link_libraries(ferry-bench-wire PRIVATE ferry_objects)
add_dependencies(ferry-bench ferry-bench-wire)

add_executable(ferry-bench-scale scale_main.cpp)
target_link_libraries(ferry-bench-scale PRIVATE ferry_harness ferry::ferry)

# A program of its own, so that ferry-bench runs where MPI is not installed.
if(MPI_CXX_FOUND)
  add_executable(ferry-bench-mpi mpi_main.cpp)
  target_link_libraries(ferry-bench-mpi PRIVATE ferry_workload MPI::MPI_CXX)
  add_dependencies(ferry-bench ferry-bench-mpi)
endif()
