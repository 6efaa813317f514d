# XGrammar's C++ core, as the target `xgrammar`. Its own CMakeLists.txt would add -Werror, link-time
# optimisation, Python bindings and install rules.
set(XGRAMMAR_DIR ${PROJECT_SOURCE_DIR}/.deps/xgrammar-0.2.9)
set(XGRAMMAR_DIR ${XGRAMMAR_DIR} PARENT_SCOPE)
if(NOT EXISTS ${XGRAMMAR_DIR})
  message(STATUS "Fetching XGrammar's source")
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/fetch-xgrammar.sh RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "XGrammar's source could not be fetched. That needs python3-venv and a network; without "
                        "them, give xgrammar-0.2.9.tar.gz to scripts/fetch-xgrammar.sh")
  endif()
endif()

file(GLOB sources ${XGRAMMAR_DIR}/cpp/*.cc ${XGRAMMAR_DIR}/cpp/converter_ext/*.cc ${XGRAMMAR_DIR}/cpp/support/*.cc)
add_library(xgrammar STATIC ${sources})
target_include_directories(xgrammar SYSTEM PUBLIC ${XGRAMMAR_DIR}/include ${XGRAMMAR_DIR}/3rdparty/dlpack/include
                                                  ${XGRAMMAR_DIR}/3rdparty/picojson
                                           INTERFACE ${XGRAMMAR_DIR}/cpp)
target_compile_definitions(xgrammar PUBLIC XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
target_link_libraries(xgrammar PRIVATE Threads::Threads)

# The same flags under every preset, so that ccache compiles it once for all of them.
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
set(CMAKE_CXX_FLAGS_${build_type} "")
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 COMPILE_OPTIONS "-O2;-DNDEBUG;-w" EXPORT_COMPILE_COMMANDS OFF)
