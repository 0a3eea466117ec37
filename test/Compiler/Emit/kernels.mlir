// RUN: autochunk-translate %s --emit-cuda | FileCheck %s

// Eight halves move in one access, through the reshape too. What is the same
// along a row is loaded once, and the concatenation branches once for a vector.
// CHECK:      struct block_0_act_map {
// CHECK:        static constexpr int kLanes = 8;
// CHECK:        if (i % 8 * 8 < 32) {
// CHECK-NEXT:     load<kLanes>(&in0[i / 8 * 32 + i % 8 * 8])
// CHECK:        } else {
// CHECK:        load(&in2[i / 8])
// CHECK:        op::mul
// CHECK-NEXT:   store<kLanes>(&out[i * 8],

// The model's names stay text.
// CHECK:      context.step("block.0 \"act\"\n", "kernel");
// CHECK-NEXT: launchMap(context, 8192, block_0_act_map{
func.func @main(%a: tensor<32x32x32xf16>, %b: tensor<1024x32xf16>, %s: tensor<1024x1xf16>) -> tensor<1024x64xf16> {
  %0 = graph.reshape %a : (tensor<32x32x32xf16>) -> tensor<1024x32xf16>
  %1 = graph.concat dim 1 %0, %b : (tensor<1024x32xf16>, tensor<1024x32xf16>) -> tensor<1024x64xf16>
  %2 = graph.map mul %1, %s : (tensor<1024x64xf16>, tensor<1024x1xf16>) -> tensor<1024x64xf16> loc("block.0 \"act\"\n")
  return %2 : tensor<1024x64xf16>
}
