#pragma once

#include "engine/runtime/session.h"
#include "job/job.h"

namespace lockstep {

// Leaves out what changes no result, such as the batch size, threads, stages and replicas. A stream has no
// digest. `known_model` is the model's fingerprint if that is known; otherwise all weights are read.
JobIdentity identify_job(Session& session, const JobOptions& job, const std::optional<InputDigest>& input,
                         const ChatModel& chat, const std::string& known_model);

// `identity` without the changes that --retry-errors allows, to compare with the stored one.
JobIdentity as_before_corrections(JobIdentity identity, const JobIdentity& before);

// The identity that version 1 of the resume state would hold for this job. `before` is the stored one.
JobIdentity as_in_version_1(JobIdentity identity, const JobIdentity& before, const Session& session,
                            const JobOptions& job, const InputDigest& input);

// Without the items that change only how results are rounded.
JobIdentity without_hardware(JobIdentity identity);

// Where no flag sets a type, a job goes on in the one that it began with, whatever the default is now.
void keep_types(const JobIdentity& before, RunOptions& run);

}  // namespace lockstep
