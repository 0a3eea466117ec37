// RUN: autochunk-opt %s --split-input-file --graph-allocate --verify-diagnostics

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c6 = arith.constant 6 : index
  %empty = tensor.empty() : tensor<8xf32>
  %0 = scf.for %i = %c0 to %c6 step %c1 iter_args(%out = %empty) -> tensor<8xf32> {
    // expected-error @+1 {{is out of bounds in some iteration}}
    %part = tensor.extract_slice %x[%i] [4] [1] : tensor<8xf32> to tensor<4xf32>
    scf.yield %out : tensor<8xf32>
  }
  return %0 : tensor<8xf32>
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  // expected-error @+1 {{would overwrite a tensor that is still needed}}
  %0 = scf.for %i = %c0 to %c1 step %c1 iter_args(%out = %x) -> tensor<8xf32> {
    scf.yield %out : tensor<8xf32>
  }
  return %0 : tensor<8xf32>
}

// -----

// expected-error @+1 {{the program needs 4096 bytes, more than its limit of 4095}}
module attributes {graph.limit = 4095} {
  func.func @main(%x: tensor<1024xf32>) -> tensor<1024xf32> {
    %0 = graph.scan sum %x dim 0 : tensor<1024xf32>
    return %0 : tensor<1024xf32>
  }
}
