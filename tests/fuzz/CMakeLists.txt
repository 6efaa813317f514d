# With LOCKSTEP_FUZZ each target is a libFuzzer program, and nothing else is built: see scripts/fuzz.sh.
# Otherwise it is a test that replays corpus/<name>/, which holds the seeds and all past findings.
if(LOCKSTEP_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=fuzzer,address,undefined)
  foreach(part core backend text checkpoint models)
    if(EXISTS ${PROJECT_SOURCE_DIR}/src/${part}/CMakeLists.txt)
      add_subdirectory(${PROJECT_SOURCE_DIR}/src/${part} ${part} EXCLUDE_FROM_ALL)
    endif()
  endforeach()
endif()

add_library(fuzz_entry OBJECT fuzz.cpp $<$<NOT:$<BOOL:${LOCKSTEP_FUZZ}>>:replay.cpp>)
target_link_libraries(fuzz_entry PUBLIC lockstep_core)
target_compile_definitions(fuzz_entry PUBLIC LOCKSTEP_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")

# lockstep_fuzz(<name> LIBRARY <the parser's> [SOURCES ...]) builds <name>_fuzz.cpp. A fuzzing build has only the
# libraries above; for any other, it compiles SOURCES (under src/) in its place.
function(lockstep_fuzz name)
  cmake_parse_arguments(ARG "" "LIBRARY" "SOURCES" ${ARGN})
  add_executable(${name}_fuzz ${name}_fuzz.cpp)
  set_target_properties(${name}_fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  if(TARGET ${ARG_LIBRARY})
    target_link_libraries(${name}_fuzz PRIVATE fuzz_entry ${ARG_LIBRARY})
  else()
    list(TRANSFORM ARG_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/src/)
    target_sources(${name}_fuzz PRIVATE ${ARG_SOURCES})
    target_link_libraries(${name}_fuzz PRIVATE fuzz_entry lockstep_ini)
  endif()
  add_test(NAME ${name}_corpus COMMAND ${name}_fuzz ${CMAKE_CURRENT_SOURCE_DIR}/corpus/${name})
endfunction()

lockstep_fuzz(tokenizer_json LIBRARY lockstep_text)
lockstep_fuzz(tokenizer_older LIBRARY lockstep_text)
lockstep_fuzz(tokenizer_encode LIBRARY lockstep_text)
lockstep_fuzz(ini LIBRARY lockstep_ini)
lockstep_fuzz(id_lists LIBRARY lockstep_compat SOURCES compat/id_lists.cpp)
lockstep_fuzz(gptj_ini LIBRARY lockstep_compat SOURCES compat/gptj_ini.cpp compat/gptj_sizes.cpp)
target_link_libraries(gptj_ini_fuzz PRIVATE lockstep_models)
lockstep_fuzz(gemm_config LIBRARY lockstep_engine SOURCES engine/runtime/profile.cpp)
if(LOCKSTEP_FUZZ)  # The rest of profile.cpp calls MPI and the back ends, but is never reached.
  target_link_options(gemm_config_fuzz PRIVATE -no-pie LINKER:--unresolved-symbols=ignore-in-object-files)
endif()
foreach(parser safetensors pickle torch_file npy manifest faster_transformer)
  lockstep_fuzz(${parser} LIBRARY lockstep_checkpoint)
endforeach()
lockstep_fuzz(model_config LIBRARY lockstep_models)
lockstep_fuzz(request_line LIBRARY lockstep_job
              SOURCES engine/decoding/request.cpp job/job_input.cpp job/repeated_ids.cpp protocol/choice_text.cpp
                      protocol/fields.cpp protocol/request_outline.cpp protocol/request_parser.cpp protocol/result_line.cpp)
target_link_libraries(request_line_fuzz PRIVATE lockstep_text PkgConfig::XXHASH)
