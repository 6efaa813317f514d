#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/decoding/request.h"

namespace lockstep {

// What the order needs to know of one line's requests.
struct Footprint {
  std::vector<uint64_t> pages;  // A hash of each page of the tokens that could come from the prefix cache.
  int64_t shareable = 0;        // The number of those tokens. The last page may be part full.
  int64_t prompt_tokens = 0;    // To compute if none of them does.
  int64_t output_tokens = 0;    // At most.
};

// A line with several prompts is known by its first.
Footprint footprint_of(const std::vector<Request>& requests);

// Holds lines that have not started, and says which a replica should start next so that shared prefixes are
// computed once. The lines are the leaves of a tree of their prefixes, and a group is all beneath one node.
//
// A replica takes the oldest line, and then stays in the deepest group of the line that it took last. So it
// goes document by document beneath a common header. It returns to the oldest line as soon as staying saves
// little. Other replicas keep out of its group, unless that has enough work to be worth a second prefix.
//
// Invariants:
//  - Lines that share nothing, or all the same prefix and no more, leave in the order in which they came.
//  - Some replica can always take the oldest line, and that replica takes none that came `reach` lines later
//    or more before it. So none starves.
class PrefixOrder {
 public:
  PrefixOrder(int replicas, int64_t reach);
  ~PrefixOrder();

  void add(const Footprint& footprint, std::string line);
  // Lines for the replica's engine to get together: the first of a group comes with the second, since an
  // engine keeps only the prefixes that it has seen twice. None if all that are left are other replicas'.
  std::vector<std::string> take(int replica);

  int64_t lines() const { return lines_; }
  int64_t bytes() const { return bytes_; }  // Of the lines, and about what the tree adds to them.
  // Prompt tokens so far, with shared ones counted once: of the lines added, and of those taken.
  int64_t tokens_added() const { return tokens_added_; }
  int64_t tokens_taken() const { return tokens_taken_; }

 private:
  struct Node;
  struct Replica;

  Node* choose(int replica) const;
  std::string remove(Node& leaf);
  void move_to(int replica, Node& group);

  int64_t reach_;
  std::unique_ptr<Node> root_;
  std::vector<Replica> replicas_;
  int64_t arrivals_ = 0;
  int64_t lines_ = 0;
  int64_t bytes_ = 0;
  int64_t tokens_added_ = 0;
  int64_t tokens_taken_ = 0;
};

}  // namespace lockstep
