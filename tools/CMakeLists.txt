# A library, since the tests make a second program from it, with one more model family.
add_library(lockstep_commands OBJECT
  lockstep/bench.cpp lockstep/convert.cpp lockstep/doctor.cpp lockstep/generate.cpp lockstep/job_flags.cpp
  lockstep/main.cpp lockstep/merge.cpp lockstep/perplexity.cpp lockstep/tune.cpp lockstep/vllm_flags.cpp)
target_link_libraries(lockstep_commands PUBLIC lockstep_cli lockstep_job lockstep_convert lockstep_measure)

add_executable(lockstep_command)
set_target_properties(lockstep_command PROPERTIES OUTPUT_NAME lockstep)
target_link_libraries(lockstep_command PRIVATE lockstep_commands)

add_subdirectory(gpt_gemm)
add_subdirectory(with_loopback)
