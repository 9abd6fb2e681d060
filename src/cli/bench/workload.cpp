#include "cli/bench/workload.h"

#include <sys/resource.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>
#include <thread>

#include "base/error.h"

namespace cleave::bench {
namespace {

// Common enough to be one token each, after a space, in the vocabularies of today's models.
constexpr std::array kWords{
    "air",    "animal", "answer",  "area",   "art",    "bank",   "bed",    "bird",   "black",  "blue",
    "body",   "book",   "box",     "bring",  "build",  "car",    "change", "child",  "city",   "class",
    "cold",   "color",  "country", "day",    "deep",   "door",   "dream",  "early",  "earth",  "field",
    "fire",   "fish",   "food",    "forest", "friend", "game",   "garden", "glass",  "gold",   "green",
    "group",  "hand",   "heart",   "home",   "horse",  "house",  "idea",   "island", "king",   "land",
    "large",  "letter", "light",   "line",   "market", "money",  "moon",   "music",  "name",   "night",
    "number", "ocean",  "old",     "open",   "paper",  "party",  "people", "plant",  "power",  "rain",
    "read",   "red",    "river",   "road",   "rock",   "room",   "school", "ship",   "small",  "snow",
    "song",   "sound",  "star",    "stone",  "story",  "street", "summer", "sun",    "table",  "time",
    "town",   "train",  "tree",    "voice",  "walk",   "water",  "white",  "wind",   "window", "world"};

// Random from the first word on, so that no two prompts share a prefix worth caching. Warm-up requests
// have negative indices.
std::string make_prompt(const Workload& workload, int index) {
  std::seed_seq seed{workload.seed, index};
  std::mt19937 random(seed);
  std::string prompt;
  for (int word = 0; word < workload.input_len; ++word) {
    prompt += word > 0 ? " " : "";
    prompt += kWords[random() % kWords.size()];
  }
  return prompt;
}

// A thread and an open connection for each request in flight.
class Senders {
 public:
  explicit Senders(size_t limit) : limit_(limit) {}

  // Waits until fewer than the limit are busy.
  void start(std::function<void(WebClient&)> job) {
    Sender* sender = take();
    sender->thread = std::jthread([this, sender, job = std::move(job)] {
      job(sender->client);
      const std::lock_guard lock(mutex_);
      idle_.push_back(sender);
      freed_.notify_one();
    });
  }

  void wait_for_all() {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [&] { return idle_.size() == senders_.size(); });
  }

 private:
  struct Sender {
    WebClient client;
    std::jthread thread;
  };

  Sender* take() {
    std::unique_lock lock(mutex_);
    if (idle_.empty() && senders_.size() < limit_) return &senders_.emplace_back();
    freed_.wait(lock, [&] { return !idle_.empty(); });
    Sender* sender = idle_.back();
    idle_.pop_back();
    return sender;
  }

  size_t limit_;
  std::mutex mutex_;
  std::condition_variable freed_;
  std::vector<Sender*> idle_;
  std::deque<Sender> senders_;  // last, so that its threads are joined first
};

// Each connection takes three descriptors, and the usual soft limit is 1,024.
void allow_many_connections() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

Run run_workload(const Target& target, const Workload& workload) {
  allow_many_connections();
  Run run{.samples = std::vector<Sample>(workload.requests)};
  Senders senders(workload.concurrency);
  const auto send = [&](int index, Sample& sample, std::optional<Clock::time_point> due) {
    senders.start([&, prompt = make_prompt(workload, index), due](WebClient& client) {
      sample = measure(client, target, prompt, workload.output_len, due.value_or(Clock::now()));
    });
  };

  for (int index = 1; index <= workload.warmup; ++index) {
    Sample sample;
    send(-index, sample, std::nullopt);
    senders.wait_for_all();
    if (!sample.error.empty()) fail("the warm-up request to {} failed: {}", target.url, sample.error);
  }

  std::mt19937 random(workload.seed);
  const Clock::time_point start = Clock::now();
  Clock::time_point due = start;
  for (int index = 0; index < workload.requests; ++index) {
    if (!workload.rate) {
      send(index, run.samples[index], std::nullopt);
      continue;
    }
    // Timed from when it was due, or a slow server would hide its delay by holding arrivals back.
    std::this_thread::sleep_until(due);
    send(index, run.samples[index], due);
    const std::chrono::duration<double> gap(std::exponential_distribution(*workload.rate)(random));
    due += std::chrono::duration_cast<Clock::duration>(gap);
  }
  senders.wait_for_all();
  run.seconds = seconds_between(start, Clock::now());
  return run;
}

}  // namespace cleave::bench
