#loc2 = loc("step.mlir":2:19)
#loc3 = loc("step.mlir":2:69)
#loc4 = loc("torch/nn/modules/conv.py":370:0)
#loc6 = loc("torch/nn/modules/activation.py":432:0)
#map = affine_map<(d0, d1) -> (d1)>
#map1 = affine_map<(d0, d1) -> (d0 * 30)>
#map2 = affine_map<(d0, d1) -> (d1, d0 * 30, 0)>
#map3 = affine_map<(d0, d1) -> (0, 0, 0)>
#map4 = affine_map<(d0, d1) -> (0, 0, 0, 0, 0)>
#map5 = affine_map<(d0, d1) -> (1, 0, 0)>
#map6 = affine_map<(d0, d1) -> (0, 0, 0, 1, 0)>
#map7 = affine_map<(d0, d1) -> (d0 * 12)>
#map8 = affine_map<(d0, d1) -> (d1, d0 * 12, 0)>
#map9 = affine_map<(d0, d1) -> (d1, 0, d0 * 12)>
#map10 = affine_map<(d0, d1) -> (d0 * 12 - 2)>
#map11 = affine_map<(d0, d1) -> (d1, d0 * 12 - 2, 0)>
#map12 = affine_map<(d0, d1) -> (d1, 0, d0 * 12 - 2)>
#map13 = affine_map<(d0, d1) -> (0, 0, 0, d1, d0 * 12)>
#map14 = affine_map<(d0, d1) -> (d1, 48, 0)>
#map15 = affine_map<(d0, d1) -> (d1, 0, 48)>
#map16 = affine_map<(d0, d1) -> (d1, 46, 0)>
#map17 = affine_map<(d0, d1) -> (d1, 0, 46)>
#map18 = affine_map<(d0, d1) -> (0, 0, 0, d1, 48)>
#loc8 = loc("0"(#loc4))
#loc9 = loc("2"(#loc4))
#loc10 = loc("1"(#loc6))
module attributes {graph.arena = 18432 : i64, graph.device = "cuda", graph.limit = 20428 : i64, graph.phase = "chunked", graph.version = 1 : i64, graph.weights = "weights.safetensors"} {
  func.func @main(%arg0: tensor<2x2x64xf32> {graph.name = "input"} loc("step.mlir":2:19), %arg1: tensor<2x1x60xf32> {graph.gradient, graph.name = "grad.output"} loc("step.mlir":2:69)) -> (tensor<2x1x60xf32> {graph.name = "output"}, tensor<8x3x2xf32> {graph.gradient = "weight", graph.name = "grad.0.weight"}, tensor<8xf32> {graph.gradient = "weight", graph.name = "grad.0.bias"}, tensor<1x3x8xf32> {graph.gradient = "weight", graph.name = "grad.2.weight"}, tensor<1xf32> {graph.gradient = "weight", graph.name = "grad.2.bias"}) {
    %0 = graph.kernel(%arg0) {graph.place = array<i64: -1, 17408>} : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> {
    ^bb0(%arg2: tensor<2x2x64xf32> loc("step.mlir":2:19)):
      %18 = graph.transpose %arg2 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc8)
      graph.yield %18 : tensor<2x64x2xf32> loc(#loc8)
    } loc(#loc8)
    %1 = graph.weight "0.weight" order [0, 2, 1] : tensor<8x3x2xf32> loc(#loc8)
    %2 = graph.weight "0.bias" : tensor<8xf32> loc(#loc8)
    %3 = graph.weight "2.weight" order [0, 2, 1] : tensor<1x3x8xf32> loc(#loc9)
    %4 = graph.weight "2.bias" : tensor<1xf32> loc(#loc9)
    %5 = tensor.empty() {graph.place = array<i64: 0, 0>} : tensor<2x60x1xf32> loc(#loc9)
    %c0 = arith.constant 0 : index loc(#loc5)
    %c1 = arith.constant 1 : index loc(#loc5)
    %c2 = arith.constant 2 : index loc(#loc5)
    %6 = scf.for %arg2 = %c0 to %c2 step %c1 iter_args(%arg3 = %5) -> (tensor<2x60x1xf32>) {
      %c0_3 = arith.constant 0 : index loc(#loc5)
      %c1_4 = arith.constant 1 : index loc(#loc5)
      %c2_5 = arith.constant 2 : index loc(#loc5)
      %18 = scf.for %arg4 = %c0_3 to %c2_5 step %c1_4 iter_args(%arg5 = %arg3) -> (tensor<2x60x1xf32>) {
        %19 = affine.apply #map(%arg2, %arg4) loc(#loc5)
        %20 = affine.apply #map1(%arg2, %arg4) loc(#loc5)
        %extracted_slice = tensor.extract_slice %0[%19, %20, 0] [1, 34, 2] [1, 1, 1] : tensor<2x64x2xf32> to tensor<1x34x2xf32> loc(#loc8)
        %21 = graph.conv %extracted_slice, %1 bias %2 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 16384>, graph.workspace = array<i64: -1, 0, 16384>} : (tensor<1x34x2xf32>, tensor<8x3x2xf32>, tensor<8xf32>) -> tensor<1x32x8xf32> loc(#loc8)
        %22 = graph.kernel(%21) tile [1, 32, 8] at [#map2, #map2](%arg2, %arg4) {graph.place = array<i64: -1, 16384>} : (tensor<1x32x8xf32>) -> tensor<1x32x8xf32> {
        ^bb0(%arg6: tensor<2x62x8xf32> loc("0"(#loc4))):
          %26 = graph.map tanh %arg6 : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          graph.yield %26 : tensor<2x62x8xf32> loc(#loc10)
        } loc(#loc10)
        %23 = graph.conv %22, %3 bias %4 strides [1] dilations [1] low [0] high [0] {graph.workspace = array<i64: -1, 0, 16384>} : (tensor<1x32x8xf32>, tensor<1x3x8xf32>, tensor<1xf32>) -> tensor<1x30x1xf32> loc(#loc9)
        %24 = affine.apply #map(%arg2, %arg4) loc(#loc5)
        %25 = affine.apply #map1(%arg2, %arg4) loc(#loc5)
        %inserted_slice = tensor.insert_slice %23 into %arg5[%24, %25, 0] [1, 30, 1] [1, 1, 1] : tensor<1x30x1xf32> into tensor<2x60x1xf32> loc(#loc9)
        scf.yield %inserted_slice : tensor<2x60x1xf32> loc(#loc5)
      } loc(#loc5)
      scf.yield %18 : tensor<2x60x1xf32> loc(#loc5)
    } loc(#loc5)
    graph.backward loc(#loc1)
    %7 = graph.kernel(%3) {graph.place = array<i64: -1, 17664>} : (tensor<1x3x8xf32>) -> tensor<8x3x4xf32> {
    ^bb0(%arg2: tensor<1x3x8xf32> loc("2"(#loc4))):
      %18 = graph.constant dense<0.000000e+00> : tensor<f32> loc(#loc9)
      %19 = graph.slice %arg2 starts [0, 2, 0] steps [1, -1, 1] : (tensor<1x3x8xf32>) -> tensor<1x3x8xf32> loc(#loc9)
      %20 = graph.reshape %19 : (tensor<1x3x8xf32>) -> tensor<1x1x1x3x8xf32> loc(#loc9)
      %21 = graph.slice %20 starts [0, 0, 0, 0, 0] steps [1, -1, 1, 1, 1] : (tensor<1x1x1x3x8xf32>) -> tensor<1x1x1x3x8xf32> loc(#loc9)
      %22 = graph.reshape %21 : (tensor<1x1x1x3x8xf32>) -> tensor<1x3x8xf32> loc(#loc9)
      %23 = graph.transpose %22 [2, 1, 0] : (tensor<1x3x8xf32>) -> tensor<8x3x1xf32> loc(#loc9)
      %24 = graph.pad constant %23, %18 low [0, 0, 0] high [0, 0, 3] : (tensor<8x3x1xf32>, tensor<f32>) -> tensor<8x3x4xf32> loc(#loc9)
      graph.yield %24 : tensor<8x3x4xf32> loc(#loc9)
    } loc(#loc9)
    %8 = graph.kernel(%arg1) {graph.place = array<i64: 4, 0>} : (tensor<2x1x60xf32>) -> tensor<1x1x1xf32> {
    ^bb0(%arg2: tensor<2x1x60xf32> loc("step.mlir":2:69)):
      %18 = graph.reshape %arg2 : (tensor<2x1x60xf32>) -> tensor<2x60x1xf32> loc(#loc9)
      %19 = graph.reduce sum %18 dims [0, 1] : (tensor<2x60x1xf32>) -> tensor<1x1x1xf32> loc(#loc9)
      graph.yield %19 : tensor<1x1x1xf32> loc(#loc9)
    } loc(#loc9)
    %9 = tensor.empty() {graph.place = array<i64: 3, 0>} : tensor<1x3x8xf32> loc(#loc9)
    %10 = tensor.empty() {graph.place = array<i64: 2, 0>} : tensor<1x1x8xf32> loc(#loc8)
    %11 = tensor.empty() {graph.place = array<i64: 1, 0>} : tensor<8x3x2xf32> loc(#loc8)
    %c0_0 = arith.constant 0 : index loc(#loc8)
    %c1_1 = arith.constant 1 : index loc(#loc8)
    %c1_2 = arith.constant 1 : index loc(#loc8)
    %12:3 = scf.for %arg2 = %c0_0 to %c1_2 step %c1_1 iter_args(%arg3 = %9, %arg4 = %10, %arg5 = %11) -> (tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32>) {
      %c0_3 = arith.constant 0 : index loc(#loc8)
      %c1_4 = arith.constant 1 : index loc(#loc8)
      %c1_5 = arith.constant 1 : index loc(#loc8)
      %18:3 = scf.for %arg6 = %c0_3 to %c1_5 step %c1_4 iter_args(%arg7 = %arg3, %arg8 = %arg4, %arg9 = %arg5) -> (tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32>) {
        %extracted_slice = tensor.extract_slice %arg0[0, 0, 0] [1, 2, 16] [1, 1, 1] : tensor<2x2x64xf32> to tensor<1x2x16xf32> loc(#loc2)
        %20 = graph.kernel(%extracted_slice) tile [1, 16, 2] at [#map3, #map3](%arg2, %arg6) {graph.place = array<i64: -1, 16384>} : (tensor<1x2x16xf32>) -> tensor<1x16x2xf32> {
        ^bb0(%arg10: tensor<2x2x64xf32> loc("step.mlir":2:19)):
          %31 = graph.transpose %arg10 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc8)
          graph.yield %31 : tensor<2x64x2xf32> loc(#loc8)
        } loc(#loc8)
        %21 = graph.conv %20, %1 bias %2 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 16640>, graph.workspace = array<i64: -1, 0, 16384>} : (tensor<1x16x2xf32>, tensor<8x3x2xf32>, tensor<8xf32>) -> tensor<1x14x8xf32> loc(#loc8)
        %22 = graph.kernel(%21) tile [1, 14, 8] at [#map3, #map3](%arg2, %arg6) {graph.place = array<i64: -1, 16640>} : (tensor<1x14x8xf32>) -> tensor<1x14x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("0"(#loc4))):
          %31 = graph.map tanh %arg10 : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          graph.yield %31 : tensor<2x62x8xf32> loc(#loc10)
        } loc(#loc10)
        %extracted_slice_7 = tensor.extract_slice %arg0[0, 0, 0] [1, 2, 14] [1, 1, 1] : tensor<2x2x64xf32> to tensor<1x2x14xf32> loc(#loc2)
        %23 = graph.kernel(%extracted_slice_7) tile [1, 14, 2] at [#map3, #map3](%arg2, %arg6) {graph.place = array<i64: -1, 18176>} : (tensor<1x2x14xf32>) -> tensor<1x14x2xf32> {
        ^bb0(%arg10: tensor<2x2x64xf32> loc("step.mlir":2:19)):
          %31 = graph.transpose %arg10 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc8)
          graph.yield %31 : tensor<2x64x2xf32> loc(#loc8)
        } loc(#loc8)
        %extracted_slice_8 = tensor.extract_slice %arg1[0, 0, 0] [1, 1, 12] [1, 1, 1] : tensor<2x1x60xf32> to tensor<1x1x12xf32> loc(#loc3)
        %24 = graph.reshape %extracted_slice_8 : (tensor<1x1x12xf32>) -> tensor<1x12x1xf32> loc(#loc9)
        %25 = graph.filter_gradient %22, %24 strides [1] dilations [1] low [0] {graph.workspace = array<i64: -1, 0, 16640>} : (tensor<1x14x8xf32>, tensor<1x12x1xf32>) -> tensor<1x3x8xf32> loc(#loc9)
        %inserted_slice = tensor.insert_slice %25 into %arg7[0, 0, 0] [1, 3, 8] [1, 1, 1] : tensor<1x3x8xf32> into tensor<1x3x8xf32> loc(#loc9)
        %extracted_slice_9 = tensor.extract_slice %arg1[0, 0, 0] [1, 1, 12] [1, 1, 1] : tensor<2x1x60xf32> to tensor<1x1x12xf32> loc(#loc3)
        %26 = graph.kernel(%extracted_slice_9) tile [1, 12, 4] at [#map3, #map3](%arg2, %arg6) {graph.place = array<i64: -1, 16384>} : (tensor<1x1x12xf32>) -> tensor<1x12x4xf32> {
        ^bb0(%arg10: tensor<2x1x60xf32> loc("step.mlir":2:69)):
          %31 = graph.reshape %arg10 : (tensor<2x1x60xf32>) -> tensor<2x60x1xf32> loc(#loc9)
          %32 = graph.constant dense<0.000000e+00> : tensor<f32> loc(#loc9)
          %33 = graph.pad constant %31, %32 low [0, 0, 0] high [0, 0, 3] : (tensor<2x60x1xf32>, tensor<f32>) -> tensor<2x60x4xf32> loc(#loc9)
          graph.yield %33 : tensor<2x60x4xf32> loc(#loc9)
        } loc(#loc9)
        %27 = graph.conv %26, %7 strides [1] dilations [1] low [2] high [0] {graph.place = array<i64: -1, 17152>, graph.workspace = array<i64: -1, 0, 16384>} : (tensor<1x12x4xf32>, tensor<8x3x4xf32>) -> tensor<1x12x8xf32> loc(#loc9)
        %extracted_slice_10 = tensor.extract_slice %22[0, 0, 0] [1, 12, 8] [1, 1, 1] : tensor<1x14x8xf32> to tensor<1x12x8xf32> loc(#loc10)
        %28 = graph.kernel(%27, %extracted_slice_10) tile [1, 12, 8] at [#map3, #map3, #map3](%arg2, %arg6) {graph.place = array<i64: -1, 17152>} : (tensor<1x12x8xf32>, tensor<1x12x8xf32>) -> tensor<1x12x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("2"(#loc4)), %arg11: tensor<2x62x8xf32> loc("1"(#loc6))):
          %31 = graph.constant dense<1.000000e+00> : tensor<f32> loc(#loc10)
          %32 = graph.map mul %arg11, %arg11 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          %33 = graph.map sub %31, %32 : (tensor<f32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          %34 = graph.map mul %arg10, %33 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          graph.yield %34 : tensor<2x62x8xf32> loc(#loc10)
        } loc(#loc10)
        %29 = graph.kernel(%28) tile [1, 1, 8, 1, 12] at [#map4, #map3](%arg2, %arg6) : (tensor<1x12x8xf32>) -> tensor<1x1x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("1"(#loc6))):
          %31 = graph.reduce sum %arg10 dims [0, 1] : (tensor<2x62x8xf32>) -> tensor<1x1x8xf32> loc(#loc8)
          graph.yield %31 : tensor<1x1x8xf32> loc(#loc8)
        } loc(#loc8)
        %inserted_slice_11 = tensor.insert_slice %29 into %arg8[0, 0, 0] [1, 1, 8] [1, 1, 1] : tensor<1x1x8xf32> into tensor<1x1x8xf32> loc(#loc8)
        %30 = graph.filter_gradient %23, %28 strides [1] dilations [1] low [0] {graph.workspace = array<i64: -1, 0, 16640>} : (tensor<1x14x2xf32>, tensor<1x12x8xf32>) -> tensor<8x3x2xf32> loc(#loc8)
        %inserted_slice_12 = tensor.insert_slice %30 into %arg9[0, 0, 0] [8, 3, 2] [1, 1, 1] : tensor<8x3x2xf32> into tensor<8x3x2xf32> loc(#loc8)
        scf.yield %inserted_slice, %inserted_slice_11, %inserted_slice_12 : tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32> loc(#loc8)
      } loc(#loc8)
      %c2_6 = arith.constant 2 : index loc(#loc8)
      %19:3 = scf.for %arg6 = %c1_5 to %c2_6 step %c1_4 iter_args(%arg7 = %18#0, %arg8 = %18#1, %arg9 = %18#2) -> (tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32>) {
        %extracted_slice = tensor.extract_slice %arg0[1, 0, 0] [1, 2, 16] [1, 1, 1] : tensor<2x2x64xf32> to tensor<1x2x16xf32> loc(#loc2)
        %20 = graph.kernel(%extracted_slice) tile [1, 16, 2] at [#map5, #map5](%arg2, %arg6) {graph.place = array<i64: -1, 16384>} : (tensor<1x2x16xf32>) -> tensor<1x16x2xf32> {
        ^bb0(%arg10: tensor<2x2x64xf32> loc("step.mlir":2:19)):
          %31 = graph.transpose %arg10 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc8)
          graph.yield %31 : tensor<2x64x2xf32> loc(#loc8)
        } loc(#loc8)
        %21 = graph.conv %20, %1 bias %2 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 16640>, graph.workspace = array<i64: -1, 0, 16384>} : (tensor<1x16x2xf32>, tensor<8x3x2xf32>, tensor<8xf32>) -> tensor<1x14x8xf32> loc(#loc8)
        %22 = graph.kernel(%21) tile [1, 14, 8] at [#map5, #map5](%arg2, %arg6) {graph.place = array<i64: -1, 16640>} : (tensor<1x14x8xf32>) -> tensor<1x14x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("0"(#loc4))):
          %31 = graph.map tanh %arg10 : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          graph.yield %31 : tensor<2x62x8xf32> loc(#loc10)
        } loc(#loc10)
        %extracted_slice_7 = tensor.extract_slice %arg0[1, 0, 0] [1, 2, 14] [1, 1, 1] : tensor<2x2x64xf32> to tensor<1x2x14xf32> loc(#loc2)
        %23 = graph.kernel(%extracted_slice_7) tile [1, 14, 2] at [#map5, #map5](%arg2, %arg6) {graph.place = array<i64: -1, 18176>} : (tensor<1x2x14xf32>) -> tensor<1x14x2xf32> {
        ^bb0(%arg10: tensor<2x2x64xf32> loc("step.mlir":2:19)):
          %31 = graph.transpose %arg10 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc8)
          graph.yield %31 : tensor<2x64x2xf32> loc(#loc8)
        } loc(#loc8)
        %extracted_slice_8 = tensor.extract_slice %arg1[1, 0, 0] [1, 1, 12] [1, 1, 1] : tensor<2x1x60xf32> to tensor<1x1x12xf32> loc(#loc3)
        %24 = graph.reshape %extracted_slice_8 : (tensor<1x1x12xf32>) -> tensor<1x12x1xf32> loc(#loc9)
        %25 = graph.filter_gradient %22, %24 into %arg7 strides [1] dilations [1] low [0] {graph.workspace = array<i64: -1, 0, 16640>} : (tensor<1x14x8xf32>, tensor<1x12x1xf32>, tensor<1x3x8xf32>) -> tensor<1x3x8xf32> loc(#loc9)
        %inserted_slice = tensor.insert_slice %25 into %arg7[0, 0, 0] [1, 3, 8] [1, 1, 1] : tensor<1x3x8xf32> into tensor<1x3x8xf32> loc(#loc9)
        %extracted_slice_9 = tensor.extract_slice %arg1[1, 0, 0] [1, 1, 12] [1, 1, 1] : tensor<2x1x60xf32> to tensor<1x1x12xf32> loc(#loc3)
        %26 = graph.kernel(%extracted_slice_9) tile [1, 12, 4] at [#map5, #map5](%arg2, %arg6) {graph.place = array<i64: -1, 16384>} : (tensor<1x1x12xf32>) -> tensor<1x12x4xf32> {
        ^bb0(%arg10: tensor<2x1x60xf32> loc("step.mlir":2:69)):
          %31 = graph.reshape %arg10 : (tensor<2x1x60xf32>) -> tensor<2x60x1xf32> loc(#loc9)
          %32 = graph.constant dense<0.000000e+00> : tensor<f32> loc(#loc9)
          %33 = graph.pad constant %31, %32 low [0, 0, 0] high [0, 0, 3] : (tensor<2x60x1xf32>, tensor<f32>) -> tensor<2x60x4xf32> loc(#loc9)
          graph.yield %33 : tensor<2x60x4xf32> loc(#loc9)
        } loc(#loc9)
        %27 = graph.conv %26, %7 strides [1] dilations [1] low [2] high [0] {graph.place = array<i64: -1, 17152>, graph.workspace = array<i64: -1, 0, 16384>} : (tensor<1x12x4xf32>, tensor<8x3x4xf32>) -> tensor<1x12x8xf32> loc(#loc9)
        %extracted_slice_10 = tensor.extract_slice %22[0, 0, 0] [1, 12, 8] [1, 1, 1] : tensor<1x14x8xf32> to tensor<1x12x8xf32> loc(#loc10)
        %28 = graph.kernel(%27, %extracted_slice_10) tile [1, 12, 8] at [#map5, #map5, #map5](%arg2, %arg6) {graph.place = array<i64: -1, 17152>} : (tensor<1x12x8xf32>, tensor<1x12x8xf32>) -> tensor<1x12x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("2"(#loc4)), %arg11: tensor<2x62x8xf32> loc("1"(#loc6))):
          %31 = graph.constant dense<1.000000e+00> : tensor<f32> loc(#loc10)
          %32 = graph.map mul %arg11, %arg11 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          %33 = graph.map sub %31, %32 : (tensor<f32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          %34 = graph.map mul %arg10, %33 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          graph.yield %34 : tensor<2x62x8xf32> loc(#loc10)
        } loc(#loc10)
        %29 = graph.kernel(%28) into %arg8 : tensor<1x1x8xf32> tile [1, 1, 8, 1, 12] at [#map6, #map5](%arg2, %arg6) : (tensor<1x12x8xf32>) -> tensor<1x1x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("1"(#loc6))):
          %31 = graph.reduce sum %arg10 dims [0, 1] : (tensor<2x62x8xf32>) -> tensor<1x1x8xf32> loc(#loc8)
          graph.yield %31 : tensor<1x1x8xf32> loc(#loc8)
        } loc(#loc8)
        %inserted_slice_11 = tensor.insert_slice %29 into %arg8[0, 0, 0] [1, 1, 8] [1, 1, 1] : tensor<1x1x8xf32> into tensor<1x1x8xf32> loc(#loc8)
        %30 = graph.filter_gradient %23, %28 into %arg9 strides [1] dilations [1] low [0] {graph.workspace = array<i64: -1, 0, 16640>} : (tensor<1x14x2xf32>, tensor<1x12x8xf32>, tensor<8x3x2xf32>) -> tensor<8x3x2xf32> loc(#loc8)
        %inserted_slice_12 = tensor.insert_slice %30 into %arg9[0, 0, 0] [8, 3, 2] [1, 1, 1] : tensor<8x3x2xf32> into tensor<8x3x2xf32> loc(#loc8)
        scf.yield %inserted_slice, %inserted_slice_11, %inserted_slice_12 : tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32> loc(#loc8)
      } loc(#loc8)
      scf.yield %19#0, %19#1, %19#2 : tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32> loc(#loc8)
    } loc(#loc8)
    %c4 = arith.constant 4 : index loc(#loc8)
    %13:3 = scf.for %arg2 = %c1_2 to %c4 step %c1_1 iter_args(%arg3 = %12#0, %arg4 = %12#1, %arg5 = %12#2) -> (tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32>) {
      %c0_3 = arith.constant 0 : index loc(#loc8)
      %c1_4 = arith.constant 1 : index loc(#loc8)
      %c2_5 = arith.constant 2 : index loc(#loc8)
      %18:3 = scf.for %arg6 = %c0_3 to %c2_5 step %c1_4 iter_args(%arg7 = %arg3, %arg8 = %arg4, %arg9 = %arg5) -> (tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32>) {
        %19 = affine.apply #map(%arg2, %arg6) loc(#loc8)
        %20 = affine.apply #map7(%arg2, %arg6) loc(#loc8)
        %extracted_slice = tensor.extract_slice %arg0[%19, 0, %20] [1, 2, 16] [1, 1, 1] : tensor<2x2x64xf32> to tensor<1x2x16xf32> loc(#loc2)
        %21 = graph.kernel(%extracted_slice) tile [1, 16, 2] at [#map8, #map9](%arg2, %arg6) {graph.place = array<i64: -1, 16384>} : (tensor<1x2x16xf32>) -> tensor<1x16x2xf32> {
        ^bb0(%arg10: tensor<2x2x64xf32> loc("step.mlir":2:19)):
          %38 = graph.transpose %arg10 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc8)
          graph.yield %38 : tensor<2x64x2xf32> loc(#loc8)
        } loc(#loc8)
        %22 = graph.conv %21, %1 bias %2 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 16640>, graph.workspace = array<i64: -1, 0, 16384>} : (tensor<1x16x2xf32>, tensor<8x3x2xf32>, tensor<8xf32>) -> tensor<1x14x8xf32> loc(#loc8)
        %23 = graph.kernel(%22) tile [1, 14, 8] at [#map8, #map8](%arg2, %arg6) {graph.place = array<i64: -1, 16640>} : (tensor<1x14x8xf32>) -> tensor<1x14x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("0"(#loc4))):
          %38 = graph.map tanh %arg10 : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          graph.yield %38 : tensor<2x62x8xf32> loc(#loc10)
        } loc(#loc10)
        %24 = affine.apply #map(%arg2, %arg6) loc(#loc8)
        %25 = affine.apply #map7(%arg2, %arg6) loc(#loc8)
        %extracted_slice_6 = tensor.extract_slice %arg0[%24, 0, %25] [1, 2, 14] [1, 1, 1] : tensor<2x2x64xf32> to tensor<1x2x14xf32> loc(#loc2)
        %26 = graph.kernel(%extracted_slice_6) tile [1, 14, 2] at [#map8, #map9](%arg2, %arg6) {graph.place = array<i64: -1, 18176>} : (tensor<1x2x14xf32>) -> tensor<1x14x2xf32> {
        ^bb0(%arg10: tensor<2x2x64xf32> loc("step.mlir":2:19)):
          %38 = graph.transpose %arg10 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc8)
          graph.yield %38 : tensor<2x64x2xf32> loc(#loc8)
        } loc(#loc8)
        %27 = affine.apply #map(%arg2, %arg6) loc(#loc8)
        %28 = affine.apply #map7(%arg2, %arg6) loc(#loc8)
        %extracted_slice_7 = tensor.extract_slice %arg1[%27, 0, %28] [1, 1, 12] [1, 1, 1] : tensor<2x1x60xf32> to tensor<1x1x12xf32> loc(#loc3)
        %29 = graph.reshape %extracted_slice_7 : (tensor<1x1x12xf32>) -> tensor<1x12x1xf32> loc(#loc9)
        %30 = graph.filter_gradient %23, %29 into %arg7 strides [1] dilations [1] low [0] {graph.workspace = array<i64: -1, 0, 16640>} : (tensor<1x14x8xf32>, tensor<1x12x1xf32>, tensor<1x3x8xf32>) -> tensor<1x3x8xf32> loc(#loc9)
        %inserted_slice = tensor.insert_slice %30 into %arg7[0, 0, 0] [1, 3, 8] [1, 1, 1] : tensor<1x3x8xf32> into tensor<1x3x8xf32> loc(#loc9)
        %31 = affine.apply #map(%arg2, %arg6) loc(#loc8)
        %32 = affine.apply #map10(%arg2, %arg6) loc(#loc8)
        %extracted_slice_8 = tensor.extract_slice %arg1[%31, 0, %32] [1, 1, 14] [1, 1, 1] : tensor<2x1x60xf32> to tensor<1x1x14xf32> loc(#loc3)
        %33 = graph.kernel(%extracted_slice_8) tile [1, 14, 4] at [#map11, #map12](%arg2, %arg6) {graph.place = array<i64: -1, 16384>} : (tensor<1x1x14xf32>) -> tensor<1x14x4xf32> {
        ^bb0(%arg10: tensor<2x1x60xf32> loc("step.mlir":2:69)):
          %38 = graph.reshape %arg10 : (tensor<2x1x60xf32>) -> tensor<2x60x1xf32> loc(#loc9)
          %39 = graph.constant dense<0.000000e+00> : tensor<f32> loc(#loc9)
          %40 = graph.pad constant %38, %39 low [0, 0, 0] high [0, 0, 3] : (tensor<2x60x1xf32>, tensor<f32>) -> tensor<2x60x4xf32> loc(#loc9)
          graph.yield %40 : tensor<2x60x4xf32> loc(#loc9)
        } loc(#loc9)
        %34 = graph.conv %33, %7 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 17152>, graph.workspace = array<i64: -1, 0, 16384>} : (tensor<1x14x4xf32>, tensor<8x3x4xf32>) -> tensor<1x12x8xf32> loc(#loc9)
        %extracted_slice_9 = tensor.extract_slice %23[0, 0, 0] [1, 12, 8] [1, 1, 1] : tensor<1x14x8xf32> to tensor<1x12x8xf32> loc(#loc10)
        %35 = graph.kernel(%34, %extracted_slice_9) tile [1, 12, 8] at [#map8, #map8, #map8](%arg2, %arg6) {graph.place = array<i64: -1, 17152>} : (tensor<1x12x8xf32>, tensor<1x12x8xf32>) -> tensor<1x12x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("2"(#loc4)), %arg11: tensor<2x62x8xf32> loc("1"(#loc6))):
          %38 = graph.constant dense<1.000000e+00> : tensor<f32> loc(#loc10)
          %39 = graph.map mul %arg11, %arg11 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          %40 = graph.map sub %38, %39 : (tensor<f32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          %41 = graph.map mul %arg10, %40 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          graph.yield %41 : tensor<2x62x8xf32> loc(#loc10)
        } loc(#loc10)
        %36 = graph.kernel(%35) into %arg8 : tensor<1x1x8xf32> tile [1, 1, 8, 1, 12] at [#map13, #map8](%arg2, %arg6) : (tensor<1x12x8xf32>) -> tensor<1x1x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("1"(#loc6))):
          %38 = graph.reduce sum %arg10 dims [0, 1] : (tensor<2x62x8xf32>) -> tensor<1x1x8xf32> loc(#loc8)
          graph.yield %38 : tensor<1x1x8xf32> loc(#loc8)
        } loc(#loc8)
        %inserted_slice_10 = tensor.insert_slice %36 into %arg8[0, 0, 0] [1, 1, 8] [1, 1, 1] : tensor<1x1x8xf32> into tensor<1x1x8xf32> loc(#loc8)
        %37 = graph.filter_gradient %26, %35 into %arg9 strides [1] dilations [1] low [0] {graph.workspace = array<i64: -1, 0, 16640>} : (tensor<1x14x2xf32>, tensor<1x12x8xf32>, tensor<8x3x2xf32>) -> tensor<8x3x2xf32> loc(#loc8)
        %inserted_slice_11 = tensor.insert_slice %37 into %arg9[0, 0, 0] [8, 3, 2] [1, 1, 1] : tensor<8x3x2xf32> into tensor<8x3x2xf32> loc(#loc8)
        scf.yield %inserted_slice, %inserted_slice_10, %inserted_slice_11 : tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32> loc(#loc8)
      } loc(#loc8)
      scf.yield %18#0, %18#1, %18#2 : tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32> loc(#loc8)
    } loc(#loc8)
    %c5 = arith.constant 5 : index loc(#loc8)
    %14:3 = scf.for %arg2 = %c4 to %c5 step %c1_1 iter_args(%arg3 = %13#0, %arg4 = %13#1, %arg5 = %13#2) -> (tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32>) {
      %c0_3 = arith.constant 0 : index loc(#loc8)
      %c1_4 = arith.constant 1 : index loc(#loc8)
      %c2_5 = arith.constant 2 : index loc(#loc8)
      %18:3 = scf.for %arg6 = %c0_3 to %c2_5 step %c1_4 iter_args(%arg7 = %arg3, %arg8 = %arg4, %arg9 = %arg5) -> (tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32>) {
        %19 = affine.apply #map(%arg2, %arg6) loc(#loc8)
        %extracted_slice = tensor.extract_slice %arg0[%19, 0, 48] [1, 2, 16] [1, 1, 1] : tensor<2x2x64xf32> to tensor<1x2x16xf32> loc(#loc2)
        %20 = graph.kernel(%extracted_slice) tile [1, 16, 2] at [#map14, #map15](%arg2, %arg6) {graph.place = array<i64: -1, 16384>} : (tensor<1x2x16xf32>) -> tensor<1x16x2xf32> {
        ^bb0(%arg10: tensor<2x2x64xf32> loc("step.mlir":2:19)):
          %34 = graph.transpose %arg10 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc8)
          graph.yield %34 : tensor<2x64x2xf32> loc(#loc8)
        } loc(#loc8)
        %21 = graph.conv %20, %1 bias %2 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 17152>, graph.workspace = array<i64: -1, 0, 16384>} : (tensor<1x16x2xf32>, tensor<8x3x2xf32>, tensor<8xf32>) -> tensor<1x14x8xf32> loc(#loc8)
        %22 = graph.kernel(%21) tile [1, 14, 8] at [#map14, #map14](%arg2, %arg6) {graph.place = array<i64: -1, 17152>} : (tensor<1x14x8xf32>) -> tensor<1x14x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("0"(#loc4))):
          %34 = graph.map tanh %arg10 : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          graph.yield %34 : tensor<2x62x8xf32> loc(#loc10)
        } loc(#loc10)
        %23 = affine.apply #map(%arg2, %arg6) loc(#loc8)
        %extracted_slice_6 = tensor.extract_slice %arg0[%23, 0, 48] [1, 2, 16] [1, 1, 1] : tensor<2x2x64xf32> to tensor<1x2x16xf32> loc(#loc2)
        %24 = graph.kernel(%extracted_slice_6) tile [1, 16, 2] at [#map14, #map15](%arg2, %arg6) {graph.place = array<i64: -1, 18176>} : (tensor<1x2x16xf32>) -> tensor<1x16x2xf32> {
        ^bb0(%arg10: tensor<2x2x64xf32> loc("step.mlir":2:19)):
          %34 = graph.transpose %arg10 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc8)
          graph.yield %34 : tensor<2x64x2xf32> loc(#loc8)
        } loc(#loc8)
        %25 = affine.apply #map(%arg2, %arg6) loc(#loc8)
        %extracted_slice_7 = tensor.extract_slice %arg1[%25, 0, 48] [1, 1, 12] [1, 1, 1] : tensor<2x1x60xf32> to tensor<1x1x12xf32> loc(#loc3)
        %26 = graph.reshape %extracted_slice_7 : (tensor<1x1x12xf32>) -> tensor<1x12x1xf32> loc(#loc9)
        %27 = graph.filter_gradient %22, %26 into %arg7 strides [1] dilations [1] low [0] {graph.workspace = array<i64: -1, 0, 16640>} : (tensor<1x14x8xf32>, tensor<1x12x1xf32>, tensor<1x3x8xf32>) -> tensor<1x3x8xf32> loc(#loc9)
        %inserted_slice = tensor.insert_slice %27 into %arg7[0, 0, 0] [1, 3, 8] [1, 1, 1] : tensor<1x3x8xf32> into tensor<1x3x8xf32> loc(#loc9)
        %28 = affine.apply #map(%arg2, %arg6) loc(#loc8)
        %extracted_slice_8 = tensor.extract_slice %arg1[%28, 0, 46] [1, 1, 14] [1, 1, 1] : tensor<2x1x60xf32> to tensor<1x1x14xf32> loc(#loc3)
        %29 = graph.kernel(%extracted_slice_8) tile [1, 14, 4] at [#map16, #map17](%arg2, %arg6) {graph.place = array<i64: -1, 16384>} : (tensor<1x1x14xf32>) -> tensor<1x14x4xf32> {
        ^bb0(%arg10: tensor<2x1x60xf32> loc("step.mlir":2:69)):
          %34 = graph.reshape %arg10 : (tensor<2x1x60xf32>) -> tensor<2x60x1xf32> loc(#loc9)
          %35 = graph.constant dense<0.000000e+00> : tensor<f32> loc(#loc9)
          %36 = graph.pad constant %34, %35 low [0, 0, 0] high [0, 0, 3] : (tensor<2x60x1xf32>, tensor<f32>) -> tensor<2x60x4xf32> loc(#loc9)
          graph.yield %36 : tensor<2x60x4xf32> loc(#loc9)
        } loc(#loc9)
        %30 = graph.conv %29, %7 strides [1] dilations [1] low [0] high [2] {graph.place = array<i64: -1, 16640>, graph.workspace = array<i64: -1, 0, 16384>} : (tensor<1x14x4xf32>, tensor<8x3x4xf32>) -> tensor<1x14x8xf32> loc(#loc9)
        %31 = graph.kernel(%30, %22) tile [1, 14, 8] at [#map14, #map14, #map14](%arg2, %arg6) {graph.place = array<i64: -1, 16640>} : (tensor<1x14x8xf32>, tensor<1x14x8xf32>) -> tensor<1x14x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("2"(#loc4)), %arg11: tensor<2x62x8xf32> loc("1"(#loc6))):
          %34 = graph.constant dense<1.000000e+00> : tensor<f32> loc(#loc10)
          %35 = graph.map mul %arg11, %arg11 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          %36 = graph.map sub %34, %35 : (tensor<f32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          %37 = graph.map mul %arg10, %36 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc10)
          graph.yield %37 : tensor<2x62x8xf32> loc(#loc10)
        } loc(#loc10)
        %32 = graph.kernel(%31) into %arg8 : tensor<1x1x8xf32> tile [1, 1, 8, 1, 14] at [#map18, #map14](%arg2, %arg6) : (tensor<1x14x8xf32>) -> tensor<1x1x8xf32> {
        ^bb0(%arg10: tensor<2x62x8xf32> loc("1"(#loc6))):
          %34 = graph.reduce sum %arg10 dims [0, 1] : (tensor<2x62x8xf32>) -> tensor<1x1x8xf32> loc(#loc8)
          graph.yield %34 : tensor<1x1x8xf32> loc(#loc8)
        } loc(#loc8)
        %inserted_slice_9 = tensor.insert_slice %32 into %arg8[0, 0, 0] [1, 1, 8] [1, 1, 1] : tensor<1x1x8xf32> into tensor<1x1x8xf32> loc(#loc8)
        %33 = graph.filter_gradient %24, %31 into %arg9 strides [1] dilations [1] low [0] {graph.workspace = array<i64: -1, 0, 16640>} : (tensor<1x16x2xf32>, tensor<1x14x8xf32>, tensor<8x3x2xf32>) -> tensor<8x3x2xf32> loc(#loc8)
        %inserted_slice_10 = tensor.insert_slice %33 into %arg9[0, 0, 0] [8, 3, 2] [1, 1, 1] : tensor<8x3x2xf32> into tensor<8x3x2xf32> loc(#loc8)
        scf.yield %inserted_slice, %inserted_slice_9, %inserted_slice_10 : tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32> loc(#loc8)
      } loc(#loc8)
      scf.yield %18#0, %18#1, %18#2 : tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32> loc(#loc8)
    } loc(#loc8)
    %15 = graph.reshape %6 : (tensor<2x60x1xf32>) -> tensor<2x1x60xf32> loc(#loc9)
    %16 = graph.reshape %14#1 : (tensor<1x1x8xf32>) -> tensor<8xf32> loc(#loc8)
    %17 = graph.reshape %8 : (tensor<1x1x1xf32>) -> tensor<1xf32> loc(#loc9)
    return %15, %14#2, %16, %14#0, %17 : tensor<2x1x60xf32>, tensor<8x3x2xf32>, tensor<8xf32>, tensor<1x3x8xf32>, tensor<1xf32> loc(#loc7)
  } loc(#loc1)
} loc(#loc)
#loc = loc("step.mlir":1:1)
#loc1 = loc("step.mlir":2:3)
#loc5 = loc("0 to 2")
#loc7 = loc("step.mlir":41:5)
