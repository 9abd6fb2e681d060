#include "blocks/attention.h"

#include <array>
#include <optional>

namespace cleave {
namespace {

class Attention final : public Mixer {
 public:
  Attention(const AttentionSpec& spec, WeightLoader& loader, StateSpec& state)
      : kv_heads_(spec.kv_heads),
        head_size_(spec.head_size),
        shape_{spec.heads / spec.kv_heads, spec.window, spec.score_scale},
        cache_format_(spec.cache_format),
        clip_(spec.clip),
        rope_(spec.rope),
        claim_(claim_state(state, state_of(spec))),
        query_(loader.linear(spec.query)),
        key_(loader.linear(spec.key)),
        value_(loader.linear(spec.value)),
        output_(loader.linear(spec.output)) {
    if (spec.query_norm) query_norm_ = loader.norm(*spec.query_norm);
    if (spec.key_norm) key_norm_ = loader.norm(*spec.key_norm);
  }

  void forward(Device& device, Pass& pass, Rows in, Rows out) const override {
    const Rows queries = pass.mixer_scratch[0].rows(in.count, query_.matrix->rows);
    const Rows keys = pass.mixer_scratch[1].rows(in.count, key_.matrix->rows);
    const Rows values = pass.mixer_scratch[2].rows(in.count, value_.matrix->rows);
    device.linear(in, std::array<Projection, 3>{{{&query_, queries}, {&key_, keys}, {&value_, values}}});
    if (query_norm_) query_norm_->apply(device, queries, queries);
    if (key_norm_) key_norm_->apply(device, keys, keys);
    if (clip_) {
      for (const Rows rows : {queries, keys, values}) device.clip(rows, *clip_);
    }
    const Rows angles = pass.angles.get(rope_, pass.positions);
    device.rotate(queries, head_size_, angles, rope_.interleaved);
    device.rotate(keys, head_size_, angles, rope_.interleaved);

    const StateView& state = pass.state[claim_.kind];
    const HeadShare& share = pass.layout.kv_heads;
    const KvCache cache{state.base + claim_.offset, state.page_bytes,     head_size_,
                        share.first(kv_heads_),     share.end(kv_heads_), cache_format_};
    const Rows mixed = pass.mixer_scratch[3].rows(in.count, queries.width);
    device.store_kv(keys, values, state.sequences, cache);
    device.attend(queries, state.sequences, cache, shape_, mixed);
    device.linear(mixed, std::array{Projection{&output_, out}});
  }

 private:
  int kv_heads_;
  int head_size_;
  AttentionShape shape_;
  CacheFormat cache_format_;
  std::optional<float> clip_;
  RopeSpec rope_;
  StateClaim claim_;
  Linear query_, key_, value_, output_;
  std::optional<Norm> query_norm_, key_norm_;
};

}  // namespace

StateKind state_of(const AttentionSpec& spec) {
  return {spec.window > 0 ? Retention::expiring : Retention::growing, spec.window,
          spec.kv_heads * kv_head_bytes(spec.head_size, spec.cache_format)};
}

std::unique_ptr<Mixer> load_block(const AttentionSpec& spec, WeightLoader& loader, StateSpec& state) {
  return std::make_unique<Attention>(spec, loader, state);
}

}  // namespace cleave
