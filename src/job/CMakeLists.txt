lockstep_library(job
  SOURCES documents.cpp dry_run.cpp earlier_attempts.cpp file_formats.cpp front_end.cpp job.cpp job_identity.cpp job_input.cpp
          job_leader.cpp line_hashes.cpp look_ahead.cpp merge.cpp packed_line.cpp pending_results.cpp perplexity.cpp
          prefix_order.cpp progress.cpp repeated_ids.cpp replicas.cpp request_reader.cpp result_file.cpp result_writer.cpp
          resume_state.cpp rough_tokenizer.cpp shard.cpp submit_line.cpp summary.cpp tally.cpp
  PUBLIC lockstep_engine lockstep_protocol
  PRIVATE PkgConfig::XXHASH)
