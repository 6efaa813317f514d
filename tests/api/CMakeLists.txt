add_executable(chat_program chat_program.cpp)
target_link_libraries(chat_program PRIVATE lockstep::lockstep)
set_target_properties(chat_program PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
