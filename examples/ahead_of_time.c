// Calls an epilogue that the build compiled from scaled_relu.epilogue; see CMakeLists.txt.

#include <stdio.h>
#include <stdlib.h>

#include "scaled_relu.h"

enum { kM = 2, kN = 3, kK = 2 };

int main(void) {
  _Alignas(16) const float a[kM][kK] = {{1, 2}, {3, 4}};
  _Alignas(16) const float b[kK][kN] = {{1, 0, -1}, {0, 1, -1}};
  _Alignas(16) const float bias[kN] = {10, 20, 10};
  _Alignas(16) float result[kM][kN];

  const size_t workspace_bytes = scaled_relu_workspace_bytes(kM);
  void* workspace = aligned_alloc(256, workspace_bytes);
  const postlude_status status = scaled_relu_run(kM, a, b, 2.0, bias, result, workspace, workspace_bytes, NULL);
  free(workspace);
  if (status != POSTLUDE_OK) return status;

  for (int row = 0; row < kM; ++row) printf("%g %g %g\n", result[row][0], result[row][1], result[row][2]);
  return 0;
}
