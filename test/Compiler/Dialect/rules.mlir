// RUN: autochunk-opt %s --graph-print-rules --verify-diagnostics

func.func @pointwise(%x: tensor<4x6xf32>, %row: tensor<1x6xf32>) {
  // expected-remark @+1 {{(d0: 4, d1: 6) #0[d0, d1] #1[0:1, d1]}}
  %0 = graph.map add %x, %row : (tensor<4x6xf32>, tensor<1x6xf32>) -> tensor<4x6xf32>
  return
}

func.func @movement(%x: tensor<4x6xf32>, %ids: tensor<3x1xi64>) {
  // expected-remark @+1 {{(d0: 24 by 6) #0[d0/6, 0:6]}}
  %0 = graph.reshape %x : (tensor<4x6xf32>) -> tensor<24xf32>
  // expected-remark @+1 {{(d0: 4, d1: 2, d2: 3 blocked) #0[d0, d1*3{0..2}]}}
  %1 = graph.reshape %x : (tensor<4x6xf32>) -> tensor<4x2x3xf32>
  // expected-remark @+1 {{(d0: 6 by 3, d1: 4 blocked) #0[d0/3*2{0..1}, 0:6]}}
  %2 = graph.reshape %x : (tensor<4x6xf32>) -> tensor<6x4xf32>
  // expected-remark @+1 {{(d0: 6, d1: 4) #0[d1, d0]}}
  %3 = graph.transpose %x [1, 0] : (tensor<4x6xf32>) -> tensor<6x4xf32>
  // expected-remark @+1 {{(d0: 4, d1: 3) #0[d0, d1*-2{5..5}]}}
  %4 = graph.slice %x starts [0, 5] steps [1, -2] : (tensor<4x6xf32>) -> tensor<4x3xf32>
  // expected-remark @+1 {{(d0: 8, d1: 6) #0[d0, d1] #1[d0{-4..-4}, d1]}}
  %5 = graph.concat dim 0 %x, %x : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<8x6xf32>
  // expected-remark @+1 {{(d0: 4, d1: 9) #0[d0, d1{-2..-2} reflect]}}
  %6 = graph.pad reflect %x low [0, 2] high [0, 1] : (tensor<4x6xf32>) -> tensor<4x9xf32>
  // expected-remark @+1 {{(d0: 3, d1: 6) #0[0:4, d1] #1[d0, 0:1]}}
  %7 = graph.gather %x[%ids] dims [-1, 1] : (tensor<4x6xf32>, tensor<3x1xi64>) -> tensor<3x6xf32>
  // expected-remark @+1 {{(d0: 8, d1: 6) #0[d0/2, d1]}}
  %8 = graph.resize nearest %x dim 0 scale 0.5 before 0.0 after 0.0 : (tensor<4x6xf32>) -> tensor<8x6xf32>
  // expected-remark @+1 {{(d0: 8, d1: 6) #0[d0{-1..1}/2, d1]}}
  %9 = graph.resize linear %x dim 0 scale 0.5 before 0.5 after -0.5 : (tensor<4x6xf32>) -> tensor<8x6xf32>
  return
}

func.func @lookups(%x: tensor<9x6xf32>, %ids: tensor<4x1xi64>, %rows: tensor<4x6xf32>) {
  // expected-remark @+1 {{(d0: 4, d1: 6) #0[d0*2{0..2}, d1] #1[d0, 0:1]}}
  %0 = graph.gather %x[%ids] dims [-1, 1] windows [0, 2, 1, 0, 2] : (tensor<9x6xf32>, tensor<4x1xi64>) -> tensor<4x6xf32>
  // expected-remark @+1 {{(d0: 9 blocked, d1: 6, d2: 4 reduced) #0[0:9, d1] #1[d2, 0:1] #2[d2, d1]}}
  %1 = graph.scatter sum %x[%ids], %rows dim 0 : (tensor<9x6xf32>, tensor<4x1xi64>, tensor<4x6xf32>) -> tensor<9x6xf32>
  // expected-remark @+1 {{(d0: 2 blocked, d1: 6) #0[0:9, d1]}}
  %2 = graph.argsort %x dim 0 : (tensor<9x6xf32>) -> tensor<2x6xi64>
  return
}

func.func @fft(%x: tensor<3x4x2xf32>) {
  // expected-remark @+1 {{(d0: 3, d1: 7 blocked, d2: 1) #0[d0, 0:4, 0:2]}}
  %0 = graph.fft inverse %x : (tensor<3x4x2xf32>) -> tensor<3x7x1xf32>
  return
}

func.func @contraction(%x: tensor<2x7x3xf32>, %y: tensor<2x7x5xf32>) {
  // expected-remark @+1 {{(d0: 3, d1: 5, d2: 2 reduced, d3: 7 reduced) #0[d2, d3, d0] #1[d2, d3, d1]}}
  %0 = graph.contract %x, %y : (tensor<2x7x3xf32>, tensor<2x7x5xf32>) -> tensor<3x5xf32>
  return
}

func.func @reductions(%x: tensor<4x6xf32>, %y: tensor<6x5xf32>) {
  // expected-remark @+1 {{(d0: 3 blocked, d1: 1, d2: 6, d3: 4 reduced) #0[d3, d2]}}
  %0 = graph.reduce moments %x dims [0] : (tensor<4x6xf32>) -> tensor<3x1x6xf32>
  // expected-remark @+1 {{(d0: 4, d1: 1, d2: 6 reduced blocked) #0[d0, d2]}}
  %1 = graph.reduce argmax %x dims [1] : (tensor<4x6xf32>) -> tensor<4x1xi64>
  // expected-remark @+1 {{(d0: 4, d1: 5, d2: 6 reduced) #0[d0, d2] #1[d2, d1]}}
  %2 = graph.matmul %x, %y : (tensor<4x6xf32>, tensor<6x5xf32>) -> tensor<4x5xf32>
  // expected-remark @+1 {{(d0: 4, d1: 6 blocked) #0[d0, 0:6]}}
  %3 = graph.scan sum %x dim 1 : tensor<4x6xf32>
  return
}

func.func @windows(%x: tensor<2x16x8xf32>, %w: tensor<6x3x4xf32>) {
  // expected-remark @+1 {{(d0: 2, d1: 8, d2: 6 by 3) #0[d0, d1*2{-2..2}, d2/3*4{0..3}] #1[d2, 0:3, 0:4]}}
  %0 = graph.conv %x, %w strides [2] dilations [2] low [2] high [2] : (tensor<2x16x8xf32>, tensor<6x3x4xf32>) -> tensor<2x8x6xf32>
  // expected-remark @+1 {{(d0: 2, d1: 8, d2: 8) #0[d0, d1*2{-1..1}, d2]}}
  %1 = graph.pool max %x window [1, 3, 1] strides [1, 2, 1] dilations [1, 1, 1] low [0, 1, 0] : (tensor<2x16x8xf32>) -> tensor<2x8x8xf32>
  return
}

func.func @attention(%q: tensor<2x9x4x8xf32>, %k: tensor<2x7x2x8xf32>) {
  // expected-remark @+1 {{(d0: 2, d1: 9, d2: 4 by 2, d3: 8 blocked) #0[d0, d1, d2, 0:8] #1[d0, 0:7, d2/2, 0:8]}}
  %0 = graph.attention %q, %k, %k scale 1.0 causal : (tensor<2x9x4x8xf32>, tensor<2x7x2x8xf32>, tensor<2x7x2x8xf32>) -> tensor<2x9x4x8xf32>
  return
}

// A kernel's rule is that of its body, with a read for each path to an input.
func.func @kernel(%x: tensor<4x4xf32>) {
  // expected-remark @+1 {{(d0: 4, d1: 4) #0[d0, d1] #0[d1, d0]}}
  %0 = graph.kernel(%x) : (tensor<4x4xf32>) -> tensor<4x4xf32> {
  ^bb0(%a: tensor<4x4xf32>):
    %t = graph.transpose %a [1, 0] : (tensor<4x4xf32>) -> tensor<4x4xf32>
    %s = graph.map add %a, %t : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
    graph.yield %s : tensor<4x4xf32>
  }
  return
}
