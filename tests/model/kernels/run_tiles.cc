// Runs one instruction set's inner loops on arrays from standard input, without XLA, so that they can be
// tested under emulation. Every buffer ends at an inaccessible page and follows a run of guard bytes.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "isa.h"

using namespace hloserve;

std::vector<std::pair<uint8_t*, uint8_t*>> guards;

template <typename T>
T* guarded(size_t count) {
  const size_t page = getpagesize(), size = (count * sizeof(T) / page + 2) * page;
  auto* start = static_cast<uint8_t*>(mmap(nullptr, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(start + size, page, PROT_NONE);
  std::memset(start, 0xff, size);  // As floats of either width, these are NaN.
  guards.emplace_back(start, start + size - count * sizeof(T));
  return reinterpret_cast<T*>(guards.back().second);
}

template <typename T>
T* read_array(size_t count) {
  T* array = guarded<T>(count);
  if (std::fread(array, sizeof(T), count, stdin) != count) std::exit(3);
  return array;
}

// Takes the rows through each pair of panels, a block of columns at a time.
void multiply_in_place(const Isa& isa, const Matrix& matrix, const float* x, int count, const Epilogue& epilogue) {
  const float** rows = guarded<const float*>(count);
  for (int r = 0; r < count; ++r) rows[r] = x + r * matrix.columns;
  float *widened = guarded<float>(kBlock * kPair), *sums = guarded<float>(count * kPair);
  for (int64_t panel = 0; panel < matrix.panels; panel += 2) {
    for (int64_t first = 0; first < matrix.columns; first += kBlock) {
      const Stretch stretch{first, std::min<int64_t>(kBlock, matrix.columns - first)};
      isa.widen(matrix, {panel, panel + 1 < matrix.panels ? 2 : 1}, first, stretch.length, widened, kBlock * kPanel);
      const int width = static_cast<int>(std::min<int64_t>(kPair, matrix.rows - panel * kPanel));
      const bool is_last = first + kBlock >= matrix.columns;
      isa.multiply_rows({rows, count, &stretch, 1, widened, kBlock * kPanel, width, sums, !first, {matrix.data, kLine, 0},
                         is_last ? &epilogue : nullptr, 0, panel * kPanel});
    }
  }
}

// Writes the products of the normalised rows with three panels, and then their SwiGLU with themselves.
void linear(const Isa& isa, Format format, int tiles, int tokens) {
  constexpr int kPanels = 3, kRows = kPanels * kPanel;
  const Intake intake = isa.intake(format);
  const int columns = tiles * layout_of(format).blocks * kBlock, panel_bytes = tiles * tile_bytes(format);
  const int blocks = columns / kBlock, bytes = rounded_block_bytes(intake.rounding);
  const uint8_t* weights = read_array<uint8_t>(kPanels * panel_bytes);
  const float *norm = read_array<float>(columns), *x = read_array<float>(tokens * columns);
  float* out = guarded<float>(tokens * kRows);
  const bool is_in_place = intake.rounding == Rounding::kNone && tokens >= intake.many_tokens;
  float* normed = guarded<float>(tokens * columns);
  for (int t = 0; t < tokens; ++t) isa.map_row({RowFunction::kRmsNorm, 1e-5f, norm}, x + t * columns, columns, normed + t * columns);
  if (is_in_place) multiply_in_place(isa, {Storage::kPacked, format, weights, kRows, columns, kPanels, panel_bytes}, normed, tokens, {out, kRows});
  for (int first = 0; !is_in_place && first < tokens; first += intake.group) {
    const int size = std::min(intake.group, tokens - first);
    uint8_t* activations = guarded<uint8_t>(blocks * size * bytes);
    for (int t = 0; t < size; ++t) {
      float* row = guarded<float>(columns);
      std::copy_n(normed + (first + t) * columns, columns, row);
      round_activations(isa, format, intake.rounding, row, blocks, activations + t * bytes, size);
    }
    for (int panel = 0; panel < kPanels; ++panel) {
      const uint8_t* own = weights + panel * panel_bytes;
      float* products = guarded<float>(size * kPanel);
      isa.multiply({format, own, tiles, activations, size, own, kLine, products, size == tokens});
      for (int t = 0; t < size; ++t) std::copy_n(products + t * kPanel, kPanel, out + (first + t) * kRows + panel * kPanel);
    }
  }
  std::fwrite(out, sizeof(float), tokens * kRows, stdout);
  isa.finish({out, kRows, nullptr, nullptr, out, nullptr, 1, {Curve::kSwish, 1}}, out, kRows, tokens, kRows, 0, 0);
  std::fwrite(out, sizeof(float), tokens * kRows, stdout);
}

void attention(const Isa& isa, CacheType type, int width, int tokens) {
  const float *q = read_array<float>(tokens * width), *k = read_array<float>(tokens * width), *v = read_array<float>(tokens * width);
  const bool is_quantised = type == CacheType::kQ8_0;
  const int pages = (tokens + kPage - 1) / kPage, blocks = width / kBlock;
  const int page_bytes = 2 * kPage * (is_quantised ? width + 2 * blocks : width * (type == CacheType::kFloat16 ? 2 : 4));
  int32_t* table = guarded<int32_t>(pages);
  for (int i = 0; i < pages; ++i) table[i] = pages - 1 - i;
  const HeadPages head{guarded<uint8_t>(pages * page_bytes), table, page_bytes, width, width, type};
  for (int t = 0; t < tokens; ++t) isa.store(head, t, k + t * width, v + t * width);
  for (int first = 0, rows = 1; first < tokens; first += rows, rows = rows % isa.query_group + 1) {
    rows = std::min(rows, tokens - first);
    auto* quantised = guarded<QuantisedBlock>(blocks * rows);
    for (int r = 0; is_quantised && r < rows; ++r) isa.quantise(Format::kQ8_0, q + (first + r) * width, blocks, quantised + r, rows);
    const void* queries = is_quantised ? static_cast<const void*>(quantised) : q + first * width;
    constexpr int kSegment = 2 * kPage;
    const int segments = (first + rows - 1) / kSegment + 1, stride = segments * partial_stride(width);
    Partial* partials = guarded<Partial>(rows * stride);
    for (int segment = 0; segment < segments; ++segment) {
      HeadPages rest = head;
      rest.table += segment * kSegment / kPage;
      QueryGroup group{rows, {}, first + rows - segment * kSegment, queries, guarded<float>(rows * kSegment), kSegment,
                       partials + segment * partial_stride(width), stride};
      for (int r = 0; r < rows; ++r) group.lengths[r] = std::clamp(first + r + 1 - segment * kSegment, 0, kSegment);
      isa.attend(rest, group);
    }
    float* out = guarded<float>(rows * width);
    for (int r = 0; r < rows; ++r) isa.merge(partials + r * stride, (first + r) / kSegment + 1, width, out + r * width);
    std::fwrite(out, sizeof(float), rows * width, stdout);
  }
}

// Writes the GELU of the rows' layer norm times a plain matrix or one of 2-bit codes, and then those results' attention to each other.
void many_rows(const Isa& isa, Storage storage, int inputs, int rows) {
  constexpr int kOutputs = 50;
  Matrix matrix{storage, Format::kFloat32, nullptr, kOutputs, inputs, 2, (inputs + kBlock - 1) / kBlock * kBlock * kPanel / 4};
  matrix.data = read_array<uint8_t>(storage == Storage::kCodes ? 2 * matrix.panel_bytes : kOutputs * inputs * sizeof(float));
  if (storage == Storage::kCodes) matrix.coding = {2, inputs, read_array<float>(kPair / kTableRows * table_entries(2))};
  float *x = read_array<float>(rows * inputs), *out = guarded<float>(rows * kOutputs), *mixed = guarded<float>(rows * kOutputs);
  for (int r = 0; r < rows; ++r) isa.map_row({RowFunction::kLayerNorm, 1e-5f}, x + r * inputs, inputs, x + r * inputs);
  Epilogue epilogue{out, kOutputs};
  epilogue.activation = {Curve::kGelu};
  multiply_in_place(isa, matrix, x, rows, epilogue);
  std::fwrite(out, sizeof(float), rows * kOutputs, stdout);
  const Strided each{out, kOutputs, 1};
  float* scratch = guarded<float>((2 * kOutputs + 2 * kKeyBlock + 32) * kQueryBlock);
  isa.attend_block({each, each, each, {}, nullptr, 0, mixed, kOutputs, rows, rows, kOutputs, kOutputs, 0.1f, false, scratch});
  std::fwrite(mixed, sizeof(float), rows * kOutputs, stdout);
}

// Takes the set's name, the kernel and its three numbers. Lists the sets that the processor runs on standard error.
int main(int, char** arguments) {
  const Isa* isa = nullptr;
  for (int i = 0; supported_isa(i); ++i) {
    std::fprintf(stderr, "%s\n", supported_isa(i)->name);
    if (!std::strcmp(supported_isa(i)->name, arguments[1])) isa = supported_isa(i);
  }
  if (!isa) return 2;
  const int kind = std::atoi(arguments[3]), size = std::atoi(arguments[4]), tokens = std::atoi(arguments[5]);
  if (arguments[2][0] == 'l') linear(*isa, Format{kind}, size, tokens);
  else if (arguments[2][0] == 'm') many_rows(*isa, Storage{kind}, size, tokens);
  else attention(*isa, CacheType{kind}, size, tokens);
  const auto is_intact = [](auto guard) { return std::all_of(guard.first, guard.second, [](uint8_t b) { return b == 0xff; }); };
  return std::all_of(guards.begin(), guards.end(), is_intact) ? 0 : 4;
}
