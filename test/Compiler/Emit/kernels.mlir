// RUN: autochunk-translate %s --emit-cuda | FileCheck %s

// Eight halves move in one access, through the reshape too. What is the same
// along a row is loaded once, and the concatenation branches once for a vector.
// The sizes are arguments, but for the few that come from a vector's width.
// CHECK:      struct block_0_act_map_body {
// CHECK:        static constexpr int kLanes = 8;
// CHECK:        if (i % 8 * 8 < n0) {
// CHECK-NEXT:     load<kLanes>(&in0[i / 8 * n1 + i % 8 * 8])
// CHECK:        } else {
// CHECK:        load(&in2[i / 8])
// CHECK:        op::mul
// CHECK-NEXT:   store<kLanes>(&out[i * 8],
// CHECK:      AC_KERNEL(block_0_act_map, Map<block_0_act_map_body>)

// The model's names stay text.
// CHECK:      context.step("block.0 \"act\"\n", "kernel");
// CHECK-NEXT: launch(context, block_0_act_map, {.grid = {32, 1}, .block = {256, 1}},
// CHECK-NEXT:     {block_0_act_out, 32, input0_data, 32, input1_data - 32, input2_data,
func.func @main(%a: tensor<32x32x32xf16>, %b: tensor<1024x32xf16>, %s: tensor<1024x1xf16>) -> tensor<1024x64xf16> {
  %0 = graph.reshape %a : (tensor<32x32x32xf16>) -> tensor<1024x32xf16>
  %1 = graph.concat dim 1 %0, %b : (tensor<1024x32xf16>, tensor<1024x32xf16>) -> tensor<1024x64xf16>
  %2 = graph.map mul %1, %s : (tensor<1024x64xf16>, tensor<1024x1xf16>) -> tensor<1024x64xf16> loc("block.0 \"act\"\n")
  return %2 : tensor<1024x64xf16>
}
