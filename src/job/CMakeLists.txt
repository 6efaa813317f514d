lockstep_library(job
  SOURCES choice_text.cpp job.cpp job_identity.cpp job_input.cpp job_leader.cpp line_reader.cpp pending_results.cpp
          progress.cpp repeated_ids.cpp replicas.cpp request_fields.cpp request_line.cpp request_outline.cpp
          request_reader.cpp result_file.cpp result_line.cpp result_writer.cpp resume_state.cpp summary.cpp
  PUBLIC lockstep_engine
  PRIVATE PkgConfig::XXHASH)
