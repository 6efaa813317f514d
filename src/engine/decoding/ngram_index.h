#pragma once

#include "core/shared_vector.h"
#include "engine/decoding/request.h"

namespace lockstep {

// Finds the tokens that would repeat an n-gram, without reading the whole history. It is a hash table from
// each lead (the first n - 1 tokens of an n-gram) to the positions of the tokens that followed it. Copies
// take constant time.
class NgramIndex {
 public:
  // `longest` is the most tokens that the history will have.
  NgramIndex(int64_t n, int64_t longest);

  // To be called each time that the history has grown.
  void catch_up(const SharedVector<int32_t>& history);
  // The tokens that followed earlier occurrences of the history's last n - 1 tokens. Some may come twice.
  Tokens followers(const SharedVector<int32_t>& history) const;

 private:
  struct Link {
    int32_t position = -1;  // Of a token that followed a lead; -1 ends a bucket's chain.
  };

  int64_t bucket() const;

  int64_t lead_;
  uint64_t hash_ = 0;           // Of the last lead.
  uint64_t oldest_weight_ = 1;  // In that hash, of the token that is about to leave the lead.
  SharedVector<Link> latest_;   // By bucket.
  SharedVector<Link> earlier_;  // By position: the one before it in its bucket.
};

}  // namespace lockstep
