# The package `ferry`: its sources, the extension, the library and the benchmark, in one folder.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS binding/group.cpp binding/members.cpp binding/module.cpp binding/permute.cpp
                    binding/reporting.cpp binding/tensors.cpp)
target_link_libraries(_core PRIVATE ferry::ferry fmt::fmt)
target_compile_definitions(_core PRIVATE FERRY_VERSION="${PROJECT_VERSION}")
target_compile_options(nanobind-static PRIVATE -w)
set_target_properties(_core ferry-bench PROPERTIES INSTALL_RPATH $ORIGIN)

set(package DESTINATION ferry COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS _core ferry-bench ${package})
# A wheel holds no links, so the library goes in under the name that the loader asks for.
install(FILES $<TARGET_FILE:ferry> RENAME $<TARGET_SONAME_FILE_NAME:ferry> ${package})
install(DIRECTORY ferry/ ${package} PATTERN __pycache__ EXCLUDE)
