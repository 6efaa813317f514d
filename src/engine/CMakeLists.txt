# Scheduling and decoding, which need no model, device or rank.
lockstep_library(scheduling
  SOURCES beam_search.cpp block_pool.cpp engine.cpp generation.cpp hypothesis.cpp ngram_index.cpp request.cpp
          sampling.cpp scheduler.cpp sequence_cache.cpp
  PUBLIC lockstep_core lockstep_text
  PRIVATE PkgConfig::XXHASH)

lockstep_library(engine
  SOURCES benchmark.cpp device.cpp diagnosis.cpp layout_advice.cpp memory_plan.cpp op_profiler.cpp runner.cpp
          session.cpp tune_model.cpp tuning.cpp
          gpu_check/checker.cpp gpu_check/choice_trial.cpp gpu_check/comparison.cpp gpu_check/gpu_check.cpp
          gpu_check/op_calls.cpp gpu_check/operands.cpp gpu_check/record.cpp gpu_check/sequence_trials.cpp
          gpu_check/stand_in.cpp gpu_check/trial_steps.cpp gpu_check/weight_trials.cpp
  PUBLIC lockstep_scheduling lockstep_models lockstep_parallel lockstep_backend
  PRIVATE lockstep_checkpoint lockstep_cpu lockstep_cuda_loader)
