#loc2 = loc("step.mlir":2:19)
#loc3 = loc("step.mlir":2:69)
#loc4 = loc("torch/nn/modules/conv.py":370:0)
#loc5 = loc("torch/nn/modules/activation.py":432:0)
#map = affine_map<(d0) -> (d0 * 2)>
#map1 = affine_map<(d0) -> (d0 * 2, 0, 0)>
#map2 = affine_map<(d0) -> (0, d0 * 2, 0)>
#map3 = affine_map<(d0) -> (0, 0, d0 * 2)>
#loc8 = loc("0"(#loc4))
#loc9 = loc("1"(#loc5))
#loc10 = loc("2"(#loc4))
module attributes {graph.arena = 6040 : i64, graph.device = "cpu", graph.limit = 7011 : i64, graph.phase = "chunked", graph.version = 1 : i64, graph.weights = "weights.safetensors"} {
  func.func @main(%arg0: tensor<2x2x64xf32> {graph.name = "input"} loc("step.mlir":2:19), %arg1: tensor<2x1x60xf32> {graph.gradient, graph.name = "grad.output"} loc("step.mlir":2:69)) -> (tensor<2x1x60xf32> {graph.name = "output"}, tensor<8x3x2xf32> {graph.gradient = "weight", graph.name = "grad.0.weight"}, tensor<8xf32> {graph.gradient = "weight", graph.name = "grad.0.bias"}, tensor<1x3x8xf32> {graph.gradient = "weight", graph.name = "grad.2.weight"}, tensor<1xf32> {graph.gradient = "weight", graph.name = "grad.2.bias"}) {
    %0 = graph.kernel(%arg0) {graph.place = array<i64: -1, 3968>} : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> {
    ^bb0(%arg2: tensor<2x2x64xf32> loc("step.mlir":2:19)):
      %20 = graph.transpose %arg2 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc8)
      graph.yield %20 : tensor<2x64x2xf32> loc(#loc8)
    } loc(#loc8)
    %1 = graph.weight "0.weight" : tensor<8x2x3xf32> loc(#loc8)
    %2 = graph.transpose %1 [0, 2, 1] : (tensor<8x2x3xf32>) -> tensor<8x3x2xf32> loc(#loc8)
    %3 = graph.weight "0.bias" : tensor<8xf32> loc(#loc8)
    %4 = graph.conv %0, %2 bias %3 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 0>} : (tensor<2x64x2xf32>, tensor<8x3x2xf32>, tensor<8xf32>) -> tensor<2x62x8xf32> loc(#loc8)
    %5 = graph.kernel(%4) {graph.place = array<i64: -1, 0>} : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> {
    ^bb0(%arg2: tensor<2x62x8xf32> loc("0"(#loc4))):
      %20 = graph.map tanh %arg2 : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
      graph.yield %20 : tensor<2x62x8xf32> loc(#loc9)
    } loc(#loc9)
    %6 = graph.weight "2.weight" : tensor<1x8x3xf32> loc(#loc10)
    %7 = graph.transpose %6 [0, 2, 1] : (tensor<1x8x3xf32>) -> tensor<1x3x8xf32> loc(#loc10)
    %8 = graph.weight "2.bias" : tensor<1xf32> loc(#loc10)
    %9 = graph.conv %5, %7 bias %8 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: 0, 0>} : (tensor<2x62x8xf32>, tensor<1x3x8xf32>, tensor<1xf32>) -> tensor<2x60x1xf32> loc(#loc10)
    graph.backward loc(#loc1)
    %10 = graph.kernel(%arg1) {graph.place = array<i64: 4, 0>} : (tensor<2x1x60xf32>) -> tensor<1x1x1xf32> {
    ^bb0(%arg2: tensor<2x1x60xf32> loc("step.mlir":2:69)):
      %20 = graph.reshape %arg2 : (tensor<2x1x60xf32>) -> tensor<2x60x1xf32> loc(#loc10)
      %21 = graph.reduce sum %20 dims [0, 1] : (tensor<2x60x1xf32>) -> tensor<1x1x1xf32> loc(#loc10)
      graph.yield %21 : tensor<1x1x1xf32> loc(#loc10)
    } loc(#loc10)
    %11 = graph.kernel(%arg0) {graph.place = array<i64: -1, 3968>} : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> {
    ^bb0(%arg2: tensor<2x2x64xf32> loc("step.mlir":2:19)):
      %20 = graph.transpose %arg2 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc8)
      graph.yield %20 : tensor<2x64x2xf32> loc(#loc8)
    } loc(#loc8)
    %12 = graph.reshape %arg1 : (tensor<2x1x60xf32>) -> tensor<2x60x1xf32> loc(#loc10)
    %13 = graph.filter_gradient %5, %12 strides [1] dilations [1] low [0] {graph.place = array<i64: 3, 0>} : (tensor<2x62x8xf32>, tensor<2x60x1xf32>) -> tensor<1x3x8xf32> loc(#loc10)
    %c0 = arith.constant 0 : index loc(#loc6)
    %c1 = arith.constant 1 : index loc(#loc6)
    %c4 = arith.constant 4 : index loc(#loc6)
    %14 = scf.for %arg2 = %c0 to %c4 step %c1 iter_args(%arg3 = %5) -> (tensor<2x62x8xf32>) {
      %20 = affine.apply #map(%arg2) loc(#loc6)
      %extracted_slice = tensor.extract_slice %6[0, %20, 0] [1, 2, 3] [1, 1, 1] : tensor<1x8x3xf32> to tensor<1x2x3xf32> loc(#loc10)
      %21 = graph.kernel(%extracted_slice) tile [2, 3, 1] at [#map1, #map2](%arg2) {graph.place = array<i64: -1, 6016>} : (tensor<1x2x3xf32>) -> tensor<2x3x1xf32> {
      ^bb0(%arg4: tensor<1x8x3xf32> loc("2"(#loc4))):
        %30 = graph.reshape %arg4 : (tensor<1x8x3xf32>) -> tensor<8x3x1xf32> loc(#loc10)
        %31 = graph.slice %30 starts [0, 2, 0] steps [1, -1, 1] : (tensor<8x3x1xf32>) -> tensor<8x3x1xf32> loc(#loc10)
        graph.yield %31 : tensor<8x3x1xf32> loc(#loc10)
      } loc(#loc10)
      %22 = graph.reshape %arg1 : (tensor<2x1x60xf32>) -> tensor<2x60x1xf32> loc(#loc10)
      %23 = graph.reshape %21 : (tensor<2x3x1xf32>) -> tensor<1x2x3x1x1xf32> loc(#loc10)
      %24 = graph.slice %23 starts [0, 0, 0, 0, 0] steps [1, 1, 1, -1, 1] : (tensor<1x2x3x1x1xf32>) -> tensor<1x2x3x1x1xf32> loc(#loc10)
      %25 = graph.reshape %24 : (tensor<1x2x3x1x1xf32>) -> tensor<2x3x1xf32> loc(#loc10)
      %26 = graph.conv %22, %25 strides [1] dilations [1] low [2] high [2] {graph.place = array<i64: -1, 4992>} : (tensor<2x60x1xf32>, tensor<2x3x1xf32>) -> tensor<2x62x2xf32> loc(#loc10)
      %27 = affine.apply #map(%arg2) loc(#loc6)
      %extracted_slice_0 = tensor.extract_slice %arg3[0, 0, %27] [2, 62, 2] [1, 1, 1] : tensor<2x62x8xf32> to tensor<2x62x2xf32> loc(#loc9)
      %28 = graph.kernel(%26, %extracted_slice_0) tile [2, 62, 2] at [#map3, #map3, #map3](%arg2) : (tensor<2x62x2xf32>, tensor<2x62x2xf32>) -> tensor<2x62x2xf32> {
      ^bb0(%arg4: tensor<2x62x8xf32> loc("2"(#loc4)), %arg5: tensor<2x62x8xf32> loc("1"(#loc5))):
        %30 = graph.constant dense<1.000000e+00> : tensor<f32> loc(#loc9)
        %31 = graph.map mul %arg5, %arg5 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        %32 = graph.map sub %30, %31 : (tensor<f32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        %33 = graph.map mul %arg4, %32 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        graph.yield %33 : tensor<2x62x8xf32> loc(#loc9)
      } loc(#loc9)
      %29 = affine.apply #map(%arg2) loc(#loc6)
      %inserted_slice = tensor.insert_slice %28 into %arg3[0, 0, %29] [2, 62, 2] [1, 1, 1] : tensor<2x62x2xf32> into tensor<2x62x8xf32> loc(#loc9)
      scf.yield %inserted_slice : tensor<2x62x8xf32> loc(#loc6)
    } loc(#loc6)
    %15 = graph.kernel(%14) {graph.place = array<i64: 2, 0>} : (tensor<2x62x8xf32>) -> tensor<1x1x8xf32> {
    ^bb0(%arg2: tensor<2x62x8xf32> loc("1"(#loc5))):
      %20 = graph.reduce sum %arg2 dims [0, 1] : (tensor<2x62x8xf32>) -> tensor<1x1x8xf32> loc(#loc8)
      graph.yield %20 : tensor<1x1x8xf32> loc(#loc8)
    } loc(#loc8)
    %16 = graph.filter_gradient %11, %14 strides [1] dilations [1] low [0] {graph.place = array<i64: 1, 0>} : (tensor<2x64x2xf32>, tensor<2x62x8xf32>) -> tensor<8x3x2xf32> loc(#loc8)
    %17 = graph.reshape %9 : (tensor<2x60x1xf32>) -> tensor<2x1x60xf32> loc(#loc10)
    %18 = graph.reshape %15 : (tensor<1x1x8xf32>) -> tensor<8xf32> loc(#loc8)
    %19 = graph.reshape %10 : (tensor<1x1x1xf32>) -> tensor<1xf32> loc(#loc10)
    return %17, %16, %18, %13, %19 : tensor<2x1x60xf32>, tensor<8x3x2xf32>, tensor<8xf32>, tensor<1x3x8xf32>, tensor<1xf32> loc(#loc7)
  } loc(#loc1)
} loc(#loc)
#loc = loc("step.mlir":1:1)
#loc1 = loc("step.mlir":2:3)
#loc6 = loc("2 to 1")
#loc7 = loc("step.mlir":41:5)
