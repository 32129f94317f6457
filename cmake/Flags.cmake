# Warnings and sanitizers, for Ferry's own targets.
set(flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
# The bits of a sum must not depend on what the compiler chooses to fuse.
list(APPEND flags -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # Otherwise a prefetch for writing only reads the line, and the store must still take it from the peer's core.
  list(APPEND flags -mprfchw)
endif()
if(FERRY_WERROR)
  list(APPEND flags -Werror)
endif()
if(FERRY_SANITIZE)
  list(APPEND flags -fsanitize=${FERRY_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${FERRY_SANITIZE})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # ThreadSanitizer ignores fences. Ours only wake sleepers, and order no data.
    list(APPEND flags -Wno-tsan)
  endif()
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
