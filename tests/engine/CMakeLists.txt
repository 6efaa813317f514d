add_library(lockstep_scripted_job STATIC scripted_job.cpp)
target_include_directories(lockstep_scripted_job PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(lockstep_scripted_job PUBLIC lockstep_scheduling)

lockstep_test(engine_test SOURCES engine_test.cpp history_test.cpp penalties_test.cpp
  guesser_test.cpp speculation_test.cpp
  LIBRARIES lockstep_scheduling rapidcheck)
target_compile_options(engine_test PRIVATE -O1)  # Its model of the cache runs for every token.
# Penalties::edit() rounds each operation in turn.
set_property(SOURCE engine_test.cpp penalties_test.cpp speculation_test.cpp
  APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=off)
lockstep_test(admission_test SOURCES admission_test.cpp LIBRARIES lockstep_scripted_job)
lockstep_test(tuning_test SOURCES tuning_test.cpp LIBRARIES lockstep_measure)

add_executable(admission_benchmark admission_benchmark.cpp)
target_link_libraries(admission_benchmark PRIVATE lockstep_scripted_job)
set_target_properties(admission_benchmark PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
