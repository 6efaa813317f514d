lockstep_test(text_test SOURCES tokenizer_test.cpp LIBRARIES lockstep_text)
lockstep_test(chat_template_test SOURCES chat_template_test.cpp LIBRARIES lockstep_chat)
lockstep_test(grammar_test SOURCES grammar_test.cpp LIBRARIES lockstep_grammar rapidcheck)

add_executable(tokenize tokenize.cpp)
target_link_libraries(tokenize PRIVATE lockstep_text)
set_target_properties(tokenize PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
