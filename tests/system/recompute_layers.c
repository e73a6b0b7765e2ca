/* Recompute every layer of `qrun vectors --layout cmsis-nn --format c` from the umbrella header alone.
 *
 * Prints each layer's name, its number of outputs, and how many differ.
 */
#include <stdio.h>

#include "vectors.h"

static int64_t multiply_q31(int64_t a, int64_t b) { return (a * b + (1 << 30)) >> 31; }

static int64_t divide_ties_away(int64_t x, int64_t divisor) {
  return (x + (x < 0 ? -divisor : divisor) / 2) / divisor;
}

static int64_t get_power_of_two(int exponent) { return INT64_C(1) << (exponent > 0 ? exponent : 0); }

static int64_t rescale(int64_t x, int32_t multiplier, int32_t shift) {
  return divide_ties_away(multiply_q31(x * get_power_of_two(shift), multiplier), get_power_of_two(-shift));
}

static int64_t compute_window(const qrun_layer *layer, int index) {
  const qrun_dims x = layer->input_dims, w = layer->filter_dims, y = layer->output_dims;
  const int channel = index % y.c, column = index / y.c % y.w;
  const int row = index / y.c / y.w % y.h, image = index / y.c / y.w / y.h;
  int64_t sum = 0, maximum = -128, count = 0;
  for (int tap = 0; tap < w.h * w.w; tap++) {
    const int i = row * layer->stride.h - layer->padding.h + tap / w.w * layer->dilation.h;
    const int j = column * layer->stride.w - layer->padding.w + tap % w.w * layer->dilation.w;
    if (i < 0 || i >= x.h || j < 0 || j >= x.w) continue;
    const int8_t *pixel = layer->input + ((image * x.h + i) * x.w + j) * x.c;
    count++;
    if (layer->kernel == QRUN_CONVOLUTION) {
      const int8_t *group = pixel + channel / (y.c / (x.c / w.c)) * w.c;
      for (int k = 0; k < w.c; k++)
        sum += (group[k] + layer->input_offset) * layer->weights[(channel * w.h * w.w + tap) * w.c + k];
    } else if (layer->kernel == QRUN_DEPTHWISE_CONVOLUTION) {
      sum += (pixel[channel / (y.c / x.c)] + layer->input_offset) * layer->weights[tap * w.c + channel];
    } else {
      sum += pixel[channel];
      if (pixel[channel] > maximum) maximum = pixel[channel];
    }
  }
  if (layer->kernel == QRUN_MAX_POOL) return maximum;
  if (layer->kernel == QRUN_AVERAGE_POOL) return divide_ties_away(sum, count);
  if (layer->kernel == QRUN_MEAN)
    return rescale(sum + count * layer->input_offset, *layer->multiplier, *layer->shift) + layer->output_offset;
  return rescale(sum + layer->bias[channel], layer->multiplier[channel], layer->shift[channel]) + layer->output_offset;
}

static int64_t compute_fully_connected(const qrun_layer *layer, int index) {
  const int depth = layer->filter_dims.n, row = index / layer->output_dims.c, column = index % layer->output_dims.c;
  int64_t sum = layer->bias[column];
  for (int k = 0; k < depth; k++)
    sum += (layer->input[row * depth + k] + layer->input_offset) *
           (layer->weights[column * depth + k] + layer->weight_offset);
  return rescale(sum, layer->multiplier[column], layer->shift[column]) + layer->output_offset;
}

static int64_t compute_elementwise(const qrun_layer *layer, int index) {
  const int64_t a = layer->input[index] + layer->input_offset, b = layer->input2[index] + layer->input2_offset;
  const int64_t unit = get_power_of_two(layer->left_shift);
  const int64_t combined = layer->kernel == QRUN_MUL
                               ? a * b
                               : rescale(a * unit, layer->input_multiplier, layer->input_shift) +
                                     rescale(b * unit, layer->input2_multiplier, layer->input2_shift);
  return rescale(combined, *layer->multiplier, *layer->shift) + layer->output_offset;
}

/* Return the exponential of a difference from the row's maximum, by a series in double. */
static double compute_exponential(const qrun_layer *layer, int difference) {
  const double x = (double)rescale(-difference, *layer->multiplier, *layer->shift) / (1 << 26);
  double term = 1, sum = 1;
  if (difference < layer->diff_min) return 0;
  for (int n = 1; n < 150; n++) sum += term *= x / n;
  return 1 / sum;
}

/* The fixed-point result can differ from this one only within about 1e-3 LSB of a tie. */
static int64_t compute_softmax(const qrun_layer *layer, int index) {
  const int length = layer->input_dims.c;
  const int8_t *row = layer->input + index / length * length;
  int maximum = -128;
  double sum = 0;
  for (int k = 0; k < length; k++) maximum = row[k] > maximum ? row[k] : maximum;
  for (int k = 0; k < length; k++) sum += compute_exponential(layer, row[k] - maximum);
  return (int64_t)(256 * compute_exponential(layer, layer->input[index] - maximum) / sum + 0.5) - 128;
}

static int64_t compute_output(const qrun_layer *layer, int index) {
  switch (layer->kernel) {
    case QRUN_FULLY_CONNECTED: return compute_fully_connected(layer, index);
    case QRUN_ADD:
    case QRUN_MUL: return compute_elementwise(layer, index);
    case QRUN_SOFTMAX: return compute_softmax(layer, index);
    default: return compute_window(layer, index);
  }
}

int main(void) {
  for (const qrun_layer *layer = qrun_layers; layer < qrun_layers + QRUN_LAYER_COUNT; layer++) {
    const qrun_dims y = layer->output_dims;
    const int size = y.n * y.h * y.w * y.c;
    int mismatch_count = 0;
    for (int index = 0; index < size; index++) {
      int64_t value = compute_output(layer, index);
      value = value < layer->output_min ? layer->output_min : value > layer->output_max ? layer->output_max : value;
      mismatch_count += value != layer->output[index];
    }
    printf("%s\t%d\t%d\n", layer->name, size, mismatch_count);
  }
  return 0;
}
