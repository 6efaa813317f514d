set(paths path_portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND paths path_avx2.cpp path_avx512.cpp path_avx512_bf16.cpp path_avx512_vnni.cpp)
endif()

lockstep_library(cpu
  SOURCES cpu_backend.cpp cpu_ops.cpp expert_mixer.cpp gemm.cpp host_memory.cpp measure.cpp packing.cpp
          processor.cpp router.cpp sampler.cpp thread_pool.cpp ${paths}
  PUBLIC lockstep_backend
  PRIVATE Threads::Threads)

# Only the multiply-adds that the source spells out are fused, so every tile size rounds alike.
target_compile_options(lockstep_cpu PRIVATE -ffp-contract=off)
