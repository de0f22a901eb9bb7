#include <iterator>

#include "job.h"

namespace hloserve {
namespace {

Intake intake_of(const Context& context, const Matrix& matrix) {
  Intake intake = context.isa.intake(matrix.format);
  const bool would_round = intake.rounding != Rounding::kNone && !is_quantised(matrix.format);
  if (matrix.storage != Storage::kPacked || (would_round && context.precision == Precision::kFloat32)) {
    return {Rounding::kNone, 0, 0, 1};  // Only the loops for many rows widen these, so one row counts as many.
  }
  if (matrix.format == Format::kQ8_0 && context.precision == Precision::kCoarse && context.isa.multiply_coarsely) {
    intake.rounding = Rounding::kCoarseBytes;
  }
  return intake;
}

// In float32 both ways give the same bits, so each expert takes the one that suits its number of rows.
void run(const Job& job) {
  const std::vector<Run>& runs = job.input.runs;
  const auto suits_in_place = [&](const Run& run) { return job.intake.rounding == Rounding::kNone && run.count >= job.intake.many_tokens; };
  if (!job.input.tokens) return;
  if (std::none_of(runs.begin(), runs.end(), suits_in_place)) return multiply_in_groups(job, runs);
  std::vector<Run> in_place, in_groups;
  std::partition_copy(runs.begin(), runs.end(), std::back_inserter(in_place), std::back_inserter(in_groups), suits_in_place);
  multiply_in_place(job, in_place);
  if (!in_groups.empty()) multiply_in_groups(job, in_groups);
}

bool are_alike(const Layer& a, const Layer& b) { return a.matrix.storage == b.matrix.storage && a.matrix.format == b.matrix.format; }

}  // namespace

// Each format wants the input rounded in its own way, so it takes a pass of its own.
void multiply(const Context& context, const Input& input, const std::vector<Layer>& layers) {
  for (size_t first = 0, end = 0; first < layers.size(); first = end) {
    while (end < layers.size() && are_alike(layers[first], layers[end])) ++end;
    run({context.isa, context.threads, intake_of(context, layers[first].matrix), input, &layers[first], end - first, 1});
  }
}

void multiply_gated(const Context& context, const Input& input, Layer gate, const Layer& up) {
  gate.epilogue.factor = up.epilogue.out;
  if (!are_alike(gate, up)) return multiply(context, input, {up, gate});
  const Layer chain[] = {up, gate};
  run({context.isa, context.threads, intake_of(context, up.matrix), input, chain, 2, 2});
}

std::vector<int64_t> Job::panels() const {
  std::vector<int64_t> counts(layer_count / chained);
  for (size_t i = 0; i < counts.size(); ++i) counts[i] = layers[i * chained].matrix.panels;
  return counts;
}

bool Job::has_adapters() const {
  return std::any_of(layers, layers + layer_count, [](const Layer& layer) { return layer.low_rank; });
}

const float* Job::read_token(int64_t token, int64_t padded, float* normed) const {
  const int64_t width = input.width;
  const float* x = input.x + token * width;
  if (input.has_norm() || padded > width) {
    thread_local Scratch scratch;
    float* own = scratch.get<float>(padded);
    if (input.has_norm()) {
      float* result = normed ? normed + token * width : own;
      isa.map_row(input.norm, x, width, result);
      x = result;
    }
    if (padded > width) {
      if (x != own) std::copy_n(x, width, own);
      std::fill(own + width, own + padded, 0.0f);
      x = own;
    }
  }
  return x;
}

void Job::shrink(int64_t first, int64_t end) const {
  if (!has_adapters()) return;
  const int64_t padded = ceil_div(input.width, kBlock) * kBlock;
  thread_local Scratch scratch;
  float* x = scratch.get<float>((end - first) * padded);
  for (int64_t token = first; token < end; ++token) std::copy_n(read_token(token, padded, nullptr), padded, x + (token - first) * padded);
  for (size_t i = 0; i < layer_count; ++i) {
    if (layers[i].low_rank) layers[i].low_rank->shrink(isa, first, end, x);
  }
}

void Job::finish(const Layer& layer, Panels panels, const Run& rows, float* sums, int64_t stride) const {
  for (int i = 0; layer.low_rank && i < panels.count; ++i) {
    layer.low_rank->expand(isa, rows.first, rows.end(), panels.first + i, sums + i * kPanel, stride);
  }
  isa.finish(epilogue_of(layer, rows.expert), sums, stride, rows.count, width_of(layer.matrix, panels), rows.first, panels.first * kPanel);
}

}  // namespace hloserve
