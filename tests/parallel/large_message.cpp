// Rank 1 sends a message of each size that is named, and rank 0 prints the size of each that came whole.
#include <fmt/core.h>

#include <cstring>
#include <string>

#include "parallel/world.h"

namespace {

constexpr size_t kStampEvery = 4093;

// Holds its own offsets, so that a piece in the wrong place shows.
std::string stamped(size_t bytes) {
  std::string message(bytes, '.');
  for (size_t at = 0; at + sizeof(at) <= bytes; at += kStampEvery) std::memcpy(&message[at], &at, sizeof(at));
  if (bytes > 0) message.back() = '$';
  return message;
}

bool is_stamped(const std::string& message) {
  for (size_t at = 0; at + sizeof(at) < message.size(); at += kStampEvery) {
    if (std::memcmp(&message[at], &at, sizeof(at)) != 0) return false;
  }
  return message.empty() || message.back() == '$';
}

}  // namespace

int main(int argc, char** argv) {
  lockstep::World world;
  for (int i = 1; i < argc; ++i) {
    if (world.rank() == 1) {
      world.all().send_now(0, stamped(std::stoull(argv[i])));
    } else if (const std::string message = world.all().receive(1); is_stamped(message)) {
      fmt::print("{}\n", message.size());
    }
  }
}
