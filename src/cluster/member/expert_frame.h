#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "cluster/model_parts.h"
#include "device/device.h"

// The two frames of the data plane. They are written and read in place, in buffers aligned to 64 bytes.
namespace cleave {

// A request is this header; ExpertCall[calls]; float weights[calls]; int32 ends[sums]; and, from the next
// multiple of 64 bytes, the rows. Each sum is of the weighted outputs of the calls before its end.
struct RequestHeader {
  int32_t layer = 0;
  int32_t rows = 0;
  int32_t calls = 0;
  int32_t sums = 0;
};

struct ExpertRequest {
  RequestHeader header;
  std::span<ExpertCall> calls;
  std::span<float> weights;
  std::span<int32_t> ends;
  std::byte* rows = nullptr;
  std::span<const std::byte> frame;
};

// A reply is the number of sums as an int32 and, from byte 64, one float32 row for each. Zero sums say that
// the worker no longer holds one of the experts.
class FrameFormat {
 public:
  FrameFormat(const ModelParts& parts, const ClusterSettings& settings);

  size_t request_capacity() const;
  size_t reply_capacity() const { return reply_bytes(most_calls_); }

  // Writes the header, and says where the rest goes.
  ExpertRequest start_request(const RequestHeader& header, std::byte* buffer) const;
  void write_row(const ExpertRequest& request, int row, const float* values) const;

  // Throws Error unless every count and index is in range.
  ExpertRequest read_request(std::span<std::byte> frame) const;
  void read_row(const ExpertRequest& request, int row, float* values) const;

  std::span<const std::byte> start_reply(int sums, std::byte* buffer) const;
  Rows reply_rows(int sums, std::byte* buffer) const;

  // Whether the reply holds the `sums` that were asked for. Throws Error if it is neither that nor a refusal.
  bool read_reply(std::span<const std::byte> frame, int sums) const;

 private:
  size_t rows_offset(const RequestHeader& header) const;
  size_t reply_bytes(int sums) const;
  ExpertRequest locate(const RequestHeader& header, std::byte* buffer) const;

  const ModelParts& parts_;
  int width_;
  WireFormat wire_;
  size_t row_bytes_;
  int most_rows_;
  int most_calls_;
};

}  // namespace cleave
