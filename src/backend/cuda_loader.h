#pragma once

#include "backend/backend.h"

// The CUDA back end is a plug-in, so that programs start on a machine with no driver or CUDA libraries.
// It is the file that LOCKSTEP_CUDA_PLUGIN names, or else ../lib/liblockstep_cuda.so from the program.
namespace lockstep {

// False only for a machine with no sign of an NVIDIA GPU: no such device, no driver, and no plug-in named.
bool may_have_gpu();

// On GPU options.local_rank modulo the GPU count. If none can be used, throws an Error that says why and
// what to do: no plug-in, a missing library or driver, versions that do not match, a GPU that is too old.
std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options);

// For `lockstep doctor`: lines on versions, devices and peer access. Throws as make_cuda_backend() does.
std::vector<std::string> describe_cuda();

// The name, size and date of each file whose code runs a GPU: this program, the plug-in, the driver, cuBLASLt
// and NCCL. Unlike their version numbers, these change with every build and patch. Call it after one of the
// above, which load the files.
std::vector<std::string> describe_cuda_files();

}  // namespace lockstep
