// The geometry of a window that slides over images, which are [batch][height][width][channels].
#pragma once

#include <cstdint>
#include <optional>

namespace hloserve {

// The fields are those of Window in model/kernels/calls.py, after the sizes of the input and the output.
struct Window {
  int64_t batch, height, width, channels, out_height, out_width;
  int64_t rows, columns, row_stride, column_stride, row_dilation, column_dilation, top, left;

  int64_t pixels() const { return batch * out_height * out_width; }
  // Of the padded image, as far as any window reaches.
  int64_t reach_down() const { return (out_height - 1) * row_stride + (rows - 1) * row_dilation + 1; }
  int64_t reach_across() const { return (out_width - 1) * column_stride + (columns - 1) * column_dilation + 1; }
  bool is_padded() const { return top || left || reach_down() > height || reach_across() > width; }

  template <typename Sizes, typename Numbers>
  static std::optional<Window> of(const Sizes& in, const Sizes& out, const Numbers& n) {
    if (in.size() != 4 || out.size() != 4 || n.size() != 8 || in[0] != out[0] || n[6] < 0 || n[7] < 0) return {};
    for (int i = 0; i < 6; ++i) {
      if (n[i] < 1) return {};
    }
    return Window{in[0], in[1], in[2], in[3], out[1], out[2], n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7]};
  }
};

}  // namespace hloserve
