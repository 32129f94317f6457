add_executable(moe-layer moe_layer.cpp)
target_link_libraries(moe-layer PRIVATE ferry_harness ferry::ferry)
