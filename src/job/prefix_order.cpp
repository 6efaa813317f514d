#include "job/prefix_order.h"

#include <xxhash.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <span>
#include <utility>

#include "backend/step.h"

namespace lockstep {
namespace {

// A prefix may be computed again for this many times its length in other prompt tokens.
constexpr int64_t kPayoff = 64;
// A line goes ahead of older ones only to save this part of its work. Many chats begin with the same few
// words by chance, and that should not hold their results back.
constexpr int64_t kLeastSavingDivisor = 16;
// In that sum an output counts as no longer than this, since max_tokens is often only a safeguard.
constexpr int64_t kUsualOutputTokens = 256;
constexpr int64_t kTreeBytesOfALine = 400;

// As the engine has it: the tokens before the first whose logits are wanted.
int64_t shareable_tokens(const Request& request) {
  const int64_t length = std::ssize(request.prompt);
  return std::max<int64_t>(
      (request.decoding.prompt_logprobs ? std::min(request.first_scored, length) : length) - 1, 0);
}

}  // namespace

Footprint footprint_of(const std::vector<Request>& requests) {
  if (requests.empty()) return {};
  const Tokens& first = requests[0].prompt;
  Footprint footprint{.shareable = shareable_tokens(requests[0])};
  for (int64_t start = 0; start < footprint.shareable; start += kPageTokens) {
    const int64_t count = std::min<int64_t>(kPageTokens, footprint.shareable - start);
    footprint.pages.push_back(XXH3_64bits(&first[start], count * sizeof(int32_t)));
  }
  footprint.prompt_tokens = footprint.shareable;
  for (const Request& request : requests) {
    const int64_t in_first = std::ranges::mismatch(first, request.prompt).in1 - first.begin();
    footprint.prompt_tokens += std::ssize(request.prompt) - std::min(in_first, footprint.shareable);
    footprint.output_tokens += request.decoding.max_tokens * request.decoding.sequences();
  }
  return footprint;
}

// A line, which has no children, or a group of lines.
struct PrefixOrder::Node {
  Node* parent = nullptr;
  std::vector<uint64_t> pages;  // Those that follow its parent's.
  int64_t end = 0;              // The tokens of the group's prefix, or all the line's prompt tokens.
  int64_t arrival = 0;          // Of its oldest line.
  int64_t tokens = 0;           // Its own and all beneath it, each counted once.
  int64_t output_tokens = 0;
  std::vector<int> visitors;                          // The replicas whose last line was in this group.
  std::map<int64_t, std::unique_ptr<Node>> children;  // By arrival.
  std::map<uint64_t, Node*> by_first_page;            // Those of them that have pages.
  std::string line;

  int64_t own_tokens() const { return end - parent->end; }
  int64_t line_bytes() const { return std::ssize(line) + kTreeBytesOfALine + end * 8 / kPageTokens; }
  bool has_visitor(int replica) const { return std::ranges::count(visitors, replica) > 0; }

  Node& adopt(std::unique_ptr<Node> child) {
    child->parent = this;
    if (!child->pages.empty()) by_first_page[child->pages[0]] = child.get();
    const int64_t key = child->arrival;
    return *(children[key] = std::move(child));
  }

  std::unique_ptr<Node> detach() {
    if (!pages.empty()) parent->by_first_page.erase(pages[0]);
    return std::move(parent->children.extract(arrival).mapped());
  }

  // Puts a new group above this node, with its first `count` pages, which end at `group_end`.
  Node& split(int64_t count, int64_t group_end) {
    std::unique_ptr<Node> self = detach();
    Node& group = parent->adopt(std::make_unique<Node>(Node{.pages = {pages.begin(), pages.begin() + count},
                                                            .end = group_end,
                                                            .arrival = arrival,
                                                            .tokens = tokens,
                                                            .output_tokens = output_tokens,
                                                            .visitors = visitors}));
    pages = {pages.begin() + count, pages.end()};
    tokens -= group.own_tokens();
    group.adopt(std::move(self));
    return group;
  }

  // How many of its first tokens the replica's last line had too.
  int64_t tokens_known_to(int replica) const {
    const Node* group = this;
    while (group->parent != nullptr && !group->has_visitor(replica)) group = group->parent;
    return group->end;
  }

  bool is_within(const Node& group) const {
    const Node* node = this;
    while (node != nullptr && node != &group) node = node->parent;
    return node != nullptr;
  }

  // The oldest line here that the replica can take at little or no cost in prefixes computed twice.
  Node* oldest_for(int replica) {
    if (children.empty()) return this;
    for (const auto& [_, child] : children) {
      const int64_t copies = child->has_visitor(replica) ? 0 : std::ssize(child->visitors);
      if (child->tokens < kPayoff * copies * child->own_tokens()) continue;
      if (Node* found = child->oldest_for(replica)) return found;
    }
    return nullptr;
  }

  // The same, or else a line of other replicas' group, if that would end sooner with this one's help.
  Node* any_for(int replica) {
    if (Node* found = oldest_for(replica)) return found;
    for (const auto& [_, child] : children) {
      const int64_t copies = child->has_visitor(replica) ? 0 : std::ssize(child->visitors);
      const int64_t work = child->tokens - child->own_tokens() + child->output_tokens;
      if (work < copies * child->own_tokens()) continue;
      if (Node* found = child->any_for(replica)) return found;
    }
    return nullptr;
  }
};

struct PrefixOrder::Replica {
  // The tokens of its last line from `start` to the next stretch were first taken when it had taken `before`.
  struct Stretch {
    int64_t start = 0;
    int64_t before = 0;
  };

  Node* group = nullptr;  // The deepest that its last line was in, and that still has lines.
  int64_t tokens_taken = 0;
  std::vector<Stretch> stretches;

  // Notes a line whose tokens from `start` to `end` are new to it.
  void note(int64_t start, int64_t end) {
    while (!stretches.empty() && stretches.back().start >= start) stretches.pop_back();
    stretches.push_back({start, tokens_taken});
    tokens_taken += end - start;
  }

  // Whether the tokens from `start` to `end` have served so much work that computing them again is no loss.
  bool has_paid_off(int64_t start, int64_t end) const {
    for (const Stretch& stretch : std::views::reverse(stretches)) {
      if (tokens_taken - stretch.before < kPayoff * (end - std::max(start, stretch.start))) return false;
      if (stretch.start <= start) break;
    }
    return true;
  }
};

PrefixOrder::PrefixOrder(int replicas, int64_t reach)
    : reach_(reach), root_(std::make_unique<Node>()), replicas_(replicas, Replica{root_.get()}) {}

PrefixOrder::~PrefixOrder() = default;

void PrefixOrder::add(const Footprint& footprint, std::string line) {
  Node* group = root_.get();
  std::span<const uint64_t> rest = footprint.pages;
  while (!rest.empty()) {
    const auto found = group->by_first_page.find(rest[0]);
    if (found == group->by_first_page.end()) break;
    Node& child = *found->second;
    const int64_t same = std::ranges::mismatch(child.pages, rest).in1 - child.pages.begin();
    rest = rest.subspan(same);
    const bool joins = !child.children.empty() && same == std::ssize(child.pages);
    group =
        joins ? &child : &child.split(same, std::min(group->end + same * kPageTokens, footprint.shareable));
  }
  Node& leaf = group->adopt(std::make_unique<Node>(Node{.pages = {rest.begin(), rest.end()},
                                                        .end = footprint.prompt_tokens,
                                                        .arrival = arrivals_++,
                                                        .line = std::move(line)}));
  for (Node* node = &leaf; node != nullptr; node = node->parent) {
    node->tokens += leaf.own_tokens();
    node->output_tokens += footprint.output_tokens;
  }
  ++lines_;
  bytes_ += leaf.line_bytes();
  tokens_added_ += leaf.own_tokens();
}

PrefixOrder::Node* PrefixOrder::choose(int replica) const {
  Node* oldest = lines_ > 0 ? root_->any_for(replica) : nullptr;
  if (oldest == nullptr) return nullptr;
  for (Node* group = replicas_[replica].group; group != root_.get(); group = group->parent) {
    Node* next = group->oldest_for(replica);
    if (next == nullptr) continue;
    // Leaving for the oldest line would put the group's tokens from here on at risk of eviction.
    const int64_t kept = oldest->tokens_known_to(replica);
    const int64_t work = next->end - group->end + std::min(next->output_tokens, kUsualOutputTokens);
    const bool stays = (group->end - kept) * kLeastSavingDivisor >= work &&
                       next->arrival - oldest->arrival < reach_ &&
                       !replicas_[replica].has_paid_off(kept, group->end);
    return stays ? next : oldest;
  }
  return oldest;
}

void PrefixOrder::move_to(int replica, Node& group) {
  for (Node* node = std::exchange(replicas_[replica].group, &group); node != nullptr; node = node->parent)
    std::erase(node->visitors, replica);
  for (Node* node = &group; node != nullptr; node = node->parent) node->visitors.push_back(replica);
}

std::string PrefixOrder::remove(Node& leaf) {
  --lines_;
  bytes_ -= leaf.line_bytes();
  std::string line = std::move(leaf.line);
  Node* emptied = &leaf;  // The largest group that has no other line.
  while (emptied->parent != root_.get() && emptied->parent->children.size() == 1) emptied = emptied->parent;
  const std::unique_ptr<Node> gone = emptied->detach();
  for (const int replica : gone->visitors) replicas_[replica].group = gone->parent;
  for (Node* node = gone->parent; node != nullptr; node = node->parent) {
    node->tokens -= gone->tokens;
    node->output_tokens -= gone->output_tokens;
    if (node == root_.get() || node->arrival == node->children.begin()->first) continue;
    auto entry = node->parent->children.extract(node->arrival);
    entry.key() = node->arrival = node->children.begin()->first;
    node->parent->children.insert(std::move(entry));
  }
  return line;
}

std::vector<std::string> PrefixOrder::take(int replica) {
  std::vector<std::string> lines;
  for (Node* leaf = choose(replica); leaf != nullptr;) {
    const int64_t known = leaf->tokens_known_to(replica);
    replicas_[replica].note(known, leaf->end);
    tokens_taken_ += leaf->end - known;
    move_to(replica, *leaf->parent);
    lines.push_back(remove(*leaf));
    const Node& group = *replicas_[replica].group;
    if (group.end <= known) break;  // It is in no group that is new to the replica.
    leaf = choose(replica);
    if (leaf != nullptr && !leaf->is_within(group)) break;
  }
  return lines;
}

}  // namespace lockstep
