lockstep_test(engine_test SOURCES engine_test.cpp history_test.cpp LIBRARIES lockstep_scheduling rapidcheck)
target_compile_options(engine_test PRIVATE -O1)  # Its model of the cache runs for every token.
lockstep_test(tuning_test SOURCES tuning_test.cpp LIBRARIES lockstep_measure)
