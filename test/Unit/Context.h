#ifndef AUTOCHUNK_TEST_UNIT_CONTEXT_H
#define AUTOCHUNK_TEST_UNIT_CONTEXT_H

#include "Graph/Graph.h"
#include "mlir/Parser/Parser.h"

#include <gmock/gmock.h>

/// A test that parses models, and collects the errors that MLIR reports.
class WithContext : public testing::Test {
protected:
  WithContext() {
    mlir::DialectRegistry registry;
    autochunk::graph::registerDialects(registry);
    context.appendDialectRegistry(registry);
    context.getDiagEngine().registerHandler(
        [this](mlir::Diagnostic &diagnostic) { errors += diagnostic.str(); });
  }

  mlir::MLIRContext context{mlir::MLIRContext::Threading::DISABLED};
  std::string errors;
};

#endif // AUTOCHUNK_TEST_UNIT_CONTEXT_H
