// RUN: autochunk-opt %s --graph-simplify | FileCheck %s

!x = tensor<2x32x32x3xf16>
!y = tensor<2x32x32x64xf16>
!w = tensor<64x1x1x3xf16>

// A training step pads an image's channels once, for both of its passes.
// CHECK: %[[X:.*]] = graph.pad constant %arg0, {{.*}} -> tensor<2x32x32x8xf16>
// CHECK: graph.conv %[[X]]
// CHECK: %[[G:.*]] = graph.filter_gradient %[[X]], {{.*}} -> tensor<64x1x1x8xf16>
// CHECK: graph.slice %[[G]]
func.func @main(%x: !x, %dy: !y {graph.gradient}) -> (!y, !w {graph.gradient = "weight"}) {
  %w = graph.weight "w" : !w
  %y = graph.conv %x, %w strides [1, 1] dilations [1, 1] low [0, 0] high [0, 0] : (!x, !w) -> !y
  %dw = graph.filter_gradient %x, %dy strides [1, 1] dilations [1, 1] low [0, 0] : (!x, !y) -> !w
  return %y, %dw : !y, !w
}
