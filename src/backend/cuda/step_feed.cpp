#include "backend/cuda/step_feed.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/rows.h"
#include "core/error.h"

namespace lockstep::cuda {

// Powers of two up to 16, where padding is free, and then at least four sizes to each doubling.
int64_t graph_rows(int64_t rows, const StepLimits& limits) {
  const int64_t above = row_bucket(rows);
  const int64_t padded = rows <= 16 ? above : round_up(rows, std::clamp<int64_t>(above / 16, 8, 64));
  return std::max(rows, std::min({padded, limits.rows, limits.runs, limits.outputs}));
}

int64_t StepFeed::device_bytes(const StepLimits& limits) {
  const int64_t tiles = limits.runs + limits.rows / kTileQueries;
  return (2 * limits.rows + limits.outputs + limits.page_entries) * 4 + limits.runs * int64_t{sizeof(Run)} +
         tiles * int64_t{sizeof(QueryTile)};
}

StepFeed::StepFeed(Context& context, const StepLimits& limits)
    : context_(context), limits_(limits), device_(device_memory(device_bytes(limits))) {
  for (Slot& slot : slots_) slot = {pinned_memory(device_bytes(limits)), make_event()};
}

DeviceStep StepFeed::send(const Batch& batch, int64_t padding) {
  DeviceStep sent;
  Step& step = sent.step;
  step = {std::ssize(batch.tokens) + padding, std::ssize(batch.runs) + padding,
          std::ssize(batch.output_rows) + padding};
  if (step.rows > limits_.rows || step.run_count > limits_.runs || step.outputs > limits_.outputs ||
      std::ssize(batch.pages) > limits_.page_entries) {
    throw std::logic_error("a batch is larger than the limits that the back end was prepared for");
  }
  for (const Run& run : batch.runs) {
    sent.has_single_tokens |= run.length == 1;
    if (run.length <= 1) continue;
    ++sent.long_runs;
    sent.tile_count += ceil_div(run.length, kTileQueries);
  }

  const Slot& slot = slots_.at(next_++ % slots_.size());
  context_.wait(slot.copied);
  int64_t used = 0;
  // Makes room for an array, points `on_device` to where it will be, and returns where to write it.
  const auto take = [&]<class T>(const T*& on_device, int64_t count) {
    on_device = as<T>(device_, used);
    used += count * int64_t{sizeof(T)};
    return as<T>(slot.pinned, used) - count;
  };
  const auto put = [&]<class T>(const T*& on_device, const std::vector<T>& items, int64_t extra) {
    std::fill_n(std::ranges::copy(items, take(on_device, std::ssize(items) + extra)).out, extra, T{});
  };
  put(step.tokens, batch.tokens, padding);
  put(step.runs, batch.runs, padding);
  put(step.output_rows, batch.output_rows, padding);
  int32_t* row_runs = take(step.row_runs, step.rows);
  QueryTile* tiles = take(sent.tiles, sent.tile_count);
  for (int32_t index = 0; index < std::ssize(batch.runs); ++index) {
    const int32_t length = batch.runs[index].length;
    row_runs = std::fill_n(row_runs, length, index);
    for (int32_t offset = 0; length > 1 && offset < length; offset += kTileQueries)
      *tiles++ = {index, offset};
  }
  std::fill_n(row_runs, padding, kPaddingRow);
  put(step.pages, batch.pages, 0);

  copy_async(device_.get(), slot.pinned.get(), used, cudaMemcpyHostToDevice, context_.stream());
  record(slot.copied, context_.stream());
  return sent;
}

}  // namespace lockstep::cuda
