#loc2 = loc("step.mlir":2:19)
#loc3 = loc("step.mlir":2:69)
#loc4 = loc("torch/nn/modules/conv.py":370:0)
#loc5 = loc("torch/nn/modules/activation.py":432:0)
#map = affine_map<(d0) -> (0, 0, 0)>
#map1 = affine_map<(d0) -> (0, 0, 0, 0, 0)>
#map2 = affine_map<(d0) -> (0, 20, 0)>
#map3 = affine_map<(d0) -> (0, 0, 20)>
#map4 = affine_map<(d0) -> (0, 0, 0, 0, 20)>
#map5 = affine_map<(d0) -> (0, 40, 0)>
#map6 = affine_map<(d0) -> (0, 0, 40)>
#map7 = affine_map<(d0) -> (0, 0, 0, 0, 40)>
#loc7 = loc("0"(#loc4))
#loc8 = loc("2"(#loc4))
#loc9 = loc("1"(#loc5))
module attributes {graph.arena = 5216 : i64, graph.device = "cpu", graph.host_limit = 22008848195 : i64, graph.host_memory = array<i64: 0, 1048576>, graph.limit = 5296 : i64, graph.phase = "chunked", graph.version = 1 : i64, graph.weights = "weights.safetensors"} {
  func.func @main(%arg0: tensor<2x2x64xf32> {graph.host, graph.name = "input"} loc("step.mlir":2:19), %arg1: tensor<2x1x60xf32> {graph.gradient, graph.host, graph.name = "grad.output"} loc("step.mlir":2:69)) -> (tensor<2x1x60xf32> {graph.host, graph.name = "output"}, tensor<8x3x2xf32> {graph.gradient = "weight", graph.host, graph.name = "grad.0.weight"}, tensor<8xf32> {graph.gradient = "weight", graph.host, graph.name = "grad.0.bias"}, tensor<1x3x8xf32> {graph.gradient = "weight", graph.host, graph.name = "grad.2.weight"}, tensor<1xf32> {graph.gradient = "weight", graph.host, graph.name = "grad.2.bias"}) {
    %0 = graph.weight "0.weight" on host : tensor<8x2x3xf32> loc(#loc7)
    %1 = graph.weight "0.bias" on host : tensor<8xf32> loc(#loc7)
    %2 = graph.transfer %arg0 to device {graph.place = array<i64: -1, 0>} : tensor<2x2x64xf32> loc(#loc7)
    %3 = graph.transfer %0 to device {graph.place = array<i64: -1, 4992>} : tensor<8x2x3xf32> loc(#loc7)
    %4 = graph.transfer %1 to device {graph.place = array<i64: -1, 5184>} : tensor<8xf32> loc(#loc7)
    %5 = graph.weight "2.weight" on host : tensor<1x8x3xf32> loc(#loc8)
    %6 = graph.weight "2.bias" on host : tensor<1xf32> loc(#loc8)
    graph.wait %2 : tensor<2x2x64xf32> loc(#loc7)
    %7 = graph.kernel(%2) {graph.place = array<i64: -1, 3968>} : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> {
    ^bb0(%arg2: tensor<2x2x64xf32> loc("step.mlir":2:19)):
      %37 = graph.transpose %arg2 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc7)
      graph.yield %37 : tensor<2x64x2xf32> loc(#loc7)
    } loc(#loc7)
    graph.wait %3 : tensor<8x2x3xf32> loc(#loc7)
    graph.wait %4 : tensor<8xf32> loc(#loc7)
    %8 = graph.transpose %3 [0, 2, 1] : (tensor<8x2x3xf32>) -> tensor<8x3x2xf32> loc(#loc7)
    %9 = graph.conv %7, %8 bias %4 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 0>} : (tensor<2x64x2xf32>, tensor<8x3x2xf32>, tensor<8xf32>) -> tensor<2x62x8xf32> loc(#loc7)
    %10 = graph.transfer %5 to device {graph.place = array<i64: -1, 4480>} : tensor<1x8x3xf32> loc(#loc8)
    %11 = graph.transfer %6 to device {graph.place = array<i64: -1, 4608>} : tensor<1xf32> loc(#loc8)
    %12 = graph.kernel(%9) {graph.place = array<i64: -1, 0>} : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> {
    ^bb0(%arg2: tensor<2x62x8xf32> loc("0"(#loc4))):
      %37 = graph.map tanh %arg2 : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
      graph.yield %37 : tensor<2x62x8xf32> loc(#loc9)
    } loc(#loc9)
    graph.wait %10 : tensor<1x8x3xf32> loc(#loc8)
    graph.wait %11 : tensor<1xf32> loc(#loc8)
    %13 = graph.transpose %10 [0, 2, 1] : (tensor<1x8x3xf32>) -> tensor<1x3x8xf32> loc(#loc8)
    %14 = graph.conv %12, %13 bias %11 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 3968>} : (tensor<2x62x8xf32>, tensor<1x3x8xf32>, tensor<1xf32>) -> tensor<2x60x1xf32> loc(#loc8)
    %15 = graph.transfer %14 to host {graph.place = array<i64: 0, 0>} : tensor<2x60x1xf32> loc(#loc8)
    graph.wait %15 : tensor<2x60x1xf32> loc(#loc8)
    graph.backward loc(#loc1)
    %16 = graph.transfer %arg1 to device {graph.place = array<i64: -1, 0>} : tensor<2x1x60xf32> loc(#loc8)
    %17 = graph.transfer %5 to device {graph.place = array<i64: -1, 4608>} : tensor<1x8x3xf32> loc(#loc8)
    %18 = graph.transfer %0 to device {graph.place = array<i64: -1, 3776>} : tensor<8x2x3xf32> loc(#loc7)
    %19 = graph.transfer %1 to device {graph.place = array<i64: -1, 4736>} : tensor<8xf32> loc(#loc7)
    %20 = graph.channel {graph.place = array<i64: -1, 3200>} : tensor<96xf32> loc(#loc7)
    %21 = graph.channel {graph.place = array<i64: -1, 4160>} : tensor<44xf32> loc(#loc7)
    graph.wait %16 : tensor<2x1x60xf32> loc(#loc8)
    %22 = graph.kernel(%16) {graph.place = array<i64: -1, 3072>} : (tensor<2x1x60xf32>) -> tensor<1x1x1xf32> {
    ^bb0(%arg2: tensor<2x1x60xf32> loc("step.mlir":2:69)):
      %37 = graph.reshape %arg2 : (tensor<2x1x60xf32>) -> tensor<2x60x1xf32> loc(#loc8)
      %38 = graph.reduce sum %37 dims [0, 1] : (tensor<2x60x1xf32>) -> tensor<1x1x1xf32> loc(#loc8)
      graph.yield %38 : tensor<1x1x1xf32> loc(#loc8)
    } loc(#loc8)
    %23 = graph.transfer %22 to host {graph.place = array<i64: 4, 0>} : tensor<1x1x1xf32> loc(#loc8)
    graph.wait %17 : tensor<1x8x3xf32> loc(#loc8)
    %24 = graph.kernel(%17) {graph.place = array<i64: -1, 4480>} : (tensor<1x8x3xf32>) -> tensor<8x3x1xf32> {
    ^bb0(%arg2: tensor<1x8x3xf32> loc("2"(#loc4))):
      %37 = graph.reshape %arg2 : (tensor<1x8x3xf32>) -> tensor<8x3x1xf32> loc(#loc8)
      %38 = graph.slice %37 starts [0, 2, 0] steps [1, -1, 1] : (tensor<8x3x1xf32>) -> tensor<8x3x1xf32> loc(#loc8)
      graph.yield %38 : tensor<8x3x1xf32> loc(#loc8)
    } loc(#loc8)
    graph.wait %18 : tensor<8x2x3xf32> loc(#loc7)
    graph.wait %19 : tensor<8xf32> loc(#loc7)
    %25 = tensor.empty() {graph.place = array<i64: -1, 4352>} : tensor<1x3x8xf32> loc(#loc8)
    %26 = tensor.empty() {graph.place = array<i64: -1, 4608>} : tensor<1x1x8xf32> loc(#loc7)
    %27 = tensor.empty() {graph.place = array<i64: -1, 3584>} : tensor<8x3x2xf32> loc(#loc7)
    %c0 = arith.constant 0 : index loc(#loc7)
    %c1 = arith.constant 1 : index loc(#loc7)
    %c1_0 = arith.constant 1 : index loc(#loc7)
    %28:3 = scf.for %arg2 = %c0 to %c1_0 step %c1 iter_args(%arg3 = %25, %arg4 = %26, %arg5 = %27) -> (tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32>) {
      %extracted_slice = tensor.extract_slice %arg0[0, 0, 0] [2, 2, 24] [1, 1, 1] : tensor<2x2x64xf32> to tensor<2x2x24xf32> loc(#loc2)
      %37 = graph.transfer %extracted_slice to device via %20 : tensor<96xf32> {graph.place = array<i64: -1, 1792>} : tensor<2x2x24xf32> loc(#loc7)
      %38 = graph.kernel(%37) tile [2, 24, 2] at [#map, #map](%arg2) {graph.place = array<i64: -1, 1408>} : (tensor<2x2x24xf32>) -> tensor<2x24x2xf32> {
      ^bb0(%arg6: tensor<2x2x64xf32> loc("step.mlir":2:19)):
        %54 = graph.transpose %arg6 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc7)
        graph.yield %54 : tensor<2x64x2xf32> loc(#loc7)
      } loc(#loc7)
      %39 = graph.transpose %18 [0, 2, 1] : (tensor<8x2x3xf32>) -> tensor<8x3x2xf32> loc(#loc7)
      %40 = graph.conv %38, %39 bias %19 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 0>} : (tensor<2x24x2xf32>, tensor<8x3x2xf32>, tensor<8xf32>) -> tensor<2x22x8xf32> loc(#loc7)
      %41 = graph.kernel(%40) tile [2, 22, 8] at [#map, #map](%arg2) {graph.place = array<i64: -1, 0>} : (tensor<2x22x8xf32>) -> tensor<2x22x8xf32> {
      ^bb0(%arg6: tensor<2x62x8xf32> loc("0"(#loc4))):
        %54 = graph.map tanh %arg6 : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        graph.yield %54 : tensor<2x62x8xf32> loc(#loc9)
      } loc(#loc9)
      %extracted_slice_1 = tensor.extract_slice %37[0, 0, 0] [2, 2, 22] [1, 1, 1] : tensor<2x2x24xf32> to tensor<2x2x22xf32> loc(#loc7)
      %42 = graph.kernel(%extracted_slice_1) tile [2, 22, 2] at [#map, #map](%arg2) {graph.place = array<i64: -1, 2688>} : (tensor<2x2x22xf32>) -> tensor<2x22x2xf32> {
      ^bb0(%arg6: tensor<2x2x64xf32> loc("step.mlir":2:19)):
        %54 = graph.transpose %arg6 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc7)
        graph.yield %54 : tensor<2x64x2xf32> loc(#loc7)
      } loc(#loc7)
      %extracted_slice_2 = tensor.extract_slice %arg1[0, 0, 0] [2, 1, 20] [1, 1, 1] : tensor<2x1x60xf32> to tensor<2x1x20xf32> loc(#loc3)
      %43 = graph.transfer %extracted_slice_2 to device via %21 : tensor<44xf32> {graph.place = array<i64: -1, 3968>} : tensor<2x1x20xf32> loc(#loc7)
      %44 = graph.reshape %43 : (tensor<2x1x20xf32>) -> tensor<2x20x1xf32> loc(#loc8)
      %45 = graph.filter_gradient %41, %44 strides [1] dilations [1] low [0] : (tensor<2x22x8xf32>, tensor<2x20x1xf32>) -> tensor<1x3x8xf32> loc(#loc8)
      %inserted_slice = tensor.insert_slice %45 into %arg3[0, 0, 0] [1, 3, 8] [1, 1, 1] : tensor<1x3x8xf32> into tensor<1x3x8xf32> loc(#loc8)
      %46 = graph.reshape %43 : (tensor<2x1x20xf32>) -> tensor<2x20x1xf32> loc(#loc8)
      %47 = graph.reshape %24 : (tensor<8x3x1xf32>) -> tensor<1x8x3x1x1xf32> loc(#loc8)
      %48 = graph.slice %47 starts [0, 0, 0, 0, 0] steps [1, 1, 1, -1, 1] : (tensor<1x8x3x1x1xf32>) -> tensor<1x8x3x1x1xf32> loc(#loc8)
      %49 = graph.reshape %48 : (tensor<1x8x3x1x1xf32>) -> tensor<8x3x1xf32> loc(#loc8)
      %50 = graph.conv %46, %49 strides [1] dilations [1] low [2] high [0] {graph.place = array<i64: -1, 1408>} : (tensor<2x20x1xf32>, tensor<8x3x1xf32>) -> tensor<2x20x8xf32> loc(#loc8)
      %extracted_slice_3 = tensor.extract_slice %41[0, 0, 0] [2, 20, 8] [1, 1, 1] : tensor<2x22x8xf32> to tensor<2x20x8xf32> loc(#loc9)
      %51 = graph.kernel(%50, %extracted_slice_3) tile [2, 20, 8] at [#map, #map, #map](%arg2) {graph.place = array<i64: -1, 1408>} : (tensor<2x20x8xf32>, tensor<2x20x8xf32>) -> tensor<2x20x8xf32> {
      ^bb0(%arg6: tensor<2x62x8xf32> loc("2"(#loc4)), %arg7: tensor<2x62x8xf32> loc("1"(#loc5))):
        %54 = graph.constant dense<1.000000e+00> : tensor<f32> loc(#loc9)
        %55 = graph.map mul %arg7, %arg7 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        %56 = graph.map sub %54, %55 : (tensor<f32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        %57 = graph.map mul %arg6, %56 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        graph.yield %57 : tensor<2x62x8xf32> loc(#loc9)
      } loc(#loc9)
      %52 = graph.kernel(%51) tile [1, 1, 8, 2, 20] at [#map1, #map](%arg2) : (tensor<2x20x8xf32>) -> tensor<1x1x8xf32> {
      ^bb0(%arg6: tensor<2x62x8xf32> loc("1"(#loc5))):
        %54 = graph.reduce sum %arg6 dims [0, 1] : (tensor<2x62x8xf32>) -> tensor<1x1x8xf32> loc(#loc7)
        graph.yield %54 : tensor<1x1x8xf32> loc(#loc7)
      } loc(#loc7)
      %inserted_slice_4 = tensor.insert_slice %52 into %arg4[0, 0, 0] [1, 1, 8] [1, 1, 1] : tensor<1x1x8xf32> into tensor<1x1x8xf32> loc(#loc7)
      %53 = graph.filter_gradient %42, %51 strides [1] dilations [1] low [0] : (tensor<2x22x2xf32>, tensor<2x20x8xf32>) -> tensor<8x3x2xf32> loc(#loc7)
      %inserted_slice_5 = tensor.insert_slice %53 into %arg5[0, 0, 0] [8, 3, 2] [1, 1, 1] : tensor<8x3x2xf32> into tensor<8x3x2xf32> loc(#loc7)
      scf.yield %inserted_slice, %inserted_slice_4, %inserted_slice_5 : tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32> loc(#loc7)
    } loc(#loc7)
    graph.wait %23 : tensor<1x1x1xf32> loc(#loc8)
    %c2 = arith.constant 2 : index loc(#loc7)
    %29:3 = scf.for %arg2 = %c1_0 to %c2 step %c1 iter_args(%arg3 = %28#0, %arg4 = %28#1, %arg5 = %28#2) -> (tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32>) {
      %extracted_slice = tensor.extract_slice %arg0[0, 0, 20] [2, 2, 24] [1, 1, 1] : tensor<2x2x64xf32> to tensor<2x2x24xf32> loc(#loc2)
      %37 = graph.transfer %extracted_slice to device via %20 : tensor<96xf32> {graph.place = array<i64: -1, 1792>} : tensor<2x2x24xf32> loc(#loc7)
      %38 = graph.kernel(%37) tile [2, 24, 2] at [#map2, #map3](%arg2) {graph.place = array<i64: -1, 1408>} : (tensor<2x2x24xf32>) -> tensor<2x24x2xf32> {
      ^bb0(%arg6: tensor<2x2x64xf32> loc("step.mlir":2:19)):
        %55 = graph.transpose %arg6 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc7)
        graph.yield %55 : tensor<2x64x2xf32> loc(#loc7)
      } loc(#loc7)
      %39 = graph.transpose %18 [0, 2, 1] : (tensor<8x2x3xf32>) -> tensor<8x3x2xf32> loc(#loc7)
      %40 = graph.conv %38, %39 bias %19 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 0>} : (tensor<2x24x2xf32>, tensor<8x3x2xf32>, tensor<8xf32>) -> tensor<2x22x8xf32> loc(#loc7)
      %41 = graph.kernel(%40) tile [2, 22, 8] at [#map2, #map2](%arg2) {graph.place = array<i64: -1, 0>} : (tensor<2x22x8xf32>) -> tensor<2x22x8xf32> {
      ^bb0(%arg6: tensor<2x62x8xf32> loc("0"(#loc4))):
        %55 = graph.map tanh %arg6 : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        graph.yield %55 : tensor<2x62x8xf32> loc(#loc9)
      } loc(#loc9)
      %extracted_slice_1 = tensor.extract_slice %37[0, 0, 0] [2, 2, 22] [1, 1, 1] : tensor<2x2x24xf32> to tensor<2x2x22xf32> loc(#loc7)
      %42 = graph.kernel(%extracted_slice_1) tile [2, 22, 2] at [#map2, #map3](%arg2) {graph.place = array<i64: -1, 2688>} : (tensor<2x2x22xf32>) -> tensor<2x22x2xf32> {
      ^bb0(%arg6: tensor<2x2x64xf32> loc("step.mlir":2:19)):
        %55 = graph.transpose %arg6 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc7)
        graph.yield %55 : tensor<2x64x2xf32> loc(#loc7)
      } loc(#loc7)
      %extracted_slice_2 = tensor.extract_slice %arg1[0, 0, 18] [2, 1, 22] [1, 1, 1] : tensor<2x1x60xf32> to tensor<2x1x22xf32> loc(#loc3)
      %43 = graph.transfer %extracted_slice_2 to device via %21 : tensor<44xf32> {graph.place = array<i64: -1, 3968>} : tensor<2x1x22xf32> loc(#loc7)
      %extracted_slice_3 = tensor.extract_slice %43[0, 0, 2] [2, 1, 20] [1, 1, 1] : tensor<2x1x22xf32> to tensor<2x1x20xf32> loc(#loc7)
      %44 = graph.reshape %extracted_slice_3 : (tensor<2x1x20xf32>) -> tensor<2x20x1xf32> loc(#loc8)
      %45 = graph.kernel(%44) {graph.place = array<i64: -1, 1408>} : (tensor<2x20x1xf32>) -> tensor<2x20x1xf32> {
      ^bb0(%arg6: tensor<2x20x1xf32> loc("2"(#loc4))):
        graph.yield %arg6 : tensor<2x20x1xf32> loc(#loc8)
      } loc(#loc8)
      %46 = graph.filter_gradient %41, %45 into %arg3 strides [1] dilations [1] low [0] : (tensor<2x22x8xf32>, tensor<2x20x1xf32>, tensor<1x3x8xf32>) -> tensor<1x3x8xf32> loc(#loc8)
      %inserted_slice = tensor.insert_slice %46 into %arg3[0, 0, 0] [1, 3, 8] [1, 1, 1] : tensor<1x3x8xf32> into tensor<1x3x8xf32> loc(#loc8)
      %47 = graph.reshape %43 : (tensor<2x1x22xf32>) -> tensor<2x22x1xf32> loc(#loc8)
      %48 = graph.reshape %24 : (tensor<8x3x1xf32>) -> tensor<1x8x3x1x1xf32> loc(#loc8)
      %49 = graph.slice %48 starts [0, 0, 0, 0, 0] steps [1, 1, 1, -1, 1] : (tensor<1x8x3x1x1xf32>) -> tensor<1x8x3x1x1xf32> loc(#loc8)
      %50 = graph.reshape %49 : (tensor<1x8x3x1x1xf32>) -> tensor<8x3x1xf32> loc(#loc8)
      %51 = graph.conv %47, %50 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 1408>} : (tensor<2x22x1xf32>, tensor<8x3x1xf32>) -> tensor<2x20x8xf32> loc(#loc8)
      %extracted_slice_4 = tensor.extract_slice %41[0, 0, 0] [2, 20, 8] [1, 1, 1] : tensor<2x22x8xf32> to tensor<2x20x8xf32> loc(#loc9)
      %52 = graph.kernel(%51, %extracted_slice_4) tile [2, 20, 8] at [#map2, #map2, #map2](%arg2) {graph.place = array<i64: -1, 1408>} : (tensor<2x20x8xf32>, tensor<2x20x8xf32>) -> tensor<2x20x8xf32> {
      ^bb0(%arg6: tensor<2x62x8xf32> loc("2"(#loc4)), %arg7: tensor<2x62x8xf32> loc("1"(#loc5))):
        %55 = graph.constant dense<1.000000e+00> : tensor<f32> loc(#loc9)
        %56 = graph.map mul %arg7, %arg7 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        %57 = graph.map sub %55, %56 : (tensor<f32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        %58 = graph.map mul %arg6, %57 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        graph.yield %58 : tensor<2x62x8xf32> loc(#loc9)
      } loc(#loc9)
      %53 = graph.kernel(%52) into %arg4 : tensor<1x1x8xf32> tile [1, 1, 8, 2, 20] at [#map4, #map2](%arg2) : (tensor<2x20x8xf32>) -> tensor<1x1x8xf32> {
      ^bb0(%arg6: tensor<2x62x8xf32> loc("1"(#loc5))):
        %55 = graph.reduce sum %arg6 dims [0, 1] : (tensor<2x62x8xf32>) -> tensor<1x1x8xf32> loc(#loc7)
        graph.yield %55 : tensor<1x1x8xf32> loc(#loc7)
      } loc(#loc7)
      %inserted_slice_5 = tensor.insert_slice %53 into %arg4[0, 0, 0] [1, 1, 8] [1, 1, 1] : tensor<1x1x8xf32> into tensor<1x1x8xf32> loc(#loc7)
      %54 = graph.filter_gradient %42, %52 into %arg5 strides [1] dilations [1] low [0] : (tensor<2x22x2xf32>, tensor<2x20x8xf32>, tensor<8x3x2xf32>) -> tensor<8x3x2xf32> loc(#loc7)
      %inserted_slice_6 = tensor.insert_slice %54 into %arg5[0, 0, 0] [8, 3, 2] [1, 1, 1] : tensor<8x3x2xf32> into tensor<8x3x2xf32> loc(#loc7)
      scf.yield %inserted_slice, %inserted_slice_5, %inserted_slice_6 : tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32> loc(#loc7)
    } loc(#loc7)
    %c3 = arith.constant 3 : index loc(#loc7)
    %30:3 = scf.for %arg2 = %c2 to %c3 step %c1 iter_args(%arg3 = %29#0, %arg4 = %29#1, %arg5 = %29#2) -> (tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32>) {
      %extracted_slice = tensor.extract_slice %arg0[0, 0, 40] [2, 2, 24] [1, 1, 1] : tensor<2x2x64xf32> to tensor<2x2x24xf32> loc(#loc2)
      %37 = graph.transfer %extracted_slice to device via %20 : tensor<96xf32> {graph.place = array<i64: -1, 384>} : tensor<2x2x24xf32> loc(#loc7)
      %38 = graph.kernel(%37) tile [2, 24, 2] at [#map5, #map6](%arg2) {graph.place = array<i64: -1, 0>} : (tensor<2x2x24xf32>) -> tensor<2x24x2xf32> {
      ^bb0(%arg6: tensor<2x2x64xf32> loc("step.mlir":2:19)):
        %55 = graph.transpose %arg6 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc7)
        graph.yield %55 : tensor<2x64x2xf32> loc(#loc7)
      } loc(#loc7)
      %39 = graph.transpose %18 [0, 2, 1] : (tensor<8x2x3xf32>) -> tensor<8x3x2xf32> loc(#loc7)
      %40 = graph.conv %38, %39 bias %19 strides [1] dilations [1] low [0] high [0] {graph.place = array<i64: -1, 1408>} : (tensor<2x24x2xf32>, tensor<8x3x2xf32>, tensor<8xf32>) -> tensor<2x22x8xf32> loc(#loc7)
      %41 = graph.kernel(%40) tile [2, 22, 8] at [#map5, #map5](%arg2) {graph.place = array<i64: -1, 1408>} : (tensor<2x22x8xf32>) -> tensor<2x22x8xf32> {
      ^bb0(%arg6: tensor<2x62x8xf32> loc("0"(#loc4))):
        %55 = graph.map tanh %arg6 : (tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        graph.yield %55 : tensor<2x62x8xf32> loc(#loc9)
      } loc(#loc9)
      %42 = graph.kernel(%37) tile [2, 24, 2] at [#map5, #map6](%arg2) {graph.place = array<i64: -1, 2816>} : (tensor<2x2x24xf32>) -> tensor<2x24x2xf32> {
      ^bb0(%arg6: tensor<2x2x64xf32> loc("step.mlir":2:19)):
        %55 = graph.transpose %arg6 [0, 2, 1] : (tensor<2x2x64xf32>) -> tensor<2x64x2xf32> loc(#loc7)
        graph.yield %55 : tensor<2x64x2xf32> loc(#loc7)
      } loc(#loc7)
      %extracted_slice_1 = tensor.extract_slice %arg1[0, 0, 38] [2, 1, 22] [1, 1, 1] : tensor<2x1x60xf32> to tensor<2x1x22xf32> loc(#loc3)
      %43 = graph.transfer %extracted_slice_1 to device via %21 : tensor<44xf32> {graph.place = array<i64: -1, 3968>} : tensor<2x1x22xf32> loc(#loc7)
      %extracted_slice_2 = tensor.extract_slice %43[0, 0, 2] [2, 1, 20] [1, 1, 1] : tensor<2x1x22xf32> to tensor<2x1x20xf32> loc(#loc7)
      %44 = graph.reshape %extracted_slice_2 : (tensor<2x1x20xf32>) -> tensor<2x20x1xf32> loc(#loc8)
      %45 = graph.kernel(%44) {graph.place = array<i64: -1, 0>} : (tensor<2x20x1xf32>) -> tensor<2x20x1xf32> {
      ^bb0(%arg6: tensor<2x20x1xf32> loc("2"(#loc4))):
        graph.yield %arg6 : tensor<2x20x1xf32> loc(#loc8)
      } loc(#loc8)
      %46 = graph.filter_gradient %41, %45 into %arg3 strides [1] dilations [1] low [0] : (tensor<2x22x8xf32>, tensor<2x20x1xf32>, tensor<1x3x8xf32>) -> tensor<1x3x8xf32> loc(#loc8)
      %inserted_slice = tensor.insert_slice %46 into %arg3[0, 0, 0] [1, 3, 8] [1, 1, 1] : tensor<1x3x8xf32> into tensor<1x3x8xf32> loc(#loc8)
      %47 = graph.reshape %43 : (tensor<2x1x22xf32>) -> tensor<2x22x1xf32> loc(#loc8)
      %48 = graph.reshape %24 : (tensor<8x3x1xf32>) -> tensor<1x8x3x1x1xf32> loc(#loc8)
      %49 = graph.slice %48 starts [0, 0, 0, 0, 0] steps [1, 1, 1, -1, 1] : (tensor<1x8x3x1x1xf32>) -> tensor<1x8x3x1x1xf32> loc(#loc8)
      %50 = graph.reshape %49 : (tensor<1x8x3x1x1xf32>) -> tensor<8x3x1xf32> loc(#loc8)
      %51 = graph.conv %47, %50 strides [1] dilations [1] low [0] high [2] {graph.place = array<i64: -1, 0>} : (tensor<2x22x1xf32>, tensor<8x3x1xf32>) -> tensor<2x22x8xf32> loc(#loc8)
      %52 = graph.kernel(%51, %41) tile [2, 22, 8] at [#map5, #map5, #map5](%arg2) {graph.place = array<i64: -1, 0>} : (tensor<2x22x8xf32>, tensor<2x22x8xf32>) -> tensor<2x22x8xf32> {
      ^bb0(%arg6: tensor<2x62x8xf32> loc("2"(#loc4)), %arg7: tensor<2x62x8xf32> loc("1"(#loc5))):
        %55 = graph.constant dense<1.000000e+00> : tensor<f32> loc(#loc9)
        %56 = graph.map mul %arg7, %arg7 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        %57 = graph.map sub %55, %56 : (tensor<f32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        %58 = graph.map mul %arg6, %57 : (tensor<2x62x8xf32>, tensor<2x62x8xf32>) -> tensor<2x62x8xf32> loc(#loc9)
        graph.yield %58 : tensor<2x62x8xf32> loc(#loc9)
      } loc(#loc9)
      %53 = graph.kernel(%52) into %arg4 : tensor<1x1x8xf32> tile [1, 1, 8, 2, 22] at [#map7, #map5](%arg2) : (tensor<2x22x8xf32>) -> tensor<1x1x8xf32> {
      ^bb0(%arg6: tensor<2x62x8xf32> loc("1"(#loc5))):
        %55 = graph.reduce sum %arg6 dims [0, 1] : (tensor<2x62x8xf32>) -> tensor<1x1x8xf32> loc(#loc7)
        graph.yield %55 : tensor<1x1x8xf32> loc(#loc7)
      } loc(#loc7)
      %inserted_slice_3 = tensor.insert_slice %53 into %arg4[0, 0, 0] [1, 1, 8] [1, 1, 1] : tensor<1x1x8xf32> into tensor<1x1x8xf32> loc(#loc7)
      %54 = graph.filter_gradient %42, %52 into %arg5 strides [1] dilations [1] low [0] : (tensor<2x24x2xf32>, tensor<2x22x8xf32>, tensor<8x3x2xf32>) -> tensor<8x3x2xf32> loc(#loc7)
      %inserted_slice_4 = tensor.insert_slice %54 into %arg5[0, 0, 0] [8, 3, 2] [1, 1, 1] : tensor<8x3x2xf32> into tensor<8x3x2xf32> loc(#loc7)
      scf.yield %inserted_slice, %inserted_slice_3, %inserted_slice_4 : tensor<1x3x8xf32>, tensor<1x1x8xf32>, tensor<8x3x2xf32> loc(#loc7)
    } loc(#loc7)
    %31 = graph.transfer %30#0 to host {graph.place = array<i64: 3, 0>} : tensor<1x3x8xf32> loc(#loc8)
    %32 = graph.transfer %30#1 to host {graph.place = array<i64: 2, 0>} : tensor<1x1x8xf32> loc(#loc7)
    %33 = graph.transfer %30#2 to host {graph.place = array<i64: 1, 0>} : tensor<8x3x2xf32> loc(#loc7)
    %34 = graph.reshape %15 : (tensor<2x60x1xf32>) -> tensor<2x1x60xf32> loc(#loc8)
    %35 = graph.reshape %32 : (tensor<1x1x8xf32>) -> tensor<8xf32> loc(#loc7)
    %36 = graph.reshape %23 : (tensor<1x1x1xf32>) -> tensor<1xf32> loc(#loc8)
    graph.wait %31 : tensor<1x3x8xf32> loc(#loc8)
    graph.wait %32 : tensor<1x1x8xf32> loc(#loc7)
    graph.wait %33 : tensor<8x3x2xf32> loc(#loc7)
    return %34, %33, %35, %31, %36 : tensor<2x1x60xf32>, tensor<8x3x2xf32>, tensor<8xf32>, tensor<1x3x8xf32>, tensor<1xf32> loc(#loc6)
  } loc(#loc1)
} loc(#loc)
#loc = loc("step.mlir":1:1)
#loc1 = loc("step.mlir":2:3)
#loc6 = loc("step.mlir":41:5)
