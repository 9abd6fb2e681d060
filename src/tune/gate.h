#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tune/effect.h"
#include "tune/sample.h"

// A candidate passes if it gives the baseline's bits, wins on one workload and loses on none.
namespace cleave::tune {

enum class Side : uint8_t { baseline, candidate };

// Two things that run the same workloads.
class Contest {
 public:
  virtual ~Contest() = default;

  virtual Sample run(Side side, int workload) = 0;

  // Starts again whatever the two do not share, so that luck in where their memory lies does not carry over.
  virtual void renew() = 0;
};

// Whether the time is up, or the user has had enough.
using StopRequest = std::function<bool()>;

// A contest that has to wait may throw this to grant the request.
class Stopped : public std::exception {};

enum class Verdict : uint8_t { accepted, different_bits, loss, no_win, unfinished };

std::string_view verdict_name(Verdict verdict);

struct Outcome {
  Verdict verdict = Verdict::unfinished;
  std::string reason;
  std::vector<Effect> effects;  // of the workloads that were timed; a winner's is from its second measurement
};

enum class Purpose : uint8_t {
  decide,   // ends at the first reason to reject
  explain,  // the same verdict, but times every workload even after a loss
  survey,   // times every workload, and neither confirms a win nor looks closely for a loss
};

// Throws if the baseline does not give the same bits every time.
Outcome judge(Contest& contest, const std::vector<std::string>& workloads, Purpose purpose,
              const StopRequest& stop);

}  // namespace cleave::tune
