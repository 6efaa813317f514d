#pragma once

#include "core/file.h"

namespace lockstep {

// The folder beside the target in which a conversion is made. A killed conversion leaves it behind, with no
// manifest, and the next one clears it.
class Staging {
 public:
  explicit Staging(const std::filesystem::path& target);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  const std::filesystem::path& folder() const { return folder_; }
  // Moves the files to the target. The manifest goes first and comes back last, so a kill in between leaves a
  // folder that is plainly unfinished.
  void commit(const std::filesystem::path& target, const std::string& manifest) const;

 private:
  std::filesystem::path folder_;
  File lock_;
};

}  // namespace lockstep
