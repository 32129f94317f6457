# Installs Ferry into a scratch folder, and builds and runs a program that finds it there.
set(scratch ${BUILD}/package-test)
file(REMOVE_RECURSE ${scratch})
foreach(step
    "--install;${BUILD};--prefix;${scratch}/prefix"
    "-S;${SOURCE};-B;${scratch}/build;-DCMAKE_PREFIX_PATH=${scratch}/prefix;-DCMAKE_CXX_COMPILER=${COMPILER}"
    "--build;${scratch}/build")
  execute_process(COMMAND ${CMAKE_COMMAND} ${step} COMMAND_ERROR_IS_FATAL ANY)
endforeach()
execute_process(COMMAND ${scratch}/build/user COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE_RECURSE ${scratch})
