lockstep_library(job
  SOURCES front_end.cpp job.cpp job_identity.cpp job_input.cpp job_leader.cpp pending_results.cpp progress.cpp repeated_ids.cpp
          replicas.cpp request_reader.cpp result_file.cpp result_writer.cpp resume_state.cpp submit_line.cpp summary.cpp
  PUBLIC lockstep_engine lockstep_protocol
  PRIVATE PkgConfig::XXHASH)
