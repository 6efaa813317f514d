#pragma once

#include "engine/runtime/session.h"
#include "job/job.h"

namespace lockstep {

// Leaves out what changes no result, such as the batch size, threads, stages and replicas. A stream has no
// digest.
JobIdentity identify_job(Session& session, const JobOptions& job, const std::optional<InputDigest>& input,
                         const ChatModel& chat);

// The identity that version 1 of the resume state would hold for this job. `before` is the stored one.
JobIdentity as_in_version_1(JobIdentity identity, const JobIdentity& before, const Session& session,
                            const JobOptions& job, const InputDigest& input);

// Where no flag sets a type, a job goes on in the one that it began with, whatever the default is now.
void keep_types(const JobIdentity& before, RunOptions& run);

}  // namespace lockstep
