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
  // Moves the files to the target. The target's old manifest is removed first and the new one is written
  // last, so a kill in between leaves a folder with no manifest, which marks it as unfinished.
  void commit(const std::filesystem::path& target, const std::string& manifest) const;

 private:
  std::filesystem::path folder_;
  File lock_;
};

}  // namespace lockstep
