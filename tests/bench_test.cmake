# Runs ferry-bench at small sizes, and checks what it reports: never how fast it was.
function(bench)
  execute_process(COMMAND ${BENCH} --json --calls 1 --runs 1 ${ARGN} OUTPUT_VARIABLE json COMMAND_ERROR_IS_FATAL ANY)
  set(json "${json}" PARENT_SCOPE)
endfunction()

function(expect value)
  string(JSON found GET "${json}" ${ARGN})
  if(NOT found STREQUAL value)
    message(FATAL_ERROR "${ARGN} is ${found}, not ${value}, in ${json}")
  endif()
endfunction()

# Every token picks both experts, so 2 x 10 rows of 256 + 8 bytes cross, and as many of 512 bytes come back.
bench(--device cpu --tokens 10 --hidden 256 --experts 2 --topk 2 --layout compact --spawn processes)
expect(5280 results 0 link_bytes)
expect(15840 results 0 least_bytes)
expect(10240 results 1 link_bytes)
if(MPI)
  expect(mpi results 4 layout)
  expect(5280 results 4 link_bytes)
  # Rank 0 picks expert 1 and none, and rank 1 none and expert 1. So one row crosses.
  set(header "{'descr': '<i4', 'fortran_order': False, 'shape': (2, 1, 2)}\n")
  set(one [[\1\0\0\0]])
  set(none [[\377\377\377\377]])
  execute_process(COMMAND printf "\\223NUMPY\\1\\0\\75\\0${header}${one}${none}${none}${one}" OUTPUT_FILE gaps.npy)
  bench(--device cpu --recording gaps.npy --hidden 256 --experts 2 --layout compact)
  expect(264 results 4 link_bytes)
endif()

bench(--preset deepseek-v3 --ranks 4 --tokens 8 --skew 2 --phase decode --layout slabs --alignment 8 --no-baseline)
expect(7168 hidden)
expect(slabs results 0 layout)
bench(--preset gpt-oss-120b --ranks 3 --tokens 8 --split --two-lanes --round-once --dispatch bf16 --combine fp16)
expect(2880 hidden)
# It checks every element. Over 4 MiB of tokens, a CPU's outputs bypass the cache.
bench(--device cpu --tokens 600 --no-baseline)
expect(600 tokens)

execute_process(COMMAND ${BENCH} --experts 4 --topk 5 RESULT_VARIABLE status ERROR_VARIABLE error)
if(status EQUAL 0 OR NOT error MATCHES "--topk")
  message(FATAL_ERROR "an impossible --topk gave status ${status}: ${error}")
endif()
