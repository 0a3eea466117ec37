// RUN: autochunk-opt %s --split-input-file --verify-diagnostics

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{add takes 2 operands}}
  %0 = graph.map add %x : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>, %y: tensor<3xf32>) {
  // expected-error @+1 {{cannot broadcast 'tensor<3xf32>' to [4]}}
  %0 = graph.map add %x, %y : (tensor<4xf32>, tensor<3xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>, %y: tensor<4xf64>) {
  // expected-error @+1 {{mixes 'f32' and 'f64'}}
  %0 = graph.map add %x, %y : (tensor<4xf32>, tensor<4xf64>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xi32>) {
  // expected-error @+1 {{exp is not defined on 'i32'}}
  %0 = graph.map exp %x : (tensor<4xi32>) -> tensor<4xi32>
  return
}

// -----

func.func @main(%x: tensor<?xf32>) {
  // expected-error @+1 {{static shape}}
  %0 = graph.map exp %x : (tensor<?xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{at most 2^48 elements}}
  %0 = graph.iota dim 0 : tensor<4294967296x4294967296xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{changes the number of elements}}
  %0 = graph.reshape %x : (tensor<4xf32>) -> tensor<5xf32>
  return
}

// -----

func.func @main(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{names a dimension twice}}
  %0 = graph.transpose %x [0, 0] : (tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{reads past the end of dimension 0}}
  %0 = graph.slice %x starts [1] steps [2] : (tensor<4xf32>) -> tensor<3xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{expects its result to have the shape [8]}}
  %0 = graph.concat dim 0 %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<9xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot add 4 elements from a dimension of 4}}
  %0 = graph.pad reflect %x low [4] high [0] : (tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{one tensor of indices for each -1}}
  %0 = graph.gather %x[] dims [-1] : (tensor<4xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{names dimension 1 of a tensor of rank 1}}
  %0 = graph.reduce sum %x dims [1] : (tensor<4xf32>) -> tensor<1xf32>
  return
}

// -----

func.func @main(%x: tensor<2x6xf32>) {
  // expected-error @+1 {{cannot split 6 into 4 groups}}
  %0 = graph.norm %x dims [1] groups 4 along 1 epsilon 1.0e-5 : tensor<2x6xf32>
  return
}

// -----

func.func @main(%x: tensor<1x8x5xf32>, %w: tensor<4x3x2xf32>) {
  // expected-error @+1 {{to 5 channels}}
  %0 = graph.conv %x, %w strides [1] dilations [1] low [1] high [1] : (tensor<1x8x5xf32>, tensor<4x3x2xf32>) -> tensor<1x8x4xf32>
  return
}

// -----

func.func @main(%x: tensor<1x8x2xf32>, %w: tensor<4x3x2xf32>) {
  // expected-error @+1 {{expects strides from 1}}
  %0 = graph.conv %x, %w strides [0] dilations [1] low [1] high [1] : (tensor<1x8x2xf32>, tensor<4x3x2xf32>) -> tensor<1x8x4xf32>
  return
}

// -----

func.func @main(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{inner dimensions that differ}}
  %0 = graph.matmul %x, %x : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @main(%q: tensor<1x4x5x8xf32>, %k: tensor<1x4x2x8xf32>) {
  // expected-error @+1 {{cannot serve 5 query heads}}
  %0 = graph.attention %q, %k, %k scale 1.0 : (tensor<1x4x5x8xf32>, tensor<1x4x2x8xf32>, tensor<1x4x2x8xf32>) -> tensor<1x4x5x8xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %0 = graph.kernel(%x) : (tensor<4xf32>) -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>):
    // expected-error @+1 {{cannot be fused here}}
    %s = graph.scan sum %a dim 0 : tensor<4xf32>
    graph.yield %s : tensor<4xf32>
  }
  return
}

// -----

func.func @main(%x: tensor<1x4x2xf32>, %g: tensor<1x5x3xf32>) {
  // expected-error @+1 {{has a window that lies wholly in the padding}}
  %0 = graph.filter_gradient %x, %g strides [1] dilations [1] low [0] : (tensor<1x4x2xf32>, tensor<1x5x3xf32>) -> tensor<3x1x2xf32>
  return
}

// -----

func.func @main(%x: tensor<8xf32>) {
  // expected-error @+1 {{has a scale or shift out of range}}
  %0 = graph.resample linear %x dim 0 scale 1.0 before 0.0 after 0.0 divisor 0.0 : (tensor<8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>, %grid: tensor<1x5x3xf32>) {
  // expected-error @+1 {{has a grid that does not fit 'tensor<1x2x4x4xf32>'}}
  %0 = graph.grid_sample linear %x at %grid padding constant : (tensor<1x2x4x4xf32>, tensor<1x5x3xf32>) -> tensor<1x2x5xf32>
  return
}

// -----

func.func @main(%x: tensor<2x6xf16>) {
  // expected-error @+1 {{to have the shape [2, 2, 3] and elements of 'f32'}}
  %0 = graph.moments %x dims [1] groups 3 along 1 : (tensor<2x6xf16>) -> tensor<2x2x3xf16>
  return
}

// -----

func.func @main(%x: tensor<3x7x1xf32>) {
  // expected-error @+1 {{expects its spectrum to have the shape [3, 4, 2]}}
  %0 = graph.fft %x : (tensor<3x7x1xf32>) -> tensor<3x7x2xf32>
  return
}

// -----

func.func @main(%x: tensor<7x2xf32>) {
  // expected-error @+1 {{expects a signal that ends in [n, 1] or [n, 2]}}
  %0 = graph.fft inverse %x : (tensor<7x2xf32>) -> tensor<7x3xf32>
  return
}

// -----

func.func @main(%x: tensor<8x2xf16>) {
  // expected-error @+1 {{expects elements of f32 or f64}}
  %0 = graph.fft %x : (tensor<8x2xf16>) -> tensor<8x2xf16>
  return
}

// -----

func.func @main(%x: tensor<1x8x2xf32>, %w: tensor<4x1x2xf32>) {
  // expected-error @+1 {{expects a slope with a leaky_relu, and only then}}
  %0 = graph.conv %x, %w then leaky_relu strides [1] dilations [1] low [0] high [0] : (tensor<1x8x2xf32>, tensor<4x1x2xf32>) -> tensor<1x8x4xf32>
  return
}

// -----

func.func @main(%x: tensor<1x8x2xf16>, %w: tensor<4x1x2xf16>) {
  // expected-error @+1 {{may first apply a relu or a silu, after an affine}}
  %0 = graph.conv %x, %w first silu strides [1] dilations [1] low [0] high [0] : (tensor<1x8x2xf16>, tensor<4x1x2xf16>) -> tensor<1x8x4xf16>
  return
}

// -----

func.func @main(%x: tensor<1x8x2xf32>, %w: tensor<4x1x2xf32>, %a: tensor<1x2x2xf32>) {
  // expected-error @+1 {{has an affine, and needs a half type and one group}}
  %0 = graph.conv %x, %w affine %a strides [1] dilations [1] low [0] high [0] : (tensor<1x8x2xf32>, tensor<4x1x2xf32>, tensor<1x2x2xf32>) -> tensor<1x8x4xf32>
  return
}
