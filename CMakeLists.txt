cmake_minimum_required(VERSION 3.22)
project(lockstep VERSION 0.1.0 DESCRIPTION "Batch text generation across GPUs or CPU ranks" LANGUAGES C CXX)

option(LOCKSTEP_BUILD_TESTS "Build the tests" ON)
option(LOCKSTEP_CHECKED "Give each buffer its own allocation, so that tools see overruns" OFF)
option(LOCKSTEP_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(LOCKSTEP_FUZZ "Build only the parsers, as libFuzzer programs; needs clang" OFF)
option(BUILD_MULTI_GPU "Accepted as in FasterTransformer; MPI and NCCL are always used" ON)

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
add_subdirectory(cmake/xgrammar EXCLUDE_FROM_ALL)

if(LOCKSTEP_FUZZ)
  add_subdirectory(tests/fuzz)
  return()
endif()

foreach(part core backend backend/cpu backend/cuda parallel checkpoint text models convert engine protocol measure
             job compat cli api)
  add_subdirectory(src/${part})
endforeach()
add_subdirectory(tools)
add_subdirectory(examples)

# All that running and installing need, without the tests.
add_custom_target(programs)
add_dependencies(programs lockstep_command lockstep_api gpt_gemm gptj_example mamba_example)
if(TARGET lockstep_cuda)
  add_dependencies(programs lockstep_cuda)
endif()

include(cmake/Install.cmake)

if(LOCKSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
