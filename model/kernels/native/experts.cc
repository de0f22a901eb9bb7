// A routed feed-forward layer as one XLA custom call.
//
// The step's tokens are grouped by expert, so a chosen expert's weights are read once and the others not at all.
// A token's results are added in the order of its own router's scores, which no other token has a say in.
#include <cmath>
#include <numeric>

#include "products.h"

namespace hloserve {
namespace {

using Stacked = ffi::Buffer<ffi::U8, 4>;  // [experts][panels][tiles][tile bytes]

// Each token's choices, [tokens][chosen], best first.
struct Choices {
  std::vector<int32_t> experts;
  std::vector<float> weights;
};

// Takes the largest logits, the lower expert on a tie, and weighs them by a softmax over all logits or over their own.
void choose(const float* logits, int count, int chosen, bool renormalise, int32_t* experts, float* weights) {
  int found = 0;
  for (int expert = 0; expert < count; ++expert) {
    if (found == chosen && !(logits[expert] > logits[experts[chosen - 1]])) continue;
    int place = found < chosen ? found++ : chosen - 1;
    for (; place > 0 && logits[expert] > logits[experts[place - 1]]; --place) experts[place] = experts[place - 1];
    experts[place] = expert;
  }
  const float peak = logits[experts[0]];
  float total = 0;
  for (int i = 0; i < chosen; ++i) weights[i] = std::exp(logits[experts[i]] - peak);
  for (int i = 0; i < (renormalise ? chosen : count); ++i) total += renormalise ? weights[i] : std::exp(logits[i] - peak);
  for (int i = 0; i < chosen; ++i) weights[i] /= total;
}

// Sorts the choices by expert. Returns a run for each expert that has any, and sets the row of each choice.
std::vector<Run> group_by_expert(const std::vector<int32_t>& experts, int count, std::vector<int32_t>& rows) {
  std::vector<int32_t> next_row(count + 1);
  for (const int32_t expert : experts) ++next_row[expert + 1];
  std::partial_sum(next_row.begin(), next_row.end(), next_row.begin());
  std::vector<Run> runs;
  for (int expert = 0; expert < count; ++expert) {
    if (const int32_t size = next_row[expert + 1] - next_row[expert]) runs.push_back({expert, next_row[expert], size});
  }
  for (size_t i = 0; i < experts.size(); ++i) rows[i] = next_row[experts[i]]++;
  return runs;
}

ffi::Error routed(int32_t isa_index, int32_t threads, int32_t gate_format, int32_t up_format, int32_t down_format,
                  int32_t activation, int32_t width, int32_t chosen, bool renormalise, float epsilon, float scale,
                  Count live, Rows x, Vector norm, Rows residual, Rows logits, Stacked gates, Stacked ups, Stacked downs,
                  ffi::Result<Rows> out) {
  const int64_t tokens = *live.typed_data(), hidden = x.dimensions()[1];
  const int count = static_cast<int>(logits.dimensions()[1]);
  const std::optional<Matrix> gate = Matrix::of(gates, gate_format, width, hidden);
  const std::optional<Matrix> up = Matrix::of(ups, up_format, width, hidden);
  const std::optional<Matrix> down = Matrix::of(downs, down_format, hidden, width);
  const bool has_every_expert = gates.dimensions()[0] == count && ups.dimensions()[0] == count && downs.dimensions()[0] == count;
  if (!can_run(isa_index, live, x) || !gate || !up || !down || !has_every_expert || chosen < 1 || chosen > count ||
      logits.dimensions()[0] != x.dimensions()[0] || out->element_count() != x.element_count() ||
      !is_absent_or(norm, hidden) || !is_absent_or(residual, x.element_count())) {
    return misfit();
  }
  const Isa& isa = *supported_isa(isa_index);

  const int64_t pairs = tokens * chosen;
  Choices choices{std::vector<int32_t>(pairs), std::vector<float>(pairs)};
  for (int64_t t = 0; t < tokens; ++t) {
    choose(logits.typed_data() + t * count, count, chosen, renormalise, &choices.experts[t * chosen], &choices.weights[t * chosen]);
  }
  std::vector<int32_t> rows(pairs);
  const std::vector<Run> runs = group_by_expert(choices.experts, count, rows);

  thread_local Scratch inner_scratch, outer_scratch;
  float *inner = inner_scratch.get<float>(pairs * width), *outer = outer_scratch.get<float>(pairs * hidden);
  const Input input{x.typed_data(), tokens, hidden, {data_or_null(norm), epsilon}, runs, rows.data(), chosen};
  gated_product(isa, threads, input, *gate, *up, Activation{activation}, inner);
  plain_product(isa, threads, {inner, pairs, width, {}, runs}, *down, outer);

  const float* added = data_or_null(residual);
  parallel_for(threads, tokens, [&](int64_t t) {
    float* sum = out->typed_data() + t * hidden;
    if (added) std::copy_n(added + t * hidden, hidden, sum);
    else std::fill_n(sum, hidden, 0.0f);
    for (int64_t pair = t * chosen; pair < (t + 1) * chosen; ++pair) {
      const float weight = scale * choices.weights[pair], *result = outer + rows[pair] * hidden;
      for (int64_t i = 0; i < hidden; ++i) sum[i] += weight * result[i];
    }
  });
  return ffi::Error::Success();
}

}  // namespace

EXPORT_HANDLER(hloserve_routed);
XLA_FFI_DEFINE_HANDLER_SYMBOL(hloserve_routed, routed,
                              bind_kernel()
                                  .Attr<int32_t>("gate_format")
                                  .Attr<int32_t>("up_format")
                                  .Attr<int32_t>("down_format")
                                  .Attr<int32_t>("activation")
                                  .Attr<int32_t>("width")
                                  .Attr<int32_t>("chosen")
                                  .Attr<bool>("renormalise")
                                  .Attr<float>("epsilon")
                                  .Attr<float>("scale")
                                  .Arg<Count>()
                                  .Arg<Rows>()
                                  .Arg<Vector>()
                                  .Arg<Rows>()
                                  .Arg<Rows>()
                                  .Arg<Stacked>()
                                  .Arg<Stacked>()
                                  .Arg<Stacked>()
                                  .Ret<Rows>());

}  // namespace hloserve
