// Gated linear attention over a step's tokens, as an XLA custom call that updates the slots of states in place.
#include "arguments.h"

namespace hloserve {
namespace {

void recur(Arguments& arguments) {
  const Tensor<const float> given_states = arguments.operand<float>();
  const Tensor<const float> query = arguments.operand<float>(), key = arguments.operand<float>(), decay = arguments.operand<float>();
  const Tensor<const float> value = arguments.operand<float>(), rate = arguments.operand<float>();
  const Tensor<const int32_t> positions = arguments.operand<int32_t>();
  const Tensor<const int32_t> before = arguments.operand<int32_t>(), after = arguments.operand<int32_t>();
  const int64_t tokens = positions.count, live = arguments.live(tokens), heads = arguments.integer(1);
  const Tensor<float> states = arguments.result(), out = arguments.result();
  const int64_t depth = key.columns, width = value.columns, slots = states.count / (heads * depth * width);
  arguments.require(states.data == given_states.data && before.count == tokens && after.count == tokens);
  arguments.require(key.rows == tokens * heads && query.count == key.count && decay.count == key.count);
  arguments.require(value.rows == key.rows && out.count == value.count && (!rate.data || rate.count == value.count));
  if (!arguments.fit()) return;
  const auto is_slot = [&](int32_t slot) { return slot >= 0 && slot < slots; };
  if (!arguments.require(std::all_of(before.data, before.data + live, is_slot) && std::all_of(after.data, after.data + live, is_slot))) return;

  // A head's state stays in one core's cache for all of a sequence's tokens.
  parallel_for(arguments.context().threads, heads, [&](int64_t head) {
    const auto state = [&](int32_t slot) { return states.data + (slot * heads + head) * depth * width; };
    for (int64_t token = 0; token < live; ++token) {
      const int64_t keys = (token * heads + head) * depth, values = (token * heads + head) * width;
      arguments.context().isa.recur({query.data + keys, key.data + keys, decay.data + keys, value.data + values,
                                     rate.data ? rate.data + values : nullptr, positions.data[token] ? state(before.data[token]) : nullptr,
                                     state(after.data[token]), out.data + values, depth, width});
    }
  });
}

}  // namespace

DEFINE_KERNEL(recur);

}  // namespace hloserve
