#include "ops/problem.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lockstep::test {

int64_t total(const Lengths& lengths) { return std::accumulate(lengths.begin(), lengths.end(), int64_t{0}); }

std::vector<int> positions_of(const Lengths& lengths) {
  std::vector<int> positions;
  for (const int length : lengths) {
    for (int p = 0; p < length; ++p) positions.push_back(p);
  }
  return positions;
}

Operand output(std::string name, DType dtype, Expected expected, Memory use) {
  Values before(expected.value.rows, expected.value.cols, NAN);
  return {std::move(name), dtype, std::move(before), std::move(expected), false, use};
}

Schedule all_at_once(const Lengths& lengths) { return {lengths}; }

Schedule one_by_one(const Lengths& lengths) {
  Schedule schedule(lengths.size(), Lengths(lengths.size()));
  for (size_t s = 0; s < lengths.size(); ++s) schedule[s][s] = lengths[s];
  return schedule;
}

Schedule in_chunks(const Lengths& lengths, const std::vector<int>& sizes) {
  Schedule schedule;
  size_t turn = 0;
  for (Lengths left = lengths; total(left) > 0;) {
    Lengths& step = schedule.emplace_back();
    for (int& tokens : left) tokens -= step.emplace_back(std::min(tokens, sizes[turn++ % sizes.size()]));
  }
  return schedule;
}

Schedule as_served(const Lengths& lengths) {
  Schedule schedule(4);
  for (size_t s = 0; s < lengths.size(); ++s) {
    int left = lengths[s];
    for (int step = 3; step > 0; --step) {
      left -= schedule[step].emplace_back(std::min(left, step == 1 && s % 2 == 0 ? left * 2 / 3 : 1));
    }
    schedule[0].push_back(left);
  }
  std::erase_if(schedule, [](const Lengths& step) { return total(step) == 0; });
  return schedule;
}

namespace {

struct PlannedStep {
  Batch batch;
  std::vector<int64_t> rows;  // The problem's row for each of the batch's.
};

struct Plan {
  std::vector<PlannedStep> steps;
  std::vector<int64_t> first_rows;  // Of each sequence.
  int64_t page_count = 0;
  StepLimits limits;
};

// Pages and slots are dealt out in a scrambled order.
Plan make_plan(const Problem& problem, const Schedule& schedule) {
  Plan plan;
  Random random(1);
  const Lengths& lengths = problem.lengths;
  for (const int length : lengths) plan.page_count += ceil_div(length, kPageTokens);
  const std::vector<int32_t> slots = random.permutation(std::ssize(lengths));
  const std::vector<int32_t> free_pages = random.permutation(plan.page_count);
  std::vector<std::vector<int32_t>> pages;
  Lengths done;
  auto next_page = free_pages.begin();
  for (size_t s = 0; s < lengths.size(); ++s) {
    plan.first_rows.push_back(s == 0 ? 0 : plan.first_rows.back() + lengths[s - 1]);
    pages.emplace_back(next_page, next_page + ceil_div(lengths[s], kPageTokens));
    next_page += std::ssize(pages.back());
    done.push_back(s == 0 ? 0 : problem.shared_prefix);
    for (int p = 0; p < done[s] / kPageTokens; ++p) pages[s][p] = pages[0][p];
  }

  for (const Lengths& counts : schedule) {
    auto& [batch, rows] = plan.steps.emplace_back();
    for (size_t s = 0; s < lengths.size(); ++s) {
      if (counts[s] == 0) continue;
      const auto listed = static_cast<int32_t>(batch.pages.size());
      const auto unseen = static_cast<int32_t>(first_visible(done[s], problem.window) / kPageTokens);
      batch.runs.push_back({static_cast<int32_t>(rows.size()), counts[s], done[s], slots[s], listed,
                            problem.window > 0 ? listed - unseen : 0, is_long(s) ? 1 : 0});
      for (int t = 0; t < counts[s]; ++t) rows.push_back(plan.first_rows[s] + done[s]++);
      batch.output_rows.push_back(static_cast<int32_t>(rows.size()) - 1);
      if (problem.workload.head_dim == 0) continue;
      batch.pages.insert(batch.pages.end(), pages[s].begin() + unseen,
                         pages[s].begin() + ceil_div(done[s], kPageTokens));
    }
    for (const int64_t row : rows) batch.tokens.push_back(problem.tokens.empty() ? 0 : problem.tokens[row]);
    plan.limits.rows = std::max(plan.limits.rows, std::ssize(rows));
    plan.limits.page_entries = std::max(plan.limits.page_entries, std::ssize(batch.pages));
  }
  plan.limits.runs = plan.limits.outputs = plan.limits.samples = std::ssize(lengths);
  plan.limits.rows = std::max(plan.limits.rows, plan.limits.runs);
  plan.limits.positions = std::ranges::max(lengths);
  return plan;
}

std::string judge(const Operand& operand, const Values& found) {
  if (operand.scratch) return "";
  const std::string fault =
      operand.after ? mismatch(found, *operand.after) : difference(found, operand.before);
  return fault.empty() ? "" : fmt::format("{}: {}\n", operand.name, fault);
}

}  // namespace

Outcome solve(Rig& rig, const Problem& problem, const Arrangement& arrangement) {
  const Plan plan =
      make_plan(problem, arrangement.schedule.empty() ? as_served(problem.lengths) : arrangement.schedule);
  Workload workload = problem.workload;
  workload.limits = plan.limits;
  workload.vocab = std::max<int64_t>(workload.vocab, 16);
  rig->prepare(workload);

  Stage stage{rig, [&](int64_t bytes) { return rig.cache(plan.page_count, bytes, arrangement.far_cache); },
              [&](int64_t bytes) { return rig.cache(plan.limits.runs, bytes, arrangement.far_cache); }};
  const Apply apply = problem.set_up(stage);
  std::vector<Matrix> matrices;
  std::vector<Values> found;
  for (const Operand& operand : problem.operands) {
    const bool near = arrangement.layout == Layout::Far && &operand != &problem.operands.back();
    matrices.push_back(rig.matrix(operand.dtype, plan.limits.rows, operand.before.cols,
                                  near ? Layout::Aligned : arrangement.layout, operand.use));
    found.push_back(operand.before);
  }

  for (const auto& [batch, rows] : plan.steps) {
    for (size_t i = 0; i < matrices.size(); ++i) {
      Values part(std::ssize(rows), matrices[i].cols);
      for (int64_t r = 0; r < part.rows; ++r) part.copy_row(r, problem.operands[i].before, rows[r]);
      rig.write(matrices[i], part);
    }
    rig->executor().run(batch, arrangement.replayable, [&](const Step& step) {
      if (step.rows > plan.limits.rows) throw std::logic_error("a step was padded past its limits");
      std::vector<Matrix> views = matrices;
      for (Matrix& view : views) view.rows = step.rows;
      apply(rig->ops(), step, views);
    });
    for (size_t i = 0; i < matrices.size(); ++i) {
      const Values part = rig.read(matrices[i].first_rows(std::ssize(rows)));
      for (int64_t r = 0; r < part.rows; ++r) found[i].copy_row(rows[r], part, r);
    }
  }

  Outcome outcome;
  for (size_t i = 0; i < found.size(); ++i) {
    for (size_t s = 1; s < plan.first_rows.size(); ++s) {
      for (int p = 0; p < problem.shared_prefix; ++p) found[i].copy_row(plan.first_rows[s] + p, found[i], p);
    }
    outcome.faults += judge(problem.operands[i], found[i]);
    if (problem.operands[i].after) outcome.results.push_back(std::move(found[i]));
  }
  if (rig.wrote_out_of_bounds()) outcome.faults += "memory next to a matrix or a cache entry was written\n";
  return outcome;
}

std::string faults(const Target& target, const Problem& problem, const Arrangement& arrangement,
                   const BackendOptions& options) {
  Rig rig(target, options);
  return solve(rig, problem, arrangement).faults;
}

std::string difference(const Outcome& found, const Outcome& wanted) {
  std::string text = found.faults;
  for (size_t i = 0; i < found.results.size(); ++i) text += difference(found.results[i], wanted.results[i]);
  return text;
}

}  // namespace lockstep::test
