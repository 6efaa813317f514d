#include "convert/convert.h"

#include <algorithm>

#include "checkpoint/folder.h"
#include "checkpoint/layouts/detect.h"
#include "checkpoint/shards/shards.h"
#include "checkpoint/tokenizer_files.h"
#include "convert/staging.h"
#include "core/error.h"
#include "core/file.h"
#include "core/log.h"
#include "models/loading/given_tokenizer.h"
#include "models/loading/segment_tensor.h"
#include "models/loading/siblings.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxTokenizerFileBytes = 500'000'000;

// Which rows or columns of each tensor go in each rank's file: those that the rank loads, unless an earlier
// rank's file has them.
ShardSet plan_shards(const StoredModel& model, const ConvertOptions& options) {
  ShardSet shards{model.checkpoint.config, model.checkpoint.default_tokenizer, options.ranks,
                  model.architecture.info.quantization_under(options.quantization)};
  // An adapter's own copies of matrices are in fp32, whatever its base is in.
  const std::optional<DType> dtype =
      options.dtype || options.adapter.empty() ? options.dtype : model.architecture.info.stored_dtype;
  struct Progress {
    size_t index;  // Among shards.tensors.
    int64_t end;   // How many rows or columns have been given to a file so far.
  };
  std::map<std::string, Progress> progress;
  for (int rank = 0; rank < options.ranks; ++rank) {
    for (const Weight& weight :
         list_weights(model.architecture, {rank, options.ranks, options.quantization})) {
      for (const Segment& segment : weight.segments) {
        const Source& source = segment.source;
        const Block& block = segment.block;
        if (source.absent()) continue;
        const Axis axis = block.cols.size() < source.cols() ? Axis::Cols : Axis::Rows;
        const auto [entry, added] = progress.emplace(source.name(), Progress{shards.tensors.size(), 0});
        if (added) {
          const TensorPtr tensor = tensor_for(segment, model.sources);
          shards.tensors.push_back({source.name(), tensor,
                                    weight.floats ? DType::F32 : dtype.value_or(tensor->dtype()), axis,
                                    std::vector<int64_t>(options.ranks)});
        }
        auto& [index, end] = entry->second;
        const int64_t more = std::max<int64_t>((axis == Axis::Rows ? block.rows : block.cols).end - end, 0);
        shards.tensors[index].shares[rank] += more;
        end += more;
      }
    }
  }
  return shards;
}

// The fingerprint of the original checkpoint and its adapter, for ShardSet::source. Shards made from shards
// inherit it, unless they may be rounded a second time and so differ from a direct conversion of the
// original.
std::string source_of(const Checkpoint& checkpoint, const ConvertOptions& options) {
  if (!checkpoint.holds_segments || !options.adapter.empty())
    return fingerprint_of(checkpoint, Coverage::Whole);
  const bool may_round_twice = options.dtype || checkpoint.quantization != "none";
  return may_round_twice ? "" : checkpoint.source;
}

void check_target(const fs::path& target, const fs::path& source, bool overwrite) {
  if (!fs::exists(target)) return;
  if (!fs::is_directory(target)) fail("{} is a file; expected a folder or nothing", target.string());
  if (fs::equivalent(target, source)) {
    fail("{} is the checkpoint being converted; choose another --output-dir", target.string());
  }
  if (!overwrite && !fs::is_empty(target)) {
    fail("{} is not empty; pass --overwrite to replace the checkpoint in it", target.string());
  }
}

void copy_if_present(const char* name, const fs::path& from, const fs::path& to) {
  if (!fs::exists(from / name)) return;
  require_file(from / name);
  fs::create_directories((to / name).parent_path());
  const File file = File::create(to / name);
  file.write(read_file(from / name, kMaxTokenizerFileBytes));
  file.sync();
}

class ProgressLog {
 public:
  explicit ProgressLog(int64_t total_bytes) : total_(static_cast<double>(total_bytes)) {}

  void add(int64_t bytes) {
    constexpr double kSecondsBetweenLines = 3;
    done_ += static_cast<double>(bytes);
    if (now_seconds() - last_line_ < kSecondsBetweenLines) return;
    last_line_ = now_seconds();
    log::info("{:.0f}%: {} of {}, about {} left", 100 * done_ / total_, format_bytes(done_),
              format_bytes(total_), format_duration(elapsed() * (total_ - done_) / done_));
  }
  double elapsed() const { return now_seconds() - start_; }

 private:
  double total_;
  double done_ = 0;
  double start_ = now_seconds();
  double last_line_ = start_;
};

}  // namespace

void convert_checkpoint(const ConvertOptions& options) {
  if (options.quantization == Quantization::Fp8) {
    fail_usage("fp8 weights are made as a model loads: convert without --quantize, and pass it to the run");
  }
  if (options.ranks < 1 || options.ranks > kMaxShardRanks) {
    fail_usage("cannot convert for {} ranks; expected 1 to {}", options.ranks, kMaxShardRanks);
  }
  // Where the folder has weights of its own, those are converted, and N-gpu folders in it need not agree.
  if (!holds_weights(options.source)) require_one_model(options.source, {});
  const StoredModel model =
      open_stored_model(options.source, {.ranks = options.ranks, .adapter = options.adapter});
  check_rank_count(model.architecture, options.ranks);
  const ModelInfo& info = model.architecture.info;
  if (options.tokenizer)
    load_given_tokenizer(options.tokenizer_name, *options.tokenizer, tokenizer_folder_of(model.checkpoint),
                         info);
  const fs::path target = options.output_dir / fmt::format("{}-gpu", options.ranks);
  check_target(target, model.checkpoint.folder, options.overwrite);
  ShardSet shards = plan_shards(model, options);
  const fs::path tokenizer = options.tokenizer.value_or(tokenizer_folder_of(model.checkpoint));

  // The target may be a link to another disk, and files can only be renamed within one.
  const Staging staging(fs::weakly_canonical(target));
  for (const char* name : kTokenizerFiles) copy_if_present(name, tokenizer, staging.folder());
  copy_if_present(kGenerationConfig, model.checkpoint.folder, staging.folder());
  const int64_t bytes = shard_bytes(shards);
  const std::uintmax_t available = fs::space(staging.folder()).available;
  if (available < static_cast<std::uintmax_t>(bytes)) {
    fail("the shards need {}, but the disk that holds {} has {} free", format_bytes(bytes), target.string(),
         format_bytes(available));
  }
  shards.source = source_of(model.checkpoint, options);
  const auto has_zero_points = [](const ShardedTensor& tensor) {
    return tensor.tensor->quantization().format.zero_points;
  };
  require_like_siblings({model, options.dtype.value_or(info.stored_dtype), shards.quantization, tokenizer,
                         shards.source, std::ranges::any_of(shards.tensors, has_zero_points)},
                        options.output_dir, target);

  log::info("converting {} ({}, {} parameters) into {} of shards", model.checkpoint.folder.string(),
            info.family, info.parameters, format_bytes(bytes));
  ProgressLog progress(bytes);
  staging.commit(target,
                 write_shards(shards, staging.folder(), [&](int64_t written) { progress.add(written); }));
  log::info("wrote {} in {}", target.string(), format_duration(progress.elapsed()));
  if (holds_weights(options.output_dir))
    log::info("{} has weights of its own too, so run these with --model {}", options.output_dir.string(),
              target.string());
}

}  // namespace lockstep
