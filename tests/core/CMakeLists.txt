lockstep_test(core_test SOURCES core_test.cpp resource_limits_test.cpp wire_test.cpp LIBRARIES lockstep_core)
