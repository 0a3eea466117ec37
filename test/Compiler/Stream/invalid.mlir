// RUN: autochunk-opt %s --split-input-file --graph-allocate --verify-diagnostics

!t = tensor<64xf32>
func.func @main(%x: !t {graph.host}) -> !t {
  %0 = graph.transfer %x to device : !t
  // expected-error @+1 {{reads a tensor before its graph.wait}}
  %1 = graph.scan sum %0 dim 0 : !t
  graph.wait %0 : !t
  return %1 : !t
}

// -----

!t = tensor<64xf32>
func.func @main(%x: !t) -> (!t {graph.host}) {
  %0 = graph.scan sum %x dim 0 : !t
  // expected-error @+1 {{has no graph.wait before the end of its pass}}
  %1 = graph.transfer %0 to host : !t
  return %1 : !t
}

// -----

!t = tensor<64xf32>
func.func @main(%x: !t {graph.host}) -> !t {
  // expected-error @+1 {{uses a tensor on the other side of the link}}
  %0 = graph.scan sum %x dim 0 : !t
  return %0 : !t
}

// -----

!t = tensor<64xf32>
func.func @main(%x: !t) -> (!t {graph.host}, !t) {
  %0 = graph.scan sum %x dim 0 : !t
  %1 = graph.transfer %0 to host : !t
  // expected-error @+1 {{changes a tensor that is in flight}}
  %2 = graph.scan max %x dim 0 : !t
  %3 = tensor.insert_slice %2 into %0[0] [64] [1] : !t into !t
  graph.wait %1 : !t
  return %1, %3 : !t, !t
}

// -----

!t = tensor<64xf32>
func.func @main(%x: !t) -> !t {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %0 = graph.transfer %x to host : !t
  %channel = graph.channel : !t
  graph.wait %0 : !t
  %empty = tensor.empty() : !t
  %1 = scf.for %i = %c0 to %c1 step %c1 iter_args(%out = %empty) -> !t {
    // expected-error @+1 {{is not complete where its channel begins}}
    %2 = graph.transfer %0 to device via %channel : !t : !t
    %3 = tensor.insert_slice %2 into %out[0] [64] [1] : !t into !t
    scf.yield %3 : !t
  }
  return %1 : !t
}
