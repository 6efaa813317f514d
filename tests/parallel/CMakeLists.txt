# Run under mpirun by tests/e2e/test_launch.py.
add_executable(large_message large_message.cpp)
target_link_libraries(large_message PRIVATE lockstep_parallel)
set_target_properties(large_message PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
