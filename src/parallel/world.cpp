#include "parallel/world.h"

#include <algorithm>
#include <array>
#include <future>

#include "parallel/messenger.h"

namespace lockstep {

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  check_mpi(MPI_Get_library_version(text.data(), &length), "MPI_Get_library_version");
  const std::string all = text.data();
  return all.substr(0, all.find_first_of(",\n"));
}

World::World()
    : messenger_(std::make_unique<Messenger>()), all_(std::make_unique<Communicator>(*messenger_)) {}

World::~World() = default;

int World::local_rank() const {
  const std::vector<int>& hosts = all_->hosts();
  return std::count(hosts.begin(), hosts.begin() + rank(), hosts[rank()]);
}

bool World::under_launcher() const { return messenger_->active(); }

Watchdog& World::watchdog() { return messenger_->watchdog(); }

void World::set_has_own_cores(bool has_own_cores) { messenger_->set_has_own_cores(has_own_cores); }

void World::on_first_rank(const std::function<void()>& work) {
  if (size() == 1) {
    work();
    return;
  }
  std::future<void> working;
  if (rank() == 0) working = std::async(std::launch::async, work);
  for (bool done = false; !done; all_->broadcast(&done, sizeof(done))) {
    done = rank() == 0 && working.wait_for(std::chrono::milliseconds(200)) == std::future_status::ready;
    if (done) working.get();
  }
}

void World::check_peers() { messenger_->check_peers(); }

void World::fail(int status, const std::string& message) { messenger_->fail(status, message); }

void World::fail_with_peer() { messenger_->fail(1, std::nullopt); }

}  // namespace lockstep
