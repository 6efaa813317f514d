find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

# lockstep_test(<name> SOURCES ... LIBRARIES ...) makes one GoogleTest program, run as one CTest test.
function(lockstep_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_compile_definitions(${name} PRIVATE LOCKSTEP_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
  target_compile_options(${name} PRIVATE -O0)  # Test bodies take far longer to optimise than to run.
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 ENVIRONMENT RC_PARAMS=seed=1)
endfunction()

foreach(part core cuda_host ops cpu text models parallel engine job api fuzz)
  add_subdirectory(${part})
endforeach()
