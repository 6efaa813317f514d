// Runs GPT-J from FasterTransformer's ini and CSV files. See docs/fastertransformer.md.

#include "cli/program.h"
#include "compat/gemm_config.h"
#include "compat/gptj_job.h"
#include "core/file.h"
#include "core/log.h"

using namespace lockstep;

namespace {

RunOptions options_for(const World& world, const GptjSettings& settings, const GptjJob& job) {
  RunOptions options = settings.options;
  if (options.tensor_ranks * options.stages != world.size()) {
    log::info("tensor_para_size is {}, but the job has {} rank(s), so that count decides",
              options.tensor_ranks, world.size());
  }
  options.tensor_ranks = 0;
  options.load_tokenizer = false;
  options.prefix_reuse = false;            // Or the timed run would skip the prompts.
  options.speculation = Speculation::Off;  // Or it would guess the first run's outputs.
  options.max_batch = settings.batch * settings.decoding.beam_width;
  options.max_length = job.row_length() + 1;  // One more for start_id.
  return options;
}

int run(World& world, const std::string& named_ini) {
  const Ini ini = Ini::read(named_ini.empty() ? default_gptj_ini().string() : named_ini);
  log::info("reading {}", ini.name());
  warn_of_unknown_names(ini);
  const GptjSettings settings = read_gptj_settings(ini);
  const GptjJob job(ini, settings);

  RunOptions options = options_for(world, settings, job);
  std::optional<FoundGemmConfig> gemm_config;
  if (options.gemm_profile.empty()) options.gemm_profile = gemm_config.emplace(world).path();
  Session session(world, options);
  check_against_model(ini, session.source(), job.row_length());
  if (gemm_config) {
    gemm_config->advise(
        session, {settings.batch, settings.decoding.beam_width, std::max<int64_t>(job.longest_prompt(), 1),
                  settings.sizes, *options.dtype, session.layout().sizes().tensor});
  }

  session.run([&](Engine& engine) {
    engine.apply_rules(job.rules());
    print(fmt::format("Total ranks: {}.\nDevice {}\n", world.size(), session.backend().info().description));
    const std::vector<Tokens> rows = job.rows(engine.generate(job.requests()));
    File::create("out").write(format_out_file(rows));
    print(format_out_summary(rows));

    const double start = now_seconds();
    engine.generate(job.requests());
    print(format_timing_line(settings, job.row_length(), now_seconds() - start));
  });
  return kExitDone;
}

}  // namespace

int main(int argc, char** argv) {
  std::string ini;
  const About about{
      "gptj_example",
      "Continues the prompts in start_ids.csv as a FasterTransformer ini says, and writes the ids to "
      "the file 'out'. It looks for the CSV files beside the ini, then in ../examples/cpp/gptj.",
      "mpirun -n 2 gptj_example ../configs/gptj_config.ini"};
  return run_program(argc, argv, about, [&](Command& command) {
    command.text("ini", "FILE", "Default: ../examples/cpp/gptj/gptj_config.ini, else configs/gptj_config.ini",
                 ini);
    command.action([&](World& world) { return run(world, ini); });
  });
}
