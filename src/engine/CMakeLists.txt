# Scheduling and decoding, which need no model, device or rank.
lockstep_library(scheduling
  SOURCES engine.cpp job_size.cpp
          decoding/beam_search.cpp decoding/generation.cpp decoding/hypothesis.cpp decoding/ngram_index.cpp
          decoding/penalties.cpp decoding/request.cpp decoding/sampling.cpp
          scheduling/block_pool.cpp scheduling/cache_groups.cpp scheduling/forecast.cpp
          scheduling/guessed_runs.cpp scheduling/output_lengths.cpp scheduling/page_groups.cpp scheduling/scheduler.cpp
          scheduling/sequence_cache.cpp scheduling/slot_group.cpp
          speculation/forced_tokens.cpp speculation/hit_rates.cpp speculation/lookup_guesser.cpp
          speculation/speculator.cpp speculation/step_costs.cpp speculation/suffix_index.cpp
  PUBLIC lockstep_core lockstep_text lockstep_grammar
  PRIVATE PkgConfig::XXHASH)
# Penalties::edit() rounds each operation in turn.
set_property(SOURCE decoding/penalties.cpp APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=off)

lockstep_library(engine
  SOURCES gpu_check/checker.cpp gpu_check/comparison.cpp gpu_check/expert_trials.cpp gpu_check/gpu_check.cpp gpu_check/invariance_trial.cpp
          gpu_check/op_calls.cpp gpu_check/operands.cpp gpu_check/record.cpp gpu_check/sampling_trial.cpp
          gpu_check/sequence_trials.cpp gpu_check/stand_in.cpp gpu_check/trial_steps.cpp gpu_check/weight_trials.cpp
          run_options.cpp runtime/cache_sizes.cpp runtime/cost_estimate.cpp runtime/device.cpp runtime/memory_plan.cpp
          runtime/profile.cpp runtime/runner.cpp runtime/session.cpp
  PUBLIC lockstep_scheduling lockstep_models lockstep_parallel lockstep_backend
  PRIVATE lockstep_checkpoint lockstep_cpu lockstep_cuda_loader)
