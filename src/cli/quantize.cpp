#include <csignal>
#include <cstdlib>

#include "base/error.h"
#include "base/format_size.h"
#include "base/host.h"
#include "base/log.h"
#include "cli/command.h"
#include "cli/download_bar.h"
#include "cli/engine_flags.h"
#include "cli/quantize_passages.h"
#include "models/describe.h"
#include "quantize/export.h"

namespace cleave {
namespace {

using quantize::Comparison;

constexpr int kMaxTokens = 1 << 16;
constexpr uint64_t kDefaultShardBytes = 5'000'000'000;

struct Report {
  DType format;
  uint64_t original_bytes;
  uint64_t bytes;
  std::optional<Comparison> comparison;
};

std::string as_json(const Report& report) {
  const std::optional<Comparison>& measured = report.comparison;
  return fmt::format(
      R"({{"version": 1, "format": "{}", "original_bytes": {}, "bytes": {}, "tokens": {}, "kl_divergence": {}, "top1_agreement": {}}})"
      "\n",
      format_name(report.format), report.original_bytes, report.bytes, measured ? measured->tokens : 0,
      measured ? fmt::format("{}", measured->kl_divergence) : "null",
      measured ? fmt::format("{}", measured->top1_agreement) : "null");
}

std::string as_table(const Report& report) {
  std::string text =
      fmt::format("Format           {}\nSize             {}, {:.1f}% of the original's {}\n",
                  format_name(report.format), format_size(report.bytes),
                  100.0 * static_cast<double>(report.bytes) / static_cast<double>(report.original_bytes),
                  format_size(report.original_bytes));
  if (const std::optional<Comparison>& measured = report.comparison) {
    text += fmt::format("KL divergence    {:.4g} nats, the mean of {} tokens\nTop-1 agreement  {:.1f}%\n",
                        measured->kl_divergence, measured->tokens, 100 * measured->top1_agreement);
  }
  return text;
}

class QuantizeCommand final : public Command {
 public:
  std::vector<Flag> flags() override {
    return {
        text_flag("MODEL", "A hub name or a folder, with unquantized safetensors weights", model_),
        format_flag("--format", "Of the new checkpoint's weights", format_, quantize::kExportable),
        text_flag("--output", "The folder to make; it must be new or empty", output_),
        size_flag("--max-shard-size", "Of each file of weights; by default 5GB", shard_bytes_),
        text_flag("--text",
                  "A UTF-8 file to compare the two models on; by default the original writes a text", text_),
        integer_flag("--tokens", "How many to compare on; 0 skips the comparison", tokens_, 0, kMaxTokens),
        switch_flag("--json", "Print the report as JSON", json_),
        threads_flag(threads_),
        log_level_flag(log_level_),
    };
  }

  int run() override {
    if (!format_) fail("--format is required: fp8, mxfp8 or nvfp4");
    if (output_.empty()) fail("--output is required: the folder to make");
    if (tokens_ == 0 && !text_.empty()) fail("--text is for the comparison, which --tokens 0 skips");
    std::signal(SIGXFSZ, SIG_IGN);  // so that a limit on file sizes gets an error, as a full disk does
    auto folder = std::make_unique<quantize::OutputFolder>(output_);
    const std::filesystem::path path = folder->path();
    const std::unique_ptr<Checkpoint> original = open_original();
    const std::vector<quantize::Passage> passages = passages_for(*original);

    ThreadPool pool(threads_ ? *threads_ : usable_cores());
    log::info("Writing {} in {}", path.string(), format_name(*format_));
    Report report{*format_, original->weight_bytes(),
                  quantize::export_checkpoint(*original, *format_, shard_bytes_.value_or(kDefaultShardBytes),
                                              pool, *folder)};
    folder->publish();
    folder.reset();
    log::info("{} is complete", path.string());

    if (!passages.empty()) {
      log::info("Comparing it with the original");
      report.comparison = quantize::compare(*original, *open_checkpoint(path), passages, pool);
    }
    fmt::print("{}", (json_ ? as_json : as_table)(report));
    return EXIT_SUCCESS;
  }

 private:
  std::unique_ptr<Checkpoint> open_original() const {
    const auto approve = [&](const ModelPreview& preview) {
      quantize::check_exportable(model_, preview.config);
    };
    std::unique_ptr<Checkpoint> checkpoint = open_checkpoint(locate_model(model_, {approve, DownloadBar()}));
    quantize::check_exportable(
        model_, checkpoint->format() == CheckpointFormat::gguf ? nullptr : &checkpoint->metadata());
    return checkpoint;
  }

  // Before the writing, so that a bad file is known at once.
  std::vector<quantize::Passage> passages_for(const Checkpoint& original) const {
    if (tokens_ == 0) return {};
    const ModelSpec model = describe_model(original);
    auto passages = choose_passages(text_, tokens_, *load_tokenizer(original, model.vocab_size), model);
    const uint64_t available = available_memory();
    if (original.weight_bytes() < available / 10 * 9) return passages;
    log::warning("The comparison is skipped: it has to load the original's {}, and {} of memory is available",
                 format_size(original.weight_bytes()), format_size(available));
    return {};
  }

  std::string model_, output_, text_;
  std::optional<DType> format_;
  std::optional<uint64_t> shard_bytes_;
  int tokens_ = 2048;
  bool json_ = false;
  std::optional<int> threads_;
  std::string log_level_ = "info";
};

}  // namespace

std::unique_ptr<Command> make_quantize_command() { return std::make_unique<QuantizeCommand>(); }

}  // namespace cleave
